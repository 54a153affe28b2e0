//! The two listeners, with reflection and the standard health service on both.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use drover_rpc::credentials::{self, Credentials};
use drover_rpc::tls::{self, Clients};
use drover_rpc::v1::agent_service_server::{AgentServiceServer, SERVICE_NAME};
use drover_rpc::{DESCRIPTORS, MAX_MESSAGE_BYTES};
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tracing::info;

use crate::service::Agent;
use crate::state::Shared;

/// Notices a controller that vanished, so that its streams and markers do not linger.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// The socket is served at once, so that a host which cannot get a certificate can still be debugged.
pub async fn serve(
    agent: Agent,
    socket: &Path,
    address: SocketAddr,
    credentials: impl Future<Output = Result<Credentials, credentials::Error>>,
) -> anyhow::Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(report_health(agent.state.clone(), reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(AgentServiceServer::new(agent).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let local = async {
        let listener = bind_privately(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        anyhow::Ok(
            Server::builder().add_routes(routes.clone()).serve_with_incoming(UnixListenerStream::new(listener)).await?,
        )
    };
    let remote = async {
        let credentials = credentials.await?;
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        info!(%address, "serving");
        let mut server = Server::builder()
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .layer(InterceptorLayer::new(tls::require_client_role));
        Ok(server
            .add_routes(routes.clone())
            .serve_with_incoming(tls::accept(listener, credentials, Clients::Certified))
            .await?)
    };
    tokio::try_join!(local, remote).map(drop)
}

/// The socket gets its name only once it is closed to others.
fn bind_privately(socket: &Path) -> std::io::Result<UnixListener> {
    let folder = socket.parent().unwrap_or(socket);
    fs::create_dir_all(folder)?;
    let private = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(folder)?;
    let unnamed = private.path().join("s");
    let listener = UnixListener::bind(&unnamed)?;
    fs::set_permissions(&unnamed, Permissions::from_mode(0o600))?;
    fs::rename(unnamed, socket)?;
    Ok(listener)
}

/// The server as a whole is always serving. The agent's service is while libvirt is.
async fn report_health(state: Shared, reporter: HealthReporter) {
    let mut changes = state.subscribe();
    let mut serving = None;
    loop {
        let connected = changes.borrow_and_update().host.as_ref().is_some_and(|host| host.libvirt_error.is_empty());
        if serving.replace(connected) != Some(connected) {
            let status = if connected { ServingStatus::Serving } else { ServingStatus::NotServing };
            reporter.set_service_status(SERVICE_NAME, status).await;
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}
