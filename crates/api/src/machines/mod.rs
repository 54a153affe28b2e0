//! Virtual machines, their providers and networks, and the other ways of declaring them.

pub mod application;
pub mod class;
pub mod defaults;
pub mod kraken;
pub mod libvirt;
pub mod machine;
pub mod network;
pub mod provider;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::application::Application;
pub use self::class::MachineClass;
pub use self::machine::{Machine, MachineSpec, MachineStatus};
pub use self::network::{NetworkConfiguration, NetworkNamespace};
pub use self::provider::MachineProvider;
use crate::condition::{Conditions, has_conditions};

pub const READY: &str = "Ready";
/// The reason of `Ready` when it is True.
pub const RESOURCE_READY: &str = "ResourceReady";

pub const DNS_LABEL: &str = r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$";
pub const DNS_NAME: &str = r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$";
pub const IPV4: &str = r"^([0-9]{1,3}\.){3}[0-9]{1,3}$";
pub const CIDR: &str = r"^([0-9]{1,3}\.){3}[0-9]{1,3}/[0-9]{1,2}$";
/// A libvirt domain's name, a disk's, a bridge's.
pub const PLAIN_NAME: &str = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$";
/// Absolute, with no `.` or `..`.
pub const FOLDER: &str = r"^(/[A-Za-z0-9_-][A-Za-z0-9_.-]*)+/?$";

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        Machine::crd(),
        MachineClass::crd(),
        MachineProvider::crd(),
        NetworkConfiguration::crd(),
        NetworkNamespace::crd(),
        defaults::ProxmoxConfig::crd(),
        defaults::KubevirtConfig::crd(),
        Application::crd(),
        libvirt::XKvm::crd(),
        libvirt::Domain::crd(),
        libvirt::Volume::crd(),
        libvirt::Pool::crd(),
    ]
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reference {
    /// The object's name.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub name: String,
    /// Defaults to the namespace of the object that refers to it.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// Where to download it. It is raw, qcow2 or an ISO, and is told by its contents.
    #[schemars(length(max = 2048), regex(pattern = r"^https?://[^\s]+$"))]
    pub url: String,
    /// Its SHA-256, in hex. Give it if what is at the URL can change.
    #[schemars(regex(pattern = r"^[0-9A-Fa-f]{64}$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadyStatus {
    /// `Ready`, and `SpecSupported` if a field has no effect.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(ReadyStatus);
