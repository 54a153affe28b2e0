//! Why a call failed. No variant ever holds a password, a secret or a token.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Only an edit of the credentials will help.
    #[error("{0}")]
    Configuration(String),
    /// The call may or may not have taken effect.
    #[error("{0}")]
    Unreachable(String),
    #[error("cannot log in: {message} ({status})")]
    Login { status: u16, message: String },
    #[error("{message} ({status})")]
    Refused { status: u16, message: String },
}

impl Error {
    /// One word, for a condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Configuration(_) | Self::Login { .. } => "OpenStackLoginFailed",
            Self::Refused { status: ..500, .. } => "OpenStackRefused",
            Self::Unreachable(_) | Self::Refused { .. } => "OpenStackUnavailable",
        }
    }

    /// Whether the call itself, and not the login before it, was answered with this status.
    pub fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }
}
