//! Digests of read-only files, which prove that two copies of a base image are the same.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use digest_io::IoWrapper;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::Storage;
use crate::error::{At, Result};

/// The inode, size and change time, and the digest that goes with them.
type Known = Option<((u64, u64, i64, i64), String)>;

/// Each file has its own lock, so that a caller who gave up and asks again waits for the same reading.
#[derive(Default)]
pub struct Digests(Mutex<HashMap<PathBuf, Arc<Mutex<Known>>>>);

impl Storage {
    pub fn sha256(&self, path: &Path) -> Result<String> {
        let slot = self.digests.0.lock().entry(path.into()).or_default().clone();
        let mut known = slot.lock();
        let metadata = path.metadata().at(path)?;
        let version = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        if let Some((_, digest)) = known.as_ref().filter(|(known, _)| *known == version) {
            return Ok(digest.clone());
        }
        Ok(known.insert((version, sha256(path)?)).1.clone())
    }
}

pub fn sha256(path: &Path) -> Result<String> {
    let mut hasher = IoWrapper(Sha256::new());
    File::open(path).and_then(|mut file| io::copy(&mut file, &mut hasher)).at(path)?;
    Ok(hex::encode(hasher.0.finalize()))
}
