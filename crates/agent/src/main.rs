//! The node agent: one host's libvirt, Open vSwitch and OS behind gRPC. It holds no Kubernetes credentials.
//!
//! ```text
//! libvirt events -> libvirt::observer --+
//! OVSDB monitor  -> ovs ----------------+-> state -> Watch
//! logind         -> os -----------------+
//! calls -> moves, machines -> journal --+
//! ```

mod error;
mod images;
mod journal;
mod libvirt;
mod machines;
mod moves;
mod os;
mod ovs;
mod preflight;
mod server;
mod service;
mod state;
mod storage;
mod term;

use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use clap::Parser;
use drover_rpc::credentials::CredentialFlags;
use jiff::SignedDuration;
use tokio::signal::unix::{SignalKind, signal};

use crate::libvirt::Libvirt;
use crate::libvirt::host::HostFlags;
use crate::moves::Moves;
use crate::preflight::Preflight;
use crate::state::Shared;
use crate::storage::Storage;

/// Serves one host's libvirt and Open vSwitch to Drover's controllers.
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// Where to serve gRPC, with mutual TLS.
    #[arg(long, default_value = "0.0.0.0:16510")]
    listen: SocketAddr,
    /// Where to serve plain gRPC, to this user alone.
    #[arg(long, default_value = "/run/drover/agent.sock")]
    socket: PathBuf,
    /// The folder for the journal of moves. It must survive a reboot.
    #[arg(long, default_value = "/var/lib/drover")]
    state_dir: PathBuf,
    /// The libvirt to look after.
    #[arg(long, default_value = "qemu:///system")]
    libvirt_uri: String,
    /// A folder in which guests' files may be inspected, created and set aside. Can be repeated.
    #[arg(long, default_value = "/var/lib/libvirt", value_name = "FOLDER")]
    storage_root: Vec<PathBuf>,
    /// How long a disk is kept after its guest has left or was deleted, and an image after its last use.
    #[arg(long, default_value = "24h", value_name = "TIME")]
    keep_set_aside: SignedDuration,
    /// The folder with Open vSwitch's sockets.
    #[arg(long, default_value = "/run/openvswitch")]
    ovs_run_dir: PathBuf,
    /// The folder with ovn-controller's socket.
    #[arg(long, default_value = "/run/ovn")]
    ovn_run_dir: PathBuf,
    /// Define Machines for emulation, even if the host has KVM.
    #[arg(long)]
    emulate: bool,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    os: os::OsFlags,
    #[command(flatten)]
    images: images::ImageFlags,
    /// The least severe level that is logged.
    #[arg(long, default_value = "info")]
    log_level: tracing::Level,
    /// How log lines are written.
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    #[command(flatten)]
    credentials: CredentialFlags,
}

fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let logs = tracing_subscriber::fmt().with_max_level(flags.log_level).with_ansi(false).with_target(false);
    if flags.log_format == "json" {
        logs.json().flatten_event(true).init();
    } else {
        logs.init();
    }

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(run(flags));
    // Threads may be inside libvirt for as long as a move takes. The move carries on without us.
    runtime.shutdown_background();
    outcome
}

async fn run(flags: Flags) -> anyhow::Result<()> {
    let unusable = || format!("cannot use {}", flags.state_dir.display());
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&flags.state_dir).with_context(unusable)?;
    let lock = std::fs::File::create(flags.state_dir.join("lock")).with_context(unusable)?;
    lock.try_lock().with_context(|| format!("another agent is using {}", flags.state_dir.display()))?;

    let state = Shared::new();
    let (libvirt, events) = Libvirt::start(flags.libvirt_uri)?;
    let storage = Arc::new(Storage::new(flags.storage_root, &flags.state_dir).with_context(unusable)?);
    let preflight = Preflight { libvirt: libvirt.clone(), state: state.clone(), storage: storage.clone() };
    let moves = Moves::resume(preflight.clone(), &flags.state_dir).with_context(unusable)?;
    let terms = term::Terms(journal::Journal::open(flags.state_dir.join("terms")).with_context(unusable)?.into());
    let machines = machines::Machines::open(preflight.clone(), moves.clone(), &flags.state_dir, flags.emulate)
        .with_context(unusable)?;
    let images =
        images::Images::start(preflight.clone(), flags.images, &flags.state_dir, flags.keep_set_aside.unsigned_abs())
            .with_context(unusable)?;
    let os = os::Os::start(flags.os, state.clone())?;

    tokio::spawn(storage.purge_set_aside(flags.keep_set_aside));
    tokio::spawn(ovs::observe(flags.ovs_run_dir, flags.ovn_run_dir, state.clone()));
    tokio::spawn(libvirt::observer::observe(libvirt, events, flags.host, state.clone(), moves.clone()));

    let agent = service::Agent { state, preflight, moves, machines, images, os, terms };
    let credentials = flags.credentials.start(Some(flags.state_dir.join("identity.json")));
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = server::serve(agent, &flags.socket, flags.listen, credentials) => outcome,
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}
