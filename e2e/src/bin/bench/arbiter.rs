//! Drover's share of the time that an arbiter takes to join, and what it costs at idle.

use std::time::{Duration, Instant};

use drover_api::ceph::{RemoteArbiter, State};
use drover_e2e::ceph::{self, ROOK, arbiter};
use drover_e2e::{Lab, sh};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use kube::config::KubeConfigOptions;
use kube::runtime::wait::await_condition;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::Row;
use crate::measure::{IDLE_TIME, idle_writes, memory_mib, percentile, row};

const ROUNDS: usize = 5;
const CHECK_SECONDS: u64 = 2;

/// Through a data monitor's admin socket, which answers in a millisecond.
async fn voters(lab: &Lab) -> usize {
    let mut socket = UnixStream::connect(lab.folder.join("ceph/ceph-mon.a.asok")).await.unwrap();
    socket.write_all(b"{\"prefix\": \"mon_status\"}\0").await.unwrap();
    let mut answer = vec![0; socket.read_u32().await.unwrap() as usize];
    socket.read_exact(&mut answer).await.unwrap();
    serde_json::from_slice::<Value>(&answer).unwrap()["quorum"].as_array().unwrap().len()
}

/// The seconds until there is a Deployment, until Ceph has the monitor in quorum, and until the status says so.
async fn join(lab: &Lab) -> [f64; 3] {
    let options = KubeConfigOptions { context: Some("site".into()), ..KubeConfigOptions::default() };
    let site = Client::try_from(Config::from_kubeconfig(&options).await.unwrap()).unwrap();
    let arbiters = Api::<RemoteArbiter>::namespaced(Client::try_default().await.unwrap(), "rook-ceph");
    let start = Instant::now();
    lab.apply(&arbiter("timed", &json!({"checkInterval": format!("{CHECK_SECONDS}s")})));
    let deployed = async {
        watcher(Api::<Deployment>::all(site), watcher::Config::default())
            .applied_objects()
            .boxed()
            .try_next()
            .await
            .unwrap();
        start.elapsed()
    };
    let joined = async {
        while voters(lab).await < 5 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        start.elapsed()
    };
    let reported = async {
        let is_ready = |it: Option<&RemoteArbiter>| {
            it.and_then(|it| it.status.as_ref()).is_some_and(|it| it.state == State::Ready)
        };
        await_condition(arbiters, "timed", is_ready).await.unwrap();
        start.elapsed()
    };
    <[Duration; 3]>::from(tokio::join!(deployed, joined, reported)).map(|time| time.as_secs_f64())
}

pub async fn run() -> Vec<Row> {
    let mut runs = Vec::new();
    for _ in 0..ROUNDS {
        runs.push(join(&ceph::clean()).await);
    }
    let median = |figure: fn(&[f64; 3]) -> f64| percentile(runs.iter().map(figure), 50);

    // Both checks then have the same interval.
    let interval = json!({"spec": {"checkInterval": format!("{CHECK_SECONDS}s")}});
    sh!("{ROOK} patch remotecluster site --type merge --patch '{interval}'; sleep 5");
    let requests = || sh!("jq -r .auditID $DROVER_LAB/site/audit.log | sort -u | wc -l").parse::<f64>().unwrap();
    let (before, writes) = (requests(), idle_writes().await);
    vec![
        row("seconds from kubectl apply to Ready", median(|[.., ready]| *ready)),
        row("  of which until the Deployment exists", median(|[deployed, ..]| *deployed)),
        row("  of which from quorum to Ready", median(|[_, joined, ready]| ready - joined)),
        row("  Drover's share", median(|[deployed, joined, ready]| deployed + ready - joined)),
        row(
            "remote requests for each idle check",
            (requests() - before) / (IDLE_TIME.as_secs() / CHECK_SECONDS) as f64,
        ),
        row(format!("API writes at home in {} idle seconds", IDLE_TIME.as_secs()), writes as f64),
        row("resident MiB", memory_mib("arbiter-controller", "VmRSS")),
    ]
}
