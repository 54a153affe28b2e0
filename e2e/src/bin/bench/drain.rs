//! Drover against fixed policies, on the same guests and link in one run.

use std::time::Instant;

use drover_api::kvm::eviction::reason;
use drover_api::kvm::{Eviction, Migration};
use drover_e2e::guest::boot_all;
use drover_e2e::lab::{CONTROLLERS, eviction};
use drover_e2e::{Guest, Lab, sh};
use jiff::SignedDuration;
use kube::api::ListParams;
use kube::runtime::wait::await_condition;
use kube::{Api, Client};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::Row;
use crate::measure::{percentile, rounded};
use crate::peers::{self, CUT_OFF, POLICIES, Policy};

const SCENARIOS: [&str; 5] = ["quiet", "capped", "mixed", "random-1", "random-2"];
const MIB: f64 = (1 << 20) as f64;

struct Scenario {
    guests: Vec<Guest>,
    mbit: Option<u32>,
}

struct Run {
    seconds: f64,
    sent_mib: f64,
    /// Each move's pause and time throttled.
    moves: Vec<(f64, f64)>,
    predicted_seconds: Option<f64>,
}

impl Scenario {
    fn named(name: &str) -> Self {
        let (shapes, mbit) = match name {
            "quiet" => (vec![(32, 1); 12], None),
            "capped" => (vec![(32, 1); 12], Some(256)),
            "mixed" => ([(32, 1), (32, 1), (64, 16)].repeat(4), Some(256)),
            _ => {
                let seed = name.strip_prefix("random-").and_then(|seed| seed.parse().ok());
                let mut random =
                    StdRng::seed_from_u64(seed.expect("a scenario is quiet, capped, mixed or random-SEED"));
                let mut shape = || (random.random_range(8..=80), *[0, 1, 1, 2, 4, 12, 24].choose(&mut random).unwrap());
                ((0..8).map(|_| shape()).collect(), Some(random.random_range(384..=768)))
            }
        };
        let sized = |(guest, (mib, dirty_mib)): (Guest, _)| guest.sized(mib, dirty_mib);
        Self { guests: Guest::several(shapes.len()).into_iter().zip(shapes).map(sized).collect(), mbit }
    }

    /// Brings every guest back to hv1.
    fn rewind(&self, lab: &Lab) {
        let away = ["hv2", "hv3"].map(|host| (host, lab.domains(host)));
        let moves = away.iter().flat_map(|(host, names)| names.iter().map(move |name| (name.as_str(), *host, "hv1")));
        assert!(POLICIES[2].replay(moves.collect()));
        assert!(self.guests.iter().all(|guest| guest.uptime() > 0));
    }

    fn replay(&self, lab: &Lab, policy: Policy) -> Run {
        // So that it lists only this run's moves.
        restart(&["hv1/agent"]);
        let moves =
            self.guests.iter().zip(["hv2", "hv3"].into_iter().cycle()).map(|(guest, to)| (&*guest.name, "hv1", to));
        let (sent, start) = (sent_mib(), Instant::now());
        let seconds = if policy.replay(moves.collect()) { start.elapsed().as_secs_f64() } else { f64::INFINITY };
        let run = Run {
            seconds,
            sent_mib: sent_mib() - sent,
            moves: peers::pauses_and_throttling(),
            predicted_seconds: None,
        };
        self.rewind(lab);
        run
    }

    /// The controller starts cold, knowing nothing of the link or the guests. It predicts afterwards, when it does.
    async fn drain(&self, lab: &Lab, client: &Client) -> Run {
        restart(&["hv1/agent", "hv2/agent", "hv3/agent"]);
        sh!("for name in {}; do lab start $name; done", CONTROLLERS.join(" "));
        lab.await_ready();
        std::thread::sleep(std::time::Duration::from_secs(1));

        let (sent, start) = (sent_mib(), Instant::now());
        lab.apply(&eviction("hv1"));
        let is_empty = |eviction: Option<&Eviction>| eviction.and_then(Eviction::state) == Some(reason::SUCCEEDED);
        tokio::time::timeout(CUT_OFF, await_condition(Api::all(client.clone()), "hv1", is_empty))
            .await
            .unwrap()
            .unwrap();
        let (seconds, sent_mib) = (start.elapsed().as_secs_f64(), sent_mib() - sent);
        assert_eq!(lab.domains("hv1"), Vec::<String>::new());

        let migrations = Api::<Migration>::all(client.clone()).list(&ListParams::default()).await.unwrap();
        let figures = migrations.into_iter().filter_map(|migration| migration.status).map(|status| status.statistics);
        let moves = figures.map(|stats| (parse_time(stats.downtime), parse_time(stats.time_throttled))).collect();
        sh!("kubectl delete evictions --all");
        self.rewind(lab);
        let predicted = sh!("kubectl drover drain hv1 --dry-run -o json | jq -r .status.predictedDuration");
        sh!("kubectl delete migrations --all; for name in {}; do lab kill $name; done", CONTROLLERS.join(" "));
        Run { seconds, sent_mib, moves, predicted_seconds: Some(parse_time(Some(predicted))) }
    }
}

fn parse_time(text: Option<String>) -> f64 {
    text.map_or(0.0, |text| text.parse::<SignedDuration>().unwrap().as_secs_f64())
}

fn restart(agents: &[&str]) {
    for agent in agents {
        sh!("lab kill {agent}; lab start {agent}");
    }
}

/// All that has left hv1, headers included.
fn sent_mib() -> f64 {
    sh!("lab on hv1 tc -s -j qdisc show dev eth0 root | jq '.[0].bytes'").parse::<f64>().unwrap() / MIB
}

pub async fn run(choices: &[String]) -> Vec<Row> {
    let client = Client::try_default().await.unwrap();
    let rounds = std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().unwrap());
    let is_chosen =
        |name: &str| std::env::var("POLICIES").map_or(true, |only| only.split('|').any(|part| name.ends_with(part)));
    let names: Vec<_> =
        if choices.is_empty() { SCENARIOS.into() } else { choices.iter().map(String::as_str).collect() };
    let mut rows = Vec::new();
    for name in names {
        let (lab, scenario) = (Lab::clean(), Scenario::named(name));
        scenario.guests.chunks(4).for_each(|guests| boot_all("hv1", guests));
        sh!(
            "for name in {}; do lab kill $name; done; lab on hv1 tc qdisc add dev eth0 root pfifo",
            CONTROLLERS.join(" ")
        );
        scenario.mbit.inspect(|mbit| lab.cap_link("hv1", *mbit));

        let mut ours = Vec::new();
        let mut theirs: Vec<_> =
            POLICIES.into_iter().filter(|policy| is_chosen(policy.name)).map(|policy| (policy, Vec::new())).collect();
        for _ in 0..rounds {
            ours.push(scenario.drain(&lab, &client).await);
            eprintln!("{name}: Drover took {:.2} s", ours[ours.len() - 1].seconds);
            for (policy, runs) in &mut theirs {
                // A timer or the cut-off decides these, so a second run would take minutes and say nothing new.
                if !runs.first().is_some_and(|first: &Run| policy.poll.is_some() || first.seconds.is_infinite()) {
                    runs.push(scenario.replay(&lab, *policy));
                }
            }
        }
        let all = [("Drover", &ours)].into_iter().chain(theirs.iter().map(|(policy, runs)| (policy.name, runs)));
        rows.extend(all.map(|(policy, runs)| row(name, &scenario, policy, runs, &ours)));
    }
    rows
}

fn row(name: &str, scenario: &Scenario, policy: &str, runs: &[Run], ours: &[Run]) -> Row {
    let median = |runs: &[Run], figure: fn(&Run) -> f64| percentile(runs.iter().map(figure), 50);
    let seconds = median(runs, |run| run.seconds);
    let memory_bits = scenario.guests.iter().map(|guest| f64::from(guest.mib)).sum::<f64>() * MIB * 8.0;
    let wire_seconds = scenario.mbit.map(|mbit| memory_bits / 1e6 / f64::from(mbit));
    let predicted = runs[0].predicted_seconds.map(|_| median(runs, |run| run.predicted_seconds.unwrap()));
    vec![
        ("scenario", name.into()),
        ("policy", policy.into()),
        ("runs", runs.len().into()),
        ("seconds", if seconds.is_finite() { rounded(seconds) } else { format!("over {}", CUT_OFF.as_secs()).into() }),
        ("vs Drover", rounded(seconds / median(ours, |run| run.seconds))),
        ("vs wire time", wire_seconds.map_or(Value::Null, |wire| rounded(seconds / wire))),
        ("MiB sent", (median(runs, |run| run.sent_mib) as u64).into()),
        ("longest pause", rounded(median(runs, |run| run.moves.iter().map(|(pause, _)| *pause).fold(0.0, f64::max)))),
        ("seconds throttled", rounded(median(runs, |run| run.moves.iter().map(|(_, throttled)| throttled).sum()))),
        ("predicted", predicted.map_or(Value::Null, rounded)),
    ]
}
