//! The Hypervisor reconciler.

use std::sync::Arc;

use drover_api::kvm::hypervisor::{OFFBOARDED, READY};
use drover_api::kvm::recovery::{BMC_REACHABLE, FENCED, Fate};
use drover_api::kvm::update::OPERATING_SYSTEM_UPDATE;
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_runtime::{Next, Reconciler};
use futures::StreamExt;
use futures::stream::select_all;
use kube::ResourceExt;

use crate::error::{Error, Result};
use crate::evictions::{self, Purpose};
use crate::incidents::Incidents;
use crate::status::{self, Observed};
use crate::{Context, shutdown};

pub async fn run(context: &Context) {
    let wake = select_all([
        context.news(),
        context.ovs_nodes.changes().map(|ovs_node| ovs_node.name_any()).boxed(),
        context.nodes.changes().map(|node| node.name_any()).boxed(),
        context.evictions.changes().map(|eviction| eviction.spec.hypervisor.clone()).boxed(),
    ]);
    context
        .runtime
        .reconcile(&Hypervisors(context, Incidents::new(&context.runtime)), &context.hypervisors, wake)
        .await;
}

struct Hypervisors<'a>(&'a Context, Incidents);

impl Reconciler for Hypervisors<'_> {
    type Object = Hypervisor;
    type Error = Error;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &["Ready", "Evicting", "Evicted", "Onboarding", "Offboarded", "Rebooting"];
    const CONCURRENCY: u16 = 16;

    async fn reconcile(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> Result<Next> {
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
        self.keep_maintenance(hypervisor).await?;
        if let Some(view) = &view {
            self.1.announce(&context.runtime, hypervisor, &view.system.incidents, status);
            shutdown::keep(context, hypervisor, view).await?;
        }
        self.keep_ovs_node(
            hypervisor,
            view.is_some_and(|view| view.switch.as_ref().is_some_and(|switch| switch.present)),
        )
        .await?;
        Ok(Next::OnChange)
    }
}

impl Hypervisors<'_> {
    /// The host is closed while `spec.maintenance` is set or it is being offboarded.
    async fn keep_maintenance(&self, hypervisor: &Hypervisor) -> kube::Result<()> {
        let maintenance = hypervisor.spec.draining_mode().map(|mode| format!("spec.maintenance is {mode}"));
        let cause =
            maintenance.or_else(|| hypervisor.condition(OFFBOARDED).map(|_| "The Node is being terminated".into()));
        let given = hypervisor.spec.maintenance_reason.clone().filter(|reason| !reason.is_empty());
        evictions::keep(self.0, hypervisor, Purpose::Maintenance, cause.map(|cause| given.unwrap_or(cause)))
            .await
            .map(drop)
    }

    async fn keep_ovs_node(&self, hypervisor: &Hypervisor, has_switch: bool) -> kube::Result<()> {
        if has_switch && self.0.ovs_nodes.get(&hypervisor.name_any()).is_none() {
            self.0.ovs_nodes.create(&crate::ovs_node::for_host(self.0, hypervisor)).await?;
        }
        Ok(())
    }
}

/// A host's state, if the metric has one, and its value.
type Sample<'a> = Option<(Option<&'a str>, f64)>;

pub fn register_metrics(context: &Context) {
    let per_host = |name, help, read: fn(&Hypervisor) -> Sample| {
        let hypervisors = context.hypervisors.clone();
        let sample = move |hypervisor: Arc<Hypervisor>| {
            let (state, value) = read(&hypervisor)?;
            let state = state.map(|state| ("state", state.to_owned()));
            Some(([("hypervisor", hypervisor.name_any())].into_iter().chain(state).collect(), value))
        };
        context.runtime.metrics.gauge(name, help, move || hypervisors.all().into_iter().filter_map(sample).collect());
    };
    per_host("hypervisor_state", "One for each host, with its Ready condition's reason", |it| state(it, READY));
    per_host("hypervisor_update", "One for each host with an update, with its step", |it| {
        state(it, OPERATING_SYSTEM_UPDATE)
    });
    per_host("hypervisor_fence", "One for each suspect or fenced host, with its state", |it| state(it, FENCED));
    per_host("hypervisor_bmc", "One for each host with a BMC, with the last check's result", |it| {
        state(it, BMC_REACHABLE)
    });
    per_host("hypervisor_guests_down", "Guests of a fenced host that do not run elsewhere", |it| {
        Some((None, it.fence()?.guests.iter().filter(|guest| guest.state != Fate::Restarted).count() as f64))
    });
    per_host("hypervisor_certificate_expiry_seconds", "When libvirt's certificate expires, in Unix time", |it| {
        Some((None, it.status.as_ref()?.certificate_expiry.as_ref()?.0.as_second() as f64))
    });
}

fn state<'a>(hypervisor: &'a Hypervisor, condition: &str) -> Sample<'a> {
    Some((Some(&hypervisor.condition(condition)?.reason), 1.0))
}
