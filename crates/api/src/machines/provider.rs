//! Where Machines run, and what they may use there.

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::machine::Os;
use super::{FOLDER, Image, PLAIN_NAME, Reference};
use crate::condition::{Conditions, has_conditions};
use crate::units::Interval;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "MachineProvider", shortname = "mp", category = "drover")]
#[kube(namespaced, status = "MachineProviderStatus", derive = "PartialEq")]
#[kube(doc = "A place where Machines run, and what they may use there.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"))]
#[kube(printcolumn(name = "Machines", type_ = "integer", json_path = ".status.activeMachines"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct MachineProviderSpec {
    /// A `libvirt` provider, and a `kubevirt` one with no kubeconfig, count only in the operator's namespaces. Immutable.
    #[serde(rename = "type")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub type_: ProviderType,
    /// For people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// For people.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<String>,
    /// The other namespaces whose Machines may use it, or `*` for all.
    #[schemars(length(max = 1024))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_namespaces: Vec<String>,
    /// For libvirt: the Hypervisors that new Machines are placed on. Defaults to all that are not Nova's.
    #[schemars(length(max = 4096))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// For libvirt: labels that those Hypervisors must have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub host_labels: BTreeMap<String, String>,
    /// For libvirt: how its Domains, Volumes and Pools are named. Defaults to `provider-prefix`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub naming_strategy: Option<NamingStrategy>,
    /// For Proxmox: its API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    /// For Proxmox and a remote KubeVirt: the login.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication: Option<Authentication>,
    /// Its limits.
    #[serde(default)]
    pub capabilities: Capabilities,
    /// Where disks go.
    #[serde(default)]
    pub storage: Storage,
    /// What interfaces may be attached to. The first is the default.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bridges: Vec<Bridge>,
    /// Maps a Machine's `os` to an image. The first that matches is used, and an XKvm gets the first.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<OsImage>,
    /// A CD that the guests of a Kraken application get if their `os` is `windows`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guest_tools: Option<Image>,
    /// How long a guest has to shut down before its power is cut. Defaults to 2m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_timeout: Option<Interval>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProviderType {
    #[default]
    Libvirt,
    Proxmox,
    Kubevirt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NamingStrategy {
    #[default]
    ProviderPrefix,
    HostPrefix,
    Manual,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    /// Such as `https://pve.example.com:8006`.
    #[schemars(length(max = 1024), regex(pattern = r"^https://[^/@?#\s]+(/[^?#\s]*)?$"))]
    pub url: String,
    /// Accept any certificate. Whoever can intercept the traffic then gets the token.
    #[serde(default)]
    pub insecure_skip_verify: bool,
    /// A private CA, in PEM.
    #[schemars(length(max = 65536))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Authentication {
    /// `token` for Proxmox, and `kubeconfig` for KubeVirt.
    #[serde(rename = "type")]
    #[schemars(regex(pattern = r"^(token|kubeconfig)$"))]
    pub type_: String,
    /// A Secret in the provider's own namespace.
    pub credentials_ref: Reference,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Capabilities {
    /// No more are created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_machines: Option<u32>,
    /// The only MachineClasses that Machines may have. With a list, a Machine cannot give a size of its own instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub supported_instance_types: Vec<String>,
    /// What it is expected to offer. `SpecSupported` names those that it does not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Storage {
    /// The name of one of `availableStorage`. Defaults to the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_storage_class: Option<String>,
    /// For libvirt, it defaults to the folder /var/lib/libvirt/images/drover.
    #[schemars(length(max = 64))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub available_storage: Vec<StorageClass>,
    /// For libvirt: the folders under which a Machine may choose its own.
    #[schemars(length(max = 64), inner(regex(pattern = FOLDER)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_paths: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StorageClass {
    /// What a disk's `type` calls it. For Proxmox and KubeVirt, also what they call it.
    pub name: String,
    /// Another word that a disk's `type` may use, such as `ssd`.
    #[serde(rename = "type")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
    /// For libvirt: its folder, under one of the agents' storage roots.
    #[schemars(length(max = 1024), regex(pattern = FOLDER))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bridge {
    /// Its name on the hosts.
    #[schemars(regex(pattern = PLAIN_NAME))]
    pub name: String,
    /// `ovs`, `linux`, or `network` for a libvirt network. Defaults to `ovs`, the only one on which libvirt has VLANs.
    #[serde(rename = "type")]
    #[serde(default)]
    pub type_: BridgeType,
    /// The VLANs that may be used, as in `0,100-199`. Zero is untagged, and is the default.
    #[schemars(length(max = 1024), regex(pattern = r"^ *[0-9]{1,4}(-[0-9]{1,4})? *(, *[0-9]{1,4}(-[0-9]{1,4})? *)*$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vlans: Option<String>,
}

impl Bridge {
    pub fn allows(&self, vlan: u16) -> bool {
        self.vlans.as_deref().unwrap_or("0").split(',').map(str::trim).any(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse().is_ok_and(|first: u16| first <= vlan) && last.parse().is_ok_and(|last: u16| vlan <= last)
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BridgeType {
    #[default]
    Ovs,
    Linux,
    Network,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.image) != has(self.template)").message("give either image or template"))]
pub struct OsImage {
    /// It must have the distribution and the version that a Machine asks for.
    #[serde(default)]
    pub os: Os,
    /// What to download.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// Or, for Proxmox, the ID of a template to clone, and for KubeVirt a volume claim, as `namespace/name`.
    #[schemars(length(max = 320))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineProviderStatus {
    /// Whether Machines can be made there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// What it offers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    /// The Machines that use it.
    #[serde(default)]
    pub active_machines: u32,
    /// `Ready`, and `SpecSupported` if a field has no effect.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(MachineProviderStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Health {
    /// `Healthy`, `Degraded` or `Unhealthy`.
    pub status: String,
    /// What was found.
    pub message: String,
}
