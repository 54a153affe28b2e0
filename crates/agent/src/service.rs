//! The gRPC calls, each handed to the module that does the work.

use std::sync::Arc;
use std::time::Duration;

use drover_rpc::v1::agent_service_server::AgentService;
#[allow(clippy::wildcard_imports, reason = "each request and response")]
use drover_rpc::v1::*;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tonic::{Request, Response, Status};

use crate::images::Images;
use crate::libvirt::{guest, measure};
use crate::machines::{self, Machines};
use crate::moves::Moves;
use crate::os::Os;
use crate::preflight::Preflight;
use crate::state::Shared;
use crate::term::Terms;

/// For a caller that never hangs up.
const MARKER_LIFETIME: Duration = Duration::from_mins(10);

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub struct Agent {
    pub state: Shared,
    pub preflight: Preflight,
    pub moves: Moves,
    pub machines: Arc<Machines>,
    pub images: Arc<Images>,
    pub os: Os,
    pub terms: Terms,
}

impl Agent {
    async fn instances(&self, ids: Vec<String>) -> Result<Vec<Instance>, Status> {
        let guests = self.preflight.libvirt.read(move |connection| guest::read_all(connection, &ids)).await?;
        Ok(guests.into_iter().map(|guest| guest.instance).collect())
    }

    fn command<T>(&self, request: Request<T>) -> Result<T, Status> {
        self.terms.admit(request.metadata()).map(|()| request.into_inner())
    }
}

#[tonic::async_trait]
impl AgentService for Agent {
    type WatchStream = Replies<WatchResponse>;
    type DescribeStream = Replies<DescribeResponse>;

    async fn get_host(&self, _: Request<GetHostRequest>) -> Reply<GetHostResponse> {
        Ok(self
            .state
            .read(|state| GetHostResponse { host: state.host.clone(), system: Some(state.system.clone()) })
            .into())
    }

    async fn list_instances(&self, request: Request<ListInstancesRequest>) -> Reply<ListInstancesResponse> {
        Ok(ListInstancesResponse { instances: self.instances(request.into_inner().ids).await? }.into())
    }

    async fn list_migrations(&self, _: Request<ListMigrationsRequest>) -> Reply<ListMigrationsResponse> {
        Ok(Response::new(self.state.read(|state| ListMigrationsResponse {
            departures: state.departures.values().cloned().collect(),
            reservations: state.reservations.values().cloned().collect(),
        })))
    }

    async fn get_switch(&self, _: Request<GetSwitchRequest>) -> Reply<GetSwitchResponse> {
        Ok(GetSwitchResponse { switch: self.state.read(|state| state.switch.clone()) }.into())
    }

    async fn watch(&self, _: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        Ok(self.state.changes().map(Ok).boxed().into())
    }

    async fn describe(&self, request: Request<DescribeRequest>) -> Reply<Self::DescribeStream> {
        let (guests, markers) = self.preflight.describe(request.into_inner()).await?;
        let linger = stream::once(async move {
            tokio::time::sleep(MARKER_LIFETIME).await;
            drop(markers);
            Err(Status::deadline_exceeded("the markers have expired"))
        });
        Ok(stream::iter([Ok(DescribeResponse { guests })]).chain(linger).boxed().into())
    }

    async fn check(&self, request: Request<CheckRequest>) -> Reply<CheckResponse> {
        Ok(CheckResponse { verdicts: self.preflight.check(request.into_inner().guests).await? }.into())
    }

    async fn measure(&self, request: Request<MeasureRequest>) -> Reply<MeasureResponse> {
        let (ids, state) = (request.into_inner().ids, self.state.clone());
        let guests = self.preflight.libvirt.act(move |connection| measure::sample(connection, &ids, &state)).await?;
        Ok(MeasureResponse { guests }.into())
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Reply<ReserveResponse> {
        Ok(self.moves.reserve(self.command(request)?).await?.into())
    }

    async fn start_migration(&self, request: Request<StartMigrationRequest>) -> Reply<StartMigrationResponse> {
        self.moves.start(self.command(request)?).await?;
        Ok(StartMigrationResponse {}.into())
    }

    async fn tune_migration(&self, request: Request<TuneMigrationRequest>) -> Reply<TuneMigrationResponse> {
        self.moves.tune(self.command(request)?).await?;
        Ok(TuneMigrationResponse {}.into())
    }

    async fn abort_migration(&self, request: Request<AbortMigrationRequest>) -> Reply<AbortMigrationResponse> {
        self.moves.abort(self.command(request)?).await?;
        Ok(AbortMigrationResponse {}.into())
    }

    async fn settle(&self, request: Request<SettleRequest>) -> Reply<SettleResponse> {
        let request = self.command(request)?;
        self.moves.settle(request.id.clone(), request.outcome()).await?;
        Ok(SettleResponse {}.into())
    }

    async fn ensure_guest(&self, request: Request<EnsureGuestRequest>) -> Reply<EnsureGuestResponse> {
        Ok(self.machines.clone().ensure(self.command(request)?).await?.into())
    }

    async fn remove_guest(&self, request: Request<RemoveGuestRequest>) -> Reply<RemoveGuestResponse> {
        Ok(RemoveGuestResponse { removed: self.machines.clone().remove(self.command(request)?).await? }.into())
    }

    async fn find_set_aside(&self, request: Request<FindSetAsideRequest>) -> Reply<FindSetAsideResponse> {
        let storage = self.preflight.storage.clone();
        Ok(self.preflight.libvirt.blocking(move || machines::find_set_aside(&storage, request.get_ref())).await?.into())
    }

    async fn keep_images(&self, request: Request<KeepImagesRequest>) -> Reply<KeepImagesResponse> {
        self.images.keep(self.command(request)?.images);
        Ok(KeepImagesResponse {}.into())
    }

    async fn install_update(&self, request: Request<InstallUpdateRequest>) -> Reply<InstallUpdateResponse> {
        self.os.install_update(self.command(request)?).await?;
        Ok(InstallUpdateResponse {}.into())
    }

    async fn reboot(&self, request: Request<RebootRequest>) -> Reply<RebootResponse> {
        self.os.reboot(&self.command(request)?, &self.instances(Vec::new()).await?).await?;
        Ok(RebootResponse {}.into())
    }

    async fn delay_shutdown(&self, request: Request<DelayShutdownRequest>) -> Reply<DelayShutdownResponse> {
        self.os.delay_shutdown(self.command(request)?.delay);
        Ok(DelayShutdownResponse {}.into())
    }

    async fn install_certificate(
        &self,
        request: Request<InstallCertificateRequest>,
    ) -> Reply<InstallCertificateResponse> {
        let expires_unix_seconds = self.os.install_certificate(&self.preflight.libvirt, self.command(request)?).await?;
        Ok(InstallCertificateResponse { expires_unix_seconds }.into())
    }
}
