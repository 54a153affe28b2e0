//! The destination's half of preflight.

use std::collections::HashMap;
use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use drover_rpc::v1::{Blocker, Copy, Dependency, DependencyKind, File, FileRole, Needs, Platform, Verdict};
use roxmltree::Document;
use virt::connect::Connect;
use virt::network::Network;
use virt::nwfilter::NWFilter;
use virt::storage_pool::StoragePool;

use super::Preflight;
use super::describe::host_model;
use crate::error::{At, Error, Result};
use crate::libvirt::xml::Element;
use crate::libvirt::{c_safe, ffi, found, host};
use crate::storage::{nearest_existing, proof};

/// The blockers that can mean a disk which is tied to its host, or was not described.
const DISK_REASONS: [&str; 7] =
    ["BlockJob", "LocalDisk", "PassedThroughDevice", "Secret", "SharingUnproved", "StoragePool", "Unreadable"];

impl Preflight {
    pub async fn check(&self, guests: Vec<Needs>) -> Result<Vec<Verdict>> {
        let this = self.clone();
        let check = move |connection: &Connect| {
            let mut checker = Checker::new(&this, connection);
            guests.iter().map(|needs| checker.verdict(needs)).collect()
        };
        self.libvirt.read(check).await
    }
}

/// Guests mostly depend on the same few things, so each answer is worked out once per call.
pub struct Checker<'a> {
    preflight: &'a Preflight,
    connection: &'a Connect,
    platforms: HashMap<Platform, Option<Blocker>>,
    /// With the machine type, on which firmware depends.
    dependencies: HashMap<(Dependency, String), Option<Blocker>>,
}

enum Placement {
    Present,
    Copy(Copy),
    NeedsDigest,
    Blocked(Blocker),
}

impl<'a> Checker<'a> {
    pub fn new(preflight: &'a Preflight, connection: &'a Connect) -> Self {
        Self { preflight, connection, platforms: HashMap::new(), dependencies: HashMap::new() }
    }

    pub fn verdict(&mut self, needs: &Needs) -> Result<Verdict> {
        let (instance, platform) = needs
            .instance
            .as_ref()
            .zip(needs.platform.as_ref())
            .ok_or_else(|| Error::Invalid("a guest needs an instance and a platform".into()))?;
        let mut verdict = Verdict { instance_id: instance.id.clone(), ..Verdict::default() };

        if !self.platforms.contains_key(platform) {
            self.platforms.insert(
                platform.clone(),
                self.platform(platform).unwrap_or_else(|error| Some(unverified("MachineType", &error))),
            );
        }
        verdict.blockers.extend(self.platforms[platform].clone());

        for dependency in &needs.dependencies {
            let question = (dependency.clone(), platform.machine.clone());
            if !self.dependencies.contains_key(&question) {
                let answer = self
                    .dependency(dependency, platform)
                    .unwrap_or_else(|error| Some(unverified("Unverified", &error)));
                self.dependencies.insert(question.clone(), answer);
            }
            verdict.blockers.extend(self.dependencies[&question].clone());
        }

        let is_about_disks = |blocker: &Blocker| DISK_REASONS.contains(&&*blocker.reason);
        verdict.shares_disks = !needs.blockers.iter().chain(&verdict.blockers).any(is_about_disks);
        // A TPM's state is on its host, and may hold the key to the disks.
        verdict.shares_disks &= !needs.dependencies.iter().any(|need| need.kind() == DependencyKind::Tpm);
        for file in &needs.files {
            let placement =
                self.file(file).unwrap_or_else(|error| Placement::Blocked(unverified("SharingUnproved", &error)));
            let is_written = matches!(file.role(), FileRole::Disk | FileRole::BlockDevice | FileRole::Socket);
            verdict.shares_disks &= !is_written || matches!(placement, Placement::Present);
            match placement {
                Placement::Present => {}
                Placement::Copy(copy) => verdict.copies.push(copy),
                Placement::NeedsDigest => verdict.digests_wanted.push(file.path.clone()),
                Placement::Blocked(blocker) => verdict.blockers.push(blocker),
            }
        }
        if self.connection.is_alive()? { Ok(verdict) } else { Err(Error::Unavailable("libvirt closed the connection")) }
    }

    fn platform(&self, platform: &Platform) -> Result<Option<Blocker>> {
        let Platform { emulator, arch, machine, hypervisor_type, cpu_xml, .. } = platform;
        let [emulator, arch, machine, kind] =
            [c_safe(emulator)?, c_safe(arch)?, c_safe(machine)?, c_safe(hypervisor_type)?];
        // libvirt runs the emulator that it is asked about, so only one that it has found by itself will do.
        let xml = self.connection.get_capabilities()?;
        let capabilities = Document::parse(&xml)?;
        let is_known = |node: roxmltree::Node| node.has_tag_name("emulator") && node.text() == Some(emulator);
        if !capabilities.descendants().any(is_known) && !["/usr/bin/kvm", "/usr/libexec/qemu-kvm"].contains(&emulator) {
            return Ok(Some(Blocker::new("MachineType", format!("libvirt does not know the emulator {emulator}"))));
        }
        let xml = self.connection.get_domain_capabilities(Some(emulator), Some(arch), Some(machine), Some(kind), 0)?;
        let offered = Document::parse(&xml)?;

        let max_vcpus = offered.root_element().attribute_at("vcpu", "max").and_then(|max| max.parse::<u32>().ok());
        if let Some(max) = max_vcpus.filter(|max| *max < platform.vcpus) {
            return Ok(Some(Blocker::new(
                "CpuModel",
                format!("it has {} CPUs and the limit is {max}", platform.vcpus),
            )));
        }
        // libvirt's comparison has false alarms, and a host with the same CPU needs none.
        let same_cpu = !platform.host_cpu_xml.is_empty() && platform.host_cpu_xml == host_model(&offered);
        if !cpu_xml.is_empty() && !same_cpu {
            let arguments =
                [emulator, arch, machine, kind, c_safe(cpu_xml)?].map(|text| CString::new(text).unwrap_or_default());
            if let Err(error) = ffi::require_cpu(self.connection, &arguments) {
                return Ok(Some(Blocker::new("CpuModel", error.message())));
            }
        }

        let cells = || host::cells(capabilities.root_element());
        let (nodes, cpus) = (
            host::ids(cells()),
            host::ids(cells().flat_map(|cell| cell.descendants()).filter(|node| node.has_tag_name("cpu"))),
        );
        let missing = |what, wanted: &[u32], present: &[u32]| {
            let number = wanted.iter().find(|number| !present.contains(number))?;
            Some(Blocker::new("PinnedCpus", format!("it is pinned to {what} {number}, which does not exist")))
        };
        Ok(missing("CPU", &platform.host_cpus, &cpus).or_else(|| missing("NUMA node", &platform.host_nodes, &nodes)))
    }

    pub fn dependency(&self, dependency: &Dependency, platform: &Platform) -> Result<Option<Blocker>> {
        let (connection, name) = (self.connection, c_safe(&dependency.name)?);
        let (arch, machine) = (c_safe(&platform.arch)?, c_safe(&platform.machine)?);
        let offered = || connection.get_domain_capabilities(None, Some(arch), Some(machine), None, 0);
        let (present, reason, what) = match dependency.kind() {
            DependencyKind::OvsBridge => {
                let fault = self.preflight.state.read(|state| state.switch.clone()).unwrap_or_default().fault(name);
                return Ok(fault.map(|fault| Blocker::new("Network", fault.message)));
            }
            DependencyKind::Link => {
                (!name.contains('/') && Path::new("/sys/class/net").join(name).exists(), "Network", "bridge or link")
            }
            DependencyKind::Network => {
                let network = found(Network::lookup_by_name(connection, name))?;
                (network.map_or(Ok(false), |network| network.is_active())?, "Network", "active libvirt network")
            }
            DependencyKind::Filter => {
                (found(NWFilter::lookup_by_name(connection, name))?.is_some(), "NetworkFilter", "network filter")
            }
            DependencyKind::StoragePool => {
                let pool = found(StoragePool::lookup_by_name(connection, name))?;
                (pool.map_or(Ok(false), |pool| pool.is_active())?, "StoragePool", "active storage pool")
            }
            DependencyKind::Secret => {
                let names = |secret: &virt::secret::Secret| [secret.get_uuid_string(), secret.get_usage_id()];
                let secrets = connection.list_all_secrets(0)?;
                (secrets.iter().flat_map(names).flatten().any(|known| known == name), "Secret", "libvirt secret")
            }
            DependencyKind::Firmware => {
                let listed = Document::parse(&offered()?)?.descendants().any(|node| node.text() == Some(name));
                (listed || Path::new(name).exists(), "Firmware", "firmware")
            }
            DependencyKind::Tpm => {
                let devices = host::parse_domain_capabilities(&offered()?)?.devices;
                (devices.iter().any(|device| device == "tpm/emulator"), "TpmState", "emulator (swtpm) for its")
            }
            DependencyKind::Unspecified => (false, "Unverified", "way for this agent to look for"),
        };
        Ok((!present).then(|| Blocker::new(reason, format!("there is no {what} {name}"))))
    }

    fn file(&self, file: &File) -> Result<Placement> {
        let blocked =
            |reason, message: &str| Ok(Placement::Blocked(Blocker::new(reason, format!("{} {message}", file.path))));
        if file.role() == FileRole::BlockDevice {
            if proof::device_id(Path::new(&file.path)).is_some_and(|id| id == file.proof) {
                return Ok(Placement::Present);
            }
            return blocked("SharingUnproved", "has no world-wide ID that both hosts see");
        }

        let path = self.preflight.storage.resolve(&file.path)?;
        let (exists, same_folder) = (path.exists(), proof::has_marker(&path, &file.proof));
        match file.role() {
            _ if exists && same_folder && path.file_name() == Some(file.real_name.as_ref()) => Ok(Placement::Present),
            _ if same_folder => blocked("SharingUnproved", "is in a shared folder, but the hosts see different files"),
            FileRole::Socket => blocked("SharingUnproved", "is a socket that only the source has"),
            FileRole::ReadOnly if exists => {
                let same_size = path.metadata().at(&path)?.len() == file.capacity_bytes;
                if same_size && file.sha256.is_empty() {
                    Ok(Placement::NeedsDigest)
                } else if same_size && self.preflight.storage.sha256(&path)? == file.sha256 {
                    Ok(Placement::Present)
                } else {
                    blocked("FileDiffers", "has other contents there")
                }
            }
            _ if file.proof.is_empty() => {
                blocked("SharingUnproved", &format!("may be shared, but {}", file.uncopyable))
            }
            _ if exists => blocked("FileExists", "exists there but is not the same file, and is never overwritten"),
            _ if !file.uncopyable.is_empty() => {
                blocked("FileMissing", &format!("is missing and cannot be copied: {}", file.uncopyable))
            }
            _ => self.copy(file, &path).map(Placement::Copy),
        }
    }

    fn copy(&self, file: &File, path: &Path) -> Result<Copy> {
        let filesystem_of = |path: &Path| nearest_existing(path).metadata().map(|metadata| metadata.dev());
        let filesystem = filesystem_of(path).at(path)?;
        let space = rustix::fs::statvfs(nearest_existing(path)).map_err(std::io::Error::from).at(path)?;
        let incoming: Vec<_> = self
            .preflight
            .state
            .read(|state| state.reservations.values().flat_map(|held| held.files.clone()).collect());
        let still_to_come = incoming.iter().filter_map(|file| {
            let written = Path::new(&file.path).metadata().map_or(0, |metadata| metadata.blocks() * 512);
            (filesystem_of(Path::new(&file.path)).ok()? == filesystem)
                .then(|| file.allocated_bytes.saturating_sub(written))
        });
        let free_bytes = (space.f_bavail * space.f_frsize).saturating_sub(still_to_come.sum());
        Ok(Copy { path: file.path.clone(), bytes: file.allocated_bytes, filesystem, free_bytes })
    }
}

fn unverified(reason: &str, error: &Error) -> Blocker {
    Blocker::new(reason, error.to_string())
}
