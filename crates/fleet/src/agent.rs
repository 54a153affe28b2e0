//! Calls to one agent, each with a deadline.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_rpc::v1::agent_service_client::AgentServiceClient;
#[allow(clippy::wildcard_imports, reason = "each request and response")]
use drover_rpc::v1::*;
use drover_rpc::{CALLER_HEADER, MAX_MESSAGE_BYTES, TERM_HEADER, root_cause};
use tokio::time::timeout;
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status, Streaming};

/// Above the agent's own deadline for libvirt, so that its better explanation arrives first.
const CALL_TIMEOUT: Duration = Duration::from_mins(1);

/// Is told each call's method, result and duration.
pub type CallObserver = Arc<dyn Fn(&str, &str, Duration) + Send + Sync>;

/// Who is calling. Agents refuse the commands of a term that is over.
#[derive(Clone, Copy)]
pub struct Leader {
    pub controller: &'static str,
    pub term: i64,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// The call may or may not have taken effect.
    #[error("{0}")]
    Unavailable(String),
    /// The agent understood, and will not do it.
    #[error("{0}")]
    Refused(String),
}

/// Keeps the source's markers in place for as long as it is held.
pub struct Description {
    pub guests: Vec<Needs>,
    _call: Streaming<DescribeResponse>,
}

#[derive(Clone)]
pub struct Agent {
    pub(crate) host: String,
    pub(crate) channel: Channel,
    pub(crate) leader: Leader,
    pub(crate) observer: CallObserver,
}

impl Agent {
    pub(crate) fn client(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn command<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(TERM_HEADER, self.leader.term.into());
        request.metadata_mut().insert(CALLER_HEADER, MetadataValue::from_static(self.leader.controller));
        request
    }

    async fn call<T>(
        &self,
        method: &str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, AgentError> {
        let start = Instant::now();
        let result = timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")));
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        (self.observer)(method, &format!("{code:?}"), start.elapsed());
        result.map(Response::into_inner).map_err(|status| {
            let message = format!("{method} on {}: {}", self.host, root_cause(&status));
            match code {
                Code::FailedPrecondition | Code::InvalidArgument | Code::Internal
                    if std::error::Error::source(&status).is_none() =>
                {
                    AgentError::Refused(message)
                }
                _ => AgentError::Unavailable(message),
            }
        })
    }

    pub(crate) async fn watch(&self) -> Result<Streaming<WatchResponse>, Status> {
        self.client().watch(WatchRequest {}).await.map(Response::into_inner)
    }

    /// Straight from libvirt. No `ids` means all.
    pub async fn instances(&self, ids: Vec<String>) -> Result<Vec<Instance>, AgentError> {
        Ok(self.call("ListInstances", self.client().list_instances(ListInstancesRequest { ids })).await?.instances)
    }

    pub async fn migrations(&self) -> Result<ListMigrationsResponse, AgentError> {
        self.call("ListMigrations", self.client().list_migrations(ListMigrationsRequest {})).await
    }

    pub async fn describe(&self, request: DescribeRequest) -> Result<Description, AgentError> {
        let describe = async {
            let mut call = self.client().describe(request).await?.into_inner();
            let guests = call.message().await?.ok_or_else(|| Status::unavailable("no description"))?.guests;
            Ok(Response::new(Description { guests, _call: call }))
        };
        self.call("Describe", describe).await
    }

    pub async fn check(&self, guests: Vec<Needs>) -> Result<Vec<Verdict>, AgentError> {
        Ok(self.call("Check", self.client().check(CheckRequest { guests })).await?.verdicts)
    }

    pub async fn measure(&self, ids: Vec<String>) -> Result<HashMap<String, Measurement>, AgentError> {
        Ok(self.call("Measure", self.client().measure(MeasureRequest { ids })).await?.guests)
    }

    pub async fn reserve(&self, request: ReserveRequest) -> Result<ReserveResponse, AgentError> {
        self.call("Reserve", self.client().reserve(self.command(request))).await
    }

    pub async fn start(&self, request: StartMigrationRequest) -> Result<(), AgentError> {
        self.call("StartMigration", self.client().start_migration(self.command(request))).await.map(drop)
    }

    pub async fn tune(&self, id: &str, tuning: Tuning) -> Result<(), AgentError> {
        let request = self.command(TuneMigrationRequest { id: id.into(), tuning: Some(tuning) });
        self.call("TuneMigration", self.client().tune_migration(request)).await.map(drop)
    }

    pub async fn abort(&self, id: &str, reason: &str, message: &str) -> Result<(), AgentError> {
        let cause = Some(AbortCause { reason: reason.into(), message: message.into() });
        let request = self.command(AbortMigrationRequest { id: id.into(), cause });
        self.call("AbortMigration", self.client().abort_migration(request)).await.map(drop)
    }

    pub async fn settle(&self, id: &str, outcome: Outcome) -> Result<(), AgentError> {
        let request = self.command(SettleRequest { id: id.into(), outcome: outcome.into() });
        self.call("Settle", self.client().settle(request)).await.map(drop)
    }

    pub async fn ensure_guest(&self, request: EnsureGuestRequest) -> Result<EnsureGuestResponse, AgentError> {
        self.call("EnsureGuest", self.client().ensure_guest(self.command(request))).await
    }

    /// Returns whether it is gone.
    pub async fn remove_guest(&self, request: RemoveGuestRequest) -> Result<bool, AgentError> {
        Ok(self.call("RemoveGuest", self.client().remove_guest(self.command(request))).await?.removed)
    }

    pub async fn find_set_aside(&self, request: FindSetAsideRequest) -> Result<FindSetAsideResponse, AgentError> {
        self.call("FindSetAside", self.client().find_set_aside(request)).await
    }

    pub async fn keep_images(&self, images: Vec<Image>) -> Result<(), AgentError> {
        self.call("KeepImages", self.client().keep_images(self.command(KeepImagesRequest { images }))).await.map(drop)
    }

    pub async fn install_update(&self, request: InstallUpdateRequest) -> Result<(), AgentError> {
        self.call("InstallUpdate", self.client().install_update(self.command(request))).await.map(drop)
    }

    pub async fn reboot(&self, request: RebootRequest) -> Result<(), AgentError> {
        self.call("Reboot", self.client().reboot(self.command(request))).await.map(drop)
    }

    pub async fn delay_shutdown(&self, delay: bool) -> Result<(), AgentError> {
        let request = self.command(DelayShutdownRequest { delay });
        self.call("DelayShutdown", self.client().delay_shutdown(request)).await.map(drop)
    }

    /// Returns when it expires, in Unix seconds.
    pub async fn install_certificate(&self, request: InstallCertificateRequest) -> Result<i64, AgentError> {
        let request = self.command(request);
        Ok(self.call("InstallCertificate", self.client().install_certificate(request)).await?.expires_unix_seconds)
    }
}
