//! The parts of a Hypervisor that are about updates and reboots.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const OPERATING_SYSTEM_UPDATE: &str = "OperatingSystemUpdate";
pub const SHUTDOWN_DELAYED: &str = "ShutdownDelayed";

/// The reasons of the `OperatingSystemUpdate` condition.
pub mod step {
    pub const PAUSED: &str = "Paused";
    pub const QUEUED: &str = "Queued";
    /// It is next, but too many hosts are out.
    pub const WAITING: &str = "Waiting";
    /// It is next, but another host has failed.
    pub const HALTED: &str = "Halted";
    pub const UNREACHABLE: &str = "Unreachable";
    pub const CHECKING: &str = "Checking";
    pub const INSTALLING: &str = "Installing";
    pub const DRAINING: &str = "Draining";
    pub const REBOOTING: &str = "Rebooting";
    pub const BLOCKED: &str = "Blocked";
    pub const FAILED: &str = "Failed";
    /// No reboot is asked for.
    pub const INSTALLED: &str = "Installed";
    pub const COMPLETED: &str = "Completed";

    pub const IN_LINE: [&str; 3] = [QUEUED, WAITING, HALTED];
    pub const UNDER_WAY: [&str; 4] = [CHECKING, INSTALLING, DRAINING, REBOOTING];
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpdateStatus {
    /// The last version that was installed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub installed: Option<String>,
    /// The last `rebootRequest` that was met.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebooted_for: Option<String>,
    /// The turn that is under way, or that failed or was blocked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// Names its units on the host.
    pub id: String,
    /// `spec.version` when it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// `spec.rebootRequest` when it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reboot_request: Option<String>,
    /// `spec.updateRetry` when it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<String>,
    /// How often the installation has failed.
    #[serde(default)]
    pub failures: u32,
    /// The boot that is being ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    /// When the host must be back, or when what failed or was blocked is tried again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Shutdown {
    /// When the agent fell silent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub down_since: Option<Time>,
}
