//! The source's half of preflight.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use drover_rpc::v1::{Blocker, DependencyKind, DescribeRequest, File, FileRole, Needs};
use roxmltree::Document;
use virt::connect::Connect;

use super::files::{self, Users};
use super::{MAX_CARRIED_BYTES, Preflight};
use crate::error::{At, Error, Result};
use crate::libvirt::definition::UsedPath;
use crate::libvirt::guest::{self, Guest};
use crate::libvirt::xml::{Element, comparable_cpu};
use crate::libvirt::{ffi, found};
use crate::storage::proof::{self, Markers};
use crate::storage::{Storage, qcow2};

impl Preflight {
    pub async fn describe(&self, request: DescribeRequest) -> Result<(Vec<Needs>, Markers)> {
        let storage = self.storage.clone();
        let describe = move |connection: &Connect| {
            let guests = guest::read_all(connection, &request.ids)?;
            let present: HashSet<_> = guests.iter().map(|guest| &guest.instance.id).collect();
            request.ids.iter().filter(|id| !present.contains(id)).for_each(|id| ffi::announce_change(id));
            let (users, host_cpu, markers) = (None, None, Markers::default());
            let mut describer = Describer { connection, storage: &storage, request, users, host_cpu, markers };
            let needs = guests.iter().map(|guest| describer.needs(guest)).collect();
            // Otherwise a daemon that died halfway would look like a fault of each remaining guest.
            if !connection.is_alive()? {
                return Err(Error::Unavailable("libvirt closed the connection"));
            }
            Ok((needs, describer.markers))
        };
        self.libvirt.read(describe).await
    }
}

struct Describer<'a> {
    connection: &'a Connect,
    storage: &'a Storage,
    request: DescribeRequest,
    /// Read once, and only if some file might be copied.
    users: Option<Users>,
    /// By hypervisor type.
    host_cpu: Option<(String, String)>,
    markers: Markers,
}

impl Describer<'_> {
    fn needs(&mut self, guest: &Guest) -> Needs {
        let mut needs = Needs {
            instance: Some(guest.instance.clone()),
            blockers: guest.definition.blockers.clone(),
            platform: Some(guest.definition.platform.clone()),
            dependencies: guest.definition.dependencies.clone(),
            files: Vec::new(),
        };
        if let Err(error) = self.complete(guest, &mut needs) {
            let reason = if matches!(error, Error::Refused(_)) { "SharingUnproved" } else { "Unreadable" };
            needs.blockers.push(Blocker::new(reason, error.to_string()));
        }
        needs
    }

    fn complete(&mut self, guest: &Guest, needs: &mut Needs) -> Result<()> {
        needs.blockers.extend(own_blockers(guest)?);
        if let Some(platform) = needs.platform.as_mut().filter(|_| guest.instance.is_active()) {
            platform.host_cpu_xml = self.host_cpu(&platform.hypervisor_type)?;
            if guest.definition.host_cpu {
                platform.cpu_xml.clone_from(&platform.host_cpu_xml);
            }
        }
        self.add_files(guest, &guest.definition.paths, None, needs)?;

        if let Some(next) = files::next_definition(guest)? {
            needs
                .blockers
                .extend(next.blockers.into_iter().filter(|blocker| !guest.definition.blockers.contains(blocker)));
            needs
                .dependencies
                .extend(next.dependencies.into_iter().filter(|need| !guest.definition.dependencies.contains(need)));
            let is_new = |used: &UsedPath| !guest.definition.paths.iter().any(|live| live.path == used.path);
            let paths: Vec<_> = next.paths.into_iter().filter(is_new).collect();
            self.add_files(guest, &paths, Some("the guest gets it only at its next start"), needs)?;
        }
        Ok(())
    }

    fn host_cpu(&mut self, hypervisor_type: &str) -> Result<String> {
        if let Some((_, cpu)) = self.host_cpu.as_ref().filter(|(known, _)| known == hypervisor_type) {
            return Ok(cpu.clone());
        }
        let xml =
            self.connection.get_domain_capabilities(None, None, None, Some(hypervisor_type), 0).unwrap_or_default();
        let cpu = if xml.is_empty() { xml } else { host_model(&Document::parse(&xml)?) };
        Ok(self.host_cpu.insert((hypervisor_type.into(), cpu)).1.clone())
    }

    fn add_files(
        &mut self,
        guest: &Guest,
        paths: &[UsedPath],
        uncopyable: Option<&'static str>,
        needs: &mut Needs,
    ) -> Result<()> {
        let mut layers = Vec::new();
        for used in paths {
            layers.extend(files::expand(
                self.connection,
                self.storage,
                &UsedPath { uncopyable: uncopyable.or(used.uncopyable), ..used.clone() },
            )?);
        }
        for (index, layer) in layers.iter().enumerate() {
            let backing = layers.get(index + 1).filter(|next| next.is_backing && next.target == layer.target);
            // libvirt makes it at the first start.
            let is_unmade_nvram = layer.role == FileRole::Nvram && !self.storage.resolve(&layer.path)?.exists();
            if !is_unmade_nvram && !needs.files.iter().any(|file| file.path == layer.path) {
                needs.files.push(self.file(guest, layer, backing)?);
            }
        }
        Ok(())
    }

    fn file(&mut self, guest: &Guest, used: &UsedPath, backing: Option<&UsedPath>) -> Result<File> {
        let mut file =
            File { path: used.path.clone(), role: used.role.into(), target: used.target.clone(), ..File::default() };
        if used.role == FileRole::BlockDevice {
            file.proof = proof::device_id(Path::new(&used.path)).unwrap_or_default();
            return Ok(file);
        }
        let real = self.storage.resolve(&used.path)?;
        let metadata = fs::metadata(&real).at(&real)?;
        let marker = self.storage.mark(&real, &mut self.markers);
        file.real_name = real.file_name().unwrap_or_default().to_string_lossy().into();
        file.proof = marker.as_deref().unwrap_or_default().into();
        if used.role == FileRole::Socket {
            return Ok(file);
        }

        (file.uid, file.gid, file.mode) = (metadata.uid(), metadata.gid(), metadata.mode());
        (file.capacity_bytes, file.allocated_bytes) = (metadata.len(), metadata.blocks() * 512);
        file.format.clone_from(&used.format);
        if let Some(backing) = backing {
            (file.backing_path, file.backing_format) = (backing.path.clone(), backing.format.clone());
        }
        let header = if used.format == "qcow2" { qcow2::read(&real)? } else { qcow2::Header::default() };
        if header.external_data {
            return Err(Error::Refused(format!("{} keeps its data in another file", used.path)));
        }
        let is_disk = used.role == FileRole::Disk;
        if is_disk && used.format == "qcow2" {
            file.capacity_bytes = header.capacity;
        }

        let obstacle = match marker {
            Err(error) => Some(format!("its folder cannot be written ({error})")),
            _ if used.is_backing => Some("it is a backing file".into()),
            _ if proof::is_on_network_filesystem(&real) => {
                Some("it is on a network file system, which should be mounted there".into())
            }
            _ if is_disk && !["raw", "qcow2"].contains(&&*used.format) => {
                Some(format!("its format is {}", used.format))
            }
            _ if is_disk && header.snapshots > 0 => Some("a copy would lose its internal snapshots".into()),
            _ if !is_disk && metadata.len() > MAX_CARRIED_BYTES => {
                Some(format!("it is over {} MiB", MAX_CARRIED_BYTES >> 20))
            }
            _ => used.uncopyable.map(str::to_owned),
        };
        // Also in place: a call that is repeated may find a reservation that lacks its files.
        if self.request.contents && !is_disk && obstacle.is_none() {
            file.contents = fs::read(&real).at(&real)?;
        }
        let obstacle = match obstacle {
            None if used.role == FileRole::ReadOnly => None,
            None if self.request.in_place => Some("it was described for use in place".into()),
            None => self.users()?.other_than(&guest.instance.name, &real).map(|other| format!("{other} uses it too")),
            some => some,
        };
        file.uncopyable = obstacle.unwrap_or_default();

        if used.role == FileRole::ReadOnly && self.request.digests.contains(&used.path) {
            file.sha256 = self.storage.sha256(&real)?;
        }
        Ok(file)
    }

    fn users(&mut self) -> Result<&Users> {
        let users = self.users.take().map_or_else(|| Users::read(self.connection, self.storage), Ok)?;
        Ok(self.users.insert(users))
    }
}

/// The host's CPU in the domain capabilities.
pub fn host_model(capabilities: &Document) -> String {
    let mut modes = capabilities.root_element().all("cpu").flat_map(|cpu| cpu.all("mode"));
    modes.find(|mode| mode.attribute("name") == Some("host-model")).map_or_default(comparable_cpu)
}

/// What libvirt keeps about a guest outside its XML and cannot send along.
fn own_blockers(guest: &Guest) -> Result<Vec<Blocker>> {
    let (domain, instance) = (&guest.domain, &guest.instance);
    let has_tpm = guest.definition.dependencies.iter().any(|need| need.kind() == DependencyKind::Tpm);
    let policy_error = instance.policy.as_deref().map_or("", |policy| &policy.error);
    let has_snapshots = found(domain.list_all_snapshots(0))?.is_some_and(|all| !all.is_empty());
    let findings = [
        (instance.nova, "OwnedByNova", "Nova owns it, and moving it behind Nova's back would corrupt Nova's records"),
        (!policy_error.is_empty(), "InvalidPolicy", policy_error),
        (has_snapshots, "Snapshots", "it has snapshots, which libvirt cannot migrate"),
        (
            found(ffi::count_checkpoints(domain))? > Some(0),
            "Snapshots",
            "it has backup checkpoints, which libvirt cannot migrate",
        ),
        (
            found(domain.has_managed_save(0))? == Some(true),
            "ManagedSave",
            "its saved state would stay behind; start it first",
        ),
        (has_tpm && !instance.is_active(), "TpmState", "its TPM's state moves only while it runs; start it first"),
    ];
    Ok(findings
        .into_iter()
        .filter(|(applies, ..)| *applies)
        .map(|(_, reason, message)| Blocker::new(reason, message))
        .collect())
}
