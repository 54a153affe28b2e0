//! The Eviction reconciler.

mod plan;
pub mod preflight;
mod report;
mod triage;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_api::kvm::eviction::{EVICTING, reason};
use drover_api::kvm::migration::{EVICTION_ANNOTATION, ORIGIN_ANNOTATION};
use drover_api::kvm::{Eviction, EvictionStatus, Migration, MigrationSpec};
use drover_api::naming;
use drover_fleet::{Contact, HostView};
use drover_runtime::{Next, Reconciler};
use futures::future::{OptionFuture, ready, try_join_all};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;

use self::plan::Plan;
use self::preflight::Preflight;
use self::triage::{History, Standing};
use crate::context::{Context, pool};
use crate::error::{Error, Result};
use crate::nova::census::Census;
use crate::nova::{Compute, gate};

/// Keeps the host closed until the moves in flight have been aborted.
const FINALIZER: &str = "kvm.c5c3.io/eviction";
/// Most obstacles go away without an event that we would see: a bridge is added, a snapshot deleted.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Nova may have a server for the host that its agent cannot see yet.
const EMPTY_RECHECK_INTERVAL: Duration = Duration::from_secs(30);
/// A guest that is starting has done so by then.
const TRANSIT_PATIENCE: Duration = Duration::from_mins(1);

pub async fn run(context: &Context) {
    // Room and free slots anywhere matter to every drain that is not over, but progress only to its own.
    let concerned = |host: Option<&str>, fleet_wide: bool| {
        let is_concerned = |eviction: &Eviction| {
            Some(eviction.spec.hypervisor.as_str()) == host
                || (fleet_wide && !matches!(eviction.state(), Some(reason::SUCCEEDED | reason::DRY_RUN)))
        };
        stream::iter(context.evictions.filter(is_concerned)).map(|eviction| eviction.name_any())
    };
    let wake = stream::select_all([
        context.fleet.changes().flat_map(|change| concerned(Some(&change.host), change.is_structural)).boxed(),
        context.hypervisors.changes().flat_map(|hypervisor| concerned(Some(&hypervisor.name_any()), false)).boxed(),
        context.evictions.changes().flat_map(|eviction| concerned(Some(&eviction.spec.hypervisor), false)).boxed(),
        context
            .migrations
            .changes()
            .filter(|migration| ready(!migration.is_active()))
            .flat_map(|migration| concerned(migration.origin(), true))
            .boxed(),
    ]);
    context.runtime.reconcile(&Evictions { context, preflights: Mutex::default() }, &context.evictions, wake).await;
}

struct Evictions<'a> {
    context: &'a Context,
    /// By the Eviction's UID, while it has guests to place.
    preflights: Mutex<HashMap<String, Preflight>>,
}

impl Reconciler for Evictions<'_> {
    type Object = Eviction;
    type Error = Error;

    const HEADLINE: &'static str = EVICTING;
    const ROUTINE: &'static [&'static str] = &[reason::RUNNING, reason::SUCCEEDED, reason::DRY_RUN, reason::CANCELLING];

    async fn reconcile(&self, eviction: &Eviction, status: &mut EvictionStatus) -> Result<Next> {
        if eviction.metadata.deletion_timestamp.is_some() {
            return self.withdraw(eviction, status).await;
        }
        match self.pursue(eviction, status).await {
            // Nova's last word stands too, unless the agent has seen a guest since.
            Err(Error::OpenStack(_))
                if eviction.state() == Some(reason::SUCCEEDED)
                    && self
                        .context
                        .fleet
                        .view(&eviction.spec.hypervisor)
                        .is_none_or(|view| view.instances.is_empty()) =>
            {
                *status = eviction.status.clone().unwrap_or_default();
                Ok(Next::After(EMPTY_RECHECK_INTERVAL))
            }
            result => result,
        }
    }
}

impl Evictions<'_> {
    async fn pursue(&self, eviction: &Eviction, status: &mut EvictionStatus) -> Result<Next> {
        let (context, host) = (self.context, &eviction.spec.hypervisor);
        if eviction.state() == Some(reason::DRY_RUN)
            || context.evictions.set_finalizer(eviction, FINALIZER, !eviction.spec.dry_run).await?
        {
            return Ok(Next::OnChange);
        }
        let Some(hypervisor) = context.hypervisors.get(host) else {
            report::unknown_host(eviction, status);
            return Ok(Next::OnChange);
        };
        // Before anything moves, or Nova would go on filling the host.
        let service = if eviction.spec.dry_run { Ok(None) } else { gate::keep(context, host).await };
        let service = service.inspect_err(|error| report::not_disabled(error, status))?;
        report::host(eviction, &hypervisor, service.as_ref(), status);

        let view = match context.fleet.live_view(host) {
            Ok(view) => view,
            Err(_) if context.fleet.view(host).is_some_and(|view| view.contact == Contact::Pending) => {
                return Ok(Next::OnChange);
            }
            // Going down is what a host is drained for. Its last word stands.
            Err(_) if eviction.state() == Some(reason::SUCCEEDED) => return Ok(Next::OnChange),
            Err(error) => return Err(error.into()),
        };
        let compute = context.compute(host);
        let census = Census::take(view, compute.as_ref(), eviction.spec.dry_run).await?;
        if census.has_servers() {
            let (settings, pool) = (context.settings.current(), pool(&hypervisor).map(|_| "the host's pool"));
            report::ignored(
                &settings.ignored_by_nova().chain(pool).chain(census.ignored_policies()).collect::<Vec<_>>(),
                status,
            );
        }
        self.drain(eviction, &census, compute.as_ref(), status).await
    }

    async fn drain(
        &self,
        eviction: &Eviction,
        census: &Census,
        compute: Option<&Compute<'_>>,
        status: &mut EvictionStatus,
    ) -> Result<Next> {
        let (context, view, uid) = (self.context, &census.view, eviction.uid().unwrap_or_default());
        let mut preflight = self.preflights.lock().remove(&uid).unwrap_or_default();
        let travellers = |history: &History| -> Vec<_> {
            view.instances
                .iter()
                .filter(|guest| census.server(guest).is_none() && history.standing(guest) == Standing::Ready)
                .collect()
        };
        preflight.refresh(context, view, &travellers(&History::of(context, view))).await?;

        let planning = context.planning.lock().await;
        let history = History::of(context, view);
        let mut plan = Plan::new(context, census, &history, &preflight);
        let patience = if eviction.spec.dry_run { Duration::ZERO } else { TRANSIT_PATIENCE };
        let in_transit = view.instances.iter().filter(|guest| history.standing(guest) == Standing::InTransit);
        plan.blocked
            .extend(preflight.overdue(in_transit.collect(), patience).map(|guest| (guest, census.overdue(guest))));
        if eviction.spec.dry_run {
            drop(planning);
            report::dry_run(&plan, view, &plan.predict(context, &view.name), context.sources.link(&view.name), status);
            return Ok(Next::OnChange);
        }
        let started = self.start_moves(eviction, view, &plan).await;
        drop(planning);
        if !view.instances.is_empty() {
            self.keep(uid, preflight);
        }

        let started = started?;
        report::progress(&plan, view, started, status);
        if view.instances.is_empty() && !history.has_unsettled_moves() {
            let loose_end = OptionFuture::from(compute.map(Compute::loose_end)).await.transpose()?.flatten();
            if let Some(what) = loose_end {
                report::awaiting(&what, status);
            } else if self.confirm_empty(eviction).await? {
                report::empty(status);
                return Ok(compute.map_or(Next::OnChange, |_| Next::After(EMPTY_RECHECK_INTERVAL)));
            }
        }
        Ok(Next::After(RECHECK_INTERVAL))
    }

    fn keep(&self, uid: String, preflight: Preflight) {
        let live: Vec<_> = self.context.evictions.all().iter().filter_map(|eviction| eviction.uid()).collect();
        let mut preflights = self.preflights.lock();
        preflights.insert(uid, preflight);
        preflights.retain(|uid, _| live.contains(uid));
    }

    /// Returns how many were started.
    async fn start_moves(&self, eviction: &Eviction, view: &Arc<HostView>, plan: &Plan<'_>) -> Result<usize> {
        let context = self.context;
        // Planning may have taken a while.
        if plan.waiting.is_empty()
            || !context.evictions.get(&eviction.name_any()).is_some_and(|now| now.drains(&view.name))
        {
            return Ok(0);
        }
        let admitted = plan.admit(context, view)?;
        let create = async |index: &usize| {
            let (guest, to) = &plan.waiting[*index];
            context.sources.admit(&view.name, guest, to.as_ref().map_or(0, |to| to.disk_bytes));
            let mut migration = Migration::new(
                "",
                MigrationSpec { instance: Some(guest.id.clone()), destination: to.as_ref().map(|to| to.host.clone()) },
            );
            migration.metadata = kube::api::ObjectMeta {
                generate_name: Some(format!("{}-", naming::stem(&guest.name))),
                labels: Some(context.runtime.scope.child_labels()),
                annotations: Some(
                    [
                        (EVICTION_ANNOTATION.into(), eviction.uid().unwrap_or_default()),
                        (ORIGIN_ANNOTATION.into(), view.name.clone()),
                    ]
                    .into(),
                ),
                finalizers: Some(vec![crate::migration::FINALIZER.into()]),
                ..Default::default()
            };
            context.migrations.create(&migration).await
        };
        Ok(try_join_all(admitted.iter().map(create)).await?.len())
    }

    /// A host is reported empty only on libvirt's own word, given just now.
    async fn confirm_empty(&self, eviction: &Eviction) -> Result<bool> {
        if eviction.state() == Some(reason::SUCCEEDED) {
            return Ok(true);
        }
        let is_empty = self.context.fleet.agent(&eviction.spec.hypervisor)?.instances(Vec::new()).await?.is_empty();
        if let Some(created) = eviction.creation_timestamp().filter(|_| is_empty) {
            self.context.metrics.drain_ended(Timestamp::now().duration_since(created.0).unsigned_abs());
        }
        Ok(is_empty)
    }

    /// The Migrations abort themselves once no Eviction wants them. This waits for that.
    async fn withdraw(&self, eviction: &Eviction, status: &mut EvictionStatus) -> Result<Next> {
        let (context, host) = (self.context, eviction.spec.hypervisor.as_str());
        self.preflights.lock().remove(&eviction.uid().unwrap_or_default());
        let mut others: Vec<_> =
            context.evictions.filter(|other| other.drains(host)).iter().map(|other| other.name_any()).collect();
        others.sort();
        let aborting = if others.is_empty() { context.drain_moves(host) } else { 0 };
        let service = gate::keep(context, host).await?;
        // Two passes, so that whoever watches the object sees its last status before it goes.
        if report::withdrawn(aborting, &others, service.as_ref(), status) {
            context.evictions.set_finalizer(eviction, FINALIZER, false).await?;
        }
        Ok(Next::After(RECHECK_INTERVAL))
    }
}
