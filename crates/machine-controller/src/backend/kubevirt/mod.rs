//! Machines as KubeVirt's VirtualMachines, in this cluster or another.

mod found;
mod manifests;
mod site;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use drover_api::machines::defaults::KubevirtConfig;
use drover_api::machines::machine::Blueprint;
use drover_api::machines::provider::{MachineProviderSpec, StorageClass};
use drover_api::machines::{Machine, MachineProvider, MachineStatus};
use drover_runtime::{Cache, Egress, Problem, key, key_in, secret_value};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::{self, BoxStream};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions};
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::found::Found;
use self::manifests::{ID_LABEL, POD_NETWORK, SET_ASIDE_LABEL};
use self::site::{INSTANCE, Site, VM, Version, call, machine_of};
use super::defaults::{config_of, with_storage};
use super::{Backend, Deleted, Job, Sighting, digest};
use crate::blueprint::invalid;
use crate::context::{Context, Result};

/// On a VM that is set aside: the size of each disk.
const DISKS_ANNOTATION: &str = "vitistack.io/disks";
/// A digest of all that was last written for a VM.
const APPLIED_ANNOTATION: &str = "vitistack.io/applied";

pub struct KubeVirt<'a> {
    context: &'a Context,
    pub configs: Cache<KubevirtConfig>,
    egress: Egress,
    /// By the provider's key.
    sites: Mutex<HashMap<String, Arc<Site>>>,
    news: (UnboundedSender<String>, Mutex<Option<UnboundedReceiver<String>>>),
}

impl<'a> KubeVirt<'a> {
    pub fn new(context: &'a Context, configs: Cache<KubevirtConfig>, egress: Egress) -> Self {
        let (sender, receiver) = unbounded();
        Self { context, configs, egress, sites: Mutex::default(), news: (sender, Some(receiver).into()) }
    }

    pub fn news(&self) -> BoxStream<'static, String> {
        stream::iter(self.news.1.lock().take()).flatten().boxed()
    }

    async fn site(&self, provider: &MachineProvider) -> Result<Arc<Site>> {
        let secret = match provider.spec.authentication {
            Some(_) => Some(self.context.login(provider, "kubeconfig").await?),
            None => None,
        };
        let login = secret.as_ref().and_then(|secret| secret.resource_version());
        let version = Version { login, namespace: self.default_namespace(provider) };
        if let Some(site) = self.sites.lock().get(&key(provider)).filter(|site| site.version == version) {
            return Ok(site.clone());
        }
        let client = match &secret {
            Some(secret) => {
                let kubeconfig = secret_value(secret, "kubeconfig")
                    .ok_or_else(|| invalid("The provider's Secret has no kubeconfig"))?;
                self.context
                    .runtime
                    .remote_client(kubeconfig, self.egress)
                    .await
                    .map_err(|error| invalid(error.to_string()))?
            }
            None => self.context.runtime.client.clone(),
        };
        let (site, mut sites) = (Arc::new(Site::new(client, version, self.news.0.clone())), self.sites.lock());
        sites.retain(|name, _| self.context.providers.get(name).is_some());
        sites.insert(key(provider), site.clone());
        Ok(site)
    }

    fn default_namespace(&self, provider: &MachineProvider) -> Option<String> {
        config_of(&self.configs, provider)?.spec.default_namespace.clone()
    }

    async fn find(&self, job: &Job<'_>, id: &str) -> Result<Found> {
        let (site, (namespace, name)) = (self.site(job.provider).await?, id.split_once('/').unwrap_or_default());
        let vm = site.get(VM, namespace, name).await?;
        Ok(Found { site, namespace: namespace.into(), name: name.into(), vm })
    }
}

fn is_ours(job: &Job, vm: &DynamicObject) -> bool {
    vm.labels().get(ID_LABEL).is_some_and(|id| id == job.id)
}

#[async_trait]
impl Backend for KubeVirt<'_> {
    fn features(&self) -> &'static [&'static str] {
        &["uefi", "tpm", "anti-affinity"]
    }

    fn idle_fields(&self, spec: &MachineProviderSpec) -> Vec<&'static str> {
        super::libvirt_fields(spec).into_iter().chain(spec.endpoint.as_ref().map(|_| "endpoint")).collect()
    }

    fn complete(&self, provider: &MachineProvider) -> MachineProviderSpec {
        let mut spec = with_storage(
            provider,
            config_of(&self.configs, provider).and_then(|it| it.spec.default_storage_class.clone()),
        );
        // No name is the cluster's default class.
        if spec.storage.available_storage.is_empty() {
            spec.storage.available_storage.push(StorageClass::default());
        }
        spec
    }

    fn refusal(&self, machine: &Machine, blueprint: &Blueprint) -> Option<String> {
        let (disks, on_pods) = (&blueprint.disks, || blueprint.interfaces.iter().filter(|it| it.bridge == POD_NETWORK));
        let refusals = [
            ("metaData", machine.spec.meta_data.is_some()),
            ("a disk without a size", disks.iter().any(|disk| disk.bytes == 0)),
            (
                "checking an image's sha256",
                disks.iter().any(|disk| disk.image.as_ref().is_some_and(|image| image.sha256.is_some())),
            ),
            (
                "a template that is not namespace/name",
                disks.iter().any(|disk| disk.template.as_ref().is_some_and(|it| !it.contains('/'))),
            ),
            (
                "a VLAN, a fixed address or a second interface on the pod network",
                on_pods().count() > 1 || on_pods().any(|it| it.vlan != 0 || it.ipv4.is_some()),
            ),
        ];
        super::needs_libvirt(machine)
            .or(refusals.into_iter().find_map(|(what, applies)| applies.then_some(what)))
            .map(str::to_owned)
    }

    async fn health(&self, provider: &MachineProvider) -> Result<Option<String>> {
        let (site, namespace) =
            (self.site(provider).await?, self.default_namespace(provider).unwrap_or("default".into()));
        match call(site.api(VM, &namespace).list_metadata(&ListParams::default().limit(1))).await {
            Err(problem) if problem.message.contains("404") || problem.message.contains("could not find") => {
                Err(Problem::new("ProviderUnavailable", "KubeVirt is not installed in its cluster"))
            }
            listed => listed.map(|_| site.trouble()),
        }
    }

    async fn converge(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        let place = || {
            key_in(
                &self.default_namespace(job.provider).or(job.machine.namespace()).unwrap_or_default(),
                &manifests::name(job),
            )
        };
        let id = status.provider_id.get_or_insert_with(place).clone();
        if !job.is_stored(status) {
            return Ok(Sighting::Unrecorded);
        }
        let found = self.find(job, &id).await?;
        let (api, mut wanted) = (found.site.api(VM, &found.namespace), manifests::virtual_machine(job, &found.name));
        let strictly = PatchParams::default().validation_strict();
        let mut vm = match found.vm.clone() {
            Some(vm) if is_ours(job, &vm) => vm,
            Some(_) => {
                return Err(Problem::new(
                    "NotOurs",
                    format!("The VirtualMachine {id} is not this Machine's, and is left alone"),
                ));
            }
            None if status.created => return Ok(Sighting::Absent),
            None => {
                // Halted until its seed and its NetworkPolicy are there. A null means nothing in a new object.
                let mut new = json!({"apiVersion": "kubevirt.io/v1", "kind": VM, "metadata": wanted["metadata"], "spec": wanted["spec"]});
                new["spec"]["runStrategy"] = "Halted".into();
                let new = serde_json::from_value(without_nulls(new)).map_err(|error| invalid(error.to_string()))?;
                call(api.create(&PostParams::default(), &new)).await?
            }
        };
        status.created = true;
        let applied = digest(&json!([wanted, job.seed]));
        if vm.annotations().get(APPLIED_ANNOTATION) != Some(&applied)
            || vm.data["spec"]["runStrategy"] != wanted["spec"]["runStrategy"]
        {
            found.furnish(job, &vm).await?;
            (wanted["metadata"]["annotations"][APPLIED_ANNOTATION], wanted["metadata"]["resourceVersion"]) =
                (applied.into(), vm.resource_version().into());
            vm = call(api.patch(&found.name, &strictly, &Patch::Merge(wanted))).await?;
        }
        // Last, so that a disk which cannot grow does not keep a guest running, or on a network.
        found.grow(job, status).await?;
        found.sight(job, &vm.data["status"], status).await
    }

    async fn remove(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting> {
        let Some(id) = &status.provider_id else { return Ok(Sighting::Absent) };
        let found = self.find(job, id).await?;
        let Some(vm) = found.vm.as_ref().filter(|vm| is_ours(job, vm)) else { return Ok(Sighting::Absent) };
        if !vm.labels().contains_key(SET_ASIDE_LABEL) {
            let metadata = json!({
                "labels": {SET_ASIDE_LABEL: Timestamp::now().as_second().to_string()},
                "annotations": {APPLIED_ANNOTATION: null, DISKS_ANNOTATION: json!(status.disk_bytes).to_string()},
                "resourceVersion": vm.resource_version(),
            });
            let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"runStrategy": "Halted"}}));
            call(found.site.api(VM, &found.namespace).patch(&found.name, &PatchParams::default(), &patch)).await?;
        }
        // Its address is not free until it has stopped.
        let instance = found.site.get(INSTANCE, &found.namespace, &found.name).await?;
        Ok(instance.map_or(Sighting::Absent, |_| {
            Sighting::Waiting("Terminating", "KubeVirt is shutting the guest down".into())
        }))
    }

    async fn find_deleted(&self, machine: &Machine, provider: &MachineProvider) -> Result<Vec<Deleted>> {
        let deleted = |(vm, at): (DynamicObject, _)| {
            let status = MachineStatus {
                machine_id: vm.labels().get(ID_LABEL).cloned(),
                provider_id: Some(key_in(&vm.namespace()?, &vm.name_any())),
                created: true,
                disk_bytes: serde_json::from_str(vm.annotations().get(DISKS_ANNOTATION)?).ok()?,
                ..MachineStatus::default()
            };
            (machine_of(&vm) == Some(&key(machine))).then_some(Deleted { at, status })
        };
        Ok(self.site(provider).await?.set_aside().await?.into_iter().filter_map(deleted).collect())
    }

    async fn purge(&self, provider: &MachineProvider, before: Timestamp) -> Result<()> {
        let site = self.site(provider).await?;
        for (vm, _) in site.set_aside().await?.iter().filter(|(_, at)| *at <= before) {
            let unchanged = Preconditions { uid: vm.uid(), resource_version: vm.resource_version() };
            let api = site.api(VM, &vm.namespace().unwrap_or_default());
            call(api.delete(&vm.name_any(), &DeleteParams::default().preconditions(unchanged))).await?;
        }
        Ok(())
    }

    /// The watch tells of changes, but not of an outage.
    fn poll_interval(&self) -> Option<Duration> {
        Some(Duration::from_mins(5))
    }
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        other => other,
    }
}
