//! Intent on disk, one JSON file per ID, so that work survives a crash or a power cut.

use std::fs::{self, File};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::error;

use crate::error::{At, Error, Result, unless_missing};

const MAX_ID_LENGTH: usize = 64;

pub struct Journal<T> {
    folder: PathBuf,
    entries: PhantomData<fn() -> T>,
}

/// IDs become file names.
pub fn validate_id(id: &str) -> Result<()> {
    if (1..=MAX_ID_LENGTH).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Ok(());
    }
    Err(Error::Invalid(format!("an ID is 1 to {MAX_ID_LENGTH} letters, digits and hyphens")))
}

pub fn write_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

impl<T: Serialize + DeserializeOwned> Journal<T> {
    pub fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).at(&folder)?;
        Ok(Self { folder, entries: PhantomData })
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        validate_id(id).map(|()| self.folder.join(id).with_extension("json"))
    }

    pub fn put(&self, id: &str, entry: &T) -> Result<()> {
        let path = self.path(id)?;
        serde_json::to_vec(entry).map_err(io::Error::from).and_then(|json| write_durably(&path, &json)).at(&path)
    }

    pub fn get(&self, id: &str) -> Result<Option<T>> {
        let path = self.path(id)?;
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)).at(&path),
        }
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let path = self.path(id)?;
        unless_missing(fs::remove_file(&path)).at(&path)
    }

    /// An unreadable entry is logged and left in place.
    pub fn all(&self) -> Result<Vec<(String, T)>> {
        let names =
            fs::read_dir(&self.folder).at(&self.folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let read = |name: String| {
            let id = name.strip_suffix(".json")?;
            let entry = self.get(id).inspect_err(|error| error!(%error, "skipping a journal entry")).ok()??;
            Some((id.to_owned(), entry))
        };
        Ok(names.filter_map(read).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_does_not_hide_the_others() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::<u32>::open(folder.path().into()).unwrap();
        journal.put("a", &1).unwrap();
        fs::write(folder.path().join("b.json"), "{").unwrap();
        assert_eq!(journal.all().unwrap(), [("a".into(), 1)]);
    }

    #[test]
    fn an_id_cannot_name_another_folder() {
        for id in ["", "../a", "a/b", "a.b"] {
            assert!(validate_id(id).is_err(), "{id}");
        }
    }
}
