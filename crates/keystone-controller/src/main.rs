//! Keeps Keystone as its custom resources describe it.
//!
//! ```text
//! object -> kinds (spec in Keystone's terms) -> reconcile -> converge or removal -> collection -> Keystone
//!                 \-> references -> graph (who wakes and guards whom)
//! ```

mod collection;
mod context;
mod converge;
mod credential;
mod graph;
mod kinds;
mod ledger;
mod members;
mod pass;
mod password;
mod reconcile;
mod references;
mod removal;
mod shelf;
mod sites;
mod upkeep;

use std::path::PathBuf;

use anyhow::Context as _;
use clap::Parser;
use drover_runtime::{Egress, NamespaceFlags, Namespaces, Runtime, RuntimeFlags};

use crate::context::Context;
use crate::sites::Sites;

/// Manages Keystone's domains, projects, users, roles and catalogue.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// The CAs, in PEM, for clouds whose Secret has no `cacert`. [default: the system's]
    #[arg(long, value_name = "FILE")]
    default_ca_certs: Option<PathBuf>,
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
    let default_ca = flags.default_ca_certs.map(std::fs::read).transpose().context("cannot read --default-ca-certs")?;
    let mut runtime = Runtime::start("keystone", flags.runtime).await?;
    let namespaces = Namespaces::watch(&mut runtime, flags.namespaces).await;
    let sites = Sites::new(&runtime, flags.egress, default_ca);
    let context = Box::pin(Context::fill(runtime.clone(), namespaces, sites)).await;

    let work = async |_| {
        // Every reference must be known before any guard is lifted.
        context.shelves.all().iter().for_each(|shelf| shelf.link_all(&context));
        let reconcilers = futures::future::join_all(context.shelves.all().map(|shelf| shelf.run(&context)));
        tokio::join!(reconcilers, upkeep::follow_secrets(&context), upkeep::keep_time(&context));
    };
    Box::pin(runtime.lead(work)).await
}
