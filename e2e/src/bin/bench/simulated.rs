//! Stands in for a thousand agents. It tells them apart by the loopback address that it is called at.

use std::net::{IpAddr, Ipv4Addr};

use drover_rpc::HEARTBEAT;
use drover_rpc::v1::agent_service_server::{AgentService, AgentServiceServer};
#[allow(clippy::wildcard_imports)]
use drover_rpc::v1::*;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use tonic::transport::{self, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use crate::measure::identity;

pub const DOMAIN: &str = "simulated.internal";
pub const GUESTS: u32 = 100;
/// The first host has this many.
pub const CROWD: u32 = 500;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 1);

pub fn address(host: u32) -> Ipv4Addr {
    (FIRST_ADDRESS.to_bits() + host).into()
}

pub fn facts() -> Host {
    let devices = (0..60).map(|number| format!("device/model-{number}")).collect();
    Host {
        libvirt_version: "9.0.0".into(),
        allocatable_memory_bytes: 1 << 40,
        capabilities: Some(Capabilities { cpu_arch: "x86_64".into(), memory_bytes: 1 << 40, cpus: (0..128).collect() }),
        domain_capabilities: Some(DomainCapabilities { devices, ..DomainCapabilities::default() }),
        operating_system: Some(OperatingSystem::default()),
        ..Host::default()
    }
}

pub fn guests(host: u32) -> impl Iterator<Item = Instance> {
    (0..if host == 0 { CROWD } else { GUESTS }).map(move |number| Instance {
        id: format!("{host:08x}-0000-4000-8000-{number:012x}"),
        name: format!("instance-{host}-{number}"),
        state: InstanceState::Running.into(),
        persistent: true,
        footprint: Some(Footprint { memory_bytes: 1 << (30 + number % 4), ..Footprint::default() }),
        ..Instance::default()
    })
}

pub fn serve() {
    let ours = identity("simulated");
    let tls = ServerTlsConfig::new().identity(transport::Identity::from_pem(ours.certificate, ours.key));
    let service = AgentServiceServer::new(Agents).max_decoding_message_size(drover_rpc::MAX_MESSAGE_BYTES);
    let server = Server::builder().tls_config(tls).unwrap().serve((Ipv4Addr::UNSPECIFIED, 16510).into(), service);
    tokio::spawn(server.map(Result::unwrap));
}

struct Agents;

fn called<T>(request: &Request<T>) -> u32 {
    let IpAddr::V4(address) = request.local_addr().unwrap().ip() else { panic!("only IPv4 is served") };
    address.to_bits() - FIRST_ADDRESS.to_bits()
}

type Reply<T> = Result<Response<T>, Status>;

/// Declares the service. The calls that are only listed are not needed for a plan, and are refused.
macro_rules! service {
    ($($call:ident($request:ty) -> $response:ty,)* { $($answered:tt)* }) => {
        #[tonic::async_trait]
        impl AgentService for Agents {
            $($answered)*
            $(async fn $call(&self, _: Request<$request>) -> Reply<$response> {
                Err(Status::unimplemented("a simulated agent only reports and plans"))
            })*
        }
    };
}

service! {
    get_host(GetHostRequest) -> GetHostResponse,
    get_switch(GetSwitchRequest) -> GetSwitchResponse,
    list_instances(ListInstancesRequest) -> ListInstancesResponse,
    list_migrations(ListMigrationsRequest) -> ListMigrationsResponse,
    measure(MeasureRequest) -> MeasureResponse,
    reserve(ReserveRequest) -> ReserveResponse,
    start_migration(StartMigrationRequest) -> StartMigrationResponse,
    tune_migration(TuneMigrationRequest) -> TuneMigrationResponse,
    abort_migration(AbortMigrationRequest) -> AbortMigrationResponse,
    settle(SettleRequest) -> SettleResponse,
    install_update(InstallUpdateRequest) -> InstallUpdateResponse,
    ensure_guest(EnsureGuestRequest) -> EnsureGuestResponse,
    remove_guest(RemoveGuestRequest) -> RemoveGuestResponse,
    find_set_aside(FindSetAsideRequest) -> FindSetAsideResponse,
    keep_images(KeepImagesRequest) -> KeepImagesResponse,
    reboot(RebootRequest) -> RebootResponse,
    delay_shutdown(DelayShutdownRequest) -> DelayShutdownResponse,
    install_certificate(InstallCertificateRequest) -> InstallCertificateResponse,
    {
        type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;
        type DescribeStream = BoxStream<'static, Result<DescribeResponse, Status>>;

        async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
            let instances = guests(called(&request)).collect();
            let system = Some(System { delays_shutdown: true, ..System::default() });
            let snapshot = WatchResponse { host: Some(facts()), system, instances, ..WatchResponse::default() };
            let heartbeats = stream::repeat(()).then(|()| tokio::time::sleep(HEARTBEAT).map(|()| WatchResponse::default()));
            Ok(stream::iter([snapshot]).chain(heartbeats).map(Ok).boxed().into())
        }

        async fn describe(&self, request: Request<DescribeRequest>) -> Reply<Self::DescribeStream> {
            let guests = guests(called(&request)).map(|guest| Needs { instance: Some(guest), ..Needs::default() });
            Ok(stream::iter([Ok(DescribeResponse { guests: guests.collect() })]).boxed().into())
        }

        async fn check(&self, request: Request<CheckRequest>) -> Reply<CheckResponse> {
            let welcome = |needs: Needs| Verdict { instance_id: needs.instance.unwrap().id, ..Verdict::default() };
            Ok(CheckResponse { verdicts: request.into_inner().guests.into_iter().map(welcome).collect() }.into())
        }
    }
}
