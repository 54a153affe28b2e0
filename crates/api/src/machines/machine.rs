//! One virtual machine.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CIDR, DNS_LABEL, DNS_NAME, FOLDER, IPV4, Image, PLAIN_NAME, Reference};
use crate::condition::{Conditions, Finding, has_conditions};
use crate::units::{Interval, Size};

/// True while the guest runs with other hardware than the spec asks for.
pub const RESTART_REQUIRED: &str = "RestartRequired";
/// False if the spec cannot be followed. The guest then stays as it was last described.
pub const SYNCED: &str = "Synced";
pub const MAX_USER_DATA_BYTES: usize = 256 << 10;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "Machine", shortname = "m", category = "drover")]
#[kube(namespaced, status = "MachineStatus", derive = "PartialEq")]
#[kube(doc = "A virtual machine. Deleting it removes the guest and sets its disks aside.")]
#[kube(validation = Rule::new("self.metadata.name.size() <= 63").message("a Machine's name has 63 characters at most"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Host", type_ = "string", json_path = ".status.host"))]
#[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.ipAddresses[0]"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!(has(self.userData) && has(self.userDataSecretRef))").message("give userData or userDataSecretRef, not both"))]
#[x_kube(validation = Rule::new("has(self.name) == has(oldSelf.name)").message("name is immutable"))]
#[x_kube(validation = Rule::new("has(self.providerRef) == has(oldSelf.providerRef)").message("providerRef is immutable"))]
pub struct MachineSpec {
    /// The MachineProvider. Without a namespace it is looked for in the Machine's, and then in the operator's.
    /// Defaults to the one called `default`, or the only one. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_ref: Option<Reference>,
    /// The guest's name. Defaults to the Machine's. Immutable.
    #[schemars(length(max = 63), regex(pattern = PLAIN_NAME))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// For people.
    #[schemars(length(max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// A MachineClass. `cpu` and `memory` override it.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// Its CPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// MiB, or a quantity such as `8Gi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// `tpm` is UEFI with a TPM. Defaults to `bios`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firmware: Option<Firmware>,
    /// Defaults to one disk, `root`, of the size of the image. Its name is what identifies a disk.
    #[schemars(length(max = 24))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<Disk>,
    /// Defaults to no interface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// What the boot disk starts as. The provider maps it to an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub os: Option<Os>,
    /// For the image's default user, at the first boot.
    #[schemars(length(max = 64), inner(length(max = 16384)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ssh_keys: Vec<String>,
    /// cloud-init's user data, for the first boot.
    #[schemars(length(max = MAX_USER_DATA_BYTES))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_data: Option<String>,
    /// Or a Secret in the Machine's namespace that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_data_secret_ref: Option<SecretKey>,
    /// cloud-init's meta data, as YAML. It overrides what Drover writes there.
    #[schemars(length(max = 65536))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta_data: Option<String>,
    /// Kept with the guest.
    #[schemars(extend("maxProperties" = 64))]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
    /// Defaults to `Running`, in which a guest that stops is started again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_state: Option<PowerState>,
    /// How long the guest has to shut down before its power is cut. Defaults to the provider's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_timeout: Option<Interval>,
    /// Machines of one namespace and group are kept on different hosts.
    #[schemars(regex(pattern = DNS_LABEL))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anti_affinity_group: Option<String>,
    /// The folder for its files, under one of the provider's `allowedPaths`. Defaults to the default storage's.
    #[schemars(length(max = 1024), regex(pattern = FOLDER))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_path: Option<String>,
    /// Start from the disks that were set aside when a Machine of this name was deleted. It counts only at creation.
    /// If there are several, the annotation `vitistack.io/restore` chooses by ID.
    #[serde(default)]
    pub restore: bool,
}

impl Machine {
    /// `Ready`, or else `Synced` if that is False. `None` until the controller has seen this spec.
    pub fn readiness(&self) -> Option<Finding> {
        let current = |type_| self.status.as_ref()?.conditions.current(type_, self.metadata.generation);
        current(SYNCED).filter(|synced| synced.status == "False").or(current(super::READY)).map(Finding::from)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cpu {
    /// For each socket.
    #[schemars(range(min = 1, max = 255))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// Defaults to 1.
    #[schemars(range(min = 1, max = 16))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sockets: Option<u32>,
    /// For each core. Defaults to 1.
    #[schemars(range(min = 1, max = 8))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Firmware {
    #[default]
    Bios,
    Uefi,
    Tpm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PowerState {
    #[default]
    Running,
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// The guest sees it as the disk's serial number.
    #[schemars(regex(pattern = PLAIN_NAME))]
    pub name: String,
    /// GiB, or a quantity such as `500Mi`. Defaults to the size of its image. It can grow, and never shrinks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    /// One of the provider's `availableStorage`, by name or type. Defaults to its `defaultStorageClass`.
    #[serde(rename = "type")]
    #[schemars(length(max = 253))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<String>,
    /// It gets the image of `os`, and is tried first. If no disk says so, the first one does.
    #[serde(default)]
    pub boot: bool,
    /// Its place in the boot order, lowest first.
    #[schemars(range(min = 1, max = 255))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_order: Option<u32>,
    /// What it starts as, or the CD in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// It is a CD drive.
    #[serde(default)]
    pub cdrom: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// Its name is what identifies an interface, and fixes its MAC address.
    #[schemars(length(max = 16))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Interface {
    /// Its name in the guest.
    #[schemars(regex(pattern = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,14}$"))]
    pub name: String,
    /// The NetworkConfiguration that gives it its VLAN, address, gateway and DNS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_ref: Option<Reference>,
    /// One of that network's subnets. Defaults to the first with a free address.
    #[schemars(length(max = 63))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet: Option<String>,
    /// One of the provider's bridges. Defaults to its first.
    #[schemars(regex(pattern = PLAIN_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bridge: Option<String>,
    /// Without `networkRef`: one of the VLANs that the provider allows. Zero is untagged.
    #[schemars(range(max = 4094))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vlan: Option<u16>,
    /// A fixed address with its prefix. With neither this nor `networkRef`, the guest uses DHCP.
    #[schemars(regex(pattern = CIDR))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv4: Option<String>,
    /// Overrides the network's. Only the first interface with one gets a default route.
    #[schemars(regex(pattern = IPV4))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    /// Defaults to `virtio`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<NicModel>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NicModel {
    #[default]
    Virtio,
    E1000,
    Rtl8139,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Os {
    /// Such as `linux`.
    #[serde(rename = "type")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
    /// Such as `ubuntu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distribution: Option<String>,
    /// Such as `"22.04"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretKey {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub name: String,
    /// Defaults to `userData`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Creating,
    Running,
    Stopping,
    Stopped,
    Terminating,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineStatus {
    /// Where it is in its life.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<Phase>,
    /// What the guest is doing: `running`, `paused`, `stopped`, `moving` or `unknown`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// The Hypervisor or node that it is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The addresses that it was given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ip_addresses: Vec<String>,
    /// Addresses that the guest keeps until it is stopped, as `VLAN/ADDRESS`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retired_addresses: Vec<String>,
    /// The MachineProvider, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// The guest's UUID.
    #[serde(rename = "machineID")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_id: Option<String>,
    /// What its provider calls it, if not by that UUID.
    #[serde(rename = "providerID")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    /// Whether the guest has been seen to exist. From then on it is never made anew.
    #[serde(default)]
    pub created: bool,
    /// Rises when it is restored, or restarted on another host. A copy from an earlier epoch is never started.
    #[serde(default)]
    pub epoch: u32,
    /// When it was first asked to shut down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopping_since: Option<Time>,
    /// The spec with its class, provider and networks filled in, as it was last valid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolved: Option<Blueprint>,
    /// The size in bytes of each disk that exists. Such a disk is never made anew.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub disk_bytes: BTreeMap<String, u64>,
    /// `Ready`, `Synced` (the spec can be followed), `RestartRequired` and `SpecSupported`.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(MachineStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Blueprint {
    /// The guest's name.
    pub name: String,
    /// CPU sockets.
    pub sockets: u32,
    /// For each socket.
    pub cores: u32,
    /// For each core.
    pub threads: u32,
    /// Its memory.
    pub memory_bytes: u64,
    /// Its firmware.
    pub firmware: Firmware,
    /// Where its seed and NVRAM are: a folder, or the provider's name for a storage.
    pub storage: String,
    /// Its disks and CD drives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<ResolvedDisk>,
    /// Its interfaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<ResolvedInterface>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedDisk {
    /// As in the spec.
    pub name: String,
    /// A folder, or the provider's name for a storage.
    pub storage: String,
    /// Zero is the size of its image.
    pub bytes: u64,
    /// What it started as, or the CD in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// The provider's template that it started as.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// It is a CD drive.
    #[serde(default)]
    pub cdrom: bool,
    /// Zero is not bootable.
    #[serde(default)]
    pub boot_order: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedInterface {
    /// As in the spec.
    pub name: String,
    /// Derived from the guest's UUID and the interface's name.
    pub mac: String,
    /// As in the spec.
    pub model: NicModel,
    /// One of the provider's.
    pub bridge: String,
    /// What that is.
    pub bridge_type: super::provider::BridgeType,
    /// Zero is untagged.
    pub vlan: u16,
    /// The NetworkConfiguration, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    /// Its address, with the prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipv4: Option<String>,
    /// Its gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    /// Its DNS servers and search domains.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<super::network::Dns>,
    /// Its link is down, because the Machine may no longer use this network.
    #[serde(default)]
    pub unplugged: bool,
}
