//! Refuses a controller that has lost its lease and does not know it yet.

use drover_rpc::{CALLER_HEADER, TERM_HEADER};
use parking_lot::Mutex;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::journal::Journal;

/// The latest term of each controller.
pub struct Terms(pub Mutex<Journal<i64>>);

impl Terms {
    /// A call without a term comes from a person, and is let through.
    pub fn admit(&self, headers: &MetadataMap) -> Result<(), Status> {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let Some(term) = header(TERM_HEADER) else { return Ok(()) };
        let term: i64 = term.parse().map_err(|_| Status::invalid_argument(format!("{TERM_HEADER} is not a number")))?;
        let (caller, journal) = (header(CALLER_HEADER).unwrap_or("eviction"), self.0.lock());
        match journal.get(caller)?.unwrap_or(0) {
            latest if term < latest => {
                Err(Status::aborted(format!("term {term} is over; the leader of term {latest} has called")))
            }
            latest if term > latest => Ok(journal.put(caller, &term)?),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_term_of_the_same_controller_is_refused_even_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let admit = |(caller, term): (&str, i64)| {
            let mut headers = MetadataMap::new();
            headers.insert(TERM_HEADER, term.into());
            headers.insert(CALLER_HEADER, caller.parse().unwrap());
            Terms(Journal::open(folder.path().into()).unwrap().into()).admit(&headers).is_ok()
        };
        assert_eq!([("a", 5), ("a", 5), ("a", 7), ("a", 5), ("b", 5)].map(admit), [true, true, true, false, true]);
    }
}
