//! The operator's own login, from files that may be replaced while the program runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::nova::Nova;
use crate::placement::Placement;
use crate::{Cloud, Error, Policy, Recent, Result, Session};

const REREAD_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, clap::Args)]
pub struct LoginFlags {
    /// A clouds.yaml with an administrator's login. Without one, OpenStack is left alone.
    #[arg(long = "openstack-clouds", value_name = "FILE")]
    clouds: Option<PathBuf>,
    /// Which cloud of that file to use.
    #[arg(long = "openstack-cloud", value_name = "NAME", default_value = "openstack")]
    cloud: String,
    /// The cloud's private CA, as PEM.
    #[arg(long = "openstack-ca", value_name = "FILE", requires = "clouds")]
    ca: Option<PathBuf>,
}

pub struct Login {
    clouds: PathBuf,
    flags: LoginFlags,
    policy: Policy,
    cloud: Recent<Cloud>,
    session: Mutex<Option<Arc<Session>>>,
}

impl LoginFlags {
    /// `observer` is told each call's method, result and duration.
    pub fn login(self, observer: impl Fn(&str, &str, Duration) + Send + Sync + 'static) -> Option<Login> {
        let policy = Policy { egress: drover_egress::Egress::ANYWHERE, observer: Arc::new(observer) };
        let (cloud, session) = Default::default();
        Some(Login { clouds: self.clouds.clone()?, flags: self, policy, cloud, session })
    }
}

async fn read(path: &Path) -> Result<Vec<u8>> {
    tokio::fs::read(path).await.map_err(|error| Error::Configuration(format!("{}: {error}", path.display())))
}

impl Login {
    async fn session(&self) -> Result<Arc<Session>> {
        let parse = async {
            let ca = match &self.flags.ca {
                Some(path) => Some(read(path).await?),
                None => None,
            };
            Cloud::parse(&read(&self.clouds).await?, &self.flags.cloud, ca)
        };
        let cloud = self.cloud.get(REREAD_INTERVAL, parse).await?;
        let mut current = self.session.lock();
        match current.as_ref().filter(|session| session.cloud == *cloud) {
            Some(session) => Ok(session.clone()),
            None => Ok(current.insert(Session::new(Cloud::clone(&cloud), self.policy.clone())?.into()).clone()),
        }
    }

    pub async fn nova(&self) -> Result<Nova> {
        self.session().await.map(Nova)
    }

    pub async fn placement(&self) -> Result<Placement> {
        self.session().await.map(Placement)
    }
}
