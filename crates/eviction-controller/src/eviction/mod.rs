//! The Eviction reconciler.

pub mod preflight;
mod report;
mod triage;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_api::kvm::eviction::{EVICTING, reason};
use drover_api::kvm::migration::{EVICTION_ANNOTATION, ORIGIN_ANNOTATION, Operation, SUCCEEDED};
use drover_api::kvm::{Eviction, EvictionStatus, Migration, MigrationSpec};
use drover_api::naming;
use drover_fleet::placement::{Destination, Traveller};
use drover_fleet::schedule::simulate::{Job, simulate};
use drover_fleet::schedule::{self, Cost, Traffic};
use drover_fleet::{Contact, HostView};
use drover_rpc::v1::{Blocker, Instance};
use drover_runtime::{Next, Reconciler};
use futures::future::{ready, try_join_all};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;

use self::preflight::Preflight;
use self::triage::{History, Standing};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::pacer::{Airspace, is_in_flight};

/// Keeps the host closed until the moves in flight have been aborted.
const FINALIZER: &str = "kvm.c5c3.io/eviction";
/// Most obstacles go away without an event that we would see: a bridge is added, a snapshot deleted.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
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

/// What is to become of the guests on a host. One that is in no list will be looked at again in a moment.
#[derive(Default)]
pub struct Plan<'a> {
    /// With where to, if that is known.
    moving: Vec<(&'a Instance, Option<Destination>)>,
    waiting: Vec<(&'a Instance, Destination)>,
    blocked: Vec<(&'a Instance, Blocker)>,
}

impl Reconciler for Evictions<'_> {
    type Object = Eviction;
    type Error = Error;

    const HEADLINE: &'static str = EVICTING;
    const ROUTINE: &'static [&'static str] = &[reason::RUNNING, reason::SUCCEEDED, reason::DRY_RUN, reason::CANCELLING];

    async fn reconcile(&self, eviction: &Eviction, status: &mut EvictionStatus) -> Result<Next> {
        let (context, host) = (self.context, &eviction.spec.hypervisor);
        if eviction.metadata.deletion_timestamp.is_some() {
            return self.withdraw(eviction, status).await;
        }
        if eviction.state() == Some(reason::DRY_RUN)
            || context.evictions.set_finalizer(eviction, FINALIZER, !eviction.spec.dry_run).await?
        {
            return Ok(Next::OnChange);
        }
        let Some(hypervisor) = context.hypervisors.get(host) else {
            report::unknown_host(eviction, status);
            return Ok(Next::OnChange);
        };
        report::host(eviction, &hypervisor, status);

        let view = match context.fleet.live_view(host) {
            Ok(view) => view,
            Err(_) if context.fleet.view(host).is_some_and(|view| view.contact == Contact::Pending) => {
                return Ok(Next::OnChange);
            }
            // Going down is what a host is drained for. Its last word stands.
            Err(_) if eviction.state() == Some(reason::SUCCEEDED) => return Ok(Next::OnChange),
            Err(error) => return Err(error.into()),
        };
        self.drain(eviction, &view, status).await
    }
}

impl Evictions<'_> {
    async fn drain(&self, eviction: &Eviction, view: &Arc<HostView>, status: &mut EvictionStatus) -> Result<Next> {
        let (context, uid) = (self.context, eviction.uid().unwrap_or_default());
        let mut preflight = self.preflights.lock().remove(&uid).unwrap_or_default();
        let travellers = |history: &History| -> Vec<_> {
            view.instances.iter().filter(|guest| history.standing(guest) == Standing::Ready).collect()
        };
        preflight.refresh(context, view, &travellers(&History::of(context, view))).await?;

        let planning = context.planning.lock().await;
        let history = History::of(context, view);
        let mut plan = plan(context, view, &history, &preflight);
        let patience = if eviction.spec.dry_run { Duration::ZERO } else { TRANSIT_PATIENCE };
        let in_transit = view.instances.iter().filter(|guest| history.standing(guest) == Standing::InTransit);
        plan.blocked.extend(preflight.overdue(in_transit.collect(), patience).map(|guest| {
            (guest, Blocker::new("InTransit", "it is starting, arriving, or frozen by a move that someone else began"))
        }));
        if eviction.spec.dry_run {
            drop(planning);
            report::dry_run(
                &plan,
                view,
                &predict(context, &view.name, &plan),
                context.sources.link(&view.name),
                status,
            );
            return Ok(Next::OnChange);
        }
        let started = self.start_moves(eviction, view, &plan).await;
        drop(planning);
        if !view.instances.is_empty() {
            self.keep(uid, preflight);
        }

        let started = started?;
        if view.instances.is_empty() && !history.has_unsettled_moves() && self.confirm_empty(eviction).await? {
            report::empty(status);
            return Ok(Next::OnChange);
        }
        report::progress(&plan, view, started, status);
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
        let active = context.migrations.filter(Migration::is_active);
        let mut traffic = Traffic::default();
        for destination in active
            .iter()
            .filter(|migration| is_in_flight(context, migration))
            .filter_map(|migration| migration.destination())
        {
            traffic.add(destination);
        }
        let queue: Vec<_> =
            plan.waiting.iter().map(|(guest, to)| (cost(context, &view.name, guest, to), to.host.as_str())).collect();
        let (link, limits) =
            (context.sources.link(&view.name).unwrap_or_default(), context.settings.current().limits());
        let airspace = Airspace::of(context, context.fleet.live_view(&view.name)?);
        let admitted = schedule::admit(&airspace.flights(), &queue, &link, &limits, &mut traffic);

        let create = async |index: &usize| {
            let (guest, to) = &plan.waiting[*index];
            context.sources.admit(&view.name, guest, to.disk_bytes);
            let mut migration = Migration::new(
                "",
                MigrationSpec { instance: Some(guest.id.clone()), destination: Some(to.host.clone()) },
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
        let is_ours = |migration: &Migration| {
            // One that is over but for a silent host may wait for ever, and need not keep this host closed.
            let reason = migration.status.as_ref().and_then(|status| status.conditions.reason(SUCCEEDED));
            let is_stranded =
                migration.operation() == Operation::Finishing && reason != Some(crate::migration::IN_PROGRESS);
            migration.is_active() && !is_stranded && migration.eviction().is_some() && migration.origin() == Some(host)
        };
        let aborting = if others.is_empty() { context.migrations.filter(is_ours).len() } else { 0 };
        // Two passes, so that whoever watches the object sees its last status before it goes.
        if report::withdrawn(aborting, &others, status) {
            context.evictions.set_finalizer(eviction, FINALIZER, false).await?;
        }
        Ok(Next::After(RECHECK_INTERVAL))
    }
}

fn plan<'a>(context: &Context, view: &'a HostView, history: &History, preflight: &Preflight) -> Plan<'a> {
    let (mut plan, mut ready) = (Plan::default(), Vec::new());
    for guest in &view.instances {
        match history.standing(guest) {
            Standing::Moving(to) => {
                let disk_bytes = context.sources.cost(&view.name, guest).disk;
                plan.moving.push((guest, to.map(|host| Destination { host, disk_bytes })));
            }
            Standing::Blocked(blocker) => plan.blocked.push((guest, blocker)),
            Standing::Ready if preflight.covers(guest) => ready.push(guest),
            Standing::Ready | Standing::Deferred | Standing::InTransit => {}
        }
    }
    let travellers: Vec<_> =
        ready.iter().map(|instance| Traveller { instance, failed_at: history.failed_at(instance) }).collect();
    for (guest, placed) in ready.iter().zip(preflight.place(context, &view.name, &travellers)) {
        match placed {
            Ok(destination) => plan.waiting.push((guest, destination)),
            Err(blocker) => plan.blocked.push((guest, blocker)),
        }
    }
    plan
}

fn cost(context: &Context, host: &str, guest: &Instance, to: &Destination) -> Cost {
    Cost { disk: to.disk_bytes, ..context.sources.cost(host, guest) }
}

fn predict(context: &Context, host: &str, plan: &Plan) -> Vec<schedule::simulate::Run> {
    let settings = context.settings.current();
    let jobs = plan.waiting.iter().map(|(guest, to)| {
        let cost = cost(context, host, guest, to);
        // The scheduler fears the worst of a guest that it knows nothing about, but most guests are quiet.
        Job {
            cost: Cost { dirty_rate: cost.dirty_rate.or(Some(0)), ..cost },
            destination: &to.host,
            rules: settings.rules().with(guest.policy.as_deref()),
        }
    });
    let link = schedule::Link { is_measured: true, ..context.sources.link(host).unwrap_or_default() };
    simulate(&jobs.collect::<Vec<_>>(), &link, &settings.limits())
}
