//! When each move starts, and who has the link. Pure functions.
//!
//! A guest dirties memory for as long as its move lasts, so moves that share a link each send more than they would
//! alone, and busy ones may never finish. The link therefore goes to one move at a time, unless sharing costs little.
//! The next move starts early enough to be set up by then, and is held to a trickle until its turn.

pub mod ladder;
mod meter;
pub mod simulate;

use std::collections::HashMap;

use drover_rpc::TRICKLE;
use drover_rpc::v1::{Departure, JobStats};

pub use self::meter::{Link, Meter};

/// Moves share the link while together they dirty less than this part of it.
const CHEAP_TO_SHARE: f64 = 0.1;
/// Until a guest's dirty rate is known, it is taken to be this part of the link.
const ASSUMED_DIRTY: f64 = 0.5;
/// Keeps the estimate finite for a guest that only throttling will move.
const LEAST_HEADWAY: f64 = 0.05;

/// An order takes about this long to reach QEMU and take effect.
const HAND_OVER_SECONDS: f64 = 0.3;
/// A guest that loses little by waiting starts this many set-up times early, so that a slow set-up leaves no gap.
const EARLY_START: f64 = 2.0;
/// A move that needs more passes than this is not one that can be left to look after itself.
const BRIEF_PASSES: u64 = 3;

/// What moving a guest is expected to take. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub memory: u64,
    pub disk: u64,
    /// Per second.
    pub dirty_rate: Option<u64>,
}

/// A move that has been admitted and is not over.
#[derive(Clone, Copy)]
pub struct Flight<'a> {
    pub cost: Cost,
    /// Unset until the source has begun it.
    pub departure: Option<&'a Departure>,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub per_source: usize,
    pub per_destination: usize,
    pub per_fleet: usize,
    /// For all moves from one source together, in MiB/s.
    pub bandwidth_mib: Option<u64>,
}

/// The moves in flight anywhere in the fleet.
#[derive(Default)]
pub struct Traffic<'a> {
    pub total: usize,
    pub by_destination: HashMap<&'a str, usize>,
}

impl<'a> Traffic<'a> {
    pub fn add(&mut self, destination: &'a str) {
        self.total += 1;
        *self.by_destination.entry(destination).or_default() += 1;
    }
}

impl Flight<'_> {
    fn stats(&self) -> JobStats {
        self.departure.and_then(|departure| departure.stats).unwrap_or_default()
    }

    fn is_sending_memory(&self) -> bool {
        self.stats().iteration > 0
    }

    /// Its last byte has gone, though libvirt has yet to finish up.
    fn is_sent(&self) -> bool {
        self.departure.is_some_and(|departure| departure.completed)
            || (self.stats().iteration > 1 && self.stats().memory_remaining == 0)
    }

    fn is_held(&self) -> bool {
        self.departure.and_then(|departure| departure.tuning).is_some_and(|tuning| tuning.bandwidth_mib == TRICKLE)
    }

    /// The speed of a disk copy is fixed when it starts, so it cannot be held.
    fn has_disks_to_copy(&self) -> bool {
        self.departure.map_or(self.cost.disk > 0, |departure| departure.copies_disks) && !self.is_sending_memory()
    }

    fn dirty_rate(&self, link: &Link) -> f64 {
        let seen = (self.stats().iteration > 1).then(|| self.stats().dirty_rate).filter(|rate| *rate > 0);
        seen.or(self.cost.dirty_rate).map_or(link.rate * ASSUMED_DIRTY, |rate| rate as f64)
    }

    /// How long it would still need the link if it had it alone.
    fn seconds_left(&self, link: &Link) -> f64 {
        let (stats, dirty_rate) = (self.stats(), self.dirty_rate(link));
        let disk = if stats.disk_total > 0 || self.is_sending_memory() { stats.disk_remaining } else { self.cost.disk };
        // In the first pass QEMU's count includes pages that were never touched, which cost nothing.
        let memory = match stats.iteration {
            0 | 1 => self.cost.memory.saturating_sub(stats.memory_processed),
            _ => stats.memory_remaining,
        };
        // QEMU learns what was dirtied during a pass only at its end.
        let pass_seconds = self
            .departure
            .filter(|_| self.is_sending_memory())
            .map_or(0.0, |departure| departure.pass_ms as f64 / 1000.0);
        let owed = (memory as f64 + dirty_rate * pass_seconds).min(self.cost.memory.max(memory) as f64);
        disk as f64 / link.rate + owed / (link.rate - dirty_rate).max(link.rate * LEAST_HEADWAY)
    }
}

fn backlog_seconds(flights: &[Flight], link: &Link) -> f64 {
    flights.iter().filter(|flight| !flight.is_sent()).map(|flight| flight.seconds_left(link)).sum()
}

fn is_cheap_to_share<'a>(flights: impl Iterator<Item = &'a Flight<'a>>, link: &Link) -> bool {
    flights.filter(|flight| !flight.has_disks_to_copy()).map(|flight| flight.dirty_rate(link)).sum::<f64>()
        <= link.rate * CHEAP_TO_SHARE
}

fn place_in_queue(cost: Cost, link: &Link) -> u64 {
    (Flight { cost, departure: None }.seconds_left(link) * 1e6) as u64
}

/// Chooses which of one source's `waiting` moves start now, as indices. The quickest go first.
pub fn admit<'a>(
    flights: &[Flight],
    waiting: &[(Cost, &'a str)],
    link: &Link,
    limits: &Limits,
    traffic: &mut Traffic<'a>,
) -> Vec<usize> {
    let link = &link.capped(limits.bandwidth_mib);
    // On a link that turns out slow, a crowd of first moves would all set up together and then wait for each other.
    let most = if link.is_measured { limits.per_source } else { limits.per_source.min(link.streams) };
    let longest_lead = link.setup_seconds * EARLY_START;
    if flights.len() >= most || (flights.len() >= link.streams && backlog_seconds(flights, link) > longest_lead) {
        return Vec::new();
    }
    let mut flights = flights.to_vec();
    let mut queue: Vec<_> =
        waiting.iter().map(|(cost, to)| (Flight { cost: *cost, departure: None }, *to)).enumerate().collect();
    queue.sort_by_cached_key(|(_, (next, _))| place_in_queue(next.cost, link));

    let mut admitted = Vec::new();
    for (index, (next, destination)) in queue {
        if flights.len() >= most || traffic.total >= limits.per_fleet {
            break;
        }
        let together = || flights.iter().chain([&next]);
        // A disk copy keeps the bandwidth that it starts with, so under a cap it runs alone.
        let breaks_cap = limits.bandwidth_mib.is_some_and(|cap| {
            !flights.is_empty()
                && (together().any(Flight::has_disks_to_copy) || flights.len() as u64 >= cap / (2 * TRICKLE))
        });
        let waits_cheaply = is_cheap_to_share([&next].into_iter(), link) || link.is_faster_than_setup(&[next]);
        let is_due = backlog_seconds(&flights, link) <= if waits_cheaply { longest_lead } else { link.setup_seconds };
        let fills_link = flights.len() < link.streams && is_cheap_to_share(together(), link);
        if !breaks_cap
            && (is_due || fills_link)
            && traffic.by_destination.get(destination).copied().unwrap_or(0) < limits.per_destination
        {
            flights.push(next);
            traffic.add(destination);
            admitted.push(index);
        }
    }
    admitted
}

/// The bandwidth of each of one source's flights, in MiB/s. Zero is no limit.
pub fn pace(flights: &[Flight], link: &Link, limits: &Limits) -> Vec<u64> {
    let link = &link.capped(limits.bandwidth_mib);
    // Whoever has the link keeps it, because a move that is held in mid-course loses its work.
    let mut order: Vec<_> = (0..flights.len()).filter(|index| !flights[*index].is_sent()).collect();
    let rank = |flight: &Flight| (!flight.is_sending_memory(), flight.is_held());
    order.sort_by(|a, b| {
        let (a, b) = (&flights[*a], &flights[*b]);
        rank(a).cmp(&rank(b)).then(a.seconds_left(link).total_cmp(&b.seconds_left(link)))
    });

    let all_brief = link.is_faster_than_setup(flights);
    let mut running: Vec<usize> = Vec::new();
    for index in order {
        let in_memory = || running.iter().map(|index| &flights[*index]).filter(|flight| !flight.has_disks_to_copy());
        let may_share =
            in_memory().count() < link.streams && is_cheap_to_share(in_memory().chain([&flights[index]]), link);
        // A busy guest keeps the link to its last byte, because sharing would stretch its pause.
        let is_next = in_memory().map(|flight| flight.seconds_left(link)).sum::<f64>() < HAND_OVER_SECONDS
            && is_cheap_to_share(in_memory(), link);
        if all_brief || may_share || is_next || flights[index].has_disks_to_copy() {
            running.push(index);
        }
    }

    let held = (flights.len() - running.len()) as u64;
    let share = |cap: u64| (cap.saturating_sub(held * TRICKLE) / running.len().max(1) as u64).max(TRICKLE + 1);
    let bandwidth = |(index, flight): (usize, &Flight)| match limits.bandwidth_mib {
        _ if flight.is_sent() => {
            flight.departure.and_then(|departure| departure.tuning).map_or(0, |tuning| tuning.bandwidth_mib)
        }
        _ if !running.contains(&index) => TRICKLE,
        cap => cap.map_or(0, share),
    };
    flights.iter().enumerate().map(bandwidth).collect()
}

impl Link {
    fn capped(&self, bandwidth_mib: Option<u64>) -> Self {
        Self { rate: bandwidth_mib.map_or(self.rate, |cap| self.rate.min((cap << 20) as f64)), ..*self }
    }

    /// Whether each of these moves is sent in less time than it takes to set up, so that taking turns gains nothing.
    fn is_faster_than_setup(&self, flights: &[Flight]) -> bool {
        let is_brief = |flight: &Flight| {
            flight.cost.memory as f64 <= self.rate * self.setup_seconds && flight.stats().iteration <= BRIEF_PASSES
        };
        flights.iter().filter(|flight| !flight.is_sent()).all(is_brief)
    }
}
