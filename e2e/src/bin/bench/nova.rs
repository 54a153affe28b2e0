//! A drain through Nova, against a client that submits every server at once and one that polls every 10 s.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use drover_e2e::nova::Nova;
use drover_e2e::sh;
use serde_json::{Value, json};

use crate::Row;
use crate::measure::{percentile, rounded};

const SERVERS: usize = 20;
const PEER_POLL: Duration = Duration::from_secs(10);

/// Asks for all at once, and returns when Nova has no migration left open.
fn submit_all(nova: &Nova, ids: &[String], to: Option<&str>) {
    scope(|scope| ids.iter().for_each(|id| _ = scope.spawn(|| nova.migrate(id, to))));
    let newest = format!("os-migrations?limit={}", ids.len());
    while nova.list(&newest, "migrations").iter().any(|migration| migration["status"] != "completed") {
        sleep(Duration::from_millis(400));
    }
}

fn one_at_a_time(nova: &Nova, ids: &[String]) {
    for id in ids {
        nova.migrate(id, None);
        sleep(PEER_POLL);
        while nova.server(id)["OS-EXT-SRV-ATTR:host"] == "hv1" {
            sleep(PEER_POLL);
        }
    }
}

/// Times `drain`, and brings the servers back.
fn timed(nova: &Nova, ids: &[String], drain: impl FnOnce()) -> f64 {
    let start = Instant::now();
    drain();
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(nova.servers("host=hv1"), Vec::<serde_json::Value>::new());
    sh!("kubectl delete evictions,migrations --all");
    nova.set_service("hv1", &json!({"status": "enabled"}));
    submit_all(nova, ids, Some("hv1"));
    seconds
}

pub fn run() -> Vec<Row> {
    let (nova, rounds) = (Nova::clean(), std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap()));
    let mut polling = None;
    let row = |limit: usize| {
        sh!(r"printf '[DEFAULT]\nmax_concurrent_live_migrations = {limit}\n' >$DROVER_LAB/nova/limit.conf");
        nova.delete_servers();
        nova.restart_compute("hv1", "--config-file $DROVER_LAB/nova/limit.conf");
        let ids: Vec<_> =
            (0..SERVERS).map(|number| nova.boot("hv1", &format!("server{number}"), &Value::Null)).collect();
        let run = |_| {
            let requests =
                || ["", "GET /v2.1/(os-migrations|servers/detail)"].map(|pattern| Nova::requests(pattern) as f64);
            let (before, ours) = (requests(), timed(&nova, &ids, || _ = sh!("kubectl-drover drain hv1")));
            let after = requests();
            let all_at_once = timed(&nova, &ids, || submit_all(&nova, &ids, None));
            [ours, all_at_once, after[0] - before[0], (after[1] - before[1]) / ours]
        };
        let runs: Vec<_> = (0..rounds).map(run).collect();
        let [ours, all_at_once, requests, polls] =
            std::array::from_fn(|column| percentile(runs.iter().map(|run| run[column]), 50));
        // A timer decides it, and it never has two in flight, so one run serves for both limits.
        let polling = *polling.get_or_insert_with(|| timed(&nova, &ids, || one_at_a_time(&nova, &ids)));
        vec![
            ("Nova's limit", limit.into()),
            ("seconds", rounded(ours)),
            ("vs all at once", rounded(ours / all_at_once)),
            ("10 s poll vs Drover", rounded(polling / ours)),
            ("requests", rounded(requests)),
            ("of which lists a second", rounded(polls)),
        ]
    };
    [1, 4].map(row).into()
}
