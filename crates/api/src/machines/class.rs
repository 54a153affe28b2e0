//! A size of machine.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ReadyStatus;
use super::machine::Cpu;
use crate::units::Size;

#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "vitistack.io", version = "v1alpha1", kind = "MachineClass", shortname = "mc", category = "drover")]
#[kube(status = "ReadyStatus", derive = "PartialEq")]
#[kube(doc = "A preset of CPUs and memory for Machines.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Cores", type_ = "integer", json_path = ".spec.cpu.cores"))]
#[kube(printcolumn(name = "Memory", type_ = "string", json_path = ".spec.memory.quantity"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct MachineClassSpec {
    /// A name for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub display_name: Option<String>,
    /// For people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// For people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub category: Option<String>,
    /// False keeps new Machines from using it.
    #[serde(default = "enabled")]
    pub enabled: bool,
    /// Used by a Machine that gives neither a class nor its own size.
    #[serde(default)]
    pub default: bool,
    /// Its CPUs.
    pub cpu: Cpu,
    /// Its memory.
    pub memory: ClassMemory,
    /// Not supported. A class with a GPU is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
    /// The types or names of the providers that may use it. Empty is all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machine_providers: Vec<String>,
}

fn enabled() -> bool {
    true
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassMemory {
    /// MiB, or a quantity such as `8Gi`.
    pub quantity: Size,
    /// The least that a Machine of this class may ask for instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_quantity: Option<Size>,
    /// The most that a Machine of this class may ask for instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_quantity: Option<Size>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// Not supported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// Not supported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manufacturer: Option<String>,
}
