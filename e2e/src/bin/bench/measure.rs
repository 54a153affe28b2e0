//! What more than one benchmark measures.

use std::time::{Duration, Instant};

use drover_e2e::{Lab, sh};
use drover_rpc::tls::Identity;
use serde_json::Value;

use crate::Row;

pub const IDLE_TIME: Duration = Duration::from_secs(20);

/// In seconds.
pub fn timed(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut sorted = Vec::from_iter(samples);
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

pub fn rounded(number: f64) -> Value {
    ((number * 100.0).round() / 100.0).into()
}

/// For a table of single figures.
pub fn row(what: impl Into<String>, value: f64) -> Row {
    vec![("measure", what.into().into()), ("value", rounded(value))]
}

/// `VmRSS` for now, or `VmHWM` for the peak, of a program that `hack/lab` knows.
pub fn memory_mib(program: &str, field: &str) -> f64 {
    sh!("awk '/^{field}/ {{print $2}}' /proc/$(lab pid {program})/status").parse::<f64>().unwrap() / 1024.0
}

/// Drover's requests so far that change something other than a lease.
pub fn api_writes() -> u64 {
    let is_write = r#"(.verb | IN("create", "update", "patch", "delete")) and .objectRef.resource != "leases""#;
    sh!("cat $DROVER_LAB/audit*.log | jq -c 'select({is_write})' | wc -l").parse().unwrap()
}

pub async fn idle_writes() -> u64 {
    let before = api_writes();
    tokio::time::sleep(IDLE_TIME).await;
    api_writes() - before
}

pub fn identity(name: &str) -> Identity {
    let read = |file: &str| std::fs::read_to_string(Lab::running().folder.join("pki").join(file)).unwrap();
    Identity { ca: read("ca.crt"), certificate: read(&format!("{name}.crt")), key: read(&format!("{name}.key")) }
}
