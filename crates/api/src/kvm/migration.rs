//! One move of one guest.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::{Conditions, has_conditions};

pub const SUCCEEDED: &str = "Succeeded";

/// On a Migration that a drain created: the UID of the Eviction.
pub const EVICTION_ANNOTATION: &str = "kvm.c5c3.io/eviction";
/// On a Migration that Drover created: the host that the guest is leaving.
pub const ORIGIN_ANNOTATION: &str = "kvm.c5c3.io/origin";

/// With `instance`, asks for a move. Empty, the object records a move that someone else began. Immutable.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "kvm.c5c3.io", version = "v1alpha1", kind = "Migration", shortname = "mig", category = "drover")]
#[kube(status = "MigrationStatus", derive = "PartialEq", selectable = ".status.origin")]
#[kube(doc = "One move of one guest. Deleting it aborts the move if Drover began it and it is not in post-copy.")]
#[kube(printcolumn(name = "Instance", type_ = "string", json_path = ".status.instanceName"))]
#[kube(printcolumn(name = "Origin", type_ = "string", json_path = ".status.origin"))]
#[kube(printcolumn(name = "Destination", type_ = "string", json_path = ".status.destination"))]
#[kube(printcolumn(name = "Operation", type_ = "string", json_path = ".status.operation"))]
#[kube(printcolumn(name = "Elapsed", type_ = "string", json_path = ".status.timeElapsed"))]
#[kube(printcolumn(name = "Remaining", type_ = "string", json_path = ".status.dataRemaining"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".status.type", priority = 1))]
#[kube(printcolumn(name = "Memory TX", type_ = "string", json_path = ".status.memBps", priority = 1))]
#[kube(printcolumn(name = "Dirty rate", type_ = "string", json_path = ".status.memDirtyRate", priority = 1))]
#[kube(printcolumn(name = "Iteration", type_ = "integer", json_path = ".status.memIteration", priority = 1))]
#[kube(printcolumn(name = "Downtime", type_ = "string", json_path = ".status.downtime", priority = 1))]
#[kube(printcolumn(name = "Error", type_ = "string", json_path = ".status.errMsg", priority = 1))]
#[x_kube(validation = Rule::new("self == oldSelf").message("is immutable; create another Migration"))]
#[x_kube(validation = Rule::new("has(self.instance) || !has(self.destination)").message("destination needs instance"))]
pub struct MigrationSpec {
    /// The guest to move: its UUID, or its name if no other host has a guest of that name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub instance: Option<String>,
    /// The Hypervisor to move it to. Without one, Drover chooses, or Nova does for a server of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub destination: Option<String>,
}

impl Migration {
    /// Whether this asks Drover for a move that is not over yet.
    pub fn is_active(&self) -> bool {
        self.spec.instance.is_some() && !self.operation().is_final()
    }

    pub fn operation(&self) -> Operation {
        self.status.as_ref().and_then(|status| status.operation).unwrap_or(Operation::Pending)
    }

    /// The guest's UUID once it is known, and until then what the spec calls it.
    pub fn instance(&self) -> Option<&str> {
        self.status.as_ref().and_then(|status| status.instance_id.as_deref()).or(self.spec.instance.as_deref())
    }

    pub fn origin(&self) -> Option<&str> {
        let recorded = self.status.as_ref().and_then(|status| status.origin.as_ref());
        recorded.or(self.annotations().get(ORIGIN_ANNOTATION)).map(String::as_str)
    }

    pub fn destination(&self) -> Option<&str> {
        self.status.as_ref().and_then(|status| status.destination.as_deref()).or(self.spec.destination.as_deref())
    }

    pub fn nova(&self) -> Option<&NovaMove> {
        self.status.as_ref()?.nova.as_ref()
    }

    /// The UID of the Eviction that created this, if one did.
    pub fn eviction(&self) -> Option<&str> {
        self.annotations().get(EVICTION_ANNOTATION).map(String::as_str)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Pending,
    Preparing,
    Running,
    Finishing,
    Completed,
    Failed,
    Cancelled,
}

impl Operation {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MigrationType {
    Live,
    Offline,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MigrationStatus {
    /// The guest's UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_id: Option<String>,
    /// The guest's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_name: Option<String>,
    /// The Hypervisor that the guest leaves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// The Hypervisor that the guest goes to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// `live` for a running or paused guest, `offline` for a stopped one.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<MigrationType>,
    /// How far the move has come. `completed`, `failed` and `cancelled` are final.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<Operation>,
    /// When the move began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<Time>,
    /// When the move ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished: Option<Time>,
    #[serde(flatten)]
    pub statistics: Statistics,
    /// Set if Nova carries the move out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nova: Option<NovaMove>,
    /// Why the move failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub err_msg: Option<String>,
    /// `Succeeded`: Unknown while the move is under way, then True or False.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(MigrationStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct NovaMove {
    /// What Nova calls the host that the server leaves.
    pub source: String,
    /// Nova's migrations up to this ID began before this one.
    pub after: u64,
    /// Nova's ID for the migration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migration_id: Option<u64>,
    /// The server's group. Its members move one at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_group: Option<String>,
}

/// Declares optional fields that are left out of the JSON while unset.
macro_rules! statistics {
    ($(#[doc = $doc:literal] $field:ident: $type:ty,)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase")]
        pub struct Statistics {
            $(#[doc = $doc] #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }
    };
}

statistics! {
    /// Time since the job began.
    time_elapsed: String,
    /// Time left at the present rates. Unset while the guest dirties memory faster than it is sent.
    time_remaining: String,
    /// Time that QEMU took to set up the transfer.
    setup_time: String,
    /// How long the guest was paused. While the move runs, the pause that switching now would cause.
    downtime: String,
    /// Memory and disks together.
    data_total: String,
    /// Memory and disks sent, repeats included.
    data_processed: String,
    /// Memory and disks still to send.
    data_remaining: String,
    /// The guest's memory.
    mem_total: String,
    /// Memory sent, repeats included.
    mem_processed: String,
    /// Memory still to send.
    mem_remaining: String,
    /// Memory sent per second.
    mem_bps: String,
    /// Memory dirtied per second. Zero during the first pass.
    mem_dirty_rate: String,
    /// Passes over the guest's memory.
    mem_iteration: u64,
    /// The size of a page.
    mem_page_size: String,
    /// Pages sent whole.
    mem_normal: u64,
    /// Pages of one repeated byte, which cost almost nothing to send.
    mem_constant: u64,
    /// Pages that the destination asked for in post-copy.
    mem_postcopy_requests: u64,
    /// The local disks to copy.
    disk_total: String,
    /// Disk data sent.
    disk_processed: String,
    /// Disk data still to send.
    disk_remaining: String,
    /// Disk data sent per second.
    disk_bps: String,
    /// The percentage of the guest's CPU time that is withheld.
    auto_converge_throttle: String,
    /// For how long the guest has been throttled.
    time_throttled: String,
}
