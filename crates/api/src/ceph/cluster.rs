//! Access to another Kubernetes cluster.

use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DNS_LABEL, DNS_NAME, State, one_minute};
use crate::condition::{Conditions, has_conditions};
use crate::units::Interval;

pub const SECRET_AVAILABLE: &str = "SecretAvailable";
pub const CONFIG_VALID: &str = "ConfigValid";
pub const CLUSTER_REACHABLE: &str = "ClusterReachable";
pub const HAS_ENOUGH_PERMISSIONS: &str = "HasEnoughPermissions";

/// How to reach the remote cluster.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(group = "ceph.c5c3.io", version = "v1alpha1", kind = "RemoteCluster", category = "drover")]
#[kube(namespaced, status = "RemoteClusterStatus", derive = "PartialEq")]
#[kube(doc = "A Kubernetes cluster at another site, where RemoteArbiters of the same namespace may run.")]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
#[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
#[serde(rename_all = "camelCase")]
pub struct RemoteClusterSpec {
    /// The namespace at the remote site, which must exist. The default is `default`. Immutable.
    #[serde(default = "default_namespace")]
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable, because monitors may be running there"))]
    pub namespace: String,
    /// The kubeconfig, in a Secret of this namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accesskey_ref: Option<AccessKeyRef>,
    /// How often access is checked. The default is `1m`, and `0` checks only on a change.
    #[serde(default = "one_minute")]
    pub check_interval: Interval,
    /// How long the remote cluster may take to answer. The default is `10s`, and `0` allows five minutes.
    #[serde(default = "ten_seconds")]
    pub timeout: Interval,
}

fn default_namespace() -> String {
    "default".into()
}

fn ten_seconds() -> Interval {
    Interval("10s".into())
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AccessKeyRef {
    /// The Secret. The default is this object's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub name: Option<String>,
    /// The key in it. The default is `kubeconfig.yaml`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub key: Option<String>,
}

impl RemoteCluster {
    pub fn secret_name(&self) -> String {
        self.spec.accesskey_ref.as_ref().and_then(|secret| secret.name.clone()).unwrap_or_else(|| self.name_any())
    }

    pub fn secret_key(&self) -> &str {
        self.spec.accesskey_ref.as_ref().and_then(|secret| secret.key.as_deref()).unwrap_or("kubeconfig.yaml")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemoteClusterStatus {
    /// The conditions in one word.
    #[serde(default)]
    pub state: State,
    /// What is wrong, if anything.
    #[serde(default)]
    pub message: String,
    /// The Secret that has this object's finalizer, so that arbiters can still be removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guarded_secret: Option<String>,
    /// `SecretAvailable`, `ConfigValid`, `ClusterReachable`, `HasEnoughPermissions`, and `Ready` for all four.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(RemoteClusterStatus);
