//! The client's end of a gRPC connection.
//!
//! tonic's own TLS gives each channel a session cache of 16 KiB, and a controller has a channel for each host.

use std::sync::Arc;

use hyper_util::rt::TokioIo;
use rustls::client::{Resumption, WantsClientCert};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ConfigBuilder};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::transport::{Channel, Endpoint, Uri};

use crate::tls::{self, HANDSHAKE_TIMEOUT, Identity};
use crate::{HEARTBEAT, host_of};

type Error = Box<dyn std::error::Error + Send + Sync>;

impl Identity {
    /// Connects to a server that must prove to be `name`.
    pub async fn connect(&self, address: &str, name: &str) -> Result<Channel, Error> {
        let (chain, key) = self.chain_and_key()?;
        connect(address, name, trusting(&self.ca)?.with_client_auth_cert(chain, key)?).await
    }
}

/// For a program that has no certificate yet.
pub(crate) async fn anonymously(address: &str, name: &str, ca: &str) -> Result<Channel, Error> {
    connect(address, name, trusting(ca)?.with_no_client_auth()).await
}

fn trusting(ca: &str) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, tls::Error> {
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(tls::roots(ca)?))
}

async fn connect(address: &str, name: &str, mut config: ClientConfig) -> Result<Channel, Error> {
    (config.alpn_protocols, config.resumption) = (vec![b"h2".into()], Resumption::disabled());
    let origin: Uri = format!("https://{address}").parse()?;
    let socket = (host_of(address).to_owned(), origin.port_u16().unwrap_or(443));
    let (tls, name) = (TlsConnector::from(Arc::new(config)), ServerName::try_from(name.to_owned())?);
    let open = tower::service_fn(move |_| {
        let (socket, tls, name) = (socket.clone(), tls.clone(), name.clone());
        async move {
            let tcp = TcpStream::connect(socket).await?;
            tcp.set_nodelay(true)?;
            tls.connect(name, tcp).await.map(TokioIo::new)
        }
    });
    // With `https` here, tonic would add its TLS inside ours.
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?
        .origin(origin)
        .connect_timeout(HANDSHAKE_TIMEOUT)
        // Pings end the calls on a connection whose far end has gone silent.
        .http2_keep_alive_interval(HEARTBEAT * 2)
        .keep_alive_timeout(HEARTBEAT * 2);
    Ok(Box::pin(endpoint.connect_with_connector(open)).await?)
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;
    use tokio_stream::wrappers::TcpListenerStream;

    use super::*;
    use crate::root_cause;
    use crate::tls::Clients;

    fn identity_with_its_own_ca(name: &str) -> Identity {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &ca).unwrap();
        Identity { ca: ca.pem(), certificate: certificate.pem(), key: key.serialize_pem() }
    }

    #[tokio::test]
    async fn a_server_must_have_the_name_and_the_ca_that_the_client_expects() {
        let (ours, theirs) = (identity_with_its_own_ca("hv1"), identity_with_its_own_ca("hv1"));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let acceptor = TlsAcceptor::from(Arc::new(ours.server_config(Clients::Certified).unwrap()));
        let handshakes = TcpListenerStream::new(listener).then(move |tcp| acceptor.accept(tcp.unwrap()));
        let server = tokio::spawn(handshakes.take(3).collect::<Vec<_>>());

        let refusal = async |client: &Identity, name| root_cause(&*client.connect(&address, name).await.unwrap_err());
        assert!(refusal(&ours, "hv2").await.contains("not valid for name \"hv2\""));
        assert!(refusal(&theirs, "hv1").await.contains("invalid peer certificate"));
        let _channel = ours.connect(&address, "hv1").await.unwrap();
        assert_eq!(server.await.unwrap().iter().map(Result::is_ok).collect::<Vec<_>>(), [false, false, true]);
    }
}
