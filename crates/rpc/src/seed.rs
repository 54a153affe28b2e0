//! cloud-init's NoCloud seed, as a FAT volume. The same files always give the same bytes.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Write};

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};

const OVERHEAD_BYTES: usize = 128 << 10;

pub fn build(files: &BTreeMap<String, String>) -> io::Result<Vec<u8>> {
    let size = files.values().map(String::len).sum::<usize>().next_multiple_of(OVERHEAD_BYTES) + OVERHEAD_BYTES;
    let mut image = vec![0; size];
    fatfs::format_volume(Cursor::new(&mut image[..]), FormatVolumeOptions::new().volume_label(*b"CIDATA     "))?;
    let volume = FileSystem::new(Cursor::new(&mut image[..]), FsOptions::new())?;
    for (name, contents) in files {
        volume.root_dir().create_file(name)?.write_all(contents.as_bytes())?;
    }
    volume.unmount().map(|()| image)
}
