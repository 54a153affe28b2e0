//! Runs Kubernetes clusters on Machines.
//!
//! ```text
//! VitiStack -> KubernetesCluster -> Machines with kubeadm's configuration, and a shared IP -> Service
//!           -> EtcdBackup -> etcd -> storage
//! ```

mod backup;
mod cluster;
mod context;
mod etcd;
mod provider;
mod shared_ip;
mod stack;

use clap::Parser;
use drover_runtime::{NamespaceFlags, Namespaces, Runtime, RuntimeFlags};

use crate::context::{Context, Limits};

/// Runs Kubernetes clusters, shared addresses, etcd backups and stacks.
#[derive(Parser)]
#[command(version)]
struct Flags {
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let mut runtime = Runtime::start("cluster", flags.runtime).await?;
    // Addresses are shared, so one controller must see every namespace.
    let namespaces = Namespaces::watch(&mut runtime, NamespaceFlags::default()).await;
    let context = &Box::pin(Context::fill(runtime.clone(), &namespaces, flags.limits)).await;

    let work = async |_| {
        tokio::join!(
            backup::run(context),
            shared_ip::run(context),
            provider::run(context),
            cluster::run(context),
            stack::run(context)
        );
    };
    Box::pin(runtime.lead(work)).await
}
