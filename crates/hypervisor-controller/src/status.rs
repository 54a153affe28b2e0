//! Works out a Hypervisor's status from what was observed. Pure functions.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use drover_api::condition::Finding;
use drover_api::kvm::eviction::reason::SUCCEEDED;
use drover_api::kvm::hypervisor::{
    Capabilities, DomainCapabilities, Instance, LIBVIRT_CONNECTION, Maintenance, OFFBOARDED, ONBOARDING,
    OperatingSystem, READY, SPEC_SUPPORTED, TAINTED, TERMINATING, onboarding,
};
use drover_api::kvm::recovery::{BMC_REACHABLE, FENCED, HA_ENABLED, OUT_OF_SERVICE_TAINT};
use drover_api::kvm::update::step;
use drover_api::kvm::{Eviction, Hypervisor, HypervisorSpec, HypervisorStatus};
use drover_api::naming::{MIGRATION_ADDRESS_ANNOTATION, POOL_LABEL};
use drover_api::units;
use drover_fleet::{Contact, HostView};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

pub struct Observed<'a> {
    pub hypervisor: &'a Hypervisor,
    pub node: Option<&'a Node>,
    pub view: Option<&'a HostView>,
    /// Those that close the host.
    pub evictions: &'a [Arc<Eviction>],
    pub has_openstack: bool,
}

/// Fills in where the host is. The Hypervisor's own word goes before its Node's.
pub fn locate(hypervisor: &Hypervisor, node: Option<&Node>, agent_port: u16, status: &mut HypervisorStatus) {
    let internal_address = || {
        let address =
            node?.status.as_ref()?.addresses.iter().flatten().find(|address| address.type_ == "InternalIP")?;
        Some(SocketAddr::new(address.address.parse::<IpAddr>().ok()?, agent_port).to_string())
    };
    // A Node that has lost its label may still have guests, and a drain under way.
    status.agent_address =
        hypervisor.spec.agent_address.clone().or_else(internal_address).or(status.agent_address.take());
    let annotated = || node?.annotations().get(MIGRATION_ADDRESS_ANNOTATION).map(|address| address.trim().to_owned());
    status.migration_address = hypervisor.spec.migration_address.clone().or_else(annotated);
    status.pool = hypervisor.labels().get(POOL_LABEL).or_else(|| node?.labels().get(POOL_LABEL)).cloned();
}

pub fn describe(seen: &Observed, status: &mut HypervisorStatus) {
    let terminating = terminating(seen, status);
    if let Some(view) = seen.view {
        crate::shutdown::describe(seen.hypervisor, view, status);
        if view.contact == Contact::Live {
            status.boot_id = Some(view.system.boot_id.clone());
        }
    }
    // After a restart of the controller, what was known stands until the agent has had its chance to answer.
    if seen.view.is_none_or(|view| view.contact != Contact::Pending) {
        status.conditions.set(READY, ready(seen, &terminating, status));
        status.conditions.set(LIBVIRT_CONNECTION, libvirt_connection(seen.view));
    } else if status.conditions.get(READY).is_none() {
        return;
    }
    status.conditions.set(TAINTED, tainted(seen.node));
    status.conditions.set(TERMINATING, terminating);
    status.conditions.set(HA_ENABLED, ha_enabled(seen, status));
    status.conditions.set(SPEC_SUPPORTED, spec_supported(&seen.hypervisor.spec, seen.has_openstack));
    if let Some(view) = seen.view.filter(|view| view.fault().is_none()) {
        copy_facts(view, status);
    }
}

fn ready(seen: &Observed, terminating: &Finding, status: &HypervisorStatus) -> Finding {
    if status.conditions.is_true(OFFBOARDED) {
        return Finding::no("Offboarded", "The host has left Nova");
    }
    if seen.hypervisor.is_in_ha_maintenance() {
        let detail = status.conditions.get(FENCED).map_or("spec.maintenance is ha", |fenced| &fenced.message);
        return Finding::no(if status.fence.is_some() { "Fenced" } else { "HaRequested" }, detail);
    }
    if status.shutdown.is_some() || seen.hypervisor.update_step() == Some(step::REBOOTING) {
        return Finding::no("Rebooting", "The host is shutting down, or has not come back yet");
    }
    let Some(view) = seen.view else {
        return Finding::no(
            "NoAgentAddress",
            "No labelled Node of this name has an internal address; set spec.agentAddress",
        );
    };
    if let Some(fault) = view.fault() {
        return Finding::no(
            if view.contact == Contact::Live { "LibvirtUnreachable" } else { "AgentUnreachable" },
            fault,
        );
    }
    let mut names: Vec<_> = seen.evictions.iter().map(|eviction| eviction.name_any()).collect();
    names.sort();
    let closed_by = format!("Closed to new guests by Eviction {}", names.join(", "));
    if seen.evictions.iter().any(|eviction| eviction.state() == Some(SUCCEEDED)) && view.instances.is_empty() {
        Finding::no("Evicted", closed_by)
    } else if !names.is_empty() {
        Finding::no("Evicting", closed_by)
    } else if terminating.holds == Some(true) {
        Finding::no("Terminating", &terminating.message)
    } else {
        match status.conditions.get(ONBOARDING).filter(|_| status.service_id.is_some()) {
            Some(step) if step.status == "True" => Finding::no("Onboarding", &step.message),
            Some(step) if [onboarding::FAILED, onboarding::ABORTED].contains(&&*step.reason) => {
                Finding::no("NotOnboarded", &step.message)
            }
            _ => Finding::yes("Ready", "The host can take guests"),
        }
    }
}

fn libvirt_connection(view: Option<&HostView>) -> Finding {
    match view.filter(|view| view.contact == Contact::Live).map(|view| &view.host.libvirt_error) {
        None => Finding::unknown("AgentUnreachable", "Only the agent can tell"),
        Some(error) if error.is_empty() => Finding::yes("Connected", "The agent is connected to libvirt"),
        Some(error) => Finding::no("ConnectFailed", error),
    }
}

fn tainted(node: Option<&Node>) -> Finding {
    let show = |Taint { key, value, effect, .. }: &Taint| match value {
        Some(value) if !value.is_empty() => format!("{key}={value}:{effect}"),
        _ => format!("{key}:{effect}"),
    };
    let taints: Vec<_> =
        node.and_then(|node| node.spec.as_ref()?.taints.as_ref()).into_iter().flatten().map(show).collect();
    match node {
        None => Finding::no("NoNode", "The host is not a labelled Node"),
        Some(_) if taints.is_empty() => Finding::no("NoTaints", "The Node has no taints"),
        Some(_) => Finding::yes("NodeTainted", taints.join(", ")),
    }
}

fn terminating(seen: &Observed, status: &HypervisorStatus) -> Finding {
    let says_so = |node: &Node| {
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        node.metadata.deletion_timestamp.is_some()
            || conditions.any(|condition| condition.type_ == "Terminating" && condition.status == "True")
    };
    if seen.node.is_some_and(says_so) {
        Finding::yes("Terminating", "The Node is being terminated")
    } else if seen.hypervisor.spec.maintenance == Some(Maintenance::Termination) {
        Finding::yes("Terminating", "spec.maintenance is termination")
    } else if seen.node.is_none()
        && seen.hypervisor.spec.agent_address.is_none()
        && status.conditions.get(OFFBOARDED).is_some()
    {
        Finding::yes("Terminating", "The Node is gone")
    } else {
        Finding::no("InService", "The host is not being terminated")
    }
}

fn spec_supported(spec: &HypervisorSpec, has_openstack: bool) -> Finding {
    let for_nova = [
        ("lifecycleEnabled", spec.lifecycle_enabled),
        ("skipTests", spec.skip_tests),
        ("customTraits", !spec.custom_traits.is_empty()),
        ("aggregates", !spec.aggregates.is_empty()),
        ("allowedProjects", has_openstack && !spec.allowed_projects.is_empty()),
    ];
    let set: Vec<_> = for_nova.iter().filter_map(|(name, is_set)| is_set.then_some(*name)).collect();
    if set.is_empty() || (has_openstack && spec.lifecycle_enabled) {
        return Finding::yes("Supported", "Every field that is set takes effect");
    }
    let lacking = if has_openstack { "lifecycleEnabled" } else { "OpenStack" };
    Finding::no("Unsupported", format!("These have no effect without {lacking}: {}", set.join(", ")))
}

fn ha_enabled(seen: &Observed, status: &HypervisorStatus) -> Finding {
    match status.conditions.get(BMC_REACHABLE) {
        _ if !seen.hypervisor.spec.high_availability => Finding::no("Disabled", "highAvailability is off"),
        _ if seen.hypervisor.spec.bmc.is_none() => {
            Finding::no("NoBmc", format!("Without spec.bmc, only the taint {OUT_OF_SERVICE_TAINT} can fence the host"))
        }
        _ if seen.node.is_none() => {
            Finding::no("NoNode", "With no Node to confirm a death, only maintenance: ha fences the host")
        }
        Some(bmc) if bmc.status == "True" => {
            Finding::yes("Succeeded", "If the host dies, it is fenced through its BMC")
        }
        Some(bmc) => Finding::no("BmcUnusable", &bmc.message),
        None => Finding::unknown("Checking", "The BMC has not been asked yet"),
    }
}

fn copy_facts(view: &HostView, status: &mut HypervisorStatus) {
    let host = view.host.clone();
    status.system_uuid = Some(host.uuid).filter(|uuid| !uuid.is_empty());
    status.lib_virt_version = Some(host.libvirt_version);
    status.operating_system = host.operating_system.map(|os| OperatingSystem {
        version: os.version,
        pretty_version: os.pretty_version,
        variant_id: os.variant_id,
        kernel_release: os.kernel_release,
        hardware_vendor: os.hardware_vendor,
        hardware_model: os.hardware_model,
    });
    status.capabilities = host.capabilities.map(|has| Capabilities {
        cpu_arch: has.cpu_arch,
        memory: units::quantity(has.memory_bytes),
        cpus: has.cpus.len().to_string(),
    });
    status.domain_capabilities = host.domain_capabilities.map(|offers| DomainCapabilities {
        arch: offers.arch,
        hypervisor_type: offers.hypervisor_type,
        supported_devices: offers.devices,
        supported_cpu_modes: offers.cpu_modes,
        supported_features: offers.features,
    });
    let listed = |guest: &drover_rpc::v1::Instance| Instance {
        id: guest.id.clone(),
        name: guest.name.clone(),
        active: guest.is_active(),
        machine: guest.owner.as_ref().map(|owner| drover_runtime::key_in(&owner.namespace, &owner.name)),
    };
    status.instances = view.instances.iter().map(listed).collect();
    status.instances.sort_by(|a, b| (!a.active, &a.name).cmp(&(!b.active, &b.name)));
    status.num_instances = status.instances.len().try_into().ok();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(contact: Contact, guests: usize, mut status: HypervisorStatus) -> HypervisorStatus {
        let view =
            HostView { contact, instances: vec![drover_rpc::v1::Instance::default(); guests], ..HostView::default() };
        let hypervisor = &Hypervisor::new("hv1", HypervisorSpec::default());
        describe(
            &Observed { hypervisor, node: None, view: Some(&view), evictions: &[], has_openstack: false },
            &mut status,
        );
        status
    }

    #[test]
    fn a_silent_agent_does_not_make_the_host_look_empty() {
        let live = after(Contact::Live, 2, HypervisorStatus::default());
        assert_eq!(after(Contact::Pending, 0, live.clone()), live);
        let lost = after(Contact::Lost("refused".into()), 0, live);
        assert_eq!((lost.num_instances, lost.conditions.reason(READY)), (Some(2), Some("AgentUnreachable")));
    }
}
