//! Refuses a controller that has lost its lease and does not know it yet.

use std::path::PathBuf;

use drover_rpc::TERM_HEADER;
use parking_lot::Mutex;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::error::{At, Result};
use crate::journal::write_durably;

pub struct Terms {
    file: PathBuf,
    latest: Mutex<i64>,
}

impl Terms {
    pub fn load(file: PathBuf) -> Result<Self> {
        let latest = match std::fs::read(&file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => 0,
            read => read.and_then(|text| Ok(serde_json::from_slice(&text)?)).at(&file)?,
        };
        Ok(Self { file, latest: latest.into() })
    }

    /// A call without a term comes from a person, and is let through.
    pub fn admit(&self, headers: &MetadataMap) -> Result<(), Status> {
        let Some(header) = headers.get(TERM_HEADER) else { return Ok(()) };
        let term = header.to_str().ok().and_then(|term| term.parse().ok());
        let term: i64 = term.ok_or_else(|| Status::invalid_argument(format!("{TERM_HEADER} is not a number")))?;
        let mut latest = self.latest.lock();
        if term < *latest {
            return Err(Status::aborted(format!("term {term} is over; the leader of term {latest} has called")));
        }
        if term > *latest {
            write_durably(&self.file, term.to_string().as_bytes()).at(&self.file)?;
            *latest = term;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_term_is_refused_even_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let admit = |term: i64| {
            let mut headers = MetadataMap::new();
            headers.insert(TERM_HEADER, term.into());
            Terms::load(folder.path().join("term")).unwrap().admit(&headers).is_ok()
        };
        assert_eq!([5, 5, 7, 5].map(admit), [true, true, true, false]);
    }
}
