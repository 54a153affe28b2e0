//! The parts of a Hypervisor that are about its death.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const HA_ENABLED: &str = "HaEnabled";
/// True only while the host is known to be off.
pub const FENCED: &str = "Fenced";
pub const BMC_REACHABLE: &str = "BmcReachable";
pub const GUESTS_RECOVERED: &str = "GuestsRecovered";
/// A reason of `Fenced`: the host is back, and closed until the fence is cleared.
pub const RETURNED: &str = "Returned";
pub const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bmc {
    /// The Redfish service, as `https://HOST`, or one system of it, as `https://HOST/redfish/v1/Systems/ID`.
    #[schemars(length(max = 1024), regex(pattern = r"^https://[^/@?#\s]+(/[^?#\s]*)?$"))]
    pub address: String,
    /// A Secret in the controller's namespace with `username`, `password` and, for a private CA, `ca.crt`.
    #[schemars(length(min = 1, max = 253), regex(pattern = r"^[a-z0-9.-]+$"))]
    pub secret: String,
    /// Accept any certificate. Whoever can intercept the traffic then gets the password, and can fake a fence.
    #[serde(default)]
    pub insecure_skip_verify: bool,
    /// The UUID that the BMC reports, if that is not `status.systemUUID`. No other system is ever powered off.
    #[serde(rename = "systemUUID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub system_uuid: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fence {
    /// For `spec.clearFence`.
    pub id: String,
    /// The boot that is known to be over.
    pub boot_id: String,
    /// When it was confirmed.
    pub time: Time,
    /// Whose word it is.
    pub method: FenceMethod,
    /// What has become of each guest.
    #[serde(default)]
    pub guests: Vec<Casualty>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FenceMethod {
    Redfish,
    Taint,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Casualty {
    /// The guest's UUID.
    pub id: String,
    /// The guest's name.
    pub name: String,
    /// How far it has come.
    pub state: Fate,
    /// Where it went, or why it is left and what to do.
    pub message: String,
    /// How often Nova was asked to evacuate it.
    #[serde(default)]
    pub attempts: u32,
    /// When that last was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_attempt: Option<Time>,
    /// It was stopped, and must not be started.
    #[serde(default)]
    pub stopped: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Fate {
    Restarting,
    Restarted,
    #[default]
    Left,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedDisks {
    /// The guests' UUIDs.
    pub instances: Vec<String>,
    /// Hypervisors that have all the disks that those write to.
    pub hosts: Vec<String>,
}
