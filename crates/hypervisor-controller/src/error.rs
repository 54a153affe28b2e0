//! Why a reconcile could not finish.

use drover_fleet::AgentError;
use drover_runtime::Failure;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    #[error(transparent)]
    OpenStack(#[from] drover_openstack::Error),
    #[error(transparent)]
    Agent(#[from] AgentError),
}

impl Failure for Error {
    fn reason(&self) -> Option<&'static str> {
        match self {
            Self::Kubernetes(error) => error.reason(),
            Self::OpenStack(error) => Some(error.reason()),
            Self::Agent(_) => Some("AgentError"),
        }
    }
}
