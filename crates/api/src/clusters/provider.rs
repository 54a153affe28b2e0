//! How clusters are made.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::VERSION;
use crate::machines::{CIDR, DNS_LABEL, DNS_NAME, ReadyStatus, Reference};

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "vitistack.io",
    version = "v1alpha1",
    kind = "KubernetesProvider",
    shortname = "kp",
    category = "drover"
)]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "The version, network and add-ons of KubernetesClusters, and where their Machines run.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.version"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct KubernetesProviderSpec {
    /// `kubeadm`.
    #[serde(rename = "type")]
    #[schemars(regex(pattern = "^kubeadm$"))]
    pub type_: String,
    /// Of Kubernetes, 1.27 or later. A change replaces the nodes of each cluster that has no version of its own.
    #[schemars(regex(pattern = VERSION))]
    pub version: String,
    /// A cluster that names no provider gets the one of its region.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// The other namespaces whose clusters may use it, or `*` for all.
    #[schemars(length(max = 1024))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_namespaces: Vec<String>,
    /// The MachineProvider. Without a namespace it is looked for as for a Machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_provider_ref: Option<Reference>,
    /// The `os.distribution` of the nodes, whose `os.version` is that of Kubernetes. Defaults to `kubernetes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_distribution: Option<String>,
    /// Each node's disk, in GiB or as a quantity. Defaults to the size of the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_disk_size: Option<crate::units::Size>,
    /// The control plane.
    #[serde(default)]
    pub cluster: ClusterSettings,
    /// The pods' and Services' network. A cluster keeps the ranges that it began with.
    #[serde(default)]
    pub network: ClusterNetwork,
    /// Each that is enabled needs one of `manifests`.
    #[serde(default)]
    pub addons: Addons,
    /// What the CNI and the add-ons are. Each is applied only if it is chosen, or says `always`.
    #[schemars(length(max = 64))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<Manifest>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterSettings {
    /// Overrides `version`.
    #[schemars(regex(pattern = VERSION))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Where kubeadm's images come from, if not from its default.
    #[schemars(length(max = 255), regex(pattern = r"^[a-z0-9][a-z0-9._:/-]*$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_repository: Option<String>,
    /// A change replaces the control plane's nodes.
    #[serde(default)]
    pub api_server: ApiServer,
    /// A change replaces all nodes.
    #[serde(default)]
    pub dns: ClusterDns,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiServer {
    /// Enabled besides the default ones and NodeRestriction.
    #[schemars(length(max = 64), inner(regex(pattern = r"^[A-Za-z]{1,64}$")))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub admission_plugins: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterDns {
    /// `CoreDNS`.
    #[serde(rename = "type")]
    #[schemars(regex(pattern = "^(CoreDNS|coredns)$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
    /// Where other names are looked up. Defaults to the nodes' own servers.
    #[schemars(length(max = 3), inner(regex(pattern = r"^[0-9A-Fa-f:.]{2,45}$")))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstream_servers: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterNetwork {
    /// The name of one of `manifests`. Without one, the nodes' image must bring it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cni: Option<String>,
    /// Defaults to 10.244.0.0/16.
    #[serde(rename = "podCIDR")]
    #[schemars(regex(pattern = CIDR))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_cidr: Option<String>,
    /// Defaults to 10.96.0.0/12.
    #[serde(rename = "serviceCIDR")]
    #[schemars(regex(pattern = CIDR))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_cidr: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Addons {
    /// An ingress controller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingress_controller: Option<IngressAddon>,
    /// A storage driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<StorageAddon>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IngressAddon {
    /// Turning it off does not remove it.
    #[serde(default)]
    pub enabled: bool,
    /// The name of one of `manifests`. Defaults to `ingress`.
    #[serde(rename = "type")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StorageAddon {
    /// Applies the manifest `storage`. Turning it off does not remove it.
    #[serde(default)]
    pub enabled: bool,
    /// The StorageClass in it that becomes the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_class: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.configMap) != has(self.url) && has(self.url) == has(self.sha256)").message("give configMap, or url and sha256"))]
pub struct Manifest {
    /// What `cni` or an add-on calls it.
    #[schemars(regex(pattern = DNS_LABEL))]
    pub name: String,
    /// Apply it to every cluster.
    #[serde(default)]
    pub always: bool,
    /// A ConfigMap in the provider's namespace. Each of its values is applied.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map: Option<String>,
    /// Or where to download it.
    #[schemars(length(max = 2048), regex(pattern = r"^https?://[^\s]+$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// What is at the URL must have this SHA-256.
    #[schemars(regex(pattern = r"^[0-9A-Fa-f]{64}$"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}
