//! What a cluster's Nodes offer and its pods request. Pure functions.

use std::collections::BTreeMap;

use drover_api::clusters::cluster::ResourceUse;
use drover_api::units;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Node, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

/// Cores and bytes.
pub type Amounts = [f64; 2];

fn number(quantity: &Quantity) -> f64 {
    let milli = quantity.0.strip_suffix('m').and_then(|it| it.parse::<f64>().ok()).map(|it| it / 1000.0);
    milli.or_else(|| parse_size::parse_size(&quantity.0).ok().map(|it| it as f64)).unwrap_or(0.0)
}

fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    ["cpu", "memory"].map(|name| list.and_then(|list| list.get(name)).map_or(0.0, number))
}

fn sum(all: impl Iterator<Item = Amounts>) -> Amounts {
    all.fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]])
}

pub fn requests(pod: &Pod) -> Amounts {
    let of = |container: &Container| amounts(container.resources.as_ref().and_then(|it| it.requests.as_ref()));
    sum(pod.spec.iter().flat_map(|spec| &spec.containers).map(of))
}

pub fn allocatable(node: &Node) -> Amounts {
    amounts(node.status.as_ref().and_then(|status| status.allocatable.as_ref()))
}

pub fn is_ready(node: &Node) -> bool {
    node.status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten())
        .any(|it| it.type_ == "Ready" && it.status == "True")
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Whether it would run elsewhere if it were evicted.
pub fn is_movable(pod: &Pod) -> bool {
    !pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&&*owner.kind))
}

pub fn unschedulable_since(pod: &Pod) -> Option<Timestamp> {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let refusal = conditions.find(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"))?;
    refusal.last_transition_time.as_ref().map(|time| time.0).filter(|_| is_movable(pod))
}

/// The percentage of each Node that movable pods request. Any such pod counts for something.
pub fn loads(nodes: &[Node], pods: &[Pod]) -> BTreeMap<String, u32> {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for pod in pods.iter().filter(|pod| is_movable(pod)) {
        by_node.entry(node_of(pod)).or_default().push(requests(pod));
    }
    let load = |node: &Node| {
        let (Some(pods), has) = (by_node.get(&node.metadata.name.as_deref()), allocatable(node)) else { return 0 };
        let used = sum(pods.iter().copied());
        (((used[0] / has[0]).max(used[1] / has[1]) * 100.0) as u32).clamp(1, 1000)
    };
    nodes.iter().map(|node| (node.name_any(), load(node))).collect()
}

pub fn resources(nodes: &[Node], pods: &[Pod]) -> BTreeMap<String, ResourceUse> {
    let placed = pods.iter().filter(|pod| node_of(pod).is_some());
    let (has, used) = (sum(nodes.iter().map(allocatable)), sum(placed.clone().map(requests)));
    let slots =
        nodes.iter().filter_map(|node| node.status.as_ref()?.allocatable.as_ref()?.get("pods")).map(number).sum();
    let entry = |name: &str, has: f64, used: f64, show: fn(f64) -> String| {
        (
            name.into(),
            ResourceUse {
                capacity: show(has),
                used: show(used),
                percentage: (used * 100.0 / has.max(f64::MIN_POSITIVE)).min(1000.0) as u32,
            },
        )
    };
    [
        entry("cpu", has[0], used[0], |cores| format!("{:.0}m", cores * 1000.0)),
        entry("memory", has[1], used[1], |bytes| units::quantity(bytes as u64)),
        entry("pods", slots, placed.count() as f64, |count| format!("{:.0}", count.abs())),
    ]
    .into()
}
