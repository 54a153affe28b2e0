//! Networks, and who may use them.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CIDR, DNS_NAME, IPV4, ReadyStatus};
use crate::condition::{Conditions, has_conditions};

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "vitistack.io",
    version = "v1alpha1",
    kind = "NetworkConfiguration",
    shortname = "netconf",
    category = "drover"
)]
#[kube(namespaced, status = "NetworkConfigurationStatus", derive = "PartialEq")]
#[kube(doc = "A VLAN and its IPv4 addresses, which Machines' interfaces are given.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "CIDR", type_ = "string", json_path = ".spec.cidr"))]
#[kube(printcolumn(name = "VLAN", type_ = "integer", json_path = ".spec.vlan.id"))]
#[kube(printcolumn(name = "Free", type_ = "integer", json_path = ".status.availableAddresses"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("(has(self.vlan) ? self.vlan.id : 0) == (has(oldSelf.vlan) ? oldSelf.vlan.id : 0)").message("the VLAN is immutable"))]
pub struct NetworkConfigurationSpec {
    /// Its addresses. With `subnets`, only those are handed out. Immutable.
    #[schemars(length(max = 18), regex(pattern = CIDR))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub cidr: String,
    /// The default route. It is never handed out.
    #[schemars(regex(pattern = IPV4))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    /// Defaults to untagged. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vlan: Option<Vlan>,
    /// Parts of `cidr` that do not overlap.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<Subnet>,
    /// Addresses that are never handed out, as CIDRs.
    #[schemars(length(max = 256), inner(regex(pattern = CIDR)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reserved: Vec<String>,
    /// For the guests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<Dns>,
}

impl NetworkConfigurationSpec {
    pub fn vlan_id(&self) -> u16 {
        self.vlan.as_ref().map_or(0, |vlan| vlan.id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Vlan {
    /// Zero is untagged.
    #[schemars(range(max = 4094))]
    pub id: u16,
    /// For people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subnet {
    /// What an interface calls it.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// Its addresses.
    #[schemars(regex(pattern = CIDR))]
    pub cidr: String,
    /// Defaults to the network's, if that is inside it.
    #[schemars(regex(pattern = IPV4))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dns {
    /// Addresses.
    #[schemars(length(max = 8), inner(regex(pattern = r"^[0-9A-Fa-f:.]{2,45}$")))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<String>,
    /// Names.
    #[schemars(length(max = 16), inner(regex(pattern = DNS_NAME)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub search_domains: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfigurationStatus {
    /// Those that Machines have.
    #[serde(default)]
    pub allocated_addresses: u64,
    /// Those that are left.
    #[serde(default)]
    pub available_addresses: u64,
    /// `Ready`. It is False with `Invalid`, `Overlap`, `VlanShared` or `Exhausted`.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(NetworkConfigurationStatus);

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "vitistack.io",
    version = "v1alpha1",
    kind = "NetworkNamespace",
    shortname = "netns",
    category = "drover"
)]
#[kube(namespaced, status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "Who may use the NetworkConfigurations of this namespace that lie within a range.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "CIDR", type_ = "string", json_path = ".spec.cidr"))]
#[kube(printcolumn(name = "Isolation", type_ = "string", json_path = ".spec.isolation"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct NetworkNamespaceSpec {
    /// The NetworkConfigurations of its namespace that lie within this belong to it.
    #[schemars(regex(pattern = CIDR))]
    pub cidr: String,
    /// With `strict`, the default, each of them needs a VLAN that nothing outside this NetworkNamespace uses.
    #[serde(default)]
    pub isolation: Isolation,
    /// The other namespaces whose Machines may use them.
    #[schemars(length(max = 1024))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_namespaces: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    #[default]
    Strict,
    None,
}
