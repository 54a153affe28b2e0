//! Machines on Proxmox VE. A VM's ID is stored before the VM is made, and its description proves that it is ours.

mod api;
mod config;
mod graveyard;
mod vm;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use drover_api::machines::defaults::{ProxmoxConfig, ProxmoxConfigSpec};
use drover_api::machines::machine::Blueprint;
use drover_api::machines::provider::{Bridge, MachineProviderSpec};
use drover_api::machines::{Machine, MachineProvider, MachineStatus};
use drover_api::naming::some_of;
use drover_runtime::{Cache, Egress, Problem, key};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::api::{Api, Params};
use self::vm::{Step, Vm};
use super::defaults::{config_of, with_storage};
use super::{Backend, Deleted, Job, Power, Sighting, State, digest};
use crate::context::{Context, Result};

/// A task that takes longer is left for the next pass.
const TASK_POLLS: [Duration; 4] =
    [Duration::from_millis(50), Duration::from_millis(150), Duration::from_millis(300), Duration::from_millis(500)];
/// More than the longest creation has, so that a change which never takes effect cannot hold a pass for ever.
const MAX_STEPS: usize = 100;
/// How long a VM that was as it should be is trusted to the shared list alone.
const REST: Duration = Duration::from_mins(5);

#[derive(Clone, Default)]
struct Memory {
    /// The VM ID that it has chosen, which its status may not say yet.
    id: Option<u64>,
    /// Likewise.
    node: Option<String>,
    task: Option<String>,
    /// A digest of the job, and when and how it was last found done.
    rest: Option<(String, Instant, State)>,
}

pub struct Proxmox<'a> {
    context: &'a Context,
    pub configs: Cache<ProxmoxConfig>,
    egress: Egress,
    /// By the provider's key, with a digest of what it was made from.
    apis: Mutex<HashMap<String, (String, Arc<Api>)>>,
    /// By the guest's UUID.
    memory: Mutex<HashMap<String, Memory>>,
}

fn id_of(resource: &Value) -> Option<String> {
    resource["vmid"].as_u64().map(|id| id.to_string())
}

fn nodes(resources: &[Value]) -> impl Iterator<Item = &Value> {
    resources.iter().filter(|it| it["type"] == "node")
}

impl<'a> Proxmox<'a> {
    pub fn new(context: &'a Context, configs: Cache<ProxmoxConfig>, egress: Egress) -> Self {
        Self { context, configs, egress, apis: Mutex::default(), memory: Mutex::default() }
    }

    fn defaults(&self, provider: &MachineProvider) -> ProxmoxConfigSpec {
        config_of(&self.configs, provider).map_or_default(|config| config.spec.clone())
    }

    fn remember<T>(&self, job: &Job, change: impl FnOnce(&mut Memory) -> T) -> T {
        change(self.memory.lock().entry(job.id.into()).or_default())
    }

    async fn api(&self, provider: &MachineProvider) -> Result<Arc<Api>> {
        let secret = self.context.login(provider, "token").await?;
        let (version, mut apis) =
            (digest(&json!([provider.spec.endpoint, secret.resource_version()])), self.apis.lock());
        if let Some((_, api)) = apis.get(&key(provider)).filter(|(known, _)| *known == version) {
            return Ok(api.clone());
        }
        let api = Arc::new(Api::new(provider, &secret, self.egress, self.context.runtime.metrics.clone())?);
        apis.retain(|name, _| self.context.providers.get(name).is_some());
        apis.insert(key(provider), (version, api.clone()));
        Ok(api)
    }

    /// Where it is made. Proxmox may move it later, also next to others of its group.
    fn place(&self, job: &Job<'_>, resources: &[Value]) -> Result<String> {
        let (wanted, group) = (self.defaults(job.provider).default_node, &job.machine.spec.anti_affinity_group);
        let mates = self.context.machines.filter(|it| {
            group.is_some()
                && (&it.spec.anti_affinity_group, &it.metadata.namespace) == (group, &job.machine.metadata.namespace)
                && it.uid() != job.machine.uid()
        });
        let mut memory = self.memory.lock();
        let node_of =
            |it: &MachineStatus| it.host.clone().or_else(|| memory.get(it.machine_id.as_ref()?)?.node.clone());
        let taken: Vec<_> = mates.iter().flat_map(|mate| &mate.status).filter_map(node_of).collect();
        // A template on a local storage can be cloned on its own node only.
        let template = job.blueprint.disks.iter().find_map(|disk| disk.template.clone());
        let source = resources.iter().find(|it| template.is_some() && id_of(it) == template).map(|it| &it["node"]);
        let is_wanted = |it: &Value| wanted.as_ref().is_none_or(|name| it["node"] == **name);
        let free = |it: &Value| it["maxmem"].as_i64().unwrap_or(0).saturating_sub(it["mem"].as_i64().unwrap_or(0));
        let usable = nodes(resources).filter(|it| {
            it["status"] == "online"
                && (is_wanted(it) || group.is_some())
                && !taken.iter().any(|node| it["node"] == **node)
        });
        let best = usable.max_by_key(|it| (is_wanted(it), source == Some(&it["node"]), free(it)));
        let node = best.and_then(|it| it["node"].as_str()).map(str::to_owned);
        memory.entry(job.id.into()).or_default().node.clone_from(&node);
        node.ok_or_else(|| Problem::new("Unschedulable", "No node that it may use is online and free of its group"))
    }

    /// Chooses an ID that is free now. Someone else may still be quicker.
    async fn choose(&self, api: &Api, job: &Job<'_>, status: &mut MachineStatus) -> Result<Step> {
        let resources = api.resources(true).await?;
        let first = api.get(&["cluster", "nextid"]).await?.to_string().trim_matches('"').parse::<u32>();
        let first = first.map_err(|_| Problem::new("ProviderUnavailable", "Proxmox's next ID is not a number"))?;
        let mut taken: HashSet<_> = resources.iter().filter_map(|it| it["vmid"].as_u64()).collect();
        for _ in 0..MAX_STEPS {
            let id = {
                let mut memory = self.memory.lock();
                taken.extend(memory.iter().filter(|(guest, _)| *guest != job.id).filter_map(|(_, it)| it.id));
                *memory
                    .entry(job.id.into())
                    .or_default()
                    .id
                    .insert((first.into()..u64::MAX).find(|id| !taken.contains(id)).unwrap_or(0))
            };
            if api.is_free(&id.to_string()).await? {
                status.provider_id = Some(id.to_string());
                return Ok(Step::Done(Sighting::Unrecorded));
            }
            taken.insert(id);
        }
        Err(Problem::new("ProviderUnavailable", "No free VM ID was found"))
    }

    async fn step(
        &self,
        api: &Api,
        job: &Job<'_>,
        asked: &Mutex<HashSet<Params>>,
        status: &mut MachineStatus,
    ) -> Result<Step> {
        let is_deleted = job.machine.metadata.deletion_timestamp.is_some();
        let Some(id) = &status.provider_id.clone() else {
            return if is_deleted { Ok(Step::Done(Sighting::Absent)) } else { self.choose(api, job, status).await };
        };
        let (resources, import_storage) =
            (api.resources(true).await?, &self.defaults(job.provider).import_storage.unwrap_or("local".into()));
        let Some(listed) = resources.iter().find(|it| id_of(it).as_ref() == Some(id)) else {
            return match api.is_free(id).await? {
                false => Err(Problem::new("ProviderRefused", format!("VM {id} exists, but the token may not see it"))),
                true if status.created || is_deleted => Ok(Step::Done(Sighting::Absent)),
                true => {
                    let node = &self.place(job, &resources)?;
                    Vm { api, job, node, id, import_storage, asked }.create(&resources).await
                }
            };
        };
        let vm = Vm { api, job, node: listed["node"].as_str().unwrap_or_default(), id, import_storage, asked };
        let config = if listed["type"] == "qemu" { vm.config().await? } else { config::Config(Value::Null) };
        // While a VM is being made or cloned, its configuration does not say whose it is.
        match config.text("lock") {
            "" => {}
            "migrate" if vm.is_ours(&config) => return Ok(Step::Done(Sighting::Moving)),
            // The guest runs on, and changes wait.
            "backup" | "snapshot" if vm.is_ours(&config) && status.created && !is_deleted => {
                return Ok(Step::Done(Sighting::Unrecorded));
            }
            lock => {
                return Ok(Step::Done(Sighting::Waiting("Locked", format!("Proxmox has locked VM {id} for {lock}"))));
            }
        }
        if !vm.is_ours(&config) {
            return match (is_deleted, status.created) {
                (true, _) => Ok(Step::Done(Sighting::Absent)),
                (false, true) => Err(Problem::new(
                    "NotOurs",
                    format!("VM {id} is no longer this Machine's by its description, and is left alone"),
                )),
                (false, false) => self.choose(api, job, status).await,
            };
        }
        (status.created, status.host) = (true, Some(vm.node.into()));
        if is_deleted { vm.set_aside(&config).await } else { vm.converge(&config, status).await }
    }

    /// Returns whether the Machine's task, if it has one, is over.
    async fn await_task(&self, api: &Api, job: &Job<'_>) -> Result<bool> {
        let Some(task) = self.remember(job, |memory| memory.task.clone()) else { return Ok(true) };
        for pause in TASK_POLLS {
            tokio::time::sleep(pause).await;
            // If it cannot be asked about, the VM's own state and lock must tell.
            if let Some(outcome) =
                api.outcome(&task).await.inspect_err(|_| self.remember(job, |memory| memory.task = None))?
            {
                self.remember(job, |memory| memory.task = None);
                return outcome.map(|()| true);
            }
        }
        Ok(false)
    }

    async fn drive(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        let (api, asked) = (self.api(job.provider).await?, Mutex::default());
        for _ in 0..MAX_STEPS {
            if !self.await_task(&api, job).await? {
                let is_stopping = job.power != Power::On && status.state.as_deref() == Some("running");
                let waiting = Sighting::Waiting("Creating", "Waiting for a task of Proxmox's".into());
                return Ok(if is_stopping {
                    Sighting::Present { state: State::Running, needs_restart: false }
                } else {
                    waiting
                });
            }
            match self.step(&api, job, &asked, status).await? {
                Step::Asked(answer) => self.remember(job, |memory| memory.task = answer.as_str().map(str::to_owned)),
                Step::Done(sighting) => return Ok(sighting),
            }
        }
        Err(Problem::new("ProviderRefused", "Proxmox takes each change, but the VM does not become as it should"))
    }
}

#[async_trait]
impl Backend for Proxmox<'_> {
    fn features(&self) -> &'static [&'static str] {
        &["migration", "uefi", "tpm", "anti-affinity"]
    }

    fn idle_fields(&self, spec: &MachineProviderSpec) -> Vec<&'static str> {
        super::libvirt_fields(spec)
    }

    fn complete(&self, provider: &MachineProvider) -> MachineProviderSpec {
        let defaults = self.defaults(provider);
        let mut spec = with_storage(provider, defaults.default_storage);
        if let Some(name) = defaults.default_bridge {
            let listed =
                spec.bridges.iter().position(|bridge| bridge.name == name).map(|index| spec.bridges.remove(index));
            spec.bridges.insert(0, listed.unwrap_or(Bridge { name, ..Bridge::default() }));
        }
        spec
    }

    fn refusal(&self, machine: &Machine, blueprint: &Blueprint) -> Option<String> {
        let is_odd = |name: &String| !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let refusals = [
            ("cpu.threads", blueprint.threads > 1),
            (
                "a disk's name of over 20 characters",
                blueprint.disks.iter().any(|disk| disk.name.len() > config::MAX_SERIAL_BYTES),
            ),
            (
                "a storage of that name",
                blueprint.disks.iter().map(|disk| &disk.storage).chain([&blueprint.storage]).any(is_odd),
            ),
        ];
        super::needs_libvirt(machine)
            .or(refusals.into_iter().find_map(|(what, applies)| applies.then_some(what)))
            .map(str::to_owned)
    }

    async fn health(&self, provider: &MachineProvider) -> Result<Option<String>> {
        let resources = self.api(provider).await?.resources(false).await?;
        let down: Vec<_> = nodes(&resources)
            .filter(|it| it["status"] != "online")
            .filter_map(|it| it["node"].as_str().map(str::to_owned))
            .collect();
        if down.len() == nodes(&resources).count() {
            return Err(Problem::new("ProviderUnavailable", "The token sees no node that is online"));
        }
        Ok((!down.is_empty()).then(|| format!("Not online: {}", some_of(&down))))
    }

    async fn find_deleted(&self, machine: &Machine, provider: &MachineProvider) -> Result<Vec<Deleted>> {
        graveyard::find(&*self.api(provider).await?, &key(machine)).await
    }

    async fn purge(&self, provider: &MachineProvider, before: Timestamp) -> Result<()> {
        graveyard::purge(&*self.api(provider).await?, before).await
    }

    async fn converge(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        if status.provider_id.is_some() && !job.is_stored(status) {
            return Ok(Sighting::Unrecorded);
        }
        // A VM at rest costs no call of its own.
        let question = digest(&json!([job.machine.metadata.generation, job.blueprint, job.seed]));
        if let Some((_, _, state)) = self
            .remember(job, |memory| memory.rest.clone())
            .filter(|(known, at, _)| *known == question && at.elapsed() < REST)
        {
            let is_same = |it: &Value| {
                id_of(it) == status.provider_id
                    && it["node"].as_str() == status.host.as_deref()
                    && it["status"] == format!("{state:?}").to_lowercase()
            };
            if self.api(job.provider).await?.resources(false).await?.iter().any(is_same) {
                return Ok(Sighting::Present { state, needs_restart: false });
            }
        }
        let sighting = self.drive(job, status).await;
        let rest = match sighting {
            Ok(Sighting::Present { state, needs_restart: false })
                if (state == State::Running) == (job.power == Power::On) =>
            {
                Some((question, Instant::now(), state))
            }
            _ => None,
        };
        self.remember(job, |memory| memory.rest = rest);
        sighting
    }

    async fn remove(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        let sighting = if status.provider_id.is_some() { self.drive(job, status).await? } else { Sighting::Absent };
        if matches!(sighting, Sighting::Absent) {
            self.memory.lock().remove(job.id);
        }
        Ok(sighting)
    }

    fn poll_interval(&self) -> Option<Duration> {
        Some(Duration::from_secs(10))
    }
}
