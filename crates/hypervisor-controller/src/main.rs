//! Discovers hosts, mirrors what their agents report, turns maintenance into Evictions, and enrols the agents.
//! With OpenStack, it also takes each host into Nova and out again.

mod authority;
mod discovery;
mod enrolment;
mod hypervisor;
mod lifecycle;
mod ovs_node;
mod status;

use std::sync::Arc;

use clap::Parser;
use drover_api::kvm::{Eviction, Hypervisor};
use drover_api::naming::HYPERVISOR_LABEL;
use drover_api::ovs::OvsNode;
use drover_fleet::Fleet;
use drover_rpc::credentials::CredentialFlags;
use drover_runtime::{Cache, Runtime};
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::runtime::watcher;

/// Discovers KVM hosts and reports their state.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// A label selector for the Nodes that are hypervisors.
    #[arg(long, default_value = HYPERVISOR_LABEL)]
    node_selector: String,
    /// The port on which the Nodes' agents listen.
    #[arg(long, default_value_t = 16510)]
    agent_port: u16,
    /// The namespace for OVSNodes. [default: this controller's]
    #[arg(long)]
    ovs_namespace: Option<String>,
    #[command(flatten)]
    runtime: drover_runtime::RuntimeFlags,
    #[command(flatten)]
    credentials: CredentialFlags,
    #[command(flatten)]
    enrolment: enrolment::EnrolmentFlags,
    #[command(flatten)]
    openstack: drover_openstack::LoginFlags,
}

pub struct Context {
    runtime: Runtime,
    agent_port: u16,
    fleet: Fleet,
    nodes: Cache<Node>,
    hypervisors: Cache<Hypervisor>,
    evictions: Cache<Eviction>,
    ovs_nodes: Cache<OvsNode>,
    cloud: Option<lifecycle::Cloud>,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let runtime = Runtime::start("hypervisor", flags.runtime).await?;
    let credentials = match flags.enrolment.start(&runtime).await? {
        Some(own) => own,
        None => flags.credentials.start(None).await?,
    };

    let (client, scope) = (&runtime.client, &runtime.scope);
    let ours = watcher::Config::default().labels(&format!("{},{}", flags.node_selector, scope.selector()));
    let (nodes, hypervisors, evictions, ovs_nodes) = tokio::join!(
        Cache::cluster(client, ours, keep_addresses_and_conditions),
        Cache::cluster(client, scope.watch(), |_| {}),
        Cache::cluster(client, scope.watch(), |_| {}),
        Cache::namespaced(client, flags.ovs_namespace.as_deref().or(Some(&runtime.namespace)), scope.watch()),
    );
    let metrics = runtime.metrics.clone();
    let fleet = Fleet::new(
        credentials,
        None,
        Arc::new(move |method, result, took| metrics.record_call("agent", method, result, took)),
    );
    let context = Context {
        runtime: runtime.clone(),
        agent_port: flags.agent_port,
        fleet,
        nodes,
        hypervisors,
        evictions,
        ovs_nodes,
        cloud: lifecycle::Cloud::new(&runtime, flags.openstack).await,
    };

    let work = async |_| {
        hypervisor::register_metrics(&context);
        tokio::join!(
            discovery::run(&context),
            hypervisor::run(&context),
            ovs_node::run(&context),
            lifecycle::run(&context)
        );
    };
    Box::pin(runtime.lead(work)).await
}

fn keep_addresses_and_conditions(node: &mut Node) {
    node.status = node.status.take().map(|NodeStatus { addresses, conditions, .. }| NodeStatus {
        addresses,
        conditions,
        ..NodeStatus::default()
    });
}
