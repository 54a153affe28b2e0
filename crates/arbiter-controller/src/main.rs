//! Runs a monitor of a Rook cluster at a third site.
//!
//! ```text
//! RemoteCluster -> cluster -> Site (client and caches) -+-> manifests -> the remote Deployment
//! RemoteArbiter -> arbiter <- rook, ids ----------------+-> quorum    <- Ceph, asked in the monitor's pod
//! ```

mod arbiter;
mod ceph_files;
mod cluster;
mod context;
mod error;
mod ids;
mod manifests;
mod permissions;
mod quorum;
mod rook;
mod site;
mod wake;

use clap::Parser;
use drover_runtime::{Egress, NamespaceFlags, Namespaces, Runtime, RuntimeFlags};

use crate::context::Context;

/// Runs a Ceph monitor at a third site, and keeps it in quorum.
#[derive(Parser)]
#[command(version)]
struct Flags {
    #[command(flatten)]
    egress: Egress,
    #[command(flatten)]
    namespaces: NamespaceFlags,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let mut runtime = Runtime::start("arbiter", flags.runtime).await?;
    let namespaces = Namespaces::watch(&mut runtime, flags.namespaces).await;
    let context = Box::pin(Context::fill(runtime.clone(), &namespaces, flags.egress)).await;
    arbiter::register_metrics(&context);

    let work = async |_| {
        let (clusters, arbiters) = (cluster::Clusters(&context), arbiter::Arbiters(&context));
        let (wake_clusters, wake_arbiters) = (wake::clusters(&context), wake::arbiters(&context));
        tokio::join!(
            runtime.reconcile(&clusters, &context.clusters, wake_clusters),
            runtime.reconcile(&arbiters, &context.arbiters, wake_arbiters),
            wake::relay(&context),
        );
    };
    Box::pin(runtime.lead(work)).await
}
