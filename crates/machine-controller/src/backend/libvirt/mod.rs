//! Machines on the fleet. Drains move their guests without asking, so each pass first finds out where one is.

mod guest;
mod images;
mod pass;
mod placement;
mod records;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use drover_api::kvm::{Hypervisor, Migration};
use drover_api::machines::machine::Blueprint;
use drover_api::machines::provider::{BridgeType, MachineProviderSpec, StorageClass};
use drover_api::machines::{Machine, MachineProvider, MachineStatus, READY};
use drover_fleet::placement::by_host;
use drover_fleet::{AgentError, Fleet, Leader};
use drover_rpc::credentials::Credentials;
use drover_rpc::v1::{FindSetAsideRequest, RemovedGuest};
use drover_runtime::{Cache, Namespaces, Problem, Runtime, Term, key, key_in};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;

use self::pass::{Memory, Pass};
use super::{Backend, Deleted, Job, Sighting};
use crate::context::{Context, Result};

const DEFAULT_FOLDER: &str = "/var/lib/libvirt/images/drover";

pub struct Watches {
    hypervisors: Cache<Hypervisor>,
    migrations: Cache<Migration>,
    records: records::Records,
}

impl Watches {
    pub async fn fill(runtime: &Runtime, namespaces: &Arc<Namespaces>) -> Self {
        let drop_inventory = |it: &mut Hypervisor| {
            it.status.iter_mut().for_each(|it| (it.instances, it.domain_capabilities) = (Vec::new(), None));
        };
        let (hypervisors, migrations, records) = tokio::join!(
            Cache::cluster(&runtime.client, runtime.scope.watch(), drop_inventory),
            Cache::cluster(&runtime.client, runtime.scope.watch(), |_| {}),
            records::Records::fill(namespaces),
        );
        Self { hypervisors, migrations, records }
    }
}

pub struct Libvirt<'a> {
    context: &'a Context,
    watches: Watches,
    fleet: Fleet,
    /// By the guest's ID.
    memory: Mutex<HashMap<String, Memory>>,
}

fn problem(error: AgentError) -> Problem {
    match error {
        AgentError::Unavailable(message) => Problem::new("HostUnavailable", message),
        AgentError::Refused(message) => Problem::new("HostRefused", message),
    }
}

impl<'a> Libvirt<'a> {
    pub fn new(context: &'a Context, watches: Watches, credentials: Credentials, term: Term) -> Self {
        let leader = Leader { controller: context.runtime.controller, term: term.0 };
        let fleet = Fleet::new(credentials, leader, Arc::new(context.runtime.metrics.call_recorder("agent")));
        let this = Self { context, watches, fleet, memory: Mutex::default() };
        // Before any reconciler runs, so that a host which has not answered yet is not taken for an unknown one.
        this.follow_all();
        this
    }

    /// With no libvirt provider there is nothing to hear, and a fleet's guests take much memory.
    fn follow(&self, host: &str) {
        let is_used = || self.context.providers.all().iter().any(|it| self.is_ours(it));
        let hypervisor = self.watches.hypervisors.get(host).filter(|_| is_used());
        self.fleet.set_address(host, hypervisor.as_deref().and_then(Hypervisor::agent_address));
    }

    fn follow_all(&self) {
        self.watches.hypervisors.all().iter().for_each(|hypervisor| self.follow(&hypervisor.name_any()));
    }

    fn is_ours(&self, provider: &MachineProvider) -> bool {
        provider.spec.type_ == drover_api::machines::provider::ProviderType::Libvirt
            && self.context.require_trusted(provider).is_ok()
    }

    pub async fn run(&self) {
        tokio::join!(
            self.watches.hypervisors.changes().for_each(async |hypervisor| self.follow(&hypervisor.name_any())),
            self.context.providers.changes().for_each(async |_| self.follow_all()),
            self.keep_images(),
            self.watches.records.run(self.context),
        );
    }

    pub fn news(&self) -> BoxStream<'_, String> {
        let ended = self.watches.migrations.changes().filter(|it| std::future::ready(!it.is_active()));
        let hosts = stream::select_all([
            self.fleet.changes().map(|change| (change.host, change.is_structural)).boxed(),
            self.watches.hypervisors.changes().map(|hypervisor| (hypervisor.name_any(), true)).boxed(),
            ended.map(|migration| (migration.destination().unwrap_or_default().into(), true)).boxed(),
        ]);
        let concerned = |changes: Vec<(String, bool)>| {
            let structural: std::collections::HashSet<_> = changes.iter().filter(|it| it.1).map(|it| &it.0).collect();
            let is_concerned = |status: &MachineStatus| match &status.host {
                Some(host) => {
                    structural.contains(host)
                        || (!status.conditions.is_true(READY) && changes.iter().any(|it| it.0 == *host))
                }
                None => false,
            };
            let mut keys: Vec<_> = self
                .context
                .machines
                .filter(|it| it.status.as_ref().is_some_and(is_concerned))
                .iter()
                .map(|it| key(&**it))
                .collect();
            for view in structural.into_iter().filter_map(|host| self.fleet.view(host)) {
                keys.extend(
                    view.instances.iter().filter_map(|it| it.owner.as_ref()).map(|it| key_in(&it.namespace, &it.name)),
                );
            }
            stream::iter(keys)
        };
        hosts.ready_chunks(1024).flat_map(concerned).boxed()
    }
}

#[async_trait]
impl Backend for Libvirt<'_> {
    fn features(&self) -> &'static [&'static str] {
        &["migration", "ha", "restore", "uefi", "tpm", "cdrom", "anti-affinity"]
    }

    fn idle_fields(&self, spec: &MachineProviderSpec) -> Vec<&'static str> {
        [spec.endpoint.as_ref().map(|_| "endpoint"), spec.authentication.as_ref().map(|_| "authentication")]
            .into_iter()
            .flatten()
            .collect()
    }

    fn complete(&self, provider: &MachineProvider) -> MachineProviderSpec {
        let mut spec = provider.spec.clone();
        if spec.storage.available_storage.is_empty() {
            spec.storage.available_storage.push(StorageClass {
                name: "default".into(),
                type_: None,
                path: Some(DEFAULT_FOLDER.into()),
            });
        }
        spec
    }

    fn refusal(&self, _: &Machine, blueprint: &Blueprint) -> Option<String> {
        let mut storages = blueprint.disks.iter().map(|disk| &disk.storage).chain([&blueprint.storage]);
        let tagged = blueprint.interfaces.iter().find(|it| it.vlan != 0 && it.bridge_type != BridgeType::Ovs);
        let refusals = [
            storages.find(|it| !it.starts_with('/')).map(|name| format!("the storage {name}, which has no path")),
            tagged.map(|it| format!("a VLAN on {}, which is not an Open vSwitch bridge", it.bridge)),
            blueprint
                .disks
                .iter()
                .any(|it| it.template.is_some() && it.image.is_none())
                .then(|| "a template; give an image".into()),
            (blueprint.disks.iter().filter(|disk| disk.cdrom).count() > 6).then(|| "more than six CD drives".into()),
        ];
        refusals.into_iter().flatten().next()
    }

    async fn health(&self, provider: &MachineProvider) -> Result<Option<String>> {
        let hosts = self.hosts_of(provider);
        let closed: Vec<_> =
            hosts.iter().filter_map(|it| Some((it.name_any(), self.require_open(it).err()?))).collect();
        let detail = by_host(closed.iter().map(|(host, why)| (&**host, &**why)));
        match closed.len() {
            _ if hosts.is_empty() => Err(Problem::new("NoHosts", "It selects no Hypervisor, or only Nova's")),
            0 => Ok(None),
            count if count < hosts.len() => Ok(Some(detail)),
            _ => Err(Problem::new("NoHosts", detail)),
        }
    }

    async fn find_deleted(&self, machine: &Machine, provider: &MachineProvider) -> Result<Vec<Deleted>> {
        let storages = self.complete(provider).storage.available_storage.into_iter().filter_map(|it| it.path);
        let folders = storages.chain(machine.spec.storage_path.clone()).collect();
        let request = &FindSetAsideRequest { owner: Some(guest::owner(machine, 0)), folders };
        let ask = async |host: Arc<Hypervisor>| {
            Ok((self.fleet.agent(&host.name_any())?.find_set_aside(request.clone()).await?, host))
        };
        let hosts = self.reach_of(provider).into_iter().filter(|host| !host.is_off());
        let mut answers = try_join_all(hosts.map(ask)).await.map_err(problem)?;
        // Of those that share the disks, the last is taken.
        answers.sort_by_key(|(_, host)| self.require_open(host).is_ok());
        let deleted = |guest: RemovedGuest, host: &Hypervisor| Deleted {
            at: Timestamp::from_second(guest.removed_unix_seconds).unwrap_or_default(),
            status: MachineStatus {
                machine_id: Some(guest.id),
                host: Some(host.name_any()),
                // Above any that a forgotten copy of the deleted guest can have.
                epoch: guest.removed_unix_seconds as u32,
                disk_bytes: guest.disk_bytes.into_iter().collect(),
                ..MachineStatus::default()
            },
        };
        Ok(answers.into_iter().flat_map(|(it, host)| it.guests.into_iter().map(move |it| deleted(it, &host))).collect())
    }

    async fn converge(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        Pass::new(self, job, status).converge().await
    }

    async fn remove(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        let sighting = Pass::new(self, job, status).remove().await?;
        if matches!(sighting, Sighting::Absent) {
            self.memory.lock().remove(job.id);
        }
        Ok(sighting)
    }
}
