//! The gRPC calls, each handed to the module that does the work.

use std::time::Duration;

use drover_rpc::v1::agent_service_server::AgentService;
use drover_rpc::v1::{
    AbortMigrationRequest, AbortMigrationResponse, CheckRequest, CheckResponse, DescribeRequest, DescribeResponse,
    GetHostRequest, GetHostResponse, GetSwitchRequest, GetSwitchResponse, ListInstancesRequest, ListInstancesResponse,
    ListMigrationsRequest, ListMigrationsResponse, MeasureRequest, MeasureResponse, ReserveRequest, ReserveResponse,
    SettleRequest, SettleResponse, StartMigrationRequest, StartMigrationResponse, TuneMigrationRequest,
    TuneMigrationResponse, WatchRequest, WatchResponse,
};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tonic::{Request, Response, Status};

use crate::libvirt::{guest, measure};
use crate::moves::Moves;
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
    pub terms: Terms,
}

impl Agent {
    fn command<T>(&self, request: Request<T>) -> Result<T, Status> {
        self.terms.admit(request.metadata()).map(|()| request.into_inner())
    }
}

#[tonic::async_trait]
impl AgentService for Agent {
    type WatchStream = Replies<WatchResponse>;
    type DescribeStream = Replies<DescribeResponse>;

    async fn get_host(&self, _: Request<GetHostRequest>) -> Reply<GetHostResponse> {
        Ok(GetHostResponse { host: self.state.read(|state| state.host.clone()) }.into())
    }

    async fn list_instances(&self, request: Request<ListInstancesRequest>) -> Reply<ListInstancesResponse> {
        let ids = request.into_inner().ids;
        let guests = self.preflight.libvirt.read(move |connection| guest::read_all(connection, &ids)).await?;
        Ok(ListInstancesResponse { instances: guests.into_iter().map(|guest| guest.instance).collect() }.into())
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
}
