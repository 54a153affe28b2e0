//! The four calls that we make to etcd. Its messages are declared with only the fields that we read.

use std::time::Duration;

use drover_runtime::{Egress, Problem, innermost};
use prost::Message;
use prost::bytes::Bytes;
use reqwest::Url;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::context::{Result, Values, invalid};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ENDPOINTS: usize = 16;
/// Bounds what a slow storage lets pile up in memory.
const WINDOW_BYTES: u32 = 4 << 20;

#[derive(Message)]
struct Empty {}

#[derive(Message)]
pub struct Chunk {
    #[prost(bytes = "bytes", tag = "3")]
    pub blob: Bytes,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, tag = "1")]
    cluster_id: u64,
}

#[derive(Message)]
struct Health {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(uint64, tag = "4")]
    leader: u64,
}

#[derive(Message)]
struct Members {
    #[prost(message, repeated, tag = "2")]
    members: Vec<Member>,
}

#[derive(Clone, Message)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// Empty until it has started.
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub is_learner: bool,
}

#[derive(Message)]
struct Removal {
    #[prost(uint64, tag = "1")]
    id: u64,
}

pub struct Etcd {
    grpc: Grpc<Channel>,
    pub cluster_id: u64,
}

pub fn unavailable(message: impl std::fmt::Display) -> Problem {
    Problem::new("EtcdUnavailable", format!("etcd: {message}"))
}

pub fn failed(status: &Status) -> Problem {
    unavailable(std::error::Error::source(status).map_or_else(|| status.message().into(), innermost))
}

impl Etcd {
    /// To the first of the Secret's `endpoints` that has a leader. A member that is cut off has old data.
    pub async fn connect(secret: &Values, egress: Egress) -> Result<Self> {
        let (endpoints, mut failure) = (secret.get("endpoints")?, invalid("The Secret has no endpoints"));
        if endpoints.contains('@') {
            return Err(invalid("An endpoint cannot have a user or a password; use tls.crt and tls.key"));
        }
        for endpoint in endpoints.split([',', ' ', '\r', '\n']).filter(|it| !it.is_empty()).take(MAX_ENDPOINTS) {
            match Self::connect_to(endpoint, secret, egress).await {
                Ok(etcd) => return Ok(etcd),
                Err(problem) => failure = Problem { message: format!("{} ({endpoint})", problem.message), ..problem },
            }
        }
        Err(failure)
    }

    pub async fn connect_to(endpoint: &str, secret: &Values, egress: Egress) -> Result<Self> {
        let url =
            endpoint.parse::<Url>().ok().filter(|url| ["http", "https"].contains(&url.scheme()) && url.has_host());
        let url = url.ok_or_else(|| invalid("An endpoint must be a URL such as https://10.0.0.1:2379"))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let connect = async {
            // The address that is checked is the one that is then used.
            let address = tokio::net::lookup_host((host, url.port_or_known_default().unwrap_or(0)))
                .await
                .map_err(unavailable)?
                .next();
            let address = address.ok_or_else(|| unavailable("its name has no address"))?;
            egress.objection(address.ip()).map_or(Ok(()), |objection| Err(invalid(objection)))?;
            let mut endpoint = Endpoint::from_shared(format!("{}://{address}", url.scheme())).map_err(unavailable)?;
            if url.scheme() == "https" {
                let mut tls = ClientTlsConfig::new()
                    .domain_name(host)
                    .ca_certificate(Certificate::from_pem(secret.get("ca.crt")?));
                if let Some(certificate) = secret.optional("tls.crt") {
                    tls = tls.identity(Identity::from_pem(certificate, secret.get("tls.key")?));
                }
                endpoint = endpoint.tls_config(tls).map_err(|error| invalid(innermost(&error)))?;
            }
            let endpoint =
                endpoint.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
            let channel = endpoint.connect().await.map_err(|error| unavailable(innermost(&error)))?;
            Ok::<_, Problem>(Self { grpc: Grpc::new(channel), cluster_id: 0 })
        };
        let mut etcd =
            tokio::time::timeout(CALL_TIMEOUT, Box::pin(connect)).await.map_err(|_| unavailable("no answer"))??;
        match etcd.call("/etcdserverpb.Maintenance/Status", Empty {}).await? {
            Health { leader: 0, .. } => Err(unavailable("the member has no leader")),
            Health { header, .. } => Ok(Self { cluster_id: header.unwrap_or_default().cluster_id, ..etcd }),
        }
    }

    async fn call<In: Message + 'static, Out: Message + Default + 'static>(
        &mut self,
        path: &'static str,
        message: In,
    ) -> Result<Out> {
        self.grpc.ready().await.map_err(unavailable)?;
        let call = self.grpc.unary(Request::new(message), PathAndQuery::from_static(path), ProstCodec::default());
        let answer = tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(|_| unavailable("no answer"))?;
        answer.map(tonic::Response::into_inner).map_err(|status| failed(&status))
    }

    pub async fn members(&mut self) -> Result<Vec<Member>> {
        self.call("/etcdserverpb.Cluster/MemberList", Empty {}).await.map(|Members { members }| members)
    }

    /// etcd itself refuses if that would cost its quorum.
    pub async fn remove(&mut self, member: &Member) -> Result<()> {
        self.call("/etcdserverpb.Cluster/MemberRemove", Removal { id: member.id }).await.map(|Empty {}| ())
    }

    /// The database, and then its SHA-256.
    pub async fn snapshot(&mut self) -> Result<Streaming<Chunk>> {
        self.grpc.ready().await.map_err(unavailable)?;
        let path = PathAndQuery::from_static("/etcdserverpb.Maintenance/Snapshot");
        let call = self.grpc.server_streaming(Request::new(Empty {}), path, ProstCodec::default());
        let answer = tokio::time::timeout(CALL_TIMEOUT * 6, call).await.map_err(|_| unavailable("no answer"))?;
        answer.map(tonic::Response::into_inner).map_err(|status| failed(&status))
    }
}
