//! Takes a terminating host out of Nova, once it is empty.

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::eviction::reason::SUCCEEDED;
use drover_api::kvm::hypervisor::{NOVA_SYNCED, OFFBOARDED};
use drover_runtime::Next;
use kube::ResourceExt;

use super::identity::NOT_REGISTERED;
use super::{Pass, Result};

pub const DRAINING: &str = "Draining";
const STOPPING: &str = "StoppingCompute";
const STOP_POLL_INTERVAL: Duration = Duration::from_secs(5);

impl Pass<'_> {
    pub async fn offboard(&mut self) -> Result<Next> {
        let finding = self.leave_nova().await?;
        let wait = if finding.reason == STOPPING { STOP_POLL_INTERVAL } else { self.settings.resync };
        let synced = if finding.holds == Some(true) {
            self.forget_nova();
            Finding::no(NOT_REGISTERED, "The host has left Nova")
        } else {
            Finding::yes("Synced", "The host is leaving Nova")
        };
        self.status.conditions.set(NOVA_SYNCED, synced);
        self.status.conditions.set(OFFBOARDED, finding);
        Ok(Next::After(wait))
    }

    async fn leave_nova(&mut self) -> Result<Finding> {
        let (name, host) = (self.hypervisor.name_any(), self.hypervisor.nova_host().unwrap_or_default());
        self.abort_onboarding("the host began to terminate").await?;
        let drains = self.context.evictions.filter(|eviction| eviction.drains(&name));
        if !drains.iter().any(|eviction| eviction.state() == Some(SUCCEEDED)) {
            return Ok(Finding::no(DRAINING, "Waiting for the host to be empty; see its Eviction"));
        }
        let services = self.services(STOP_POLL_INTERVAL).await?;
        let service = services.iter().find(|service| service.host == host).map(|it| it.require_cell()).transpose()?;
        if service.is_some_and(|service| service.id != self.status.service_id) {
            self.identify().await?;
            return Ok(Finding::no(STOPPING, "The host has registered again"));
        }
        if service.is_some_and(|service| !service.is_down()) {
            let message =
                "Waiting for nova-compute to stop, because it would register again; the Node is tainted for that";
            return Ok(Finding::no(STOPPING, message));
        }

        // Nova has the last word: it refuses while the host has a server or an unconfirmed migration.
        let mut removed = Ok(());
        if let Some(id) = service.and(self.status.service_id.as_ref()) {
            removed = self.nova.delete_service(id).await;
            self.cloud.services.forget().await;
        }
        // It goes with the service, unless that was interrupted or an allocation has leaked.
        let provider = self.status.hypervisor_id.clone().unwrap_or_default();
        if removed.is_ok() {
            removed = self.cloud.login.placement().await?.delete_provider(&provider).await;
        }
        match removed {
            Err(error) if error.is(409) => {
                let message = format!("{error}; see: openstack resource provider show {provider} --allocations");
                return Ok(Finding::no("InUse", message));
            }
            removed => removed?,
        }
        self.cloud.aggregates.forget().await;
        self.keep_projects(host, &[]).await?;
        Ok(Finding::yes("Offboarded", "The host's service, resource provider and memberships are gone"))
    }
}
