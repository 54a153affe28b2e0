//! Mutual TLS for gRPC over TCP.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{Stream, StreamExt};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, VerifierBuilderError, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::{Request, Status};
use tracing::{debug, warn};

use crate::credentials::Credentials;

/// The names under this domain are roles, which no host may have.
pub const ROLE_DOMAIN: &str = ".drover.internal";
/// The name that a certificate must have to command an agent.
pub const CLIENT_NAME: &str = "client.drover.internal";
/// The name that the enrolment service proves.
pub const ENROLMENT_NAME: &str = "enrolment.drover.internal";

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 1024;
/// DSCP class 6, network control, so that a link full of guest memory sends heartbeats first.
const NETWORK_CONTROL: u8 = 0xc0;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a PEM certificate or key: {0}")]
    Pem(#[from] pem::Error),
    #[error("the certificate and key are unusable: {0}")]
    Rustls(#[from] rustls::Error),
    #[error("the CA is unusable: {0}")]
    Authority(#[from] VerifierBuilderError),
    #[error("{0:?} is not a host's name")]
    Name(String),
    #[error("libvirt needs the key usages digital signature and key encipherment")]
    Usage,
}

/// A certificate, its key and the CA to trust, each in PEM. Not `Debug`, so the key cannot reach a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

/// Whom a server lets connect.
#[derive(Clone, Copy)]
pub enum Clients {
    Certified,
    Anyone,
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, pem::Error> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect()
}

pub(crate) fn roots(ca: &str) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(ca)?);
    Ok(roots)
}

impl Identity {
    pub(crate) fn chain_and_key(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
        Ok((certificates(&self.certificate)?, PrivateKeyDer::from_pem_slice(self.key.as_bytes())?))
    }

    /// Checks that a peer with the same CA would accept it now, as the server `name` and as a client.
    /// Returns when it expires, in Unix seconds.
    pub fn verify(&self, name: &str) -> Result<i64, Error> {
        self.server_config(Clients::Anyone)?;
        let (roots, provider) = (Arc::new(roots(&self.ca)?), Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let (chain, now) = (certificates(&self.certificate)?, UnixTime::now());
        let (own, issuers) = chain.split_first().ok_or(pem::Error::NoItemsFound)?;
        let name = ServerName::try_from(name).map_err(|_| Error::Name(name.into()))?;
        let as_server = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        as_server.verify_server_cert(own, issuers, &name, &[], now)?;
        WebPkiClientVerifier::builder_with_provider(roots, provider).build()?.verify_client_cert(own, issuers, now)?;
        let (_, parsed) = x509_parser::parse_x509_certificate(own).map_err(|_| pem::Error::NoItemsFound)?;
        // GnuTLS insists on these where rustls does not look.
        let usage = parsed.key_usage().ok().flatten().filter(|usage| usage.critical).map(|usage| usage.value);
        if usage.is_some_and(|usage| !usage.digital_signature() || !usage.key_encipherment()) {
            return Err(Error::Usage);
        }
        Ok(parsed.validity.not_after.timestamp())
    }

    /// Also serves to check that the three parts are whole and belong together.
    pub fn server_config(&self, clients: Clients) -> Result<ServerConfig, Error> {
        let (roots, (chain, key)) = (roots(&self.ca)?, self.chain_and_key()?);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = match clients {
            Clients::Certified => {
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
            }
            Clients::Anyone => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config)
    }

    /// Whether half of the certificate's life is over, which leaves the other half to get a new one.
    pub fn is_due_for_renewal(&self) -> bool {
        let half_life = || {
            let der = CertificateDer::from_pem_slice(self.certificate.as_bytes()).ok()?;
            let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
            let (from, until) =
                (certificate.validity.not_before.to_datetime(), certificate.validity.not_after.to_datetime());
            Some(SystemTime::from(from + (until - from) / 2))
        };
        half_life().is_none_or(|half_life| SystemTime::now() >= half_life)
    }
}

/// Accepts connections, each with the certificate that is current at the time. A failed handshake is dropped.
pub fn accept(
    listener: TcpListener,
    credentials: Credentials,
    clients: Clients,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let handshake = move |accepted: io::Result<TcpStream>| {
        let identity = credentials.current();
        async move {
            let tcp = match accepted {
                Ok(tcp) => tcp,
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_secs(1)).await;
                    return Err(error);
                }
            };
            tcp.set_nodelay(true)?;
            // Only a hint, which an IPv6 socket may decline.
            _ = rustix::net::sockopt::set_ip_tos(&tcp, NETWORK_CONTROL);
            let config = identity.server_config(clients).map_err(io::Error::other)?;
            timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(config)).accept(tcp)).await?
        }
    };
    tokio_stream::wrappers::TcpListenerStream::new(listener)
        .map(handshake)
        .buffer_unordered(MAX_HANDSHAKES)
        .filter_map(async |result| result.inspect_err(|error| debug!(%error, "refused a connection")).ok().map(Ok))
}

/// Lets a call through only if its certificate is for [`CLIENT_NAME`]. The CA also signs every agent's certificate,
/// and a broken-into host must not command the others.
pub fn require_client_role(request: Request<()>) -> Result<Request<()>, Status> {
    let has_role = || {
        let chain = request.peer_certs()?;
        let leaf = ParsedCertificate::try_from(chain.first()?).ok()?;
        rustls::client::verify_server_name(&leaf, &ServerName::try_from(CLIENT_NAME).ok()?).ok()
    };
    match has_role() {
        Some(()) => Ok(request),
        None => Err(Status::permission_denied(format!("only a certificate for {CLIENT_NAME} may call an agent"))),
    }
}
