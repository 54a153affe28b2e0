//! Which files guests use, down to the end of each backing chain.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use drover_rpc::v1::FileRole;
use virt::connect::Connect;
use virt::storage_pool::StoragePool;
use virt::storage_vol::StorageVol;
use virt_sys as sys;

use crate::error::{Error, Result};
use crate::libvirt::definition::{Definition, UsedPath};
use crate::libvirt::{found, guest};
use crate::storage::{Storage, folder_of, qcow2};

/// libvirt's own limit.
const MAX_CHAIN_DEPTH: usize = 200;

/// Replaces a volume's name with its path, and adds the backing files that only its header names.
pub fn expand(connection: &Connect, storage: &Storage, used: &UsedPath) -> Result<Vec<UsedPath>> {
    let mut layer = used.clone();
    if let Some(pool) = layer.pool.take() {
        let volume = StorageVol::lookup_by_name(&StoragePool::lookup_by_name(connection, &pool)?, &layer.path)?;
        layer.path = volume.get_path()?;
        match volume.get_info()?.kind {
            sys::VIR_STORAGE_VOL_FILE => {}
            sys::VIR_STORAGE_VOL_BLOCK => layer.role = FileRole::BlockDevice,
            _ => return Ok(Vec::new()),
        }
    }
    let mut chain = Vec::new();
    while chain.len() < MAX_CHAIN_DEPTH {
        let has_header =
            !layer.chain_listed && layer.format == "qcow2" && matches!(layer.role, FileRole::Disk | FileRole::ReadOnly);
        let header = if has_header { qcow2::read(&storage.resolve(&layer.path)?)? } else { qcow2::Header::default() };
        let backing = header.backing_path.map(|name| UsedPath {
            path: folder_of(Path::new(&layer.path)).join(name).to_string_lossy().into(),
            role: FileRole::ReadOnly,
            format: header.backing_format.unwrap_or_else(|| "raw".into()),
            is_backing: true,
            ..layer.clone()
        });
        chain.push(layer);
        match backing {
            Some(backing) => layer = backing,
            None => return Ok(chain),
        }
    }
    Err(Error::Refused(format!("the backing chain of {} is too deep, or is a loop", used.path)))
}

/// The definition that an active guest will have after its next start, if it has one.
pub fn next_definition(guest: &guest::Guest) -> Result<Option<Definition>> {
    if !(guest.instance.is_active() && guest.instance.persistent) {
        return Ok(None);
    }
    let xml = found(guest.domain.get_xml_desc(sys::VIR_DOMAIN_XML_INACTIVE))?;
    Ok(xml.as_deref().map(Definition::parse).transpose()?)
}

/// Which guests use each file on this host.
pub struct Users {
    by_file: HashMap<PathBuf, HashSet<String>>,
    /// A guest whose backing chain could not be followed, and so may end in any file.
    pub unreadable: Option<String>,
}

impl Users {
    pub fn read(connection: &Connect, storage: &Storage) -> Result<Self> {
        let (mut by_file, mut unreadable) = (HashMap::<_, HashSet<_>>::new(), None);
        for guest in guest::read_all(connection, &[])? {
            let next = next_definition(&guest).unwrap_or_default();
            for used in guest.definition.paths.iter().chain(next.iter().flat_map(|next| &next.paths)) {
                let layers = expand(connection, storage, used).unwrap_or_else(|_| {
                    unreadable = Some(guest.instance.name.clone());
                    vec![used.clone()]
                });
                for layer in layers {
                    let path = Path::new(&layer.path).canonicalize().unwrap_or_else(|_| layer.path.into());
                    by_file.entry(path).or_default().insert(guest.instance.name.clone());
                }
            }
        }
        Ok(Self { by_file, unreadable })
    }

    pub fn other_than(&self, guest: &str, path: &Path) -> Option<&String> {
        self.by_file.get(&path.canonicalize().ok()?)?.iter().filter(|user| *user != guest).min()
    }
}
