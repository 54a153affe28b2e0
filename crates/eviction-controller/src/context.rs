//! What the reconcilers share, and the questions that more than one of them asks of it.

use std::collections::HashMap;
use std::sync::Arc;

use drover_api::kvm::hypervisor::{READY, TERMINATING};
use drover_api::kvm::migration::{Operation, SUCCEEDED};
use drover_api::kvm::{Eviction, Hypervisor, HypervisorStatus, Migration};
use drover_api::naming::POOL_LABEL;
use drover_fleet::{Fleet, HostView, Leader};
use drover_openstack::LoginFlags;
use drover_rpc::credentials::Credentials;
use drover_rpc::room::Room;
use drover_runtime::{Cache, Runtime, Settings, Term};
use futures::StreamExt;
use kube::ResourceExt;

use crate::metrics::MoveMetrics;
use crate::nova::{Cloud, Compute};
use crate::pacer::Sources;
use crate::settings::Tunables;

pub struct Watches {
    hypervisors: Cache<Hypervisor>,
    evictions: Cache<Eviction>,
    migrations: Cache<Migration>,
    settings: Arc<Settings<Tunables>>,
}

impl Watches {
    pub async fn fill(runtime: &Runtime) -> Self {
        let (client, scope) = (&runtime.client, &runtime.scope);
        let (hypervisors, evictions, migrations, settings) = tokio::join!(
            Cache::cluster(client, scope.watch(), drop_inventory),
            Cache::cluster(client, scope.watch(), |_| {}),
            Cache::cluster(client, scope.watch(), |_| {}),
            Settings::watch(runtime, None),
        );
        Self { hypervisors, evictions, migrations, settings }
    }
}

/// The agents tell us that directly, and sooner.
fn drop_inventory(hypervisor: &mut Hypervisor) {
    hypervisor.status = hypervisor.status.take().map(|status| HypervisorStatus {
        instances: Vec::new(),
        shared_disks: Vec::new(),
        domain_capabilities: None,
        ..status
    });
}

pub struct Context {
    pub runtime: Runtime,
    pub hypervisors: Cache<Hypervisor>,
    pub evictions: Cache<Eviction>,
    pub migrations: Cache<Migration>,
    pub settings: Arc<Settings<Tunables>>,
    pub fleet: Fleet,
    pub cloud: Option<Cloud>,
    pub sources: Sources,
    pub metrics: MoveMetrics,
    /// Held from counting room and traffic until the Migrations that use them exist, so that drains share one view.
    pub planning: tokio::sync::Mutex<()>,
}

impl Context {
    pub fn new(
        runtime: Runtime,
        watches: Watches,
        credentials: Credentials,
        openstack: LoginFlags,
        term: Term,
    ) -> Self {
        let Watches { hypervisors, evictions, migrations, settings } = watches;
        let leader = Leader { controller: runtime.controller, term: term.0 };
        let fleet = Fleet::new(credentials, leader, Arc::new(runtime.metrics.call_recorder("agent")));
        let metrics = MoveMetrics::register(&runtime.metrics, &evictions, &migrations);
        let cloud = Cloud::new(&runtime, openstack);
        let (sources, planning) = Default::default();
        let context =
            Self { runtime, hypervisors, evictions, migrations, settings, fleet, cloud, sources, metrics, planning };
        // Before any reconciler runs, so that a host which has not answered yet is not taken for an unknown one.
        context.hypervisors.all().iter().for_each(|hypervisor| context.follow(&hypervisor.name_any()));
        context
    }

    pub async fn follow_hypervisors(&self) {
        self.hypervisors.changes().for_each(async |hypervisor| self.follow(&hypervisor.name_any())).await;
    }

    fn follow(&self, host: &str) {
        let hypervisor = self.hypervisors.get(host);
        self.fleet.set_address(host, hypervisor.as_deref().and_then(Hypervisor::agent_address));
        if hypervisor.is_none() {
            self.sources.forget(host);
        }
    }

    /// The host in Nova, if it is Nova's and we have a login.
    pub fn compute(&self, host: &str) -> Option<Compute<'_>> {
        Some(self.cloud.as_ref()?.compute(self.hypervisors.get(host)?.nova_host()?))
    }

    /// The Hypervisor that Nova calls `service_host`.
    pub fn host_in_nova(&self, service_host: &str) -> Option<String> {
        self.hypervisors.filter(|it| it.nova_host() == Some(service_host)).first().map(|it| it.name_any())
    }

    /// How many moves that drains began keep `host` closed.
    pub fn drain_moves(&self, host: &str) -> usize {
        let counts = |migration: &Migration| {
            // One that is over but for a silent host may wait for ever.
            let reason = migration.status.as_ref().and_then(|status| status.conditions.reason(SUCCEEDED));
            let is_stranded =
                migration.operation() == Operation::Finishing && reason != Some(crate::migration::IN_PROGRESS);
            migration.is_active() && !is_stranded && migration.eviction().is_some() && migration.origin() == Some(host)
        };
        self.migrations.filter(counts).len()
    }

    pub fn is_closed(&self, host: &str) -> bool {
        // Maintenance counts before its Eviction exists.
        self.hypervisors.get(host).is_some_and(|it| it.spec.draining_mode().is_some() || it.is_in_ha_maintenance())
            || !self.evictions.filter(|eviction| eviction.closes(host)).is_empty()
    }

    /// The host's view if it may take guests from `origin`, and otherwise why not.
    pub fn destination(&self, origin: &str, host: &str) -> Result<Arc<HostView>, String> {
        let hypervisor = self.hypervisors.get(host).ok_or("there is no such Hypervisor")?;
        let status = hypervisor.status.as_ref();
        if hypervisor.is_in_ha_maintenance() {
            return Err("it is in ha maintenance".into());
        }
        if self.is_closed(host) {
            return Err("it is closed by an Eviction".into());
        }
        if status.is_some_and(|status| status.conditions.is_true(TERMINATING)) {
            return Err("it is being terminated".into());
        }
        if pool(&hypervisor) != self.hypervisors.get(origin).as_deref().and_then(pool) {
            return Err("it is in another pool".into());
        }
        let view = self.fleet.live_view(host).map_err(|error| error.to_string())?;
        // Nova would not count a guest that it does not know, and would overbook the host.
        if status.is_some_and(|status| status.service_id.is_some())
            || view.instances.iter().any(|instance| instance.nova)
        {
            return Err("it belongs to Nova".into());
        }
        Ok(view)
    }

    pub fn awaits_reboot(&self, host: &str) -> bool {
        self.hypervisors.get(host).is_some_and(|hypervisor| hypervisor.awaits_reboot())
    }

    /// During a rolling update, the hosts of Nova's that are done with it. Empty at any other time.
    pub fn updated_in_nova(&self, origin: &str) -> Vec<Arc<HostView>> {
        let own_pool = self.hypervisors.get(origin).as_deref().and_then(pool).cloned();
        let peers = self
            .hypervisors
            .filter(|it| it.nova_host().is_some() && it.name_any() != origin && pool(it) == own_pool.as_ref());
        if !peers.iter().any(|peer| peer.awaits_reboot()) {
            return Vec::new();
        }
        let is_open = |peer: &&Arc<Hypervisor>| peer.condition(READY).is_some_and(|ready| ready.status == "True");
        let updated = peers.iter().filter(is_open).filter(|peer| !peer.awaits_reboot());
        updated.filter_map(|peer| self.fleet.live_view(&peer.name_any()).ok()).collect()
    }

    /// Every host but `origin`, by name.
    pub fn destinations(&self, origin: &str) -> Vec<(String, Result<Arc<HostView>, String>)> {
        let mut names: Vec<_> = self
            .hypervisors
            .all()
            .iter()
            .map(|hypervisor| hypervisor.name_any())
            .filter(|name| name != origin)
            .collect();
        names.sort();
        names.into_iter().map(|name| (self.destination(origin, &name), name)).map(|(view, name)| (name, view)).collect()
    }

    /// What is left on each host, counting the moves that have been decided and have not reserved yet.
    pub fn rooms(&self, hosts: &[Arc<HostView>], active: &[Arc<Migration>]) -> Vec<Room> {
        let mut rooms: Vec<_> = hosts.iter().map(|view| Room::new(&view.host, view.occupants())).collect();
        let index: HashMap<_, _> = hosts.iter().enumerate().map(|(index, view)| (view.name.as_str(), index)).collect();
        for migration in active {
            if let Some(room) = migration.destination().and_then(|host| index.get(host))
                && let Some(origin) = migration.origin().and_then(|host| self.fleet.view(host))
                && let Some(guest) = migration.instance().and_then(|id| origin.instance(id))
            {
                rooms[*room].take(guest);
            }
        }
        rooms
    }
}

pub fn pool(hypervisor: &Hypervisor) -> Option<&String> {
    hypervisor.labels().get(POOL_LABEL).or_else(|| hypervisor.status.as_ref()?.pool.as_ref())
}
