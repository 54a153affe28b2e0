//! Why a call fails, and the gRPC code that tells the caller what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use tonic::Status;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message())]
    Libvirt(#[from] virt::error::Error),
    #[error("{0}")]
    Unavailable(&'static str),
    #[error("D-Bus: {0}")]
    Bus(#[from] zbus::Error),
    #[error("libvirt's XML is unreadable: {0}")]
    Xml(#[from] roxmltree::Error),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Invalid(String),
    /// Repeating the call will not help until something else changes.
    #[error("{0}")]
    Refused(String),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Libvirt(_) | Error::Unavailable(_) => Self::unavailable(message),
            Error::Xml(_) | Error::File { .. } => Self::internal(message),
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::Bus(_) | Error::Refused(_) => Self::failed_precondition(message),
        }
    }
}

/// Names the path in an I/O error.
pub trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::File { path: path.as_ref().into(), cause })
    }
}

/// For removals, which must be safe to repeat.
pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
