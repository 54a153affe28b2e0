//! The OVSNode reconciler, which only mirrors what the agent reports.

use std::convert::Infallible;

use drover_api::condition::Finding;
use drover_api::kvm::Hypervisor;
use drover_api::ovs::{
    Bond, Bridge, Health, NodeRef, OVN_CONTROLLER_CONNECTED, OVSDB_CONNECTED, OvnController, OvsNode, OvsNodeSpec,
    OvsNodeStatus, READY,
};
use drover_fleet::Contact;
use drover_rpc::v1::{self, Switch};
use drover_runtime::{Next, Reconciler};
use futures::future::ready;
use futures::{StreamExt, stream};
use kube::ResourceExt;

use crate::Context;

pub async fn run(context: &Context) {
    let wake = context.fleet.changes().filter(|change| ready(change.is_structural)).flat_map(|change| {
        let about_host = context.ovs_nodes.filter(|ovs_node| ovs_node.spec.node_ref.name == change.host);
        stream::iter(about_host).map(|ovs_node| ovs_node.name_any())
    });
    context.runtime.reconcile(&OvsNodes(context), &context.ovs_nodes, wake).await;
}

pub fn for_host(context: &Context, hypervisor: &Hypervisor) -> OvsNode {
    let name = hypervisor.name_any();
    let mut ovs_node = OvsNode::new(&name.clone(), OvsNodeSpec { node_ref: NodeRef { name } });
    ovs_node.metadata = context.runtime.scope.child_of(hypervisor, ovs_node.metadata);
    ovs_node
}

struct OvsNodes<'a>(&'a Context);

impl Reconciler for OvsNodes<'_> {
    type Object = OvsNode;
    type Error = Infallible;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &["Ready"];
    const CONCURRENCY: u16 = 16;

    async fn reconcile(&self, ovs_node: &OvsNode, status: &mut OvsNodeStatus) -> Result<Next, Infallible> {
        let host = &ovs_node.spec.node_ref.name;
        let unknown = match self.0.fleet.view(host) {
            None if self.0.hypervisors.get(host).is_none() => {
                Some(Finding::unknown("UnknownHypervisor", format!("There is no Hypervisor {host}")))
            }
            Some(view) if matches!(view.contact, Contact::Lost(_)) => {
                view.fault().map(|fault| Finding::unknown("AgentUnreachable", fault))
            }
            view => {
                view.as_ref().and_then(|view| view.switch.as_ref()).inspect(|switch| mirror(switch, status));
                None
            }
        };
        if let Some(finding) = unknown {
            for condition in [READY, OVSDB_CONNECTED, OVN_CONTROLLER_CONNECTED] {
                status.conditions.set(condition, finding.clone());
            }
        }
        Ok(Next::OnChange)
    }
}

fn mirror(switch: &Switch, status: &mut OvsNodeStatus) {
    let unreachable = match &*switch.ovsdb_error {
        _ if !switch.present => Some("Open vSwitch is not running on this host"),
        "" => None,
        error => Some(error),
    };
    if let Some(message) = unreachable {
        status.conditions.set(READY, Finding::no("OVSDBDisconnected", message));
        status.conditions.set(OVSDB_CONNECTED, Finding::no("ConnectFailed", message));
        status.conditions.set(OVN_CONTROLLER_CONNECTED, Finding::unknown("OVSDBDisconnected", message));
        return;
    }

    let fault = switch.bridges.iter().find_map(|bridge| switch.fault(&bridge.name));
    let ready = fault.map_or_else(
        || Finding::yes("Ready", "Open vSwitch can serve guests"),
        |fault| Finding::no(fault.reason, fault.message),
    );
    status.conditions.set(READY, ready);
    status.conditions.set(OVSDB_CONNECTED, Finding::yes("Connected", "The agent is monitoring OVSDB"));
    let ovn = match &switch.ovn_controller {
        None => Finding::no("NotConfigured", "external_ids:ovn-remote is not set"),
        Some(ovn) if ovn.connected => {
            Finding::yes("Connected", "ovn-controller is connected to the southbound database")
        }
        Some(_) => Finding::no("Disconnected", "ovn-controller is down or cut off; existing flows keep forwarding"),
    };
    status.conditions.set(OVN_CONTROLLER_CONNECTED, ovn);

    status.ovs_version.clone_from(&switch.version);
    status.dpdk_enabled = switch.dpdk_enabled;
    status.dpdk_version = Some(switch.dpdk_version.clone()).filter(|version| !version.is_empty());
    status.bridges = switch.bridges.iter().cloned().map(bridge).collect();
    status.interfaces.bonds = switch.bonds.iter().cloned().map(bond).collect();
    status.ovn_controller =
        switch.ovn_controller.clone().map(|ovn| OvnController { connected: ovn.connected, chassis_id: ovn.chassis_id });
}

fn bridge(v1::Bridge { name, ports, flows }: v1::Bridge) -> Bridge {
    Bridge { name, ports, flows, status: if flows.is_some() { Health::Active } else { Health::Down } }
}

fn bond(v1::Bond { name, mode, members, enabled_members }: v1::Bond) -> Bond {
    let status = match enabled_members {
        0 => Health::Down,
        enabled if enabled < members => Health::Degraded,
        _ => Health::Active,
    };
    Bond { name, mode, status, members, active_members: enabled_members }
}
