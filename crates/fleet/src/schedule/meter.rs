//! Learns what a source's link carries from the moves that use it.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::Flight;

/// About a second and a half of statistics.
const SAMPLES: usize = 15;
/// Another stream is worth having if it adds this much.
const WORTHWHILE_GAIN: f64 = 1.2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// Bytes per second, all moves together.
    pub rate: f64,
    /// How many moves it takes to reach that rate.
    pub streams: usize,
    /// From admitting a move to its first byte.
    pub setup_seconds: f64,
    /// False until a move has been seen.
    pub is_measured: bool,
}

impl Default for Link {
    /// What is assumed until a move has been seen: 10 Gbit/s.
    fn default() -> Self {
        Self { rate: 1.25e9, streams: 2, setup_seconds: 0.8, is_measured: false }
    }
}

#[derive(Clone, Default)]
struct Recent(VecDeque<f64>);

impl Recent {
    fn push(&mut self, sample: f64) {
        self.0.truncate(SAMPLES - 1);
        self.0.push_front(sample);
    }

    /// Socket buffers and hand-overs make single samples wild.
    fn median(&self) -> Option<f64> {
        let mut sorted = Vec::from(self.0.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied()
    }
}

#[derive(Clone, Default)]
pub struct Meter {
    rate: Recent,
    by_streams: BTreeMap<usize, Recent>,
    setup: Recent,
    /// The flights whose set-up has been timed.
    timed: HashSet<String>,
    /// What was learnt before this drain. It stands until the first new sample.
    earlier: Option<Link>,
}

impl Meter {
    /// Call it whenever the flights' statistics change.
    pub fn observe(&mut self, flights: &[Flight]) {
        let departures = || flights.iter().filter_map(|flight| Some((flight, flight.departure?, flight.stats())));
        self.timed.retain(|id| departures().any(|(_, departure, _)| departure.id == *id));
        let (mut total, mut streams) = (0, 0);
        for (flight, departure, stats) in departures().filter(|(.., stats)| stats.memory_rate + stats.disk_rate > 0) {
            let is_new = self.timed.insert(departure.id.clone());
            if is_new && !departure.copies_disks {
                let sending_seconds = stats.memory_processed as f64 / stats.memory_rate.max(1) as f64;
                self.setup.push((stats.elapsed_ms as f64 / 1000.0 - sending_seconds).max(0.0) + ADMISSION_SECONDS);
            }
            // On a fast link, a small guest's final figures are the only ones that are ever seen.
            if is_new || !flight.is_sent() {
                total += stats.memory_rate + stats.disk_rate;
                streams +=
                    usize::from(!flight.is_held() && stats.memory_rate + stats.disk_rate > (2 * super::TRICKLE) << 20);
            }
        }
        if streams > 0 {
            self.rate.push(total as f64);
            self.by_streams.entry(streams).or_default().push(total as f64);
        }
    }

    /// Starts afresh, because the network may have changed since the last drain.
    pub fn restart(&mut self) {
        *self = Self { earlier: self.link(), ..Self::default() };
    }

    /// `None` until something has been seen.
    pub fn link(&self) -> Option<Link> {
        let Some(rate) = self.rate.median() else { return self.earlier };
        let rates: Vec<_> =
            self.by_streams.iter().filter_map(|(streams, rate)| Some((*streams, rate.median()?))).collect();
        let saturated = rates.windows(2).find(|pair| pair[1].1 < pair[0].1 * WORTHWHILE_GAIN).map(|pair| pair[0].0);
        let streams = saturated.unwrap_or_else(|| rates.last().map_or(1, |(widest, _)| *widest) + 1);
        Some(Link {
            rate,
            streams,
            setup_seconds: self.setup.median().unwrap_or(Link::default().setup_seconds),
            is_measured: true,
        })
    }
}

/// From creating a Migration to libvirt's starting its clock: two writes to the API server and three calls to agents.
pub(super) const ADMISSION_SECONDS: f64 = 0.15;

#[cfg(test)]
mod tests {
    use drover_rpc::v1::{Departure, JobStats};

    use super::*;
    use crate::schedule::Cost;

    fn link_after(rates_by_streams: &[u64]) -> Link {
        let mut meter = Meter::default();
        for (streams, total) in (1..).zip(rates_by_streams) {
            let stats = Some(JobStats { iteration: 1, memory_rate: (total << 20) / streams, ..JobStats::default() });
            let departure = Departure { stats, ..Departure::default() };
            let flights = vec![Flight { cost: Cost::default(), departure: Some(&departure) }; streams as usize];
            (0..SAMPLES).for_each(|_| meter.observe(&flights));
        }
        meter.link().unwrap()
    }

    #[test]
    fn streams_are_added_while_each_adds_throughput() {
        assert_eq!(link_after(&[1000]).streams, 2);
        assert_eq!(link_after(&[1000, 1050]).streams, 1);
        assert_eq!(link_after(&[1000, 2000, 2900]).streams, 4);
        assert_eq!(link_after(&[1000, 2000, 2100]).streams, 2);
    }
}
