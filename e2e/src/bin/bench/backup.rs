//! A backup to a local folder and to S3, against `etcdctl snapshot save`.

use std::time::Instant;

use drover_e2e::clusters::{ETCDCTL, backup, clean, fill};
use drover_e2e::sh;
use drover_e2e::shell::run as shell;
use serde_json::Value;

use crate::Row;
use crate::measure::{memory_mib, percentile, rounded};

pub fn run() -> Vec<Row> {
    let (_lab, rounds, mut filled) = (clean(), std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().unwrap()), 0);
    let timed = |script: &str, input: &Value| {
        let start = Instant::now();
        shell(script, &input.to_string()).success();
        start.elapsed().as_secs_f64()
    };
    // The watch is open before the object is made, so that only one kubectl's start is counted.
    let ours = |is_local| {
        let script = "exec 3< <(exec kubectl get etcdbackups --watch -o custom-columns=:.status.phase); watch=$!
                      kubectl create --validate=false -f - >/dev/null; grep -qm1 Completed <&3; kill $watch";
        let seconds = timed(script, &backup("timed", is_local, &Value::Null));
        sh!("kubectl delete etcdbackup timed; rm -rf $DROVER_LAB/{{backups/default,minio/backups/kept}}; sync");
        seconds
    };
    let row = |size: u32| {
        fill(std::mem::replace(&mut filled, size)..size);
        let round = |_| {
            [timed(&format!("{ETCDCTL} snapshot save $DROVER_LAB/saved.db"), &Value::Null), ours(true), ours(false)]
        };
        let runs: Vec<_> = (0..rounds).map(round).collect();
        let [etcdctl, local, s3] = std::array::from_fn(|column| percentile(runs.iter().map(|run| run[column]), 50));
        vec![
            ("MiB", size.into()),
            ("etcdctl, seconds", rounded(etcdctl)),
            ("local, seconds", rounded(local)),
            ("vs etcdctl", rounded(local / etcdctl)),
            ("S3, seconds", rounded(s3)),
            ("peak MiB", rounded(memory_mib("cluster-controller", "VmHWM"))),
        ]
    };
    [50, 500].map(row).into()
}
