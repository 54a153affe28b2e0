//! Proof that two hosts see the same file or device. A path alone proves nothing.
//!
//! The source puts a marker with a new random name beside the file. If the destination finds it there, the folder is
//! shared. A lasting marker would not do, because a copy of the folder would have it too.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempPath;

use super::{Storage, folder_of};
use crate::error::{At, Result};

const MARKER_PREFIX: &str = ".drover-marker-";
/// Far beyond the life of any host's marker, even with clocks that disagree.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);
/// NFS, CIFS, SMB2, CephFS, FUSE, GFS2, OCFS2, Lustre and GPFS, as `statfs` numbers them.
const NETWORK_FILESYSTEMS: [u32; 9] =
    [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x6573_5546, 0x0116_1970, 0x7461_636f, 0x0bd0_0bd0, 0x4750_4653];

/// One marker for each folder. They are removed when this is dropped.
#[derive(Default)]
pub struct Markers(HashMap<PathBuf, TempPath>);

impl Storage {
    /// Returns the name of the marker beside `file`.
    pub fn mark(&self, file: &Path, markers: &mut Markers) -> Result<String> {
        let folder = folder_of(file);
        if !markers.0.contains_key(folder) {
            if self.swept.lock().insert(folder.into()) {
                remove_abandoned_markers(folder);
            }
            let marker =
                tempfile::Builder::new().prefix(MARKER_PREFIX).rand_bytes(24).tempfile_in(folder).at(folder)?;
            markers.0.insert(folder.into(), marker.into_temp_path());
        }
        Ok(markers.0[folder].file_name().unwrap_or_default().to_string_lossy().into())
    }
}

fn remove_abandoned_markers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(MARKER_PREFIX) && age() > Some(ABANDONED_AFTER) {
            _ = fs::remove_file(entry.path());
        }
    }
}

pub fn has_marker(file: &Path, marker: &str) -> bool {
    marker.starts_with(MARKER_PREFIX) && !marker.contains('/') && folder_of(file).join(marker).exists()
}

pub fn is_on_network_filesystem(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|filesystem| NETWORK_FILESYSTEMS.contains(&(filesystem.f_type as u32)))
}

/// A block device's world-wide ID. LVM's UUIDs do not count, because hosts cloned from one image share them.
pub fn device_id(path: &Path) -> Option<String> {
    let device = fs::metadata(path).ok().filter(|metadata| metadata.file_type().is_block_device())?.rdev();
    let sysfs = PathBuf::from(format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)));
    let ids =
        ["dm/uuid", "wwid", "device/wwid"].into_iter().filter_map(|name| fs::read_to_string(sysfs.join(name)).ok());
    ids.map(|id| id.trim().to_owned())
        .find(|id| ["mpath-", "naa.", "eui.", "uuid."].iter().any(|kind| id.starts_with(kind)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_proves_only_its_own_folder_and_only_while_it_is_held() {
        let (root, storage) = crate::storage::tests::storage();
        let (disk, elsewhere) = (root.path().join("disk"), root.path().join("state/disk"));
        let mut markers = Markers::default();
        let marker = storage.mark(&disk, &mut markers).unwrap();
        assert!(has_marker(&disk, &marker) && !has_marker(&elsewhere, &marker) && !has_marker(&disk, ""));
        drop(markers);
        assert!(!has_marker(&disk, &marker));
    }
}
