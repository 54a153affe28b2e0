//! Creates the files that an incoming guest needs.
//!
//! Each is made in a work folder and then linked into place. Linking cannot overwrite, and the link that stays in the
//! work folder proves that the file is ours if it has to be taken back.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use drover_rpc::v1::{File, FileRole};
use quick_xml::escape::escape;
use virt::connect::Connect;
use virt::storage_pool::StoragePool;
use virt::storage_vol::StorageVol;

use super::{Storage, folder_of, remove_work_file, work_path};
use crate::error::{At, Result};
use crate::libvirt::{c_safe, found};

fn staged_path(path: &Path, id: &str) -> PathBuf {
    work_path(path, "incoming", id)
}

impl Storage {
    pub fn create(&self, connection: &Connect, id: &str, file: &File) -> Result<()> {
        let path = self.resolve(&file.path)?;
        if is_ours(&path, id) {
            return Ok(());
        }
        let staged = staged_path(&path, id);
        remove_work_file(&staged)?;
        fs::create_dir_all(folder_of(&staged)).at(&staged)?;
        if file.role() == FileRole::Disk && file.format == "qcow2" {
            if !file.backing_path.is_empty() {
                self.resolve(&file.backing_path)?;
            }
            create_qcow2(connection, id, &staged, file)?;
        } else {
            let mut new = fs::File::options().write(true).create_new(true).mode(0o600).open(&staged).at(&staged)?;
            new.write_all(&file.contents)
                .and_then(|()| new.set_len(file.capacity_bytes))
                .and_then(|()| new.sync_all())
                .at(&staged)?;
        }
        fs::set_permissions(&staged, Permissions::from_mode(file.mode & 0o666)).at(&staged)?;
        std::os::unix::fs::chown(&staged, Some(file.uid), Some(file.gid)).at(&staged)?;
        fs::hard_link(&staged, &path).at(&path)?;
        fs::File::open(folder_of(&path)).and_then(|folder| folder.sync_all()).at(&path)
    }
}

/// libvirt runs qemu-img on the host for a volume in a pool, so the work folder is a pool for a moment.
fn in_pool(connection: &Connect, id: &str, path: &Path, work: impl FnOnce(&StoragePool) -> Result<()>) -> Result<()> {
    let (name, folder) = (format!("drover-{id}"), escape(folder_of(path).to_string_lossy()));
    if let Some(leftover) = found(StoragePool::lookup_by_name(connection, &name))? {
        leftover.destroy()?;
    }
    let pool = format!("<pool type='dir'><name>{name}</name><target><path>{folder}</path></target></pool>");
    let pool = StoragePool::create_xml(connection, c_safe(&pool)?, 0)?;
    let outcome = work(&pool);
    pool.destroy()?;
    outcome
}

/// For the disk of a stopped guest.
pub fn grow(connection: &Connect, id: &str, path: &Path, bytes: u64) -> Result<()> {
    let staged = staged_path(path, id);
    remove_work_file(&staged)?;
    fs::create_dir_all(folder_of(&staged)).and_then(|()| fs::hard_link(path, &staged)).at(&staged)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let grown = in_pool(connection, id, &staged, |pool| {
        Ok(StorageVol::lookup_by_name(pool, &name)?.resize(bytes, 0).map(drop)?)
    });
    remove_work_file(&staged).and(grown)
}

fn create_qcow2(connection: &Connect, id: &str, path: &Path, file: &File) -> Result<()> {
    let backing = match &*file.backing_path {
        "" => String::new(),
        backing => {
            let (backing, format) = (escape(backing), escape(&file.backing_format));
            format!("<backingStore><path>{backing}</path><format type='{format}'/></backingStore>")
        }
    };
    let volume = format!(
        "<volume><name>{}</name><capacity>{}</capacity><allocation>0</allocation>\
         <target><format type='qcow2'/><compat>1.1</compat></target>{backing}</volume>",
        escape(path.file_name().unwrap_or_default().to_string_lossy()),
        file.capacity_bytes,
    );
    in_pool(connection, id, path, |pool| Ok(StorageVol::create_xml(pool, c_safe(&volume)?, 0).map(drop)?))
}

/// Whether the move `id` created the file at `path`.
pub fn is_ours(path: &Path, id: &str) -> bool {
    let inode = |path: &Path| path.symlink_metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    inode(path).is_some_and(|placed| Some(placed) == inode(&staged_path(path, id)))
}

/// Gives the file to its guest for good.
pub fn commit(path: &Path, id: &str) -> Result<()> {
    remove_work_file(&staged_path(path, id))
}

/// Takes back a copy that was never used.
pub fn discard(path: &Path, id: &str) -> Result<()> {
    if is_ours(path, id) {
        fs::remove_file(path).at(path)?;
    }
    commit(path, id)
}

/// Lets the pool that covers a folder, if one does, notice a file that came or went.
pub fn refresh_pool(connection: &Connect, path: &Path) {
    if let Ok(pool) = StoragePool::lookup_by_target_path(connection, &folder_of(path).to_string_lossy()) {
        _ = pool.refresh(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_not_ours_is_neither_overwritten_nor_removed() {
        let (root, storage) = crate::storage::tests::storage();
        let (connection, path) = (Connect::open(Some("test:///default")).unwrap(), root.path().join("disk"));
        let owner = root.path().metadata().unwrap();
        let file = File {
            path: path.to_str().unwrap().into(),
            uid: owner.uid(),
            gid: owner.gid(),
            mode: 0o600,
            ..File::default()
        };
        storage.create(&connection, "a", &file).unwrap();
        fs::write(&path, "data").unwrap();

        assert!(storage.create(&connection, "b", &file).is_err());
        discard(&path, "b").unwrap();
        storage.create(&connection, "a", &file).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "data");

        discard(&path, "a").unwrap();
        assert!(!path.exists() && !root.path().join(".drover").exists());
    }
}
