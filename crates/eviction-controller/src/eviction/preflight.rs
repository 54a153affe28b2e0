//! Finds destinations for a source's guests, asking as few hosts as that takes, and remembers the answers.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::kvm::Migration;
use drover_fleet::placement::{self, Destination, Site, Traveller};
use drover_fleet::survey::{Answer, survey};
use drover_fleet::{AgentError, HostView};
use drover_rpc::v1::{Blocker, Instance, Needs};

use crate::context::Context;

/// The emptiest hosts are asked first, and more only if some guest fits on none of them.
const FIRST_BATCH: usize = 8;
const LARGEST_BATCH: usize = 64;
/// Each move is checked again when it reserves, so an old yes does no harm. An old no would keep a guest blocked.
const KEEP_A_YES: Duration = Duration::from_mins(1);
const KEEP_A_NO: Duration = Duration::from_secs(3);
/// A survey of a large fleet is repeated no more often than this many times its own duration.
const REST_FACTOR: u32 = 10;

#[derive(Default)]
pub struct Preflight {
    needs: HashMap<String, Needs>,
    answers: Vec<(String, Answer)>,
    /// When the survey ended, and how long it took.
    taken: Option<(Instant, Duration)>,
    /// The only host to consider, for a move that names one.
    only: Option<String>,
    /// Since when each guest that cannot be surveyed has been in that state.
    held_since: HashMap<String, Instant>,
}

impl Preflight {
    pub fn to(only: Option<String>) -> Self {
        Self { only, ..Self::default() }
    }

    /// Those of the `held` guests that have been so for `patience`, without a break.
    pub fn overdue<'a>(&mut self, held: Vec<&'a Instance>, patience: Duration) -> impl Iterator<Item = &'a Instance> {
        self.held_since.retain(|id, _| held.iter().any(|guest| guest.id == *id));
        held.into_iter().filter(move |guest| {
            self.held_since.entry(guest.id.clone()).or_insert_with(Instant::now).elapsed() >= patience
        })
    }

    /// Whether the guest was surveyed as it is now.
    pub fn covers(&self, guest: &Instance) -> bool {
        let surveyed = self.needs.get(&guest.id).and_then(|needs| needs.instance.as_ref());
        surveyed
            .is_some_and(|surveyed| (surveyed.revision, surveyed.is_active()) == (guest.revision, guest.is_active()))
    }

    fn all_fit(&self, context: &Context, origin: &str, guests: &[&Instance]) -> bool {
        let travellers: Vec<_> = guests.iter().map(|instance| Traveller { instance, failed_at: Vec::new() }).collect();
        self.place(context, origin, &travellers).iter().all(Result::is_ok)
    }

    /// Surveys again if the guests have changed or the answers are old.
    pub async fn refresh(
        &mut self,
        context: &Context,
        view: &HostView,
        guests: &[&Instance],
    ) -> Result<(), AgentError> {
        let is_fresh = |(ended, took): (Instant, Duration)| {
            guests.iter().all(|guest| self.covers(guest))
                && (ended.elapsed() < KEEP_A_NO.max(took * REST_FACTOR)
                    || (ended.elapsed() < KEEP_A_YES && self.all_fit(context, &view.name, guests)))
        };
        if guests.is_empty() || self.taken.is_some_and(is_fresh) {
            return Ok(());
        }
        let source = context.fleet.agent(&view.name)?;
        // The order of a drain depends on the guests' dirty rates. A single move has no order.
        let is_first = self.taken.is_none() && guests.len() > 1;
        let measure = async {
            if is_first {
                let measured = source.measure(guests.iter().map(|guest| guest.id.clone()).collect()).await;
                context.sources.set_measurements(&view.name, measured.unwrap_or_default());
            }
        };
        tokio::join!(measure, self.survey(context, view, guests)).1
    }

    async fn survey(&mut self, context: &Context, view: &HostView, guests: &[&Instance]) -> Result<(), AgentError> {
        let (start, source) = (Instant::now(), context.fleet.agent(&view.name)?);
        let mut open: Vec<_> =
            self.destinations(context, &view.name).into_iter().filter_map(|(_, view)| view.ok()).collect();
        open.sort_by_cached_key(|host| {
            let used: u64 = host.occupants().filter(|guest| guest.is_active()).map(Instance::memory_bytes).sum();
            (context.awaits_reboot(&host.name), Reverse(host.host.allocatable_memory_bytes.saturating_sub(used)))
        });

        self.answers.clear();
        let mut rest = &open[..];
        loop {
            let batch;
            (batch, rest) = rest.split_at(self.answers.len().clamp(FIRST_BATCH, LARGEST_BATCH).min(rest.len()));
            let (names, agents): (Vec<_>, Vec<_>) = batch
                .iter()
                .filter_map(|host| Some((host.name.clone(), context.fleet.agent(&host.name).ok()?)))
                .unzip();
            let (needs, answers) =
                survey(&source, guests.iter().map(|guest| guest.id.clone()).collect(), &agents).await?;
            self.needs =
                needs.into_iter().filter_map(|needs| Some((needs.instance.as_ref()?.id.clone(), needs))).collect();
            self.answers.extend(names.into_iter().zip(answers));

            let hopeful: Vec<_> = guests
                .iter()
                .copied()
                .filter(|guest| self.needs.contains_key(&guest.id) && self.own_blocker(guest).is_none())
                .collect();
            if rest.is_empty() || self.all_fit(context, &view.name, &hopeful) {
                self.taken = Some((Instant::now(), start.elapsed()));
                return Ok(());
            }
        }
    }

    fn destinations(&self, context: &Context, origin: &str) -> Vec<(String, Result<Arc<HostView>, String>)> {
        self.only.as_ref().map_or_else(
            || context.destinations(origin),
            |only| vec![(only.clone(), context.destination(origin, only))],
        )
    }

    fn own_blocker(&self, guest: &Instance) -> Option<&Blocker> {
        self.needs.get(&guest.id)?.blockers.first()
    }

    /// Places the guests on the surveyed hosts that are still open, as those are now.
    pub fn place(&self, context: &Context, origin: &str, guests: &[Traveller]) -> Vec<Result<Destination, Blocker>> {
        if guests.is_empty() {
            return Vec::new();
        }
        let still_open = self
            .answers
            .iter()
            .filter_map(|(name, answer)| Some((context.destination(origin, name).ok()?, (name, answer))));
        let (views, answers): (Vec<_>, Vec<_>) = still_open.unzip();
        // A Migration that is looking for a destination must not be counted against it.
        let is_other = |migration: &Migration| {
            migration.is_active() && !guests.iter().any(|guest| Some(&*guest.instance.id) == migration.instance())
        };
        let rooms = context.rooms(&views, &context.migrations.filter(is_other));
        let hosts: Vec<_> = answers.iter().map(|(name, _)| context.hypervisors.get(name)).collect();
        let sites = answers.into_iter().zip(rooms).zip(&hosts).filter_map(|(((name, answer), room), host)| {
            let host = host.as_ref()?;
            Some(Site {
                name,
                room,
                answer,
                awaits_reboot: host.awaits_reboot(),
                projects: &host.spec.allowed_projects,
            })
        });
        let mut sites: Vec<_> = sites.collect();

        let hopeful: Vec<_> =
            guests.iter().filter(|guest| self.own_blocker(guest.instance).is_none()).cloned().collect();
        let nowhere = sites.is_empty().then(|| self.why_nowhere(context, origin));
        let mut placed = placement::place(&hopeful, &mut sites).into_iter();
        let result = |guest: &Traveller| match self.own_blocker(guest.instance).or(nowhere.as_ref()) {
            Some(blocker) => Some(Err(blocker.clone())),
            None => placed.next(),
        };
        guests.iter().filter_map(result).collect()
    }

    fn why_nowhere(&self, context: &Context, origin: &str) -> Blocker {
        let hosts = self.destinations(context, origin);
        let remarks = hosts.iter().map(|(name, view)| {
            (name.as_str(), view.as_ref().err().map_or("it has not been checked yet", String::as_str))
        });
        Blocker::new(
            "NoDestination",
            if hosts.is_empty() { "there is no other Hypervisor".into() } else { placement::by_host(remarks) },
        )
    }
}
