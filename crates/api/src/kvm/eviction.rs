//! A request to empty a host and keep it closed.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::{Conditions, has_conditions};

pub const EVICTING: &str = "Evicting";
pub const PREFLIGHT_CHECKS_SUCCEEDED: &str = "PreflightChecksSucceeded";
pub const MIGRATING_INSTANCE: &str = "MigratingInstance";
pub const HYPERVISOR_DISABLED: &str = "HypervisorDisabled";
pub const HYPERVISOR_RE_ENABLED: &str = "HypervisorReEnabled";
pub const POLICY_HONOURED: &str = "PolicyHonoured";

/// The reasons of the `Evicting` condition that other programs act on.
pub mod reason {
    pub const RUNNING: &str = "Running";
    pub const BLOCKED: &str = "Blocked";
    pub const SUCCEEDED: &str = "Succeeded";
    pub const DRY_RUN: &str = "DryRun";
    pub const CANCELLING: &str = "Cancelling";
    pub const UNKNOWN_HYPERVISOR: &str = "UnknownHypervisor";
    pub const HOST_UNAVAILABLE: &str = "HostUnavailable";
}

/// Which host to empty, and why.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "kvm.c5c3.io", version = "v1", kind = "Eviction", shortname = "evi", category = "drover")]
#[kube(status = "EvictionStatus", derive = "PartialEq", selectable = ".spec.hypervisor")]
#[kube(doc = "Empties a host by live migration and keeps it closed. Deleting it aborts the moves in flight.")]
#[kube(printcolumn(name = "Hypervisor", type_ = "string", json_path = ".spec.hypervisor"))]
#[kube(printcolumn(
    name = "State",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Evicting\")].reason"
))]
#[kube(printcolumn(name = "MiB left", type_ = "integer", json_path = ".status.outstandingRamMb"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".spec.reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Evicting\")].message",
    priority = 1
))]
#[serde(rename_all = "camelCase")]
pub struct EvictionSpec {
    /// The Hypervisor to empty. Immutable.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable; create another Eviction"))]
    pub hypervisor: String,
    /// Why, for whoever finds the host closed.
    #[schemars(length(min = 1, max = 1024))]
    pub reason: String,
    /// Write the plan to the status once, move nothing and leave the host open. Immutable.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable; create another Eviction"))]
    pub dry_run: bool,
}

impl Eviction {
    /// Whether this Eviction keeps new guests off `host`. One that is being deleted still does.
    pub fn closes(&self, host: &str) -> bool {
        !self.spec.dry_run && self.spec.hypervisor == host
    }

    /// Whether this Eviction still wants guests moved off `host`.
    pub fn drains(&self, host: &str) -> bool {
        self.closes(host) && self.metadata.deletion_timestamp.is_none()
    }

    /// The reason of the `Evicting` condition.
    pub fn state(&self) -> Option<&str> {
        self.status.as_ref()?.conditions.reason(EVICTING)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EvictionStatus {
    /// The Hypervisor's `status.serviceId`, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hypervisor_service_id: Option<String>,
    /// The memory of the guests that are still on the host, in MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outstanding_ram_mb: Option<u64>,
    /// The names of the guests that are still on the host.
    #[serde(default)]
    pub outstanding_instances: Vec<String>,
    /// Where each guest that can move is going.
    #[serde(default)]
    pub plan: Vec<PlannedMove>,
    /// The guests that cannot move, and why.
    #[serde(default)]
    pub blockers: Vec<Blocker>,
    /// In a dry run: how long the drain should take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_duration: Option<String>,
    /// `Evicting` (False with reason `Succeeded` once the host is empty), `PreflightChecksSucceeded` (every guest has
    /// a destination), `MigratingInstance`, `HypervisorDisabled` and `HypervisorReEnabled`. With servers of Nova's
    /// also `PolicyHonoured` (False names the settings that Nova does not follow).
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(EvictionStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedMove {
    /// The guest's name.
    pub instance: String,
    /// The Hypervisor that it goes to. Unset until Nova has chosen one for a server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// The guest's memory, as a quantity.
    pub memory: String,
    /// How much local disk is copied, as a quantity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
    /// In a dry run: how long the move should take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_duration: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Blocker {
    /// The guest's name.
    pub instance: String,
    /// The kind of obstacle, in one word.
    pub reason: String,
    /// What is in the way, and where.
    pub message: String,
}
