//! Where a program's certificate comes from, and how it is renewed without a restart.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, KeyPair};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::tls::{self, Clients, ENROLMENT_NAME, Identity};
use crate::v1::EnrolRequest;
use crate::v1::enrolment_service_client::EnrolmentServiceClient;
use crate::{dial, root_cause};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const ENROLMENT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no certificate: give --tls-ca with either --tls-cert and --tls-key, or --enrol")]
    Unconfigured,
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Tls(#[from] tls::Error),
    #[error("cannot make a key or a certificate: {0}")]
    Generate(#[from] rcgen::Error),
    #[error("cannot enrol: {0}")]
    Enrol(String),
}

/// Something that supplies identities.
pub trait Source: Send + Sync + 'static {
    /// Returns the identity to use from now on, which may be `current`.
    fn refresh(&self, current: Option<&Identity>) -> impl Future<Output = Result<Identity, Error>> + Send;
}

/// An identity that is kept current in the background.
#[derive(Clone)]
pub struct Credentials(watch::Receiver<Arc<Identity>>);

impl Credentials {
    /// Waits until `source` supplies a usable identity. An unusable one never replaces it.
    pub async fn start(source: impl Source, saved: Option<Identity>) -> Self {
        async fn next(source: &impl Source, current: Option<&Identity>) -> Option<Identity> {
            let checked = source.refresh(current).await.and_then(|identity| {
                identity.server_config(Clients::Certified)?;
                Ok(identity)
            });
            checked.inspect_err(|error| warn!(%error, "cannot get a certificate; will retry")).ok()
        }

        let first = match saved {
            Some(saved) => saved,
            None => loop {
                match next(&source, None).await {
                    Some(first) => break first,
                    None => sleep(FIRST_RETRY_INTERVAL).await,
                }
            },
        };
        let (sender, receiver) = watch::channel(Arc::new(first));
        tokio::spawn(async move {
            while !sender.is_closed() {
                let current = sender.borrow().clone();
                if let Some(new) = next(&source, Some(&current)).await.filter(|new| *new != *current) {
                    info!("switched to a new certificate");
                    sender.send_replace(Arc::new(new));
                }
                sleep(CHECK_INTERVAL).await;
            }
        });
        Self(receiver)
    }

    pub fn current(&self) -> Arc<Identity> {
        self.0.borrow().clone()
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Certificates")]
pub struct CredentialFlags {
    /// The CA that signs the agents' and controllers' certificates.
    #[arg(long, env = "DROVER_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// This program's certificate. It is read again when it changes.
    #[arg(long, env = "DROVER_TLS_CERT", value_name = "FILE", requires_all = ["tls_ca", "tls_key"])]
    tls_cert: Option<PathBuf>,
    /// The certificate's key.
    #[arg(long, env = "DROVER_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Get a certificate from the hypervisor controller at this address.
    #[arg(long, value_name = "HOST:PORT", requires = "tls_ca", conflicts_with = "tls_cert")]
    enrol: Option<String>,
    /// The service-account token to enrol with.
    #[arg(long, value_name = "FILE", default_value = "/run/drover-token/token")]
    enrol_token: PathBuf,
}

impl CredentialFlags {
    /// An enrolled identity is kept in the file `save_as`, so that a restart does not depend on the controller.
    pub async fn start(self, save_as: Option<PathBuf>) -> Result<Credentials, Error> {
        match (self.tls_ca, self.tls_cert.zip(self.tls_key), self.enrol) {
            (Some(ca), Some((certificate, key)), _) => {
                let files = Files { ca, certificate, key };
                let first = files.refresh(None).await?;
                first.server_config(Clients::Certified)?;
                Ok(Credentials::start(files, Some(first)).await)
            }
            (Some(ca), None, Some(address)) => {
                let saved = save_as.as_ref().and_then(|path| serde_json::from_slice(&std::fs::read(path).ok()?).ok());
                Ok(Credentials::start(Enrolment { ca, address, token: self.enrol_token, save_as }, saved).await)
            }
            _ => Err(Error::Unconfigured),
        }
    }
}

async fn read(path: &Path) -> Result<String, Error> {
    tokio::fs::read_to_string(path).await.map_err(|cause| Error::File { path: path.into(), cause })
}

struct Files {
    ca: PathBuf,
    certificate: PathBuf,
    key: PathBuf,
}

impl Source for Files {
    async fn refresh(&self, _: Option<&Identity>) -> Result<Identity, Error> {
        Ok(Identity {
            ca: read(&self.ca).await?,
            certificate: read(&self.certificate).await?,
            key: read(&self.key).await?,
        })
    }
}

struct Enrolment {
    ca: PathBuf,
    address: String,
    token: PathBuf,
    save_as: Option<PathBuf>,
}

impl Source for Enrolment {
    async fn refresh(&self, current: Option<&Identity>) -> Result<Identity, Error> {
        let ca = read(&self.ca).await?;
        if let Some(current) = current.filter(|current| current.ca == ca && !current.is_due_for_renewal()) {
            return Ok(current.clone());
        }
        let key = KeyPair::generate()?;
        let request = EnrolRequest {
            token: read(&self.token).await?,
            signing_request: CertificateParams::default().serialize_request(&key)?.pem()?,
        };
        let call = async {
            let channel = dial::anonymously(&self.address, ENROLMENT_NAME, &ca).await?;
            let response = timeout(ENROLMENT_TIMEOUT, EnrolmentServiceClient::new(channel).enrol(request)).await??;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(response.into_inner().certificate)
        };
        let certificate =
            call.await.map_err(|error| Error::Enrol(format!("{}: {}", self.address, root_cause(&*error))))?;
        let identity = Identity { ca, certificate, key: key.serialize_pem() };
        if let Some(path) = &self.save_as {
            save(path, &identity).map_err(|cause| Error::File { path: path.clone(), cause })?;
        }
        Ok(identity)
    }
}

/// Atomic, and readable by the owner alone.
fn save(path: &Path, identity: &Identity) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&serde_json::to_vec(identity)?)?;
    file.persist(path)?;
    Ok(())
}
