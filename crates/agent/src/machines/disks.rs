//! A guest's files. Each name has the guest's UUID in it, so a file of that name is that guest's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use drover_rpc::seed;
use drover_rpc::v1::{Disk, File, FileRole, FindSetAsideRequest, FindSetAsideResponse, Guest, Owner, RemovedGuest};
use jiff::Timestamp;
use virt::connect::Connect;
use virt::domain::Domain;
use virt_sys as sys;

use crate::error::{At, Error, Result, unless_missing};
use crate::images;
use crate::journal::write_durably;
use crate::preflight::Preflight;
use crate::storage::{Storage, folder_of, qcow2, remove_work_file, set_aside, staging};

pub const SEED: &str = "seed";
pub const NVRAM: &str = "nvram";
const TPM: &str = "tpm";
const SECTOR: u64 = 512;

pub struct Files<'a> {
    storage: &'a Storage,
    connection: &'a Connect,
    guest: &'a Guest,
    /// `NAMESPACE_NAME_UUID.`
    stem: String,
    qemu_gid: u32,
}

fn is_plain(name: &str) -> bool {
    (1..=63).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Neither part can hold an underscore, so no Machine's prefix begins another's.
fn prefix(owner: Option<&Owner>) -> Result<String> {
    let owner = owner.filter(|it| [&it.namespace, &it.name].iter().all(|part| is_plain(part) && !part.contains('_')));
    owner
        .map(|it| format!("{}_{}_", it.namespace, it.name))
        .ok_or(Error::Invalid("the owner's name is unusable".into()))
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// What was set aside under `UUID-SECONDS`, as both of those and the path. What a move set aside is not included.
/// An empty `guest_id` stands for every guest.
fn retired(folder: &Path, guest_id: &str) -> impl Iterator<Item = (i64, String, PathBuf)> {
    set_aside::list(folder, guest_id).filter_map(|(batch, path)| {
        let (id, seconds) = batch.rsplit_once('-').filter(|(id, _)| name_of(&path).contains(&format!("_{id}.")))?;
        Some((seconds.parse().ok()?, id.into(), path))
    })
}

pub fn find_set_aside(storage: &Storage, request: &FindSetAsideRequest) -> Result<FindSetAsideResponse> {
    let prefix = prefix(request.owner.as_ref())?;
    let folders = request.folders.iter().map(|folder| storage.resolve(folder)).collect::<Result<Vec<_>>>()?;
    let found =
        folders.iter().flat_map(|folder| retired(folder, "")).filter(|(.., path)| name_of(path).starts_with(&prefix));
    let mut guests = BTreeMap::<_, RemovedGuest>::new();
    for (seconds, id, path) in found {
        let disk = name_of(&path).strip_prefix(&format!("{prefix}{id}.")).and_then(|it| it.strip_suffix(".qcow2"));
        let guest = guests.entry(id.clone()).or_insert(RemovedGuest { id, ..RemovedGuest::default() });
        guest.removed_unix_seconds = guest.removed_unix_seconds.max(seconds);
        guest.disk_bytes.extend(disk.and_then(|disk| Some((disk.into(), qcow2::read(&path).ok()?.capacity))));
    }
    Ok(FindSetAsideResponse { guests: guests.into_values().collect() })
}

impl<'a> Files<'a> {
    pub fn new(host: &'a Preflight, connection: &'a Connect, guest: &'a Guest, qemu_gid: u32) -> Result<Self> {
        if guest.id.parse::<uuid::Uuid>().is_err() || !guest.disks.iter().all(|disk| is_plain(&disk.name)) {
            return Err(Error::Invalid("the guest needs a UUID, and its disks need plain names".into()));
        }
        let stem = format!("{}{}.", prefix(guest.owner.as_ref())?, guest.id);
        Ok(Self { storage: &host.storage, connection, guest, stem, qemu_gid })
    }

    pub fn require_within_roots(&self) -> Result<()> {
        self.guest
            .disks
            .iter()
            .map(|disk| &disk.folder)
            .chain([&self.guest.folder])
            .try_for_each(|folder| self.storage.resolve(folder).map(drop))
    }

    fn folders(&self) -> BTreeSet<&Path> {
        self.guest
            .disks
            .iter()
            .map(|disk| &disk.folder)
            .chain([&self.guest.folder])
            .chain(&self.guest.other_folders)
            .map(|folder| Path::new(folder.trim_end_matches('/')))
            .collect()
    }

    pub fn own(&self, suffix: &str) -> PathBuf {
        format!("{}/{}{suffix}", self.guest.folder, self.stem).into()
    }

    /// `None` for an empty drive.
    pub fn path(&self, disk: &Disk) -> Option<PathBuf> {
        let own = || format!("{}/{}{}.qcow2", disk.folder, self.stem, disk.name);
        if disk.cdrom { disk.base().map(|image| image.path()) } else { Some(own()) }.map(PathBuf::from)
    }

    /// Makes, brings back or grows each file. Returns the disks' sizes.
    pub fn prepare(&self, running: Option<&Domain>) -> Result<HashMap<String, u64>> {
        let mut sizes = HashMap::new();
        for (disk, path) in self.guest.disks.iter().filter_map(|disk| Some((disk, self.path(disk)?))) {
            if disk.cdrom {
                let (format, _) = images::inspect(&path)?;
                (format == "raw")
                    .then_some(())
                    .ok_or(Error::Invalid(format!("the CD in {} is {format}, not an ISO", disk.name)))?;
                continue;
            } else if !self.bring_back(&path)? {
                self.create(disk, &path)?;
            }
            let (size, wanted) = (qcow2::read(&path)?.capacity, disk.size_bytes.next_multiple_of(SECTOR));
            if wanted > size {
                let text = path.to_string_lossy();
                match running.filter(|domain| domain.get_block_info(&text, 0).is_ok()) {
                    Some(domain) => _ = domain.block_resize(&text, wanted, sys::VIR_DOMAIN_BLOCK_RESIZE_BYTES)?,
                    None => staging::grow(self.connection, &self.guest.id, &path, wanted)?,
                }
            }
            sizes.insert(disk.name.clone(), size.max(wanted));
        }
        self.bring_back(&self.own(NVRAM))?;
        self.restore_tpm()?;
        self.write_seed().map(|()| sizes)
    }

    /// Returns whether the file is in place.
    fn bring_back(&self, path: &Path) -> Result<bool> {
        if !path.exists()
            && let Some((.., aside)) =
                retired(folder_of(path), &self.guest.id).filter(|(.., it)| name_of(it) == name_of(path)).max()
        {
            fs::hard_link(&aside, path).at(path)?;
            remove_work_file(&aside)?;
        }
        Ok(path.exists())
    }

    fn create(&self, disk: &Disk, path: &Path) -> Result<()> {
        if disk.must_exist {
            return Err(Error::Refused(format!(
                "{} is missing, and a disk that has held data is never made anew",
                path.display()
            )));
        }
        let backing_path = disk.base().map_or_default(|image| image.path());
        let (format, least) = if backing_path.is_empty() { ("", 1) } else { images::inspect(backing_path.as_ref())? };
        if (1..least).contains(&disk.size_bytes) {
            return Err(Error::Invalid(format!(
                "the disk {} is smaller than its image, which is {least} bytes",
                disk.name
            )));
        }
        let file = File {
            path: path.to_string_lossy().into(),
            role: FileRole::Disk.into(),
            format: "qcow2".into(),
            capacity_bytes: disk.size_bytes.max(least).next_multiple_of(SECTOR),
            backing_path,
            backing_format: format.into(),
            gid: self.qemu_gid,
            mode: 0o660,
            ..File::default()
        };
        self.storage.create(self.connection, &self.guest.id, &file)?;
        staging::commit(&self.storage.resolve(path)?, &self.guest.id)
    }

    fn write_seed(&self) -> Result<()> {
        let path = self.own(SEED);
        if self.guest.seed.is_empty() {
            return Ok(());
        }
        let image = seed::build(&self.guest.seed).at(&path)?;
        if !fs::read(&path).is_ok_and(|present| present == image) {
            fs::create_dir_all(folder_of(&path)).and_then(|()| write_durably(&path, &image)).at(&path)?;
            chown(&path, None, Some(self.qemu_gid))
                .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o640)))
                .at(&path)?;
        }
        Ok(())
    }

    fn tpm_state(&self) -> Result<PathBuf> {
        self.storage.resolve(format!("/var/lib/libvirt/swtpm/{}/tpm2/tpm2-00.permall", self.guest.id))
    }

    /// libvirt deletes it with the domain, and it may hold the key to the disks.
    pub fn save_tpm(&self) -> Result<()> {
        let Some(state) = self.tpm_state().ok().filter(|state| state.exists()) else { return Ok(()) };
        fs::read(&state).and_then(|bytes| write_durably(&self.own(TPM), &bytes)).at(&state)
    }

    fn restore_tpm(&self) -> Result<()> {
        let saved = self.own(TPM);
        if self.guest.hardware.as_ref().is_some_and(|hardware| hardware.tpm) && self.bring_back(&saved)? {
            let state = self.tpm_state()?;
            fs::create_dir_all(folder_of(&state))
                .and_then(|()| write_durably(&state, &fs::read(&saved)?))
                .at(&state)?;
            fs::remove_file(&saved).at(&saved)?;
        }
        Ok(())
    }

    /// The disks that the guest no longer has.
    pub fn set_aside_unused(&self) -> Result<()> {
        let used: Vec<_> = self.guest.disks.iter().filter_map(|disk| self.path(disk)).collect();
        self.set_aside(|path| path.extension() == Some("qcow2".as_ref()) && !used.iter().any(|it| it == path))
    }

    pub fn set_aside_all(&self) -> Result<()> {
        // It can be made again, and may hold secrets.
        if self.storage.resolve(&self.guest.folder).is_ok() {
            unless_missing(fs::remove_file(self.own(SEED))).at(self.own(SEED))?;
        }
        self.set_aside(|_| true)
    }

    fn set_aside(&self, is_unused: impl Fn(&Path) -> bool) -> Result<()> {
        let batch = format!("{}-{}", self.guest.id, Timestamp::now().as_second());
        let files = self
            .folders()
            .into_iter()
            .filter(|it| self.storage.resolve(it).is_ok())
            .flat_map(fs::read_dir)
            .flatten()
            .flatten()
            .map(|file| file.path());
        let unused: Vec<_> = files.filter(|path| name_of(path).starts_with(&self.stem) && is_unused(path)).collect();
        unused.iter().try_for_each(|path| self.storage.set_aside(&batch, path))
    }
}
