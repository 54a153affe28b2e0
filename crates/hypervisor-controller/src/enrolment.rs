//! Gives pods their certificates, in exchange for a service-account token that only Drover accepts.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use drover_rpc::credentials::Credentials;
use drover_rpc::tls::{self, Clients, ROLE_DOMAIN};
use drover_rpc::v1::enrolment_service_server::{EnrolmentService, EnrolmentServiceServer};
use drover_rpc::v1::{EnrolRequest, EnrolResponse};
use drover_runtime::Runtime;
use jiff::SignedDuration;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use kube::api::PostParams;
use rcgen::CertificateSigningRequestParams;
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use crate::authority::{Authority, Role, SelfIssued};

const AUDIENCE: &str = "drover";
/// The API server fills this in from the pod that the token is bound to.
const NODE_NAME_CLAIM: &str = "authentication.kubernetes.io/node-name";
const MAX_REQUEST_BYTES: usize = 32 << 10;

#[derive(clap::Args)]
#[command(next_help_heading = "Enrolment")]
pub struct EnrolmentFlags {
    /// Act as the CA, with the key in this Secret. It is created if it does not exist.
    #[arg(long, value_name = "NAME", conflicts_with_all = ["tls_cert", "enrol"])]
    ca_secret: Option<String>,
    /// Where to serve enrolment.
    #[arg(long, default_value = "0.0.0.0:16511")]
    enrolment_address: SocketAddr,
    /// The service account whose pods get a certificate for their Node's name.
    #[arg(long, default_value = "drover-agent", value_name = "NAME")]
    agent_account: String,
    /// A service account that gets a certificate for calling agents. Can be repeated.
    #[arg(long, default_values = ["drover-eviction-controller", "drover-machine-controller"], value_name = "NAME")]
    client_account: Vec<String>,
    /// How long a certificate lasts. It is renewed after half of that.
    #[arg(long, default_value = "720h", value_name = "TIME")]
    certificate_lifetime: SignedDuration,
}

impl EnrolmentFlags {
    /// If this controller is the CA, starts serving and returns its own credentials. Standbys serve too.
    pub async fn start(self, runtime: &Runtime) -> anyhow::Result<Option<Credentials>> {
        let Some(name) = &self.ca_secret else { return Ok(None) };
        let authority = Authority::load(runtime, name, self.certificate_lifetime.unsigned_abs()).await;
        let authority =
            Arc::new(authority.with_context(|| format!("cannot use the CA in Secret {}/{name}", runtime.namespace))?);
        let credentials = Credentials::start(SelfIssued(authority.clone()), None).await;

        let address = self.enrolment_address;
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let accounts =
            Accounts { namespace: runtime.namespace.clone(), agent: self.agent_account, clients: self.client_account };
        let registrar = Registrar { reviews: Api::all(runtime.client.clone()), accounts, authority };
        let service = EnrolmentServiceServer::new(registrar).max_decoding_message_size(MAX_REQUEST_BYTES);
        tokio::spawn(
            Server::builder().serve_with_incoming(service, tls::accept(listener, credentials.clone(), Clients::Anyone)),
        );
        Ok(Some(credentials))
    }
}

struct Accounts {
    namespace: String,
    agent: String,
    clients: Vec<String>,
}

impl Accounts {
    /// The token alone decides. Nothing that the caller writes in its request reaches the certificate but its key.
    fn role<'a>(&self, review: &'a TokenReviewStatus) -> Result<Role<'a>, Status> {
        let is_for_us = review.authenticated == Some(true)
            && review.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
        let user = review.user.as_ref().filter(|_| is_for_us);
        let user =
            user.ok_or_else(|| Status::unauthenticated(format!("the token is not valid for the audience {AUDIENCE}")))?;
        let name = user.username.as_deref().unwrap_or_default();
        match name.strip_prefix(&format!("system:serviceaccount:{}:", self.namespace)) {
            Some(account) if self.clients.iter().any(|client| client == account) => Ok(Role::Controller),
            Some(account) if account == self.agent => {
                let node = user.extra.as_ref().and_then(|extra| extra.get(NODE_NAME_CLAIM)?.first());
                let node = node.filter(|node| !node.ends_with(ROLE_DOMAIN));
                node.map(|node| Role::Agent(node))
                    .ok_or_else(|| Status::permission_denied("the token is not bound to a pod on a host"))
            }
            _ => Err(Status::permission_denied(format!("{name} may not enrol"))),
        }
    }
}

struct Registrar {
    reviews: Api<TokenReview>,
    accounts: Accounts,
    authority: Arc<Authority>,
}

#[tonic::async_trait]
impl EnrolmentService for Registrar {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<EnrolResponse>, Status> {
        let EnrolRequest { token, signing_request } = request.into_inner();
        let signing_request = CertificateSigningRequestParams::from_pem(&signing_request)
            .map_err(|error| Status::invalid_argument(format!("the signing request is unusable: {error}")))?;

        let spec = TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: token.into() };
        let review = self.reviews.create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() }).await;
        let review = review
            .map_err(|error| Status::unavailable(format!("cannot review the token: {error}")))?
            .status
            .unwrap_or_default();
        let role =
            self.accounts.role(&review).inspect_err(|refusal| warn!(reason = refusal.message(), "refused to enrol"))?;

        let certificate = self
            .authority
            .issue(&signing_request.public_key, &role)
            .map_err(|error| Status::internal(error.to_string()))?;
        info!(name = if let Role::Agent(host) = role { host } else { tls::CLIENT_NAME }, "issued a certificate");
        Ok(EnrolResponse { certificate }.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn host_for(account: &str, audience: &str, node: &[&str]) -> Option<String> {
        let user = json!({"username": format!("system:serviceaccount:{account}"), "extra": {NODE_NAME_CLAIM: node}});
        let review =
            serde_json::from_value(json!({"authenticated": true, "audiences": [audience], "user": user})).unwrap();
        let accounts = Accounts { namespace: "ours".into(), agent: "agent".into(), clients: Vec::new() };
        match accounts.role(&review) {
            Ok(Role::Agent(host)) => Some(host.into()),
            _ => None,
        }
    }

    #[test]
    fn only_our_agents_bound_token_names_a_host() {
        assert_eq!(host_for("ours:agent", AUDIENCE, &["hv1"]).unwrap(), "hv1");
        assert_eq!(host_for("ours:agent", AUDIENCE, &[]), None);
        assert_eq!(host_for("ours:agent", AUDIENCE, &[tls::ENROLMENT_NAME]), None);
        assert_eq!(host_for("ours:agent", "kubernetes", &["hv1"]), None);
        assert_eq!(host_for("theirs:agent", AUDIENCE, &["hv1"]), None);
    }
}
