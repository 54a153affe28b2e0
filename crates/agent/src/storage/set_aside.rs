//! Files that a guest has left behind are moved out of the way, and removed only after a grace period.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{Storage, WORK_FOLDER, folder_of, remove_work_file, work_path};
use crate::error::{At, Result, unless_missing};

pub const PURGE_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Serialize, Deserialize)]
pub struct Entry {
    since: Timestamp,
    files: Vec<PathBuf>,
}

/// Each file that is set aside from `folder`, by any host, under an ID that begins with `prefix`, with that ID.
pub fn list(folder: &Path, prefix: &str) -> impl Iterator<Item = (String, PathBuf)> {
    let batches = fs::read_dir(folder.join(WORK_FOLDER)).into_iter().flatten().flatten();
    let batches = batches
        .filter_map(|batch| Some((batch.file_name().to_str()?.strip_prefix("set-aside-")?.to_owned(), batch.path())));
    batches.filter(move |(id, _)| id.starts_with(prefix)).flat_map(|(id, batch)| {
        fs::read_dir(batch).into_iter().flatten().flatten().map(move |file| (id.clone(), file.path()))
    })
}

impl Storage {
    pub fn set_aside(&self, id: &str, path: &Path) -> Result<()> {
        self.resolve(folder_of(path))?;
        let aside = work_path(path, "set-aside", id);
        if aside.symlink_metadata().is_ok() {
            return Ok(());
        }
        let mut entry = self.set_aside.get(id)?.unwrap_or_else(|| Entry { since: Timestamp::now(), files: Vec::new() });
        entry.files.push(aside.clone());
        self.set_aside.put(id, &entry)?;
        fs::create_dir_all(folder_of(&aside)).at(&aside)?;
        unless_missing(fs::rename(path, &aside)).at(path)?;
        info!(from = %path.display(), to = %aside.display(), "set a file aside");
        Ok(())
    }

    fn purge(&self, grace: SignedDuration, now: Timestamp) -> Result<()> {
        for (id, entry) in
            self.set_aside.all()?.into_iter().filter(|(_, entry)| now.duration_since(entry.since) >= grace)
        {
            match entry.files.iter().try_for_each(|file| remove_work_file(file)) {
                Ok(()) => self.set_aside.remove(&id)?,
                Err(error) => warn!(%error, "cannot remove a file that was set aside"),
            }
        }
        Ok(())
    }

    pub async fn purge_set_aside(self: Arc<Self>, grace: SignedDuration) {
        loop {
            let this = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || this.purge(grace, Timestamp::now())).await {
                warn!(%error, "cannot purge what was set aside");
            }
            tokio::time::sleep(grace.unsigned_abs().clamp(Duration::from_secs(1), PURGE_INTERVAL)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_kept_for_the_grace_period_and_no_longer() {
        let (root, storage) = crate::storage::tests::storage();
        let (path, day) = (root.path().join("disk"), SignedDuration::from_hours(24));
        fs::write(&path, "old").unwrap();
        storage.set_aside("a", &path).unwrap();
        fs::write(&path, "new").unwrap();
        storage.set_aside("a", &path).unwrap();

        storage.purge(day, Timestamp::now() + day / 2).unwrap();
        assert_eq!(fs::read_to_string(root.path().join(".drover/set-aside-a/disk")).unwrap(), "old");
        storage.purge(day, Timestamp::now() + day).unwrap();
        assert!(!root.path().join(".drover").exists());
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    }
}
