//! Runs the scheduler against a model of QEMU and one source's link. It predicts dry runs and drives the tests.

use drover_rpc::v1::{Departure, JobStats};

use super::ladder::{Order, Rules};
use super::{Cost, Flight, Limits, Link, Traffic, admit, pace, place_in_queue};

const SHORTEST_STEP: f64 = 0.05;
/// Longer drains are simulated in longer steps, so that a prediction takes about the same time at any size.
const STEPS_PER_MOVE: f64 = 20.0;
/// From a move's last byte until libvirt has finished with it.
const FINISH_SECONDS: f64 = 0.3;
/// Only the head of the queue is offered at each step, so the time for a prediction grows in line with the guests.
const OFFERED: usize = 16;

pub struct Job<'a> {
    pub cost: Cost,
    pub destination: &'a str,
    pub rules: Rules,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Run {
    pub start: f64,
    pub end: f64,
    pub aborted: bool,
    pub throttled: bool,
}

/// One QEMU.
struct Model {
    job: usize,
    departure: Departure,
    /// What is left of set-up, and after the last byte of finishing.
    waiting: f64,
    /// Dirtied since this pass began.
    dirtied: f64,
    sent_in_pass: f64,
    /// QEMU throttles harder after every second pass in which half of what it sent was dirtied again.
    losing_passes: u32,
}

/// Returns each job's run, in order.
pub fn simulate(jobs: &[Job], link: &Link, limits: &Limits) -> Vec<Run> {
    simulate_with(jobs, link, limits, |_, _| {})
}

/// `inspect` sees the flights and the waiting moves after each round of decisions.
fn simulate_with(
    jobs: &[Job],
    link: &Link,
    limits: &Limits,
    mut inspect: impl FnMut(&[(Flight, &str)], &[(Cost, &str)]),
) -> Vec<Run> {
    let capped = link.capped(limits.bandwidth_mib);
    let rate = capped.rate;
    let mut runs = vec![Run::default(); jobs.len()];
    let (mut waiting, mut models, mut now): (Vec<_>, Vec<Model>, _) = ((0..jobs.len()).collect(), Vec::new(), 0.0);
    waiting.sort_by_cached_key(|job| place_in_queue(jobs[*job].cost, &capped));
    let mut queue: Vec<_> = waiting.iter().map(|job| (jobs[*job].cost, jobs[*job].destination)).collect();
    while !(waiting.is_empty() && models.is_empty()) {
        let mut traffic = Traffic::default();
        for model in &models {
            traffic.add(jobs[model.job].destination);
        }
        let mut admitted =
            admit(&flights(&models, jobs), &queue[..queue.len().min(OFFERED)], link, limits, &mut traffic);
        admitted.sort_unstable();
        for index in admitted.into_iter().rev() {
            let (job, _) = (waiting.remove(index), queue.remove(index));
            runs[job].start = now;
            models.push(Model::new(job, &jobs[job], link));
        }
        for (bandwidth, model) in pace(&flights(&models, jobs), link, limits).into_iter().zip(&mut models) {
            model.obey(jobs[model.job].rules.order(&model.departure, bandwidth));
        }
        let destinations = models.iter().map(|model| jobs[model.job].destination);
        inspect(&flights(&models, jobs).into_iter().zip(destinations).collect::<Vec<_>>(), &queue);

        let smallest =
            models.iter().map(|model| jobs[model.job].cost).map(|cost| cost.memory + cost.disk).min().unwrap_or(0);
        let step = (smallest as f64 / rate / STEPS_PER_MOVE).max(SHORTEST_STEP);
        for (share, model) in shares(&models, link.rate).into_iter().zip(&mut models) {
            model.advance(step, share, &jobs[model.job].cost);
        }
        now += step;
        for model in models.extract_if(.., |model| model.is_over()) {
            let (aborted, throttled) = (model.departure.abort.is_some(), model.departure.throttled_ms > 0);
            runs[model.job] = Run { end: now, aborted, throttled, ..runs[model.job] };
        }
    }
    runs
}

fn flights<'a>(models: &'a [Model], jobs: &[Job]) -> Vec<Flight<'a>> {
    models.iter().map(|model| Flight { cost: jobs[model.job].cost, departure: Some(&model.departure) }).collect()
}

/// Divides the link fairly, with what a limited stream leaves going to the others.
fn shares(models: &[Model], mut rate: f64) -> Vec<f64> {
    let mut senders: Vec<_> = models
        .iter()
        .enumerate()
        .filter(|(_, model)| model.waiting <= 0.0)
        .map(|(index, model)| (index, model.limit()))
        .collect();
    senders.sort_by(|a, b| a.1.total_cmp(&b.1));
    let mut shares = vec![0.0; models.len()];
    for (served, (index, limit)) in senders.iter().enumerate() {
        shares[*index] = limit.min(rate / (senders.len() - served) as f64);
        rate -= shares[*index];
    }
    shares
}

impl Model {
    fn new(index: usize, job: &Job, link: &Link) -> Self {
        let Cost { memory, disk, .. } = job.cost;
        let departure = Departure {
            stats: Some(JobStats {
                memory_total: memory,
                memory_remaining: memory,
                disk_total: disk,
                disk_remaining: disk,
                ..JobStats::default()
            }),
            tuning: Some(job.rules.first_tuning(0)),
            options: Some(job.rules.options(1)),
            copies_disks: disk > 0,
            ..Departure::default()
        };
        Self { job: index, departure, waiting: link.setup_seconds, dirtied: 0.0, sent_in_pass: 0.0, losing_passes: 0 }
    }

    fn limit(&self) -> f64 {
        match self.departure.tuning.unwrap_or_default().bandwidth_mib {
            0 => f64::INFINITY,
            mib => (mib << 20) as f64,
        }
    }

    fn is_over(&self) -> bool {
        self.departure.abort.is_some() || (self.departure.completed && self.waiting <= 0.0)
    }

    fn obey(&mut self, order: Option<Order>) {
        match order {
            Some(Order::Tune(tuning)) => {
                let old = self.departure.tuning.replace(tuning).unwrap_or_default();
                if old.max_pause_ms != tuning.max_pause_ms {
                    self.departure.pause_set_in_iteration = self.departure.stats.unwrap_or_default().iteration;
                }
            }
            Some(Order::Abort(cause)) => self.departure.abort = Some(cause),
            None => {}
        }
    }

    fn advance(&mut self, step: f64, rate: f64, cost: &Cost) {
        if self.waiting > 0.0 {
            self.waiting -= step;
            return;
        }
        let (tuning, options) = (self.departure.tuning.unwrap_or_default(), self.departure.options.unwrap_or_default());
        let stats = self.departure.stats.get_or_insert_default();
        let budget = (rate * step).ceil() as u64;
        if stats.disk_remaining > 0 {
            stats.disk_remaining = stats.disk_remaining.saturating_sub(budget);
            return;
        }
        let sent = budget.min(stats.memory_remaining);
        (stats.iteration, stats.memory_rate) = (stats.iteration.max(1), rate as u64);
        stats.memory_processed += sent;
        stats.memory_remaining -= sent;
        self.sent_in_pass += sent as f64;
        self.departure.pass_ms += (step * 1000.0) as u64;
        self.departure.throttled_ms += u64::from(stats.throttle_percent > 0) * (step * 1000.0) as u64;
        let dirty_rate = cost.dirty_rate.unwrap_or(0) as f64 * f64::from(100 - stats.throttle_percent) / 100.0;
        self.dirtied = (self.dirtied + dirty_rate * sent as f64 / rate).min(cost.memory as f64);
        if stats.memory_remaining > 0 {
            return;
        }

        if tuning.post_copy || self.dirtied <= rate * tuning.max_pause_ms as f64 / 1000.0 {
            (self.departure.completed, self.waiting) = (true, self.dirtied / rate + FINISH_SECONDS);
            return;
        }
        self.losing_passes += u32::from(self.dirtied > self.sent_in_pass / 2.0);
        if self.losing_passes == 2 {
            (stats.throttle_percent, self.losing_passes) =
                ((stats.throttle_percent + options.throttle_step_percent).min(99), 0);
        }
        (stats.iteration, stats.memory_remaining, stats.dirty_rate) =
            (stats.iteration + 1, self.dirtied.ceil() as u64, dirty_rate as u64);
        (self.dirtied, self.sent_in_pass, self.departure.pass_ms) = (0.0, 0.0, 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MIB: u64 = 1 << 20;
    const RULES: Rules = Rules { pause_ms: 300, max_pause_ms: 2000, max_throttle_percent: 99, post_copy: false };
    const LIMITS: Limits = Limits { per_source: 6, per_destination: 4, per_fleet: 64, bandwidth_mib: None };

    fn job(memory: u64, disk: u64, dirty: u64, destination: usize) -> Job<'static> {
        let cost = Cost { memory: memory * MIB, disk: disk * MIB, dirty_rate: Some(dirty * MIB) };
        Job { cost, destination: ["a", "b", "c"][destination], rules: RULES }
    }

    fn link(mib: u64) -> Link {
        Link { rate: (mib * MIB) as f64, streams: 1, setup_seconds: 0.8, is_measured: true }
    }

    fn total(runs: &[Run]) -> f64 {
        runs.iter().map(|run| run.end).fold(0.0, f64::max)
    }

    #[test]
    fn set_up_hides_behind_other_transfers() {
        let jobs: Vec<_> = (0..12).map(|index| job(32, 0, 1, index % 2)).collect();
        assert!(total(&simulate(&jobs, &link(32), &LIMITS)) < 12.0 * 1.15);
    }

    #[test]
    fn busy_guests_that_would_never_finish_together_finish_unthrottled() {
        let runs = simulate(&[0, 1, 2].map(|to| job(4096, 0, 450, to)), &link(1000), &LIMITS);
        assert!(runs.iter().all(|run| !run.aborted && !run.throttled), "{runs:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn every_mix_ends_within_every_limit_and_settles(
            shapes in prop::collection::vec((0_u64..300, prop_oneof![3 => Just(0), 1 => 0_u64..200], prop_oneof![0_u64..5, 0_u64..400], 0_usize..3), 0..8),
            rate in 20_u64..500,
            (per_source, per_destination, per_fleet) in (1_usize..6, 1_usize..4, 1_usize..8),
            bandwidth_mib in prop::option::of(20_u64..200),
        ) {
            let jobs: Vec<_> = shapes.iter().map(|(memory, disk, dirty, to)| job(*memory, *disk, *dirty, *to)).collect();
            let (link, limits) = (link(rate), Limits { per_source, per_destination, per_fleet, bandwidth_mib });
            let runs = simulate_with(&jobs, &link, &limits, |flights, waiting| {
                let mut traffic = Traffic::default();
                for (_, destination) in flights {
                    traffic.add(destination);
                }
                assert!(traffic.total <= per_source.min(per_fleet));
                assert!(traffic.by_destination.values().all(|count| *count <= per_destination));

                let flights: Vec<_> = flights.iter().map(|(flight, _)| *flight).collect();
                let live = || flights.iter().filter(|flight| !flight.is_sent() && flight.departure.unwrap().abort.is_none());
                let bandwidths: Vec<_> = live().map(|flight| flight.departure.unwrap().tuning.unwrap().bandwidth_mib).collect();
                assert!(bandwidth_mib.is_none_or(|cap| !bandwidths.contains(&0) && bandwidths.iter().sum::<u64>() <= cap));
                assert!(admit(&flights, waiting, &link, &limits, &mut traffic).is_empty(), "replanning admits more");
            });
            let rate = rate.min(bandwidth_mib.unwrap_or(rate));
            for (run, (_, _, dirty, _)) in runs.iter().zip(&shapes) {
                prop_assert!(run.end > run.start);
                prop_assert!(!run.aborted || *dirty > rate / 2, "a guest that converges alone was aborted");
            }
        }
    }
}
