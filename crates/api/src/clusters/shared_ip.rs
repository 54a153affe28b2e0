//! One address in front of several.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::{Conditions, has_conditions};
use crate::machines::IPV4;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "vitistack.io",
    version = "v1alpha1",
    kind = "ControlPlaneVirtualSharedIP",
    shortname = "cpvip",
    category = "drover"
)]
#[kube(namespaced, status = "SharedIpStatus", derive = "PartialEq")]
#[kube(doc = "An address and port that lead to whichever members are healthy.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.ipAddress"))]
#[kube(printcolumn(name = "Healthy", type_ = "string", json_path = ".status.healthyMembers"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ControlPlaneVirtualSharedIPSpec {
    /// From the ranges that the operator allows. Defaults to the first that is free.
    #[schemars(regex(pattern = IPV4))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_address: Option<String>,
    /// The TCP port, of the address and of each member.
    #[serde(default = "api_port")]
    #[schemars(range(min = 1))]
    pub port: u16,
    /// Each is sent traffic while it accepts connections.
    #[schemars(length(max = 100), inner(regex(pattern = IPV4)))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pool_members: Vec<String>,
}

fn api_port() -> u16 {
    6443
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharedIpStatus {
    /// The address that it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_address: Option<String>,
    /// Those that get traffic.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub healthy_members: Vec<String>,
    /// `Ready`, once a load balancer has taken the address and a member is healthy.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(SharedIpStatus);
