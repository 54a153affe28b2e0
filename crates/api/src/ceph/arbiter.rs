//! A monitor of a Rook cluster that runs in another Kubernetes cluster.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use k8s_openapi::api::core::v1::{Affinity, ResourceRequirements, Toleration};
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::cluster::RemoteClusterSpec;
use super::{DNS_LABEL, DNS_NAME, State, one_minute};
use crate::condition::{Conditions, has_conditions};
use crate::units::Interval;

pub const REMOTE_CLUSTER_READY: &str = "RemoteClusterReady";
pub const CEPH_CLUSTER_READY: &str = "CephClusterReady";
pub const CEPH_CLUSTER_CONFIGURED: &str = "CephClusterConfigured";
pub const ARBITER_DEPLOYMENT_READY: &str = "ArbiterDeploymentReady";
pub const IN_QUORUM: &str = "InQuorum";
pub const ADDRESS_REACHABLE: &str = "AddressReachable";

/// On a CephCluster: the other namespaces whose arbiters may have its monitor key, with commas between them.
pub const ALLOWED_NAMESPACES_ANNOTATION: &str = "ceph.c5c3.io/arbiter-namespaces";
/// On a RemoteArbiter: `true` lets its deletion finish although its site cannot be asked.
pub const SITE_LOST_ANNOTATION: &str = "ceph.c5c3.io/site-lost";

/// Which Ceph cluster the monitor joins, and where it runs.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(group = "ceph.c5c3.io", version = "v1alpha1", kind = "RemoteArbiter", category = "drover")]
#[kube(namespaced, status = "RemoteArbiterStatus", derive = "PartialEq")]
#[kube(doc = "A Ceph monitor at a third site, which keeps a Rook cluster in quorum when one data centre is lost.")]
#[kube(printcolumn(name = "Mon ID", type_ = "string", json_path = ".status.monId"))]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
#[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.address", priority = 1))]
#[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
#[serde(rename_all = "camelCase")]
pub struct RemoteArbiterSpec {
    /// Where it runs: either `name` or `spec`. It cannot be moved.
    #[x_kube(validation = Rule::new("has(self.name) != has(self.spec)").message("needs exactly one of name and spec"))]
    #[x_kube(validation = Rule::new("has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name == oldSelf.name)")
        .message("a monitor cannot move; create another RemoteArbiter, and then delete this one"))]
    pub remote_cluster: RemoteClusterRef,
    /// The Rook cluster that it joins. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub ceph_cluster: CephClusterRef,
    /// The monitor's ID is this and the first free letter. The default is `ext-`. Immutable.
    #[serde(default = "default_prefix")]
    #[schemars(length(max = 32), regex(pattern = "^[a-z0-9][-a-z0-9]*$"))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub mon_id_prefix: String,
    /// How often Ceph is asked. The default is `1m`, and `0` asks only on a change.
    #[serde(default = "one_minute")]
    pub check_interval: Interval,
    /// How the other monitors and all clients reach it. Immutable.
    #[serde(default)]
    #[x_kube(validation = Rule::new("has(self.nodeIp) == (self.type == 'NodePort')").message("nodeIp is needed for NodePort, and only for that"))]
    #[x_kube(validation = Rule::new("self == oldSelf")
        .message("a monitor's address cannot change; create another RemoteArbiter, and then delete this one"))]
    pub service: ServiceOptions,
    /// Its pod. A change restarts the monitor, once Ceph can spare it.
    #[serde(default)]
    pub deployment: PodOptions,
}

fn default_prefix() -> String {
    "ext-".into()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RemoteClusterRef {
    /// A RemoteCluster in this namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub name: Option<String>,
    /// A RemoteCluster of this arbiter's own, which is created as `NAME-site`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<RemoteClusterSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CephClusterRef {
    /// The CephCluster's name.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub name: String,
    /// The default is the arbiter's. In any other, the CephCluster's annotation `ceph.c5c3.io/arbiter-namespaces`
    /// must list the arbiter's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceOptions {
    /// The monitor advertises the Service's cluster IP (the default), `nodeIp` with its node port, or the IP of its
    /// load balancer.
    #[serde(default, rename = "type")]
    pub type_: ServiceType,
    /// For NodePort: the IPv4 address of one of the remote cluster's nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_ip: Option<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodOptions {
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// As in a Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tolerations: Option<Vec<Toleration>>,
    /// For the monitor's container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// A PersistentVolumeClaim of yours at the remote site, for the monitor's store. Without one, each new pod copies
    /// the store from the other monitors.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub volume_claim_name: Option<String>,
}

impl RemoteArbiter {
    pub fn remote_cluster_name(&self) -> String {
        self.spec.remote_cluster.name.clone().unwrap_or_else(|| format!("{}-site", self.name_any()))
    }

    pub fn ceph_namespace(&self) -> &str {
        self.spec.ceph_cluster.namespace.as_deref().or(self.metadata.namespace.as_deref()).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemoteArbiterStatus {
    /// The conditions in one word.
    #[serde(default)]
    pub state: State,
    /// What is wrong or awaited, if anything.
    #[serde(default)]
    pub message: String,
    /// The monitor's name in Ceph. It never changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mon_id: Option<String>,
    /// The name of its Deployment, Service, Secret and ConfigMap at the remote site.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_name: Option<String>,
    /// The address that it advertises. It never changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddrV4>,
    /// Whether it was in the monmap when Ceph last answered.
    #[serde(default)]
    pub in_monmap: bool,
    /// How often someone else has taken it out of the monmap. Each time, it joins again with a new store.
    #[serde(default)]
    pub rejoins: u32,
    /// `Ready` sums up `RemoteClusterReady`, `CephClusterReady`, `CephClusterConfigured` (its ID is listed),
    /// `ArbiterDeploymentReady`, `InQuorum` and `AddressReachable`.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(RemoteArbiterStatus);
