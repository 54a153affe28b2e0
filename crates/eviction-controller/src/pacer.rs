//! Watches each source's running moves, learns from them, and passes on the scheduler's orders.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::kvm::Migration;
use drover_api::kvm::migration::Operation;
use drover_fleet::HostView;
use drover_fleet::schedule::ladder::{Order, Rules};
use drover_fleet::schedule::{self, Cost, Flight, Link, Meter};
use drover_rpc::v1::{Instance, Measurement};
use futures::StreamExt;
use futures::future::join_all;
use kube::ResourceExt;
use parking_lot::Mutex;
use tracing::{debug, info};

use crate::context::Context;
use crate::nova::job_of;

/// After this long without a move, what was learnt about a host is only a first guess.
const STALE_AFTER: Duration = Duration::from_secs(5);
const DIRTY_RATE_KEPT: Duration = Duration::from_hours(24);

/// What has been learnt about one source. It only guides the schedule, so losing it in a restart costs a little time.
#[derive(Default)]
struct Source {
    meter: Meter,
    measured: HashMap<String, Measurement>,
    /// Of each guest that was admitted: its memory size, and how much disk it has to copy.
    admitted: HashMap<String, (u64, u64)>,
    /// The dirty rate of the last guest of each memory size. It stands in for guests that could not be sampled.
    dirty_by_size: HashMap<u64, u64>,
    last_move: Option<Instant>,
}

#[derive(Default)]
pub struct Sources {
    hosts: Mutex<HashMap<String, Source>>,
    /// Each guest's dirty rate in its last move, and when that was.
    last_dirty: Mutex<HashMap<String, (u64, Instant)>>,
}

impl Sources {
    fn with<T>(&self, host: &str, use_it: impl FnOnce(&mut Source) -> T) -> T {
        use_it(self.hosts.lock().entry(host.into()).or_default())
    }

    pub fn forget(&self, host: &str) {
        self.hosts.lock().remove(host);
    }

    pub fn set_measurements(&self, host: &str, measured: HashMap<String, Measurement>) {
        self.last_dirty.lock().retain(|_, (_, seen)| seen.elapsed() < DIRTY_RATE_KEPT);
        self.with(host, |source| {
            (source.measured, source.admitted, source.dirty_by_size) = (measured, HashMap::new(), HashMap::new());
        });
    }

    pub fn admit(&self, host: &str, guest: &Instance, disk_bytes: u64) {
        self.with(host, |source| source.admitted.insert(guest.id.clone(), (guest.memory_bytes(), disk_bytes)));
    }

    /// The host's own link, or else the most recently used one, if any has been seen.
    pub fn link(&self, host: &str) -> Option<Link> {
        let sources = self.hosts.lock();
        let own = sources.get(host).and_then(|source| source.meter.link());
        own.or_else(|| sources.values().max_by_key(|source| source.last_move)?.meter.link())
    }

    pub fn cost(&self, host: &str, guest: &Instance) -> Cost {
        self.with(host, |source| {
            let disk = source.admitted.get(&guest.id).map_or(0, |(_, disk)| *disk);
            if !guest.is_active() {
                return Cost { memory: 0, disk, dirty_rate: Some(0) };
            }
            let (size, measured) = (guest.memory_bytes(), source.measured.get(&guest.id).copied().unwrap_or_default());
            let dirty_rate = measured
                .dirty_rate
                .or_else(|| Some(self.last_dirty.lock().get(&guest.id)?.0))
                .or(source.dirty_by_size.get(&size).copied());
            Cost { memory: measured.resident_bytes.unwrap_or(size).min(size), disk, dirty_rate }
        })
    }
}

/// One source's moves that have been admitted and still need its link or its attention, oldest first.
pub struct Airspace {
    view: Arc<HostView>,
    moves: Vec<(String, Cost, Rules)>,
}

/// Whether a move counts against the limits. One whose job is over does not, though it has yet to be settled.
pub fn is_in_flight(context: &Context, migration: &Migration) -> bool {
    let Some(view) = migration.origin().and_then(|origin| context.fleet.view(origin)).filter(|_| migration.is_active())
    else {
        return false;
    };
    // Only a server's move has no destination at first.
    if migration.nova().is_some() || migration.destination().is_none() {
        return migration.operation() != Operation::Finishing;
    }
    // A move that waits for a silent host must not hold up the others.
    let can_begin = || {
        migration.operation() != Operation::Finishing
            && migration.destination().is_some_and(|host| context.fleet.live_view(host).is_ok())
    };
    let departure = view.departures.get(&migration.uid().unwrap_or_default());
    view.fault().is_none() && departure.map_or_else(can_begin, |departure| !departure.ended)
}

impl Airspace {
    pub fn of(context: &Context, view: Arc<HostView>) -> Self {
        let mut migrations =
            context.migrations.filter(|migration| migration.is_active() && migration.origin() == Some(&view.name));
        migrations.retain(|migration| is_in_flight(context, migration));
        migrations.sort_by_key(|migration| (migration.creation_timestamp(), migration.uid()));
        let rules = context.settings.current().rules();
        let describe = |migration: &Arc<Migration>| {
            let guest = migration.instance().and_then(|id| view.instance(id));
            let cost = guest.map_or_default(|guest| context.sources.cost(&view.name, guest));
            let id = job_of(migration, &view).map(|job| job.id.clone()).or_else(|| migration.uid());
            (id.unwrap_or_default(), cost, rules.with(guest.and_then(|guest| guest.policy.as_deref())))
        };
        let moves = migrations.iter().map(describe).collect();
        Self { view, moves }
    }

    pub fn flights(&self) -> Vec<Flight<'_>> {
        self.moves.iter().map(|(id, cost, _)| Flight { cost: *cost, departure: self.view.departures.get(id) }).collect()
    }

    /// Each move's ID, rules and bandwidth in MiB/s.
    pub fn paced(&self, context: &Context) -> impl Iterator<Item = (&str, Rules, u64)> {
        let link = context.sources.link(&self.view.name).unwrap_or_default();
        let bandwidths = schedule::pace(&self.flights(), &link, &context.settings.current().limits());
        self.moves.iter().zip(bandwidths).map(|((id, _, rules), bandwidth)| (id.as_str(), *rules, bandwidth))
    }
}

pub async fn run(context: &Context) {
    // Orders are worked out afresh from each report, so one that is skipped or fails is not lost.
    let ordering = Mutex::new(HashSet::new());
    let pace = async |change: drover_fleet::Change| {
        let Some(view) = context.fleet.view(&change.host).filter(|view| !view.departures.is_empty()) else { return };
        let airspace = Airspace::of(context, view);
        learn(context, &airspace);
        if ordering.lock().insert(change.host.clone()) {
            give_orders(context, &airspace).await;
            ordering.lock().remove(&change.host);
        }
    };
    context.fleet.changes().for_each_concurrent(None, pace).await;
}

fn learn(context: &Context, airspace: &Airspace) {
    let flights = airspace.flights();
    context.sources.with(&airspace.view.name, |source| {
        if !flights.is_empty() {
            if source.last_move.replace(Instant::now()).is_some_and(|last| last.elapsed() > STALE_AFTER) {
                source.meter.restart();
            }
            source.meter.observe(&flights);
        }
        // Also those that have ended: QEMU gives no rate until a pass is over, and a quiet guest has few.
        for departure in airspace.view.departures.values().filter(|departure| !departure.offline) {
            let stats = departure.stats.filter(|stats| stats.throttle_percent == 0);
            let Some(rate) = stats.map(|stats| stats.dirty_rate).filter(|rate| *rate > 0 || departure.completed) else {
                continue;
            };
            let Some((size, _)) = source.admitted.get(&departure.instance_id) else { continue };
            let of_size = source.dirty_by_size.entry(*size).or_default();
            if rate > 0 {
                *of_size = rate;
                context.sources.last_dirty.lock().insert(departure.instance_id.clone(), (rate, Instant::now()));
            }
        }
    });
}

async fn give_orders(context: &Context, airspace: &Airspace) {
    let Ok(agent) = context.fleet.agent(&airspace.view.name) else { return };
    // Nova steers its own jobs.
    let ours = |id| airspace.view.departures.get(id).filter(|departure| !departure.destination.is_empty());
    let orders =
        airspace.paced(context).filter_map(|(id, rules, bandwidth)| Some((id, rules.order(ours(id)?, bandwidth)?)));
    let give = async |(id, order): (&str, Order)| {
        let result = match order {
            Order::Tune(tuning) => {
                debug!(id, ?tuning, "tuning a move");
                agent.tune(id, tuning).await
            }
            Order::Abort(cause) => {
                info!(id, reason = cause.reason, "aborting a move: {}", cause.message);
                agent.abort(id, &cause.reason, &cause.message).await
            }
        };
        _ = result.inspect_err(|error| debug!(id, %error, "an order was not taken"));
    };
    join_all(orders.map(give)).await;
}
