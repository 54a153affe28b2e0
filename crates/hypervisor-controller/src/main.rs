//! Discovers hosts, mirrors what their agents report, turns maintenance into Evictions, and enrols the agents.
//! It rolls out updates and certificates, and fences dead hosts. With OpenStack,
//! it also takes each host into Nova and out again.

mod authority;
mod certificate;
mod discovery;
mod enrolment;
mod error;
mod evictions;
mod ha;
mod hypervisor;
mod incidents;
mod lifecycle;
mod memo;
mod ovs_node;
mod settings;
mod shutdown;
mod status;
mod update;

use std::sync::Arc;

use clap::Parser;
use drover_api::kvm::{Eviction, Hypervisor};
use drover_api::naming::HYPERVISOR_LABEL;
use drover_api::ovs::OvsNode;
use drover_fleet::{Fleet, Leader};
use drover_rpc::credentials::CredentialFlags;
use drover_runtime::{Cache, Runtime, Settings, Term};
use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Node, NodeStatus, Secret};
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
    /// Those of our own namespace.
    secrets: Cache<Secret>,
    settings: Arc<Settings<settings::Tunables>>,
    cloud: Option<lifecycle::Cloud>,
}

impl Context {
    /// The hosts whose agents report something new.
    fn news(&self) -> BoxStream<'static, String> {
        self.fleet.changes().filter_map(async |change| change.is_structural.then_some(change.host)).boxed()
    }

    /// Every host, whenever the settings change.
    fn reconfigured(&self) -> BoxStream<'_, String> {
        self.settings
            .changes()
            .flat_map(|()| futures::stream::iter(self.hypervisors.all()))
            .map(|it| drover_runtime::key(&*it))
            .boxed()
    }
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
    let not_helms = watcher::Config::default().fields("type!=helm.sh/release.v1");
    let (nodes, hypervisors, evictions, ovs_nodes, secrets, settings) = tokio::join!(
        Cache::cluster(client, ours, keep_addresses_and_conditions),
        Cache::cluster(client, scope.watch(), |_| {}),
        Cache::cluster(client, scope.watch(), |_| {}),
        Cache::namespaced(client, flags.ovs_namespace.as_deref().or(Some(&runtime.namespace)), scope.watch()),
        Cache::namespaced(client, Some(&runtime.namespace), not_helms),
        Settings::watch(&runtime, None),
    );

    let work = async |term: Term| {
        let leader = Leader { controller: runtime.controller, term: term.0 };
        let context = &Context {
            runtime: runtime.clone(),
            agent_port: flags.agent_port,
            fleet: Fleet::new(credentials, leader, Arc::new(runtime.metrics.call_recorder("agent"))),
            nodes,
            hypervisors,
            evictions,
            ovs_nodes,
            secrets,
            settings,
            cloud: lifecycle::Cloud::new(&runtime, flags.openstack),
        };
        hypervisor::register_metrics(context);
        tokio::join!(
            discovery::run(context),
            hypervisor::run(context),
            ovs_node::run(context),
            lifecycle::run(context),
            update::run(context),
            certificate::run(context),
            ha::run(context),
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
