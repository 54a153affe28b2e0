//! Takes a host into service. Each step is stored before it is taken.
//!
//! ```text
//! Initial -> Testing -> Handover -> Succeeded
//!    `-> Adopted  `-> Failed -> Initial, after any edit of the spec
//! ```

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::onboarding::{ABORTED, ADOPTED, FAILED, HANDOVER, INITIAL, SUCCEEDED, TESTING};
use drover_api::kvm::hypervisor::{AGGREGATES_UPDATED, FAILED_ITS_TEST, ONBOARDING};
use drover_openstack::Error;
use drover_openstack::nova::{ComputeService, NewServer, Server};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Pass, Result};

const ATTEMPTS: usize = 3;

impl Pass<'_> {
    /// Returns whether nothing more is about to happen.
    pub async fn onboard(&mut self, service: &ComputeService) -> Result<bool> {
        let last = self.status.conditions.get(ONBOARDING).cloned();
        let (finding, is_settled) = match last.as_ref().map(|last| (&*last.reason, last.observed_generation)) {
            Some((FAILED, generation)) if generation == self.hypervisor.metadata.generation => return Ok(true),
            Some((TESTING, _)) if !self.hypervisor.spec.skip_tests => (self.test(service).await?, false),
            Some((TESTING | HANDOVER, _)) => self.hand_over(service).await?,
            _ => self.begin(service).await?,
        };
        self.status.conditions.set(ONBOARDING, finding);
        Ok(is_settled)
    }

    /// Only the test server goes. Whatever keeps tenants off the host stays.
    pub async fn abort_onboarding(&mut self, cause: &str) -> Result<bool> {
        match self.status.conditions.reason(ONBOARDING) {
            Some(INITIAL | TESTING | HANDOVER) if self.remove_test_servers().await? => {
                let message = format!("Onboarding was cut short, because {cause}");
                self.status.conditions.set(ONBOARDING, Finding::no(ABORTED, message));
            }
            Some(INITIAL | TESTING | HANDOVER) => return Ok(false),
            _ => {}
        }
        Ok(true)
    }

    async fn begin(&mut self, service: &ComputeService) -> Result<(Finding, bool)> {
        let waiting = |message: &str| Ok((Finding::yes(INITIAL, message), true));
        self.status.failed_tests.clear();
        // One that an earlier Hypervisor left must not be taken for a tenant's.
        if !self.remove_test_servers().await? {
            return Ok((Finding::yes(INITIAL, "Removing an old test server"), false));
        }
        if !self.nova.servers_on(&service.host).await?.is_empty() {
            return Ok((
                Finding::no(ADOPTED, "The host had servers already, so it was neither tested nor enabled"),
                true,
            ));
        }
        let is_isolated = self.keep_projects(&service.host, &[self.nova.own_project().await?]).await?;
        if self.hypervisor.spec.skip_tests {
            return Ok((Finding::yes(HANDOVER, "Setting traits and aggregates"), false));
        }
        if self.settings.test_flavor.is_none() || self.settings.test_image.is_none() {
            return waiting(
                "Set testFlavor and testImage in the ConfigMap drover-hypervisor-config, or spec.skipTests",
            );
        }
        if !is_isolated {
            return waiting("Tenants cannot be kept off the host; see the condition AggregatesUpdated");
        }
        self.status.conditions.set(AGGREGATES_UPDATED, Finding::no(TESTING, "Only Drover's own project is admitted"));
        Ok((Finding::yes(TESTING, "Booting a test server"), false))
    }

    fn test_tag(&self) -> String {
        format!("drover-test-{}", self.status.service_id.as_deref().unwrap_or_default())
    }

    /// Returns whether they are all gone.
    pub async fn remove_test_servers(&self) -> Result<bool> {
        let servers = self.nova.servers_tagged(&self.test_tag()).await?;
        for server in servers.iter().filter(|server| server.task.as_deref() != Some("deleting")) {
            self.nova.delete_server(&server.id).await?;
        }
        Ok(servers.is_empty())
    }

    async fn test(&mut self, service: &ComputeService) -> Result<Finding> {
        let (failed, tag) = (self.status.failed_tests.len(), self.test_tag());
        // The number tells a server whose failure has been counted from one whose has not.
        let name = format!("drover-test-{}-{}", self.hypervisor.name_any(), failed + 1);
        let testing = Finding::yes(TESTING, format!("Booting the test server {name}"));
        let failure = match self.nova.servers_tagged(&tag).await?.first() {
            Some(server) if server.name == name => match self.verdict(server).await? {
                Some(Ok(())) => return Ok(Finding::yes(HANDOVER, "Removing the test server")),
                verdict => verdict.and_then(Result::err),
            },
            Some(_) => self.remove_test_servers().await.map(|_| None)?,
            None if failed >= ATTEMPTS => {
                let last = self.status.failed_tests.last().map_or("", String::as_str);
                let message =
                    format!("{failed} test servers failed, the last so: {last}. Any edit of the spec tries again");
                return Ok(Finding::no(FAILED, message));
            }
            None if !service.is_enabled() => return Ok(Finding::yes(TESTING, awaiting_service(service))),
            None => self.boot(&name, &tag, &service.host).await?,
        };
        self.status.failed_tests.extend(failure);
        Ok(testing)
    }

    /// Returns Nova's refusal, if it refuses.
    async fn boot(&self, name: &str, tag: &str, host: &str) -> Result<Option<String>> {
        let [flavor, image] =
            [&self.settings.test_flavor, &self.settings.test_image].map(|it| it.as_deref().unwrap_or_default());
        let network_id = self.settings.test_network_id.as_deref();
        match self.nova.boot(&NewServer { name, tag, host, flavor, image, network_id }).await {
            Err(Error::Refused { message, .. } | Error::Configuration(message)) => Ok(Some(message)),
            booted => Ok(booted.map(|()| None)?),
        }
    }

    async fn verdict(&self, server: &Server) -> Result<Option<Result<(), String>>> {
        let (limit, text) = (self.settings.test_timeout, self.settings.test_console_text.as_deref());
        let lacks = match (&*server.status, text) {
            ("ERROR", _) => return Ok(Some(Err(server.fault().into()))),
            ("ACTIVE", Some(text)) if !self.nova.console_log(&server.id).await.is_ok_and(|log| log.contains(text)) => {
                format!("its console did not show {text:?}")
            }
            ("ACTIVE", _) => return Ok(Some(Ok(()))),
            (status, _) => format!("it was still {status}"),
        };
        let is_late = Timestamp::now().duration_since(server.created).unsigned_abs() > limit;
        Ok(is_late.then(|| Err(format!("{lacks} after {}", drover_api::units::duration(limit)))))
    }

    /// The host is opened to tenants last, when all else is as the spec says.
    async fn hand_over(&mut self, service: &ComputeService) -> Result<(Finding, bool)> {
        if !self.remove_test_servers().await? {
            return Ok((Finding::yes(HANDOVER, "Removing the test server"), false));
        }
        let projects = &self.hypervisor.spec.allowed_projects;
        let (traits, aggregates) = (self.keep_traits().await?, self.keep_aggregates(&service.host).await?);
        Ok(if traits && aggregates && self.keep_projects(&service.host, projects).await? {
            (Finding::no(SUCCEEDED, "The host has been onboarded"), true)
        } else {
            (Finding::yes(HANDOVER, "Waiting for the conditions TraitsUpdated and AggregatesUpdated"), true)
        })
    }
}

fn awaiting_service(service: &ComputeService) -> String {
    match service.disabled_reason.as_deref() {
        Some(ComputeService::NEW | FAILED_ITS_TEST) => {
            "Waiting for the eviction controller to enable the service".into()
        }
        reason => {
            format!("Waiting for the service to be enabled. It is disabled: {}", reason.unwrap_or("no reason given"))
        }
    }
}
