//! One real host: memory and writes at idle, how soon a change shows, and an agent with 100 and 1,000 domains.

use std::fmt::{Debug, Write};
use std::pin::pin;
use std::time::{Duration, Instant};

use drover_api::kvm::Hypervisor;
use drover_api::ovs::OvsNode;
use drover_e2e::guest::boot_all;
use drover_e2e::lab::CONTROLLERS;
use drover_e2e::{Guest, Lab, sh};
use drover_rpc::v1::agent_service_client::AgentServiceClient;
use drover_rpc::v1::{CheckRequest, DescribeRequest, ListInstancesRequest, WatchRequest};
use futures::TryStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use crate::Row;
use crate::measure::{IDLE_TIME, identity, idle_writes, memory_mib, percentile, row};

const CHANGES: usize = 300;

pub async fn run() -> Vec<Row> {
    let (lab, client) = (Lab::clean(), Client::try_default().await.unwrap());
    Guest::several(12).chunks(4).for_each(|guests| boot_all("hv1", guests));
    let mut rows = vec![row(format!("API writes in {} idle seconds", IDLE_TIME.as_secs()), idle_writes().await as f64)];
    for program in CONTROLLERS.into_iter().chain(["hv1/agent"]) {
        rows.push(row(format!("{program}, resident MiB at idle"), memory_mib(program, "VmRSS")));
    }

    let spare = "<domain type=\"qemu\"><name>spare</name><memory>4096</memory><os><type>hvm</type></os></domain>";
    let commands = [&format!("virsh -c hv1 define /dev/stdin <<<'{spare}'"), "virsh -c hv1 undefine spare"];
    let guests = |host: &Hypervisor| host.status.as_ref().unwrap().instances.len();
    rows.extend(reaction("libvirt", Api::all(client.clone()), commands, guests).await);

    let vsctl = "ovs-vsctl --db unix:$DROVER_LAB/hv1/run/openvswitch/db.sock --no-wait";
    let commands = [
        format!("{vsctl} add-port br-phy p -- set Interface p type=patch options:peer=q"),
        format!("{vsctl} del-port p"),
    ];
    let ports = |node: &OvsNode| {
        node.status.iter().flat_map(|status| &status.bridges).map(|bridge| bridge.ports as usize).sum()
    };
    rows.extend(reaction("OVSDB", Api::namespaced(client, "drover-system"), [&commands[0], &commands[1]], ports).await);
    for domains in [100, 1000] {
        rows.extend(crowded_agent(&lab, domains).await);
    }
    rows
}

/// From starting the command that makes a change until a watch on hv1's object shows it.
async fn reaction<K>(source: &str, api: Api<K>, commands: [&str; 2], count: fn(&K) -> usize) -> [Row; 2]
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut versions = pin!(watch_object(api, "hv1"));
    let mut next = async || count(&versions.try_next().await.unwrap().flatten().unwrap());
    let (base, mut samples) = (next().await, Vec::new());
    for (command, wanted) in commands.into_iter().zip([base + 1, base]).cycle().take(CHANGES) {
        let start = Instant::now();
        sh!("{command}");
        while next().await != wanted {}
        samples.push(start.elapsed().as_secs_f64() * 1000.0);
    }
    [50, 99].map(|percent| {
        row(format!("ms from a change in {source} to the status, p{percent}"), percentile(samples.clone(), percent))
    })
}

async fn crowded_agent(lab: &Lab, domains: usize) -> Vec<Row> {
    let mut node = String::from("<node>");
    for number in 0..domains {
        write!(
            node,
            "<domain type='test'><name>d{number}</name><memory>4096</memory><os><type>hvm</type></os></domain>"
        )
        .unwrap();
    }
    std::fs::write(lab.folder.join("node.xml"), node + "</node>").unwrap();
    sh!("lab kill hv3/agent");
    let start = Instant::now();
    sh!("lab start hv3/agent --libvirt-uri test://$DROVER_LAB/node.xml");

    let mut agent = loop {
        match identity("client").connect("hv3:16510", "hv3").await {
            Ok(channel) => break AgentServiceClient::new(channel),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    };
    while agent.list_instances(ListInstancesRequest::default()).await.is_err() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let mut lap = Some(start);
    let mut timed = |what: &str, count: usize| {
        assert_eq!(count, domains);
        row(
            format!("{domains} domains: ms for {what}"),
            lap.replace(Instant::now()).unwrap().elapsed().as_secs_f64() * 1000.0,
        )
    };
    let mut rows = vec![timed("the agent to start", domains)];
    let listed = agent.list_instances(ListInstancesRequest::default()).await.unwrap().into_inner().instances;
    rows.push(timed("ListInstances", listed.len()));
    let snapshot = agent.watch(WatchRequest {}).await.unwrap().into_inner().message().await;
    rows.push(timed("Watch's first message", snapshot.unwrap().unwrap().instances.len()));
    let described = agent.describe(DescribeRequest::default()).await.unwrap().into_inner().message().await;
    let guests = described.unwrap().unwrap().guests;
    rows.push(timed("Describe", guests.len()));
    rows.push(timed("Check", agent.check(CheckRequest { guests }).await.unwrap().into_inner().verdicts.len()));
    rows.push(row(format!("{domains} domains: the agent's peak MiB"), memory_mib("hv3/agent", "VmHWM")));
    rows
}
