//! The host's OS: its facts, updates, reboots and libvirt's certificates.

pub mod certificates;
pub mod facts;
mod logind;
mod update;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};

use crate::error::{At, Result};
use crate::state::Shared;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const BUS_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct OsFlags {
    /// The host's systemd-sysupdate, or another program that takes `update VERSION`.
    #[arg(long, default_value = "/usr/lib/systemd/systemd-sysupdate", value_name = "FILE")]
    update_program: String,
    /// The host's /etc/pki.
    #[arg(long, default_value = "/etc/pki", value_name = "FOLDER")]
    pki_dir: PathBuf,
}

pub struct Os {
    flags: OsFlags,
    state: Shared,
    /// Whether logind's inhibitor is wanted.
    delay: watch::Sender<bool>,
    installing: Arc<Mutex<()>>,
}

impl Os {
    pub fn start(flags: OsFlags, state: Shared) -> Result<Self> {
        let boot_id = std::fs::read_to_string(BOOT_ID).at(BOOT_ID)?;
        state.update(|state| state.system.boot_id = boot_id.trim().into());
        let (delay, wanted) = watch::channel(false);
        tokio::spawn(logind::observe(wanted, state.clone()));
        Ok(Self { flags, state, delay, installing: Arc::default() })
    }
}

async fn system_bus() -> zbus::Result<zbus::Connection> {
    zbus::connection::Builder::system().method_timeout(BUS_TIMEOUT).build().await
}
