//! Guests that the agent makes for Machines. Each call brings one as far as it can, and can be repeated.

mod disks;
mod domain;

use std::path::Path;
use std::sync::Arc;

use drover_rpc::v1::{
    Blocker, EnsureGuestRequest, EnsureGuestResponse, Guest, Host, Instance, InstanceState, Platform, Power,
    RemoveGuestRequest,
};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tracing::info;
use virt::connect::Connect;
use virt::domain::Domain;
use virt_sys as sys;

use self::disks::Files;
pub use self::disks::find_set_aside;
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::libvirt::{c_safe, guest};
use crate::moves::Moves;
use crate::preflight::Preflight;
use crate::preflight::check::Checker;

/// How long a caller may take to learn what happened here.
const REMEMBERED: SignedDuration = SignedDuration::from_hours(24 * 30);

/// A guest that is absent here may never have been made, or may have moved away. Only this tells which.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    Creating,
    Defined,
    Removing,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    stage: Stage,
    epoch: u32,
    since: Timestamp,
}

pub struct Machines {
    host: Preflight,
    moves: Moves,
    journal: Journal<Entry>,
    emulate: bool,
}

fn epoch(guest: &Guest) -> u32 {
    guest.owner.as_ref().map_or(0, |owner| owner.epoch)
}

impl Machines {
    pub fn open(host: Preflight, moves: Moves, state_dir: &Path, emulate: bool) -> Result<Arc<Self>> {
        let journal = Journal::<Entry>::open(state_dir.join("machines"))?;
        for (id, _) in
            journal.all()?.iter().filter(|(_, entry)| entry.since.duration_until(Timestamp::now()) > REMEMBERED)
        {
            journal.remove(id)?;
        }
        Ok(Arc::new(Self { host, moves, journal, emulate }))
    }

    fn stage(&self, guest: &Guest) -> Result<Option<Stage>> {
        Ok(self.journal.get(&guest.id)?.filter(|entry| entry.epoch == epoch(guest)).map(|entry| entry.stage))
    }

    fn record(&self, guest: &Guest, stage: Stage) -> Result<()> {
        self.journal.put(&guest.id, &Entry { stage, epoch: epoch(guest), since: Timestamp::now() })
    }

    /// The domain, if it is here. One that is not this very guest is an error.
    fn ours(connection: &Connect, guest: &Guest) -> Result<Option<guest::Guest>> {
        match guest::read(connection, &guest.id)? {
            Some(found) if found.instance.owner.as_deref() != guest.owner.as_ref() => Err(Error::Refused(format!(
                "the domain {} has its UUID, but is not this Machine's",
                found.instance.name
            ))),
            Some(found) if found.instance.state() == InstanceState::InTransit => {
                Err(Error::Refused("the guest is in a move".into()))
            }
            found => Ok(found),
        }
    }

    /// Tells the state at once, so that the room is counted before the claim on it ends.
    fn publish(&self, connection: &Connect, id: &str) -> Result<Option<Instance>> {
        let now = guest::read(connection, id)?.map(|guest| guest.instance);
        self.host.state.update(|state| match now.clone() {
            Some(now) => _ = state.instances.insert(id.into(), now),
            None => _ = state.instances.remove(id),
        });
        Ok(now)
    }

    pub async fn ensure(self: Arc<Self>, request: EnsureGuestRequest) -> Result<EnsureGuestResponse> {
        self.host.libvirt.clone().act(move |connection| self.converge(connection, &request)).await
    }

    fn converge(&self, connection: &Connect, request: &EnsureGuestRequest) -> Result<EnsureGuestResponse> {
        let (wanted, is_on) = (&request.guest.clone().unwrap_or_default(), request.power() == Power::On);
        let (host, is_going_down) =
            self.host.state.read(|state| (state.host.clone().unwrap_or_default(), state.system.shutting_down));
        let files = Files::new(&self.host, connection, wanted, host.qemu_gid)?;
        files.require_within_roots()?;
        let present = Self::ours(connection, wanted)?;
        let is_active = present.as_ref().is_some_and(|found| found.instance.is_active());
        let blocked = |blocker| Ok(EnsureGuestResponse { blocker: Some(blocker), ..EnsureGuestResponse::default() });
        if present.is_none() && (!request.create || self.stage(wanted)? == Some(Stage::Defined)) {
            return Ok(EnsureGuestResponse::default());
        }

        // Before anything that can fail, so that a guest cannot keep a link by asking for the impossible.
        if let Some(found) = present.as_ref().filter(|_| is_active) {
            domain::set_links(wanted, &found.domain)?;
        }
        let takes_room = present.is_none() || (is_on && !is_active);
        if takes_room && is_going_down {
            return blocked(Blocker::new("HostUnavailable", "the host is shutting down"));
        } else if takes_room && let Some(lack) = self.lack(connection, wanted, &host)? {
            return blocked(lack);
        }
        let expected = wanted.as_instance(is_on || is_active);
        let mut namesakes = guest::namesakes(connection, &expected)?;
        namesakes.retain(|other| other.id != wanted.id);
        let _claim = match self.moves.claim(&expected, takes_room.then_some(&namesakes))? {
            Ok(claim) => claim,
            Err(blocker) => return blocked(blocker),
        };
        // A move may have ended since the first look, and defining the guest again would double it.
        if Self::ours(connection, wanted)?.is_some() != present.is_some() {
            return Err(Error::Refused("the guest has just moved".into()));
        }

        if present.is_none() {
            self.record(wanted, Stage::Creating)?;
        }
        let disk_bytes = files.prepare(present.as_ref().filter(|_| is_active).map(|found| &found.domain))?;
        let has_kvm = host.domain_capabilities.is_some_and(|offers| offers.hypervisor_type == "kvm");
        let xml = domain::Xml::new(wanted, &files, has_kvm && !self.emulate)?;
        let domain = match present {
            Some(found) if xml.is_applied(&found.domain)? => found.domain,
            _ => Domain::define_xml(connection, c_safe(&xml.definition())?)?,
        };
        if request.create && self.stage(wanted)? != Some(Stage::Defined) {
            self.record(wanted, Stage::Defined)?;
            info!(id = wanted.id, name = wanted.name, "defined a guest");
        } else if !request.create {
            self.journal.remove(&wanted.id)?;
        }
        // After a fence, this host must not start it by itself.
        if domain.get_autostart()? {
            domain.set_autostart(false)?;
        }

        let needs_restart = is_active && !xml.apply_live(&domain)?;
        if !needs_restart {
            files.set_aside_unused()?;
        }
        let powered = if is_on && !is_active {
            domain.create().map(drop).map_err(Error::from)
        } else {
            stop(&domain, request.power())
        };
        let instance = self.publish(connection, &wanted.id)?;
        let blocker = powered.err().map(|error| Blocker::new("PowerFailed", error.to_string()));
        Ok(EnsureGuestResponse { instance, blocker, needs_restart, disk_bytes })
    }

    fn lack(&self, connection: &Connect, wanted: &Guest, host: &Host) -> Result<Option<Blocker>> {
        let arch = host.capabilities.as_ref().map_or_default(|has| has.cpu_arch.clone());
        if arch != "x86_64" {
            return Ok(Some(Blocker::new("MachineType", format!("the host is {arch}, and Machines need x86_64"))));
        }
        let (checker, platform) =
            (Checker::new(&self.host, connection), Platform { arch, machine: "q35".into(), ..Platform::default() });
        let needs =
            wanted.hardware.iter().flat_map(|hardware| &hardware.nics).filter_map(|nic| nic.attachment.as_ref());
        needs.map(|need| checker.dependency(need, &platform)).find_map(Result::transpose).transpose()
    }

    pub async fn remove(self: Arc<Self>, request: RemoveGuestRequest) -> Result<bool> {
        self.host.libvirt.clone().act(move |connection| self.take_away(connection, &request)).await
    }

    fn take_away(&self, connection: &Connect, request: &RemoveGuestRequest) -> Result<bool> {
        let wanted = &request.guest.clone().unwrap_or_default();
        let files = Files::new(&self.host, connection, wanted, 0)?;
        let _claim = self.moves.claim(&wanted.as_instance(false), None)?;
        match (Self::ours(connection, wanted)?, self.stage(wanted)?) {
            (Some(found), _) => {
                stop(&found.domain, request.power())?;
                if found.domain.is_active()? {
                    return Ok(false);
                }
                self.record(wanted, Stage::Removing)?;
                if !request.keep_disks {
                    files.save_tpm()?;
                }
                found
                    .domain
                    .undefine_flags(sys::VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | sys::VIR_DOMAIN_UNDEFINE_MANAGED_SAVE)?;
                self.publish(connection, &wanted.id)?;
                info!(id = wanted.id, name = wanted.name, "removed a guest");
            }
            (None, Some(Stage::Creating | Stage::Removing)) => {}
            (None, _) if request.is_lost => {}
            // Nothing was begun here, so there is nothing to set aside.
            (None, None) if request.never_created => return Ok(true),
            (None, _) => return Ok(false),
        }
        if !request.keep_disks {
            files.set_aside_all()?;
        }
        Ok(true)
    }
}

fn stop(domain: &Domain, power: Power) -> Result<()> {
    let asked = match power {
        Power::ShutDown if domain.is_active()? => domain.shutdown().map(drop),
        Power::Off if domain.is_active()? => domain.destroy(),
        _ => Ok(()),
    };
    // It may have stopped just now, and a paused one cannot be asked.
    if power == Power::ShutDown || !domain.is_active()? { Ok(()) } else { Ok(asked?) }
}
