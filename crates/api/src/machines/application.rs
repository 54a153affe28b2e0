//! A Kraken manifest, once `kubectl drover apply` has read it. The fields keep Kraken's names.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Reference;
use super::machine::Firmware;
use crate::condition::{Conditions, has_conditions};

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "kvm.c5c3.io", version = "v1alpha1", kind = "Application", category = "drover")]
#[kube(namespaced, status = "ApplicationStatus", derive = "PartialEq")]
#[kube(doc = "A Kraken manifest: images, and the Machines that use them.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Machines", type_ = "integer", json_path = ".status.readyMachines"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.providerRef) == has(oldSelf.providerRef)").message("providerRef is immutable"))]
pub struct ApplicationSpec {
    /// As in a Machine. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_ref: Option<Reference>,
    /// The manifest's `metadata.labels`, for people.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// Each is downloaded before any Machine is made.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assets: Vec<Asset>,
    /// Each becomes a Machine called `APPLICATION-NAME`.
    #[schemars(length(max = 1024))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<Resource>,
    /// As in a Machine.
    #[serde(default)]
    pub restore: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Asset {
    /// What a storage device's `source` calls it.
    pub name: String,
    /// `virtual_disk`.
    #[serde(rename = "type")]
    pub type_: String,
    /// `iso` for a CD. `raw` and `qcow2` are told apart by the contents.
    pub format: String,
    /// Where to download it.
    pub url: String,
    /// Its SHA-256, in hex.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    /// `virdomain`.
    #[serde(rename = "type")]
    pub type_: String,
    /// The guest's name.
    pub name: String,
    /// The guest.
    pub spec: VirDomain,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VirDomain {
    /// For people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Zero makes a template, which never runs.
    pub cpu: u32,
    /// In bytes.
    pub memory: u64,
    /// `tpm` is UEFI with a TPM.
    #[serde(default)]
    pub machine_type: Firmware,
    /// `running` or `shutoff`.
    pub state: String,
    /// `windows` attaches the provider's `guestTools`, and `other` does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub os: Option<String>,
    /// Words, or `key:value`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// Its disks and CD drives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub storage_devices: Vec<StorageDevice>,
    /// Its interfaces, on the provider's first bridge.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub network_devices: Vec<NetworkDevice>,
    /// For the first boot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_init_data: Option<CloudInitData>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StorageDevice {
    /// What identifies it.
    pub name: String,
    /// `virtio_disk` or `ide_cdrom`.
    #[serde(rename = "type")]
    pub type_: String,
    /// An asset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// In bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<u64>,
    /// Its place in the boot order, lowest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkDevice {
    /// What identifies it.
    pub name: String,
    /// `virtio`, `intel_e1000` or `rtl8139`.
    #[serde(rename = "type")]
    pub type_: String,
    /// Zero is untagged.
    #[serde(default)]
    pub vlan: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CloudInitData {
    /// As plain text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_data: Option<String>,
    /// As plain text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta_data: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationStatus {
    /// How many of its Machines are ready.
    #[serde(default)]
    pub ready_machines: u32,
    /// `Ready`, and `SpecSupported` if a field has no effect.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(ApplicationStatus);
