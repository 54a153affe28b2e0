//! Several objects that come and go together.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::condition::{Conditions, has_conditions};
use crate::machines::DNS_LABEL;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "VitiStack", shortname = "vs", category = "drover")]
#[kube(namespaced, status = "VitiStackStatus", derive = "PartialEq")]
#[kube(doc = "Networks, Machines, clusters and backups that are made in order, and removed in reverse.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Components", type_ = "integer", json_path = ".status.readyComponents"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct VitiStackSpec {
    /// Its clusters' `data.region`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// Its clusters' `data.environment`, and its Machines' tag `environment`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// Each becomes an object of its name in the stack's namespace.
    #[schemars(length(max = 256))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<Component>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Component {
    /// They are made in this order: each type once all of the earlier ones are ready.
    #[serde(rename = "type")]
    pub type_: ComponentType,
    /// The object's name.
    #[schemars(regex(pattern = DNS_LABEL))]
    pub name: String,
    /// The object's spec. A cluster may instead give `version`, `nodeCount`, `controlPlaneCount` and `machineClass`.
    #[serde(default)]
    #[schemars(schema_with = "any_object")]
    pub config: Map<String, Value>,
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ComponentType {
    NetworkNamespace,
    #[default]
    Network,
    Machine,
    KubernetesCluster,
    EtcdBackup,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VitiStackStatus {
    /// How many of its components are ready.
    #[serde(default)]
    pub ready_components: u32,
    /// `Ready`, which names the first component that is not.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(VitiStackStatus);
