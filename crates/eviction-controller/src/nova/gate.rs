//! The only writer of Nova's disabled flag. It undoes only what carries a reason of ours, or a new host's.

use std::collections::HashSet;
use std::sync::Arc;

use drover_api::kvm::Hypervisor;
use drover_api::kvm::hypervisor::onboarding::{FAILED, SUCCEEDED, TESTING};
use drover_api::kvm::hypervisor::{AMBIGUOUS_NAME, FAILED_ITS_TEST, NOVA_SYNCED, ONBOARDING};
use drover_openstack::nova::ComputeService;
use drover_openstack::{Error, Result};
use futures::future::ready;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use tracing::{info, warn};

use super::{Compute, SERVICES_KEPT};
use crate::context::Context;

const CLOSED: &str = "Drover has closed the host; see kubectl get evictions";
const HOSTS_AT_ONCE: usize = 8;

#[derive(Debug, PartialEq)]
enum Change {
    Disable(&'static str),
    Enable,
}

fn decide(service: &ComputeService, is_closed: bool, onboarding: Option<&str>) -> Option<Change> {
    let wanted = if onboarding == Some(FAILED) { Some(FAILED_ITS_TEST) } else { is_closed.then_some(CLOSED) };
    let is_ours_to_lift = match service.disabled_reason.as_deref() {
        _ if service.is_enabled() => return wanted.map(Change::Disable),
        Some(CLOSED) => true,
        Some(FAILED_ITS_TEST | ComputeService::NEW) => matches!(onboarding, Some(TESTING | SUCCEEDED)),
        _ => false,
    };
    (is_ours_to_lift && wanted.is_none()).then_some(Change::Enable)
}

/// Repairs drift, follows onboarding, and reopens a host whose Eviction was removed by force.
pub async fn run(context: &Context) {
    let Some(cloud) = &context.cloud else { return };
    let ticks = stream::repeat(()).then(|()| tokio::time::sleep(SERVICES_KEPT)).flat_map(|()| {
        let drained = context.evictions.all().into_iter().filter_map(|it| context.hypervisors.get(&it.spec.hypervisor));
        let drained: HashSet<_> = drained.filter_map(|it| it.nova_host().map(str::to_owned)).collect();
        cloud.hosts.lock().retain(|host, answers| Arc::strong_count(answers) > 1 || drained.contains(host));
        stream::iter(context.hypervisors.all())
    });
    let in_nova = stream::select(context.hypervisors.changes(), ticks).filter(|it| ready(it.nova_host().is_some()));
    let keep = async |hypervisor: Arc<Hypervisor>| {
        let name = hypervisor.name_any();
        if let Err(error) = keep(context, &name).await {
            warn!(name, %error, "cannot check whether Nova's service is enabled; will retry");
        }
    };
    in_nova.for_each_concurrent(HOSTS_AT_ONCE, keep).await;
}

/// Brings the flag up to date, and returns the service if the host has one.
pub async fn keep(context: &Context, name: &str) -> Result<Option<ComputeService>> {
    let Some(compute) = context.compute(name) else {
        let hypervisor = context.hypervisors.get(name);
        let doubt = hypervisor.as_ref().and_then(|it| it.status.as_ref()?.conditions.get(NOVA_SYNCED));
        let doubt = doubt.filter(|it| it.reason == AMBIGUOUS_NAME);
        return doubt.map_or(Ok(None), |it| Err(Error::Refused { status: 409, message: it.message.clone() }));
    };
    let change = |service: &ComputeService| {
        let hypervisor = context.hypervisors.get(name)?;
        let status =
            hypervisor.status.as_ref().filter(|it| hypervisor.spec.lifecycle_enabled && it.service_id == service.id);
        let is_closed = hypervisor.spec.draining_mode().is_some()
            || hypervisor.is_in_ha_maintenance()
            || !context.evictions.filter(|it| it.drains(name)).is_empty()
            || (context.is_closed(name) && context.drain_moves(name) > 0);
        decide(service, is_closed, status.and_then(|status| status.conditions.reason(ONBOARDING)))
    };
    match compute.service().await? {
        Some(service) if change(&service).is_some() => write(&compute, change).await,
        unchanged => Ok(unchanged),
    }
}

async fn write(
    compute: &Compute<'_>,
    change: impl Fn(&ComputeService) -> Option<Change>,
) -> Result<Option<ComputeService>> {
    let (nova, _alone) = (compute.cloud.nova().await?, compute.cloud.gate.lock().await);
    // Someone may have given a reason of their own since the shared list was read.
    let Some(mut service) = nova.compute_services(Some(&compute.host)).await?.pop() else { return Ok(None) };
    if let Some((id, change)) = service.id.clone().zip(change(&service)) {
        service =
            nova.set_disabled(&id, if let Change::Disable(reason) = change { Some(reason) } else { None }).await?;
        info!(host = compute.host, status = service.status, "changed Nova's service");
    }
    let replace = |all: &mut Vec<ComputeService>| {
        all.iter_mut().filter(|it| it.id == service.id).for_each(|it| it.clone_from(&service));
    };
    compute.cloud.services.amend(replace).await;
    Ok(Some(service))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(reason: Option<&str>, is_closed: bool, onboarding: Option<&str>) -> Option<Change> {
        let status = if reason.is_some() { "disabled" } else { "enabled" }.into();
        let disabled_reason = reason.filter(|reason| !reason.is_empty()).map(str::to_owned);
        decide(&ComputeService { status, disabled_reason, ..Default::default() }, is_closed, onboarding)
    }

    #[test]
    fn what_a_person_disabled_is_never_touched() {
        for (reason, is_closed) in [("bad RAM", true), ("bad RAM", false), ("", false)] {
            for onboarding in [None, Some(TESTING), Some(SUCCEEDED), Some(FAILED)] {
                assert_eq!(change(Some(reason), is_closed, onboarding), None);
            }
        }
    }

    #[test]
    fn a_new_host_is_enabled_only_by_onboarding_and_only_while_it_is_open() {
        let new = Some(ComputeService::NEW);
        assert_eq!([None, Some("Adopted"), Some("Initial")].map(|step| change(new, false, step)), [None, None, None]);
        assert_eq!([false, true].map(|is_closed| change(new, is_closed, Some(TESTING))), [Some(Change::Enable), None]);
        assert_eq!(change(None, false, Some(FAILED)), Some(Change::Disable(FAILED_ITS_TEST)));
        assert_eq!(change(Some(CLOSED), false, Some(FAILED)), None);
        assert_eq!(change(Some(CLOSED), false, None), Some(Change::Enable));
    }
}
