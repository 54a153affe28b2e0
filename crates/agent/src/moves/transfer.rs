//! The call that moves a guest.

use std::net::Ipv6Addr;

use drover_rpc::host_of;
use drover_rpc::v1::{File, FileRole, Instance, MigrationOptions, Reservation, StartMigrationRequest, Tuning};
use virt::connect::Connect;
use virt::domain::{Domain, MigrateParameters};
use virt_sys as sys;

use super::departure::Undo;
use crate::error::{Error, Result};
use crate::journal::validate_id;
use crate::libvirt::{c_safe, ffi, guest};

/// libvirt's own number for "no limit", in MiB/s.
const UNLIMITED: u64 = i64::MAX as u64 >> 20;

pub struct Transfer {
    pub reservation: Reservation,
    pub instance: Instance,
    libvirt_address: String,
    address: String,
    options: MigrationOptions,
    tuning: Tuning,
}

impl Transfer {
    pub fn new(request: &StartMigrationRequest) -> Result<Self> {
        let reservation = request.reservation.clone().unwrap_or_default();
        validate_id(&reservation.id)?;
        let instance =
            reservation.instance.clone().ok_or_else(|| Error::Invalid("the reservation has no guest".into()))?;
        if request.destination.is_empty() {
            return Err(Error::Invalid("a destination is required".into()));
        }
        reservation.files.iter().try_for_each(|file| c_safe(&file.path).and(c_safe(&file.target)).map(drop))?;
        Ok(Self {
            reservation,
            instance,
            libvirt_address: authority(&request.libvirt_address)?,
            address: authority(&request.address)?,
            options: request.options.unwrap_or_default(),
            tuning: request.tuning.unwrap_or_default(),
        })
    }

    pub fn disks(&self) -> impl Iterator<Item = &File> {
        self.reservation.files.iter().filter(|file| file.role() == FileRole::Disk)
    }

    /// Blocks until the move is over. `remember` must store what it is given before it returns.
    pub fn run(&self, connection: &Connect, remember: impl FnOnce(Undo) -> Result<()>) -> Result<()> {
        let refused = |message: &str| Error::Refused(message.into());
        let guest = guest::read(connection, &self.instance.id)?.ok_or_else(|| refused("the guest no longer exists"))?;
        let (domain, now) = (&guest.domain, &guest.instance);
        if (now.revision, now.is_active(), now.persistent)
            != (self.instance.revision, self.instance.is_active(), self.instance.persistent)
        {
            return Err(refused("the guest changed after room was reserved for it"));
        }
        if now.nova {
            return Err(refused("Nova owns the guest"));
        }
        if now.is_active() && ffi::job_stats(domain)?.is_some() {
            return Err(refused("libvirt is running another job on the guest"));
        }

        let max_speed = if now.is_active() { domain.migrate_get_max_speed(0)? } else { UNLIMITED };
        remember(Undo { autostart: now.autostart, max_speed })?;
        // If this host crashed just after the switch, it would otherwise start a second copy when it came back.
        if now.autostart {
            domain.set_autostart(false)?;
        }
        // libvirt copies disks only under a live QEMU. The guest's CPUs never run.
        let is_live = now.is_active() || self.disks().next().is_some();
        if is_live && !now.is_active() {
            domain.create_with_flags(sys::VIR_DOMAIN_START_PAUSED)?;
        }
        if is_live {
            // Each disk gets the whole of this speed. Memory gets its own once the disks are done.
            let streams = self.disks().count().max(1) as u64;
            let bandwidth_mib =
                if self.tuning.bandwidth_mib == 0 { 0 } else { (self.tuning.bandwidth_mib / streams).max(1) };
            apply(domain, Tuning { bandwidth_mib, post_copy: false, ..self.tuning })?;
        }
        let (flags, parameters) = self.arguments(is_live);
        let uri = format!("qemu+tls://{}/system", self.libvirt_address);
        domain.migrate_to_uri3(Some(&uri), parameters, flags).map_err(|error| self.explain(error))
    }

    /// If libvirtd dies as it begins to copy a disk, QEMU keeps nodes that libvirt has forgotten, and each later copy
    /// fails on their names. Only QEMU's monitor removes them, and using that taints the domain, so a person decides.
    fn explain(&self, error: virt::error::Error) -> Error {
        let is_left =
            |disk: &&File| error.message().contains(&format!("nodes with node-name='migration-{}-", disk.target));
        let Some(File { target, .. }) = self.disks().find(is_left) else { return error.into() };
        Error::Refused(format!(
            "libvirtd stopped during an earlier copy of {target}, and left its nodes in QEMU. Restart the guest, or run \
             on its host: for node in format storage; do virsh qemu-monitor-command {} blockdev-del \
             '\"node-name\":\"migration-{target}-'$node'\"'; done",
            self.instance.id
        ))
    }

    fn arguments(&self, is_live: bool) -> (u32, MigrateParameters) {
        let mut flags = sys::VIR_MIGRATE_PEER2PEER;
        let mut parameters = MigrateParameters::default();
        if self.instance.persistent {
            flags |= sys::VIR_MIGRATE_PERSIST_DEST | sys::VIR_MIGRATE_UNDEFINE_SOURCE;
        }
        // libvirt judges sharing by the type of file system. The destination has proved it.
        if self.reservation.shares_files {
            flags |= sys::VIR_MIGRATE_UNSAFE;
        }
        if !is_live {
            return (flags | sys::VIR_MIGRATE_OFFLINE, parameters);
        }

        flags |= sys::VIR_MIGRATE_LIVE | sys::VIR_MIGRATE_TLS | sys::VIR_MIGRATE_ABORT_ON_ERROR;
        parameters.uri = Some(format!("tcp://{}", self.address));
        parameters.tls_destination = Some(host_of(&self.libvirt_address).into());
        parameters.migrate_disks = self.disks().map(|disk| disk.target.clone()).collect();
        if self.disks().any(|disk| !disk.backing_path.is_empty()) {
            flags |= sys::VIR_MIGRATE_NON_SHARED_INC;
        } else if !parameters.migrate_disks.is_empty() {
            flags |= sys::VIR_MIGRATE_NON_SHARED_DISK;
        }
        // Otherwise a guest that writes faster than the link carries would never finish its copy.
        if !parameters.migrate_disks.is_empty() {
            flags |= sys::VIR_MIGRATE_NON_SHARED_SYNCHRONOUS_WRITES;
        }
        if let Ok(step @ 1..) = i32::try_from(self.options.throttle_step_percent) {
            flags |= sys::VIR_MIGRATE_AUTO_CONVERGE;
            (parameters.auto_converge_initial, parameters.auto_converge_increment) = (Some(step), Some(step));
        }
        // QEMU cannot do both.
        if self.options.allow_post_copy {
            flags |= sys::VIR_MIGRATE_POSTCOPY;
        } else if let Ok(connections @ 2..) = i32::try_from(self.options.connections) {
            flags |= sys::VIR_MIGRATE_PARALLEL;
            parameters.parallel_connections = Some(connections);
        }
        (flags, parameters)
    }
}

pub fn apply(domain: &Domain, tuning: Tuning) -> Result<()> {
    domain.migrate_set_max_speed(if tuning.bandwidth_mib == 0 { UNLIMITED } else { tuning.bandwidth_mib }, 0)?;
    if tuning.max_pause_ms > 0 {
        domain.migrate_set_max_downtime(tuning.max_pause_ms, 0)?;
    }
    if tuning.post_copy {
        ffi::start_post_copy(domain)?;
    }
    Ok(())
}

/// Another host chose this text, and a libvirt URI can name a command to run.
fn authority(text: &str) -> Result<String> {
    if text.parse::<Ipv6Addr>().is_ok() {
        Ok(format!("[{text}]"))
    } else if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte)) {
        Ok(text.into())
    } else {
        Err(Error::Invalid(format!("{text:?} is not a host name or address")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_cannot_reshape_the_uri() {
        for (text, host) in
            [("hv2", "hv2"), ("hv2.example:16514", "hv2.example"), ("fd00::2", "fd00::2"), ("[fd00::2]:1", "fd00::2")]
        {
            assert_eq!(host_of(&authority(text).unwrap()), host);
        }
        for text in ["", "hv2/system?no_verify=1", "user@hv2", "hv2 x"] {
            assert!(authority(text).is_err(), "{text}");
        }
    }

    #[test]
    fn memory_is_encrypted_and_post_copy_is_off_by_default() {
        let reservation =
            Some(Reservation { id: "a".into(), instance: Some(Instance::default()), ..Reservation::default() });
        let (destination, libvirt_address, address) = ("hv2".into(), "hv2".into(), "hv2".into());
        let request =
            StartMigrationRequest { reservation, destination, libvirt_address, address, options: None, tuning: None };
        let (flags, _) = Transfer::new(&request).unwrap().arguments(true);
        assert_eq!(
            flags & (sys::VIR_MIGRATE_TLS | sys::VIR_MIGRATE_POSTCOPY | sys::VIR_MIGRATE_UNSAFE),
            sys::VIR_MIGRATE_TLS
        );
    }
}
