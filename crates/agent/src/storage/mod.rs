//! Guests' files on this host. Nothing outside the storage roots is read or written, and nothing is overwritten.

pub mod digest;
pub mod proof;
pub mod qcow2;
pub mod set_aside;
pub mod staging;

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use parking_lot::Mutex;

use crate::error::{At, Error, Result};
use crate::journal::Journal;

/// The folder, beside a disk, that holds what is staged or set aside. It must be on the disk's file system.
const WORK_FOLDER: &str = ".drover";

pub struct Storage {
    roots: Vec<PathBuf>,
    digests: digest::Digests,
    /// The folders that were cleared of markers left by a crash.
    swept: Mutex<HashSet<PathBuf>>,
    set_aside: Journal<set_aside::Entry>,
}

impl Storage {
    pub fn new(roots: Vec<PathBuf>, state_dir: &Path) -> Result<Self> {
        let set_aside = Journal::open(state_dir.join("set-aside"))?;
        Ok(Self { roots, digests: digest::Digests::default(), swept: Mutex::default(), set_aside })
    }

    /// Where `path` really is or would be, after symbolic links, provided that this is inside a root.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let outside =
            || Error::Refused(format!("{} is outside the agent's storage roots (--storage-root)", path.display()));
        if !path.is_absolute() {
            return Err(outside());
        }
        let existing = nearest_existing(path);
        let missing = path.strip_prefix(existing).map_err(|_| outside())?;
        let mut real = existing.canonicalize().at(existing)?;
        real.extend(missing);
        let is_plain = missing.components().all(|part| matches!(part, Component::Normal(_)));
        let is_inside =
            self.roots.iter().filter_map(|root| root.canonicalize().ok()).any(|root| real.starts_with(root));
        if is_plain && is_inside { Ok(real) } else { Err(outside()) }
    }
}

/// A dangling link counts as existing.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(path)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The place for `path` in the work folder of the move `id`.
fn work_path(path: &Path, purpose: &str, id: &str) -> PathBuf {
    folder_of(path).join(WORK_FOLDER).join(format!("{purpose}-{id}")).join(path.file_name().unwrap_or_default())
}

/// Removes a file from a work folder, and the folders that this leaves empty.
pub fn remove_work_file(path: &Path) -> Result<()> {
    crate::error::unless_missing(std::fs::remove_file(path)).at(path)?;
    _ = path.ancestors().skip(1).take(2).try_for_each(std::fs::remove_dir);
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn storage() -> (tempfile::TempDir, Storage) {
        let (root, state) = (tempfile::tempdir().unwrap(), "state");
        let storage = Storage::new(vec![root.path().into()], &root.path().join(state)).unwrap();
        (root, storage)
    }

    #[test]
    fn no_path_leads_out_of_a_root() {
        let (root, storage) = storage();
        let outside = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(outside.path(), root.path().join("link")).unwrap();
        assert!(storage.resolve(root.path().join("new/disk")).is_ok());
        for path in ["../disk", "new/../../disk", "link/disk"] {
            assert!(storage.resolve(root.path().join(path)).is_err(), "{path}");
        }
        assert!(storage.resolve("disk").is_err());
    }
}
