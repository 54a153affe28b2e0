//! The source's end of a move: starting it, steering it, and cleaning up after it.

use std::path::Path;

use drover_rpc::v1::{
    AbortMigrationRequest, Departure, InstanceState, Outcome, Reservation, StartMigrationRequest, TuneMigrationRequest,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use virt::connect::Connect;
use virt_sys as sys;

use super::transfer::Transfer;
use super::{Moves, steering};
use crate::error::{Error, Result};
use crate::libvirt::guest::{self, Guest};
use crate::libvirt::{ffi, job};
use crate::preflight::files::Users;
use crate::storage::staging;

#[derive(Serialize, Deserialize)]
pub struct Leaving {
    pub departure: Departure,
    pub reservation: Reservation,
    /// Set just before the guest is first touched.
    pub undo: Option<Undo>,
    /// Set once clean-up has begun.
    pub outcome: i32,
}

/// What to put back if the guest stays.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Undo {
    pub autostart: bool,
    pub max_speed: u64,
}

impl Moves {
    pub async fn start(&self, request: StartMigrationRequest) -> Result<()> {
        let transfer = Transfer::new(&request)?;
        let reservation = transfer.reservation.clone();
        let departure = Departure {
            id: reservation.id.clone(),
            instance_id: transfer.instance.id.clone(),
            instance_name: transfer.instance.name.clone(),
            destination: request.destination,
            started_unix_ms: Timestamp::now().as_millisecond(),
            tuning: request.tuning.map(|tuning| drover_rpc::v1::Tuning { post_copy: false, ..tuning }),
            options: request.options,
            offline: !transfer.instance.is_active(),
            copies_disks: transfer.disks().next().is_some(),
            ..Departure::default()
        };
        let (this, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let begin = move || {
            let (settled, id) = (this.ledger.lock(), departure.id.clone());
            if this.departures.get(&id)?.is_none() {
                this.require_free(&settled, &id, &departure.instance_id)?;
                this.departures
                    .put(&id, &Leaving { departure: departure.clone(), reservation, undo: None, outcome: 0 })?;
                info!(id, guest = departure.instance_name, destination = departure.destination, "starting a move");
                this.host.state.update(|state| _ = state.departures.insert(id.clone(), departure));
                runtime.spawn(this.clone().run_departure(id, Some(transfer)));
            }
            Ok(())
        };
        self.host.libvirt.blocking(begin).await
    }

    pub async fn tune(&self, request: TuneMigrationRequest) -> Result<()> {
        let tuning = request.tuning.ok_or_else(|| Error::Invalid("a tuning is required".into()))?;
        self.record(request.id, move |departure| steering::tune(departure, tuning)).await
    }

    pub async fn abort(&self, request: AbortMigrationRequest) -> Result<()> {
        self.record(request.id, move |departure| steering::abort(departure, request.cause.unwrap_or_default())).await
    }

    /// Changes one of our own departures, in the state and in the journal. Its follower acts on the change.
    pub(super) async fn record(
        &self,
        id: String,
        change: impl FnOnce(&mut Departure) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let this = self.clone();
        let record = move || {
            this.rewrite(&id, |leaving| {
                let mut outcome = Ok(());
                this.host.state.update(|state| {
                    if let Some(departure) = state.departures.get_mut(&id) {
                        outcome = change(departure);
                        leaving.departure.clone_from(departure);
                    }
                });
                outcome
            })
        };
        self.host.libvirt.blocking(record).await
    }

    pub(super) fn rewrite(&self, id: &str, change: impl FnOnce(&mut Leaving) -> Result<()>) -> Result<()> {
        let _ledger = self.ledger.lock();
        let mut leaving =
            self.departures.get(id)?.ok_or_else(|| Error::Refused(format!("this agent has not begun a move {id}")))?;
        change(&mut leaving)?;
        self.departures.put(id, &leaving)
    }

    pub(super) fn settle_departure(&self, connection: &Connect, id: &str, outcome: Outcome) -> Result<()> {
        let Some(leaving) = self.departures.get(id)? else { return Ok(()) };
        let name = &leaving.departure.instance_name;
        let guest = guest::read(connection, &leaving.departure.instance_id)?;
        let state = guest.as_ref().map(|guest| guest.instance.state());
        let agrees = match outcome {
            _ if !self.host.state.read(|state| state.departures.get(id).is_none_or(|departure| departure.ended)) => {
                false
            }
            // Until `undo` is set, nothing here has been touched, and so nothing here may be removed.
            _ if leaving.undo.is_none() => true,
            Outcome::Moved if leaving.departure.frozen => state != Some(InstanceState::Running),
            Outcome::Moved => !matches!(state, Some(InstanceState::Running | InstanceState::Paused)),
            Outcome::Stayed => guest.as_ref().is_some_and(|guest| !guest.in_post_copy),
            _ => state.is_none(),
        };
        if !agrees {
            return Err(Error::Refused(format!("{outcome:?} contradicts the state of {name} on this host")));
        }

        if let Some(undo) = leaving.undo {
            self.rewrite(id, |leaving| {
                leaving.outcome = outcome.into();
                Ok(())
            })?;
            match (outcome, guest) {
                (Outcome::Stayed, Some(guest)) => restore(&guest, &leaving, undo)?,
                (Outcome::Moved, leftover) => {
                    leftover.as_ref().map(remove_leftover).transpose()?;
                    self.set_aside_copies(connection, &leaving)?;
                }
                // Whoever removed the guest decides about its disks.
                _ => {}
            }
        }
        self.departures.remove(id)?;
        // In one step, or a guest that has left would look for a moment like one that is waiting to.
        self.host.state.update(|state| {
            state.departures.remove(id);
            if outcome == Outcome::Moved && leaving.undo.is_some() {
                state.instances.remove(&leaving.departure.instance_id);
            }
        });
        ffi::announce_change(&leaving.departure.instance_id);
        info!(id, guest = name, ?outcome, "settled a departure");
        Ok(())
    }

    fn set_aside_copies(&self, connection: &Connect, leaving: &Leaving) -> Result<()> {
        if leaving.reservation.files.is_empty() {
            return Ok(());
        }
        let users = Users::read(connection, &self.host.storage)?;
        for path in leaving.reservation.files.iter().map(|file| Path::new(&file.path)) {
            if let Some(user) = users.other_than("", path).or(users.unreadable.as_ref()) {
                warn!(path = %path.display(), user, "leaving a copied file in place, because a guest may use it");
            } else {
                self.host.storage.set_aside(&leaving.departure.id, path)?;
                staging::refresh_pool(connection, path);
            }
        }
        Ok(())
    }
}

fn restore(guest: &Guest, leaving: &Leaving, undo: Undo) -> Result<()> {
    let before = leaving.reservation.instance.clone().unwrap_or_default().state();
    let is_ours = job::outgoing(&guest.domain)?.is_none();
    match (before, guest.instance.state()) {
        (InstanceState::Stopped, InstanceState::Paused | InstanceState::InTransit)
            if is_ours && leaving.departure.copies_disks =>
        {
            guest.domain.destroy()?;
        }
        // libvirt leaves it frozen if it restarted without learning whether the destination had taken over.
        (InstanceState::Running, InstanceState::InTransit) if is_ours => _ = guest.domain.resume()?,
        (InstanceState::Running, InstanceState::Paused) if is_ours && leaving.departure.frozen => {
            guest.domain.resume()?;
        }
        (_, InstanceState::Running | InstanceState::Paused) if is_ours => {
            _ = guest.domain.migrate_set_max_speed(undo.max_speed, 0)?;
        }
        _ => {}
    }
    if undo.autostart && guest.instance.persistent {
        guest.domain.set_autostart(true)?;
    }
    Ok(())
}

/// libvirt removes the source's copy itself, unless it was interrupted.
fn remove_leftover(guest: &Guest) -> Result<()> {
    if guest.instance.is_active() {
        guest.domain.destroy()?;
    }
    if guest.instance.persistent {
        let has_tpm =
            guest.definition.dependencies.iter().any(|need| need.kind() == drover_rpc::v1::DependencyKind::Tpm);
        let keep_tpm = if has_tpm { sys::VIR_DOMAIN_UNDEFINE_KEEP_TPM } else { 0 };
        guest.domain.undefine_flags(sys::VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | keep_tpm)?;
    }
    Ok(())
}
