//! The `ovs.c5c3.io` group: what Open vSwitch reports on each host.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::{Conditions, has_conditions};

pub const READY: &str = "Ready";
pub const OVSDB_CONNECTED: &str = "OVSDBConnected";
pub const OVN_CONTROLLER_CONNECTED: &str = "OVNControllerConnected";

/// Which host to report on.
#[derive(CustomResource, JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "ovs.c5c3.io", version = "v1alpha1", kind = "OVSNode", root = "OvsNode", category = "drover")]
#[kube(namespaced, status = "OvsNodeStatus", derive = "PartialEq")]
#[kube(doc = "The state of Open vSwitch on one host. Drover creates one for each host that has it, and only observes.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".status.ovsVersion"))]
#[kube(printcolumn(name = "OVN", type_ = "boolean", json_path = ".status.ovnController.connected"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct OvsNodeSpec {
    /// The host.
    pub node_ref: NodeRef,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeRef {
    /// The name of the Node, which is also its Hypervisor's.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OvsNodeStatus {
    /// Open vSwitch's version.
    #[serde(default)]
    pub ovs_version: String,
    /// Whether DPDK is initialised.
    #[serde(default)]
    pub dpdk_enabled: bool,
    /// DPDK's version, if it is built in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dpdk_version: Option<String>,
    /// Every bridge, by name.
    #[serde(default)]
    pub bridges: Vec<Bridge>,
    /// The host's uplinks.
    #[serde(default)]
    pub interfaces: Interfaces,
    /// Unset on a host without OVN.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ovn_controller: Option<OvnController>,
    /// `Ready` (guests that need Open vSwitch may move here), `OVSDBConnected` and `OVNControllerConnected`.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(OvsNodeStatus);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bridge {
    /// The bridge's name.
    pub name: String,
    /// Its ports. The bridge's own port counts, and a bond counts once.
    pub ports: u32,
    /// Its OpenFlow flows. Unset while it is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flows: Option<u32>,
    /// `Active` if it answers over OpenFlow, otherwise `Down`.
    pub status: Health,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interfaces {
    /// Every port with two or more interfaces, by name.
    #[serde(default)]
    pub bonds: Vec<Bond>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bond {
    /// The port's name.
    pub name: String,
    /// `active-backup`, `balance-slb` or `balance-tcp`.
    pub mode: String,
    /// `Active` if every member is enabled, `Degraded` if some are, `Down` if none is.
    pub status: Health,
    /// Its interfaces.
    pub members: u32,
    /// Those of them that are enabled.
    #[serde(default)]
    pub active_members: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Health {
    Active,
    Degraded,
    Down,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct OvnController {
    /// Whether ovn-controller is connected to the southbound database.
    pub connected: bool,
    /// The name of the host's chassis there.
    pub chassis_id: String,
}
