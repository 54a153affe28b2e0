//! One Kubernetes cluster.

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::VERSION;
use crate::condition::{Conditions, has_conditions};
use crate::machines::{DNS_NAME, IPV4, Reference};

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "KubernetesCluster", shortname = "kc", category = "drover")]
#[kube(namespaced, status = "KubernetesClusterStatus", derive = "PartialEq")]
#[kube(doc = "A Kubernetes cluster that kubeadm makes on Machines. Its kubeconfig is in the Secret NAME-kubeconfig.")]
#[kube(validation = Rule::new("self.metadata.name.matches('^[a-z]([a-z0-9-]{0,28}[a-z0-9])?$')").message("a cluster's name is a DNS label of 30 characters at most"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".status.version"))]
#[kube(printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.readyNodes"))]
#[kube(printcolumn(name = "Endpoint", type_ = "string", json_path = ".status.state.endpoints[0].address"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.ipAddress) == has(oldSelf.ipAddress)").message("ipAddress is immutable"))]
pub struct KubernetesClusterSpec {
    /// Which provider makes it.
    #[serde(default)]
    pub data: ClusterData,
    /// The NetworkConfiguration of its nodes. Defaults to the only one of its namespace. It must have a gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_ref: Option<Reference>,
    /// The API's shared address. Defaults to a free one. Immutable.
    #[schemars(regex(pattern = IPV4))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_address: Option<String>,
    /// For the nodes that are made from now on.
    #[schemars(length(max = 64))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ssh_keys: Vec<String>,
    /// Its nodes.
    pub topology: Topology,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterData {
    /// A KubernetesProvider's name, in this namespace or one that allows it. If none has this name, the only one of
    /// the region is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// Becomes the nodes' label `topology.kubernetes.io/region`.
    #[schemars(regex(pattern = LABEL_VALUE))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// Becomes the nodes' label `topology.kubernetes.io/zone`.
    #[schemars(regex(pattern = LABEL_VALUE))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// Becomes the Machines' tag `environment`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
}

const LABEL_VALUE: &str = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Topology {
    /// Overrides the provider's. It can rise by one minor version at a time.
    #[schemars(regex(pattern = VERSION))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The nodes that run etcd and the API.
    pub control_plane: ControlPlane,
    /// The other nodes.
    #[serde(default)]
    pub workers: Workers,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlane {
    /// An odd number.
    #[schemars(range(min = 1, max = 9))]
    #[x_kube(validation = Rule::new("self % 2 == 1").message("must be odd, since an even etcd survives no more failures"))]
    pub replicas: u32,
    /// A change replaces the nodes one at a time.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_class: Option<String>,
    /// For the Nodes.
    #[serde(default)]
    pub metadata: NodeMetadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeMetadata {
    /// A change applies to the Nodes that exist.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workers {
    /// Each has nodes of one kind.
    #[schemars(length(max = 64))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_pools: Vec<NodePool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePool {
    /// What identifies it.
    #[schemars(regex(pattern = r"^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$"))]
    pub name: String,
    /// With autoscaling, only the number that it starts with.
    #[schemars(range(max = 1000))]
    #[serde(default)]
    pub replicas: u32,
    /// A change replaces the nodes one at a time.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_class: Option<String>,
    /// Grows it for pods that cannot be scheduled, and shrinks it when a node is idle.
    #[x_kube(validation = Rule::new("self.minReplicas <= self.maxReplicas").message("minReplicas is above maxReplicas"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscaling: Option<Autoscaling>,
    /// For the Nodes.
    #[serde(default)]
    pub metadata: NodeMetadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Autoscaling {
    /// Whether the other two count.
    #[serde(default)]
    pub enabled: bool,
    /// Zero also needs the setting `scaleToZero`.
    #[schemars(range(max = 1000))]
    #[serde(default)]
    pub min_replicas: u32,
    /// It never grows beyond this.
    #[schemars(range(max = 1000))]
    pub max_replicas: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubernetesClusterStatus {
    /// The KubernetesProvider, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// The version that new nodes get.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The pods' range.
    #[serde(rename = "podCIDR")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_cidr: Option<String>,
    /// The Services' range.
    #[serde(rename = "serviceCIDR")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_cidr: Option<String>,
    /// Whether its API has answered. From then on it is never begun anew.
    #[serde(default)]
    pub initialised: bool,
    /// How many Nodes are ready.
    #[serde(default)]
    pub ready_nodes: u32,
    /// The size that each autoscaled pool is to have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pool_sizes: BTreeMap<String, u32>,
    /// A digest of the add-ons and settings that were last applied to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<String>,
    /// What it has.
    #[serde(default)]
    pub state: ClusterState,
    /// `Ready`, `AddonsApplied`, and `SpecSupported` if a field has no effect.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(KubernetesClusterStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterState {
    /// Where it is reached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<ClusterEndpoint>,
    /// The cluster as a whole.
    #[serde(default)]
    pub cluster: ClusterUse,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterEndpoint {
    /// `kubernetes`.
    pub name: String,
    /// A URL.
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterUse {
    /// By `cpu`, `memory` and `pods`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: BTreeMap<String, ResourceUse>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceUse {
    /// What the Nodes can give to pods.
    pub capacity: String,
    /// What pods request.
    pub used: String,
    /// That, of the capacity.
    pub percentage: u32,
}
