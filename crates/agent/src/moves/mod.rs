//! This host's end of each move. Intent goes to the journal before anything is done, so a restart picks it up.

mod arrival;
mod departure;
mod follow;
mod foreign;
mod steering;
mod transfer;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use drover_rpc::v1::{Blocker, Instance, Outcome};
use parking_lot::Mutex;
use tracing::warn;

use crate::error::{Error, Result};
use crate::journal::{Journal, validate_id};
use crate::preflight::Preflight;
use crate::state::Shared;

const SETTLE_RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Far more moves than can settle while a call is in flight.
const SETTLED_IDS_KEPT: usize = 1024;

#[derive(Clone)]
pub struct Moves(Arc<Inner>);

pub struct Inner {
    host: Preflight,
    arrivals: Journal<arrival::Arrival>,
    departures: Journal<departure::Leaving>,
    /// Held while room is counted and promised, and while an entry is read and rewritten. It is taken on blocking
    /// threads only, and never across a call that waits for QEMU. It holds the moves that were settled lately, so
    /// that a call which was delayed on its way cannot begin one of them again.
    ledger: Mutex<VecDeque<String>>,
}

impl std::ops::Deref for Moves {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Moves {
    /// Reads the journal, follows the moves that were running, and finishes the clean-ups that had begun.
    pub fn resume(host: Preflight, state_dir: &Path) -> Result<Self> {
        let (arrivals, departures) =
            (Journal::open(state_dir.join("arrivals"))?, Journal::open(state_dir.join("departures"))?);
        let moves = Self(Arc::new(Inner { host, arrivals, departures, ledger: Mutex::default() }));
        for (id, arrival) in moves.arrivals.all()? {
            moves.host.state.update(|state| _ = state.reservations.insert(id.clone(), arrival.reservation));
            moves.finish_settling(id, arrival.outcome);
        }
        for (id, leaving) in moves.departures.all()? {
            if !leaving.departure.ended {
                tokio::spawn(moves.clone().run_departure(id.clone(), None));
            }
            moves.host.state.update(|state| _ = state.departures.insert(id.clone(), leaving.departure));
            moves.finish_settling(id, leaving.outcome);
        }
        Ok(moves)
    }

    fn finish_settling(&self, id: String, outcome: i32) {
        let Some(outcome) = Outcome::try_from(outcome).ok().filter(|outcome| *outcome != Outcome::Unspecified) else {
            return;
        };
        let this = self.clone();
        tokio::spawn(async move {
            while let Err(error) = this.settle(id.clone(), outcome).await {
                warn!(id, %error, "cannot finish a clean-up");
                if matches!(error, Error::Refused(_)) {
                    return;
                }
                tokio::time::sleep(SETTLE_RETRY_INTERVAL).await;
            }
        });
    }

    pub async fn settle(&self, id: String, outcome: Outcome) -> Result<()> {
        validate_id(&id)?;
        if outcome == Outcome::Unspecified {
            return Err(Error::Invalid("an outcome is required".into()));
        }
        let this = self.clone();
        let settle = move |connection: &_| {
            {
                let mut settled = this.ledger.lock();
                settled.truncate(SETTLED_IDS_KEPT);
                settled.push_front(id.clone());
            }
            this.settle_arrival(connection, &id, outcome)?;
            this.settle_departure(connection, &id, outcome)
        };
        self.host.libvirt.act(settle).await
    }

    /// Refuses to begin a move that is over, or a second one for a guest.
    fn require_free(&self, settled: &VecDeque<String>, id: &str, instance_id: &str) -> Result<()> {
        if settled.iter().any(|settled| settled == id) {
            return Err(Error::Refused("this move is over".into()));
        }
        let busy = self.host.state.read(|state| {
            let mut departures =
                state.departures.values().filter(|departure| !(departure.ended && departure.destination.is_empty()));
            departures.any(|departure| departure.instance_id == instance_id)
                || state.claimed.contains_key(instance_id)
                || state
                    .reservations
                    .values()
                    .filter_map(|held| held.instance.as_ref())
                    .any(|held| held.id == instance_id)
        });
        if busy { Err(Error::Refused("the guest is in another move, or is being changed".into())) } else { Ok(()) }
    }

    /// Keeps moves off a guest. If it is about to take `room`, that is held too, unless it does not fit.
    pub fn claim(&self, guest: &Instance, room: Option<&[Instance]>) -> Result<Result<Claim, Blocker>> {
        let (settled, state) = (self.ledger.lock(), &self.host.state);
        self.require_free(&settled, "", &guest.id)?;
        let objection = room.and_then(|fresh| state.read(|state| state.room_for(guest, fresh.iter()).objection(guest)));
        Ok(objection.map_or(Ok(()), Err).map(|()| {
            state.update(|state| _ = state.claimed.insert(guest.id.clone(), guest.clone()));
            Claim { state: state.clone(), id: guest.id.clone() }
        }))
    }
}

pub struct Claim {
    state: Shared,
    id: String,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.state.update(|state| _ = state.claimed.remove(&self.id));
    }
}
