//! Defaults for the Proxmox and KubeVirt providers of a namespace.

use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use super::{DNS_LABEL, DNS_NAME, PLAIN_NAME, ReadyStatus};

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "ProxmoxConfig", shortname = "pxc", category = "drover")]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "Defaults for the Proxmox provider of its name, or for all of its namespace if it is the only one there.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Node", type_ = "string", json_path = ".spec.defaultNode"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ProxmoxConfigSpec {
    /// Where VMs are created. Defaults to the node with the most free memory.
    #[schemars(regex(pattern = PLAIN_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_node: Option<String>,
    /// For disks, if the provider has no `defaultStorageClass`.
    #[schemars(regex(pattern = PLAIN_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_storage: Option<String>,
    /// For interfaces that name no bridge.
    #[schemars(regex(pattern = PLAIN_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_bridge: Option<String>,
    /// A storage with the content type `import`, for images and cloud-init seeds. Defaults to `local`.
    #[schemars(regex(pattern = PLAIN_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub import_storage: Option<String>,
}

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "KubevirtConfig", shortname = "kvc", category = "drover")]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(
    doc = "Defaults for the KubeVirt provider of its name, or for all of its namespace if it is the only one there."
)]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.defaultNamespace"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct KubevirtConfigSpec {
    /// Where VirtualMachines are created. Defaults to a namespace of the same name as the Machine's.
    #[schemars(regex(pattern = DNS_LABEL))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_namespace: Option<String>,
    /// For disks, if the provider has no `defaultStorageClass`. Defaults to the cluster's.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_storage_class: Option<String>,
}
