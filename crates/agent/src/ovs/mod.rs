//! Keeps the agent's view of Open vSwitch current. It only reads.
//!
//! OVSDB announces its changes. Flow counts, bond members and ovn-controller's link have no events, so they are asked
//! for over local sockets after each change and every few seconds.

mod database;
mod jsonrpc;
mod openflow;
mod unixctl;

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_rpc::v1::{Bond, Bridge, OvnController, Switch};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use self::database::Database;
use crate::state::Shared;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

async fn answer<T>(question: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(ANSWER_TIMEOUT, question).await?
}

pub async fn observe(ovs_dir: PathBuf, controller_dir: PathBuf, state: Shared) {
    let socket = ovs_dir.join("db.sock");
    loop {
        let (sender, database) = watch::channel(Database::default());
        // Apart, so that a daemon which hangs cannot keep us from answering OVSDB's pings.
        let error = tokio::select! {
            Err(error) = database::monitor(&socket, sender) => error,
            never = survey(&ovs_dir, &controller_dir, database, &state) => match never {},
        };
        let mut switch = state.read(|state| state.switch.clone()).unwrap_or_default();
        switch.present |= error.kind() != io::ErrorKind::NotFound;
        if switch.present {
            if switch.ovsdb_error.is_empty() {
                warn!(%error, "cannot reach OVSDB; will keep trying");
            }
            switch.ovsdb_error = format!("{}: {error}", socket.display());
        }
        publish(&state, switch);
        sleep(RECONNECT_INTERVAL).await;
    }
}

fn publish(state: &Shared, switch: Switch) {
    if state.read(|state| state.switch.as_ref() != Some(&switch)) {
        state.update(|state| state.switch = Some(switch));
    }
}

async fn survey(
    ovs_dir: &Path,
    controller_dir: &Path,
    mut database: watch::Receiver<Database>,
    state: &Shared,
) -> Infallible {
    while database.changed().await.is_ok() {
        loop {
            let mut switch = database.borrow_and_update().summary();
            let bridges = join_all(switch.bridges.iter_mut().map(|bridge| count_flows(ovs_dir, bridge)));
            let bonds = join_all(switch.bonds.iter_mut().map(|bond| count_enabled_members(ovs_dir, bond)));
            tokio::join!(bridges, bonds, ask_ovn(controller_dir, switch.ovn_controller.as_mut()));
            if switch.version.is_empty() {
                let version = answer(unixctl::call(ovs_dir, "ovs-vswitchd", "version", &[])).await.unwrap_or_default();
                switch.version =
                    version.lines().next().and_then(|line| line.split(' ').next_back()).unwrap_or_default().into();
            }
            publish(state, switch);
            if let Ok(Err(_closed)) = timeout(POLL_INTERVAL, database.changed()).await {
                break;
            }
        }
    }
    std::future::pending().await
}

async fn count_flows(ovs_dir: &Path, bridge: &mut Bridge) {
    if !bridge.name.contains('/') {
        bridge.flows = answer(openflow::count_flows(&ovs_dir.join(format!("{}.mgmt", bridge.name)))).await.ok();
    }
}

async fn count_enabled_members(ovs_dir: &Path, bond: &mut Bond) {
    let report = answer(unixctl::call(ovs_dir, "ovs-vswitchd", "bond/show", &[&bond.name])).await;
    bond.enabled_members = unixctl::enabled_members(&report.unwrap_or_default());
}

async fn ask_ovn(controller_dir: &Path, controller: Option<&mut OvnController>) {
    if let Some(controller) = controller {
        let status = answer(unixctl::call(controller_dir, "ovn-controller", "connection-status", &[])).await;
        controller.connected = status.is_ok_and(|status| status.trim() == "connected");
    }
}
