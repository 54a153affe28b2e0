//! Keeps the agent's state in step with libvirt, through restarts and hangs.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_rpc::v1::{Instance, InstanceState};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::ffi::{self, Event, EventKind};
use super::host::{self, HostFlags};
use super::{Libvirt, guest, job};
use crate::error::{Error, Result};
use crate::moves::Moves;
use crate::state::Shared;

const TICK: Duration = Duration::from_millis(200);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// libvirt has no events for autostart or huge pages.
const RESYNC_INTERVAL: Duration = Duration::from_mins(1);
/// libvirt sends no event when it drops the definition of a guest that has migrated, a moment after stopping it.
const AFTERMATH: Duration = Duration::from_secs(3);

struct Observer {
    libvirt: Libvirt,
    events: UnboundedReceiver<Event>,
    flags: HostFlags,
    state: Shared,
    moves: Moves,
}

pub async fn observe(
    libvirt: Libvirt,
    events: UnboundedReceiver<Event>,
    flags: HostFlags,
    state: Shared,
    moves: Moves,
) {
    let mut observer = Observer { libvirt, events, flags, state, moves };
    loop {
        let Err(error) = observer.follow().await;
        observer.report(&error);
        sleep(RECONNECT_INTERVAL).await;
    }
}

impl Observer {
    fn report(&self, error: &Error) {
        self.libvirt.shared.lock().take();
        self.state.update(|state| {
            let reported = &mut state.host.get_or_insert_default().libvirt_error;
            if *reported != error.to_string() {
                warn!(%error, "cannot reach libvirt; will keep trying");
                *reported = error.to_string();
            }
        });
    }

    async fn connect(&self) -> Result<()> {
        let libvirt = self.libvirt.clone();
        let mut opening = tokio::task::spawn_blocking(move || {
            let mut connection = libvirt.open()?;
            ffi::subscribe(&connection.connect, &mut connection.callbacks)?;
            Ok::<_, Error>(connection)
        });
        // A hung daemon accepts and then says nothing. Waiting for this one attempt costs one thread, not one a try.
        let opened = if let Ok(opened) = timeout(OPEN_TIMEOUT, &mut opening).await {
            opened
        } else {
            self.report(&Error::Unavailable("libvirt accepts connections but does not answer"));
            opening.await
        };
        let connection = opened.map_err(|_| Error::Unavailable("the agent is stopping"))??;
        *self.libvirt.shared.lock() = Some(Arc::new(connection));
        Ok(())
    }

    async fn follow(&mut self) -> Result<Infallible> {
        self.connect().await?;
        self.read_everything().await?;
        info!("connected to libvirt");

        let mut resynced = Instant::now();
        // Each is read again at every tick: while it is in transit, or is stopped and this time has not come.
        let mut unsettled = HashMap::<String, Instant>::new();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let mut events = Vec::new();
            tokio::select! {
                _ = self.events.recv_many(&mut events, usize::MAX) => {}
                _ = ticks.tick() => {}
            }
            if !self.libvirt.shared()?.is_alive()? {
                return Err(Error::Unavailable("libvirt closed the connection or stopped answering"));
            }
            let mut ids: Vec<_> = if events.is_empty() { unsettled.keys().cloned().collect() } else { Vec::new() };
            for Event { id, kind } in events {
                match kind {
                    EventKind::Changed | EventKind::Incident(..) => {
                        if let EventKind::Incident(kind, detail) = kind {
                            self.state.update(|state| state.record_incident(&id, kind, detail));
                        }
                        unsettled.insert(id.clone(), Instant::now() + AFTERMATH);
                        ids.push(id);
                    }
                    EventKind::Defined => {
                        unsettled.entry(id.clone()).or_insert_with(Instant::now);
                        ids.push(id);
                    }
                    EventKind::MigrationPass => self.moves.notice_pass(id),
                    EventKind::JobCompleted(numbers) => {
                        job::migration_stats(&numbers).inspect(|stats| self.moves.notice_completion(&id, *stats));
                    }
                }
            }
            self.read_some(ids).await?;
            self.state.read(|state| {
                unsettled.retain(|id, until| match state.instances.get(id).map(Instance::state) {
                    Some(InstanceState::InTransit) => true,
                    Some(InstanceState::Stopped) => Instant::now() < *until,
                    _ => false,
                });
            });
            if resynced.elapsed() >= RESYNC_INTERVAL {
                self.read_everything().await?;
                resynced = Instant::now();
            }
        }
    }

    async fn read_everything(&self) -> Result<()> {
        let flags = self.flags.clone();
        let host = self.libvirt.read(move |connection| host::read(connection, &flags)).await?;
        let instances = self.read_instances(Vec::new()).await?;
        self.state.update(|state| (state.host, state.instances) = (Some(host), instances.collect()));
        Ok(())
    }

    async fn read_some(&self, mut ids: Vec<String>) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        ids.sort();
        ids.dedup();
        let instances = self.read_instances(ids.clone()).await?;
        self.state.update(|state| {
            for id in &ids {
                state.instances.remove(id);
            }
            state.instances.extend(instances);
        });
        Ok(())
    }

    async fn read_instances(&self, ids: Vec<String>) -> Result<impl Iterator<Item = (String, Instance)> + use<>> {
        let guests = self.libvirt.read(move |connection| guest::read_all(connection, &ids)).await?;
        Ok(guests.into_iter().map(|guest| (guest.instance.id.clone(), guest.instance)))
    }
}
