//! Drains hosts.
//!
//! An Eviction decides what moves where and when, and creates a Migration for each move. A Migration carries out one
//! move. The pacer shares each source's link among its running moves. Nova's servers are moved by asking Nova.

mod context;
mod error;
mod eviction;
mod metrics;
mod migration;
mod nova;
mod pacer;
mod settings;

use clap::Parser;
use drover_rpc::credentials::CredentialFlags;
use drover_runtime::Runtime;

use crate::context::{Context, Watches};

/// Empties KVM hosts by live migration.
#[derive(Parser)]
#[command(version)]
struct Flags {
    #[command(flatten)]
    runtime: drover_runtime::RuntimeFlags,
    #[command(flatten)]
    credentials: CredentialFlags,
    #[command(flatten)]
    openstack: drover_openstack::LoginFlags,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let runtime = Runtime::start("eviction", flags.runtime).await?;
    let credentials = flags.credentials.start(None).await?;
    let watches = Box::pin(Watches::fill(&runtime)).await;

    let work = async |term| {
        let context = &Context::new(runtime.clone(), watches, credentials, flags.openstack, term);
        tokio::join!(
            context.follow_hypervisors(),
            eviction::run(context),
            migration::run(context),
            migration::record::run(context),
            migration::orphans::run(context),
            pacer::run(context),
            nova::gate::run(context),
        );
    };
    Box::pin(runtime.lead(work)).await
}
