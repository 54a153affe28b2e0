//! Why a reconcile could not finish.

use drover_api::condition::Finding;
use drover_runtime::Failure;

/// What a remote cluster says ends up in a status, and may be anything.
const MAX_QUOTE_BYTES: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Blocked { reason: &'static str, message: String },
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
}

impl Error {
    pub fn blocked(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Blocked { reason, message: message.into() }
    }

    /// The remote cluster failed at `doing`.
    pub fn remote(doing: &str, error: kube::Error) -> Self {
        let (reason, cause) = match error {
            kube::Error::Api(status) if status.code == 401 => ("Unauthorized", "the credentials were refused".into()),
            kube::Error::Api(status) => ("Refused", status.message),
            other => ("Unreachable", anyhow::Error::new(other).root_cause().to_string()),
        };
        Self::blocked(reason, format!("Cannot {doing}: {}", quote(&cause)))
    }

    pub fn finding(&self) -> Finding {
        Finding::no(self.reason().unwrap_or("Conflict"), self.to_string())
    }
}

pub fn quote(text: &str) -> &str {
    text[..text.floor_char_boundary(MAX_QUOTE_BYTES)].trim()
}

impl Failure for Error {
    fn reason(&self) -> Option<&'static str> {
        match self {
            Self::Blocked { reason, .. } => Some(reason),
            Self::Kubernetes(error) => error.reason(),
        }
    }
}
