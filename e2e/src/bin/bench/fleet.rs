//! The controllers with 100 and 1,000 simulated hosts, on the real API server.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Instant;

use drover_api::kvm::Hypervisor;
use drover_api::kvm::hypervisor::READY;
use drover_api::naming::HYPERVISOR_LABEL;
use drover_e2e::lab::CONTROLLERS;
use drover_e2e::sh;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::PostParams;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::Row;
use crate::measure::{api_writes, idle_writes, memory_mib, percentile, rounded};
use crate::simulated::{self, CROWD, DOMAIN};

const PLANS: usize = 5;

pub async fn run() -> Vec<Row> {
    sh!(
        "cd $DROVER_LAB/pki; openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=simulated \
         -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext 'subjectAltName=DNS:*.{DOMAIN}' \
         -keyout simulated.key -out simulated.crt"
    );
    simulated::serve();
    let client = Client::try_default().await.unwrap();
    vec![grow(&client, 0, 100).await, grow(&client, 100, 1000).await]
}

/// Adds Nodes, and times the controllers from a start with no Hypervisors.
async fn grow(client: &Client, from: u32, hosts: u32) -> Row {
    sh!(
        "for name in {}; do lab kill $name; done; kubectl delete --raw /apis/kvm.c5c3.io/v1/hypervisors",
        CONTROLLERS.join(" ")
    );
    let nodes = Api::<Node>::all(client.clone());
    let add = async |host| {
        let metadata = json!({"name": format!("h{host}.{DOMAIN}"), "labels": {HYPERVISOR_LABEL: ""}});
        let status = json!({"addresses": [{"type": "InternalIP", "address": simulated::address(host)}]});
        let node = serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap();
        nodes.create(&PostParams::default(), &node).await.unwrap();
    };
    stream::iter(from..hosts).for_each_concurrent(16, add).await;

    let (writes, start) = (api_writes(), Instant::now());
    sh!("for name in {}; do lab start $name; done", CONTROLLERS.join(" "));
    let mut changes =
        pin!(watcher(Api::<Hypervisor>::all(client.clone()), watcher::Config::default()).applied_objects());
    let mut ready = HashSet::new();
    while ready.len() < hosts as usize {
        let host = changes.try_next().await.unwrap().unwrap();
        ready.extend(host.status.as_ref().filter(|status| status.conditions.is_true(READY)).map(|_| host.name_any()));
    }
    let seconds = start.elapsed().as_secs_f64();
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    let (writes, idle) = (api_writes() - writes, idle_writes().await);

    let plans: Vec<_> = (0..PLANS).map(|_| plan()).collect();
    let [hypervisor, eviction] = CONTROLLERS.map(|name| rounded(memory_mib(name, "VmHWM")));
    vec![
        ("hosts", hosts.into()),
        ("seconds until all Ready", rounded(seconds)),
        ("API writes", writes.into()),
        ("idle writes", idle.into()),
        ("hypervisor controller peak MiB", hypervisor),
        ("eviction controller peak MiB", eviction),
        ("ms to plan 500 guests", rounded(percentile(plans.iter().map(|(planning, _)| *planning), 50))),
        ("ms for drain --dry-run", rounded(percentile(plans.iter().map(|(_, command)| *command), 50))),
    ]
}

/// The controller's own time for a dry run, with its calls to agents and without those to the API server, and then
/// the whole command's, in milliseconds.
fn plan() -> (f64, f64) {
    let total = |series: &str| -> f64 {
        let sum = format!("awk '/^drover_{series}/ {{sum += $2}} END {{print sum + 0}}'");
        sh!("busybox wget -qO- http://127.0.0.1:8082/metrics | {sum}").parse().unwrap()
    };
    let own_seconds = || total("reconcile_duration_seconds_sum") - total("call_duration_seconds_sum.*PATCH");
    let (before, start) = (own_seconds(), Instant::now());
    let printed = sh!("kubectl-drover drain h0.{DOMAIN} --dry-run");
    let command = start.elapsed().as_secs_f64();
    assert!(printed.contains(&format!("{CROWD} of {CROWD} guests can move")), "{printed}");
    ((own_seconds() - before) * 1000.0, command * 1000.0)
}
