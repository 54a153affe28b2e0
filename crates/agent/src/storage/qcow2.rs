//! The few facts that we need from a qcow2 header. libvirt tells them only for a running guest.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{At, Result};

/// The header, its extensions and the backing file's name all lie at the start of the first cluster.
const HEADER_BYTES: u64 = 64 << 10;
const BACKING_FORMAT_EXTENSION: u64 = 0xe279_2aca;
const EXTERNAL_DATA_FILE: u64 = 1 << 2;

#[derive(Debug, Default, PartialEq)]
pub struct Header {
    pub capacity: u64,
    pub snapshots: u64,
    pub external_data: bool,
    pub backing_path: Option<String>,
    pub backing_format: Option<String>,
}

pub fn read(path: &Path) -> Result<Header> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut bytes)).at(path)?;
    parse(&bytes).ok_or_else(|| io::Error::other("not a qcow2 image")).at(path)
}

fn parse(bytes: &[u8]) -> Option<Header> {
    let slice =
        |at: u64, length: u64| bytes.get(usize::try_from(at).ok()?..usize::try_from(at.checked_add(length)?).ok()?);
    let number = |at, length| Some(slice(at, length)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)));
    let text = |at, length| String::from_utf8(slice(at, length)?.to_vec()).ok();
    if slice(0, 4)? != b"QFI\xfb" {
        return None;
    }
    let is_version_3 = number(4, 4)? >= 3;
    let mut header = Header {
        capacity: number(24, 8)?,
        snapshots: number(60, 4)?,
        external_data: is_version_3 && number(72, 8)? & EXTERNAL_DATA_FILE != 0,
        ..Header::default()
    };
    let name_at = number(8, 8)?;
    if name_at != 0 {
        header.backing_path = Some(text(name_at, number(16, 4)?)?);
        let mut at = if is_version_3 { number(100, 4)? } else { 72 };
        while at < name_at && number(at, 4)? != 0 {
            let length = number(at + 4, 4)?;
            if number(at, 4)? == BACKING_FORMAT_EXTENSION {
                header.backing_format = text(at + 8, length);
            }
            at += 8 + length.next_multiple_of(8);
        }
    }
    Some(header)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn agrees_with_qemu_img() {
        let folder = tempfile::tempdir().unwrap();
        for compat in ["compat=0.10", "compat=1.1"] {
            let create = ["create", "-q", "-f", "qcow2", "-o", compat, "-u", "-b", "../base", "-F", "raw", "top", "3G"];
            assert!(Command::new("qemu-img").args(create).current_dir(&folder).status().unwrap().success());
            let (backing_path, backing_format) = (Some("../base".into()), Some("raw".into()));
            let wanted = Header { capacity: 3 << 30, backing_path, backing_format, ..Header::default() };
            assert_eq!(read(&folder.path().join("top")).unwrap(), wanted);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_header_names_nothing_beyond_itself(tail in prop::collection::vec(prop_oneof![4 => Just(0), 1 => any::<u8>()], 0..300)) {
            let name = parse(&[b"QFI\xfb", &tail[..]].concat()).and_then(|header| header.backing_path);
            prop_assert!(name.unwrap_or_default().len() <= tail.len() + 4);
        }
    }
}
