//! Snapshots of an etcd.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::{Conditions, has_conditions};
use crate::machines::DNS_NAME;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "EtcdBackup", shortname = "eb", category = "drover")]
#[kube(namespaced, status = "EtcdBackupStatus", derive = "PartialEq")]
#[kube(doc = "Snapshots of an etcd, once or on a schedule. Deleting it keeps them.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Last", type_ = "date", json_path = ".status.lastBackupTime"))]
#[kube(printcolumn(name = "Count", type_ = "integer", json_path = ".status.backupCount"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct EtcdBackupSpec {
    /// The cluster. Its etcd is reached as the Secret `NAME-etcd` says, which a KubernetesCluster keeps by itself.
    #[schemars(length(max = 240), regex(pattern = DNS_NAME))]
    pub cluster_name: String,
    /// Another Secret with `endpoints`, and for TLS `ca.crt`, `tls.crt` and `tls.key`.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_secret_ref: Option<String>,
    /// A cron line, in UTC. Without one there is a single backup.
    #[schemars(length(max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// How many to keep.
    #[serde(default = "a_week")]
    #[schemars(range(min = 1, max = 100_000))]
    pub retention: u32,
    /// Where they go.
    #[x_kube(validation = Rule::new("self.type == 'local' || (has(self.bucket) && has(self.secretRef))").message("s3, gcs and azure need bucket and secretRef"))]
    #[x_kube(validation = Rule::new("self.type != 'local' || !(has(self.bucket) || has(self.secretRef))").message("local has no bucket and no secretRef"))]
    #[x_kube(validation = Rule::new("self.type != 'local' || has(self.path)").message("local needs path"))]
    pub storage_location: StorageLocation,
}

fn a_week() -> u32 {
    7
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StorageLocation {
    /// `local` is a folder of the controller's.
    #[serde(rename = "type")]
    pub type_: StorageType,
    /// The bucket, or Azure's container.
    #[schemars(length(max = 222), regex(pattern = r"^[a-z0-9][a-z0-9._-]+$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket: Option<String>,
    /// A prefix. For `local` it is under the namespace's own folder.
    #[schemars(length(min = 1, max = 512))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// A Secret with the login.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StorageType {
    S3,
    Gcs,
    Azure,
    #[default]
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BackupPhase {
    #[default]
    Pending,
    Running,
    Completed,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdBackupStatus {
    /// Of the newest run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<BackupPhase>,
    /// When the newest run began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_attempt_time: Option<Time>,
    /// When the newest good backup began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_backup_time: Option<Time>,
    /// When the next one is due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_backup_time: Option<Time>,
    /// The newest good backup's name in the storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_backup: Option<String>,
    /// Its size, as a quantity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_size: Option<String>,
    /// How many of this object's are stored.
    #[serde(default)]
    pub backup_count: u32,
    /// `Ready`, which is False if the newest run failed.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(EtcdBackupStatus);
