//! Creates a Hypervisor for each labelled Node. From then on its spec belongs to the operator.

use std::time::Duration;

use drover_api::kvm::{Hypervisor, HypervisorSpec};
use drover_runtime::Failure;
use futures::StreamExt;
use futures::stream::select;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tracing::{info, warn};

use crate::Context;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const CONCURRENCY: usize = 16;

pub async fn run(context: &Context) {
    let nodes = context.nodes.changes().map(|node| node.name_any());
    let hypervisors = context.hypervisors.changes().map(|hypervisor| hypervisor.name_any());
    select(nodes, hypervisors).for_each_concurrent(CONCURRENCY, |name| discover(context, name)).await;
}

async fn discover(context: &Context, name: String) {
    if context.hypervisors.get(&name).is_none() {
        context.fleet.set_address(&name, None);
        // Deleting a Hypervisor is how an operator lets go of a host that will never finish its drain.
        while context.cloud.is_some()
            && context.hypervisors.get(&name).is_none()
            && let Err(error) = crate::lifecycle::mark_node(context, &name, crate::lifecycle::Hold::None).await
        {
            warn!(name, %error, "cannot release a Node; will retry");
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
    while context.hypervisors.get(&name).is_none()
        && let Some(node) = context.nodes.get(&name).filter(|node| node.metadata.deletion_timestamp.is_none())
    {
        match context.hypervisors.create(&hypervisor_for(context, &node)).await {
            Ok(_) => return info!(name, "discovered a host"),
            Err(error) if error.reason().is_none() => return,
            Err(error) => warn!(name, %error, "cannot create a Hypervisor; will retry"),
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

fn hypervisor_for(context: &Context, node: &Node) -> Hypervisor {
    // `lifecycleEnabled` stays off: installing Drover on a running fleet must change nothing.
    let spec = HypervisorSpec {
        evacuate_on_reboot: true,
        high_availability: true,
        install_certificate: true,
        ..HypervisorSpec::default()
    };
    let mut hypervisor = Hypervisor::new(&node.name_any(), spec);
    // The Node does not own it: a host that leaves the cluster for repairs keeps its guests and its maintenance.
    hypervisor.metadata.labels = Some(context.runtime.scope.child_labels());
    hypervisor
}
