//! The destination's end of a move: a reservation, and then keeping or releasing it.

use drover_rpc::v1::{Blocker, File, InstanceState, Needs, Outcome, Reservation, ReserveRequest, ReserveResponse};
use serde::{Deserialize, Serialize};
use tracing::info;
use virt::connect::Connect;

use super::Moves;
use crate::error::{Error, Result};
use crate::libvirt::{ffi, guest};
use crate::preflight::check::Checker;
use crate::storage::staging;

#[derive(Serialize, Deserialize)]
pub struct Arrival {
    pub reservation: Reservation,
    /// Set once clean-up has begun.
    pub outcome: i32,
}

impl Moves {
    pub async fn reserve(&self, request: ReserveRequest) -> Result<ReserveResponse> {
        let this = self.clone();
        let reserve = move |connection: &Connect| {
            let needs = request.needs.unwrap_or_default();
            let settled = this.ledger.lock();
            let reservation = if let Some(Arrival { reservation, outcome: 0 }) = this.arrivals.get(&request.id)? {
                reservation
            } else {
                this.require_free(&settled, &request.id, needs.instance.as_ref().map_or("", |instance| &instance.id))?;
                match this.admit(connection, &needs)? {
                    Ok(admitted) => this.hold(Reservation { id: request.id, origin: request.origin, ..admitted })?,
                    Err(refusal) => return Ok(refusal),
                }
            };
            // From `needs`, because the reservation does not keep the contents of small files.
            for file in needs.files.iter().filter(|file| reservation.files.iter().any(|held| held.path == file.path)) {
                this.host.storage.create(connection, &reservation.id, file)?;
                staging::refresh_pool(connection, file.path.as_ref());
            }
            Ok(ReserveResponse { reservation: Some(reservation), ..ReserveResponse::default() })
        };
        self.host.libvirt.read(reserve).await
    }

    /// The last word on whether a guest may come.
    fn admit(&self, connection: &Connect, needs: &Needs) -> Result<Result<Reservation, ReserveResponse>> {
        let verdict = Checker::new(&self.host, connection).verdict(needs)?;
        let mut instance = needs.instance.clone().unwrap_or_default();
        let files: Vec<_> =
            needs.files.iter().filter(|file| verdict.copies.iter().any(|copy| copy.path == file.path)).collect();
        if files.iter().any(|file| {
            file.role() != drover_rpc::v1::FileRole::Disk && file.contents.len() as u64 != file.capacity_bytes
        }) {
            return Err(Error::Invalid("the guest must be described with its files' contents".into()));
        }

        let namesakes = guest::namesakes(connection, &instance)?;
        let room = self.host.state.read(|state| state.room_for(&instance, namesakes.iter()));

        let mut blockers = [needs.blockers.clone(), verdict.blockers].concat();
        blockers.extend(room.objection(&instance).into_iter().chain(room.disk_objection(&verdict.copies)));
        let unproved = |path| Blocker::new("SharingUnproved", format!("{path} was described without its digest"));
        blockers.extend(verdict.digests_wanted.iter().map(unproved));
        if instance.state() == InstanceState::InTransit {
            blockers.push(Blocker::new("InTransit", "it is starting, or in another move"));
        }
        if !blockers.is_empty() {
            return Ok(Err(ReserveResponse { reservation: None, blockers, digests_wanted: verdict.digests_wanted }));
        }
        instance.autostart &= instance.persistent;
        Ok(Ok(Reservation {
            instance: Some(instance),
            shares_files: files.len() < needs.files.len(),
            files: files.into_iter().map(|file| File { contents: Vec::new(), ..file.clone() }).collect(),
            ..Reservation::default()
        }))
    }

    fn hold(&self, reservation: Reservation) -> Result<Reservation> {
        self.arrivals.put(&reservation.id, &Arrival { reservation: reservation.clone(), outcome: 0 })?;
        self.host.state.update(|state| _ = state.reservations.insert(reservation.id.clone(), reservation.clone()));
        info!(id = reservation.id, origin = reservation.origin, "reserved room");
        Ok(reservation)
    }

    pub(super) fn settle_arrival(&self, connection: &Connect, id: &str, outcome: Outcome) -> Result<()> {
        let Some(Arrival { reservation, .. }) = self.arrivals.get(id)? else { return Ok(()) };
        let expected = reservation.instance.clone().unwrap_or_default();
        let guest = guest::read(connection, &expected.id)?;
        let is_here = guest.as_ref().map(|guest| guest.instance.state() != InstanceState::InTransit);
        if is_here != (outcome == Outcome::Moved).then_some(true) {
            return Err(Error::Refused(format!("{outcome:?} contradicts the state of {} on this host", expected.name)));
        }
        self.arrivals.put(id, &Arrival { reservation: reservation.clone(), outcome: outcome.into() })?;

        if let Some(guest) = guest {
            // It was started, paused, only so that QEMU would copy its disks.
            if !expected.is_active() && guest.instance.state() == InstanceState::Paused && guest.instance.persistent {
                guest.domain.destroy()?;
            }
            if expected.autostart && guest.instance.persistent {
                guest.domain.set_autostart(true)?;
            }
        }
        for file in &reservation.files {
            let path = self.host.storage.resolve(&file.path)?;
            match outcome {
                Outcome::Stayed => staging::discard(&path, id)?,
                // It may have arrived and run here before someone removed it.
                Outcome::Gone if staging::is_ours(&path, id) => self.host.storage.set_aside(id, &path)?,
                _ => {}
            }
            staging::commit(&path, id)?;
            staging::refresh_pool(connection, &path);
        }
        self.arrivals.remove(id)?;
        ffi::announce_change(&expected.id);
        self.host.state.update(|state| _ = state.reservations.remove(id));
        info!(id, guest = expected.name, ?outcome, "settled an arrival");
        Ok(())
    }
}
