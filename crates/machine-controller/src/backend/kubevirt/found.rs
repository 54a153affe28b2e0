//! What belongs to one VirtualMachine: its Secrets, its NetworkPolicy, its claims and its status.

use std::sync::Arc;

use drover_api::machines::MachineStatus;
use drover_api::naming::MANAGED_BY;
use drover_api::units;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::manifests;
use super::site::{INSTANCE, Site, VM, call};
use crate::backend::{Job, Power, Sighting, State};
use crate::context::Result;

/// What CDI adds to a claim for a filesystem's own needs, by default.
const OVERHEAD_PERCENT: u64 = 6;

/// A Machine's VM, where it is or would be.
pub struct Found {
    pub site: Arc<Site>,
    pub namespace: String,
    pub name: String,
    pub vm: Option<DynamicObject>,
}

impl Found {
    /// What goes with the VM, and is deleted with it.
    pub async fn furnish(&self, job: &Job<'_>, vm: &DynamicObject) -> Result<()> {
        let (client, params) = (&self.site.client, PatchParams::apply(MANAGED_BY).force());
        let owner = json!({"apiVersion": "kubevirt.io/v1", "kind": VM, "name": self.name, "uid": vm.uid()});
        let metadata = |name: &str| json!({"name": name, "ownerReferences": [owner]});
        let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(&self.name), "spec": manifests::network_policy(job)});
        call(Api::<NetworkPolicy>::namespaced(client.clone(), &self.namespace).patch(
            &self.name,
            &params,
            &Patch::Apply(policy),
        ))
        .await?;
        for (name, data) in job.seed.map(|seed| manifests::secrets(job, &self.name, seed)).into_iter().flatten() {
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata(&name), "stringData": data});
            call(Api::<Secret>::namespaced(client.clone(), &self.namespace).patch(
                &name,
                &params,
                &Patch::Apply(secret),
            ))
            .await?;
        }
        Ok(())
    }

    /// A DataVolume's size counts only when it is made.
    pub async fn grow(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<()> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.site.client.clone(), &self.namespace);
        for disk in job
            .blueprint
            .disks
            .iter()
            .filter(|disk| status.disk_bytes.get(&disk.name).is_some_and(|size| *size < disk.bytes))
        {
            let name = manifests::claim(&self.name, disk);
            let now = json!(call(claims.get(&name)).await?.spec);
            let bytes = disk.bytes + if now["volumeMode"] == "Block" { 0 } else { disk.bytes / 100 * OVERHEAD_PERCENT };
            if now["resources"]["requests"]["storage"].as_str().and_then(units::bytes) < Some(bytes) {
                let patch = Patch::Merge(json!({"spec": {"resources": {"requests": {"storage": bytes.to_string()}}}}));
                call(claims.patch(&name, &PatchParams::default(), &patch)).await?;
            }
        }
        status.disk_bytes = job.blueprint.disks.iter().map(|disk| (disk.name.clone(), disk.bytes)).collect();
        Ok(())
    }

    pub async fn sight(&self, job: &Job<'_>, vm: &Value, status: &mut MachineStatus) -> Result<Sighting> {
        let conditions = || vm["conditions"].as_array().into_iter().flatten();
        let needs_restart = conditions().any(|it| it["type"] == "RestartRequired" && it["status"] == "True");
        let has_failed = |it: &&Value| {
            (it["type"] == "Failure" && it["status"] == "True")
                || (it["type"] == "Synchronized" && it["status"] == "False")
        };
        if let Some(failure) = conditions().find(has_failed).and_then(|it| it["message"].as_str()) {
            return Ok(Sighting::Waiting("ProviderRefused", format!("KubeVirt says: {failure}")));
        }
        let state = match vm["printableStatus"].as_str().unwrap_or("Provisioning") {
            "Running" | "Migrating" | "Stopping" => State::Running,
            "Paused" => State::Paused,
            "Stopped" => State::Stopped,
            "WaitingForVolumeBinding" if job.power != Power::On => State::Stopped,
            word @ ("Provisioning" | "Starting" | "WaitingForVolumeBinding") => {
                return Ok(Sighting::Waiting("Starting", format!("KubeVirt says {word}")));
            }
            word => {
                let detail = conditions().filter(|it| it["status"] == "False").find_map(|it| it["message"].as_str());
                return Ok(Sighting::Waiting(
                    "CannotStart",
                    format!("KubeVirt says {word}. {}", detail.unwrap_or_default()),
                ));
            }
        };
        let instance = self.site.get(INSTANCE, &self.namespace, &self.name).await?;
        status.host = instance.and_then(|it| it.data["status"]["nodeName"].as_str().map(str::to_owned));
        Ok(Sighting::Present { state, needs_restart })
    }
}
