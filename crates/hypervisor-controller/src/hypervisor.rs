//! The Hypervisor reconciler.

use std::sync::Arc;

use drover_api::kvm::hypervisor::{OFFBOARDED, READY};
use drover_api::kvm::{Eviction, EvictionSpec, Hypervisor, HypervisorStatus};
use drover_api::naming;
use drover_runtime::{Next, Reconciler};
use futures::StreamExt;
use futures::future::ready;
use futures::stream::select_all;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use crate::Context;
use crate::status::{self, Observed};

pub async fn run(context: &Context) {
    let wake = select_all([
        context.fleet.changes().filter_map(|change| ready(change.is_structural.then_some(change.host))).boxed(),
        context.ovs_nodes.changes().map(|ovs_node| ovs_node.name_any()).boxed(),
        context.nodes.changes().map(|node| node.name_any()).boxed(),
        context.evictions.changes().map(|eviction| eviction.spec.hypervisor.clone()).boxed(),
    ]);
    context.runtime.reconcile(&Hypervisors(context), &context.hypervisors, wake).await;
}

struct Hypervisors<'a>(&'a Context);

impl Reconciler for Hypervisors<'_> {
    type Object = Hypervisor;
    type Error = kube::Error;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &["Ready", "Evicting", "Evicted", "Onboarding", "Offboarded"];
    const CONCURRENCY: u16 = 16;

    async fn reconcile(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> kube::Result<Next> {
        let (context, name) = (self.0, hypervisor.name_any());
        let node = context.nodes.get(&name);
        status::locate(hypervisor, node.as_deref(), context.agent_port, status);
        context.fleet.set_address(&name, status.agent_address.as_deref());

        let (view, evictions) =
            (context.fleet.view(&name), context.evictions.filter(|eviction| eviction.closes(&name)));
        status::describe(
            &Observed {
                hypervisor,
                node: node.as_deref(),
                view: view.as_deref(),
                evictions: &evictions,
                has_openstack: context.cloud.is_some(),
            },
            status,
        );
        self.keep_maintenance(hypervisor, &evictions).await?;
        self.keep_ovs_node(
            hypervisor,
            view.is_some_and(|view| view.switch.as_ref().is_some_and(|switch| switch.present)),
        )
        .await?;
        Ok(Next::OnChange)
    }
}

impl Hypervisors<'_> {
    /// One Eviction of our own while `spec.maintenance` is set or the host is offboarded, and none otherwise.
    /// Others' are left alone.
    async fn keep_maintenance(&self, hypervisor: &Hypervisor, evictions: &[Arc<Eviction>]) -> kube::Result<()> {
        let name = hypervisor.name_any();
        let is_ours = |eviction: &&Arc<Eviction>| {
            eviction.drains(&name)
                && eviction.owner_references().iter().any(|owner| Some(&owner.uid) == hypervisor.metadata.uid.as_ref())
        };
        let ours: Vec<_> = evictions.iter().filter(is_ours).collect();
        let is_leaving = hypervisor.status.as_ref().is_some_and(|status| status.conditions.get(OFFBOARDED).is_some());
        let maintenance = hypervisor.spec.draining_mode().map(|mode| format!("spec.maintenance is {mode}"));
        match maintenance.or_else(|| is_leaving.then(|| "The Node is being terminated".into())) {
            Some(cause) if ours.is_empty() && hypervisor.metadata.deletion_timestamp.is_none() => {
                let given = hypervisor.spec.maintenance_reason.clone().filter(|reason| !reason.is_empty());
                let reason = given.unwrap_or(cause);
                let named = ObjectMeta {
                    generate_name: Some(format!("{}-maintenance-", naming::stem(&name))),
                    ..ObjectMeta::default()
                };
                let metadata = self.0.runtime.scope.child_of(hypervisor, named);
                let spec = EvictionSpec { hypervisor: name, reason, dry_run: false };
                self.0.evictions.create(&Eviction { metadata, spec, status: None }).await?;
            }
            Some(_) => {}
            None => {
                for eviction in ours {
                    self.0.evictions.delete(eviction).await?;
                }
            }
        }
        Ok(())
    }

    async fn keep_ovs_node(&self, hypervisor: &Hypervisor, has_switch: bool) -> kube::Result<()> {
        if has_switch && self.0.ovs_nodes.get(&hypervisor.name_any()).is_none() {
            self.0.ovs_nodes.create(&crate::ovs_node::for_host(self.0, hypervisor)).await?;
        }
        Ok(())
    }
}

pub fn register_metrics(context: &Context) {
    let hypervisors = context.hypervisors.clone();
    context.runtime.metrics.gauge(
        "hypervisor_state",
        "One for each host, with its Ready condition's reason",
        move || {
            let sample = |hypervisor: Arc<Hypervisor>| {
                let state = hypervisor.status.as_ref()?.conditions.reason(READY)?.to_owned();
                Some((vec![("hypervisor", hypervisor.name_any()), ("state", state)], 1.0))
            };
            hypervisors.all().into_iter().filter_map(sample).collect()
        },
    );
}
