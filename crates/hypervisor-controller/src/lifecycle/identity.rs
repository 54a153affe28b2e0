//! Which of Nova's compute services a Hypervisor is.

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::{AGGREGATES_UPDATED, AMBIGUOUS_NAME, NOVA_SYNCED, ONBOARDING, TRAITS_UPDATED};
use drover_openstack::nova::ComputeService;
use kube::ResourceExt;

use super::{POLL_INTERVAL, Pass, Result};

pub const NOT_REGISTERED: &str = "NotRegistered";

/// Equal but for case, or one is the other without its domain. Two different domains are two hosts.
fn is_same_host(a: &str, b: &str) -> bool {
    let is_short_for =
        |short: &str, full: &str| full.split('.').next().is_some_and(|it| it.eq_ignore_ascii_case(short));
    a.eq_ignore_ascii_case(b) || is_short_for(a, b) || is_short_for(b, a)
}

/// The one service that is this Hypervisor and none of the `others`, or else the names that are in doubt.
fn choose<'a>(
    name: &str,
    services: &'a [ComputeService],
    others: impl FnOnce(&str) -> Vec<String>,
) -> Result<Option<&'a ComputeService>, Vec<String>> {
    if let Some(exact) = services.iter().find(|service| service.host.eq_ignore_ascii_case(name)) {
        return Ok(Some(exact));
    }
    match services.iter().filter(|service| is_same_host(name, &service.host)).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [only] => Some(others(&only.host)).filter(|rivals| !rivals.is_empty()).map_or(Ok(Some(only)), Err),
        ref several => Err(several.iter().map(|service| service.host.clone()).collect()),
    }
}

impl Pass<'_> {
    pub async fn services(&self, max_age: Duration) -> Result<std::sync::Arc<Vec<ComputeService>>> {
        Ok(self.cloud.services.get(max_age, self.nova.compute_services(None)).await?)
    }

    /// Fills in the host's IDs. Returns its service once those are stored.
    pub async fn identify(&mut self) -> Result<Option<ComputeService>> {
        let is_busy = self.status.service_id.is_some() && self.status.conditions.is_true(ONBOARDING);
        let services = self.services(if is_busy { POLL_INTERVAL } else { self.settings.resync }).await?;
        let name = self.hypervisor.name_any();
        let others = |host: &str| {
            let rivals = self
                .context
                .hypervisors
                .filter(|other| other.name_any() != name && is_same_host(&other.name_any(), host));
            rivals.iter().map(|rival| rival.name_any()).collect()
        };
        // A namesake that appears later does not take a host away.
        let known = services.iter().find(|service| Some(&*service.host) == self.hypervisor.nova_host());
        let service = match known.map_or_else(|| choose(&name, &services, others), |known| Ok(Some(known))) {
            Ok(Some(service)) => service,
            Ok(None) => return Ok(self.unknown(NOT_REGISTERED, format!("Nova has no compute service called {name}"))),
            Err(mut names) => {
                names.sort();
                let message =
                    format!("Only a domain could tell {name} from {}; use Nova's name for it", names.join(" or "));
                return Ok(self.unknown(AMBIGUOUS_NAME, message));
            }
        };
        if service.require_cell()?.id != self.status.service_id {
            let Some(id) = self.nova.hypervisor_of(service).await? else {
                return Ok(self.unknown(NOT_REGISTERED, format!("{} has not reported its resources yet", service.host)));
            };
            self.forget_nova();
            (self.status.hypervisor_id, self.status.service_id) = (Some(id), service.id.clone());
            self.status.service_host = Some(service.host.clone());
        }
        self.status
            .conditions
            .set(NOVA_SYNCED, Finding::yes("Synced", format!("Nova calls the host {}", service.host)));
        Ok(self.stored().is_some_and(|stored| stored.service_id == service.id).then(|| service.clone()))
    }

    fn unknown(&mut self, reason: &str, message: String) -> Option<ComputeService> {
        self.forget_nova();
        self.status.conditions.set(NOVA_SYNCED, Finding::no(reason, message));
        None
    }

    /// If it registers again, it is a new host.
    pub fn forget_nova(&mut self) {
        let status = &mut *self.status;
        status.hypervisor_id.take().inspect(|provider| _ = self.cloud.traits.lock().remove(provider));
        (status.service_id, status.service_host, status.added_traits, status.added_aggregates, status.failed_tests) =
            Default::default();
        for type_ in [ONBOARDING, TRAITS_UPDATED, AGGREGATES_UPDATED] {
            status.conditions.remove(type_);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(name: &str, hosts: &[&str], rivals: &[&str]) -> Result<Option<String>, Vec<String>> {
        let services: Vec<_> =
            hosts.iter().map(|host| ComputeService { host: (*host).into(), ..Default::default() }).collect();
        let found = choose(name, &services, |_| rivals.iter().map(|rival| (*rival).into()).collect())?;
        Ok(found.map(|service| service.host.clone()))
    }

    #[test]
    fn a_host_is_found_by_its_short_or_full_name_and_never_by_a_part() {
        assert_eq!(host("hv1", &["hv10", "xhv1", "HV1.dc"], &[]), Ok(Some("HV1.dc".into())));
        assert_eq!(host("hv1.dc", &["hv1", "hv1.other"], &[]), Ok(Some("hv1".into())));
        assert_eq!(host("hv1", &["hv1.dc", "hv1"], &[]), Ok(Some("hv1".into())));
        assert_eq!(host("hv1.dc", &["hv1.other", "hv1.dc2", "hv"], &[]), Ok(None));
        assert!(host("hv1", &["hv1.a", "hv1.b"], &[]).is_err() && host("hv1.a", &["hv1"], &["hv1.b"]).is_err());
    }
}
