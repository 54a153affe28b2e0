//! What is to become of each guest on a host, which moves start now, and how long all of it should take.

use drover_api::kvm::Migration;
use drover_fleet::placement::{Destination, Traveller};
use drover_fleet::schedule::simulate::{Job, Run, simulate};
use drover_fleet::schedule::{self, Cost, Link, Traffic};
use drover_fleet::{AgentError, HostView};
use drover_rpc::v1::{Blocker, Instance};

use super::preflight::Preflight;
use super::triage::{History, Standing};
use crate::context::Context;
use crate::nova::census::Census;
use crate::pacer::{Airspace, is_in_flight};

/// Nova schedules, binds ports and connects volumes before it sends a byte.
const NOVA_SETUP_SECONDS: f64 = 3.0;

/// A guest that is in no list will be looked at again in a moment.
#[derive(Default)]
pub struct Plan<'a> {
    /// With where to, if that is known.
    pub moving: Vec<(&'a Instance, Option<Destination>)>,
    /// With where to, unless Nova chooses.
    pub waiting: Vec<(&'a Instance, Option<Destination>)>,
    pub blocked: Vec<(&'a Instance, Blocker)>,
    /// Also true of a guest that the host no longer has, until its move is over.
    pub is_any_leaving: bool,
}

impl<'a> Plan<'a> {
    pub fn new(context: &Context, census: &'a Census, history: &History, preflight: &Preflight) -> Self {
        let mut plan = Self { is_any_leaving: history.is_any_leaving(), ..Self::default() };
        let (view, mut ready) = (&census.view, Vec::new());
        let updated = if census.has_servers() { context.updated_in_nova(&view.name) } else { Vec::new() };
        let mut rooms = context.rooms(&updated, &context.migrations.filter(Migration::is_active));
        // Nova checks the suggestion. If it refuses, it chooses by itself the next time.
        let mut suggest = |guest: &Instance| {
            let fitting = updated.iter().zip(&mut rooms).filter(|(_, room)| room.objection(guest).is_none());
            let (host, room) = fitting.max_by_key(|(host, room)| (room.free_memory(), &host.name))?;
            room.take(guest);
            Some(Destination { host: host.name.clone(), disk_bytes: 0 })
        };
        for guest in &view.instances {
            match (history.standing(guest), census.server(guest)) {
                (Standing::Moving(to), _) => {
                    let disk_bytes = context.sources.cost(&view.name, guest).disk;
                    plan.moving.push((guest, to.map(|host| Destination { host, disk_bytes })));
                }
                (_, Some(Err(blocker))) => plan.blocked.push((guest, blocker.clone())),
                (Standing::Blocked(blocker), _) => plan.blocked.push((guest, blocker)),
                (Standing::Ready, Some(Ok(_))) if history.failures(guest).is_empty() => {
                    plan.waiting.push((guest, suggest(guest)));
                }
                (Standing::Ready, Some(Ok(_))) => plan.waiting.push((guest, None)),
                (Standing::Ready, None) if preflight.covers(guest) => ready.push(guest),
                (Standing::Ready | Standing::Deferred | Standing::InTransit, _) => {}
            }
        }
        let travellers: Vec<_> =
            ready.iter().map(|instance| Traveller { instance, failed_at: history.failed_at(instance) }).collect();
        for (guest, placed) in ready.iter().zip(preflight.place(context, &view.name, &travellers)) {
            match placed {
                Ok(destination) => plan.waiting.push((guest, Some(destination))),
                Err(blocker) => plan.blocked.push((guest, blocker)),
            }
        }
        plan
    }

    /// Each waiting move's cost and destination. A server counts against no host's limit, so its ID stands in.
    fn queue(&self, context: &Context, host: &str) -> Vec<(Cost, &str)> {
        let entry = |(guest, to): &'_ (&'a Instance, Option<Destination>)| Cost {
            disk: to.as_ref().map_or(0, |to| to.disk_bytes),
            ..context.sources.cost(host, guest)
        };
        self.waiting.iter().map(|it| (entry(it), it.1.as_ref().map_or(&*it.0.id, |to| &to.host))).collect()
    }

    fn link(&self, context: &Context, host: &str) -> Link {
        let link = context.sources.link(host).unwrap_or_default();
        if self.waiting.iter().all(|(guest, _)| !guest.nova) {
            return link;
        }
        // Nova has a limit of its own for the moves that run, and queues the rest.
        Link { setup_seconds: link.setup_seconds.max(NOVA_SETUP_SECONDS), is_measured: true, ..link }
    }

    /// The waiting moves that start now, as indices.
    pub fn admit(&self, context: &Context, view: &HostView) -> Result<Vec<usize>, AgentError> {
        let (active, mut traffic) = (context.migrations.filter(Migration::is_active), Traffic::default());
        for migration in active.iter().filter(|migration| is_in_flight(context, migration)) {
            traffic.add(migration.destination().unwrap_or_default());
        }
        let airspace = Airspace::of(context, context.fleet.live_view(&view.name)?);
        let (link, limits) = (self.link(context, &view.name), context.settings.current().limits());
        Ok(schedule::admit(&airspace.flights(), &self.queue(context, &view.name), &link, &limits, &mut traffic))
    }

    /// A run for each waiting move.
    pub fn predict(&self, context: &Context, host: &str) -> Vec<Run> {
        let settings = context.settings.current();
        let jobs = self.queue(context, host).into_iter().zip(&self.waiting).map(|((cost, destination), (guest, _))| {
            // The scheduler fears the worst of a guest that it knows nothing about, but most guests are quiet.
            let cost = Cost { dirty_rate: cost.dirty_rate.or(Some(0)), ..cost };
            Job { cost, destination, rules: settings.rules().with(guest.policy.as_deref()) }
        });
        let link = Link { is_measured: true, ..self.link(context, host) };
        simulate(&jobs.collect::<Vec<_>>(), &link, &settings.limits())
    }
}
