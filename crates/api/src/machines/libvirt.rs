//! XKvm, and the objects that list what a libvirt provider has made.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DNS_NAME, FOLDER, PLAIN_NAME, ReadyStatus};
use crate::condition::{Conditions, has_conditions};
use crate::units::Size;

pub const INSTANCE_LABEL: &str = "libvirt.nourspeed.io/instance";
pub const ORIGINAL_NAME_ANNOTATION: &str = "libvirt.nourspeed.io/original-name";

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "nourspeed.io", version = "v1alpha1", kind = "XKvm", category = "drover")]
#[kube(namespaced, status = "XKvmStatus", derive = "PartialEq")]
#[kube(doc = "A short way to ask for a Machine, with the provider's first image.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Provider", type_ = "string", json_path = ".spec.providerConfigRef"))]
#[kube(printcolumn(name = "Host", type_ = "string", json_path = ".status.host"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.name) == has(oldSelf.name)").message("name is immutable"))]
#[x_kube(validation = Rule::new("has(self.providerConfigRef) == has(oldSelf.providerConfigRef)").message("providerConfigRef is immutable"))]
pub struct XKvmSpec {
    /// The guest's name in libvirt. Defaults to the XKvm's. Immutable.
    #[schemars(length(max = 63), regex(pattern = PLAIN_NAME))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The MachineProvider. Defaults to the one called `default`, or the only one. Immutable.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_config_ref: Option<String>,
    /// MiB, or a quantity such as `8Gi`. Defaults to 2048.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// Defaults to 2.
    #[schemars(range(min = 1, max = 255))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vcpu: Option<u32>,
    /// A NetworkConfiguration, or else one of the provider's bridges. `default` is also its first bridge.
    #[schemars(regex(pattern = PLAIN_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_name: Option<String>,
    /// The folder for its files, under one of the provider's `allowedPaths`.
    #[schemars(length(max = 1024), regex(pattern = FOLDER))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_pool_path: Option<String>,
    /// As in a Machine.
    #[serde(default)]
    pub restore: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct XKvmStatus {
    /// The Hypervisor that the guest is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The Machine's `Ready`.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(XKvmStatus);

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "libvirt.nourspeed.io", version = "v1alpha1", kind = "Domain", category = "drover")]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "A Machine's libvirt domain. Drover writes it; edit the Machine.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Guest", type_ = "string", json_path = ".spec.forProvider.name"))]
#[kube(printcolumn(name = "Host", type_ = "string", json_path = ".spec.host"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct DomainSpec {
    /// What libvirt has.
    pub for_provider: DomainFacts,
    /// The Hypervisor that it is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DomainFacts {
    /// Its name in libvirt.
    pub name: String,
    /// In MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Its CPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vcpu: Option<u32>,
    /// Whether it should run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<bool>,
}

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "libvirt.nourspeed.io", version = "v1alpha1", kind = "Volume", category = "drover")]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "A Machine's disk. Drover writes it; edit the Machine.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Bytes", type_ = "integer", json_path = ".spec.forProvider.size"))]
#[kube(printcolumn(name = "Host", type_ = "string", json_path = ".spec.host"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct VolumeSpec {
    /// What the host has.
    pub for_provider: VolumeFacts,
    /// The Hypervisor that uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeFacts {
    /// Its file's name.
    pub name: String,
    /// The Pool that it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// In bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
}

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "libvirt.nourspeed.io", version = "v1alpha1", kind = "Pool", category = "drover")]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "A folder with a Machine's disks. Drover writes it; edit the Machine.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Path", type_ = "string", json_path = ".spec.forProvider.path"))]
#[kube(printcolumn(name = "Host", type_ = "string", json_path = ".spec.host"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct PoolSpec {
    /// What the host has.
    pub for_provider: PoolFacts,
    /// The Hypervisor that uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolFacts {
    /// Its name without the prefix.
    pub name: String,
    /// The folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}
