//! One look at one VM. It finds the first thing that is not as it should be, and asks for that.

use std::collections::HashSet;

use drover_api::machines::machine::{Firmware, ResolvedDisk};
use drover_api::machines::{Image, MachineStatus};
use drover_runtime::Problem;
use jiff::Timestamp;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};

use super::api::{Api, Params, params};
use super::config::{self, Config, SEED_SLOT, SET_ASIDE_NAME};
use crate::backend::{Job, Power, Sighting, State, digest};
use crate::blueprint::invalid;
use crate::context::Result;

pub enum Step {
    /// What Proxmox answered to a change: a task's ID, or null if it is done.
    Asked(Value),
    Done(Sighting),
}

pub struct Vm<'a> {
    pub api: &'a Api,
    pub job: &'a Job<'a>,
    pub node: &'a str,
    pub id: &'a str,
    pub import_storage: &'a str,
    /// The changes of this pass so far.
    pub asked: &'a Mutex<HashSet<Params>>,
}

impl Vm<'_> {
    async fn call(&self, method: Method, path: &[&str], params: &Params) -> Result<Value> {
        self.api.call(method, &[&["nodes", self.node, "qemu", self.id], path].concat(), params).await
    }

    pub async fn config(&self) -> Result<Config> {
        self.call(Method::GET, &["config"], &Params::new()).await.map(Config)
    }

    pub fn is_ours(&self, config: &Config) -> bool {
        config.first_line() == config::marker(self.job, self.id)
    }

    fn description(&self, last_line: &str) -> (String, String) {
        let (marker, own) = (config::marker(self.job, self.id), self.job.machine.spec.description.as_deref());
        ("description".into(), format!("{marker}\n\n{}\n\n{last_line}", own.unwrap_or_default()))
    }

    fn is_repeat(&self, request: &Params) -> bool {
        !self.asked.lock().insert(request.clone())
    }

    /// Refused if the configuration has changed since it was read.
    async fn set(&self, config: &Config, mut changes: Params) -> Result<Step> {
        if self.is_repeat(&changes) {
            let keys: Vec<_> = changes.into_iter().map(|(key, _)| key).collect();
            return Err(Problem::new(
                "ProviderRefused",
                format!("Proxmox takes {}, but does not keep it", keys.join(", ")),
            ));
        }
        changes.push(("digest".into(), config.text("digest").into()));
        self.call(Method::POST, &["config"], &changes).await.map(Step::Asked)
    }

    /// With no disk or interface of its own yet, so that each of those is a step that can be repeated.
    pub async fn create(&self, resources: &[Value]) -> Result<Step> {
        let blueprint = self.job.blueprint;
        let mut fields = params([
            ("name", &drover_api::naming::stem(&blueprint.name)),
            ("description", &config::marker(self.job, self.id)),
        ]);
        let Some((disk, template)) = blueprint.disks.iter().find_map(|disk| Some((disk, disk.template.as_ref()?)))
        else {
            fields.extend(params([
                ("vmid", &self.id),
                ("scsihw", &"virtio-scsi-single"),
                ("cpu", &"x86-64-v2-AES"),
                ("serial0", &"socket"),
            ]));
            return self.api.call(Method::POST, &["nodes", self.node, "qemu"], &fields).await.map(Step::Asked);
        };
        // A VM that is not a template may be anybody's.
        let source = resources
            .iter()
            .find(|it| super::id_of(it).as_ref() == Some(template) && it["template"] == 1)
            .and_then(|it| it["node"].as_str());
        let source =
            source.ok_or_else(|| Problem::new("ImageNotFound", format!("Proxmox has no template {template}")))?;
        fields.extend(params([("newid", &self.id), ("full", &1), ("storage", &disk.storage)]));
        fields.extend((source != self.node).then(|| ("target".into(), self.node.into())));
        self.api.call(Method::POST, &["nodes", source, "qemu", template, "clone"], &fields).await.map(Step::Asked)
    }

    fn volume(&self, file: &str) -> String {
        format!("{}:import/{file}", self.import_storage)
    }

    async fn imports(&self) -> Result<Vec<String>> {
        let all = self
            .api
            .call(
                Method::GET,
                &["nodes", self.node, "storage", self.import_storage, "content"],
                &params([("content", &"import")]),
            )
            .await?;
        Ok(all.as_array().into_iter().flatten().filter_map(|it| it["volid"].as_str()).map(str::to_owned).collect())
    }

    async fn add_disk(&self, config: &Config, disk: &ResolvedDisk, status: &MachineStatus) -> Result<Step> {
        if status.disk_bytes.contains_key(&disk.name) {
            return Err(Problem::new(
                "DiskMissing",
                format!("No disk has the serial {}, and one that has held data is never made anew", disk.name),
            ));
        } else if disk.template.is_some() {
            let slot = config
                .boot_slot()
                .filter(|_| status.disk_bytes.is_empty())
                .ok_or_else(|| invalid("A template's disk can only be a new Machine's"))?;
            let kept: Vec<_> = config.text(slot).split(',').filter(|part| !part.starts_with("serial=")).collect();
            return self.set(config, vec![(slot.into(), format!("{},serial={}", kept.join(","), disk.name))]).await;
        }
        let mut source = None;
        if let Some(Image { url, sha256 }) = &disk.image {
            // Proxmox takes the format from the name.
            let file = format!(
                "drover-{}.{}",
                digest(&json!(disk.image)),
                if url.split(['?', '#']).next().and_then(|path| path.rsplit('.').next()) == Some("raw") {
                    "raw"
                } else {
                    "qcow2"
                }
            );
            if !self.imports().await?.contains(&self.volume(&file)) {
                let mut fields = params([("content", &"import"), ("filename", &file), ("url", url)]);
                fields.extend(
                    sha256.iter().flat_map(|sum| params([("checksum", sum), ("checksum-algorithm", &"sha256")])),
                );
                return self
                    .api
                    .call(Method::POST, &["nodes", self.node, "storage", self.import_storage, "download-url"], &fields)
                    .await
                    .map(Step::Asked);
            }
            source = Some(self.volume(&file));
        }
        let slot = config.free_slot().ok_or_else(|| invalid("The VM has no free slot for a disk"))?;
        self.set(config, vec![(slot, config::new_disk(disk, source.as_deref()))]).await
    }

    async fn disks(&self, config: &Config, status: &mut MachineStatus) -> Result<Option<Step>> {
        let blueprint = self.job.blueprint;
        // The template's first, since it is found as the disk that the VM boots from.
        let missing = blueprint
            .disks
            .iter()
            .filter(|disk| config.slot_of(&disk.name).is_none())
            .min_by_key(|disk| disk.template.is_none());
        if let Some(disk) = missing {
            return self.add_disk(config, disk, status).await.map(Some);
        }
        for (disk, slot) in blueprint.disks.iter().filter_map(|disk| Some((disk, config.slot_of(&disk.name)?))) {
            if disk.bytes > config.bytes(slot) {
                let size = format!("{}M", disk.bytes.div_ceil(1 << 20));
                return self
                    .call(Method::PUT, &["resize"], &params([("disk", &slot), ("size", &size)]))
                    .await
                    .map(|it| Some(Step::Asked(it)));
            }
        }
        // Proxmox keeps a detached disk, as unused, until the VM goes.
        if let Some(slot) = status
            .disk_bytes
            .keys()
            .filter(|name| !blueprint.disks.iter().any(|it| it.name == **name))
            .find_map(|name| config.slot_of(name))
        {
            return self.set(config, params([("delete", &slot)])).await.map(Some);
        }
        // Storages round sizes up, which must not make the size that was asked for look like shrinking.
        let size = |disk: &ResolvedDisk| {
            Some((
                disk.name.clone(),
                if disk.bytes > 0 { disk.bytes } else { config.bytes(config.slot_of(&disk.name)?) },
            ))
        };
        status.disk_bytes = blueprint.disks.iter().filter_map(size).collect();

        let extras = [
            ("efidisk0", blueprint.firmware != Firmware::Bios, "efitype=4m,pre-enrolled-keys=0"),
            ("tpmstate0", blueprint.firmware == Firmware::Tpm, "version=v2.0"),
        ];
        match extras.iter().find(|(slot, is_wanted, _)| *is_wanted && config.text(slot).is_empty()) {
            Some((slot, _, options)) => {
                self.set(config, params([(slot, &format!("{}:1,{options}", blueprint.storage))])).await.map(Some)
            }
            None => Ok(None),
        }
    }

    /// The API cannot store user data as a snippet. So the seed is uploaded and imported as a disk, which also
    /// follows the VM to other nodes and goes with it.
    async fn seed(&self, config: &Config, serial: &str) -> Result<Option<Step>> {
        let (Some(seed), false) = (self.job.seed, config.option(SEED_SLOT, "serial") == Some(serial)) else {
            return Ok(None);
        };
        if let Some(slot) = config.rival_seed().or((!config.text(SEED_SLOT).is_empty()).then_some(SEED_SLOT)) {
            return self.set(config, params([("delete", &slot), ("force", &1)])).await.map(Some);
        }
        let file = format!("drover-{}-{serial}.raw", self.job.id);
        if !self.imports().await?.contains(&self.volume(&file)) {
            let image = drover_rpc::seed::build(seed).map_err(|error| invalid(error.to_string()))?;
            return self.api.upload(self.node, self.import_storage, &file, image).await.map(|it| Some(Step::Asked(it)));
        }
        let disk = format!("{}:0,import-from={},ro=1,serial={serial}", self.job.blueprint.storage, self.volume(&file));
        self.set(config, params([(SEED_SLOT, &disk)])).await.map(Some)
    }

    /// An upload may hold secrets, and others may read the storage.
    async fn remove_upload(&self) -> Result<Option<Step>> {
        let ours = self.volume(&format!("drover-{}-", self.job.id));
        let Some(volume) = self.imports().await?.into_iter().find(|volume| volume.starts_with(&ours)) else {
            return Ok(None);
        };
        let path = ["nodes", self.node, "storage", self.import_storage, "content", &volume];
        self.api.call(Method::DELETE, &path, &Params::new()).await.map(|it| Some(Step::Asked(it)))
    }

    async fn state(&self) -> Result<State> {
        let now = self.call(Method::GET, &["status", "current"], &Params::new()).await?;
        match (now["status"].as_str(), now["qmpstatus"].as_str()) {
            (Some("stopped"), _) => Ok(State::Stopped),
            (Some("running"), None | Some("running")) => Ok(State::Running),
            (Some("running"), _) => Ok(State::Paused),
            _ => Err(Problem::new("ProviderUnavailable", "Proxmox does not say whether the VM runs")),
        }
    }

    /// Proxmox cuts the power by itself when the time is up.
    async fn stop(&self, state: State) -> Result<Step> {
        let (action, fields) = match self.job.power {
            Power::Off => ("stop", Params::new()),
            _ => ("shutdown", params([("timeout", &self.job.stop_timeout.as_secs().max(1)), ("forceStop", &1)])),
        };
        self.switch(action, &fields, state).await
    }

    /// Under Proxmox's HA the task ends when the request is queued, long before the state changes.
    async fn switch(&self, action: &str, fields: &Params, state: State) -> Result<Step> {
        if self.is_repeat(&params([("power", &action)])) {
            return Ok(Step::Done(Sighting::Present { state, needs_restart: false }));
        }
        self.call(Method::POST, &["status", action], fields).await.map(Step::Asked)
    }

    pub async fn converge(&self, config: &Config, status: &mut MachineStatus) -> Result<Step> {
        let (job, state) = (self.job, self.state().await?);
        if job.power != Power::On && state != State::Stopped {
            return self.stop(state).await;
        }
        // The links first and alone, so that a guest cannot keep one by asking for something that fails.
        let lacking =
            |wanted: Params| -> Params { wanted.into_iter().filter(|(key, it)| !config.has(key, it)).collect() };
        let (mut links, surplus) = (lacking(config::interfaces(job)), config::surplus_interfaces(job, config));
        links.extend((!surplus.is_empty()).then(|| ("delete".into(), surplus.join(","))));
        let mut settings = lacking(config::settings(job, config));
        let revision = format!("Revision {}.", digest(&json!(job.machine.spec.description)));
        settings.extend((config.last_line() != revision).then(|| self.description(&revision)));
        if let Some(changes) = [links, settings].into_iter().find(|changes| !changes.is_empty()) {
            return self.set(config, changes).await;
        } else if let Some(step) = self.disks(config, status).await? {
            return Ok(step);
        }

        let serial = format!("seed-{}", digest(&json!(job.seed)));
        if state == State::Stopped {
            if let Some(step) = self.seed(config, &serial).await? {
                return Ok(step);
            } else if let Some(step) = self.remove_upload().await? {
                return Ok(step);
            } else if job.power == Power::On {
                return self.switch("start", &Params::new(), state).await;
            }
            return Ok(Step::Done(Sighting::Present { state, needs_restart: false }));
        }
        let pending = self.call(Method::GET, &["pending"], &Params::new()).await?;
        let is_pending =
            pending.as_array().into_iter().flatten().any(|it| it.get("pending").or(it.get("delete")).is_some());
        let needs_restart = is_pending || (job.seed.is_some() && config.option(SEED_SLOT, "serial") != Some(&serial));
        Ok(Step::Done(Sighting::Present { state, needs_restart }))
    }

    /// Leaves it stopped, for `graveyard` to find.
    pub async fn set_aside(&self, config: &Config) -> Result<Step> {
        let (state, now) = (self.state().await?, Timestamp::now());
        if config.set_aside(self.id).is_some() {
            return Ok(Step::Done(Sighting::Absent));
        } else if state != State::Stopped {
            return self.stop(state).await;
        }
        // A storage that is wrong or down has no upload of ours that we could remove.
        if let Ok(Some(step)) = self.remove_upload().await {
            return Ok(step);
        }
        let name = format!("{SET_ASIDE_NAME}{}", now.as_second());
        self.set(config, vec![("name".into(), name), self.description(&config::epitaph(now))]).await
    }
}
