//! What is known of Nova, which sends no events. All the moves from one host share each request for news.

pub mod census;
pub mod gate;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_api::kvm::Migration;
use drover_fleet::HostView;
use drover_fleet::schedule::Limits;
use drover_openstack::nova::{ComputeService, Move, Nova, Server};
use drover_openstack::{Login, LoginFlags, Recent, Result};
use drover_rpc::v1::Departure;
use drover_runtime::Runtime;
use parking_lot::Mutex;

/// How old the news of a host's migrations may be.
pub const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// For each move that may be in flight. A straggler that is not among its host's newest is asked for by itself.
const MOVES_POLLED: usize = 8;
const SERVICES_KEPT: Duration = Duration::from_secs(10);
/// Between the clocks of a host and of this controller.
const CLOCK_SKEW_MS: i64 = 2000;

pub struct Cloud {
    login: Login,
    services: Recent<Vec<ComputeService>>,
    /// By Nova's name, for as long as the host is closed or has a move.
    hosts: Mutex<HashMap<String, Arc<Answers>>>,
    /// Held from reading a service to writing it.
    gate: tokio::sync::Mutex<()>,
    /// The UID of the Migration whose turn it is in each server group.
    pub turns: Mutex<HashMap<String, String>>,
}

#[derive(Default)]
struct Answers {
    servers: Recent<Vec<Server>>,
    moves: Recent<Vec<Move>>,
}

/// One host, as Nova sees it.
pub struct Compute<'a> {
    pub cloud: &'a Cloud,
    pub host: String,
    answers: Arc<Answers>,
}

impl Cloud {
    pub fn new(runtime: &Runtime, flags: LoginFlags) -> Option<Self> {
        let login = flags.login(runtime.metrics.call_recorder("openstack"))?;
        let (services, hosts, gate, turns) = Default::default();
        Some(Self { login, services, hosts, gate, turns })
    }

    pub async fn nova(&self) -> Result<Nova> {
        self.login.nova().await
    }

    pub fn compute(&self, host: &str) -> Compute<'_> {
        Compute { cloud: self, host: host.into(), answers: self.hosts.lock().entry(host.into()).or_default().clone() }
    }
}

impl Compute<'_> {
    pub async fn service(&self) -> Result<Option<ComputeService>> {
        let all = self.cloud.services.get(SERVICES_KEPT, self.cloud.nova().await?.compute_services(None)).await?;
        all.iter().find(|service| service.host == self.host).map(|service| service.require_cell().cloned()).transpose()
    }

    pub async fn servers(&self, max_age: Duration) -> Result<Arc<Vec<Server>>> {
        self.answers.servers.get(max_age, self.cloud.nova().await?.servers_on(&self.host)).await
    }

    /// Takes in what a move has learnt of its server, so that the costly list need not be read after each one.
    pub async fn note(&self, id: &str, server: Option<&Server>) {
        let here = server.filter(|server| server.host.as_ref() == Some(&self.host));
        let replace = |servers: &mut Vec<Server>| {
            servers.retain(|server| server.id != id);
            servers.extend(here.cloned());
        };
        self.answers.servers.amend(replace).await;
    }

    pub async fn moves(&self, limits: &Limits) -> Result<Arc<Vec<Move>>> {
        let count = limits.per_source.saturating_mul(MOVES_POLLED).min(1000);
        self.answers.moves.get(POLL_INTERVAL, self.cloud.nova().await?.moves_at(&self.host, count)).await
    }
}

/// Whether libvirt's job is the one that Nova began for this Migration.
pub fn is_job_of(migration: &Migration, departure: &Departure) -> bool {
    let Some(status) = migration.status.as_ref().filter(|status| status.nova.is_some()) else { return false };
    let (began, created) = (departure.started_unix_ms, migration.metadata.creation_timestamp.as_ref());
    departure.destination.is_empty()
        && migration.instance() == Some(&departure.instance_id)
        && created.is_some_and(|created| began >= created.0.as_millisecond() - CLOCK_SKEW_MS)
        && status.finished.as_ref().is_none_or(|finished| began <= finished.0.as_millisecond() + CLOCK_SKEW_MS)
}

/// libvirt's job for a move of Nova's, which the source's agent only watches.
pub fn job_of<'a>(migration: &Migration, view: &'a HostView) -> Option<&'a Departure> {
    view.departures.values().filter(|it| is_job_of(migration, it)).max_by_key(|it| it.started_unix_ms)
}
