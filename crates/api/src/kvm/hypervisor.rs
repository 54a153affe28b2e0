//! A KVM host.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::recovery::{Bmc, FENCED, Fence, SharedDisks};
use super::update::{OPERATING_SYSTEM_UPDATE, Shutdown, UpdateStatus};
use crate::condition::{Condition, Conditions, has_conditions};

pub const READY: &str = "Ready";
pub const LIBVIRT_CONNECTION: &str = "LibVirtConnection";
pub const TAINTED: &str = "Tainted";
pub const TERMINATING: &str = "Terminating";
pub const SPEC_SUPPORTED: &str = "SpecSupported";
pub const NOVA_SYNCED: &str = "NovaSynced";
pub const ONBOARDING: &str = "Onboarding";
pub const OFFBOARDED: &str = "Offboarded";
pub const TRAITS_UPDATED: &str = "TraitsUpdated";
pub const AGGREGATES_UPDATED: &str = "AggregatesUpdated";
pub const CERTIFICATE_REQUESTED: &str = "CertificateRequested";
pub const TLS_CERTIFICATE_INSTALLED: &str = "TLSCertificateInstalled";

/// The reasons of the `Onboarding` condition. It is True for the first three.
pub mod onboarding {
    pub const INITIAL: &str = "Initial";
    pub const TESTING: &str = "Testing";
    pub const HANDOVER: &str = "Handover";
    pub const SUCCEEDED: &str = "Succeeded";
    pub const ADOPTED: &str = "Adopted";
    pub const FAILED: &str = "Failed";
    pub const ABORTED: &str = "Aborted";
}

/// A reason of `NovaSynced`: the host may be Nova's, but it is not known which.
pub const AMBIGUOUS_NAME: &str = "AmbiguousName";
/// The reason with which a host's service is disabled after it has failed its test.
pub const FAILED_ITS_TEST: &str = "Drover's onboarding test failed";

/// What the operator wants of a host.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "kvm.c5c3.io", version = "v1", kind = "Hypervisor", shortname = "hv", category = "drover")]
#[kube(status = "HypervisorStatus", derive = "PartialEq")]
#[kube(doc = "A KVM host. Drover creates one for each Node labelled `node-role.kubernetes.io/hypervisor`.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(name = "Instances", type_ = "integer", json_path = ".status.numInstances"))]
#[kube(printcolumn(
    name = "Tainted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Tainted\")].status"
))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".status.operatingSystem.prettyVersion"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Agent", type_ = "string", json_path = ".status.agentAddress", priority = 1))]
#[kube(printcolumn(name = "libvirt", type_ = "string", json_path = ".status.libVirtVersion", priority = 1))]
#[kube(printcolumn(
    name = "Kernel",
    type_ = "string",
    json_path = ".status.operatingSystem.kernelRelease",
    priority = 1
))]
#[kube(printcolumn(
    name = "Hardware",
    type_ = "string",
    json_path = ".status.operatingSystem.hardwareModel",
    priority = 1
))]
#[serde(rename_all = "camelCase")]
pub struct HypervisorSpec {
    /// `manual`, `auto` or `termination` drains the host and keeps it closed. Empty reopens it.
    /// `ha` asks for the host to be fenced, which cuts its power, and for its guests to be restarted elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Maintenance>,
    /// Why the host is in maintenance. It becomes the Eviction's reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub maintenance_reason: Option<String>,
    /// Where the agent listens, as `host:port`. Defaults to the Node's internal address.
    /// The agent's certificate must be for this Hypervisor's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 260), regex(pattern = r"^([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}$"))]
    pub agent_address: Option<String>,
    /// The name or IP address that incoming memory and disks are sent to. Defaults to the Node's annotation
    /// `kvm.c5c3.io/migration-address`, and then to the agent's host.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = r"^[A-Za-z0-9.:-]+$"))]
    pub migration_address: Option<String>,
    /// The OS version to install with systemd-sysupdate, when it is the host's turn. Empty leaves the OS alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), regex(pattern = r"^([A-Za-z0-9][A-Za-z0-9._+~^-]*)?$"))]
    #[x_kube(validation = Rule::new("self != 'latest'").message("must name a version, so that each host can be checked for it"))]
    pub version: Option<String>,
    /// Reboot into `version` once it is installed. By itself it reboots nothing.
    #[serde(default)]
    pub reboot: bool,
    /// Each new value, such as a date, asks for one reboot when it is the host's turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128))]
    pub reboot_request: Option<String>,
    /// Begin no update or reboot. A host whose drain has begun is still rebooted.
    #[serde(default)]
    pub update_paused: bool,
    /// Each new value tries a failed or blocked update again.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128))]
    pub update_retry: Option<String>,
    /// Drain the host before it reboots, also if the reboot was begun on the host.
    #[serde(default = "enabled")]
    pub evacuate_on_reboot: bool,
    /// Onboard the host into Nova, keep its traits and aggregates, and offboard it when it terminates.
    /// Off for a discovered host.
    #[serde(default = "enabled")]
    pub lifecycle_enabled: bool,
    /// Onboard without a test server.
    #[serde(default)]
    pub skip_tests: bool,
    /// Traits for the host's resource provider, such as `CUSTOM_SSD`. Missing ones are created, and others' are kept.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(max = 255), regex(pattern = r"^CUSTOM_[A-Z0-9_]+$")))]
    pub custom_traits: Vec<String>,
    /// The names of Nova aggregates to join. They must exist. Memberships that others added are kept.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(min = 1, max = 255)))]
    pub aggregates: Vec<String>,
    /// The IDs of the only projects that Nova may place servers for here. Empty admits all. It needs Nova's scheduler
    /// filter `AggregateMultiTenancyIsolation`. A Machine's project is its namespace.
    #[serde(default)]
    #[schemars(length(max = 256), inner(regex(pattern = r"^[A-Za-z0-9_-]{1,64}$")))]
    pub allowed_projects: Vec<String>,
    /// When the host dies, fence it and restart the guests whose disks are shared.
    #[serde(default = "enabled")]
    pub high_availability: bool,
    /// How to cut the host's power. Without it, only the taint `node.kubernetes.io/out-of-service` fences the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bmc: Option<Bmc>,
    /// Set it to `status.fence.id` to reopen a fenced host that has returned.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128))]
    pub clear_fence: Option<String>,
    /// Keep a cert-manager Certificate `libvirt-NAME` in the controller's namespace.
    #[serde(default)]
    pub create_cert_manager_certificate: bool,
    /// Install the Secret `tls-libvirt-NAME` of the controller's namespace for libvirt and QEMU, if there is one.
    #[serde(default = "enabled")]
    pub install_certificate: bool,
    /// Also replace certificates that Drover did not install. Copies of them are kept on the host.
    #[serde(default)]
    pub replace_certificate: bool,
}

impl HypervisorSpec {
    /// The maintenance mode, if it is one that drains the host.
    pub fn draining_mode(&self) -> Option<&'static str> {
        match self.maintenance? {
            Maintenance::Manual => Some("manual"),
            Maintenance::Auto => Some("auto"),
            Maintenance::Termination => Some("termination"),
            Maintenance::Off | Maintenance::Ha => None,
        }
    }
}

impl Hypervisor {
    /// Whether it is closed because it was fenced, or is to be.
    pub fn is_in_ha_maintenance(&self) -> bool {
        self.spec.maintenance == Some(Maintenance::Ha) || self.fence().is_some()
    }

    pub fn agent_address(&self) -> Option<&str> {
        self.spec.agent_address.as_deref().or_else(|| self.status.as_ref()?.agent_address.as_deref())
    }

    pub fn fence(&self) -> Option<&Fence> {
        self.status.as_ref()?.fence.as_ref()
    }

    /// Whether it is known to be off, so that its guests may run elsewhere.
    pub fn is_off(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.conditions.is_true(FENCED))
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.get(type_)
    }

    /// The reason of the `OperatingSystemUpdate` condition.
    pub fn update_step(&self) -> Option<&str> {
        self.condition(OPERATING_SYSTEM_UPDATE).map(|condition| &*condition.reason)
    }

    /// `spec.version`, unless the host runs it.
    pub fn missing_version(&self) -> Option<&str> {
        let running = self.status.as_ref().and_then(|status| status.operating_system.as_ref());
        self.spec.version.as_deref().filter(|it| !it.is_empty() && running.is_none_or(|os| os.version != *it))
    }

    /// Whether the spec asks for a reboot that has not been made.
    pub fn awaits_reboot(&self) -> bool {
        let made = self.status.as_ref().and_then(|status| status.update_status.as_ref()?.rebooted_for.as_ref());
        (self.spec.reboot && self.missing_version().is_some())
            || self.spec.reboot_request.as_ref().is_some_and(|request| !request.is_empty() && Some(request) != made)
    }

    pub fn is_drained(&self) -> bool {
        self.condition(READY).is_some_and(|ready| ready.reason == "Evicted")
    }

    /// The emptiest goes first, so that the others' guests have an updated host to move to.
    pub fn place_in_a_roll(&self) -> impl Ord + use<'_> {
        (!self.is_drained(), self.status.as_ref().map(|status| status.num_instances), &self.metadata.name)
    }

    /// What Nova calls the host, if it knows it.
    pub fn nova_host(&self) -> Option<&str> {
        self.status.as_ref()?.service_host.as_deref()
    }
}

fn enabled() -> bool {
    true
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Maintenance {
    #[serde(rename = "")]
    Off,
    Manual,
    Auto,
    Ha,
    Termination,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HypervisorStatus {
    /// Where the controllers reach the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_address: Option<String>,
    /// Where incoming memory and disks are sent, if not to the agent's host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migration_address: Option<String>,
    /// The label `kvm.c5c3.io/pool` of this Hypervisor or else of its Node. Guests move only within a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// libvirt's version, as `major.minor.release`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lib_virt_version: Option<String>,
    /// The host's OS and hardware.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operating_system: Option<OperatingSystem>,
    /// What the host has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<Capabilities>,
    /// What a guest on this host can have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_capabilities: Option<DomainCapabilities>,
    /// Every libvirt domain, active ones first. While the agent is unreachable, the last known list.
    #[serde(default)]
    pub instances: Vec<Instance>,
    /// The number of instances, stopped ones included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_instances: Option<i64>,
    /// Nova's ID for the hypervisor, which is also its resource provider's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hypervisor_id: Option<String>,
    /// Nova's ID for the compute service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_id: Option<String>,
    /// What Nova calls the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_host: Option<String>,
    /// The traits that Drover added, and will remove when the spec no longer has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub added_traits: Vec<String>,
    /// The aggregates that Drover added the host to, and will take it out of when the spec no longer has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub added_aggregates: Vec<String>,
    /// Why each test server of this onboarding failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_tests: Vec<String>,
    /// The boot that the agent last reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    /// The host's UUID, which its BMC must also report.
    #[serde(rename = "systemUUID", skip_serializing_if = "Option::is_none")]
    pub system_uuid: Option<String>,
    /// How far an update or a requested reboot has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update_status: Option<UpdateStatus>,
    /// Set from the start of a shutdown until the host is back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown: Option<Shutdown>,
    /// `ha` from a confirmed fence until it is cleared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<String>,
    /// The confirmed fence, until it is cleared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fence: Option<Fence>,
    /// The host was heard while its Node was tainted out of service. That taint proves nothing until it is set anew.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale_taint: bool,
    /// The guests whose disks were proved to be on other hosts too, while this one could still be asked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_disks: Vec<SharedDisks>,
    /// When the certificate that Drover installed for libvirt expires.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_expiry: Option<Time>,
    /// When the last guest incident that became an Event happened, in Unix milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_incident: Option<i64>,
    /// `Ready` (can take guests), `LibVirtConnection`, `Tainted` (the Node has taints), `Terminating` (the Node is
    /// going away) and `SpecSupported` (False names the fields that have no effect). `HaEnabled` and `ShutdownDelayed` say
    /// whether the host is protected. Where they apply: `OperatingSystemUpdate`, `Fenced`, `BmcReachable`,
    /// `GuestsRecovered`, `CertificateRequested` and `TLSCertificateInstalled`. With OpenStack also `NovaSynced`,
    /// `Onboarding`, `TraitsUpdated`, `AggregatesUpdated` and `Offboarded`.
    #[serde(default)]
    pub conditions: Conditions,
}
has_conditions!(HypervisorStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct OperatingSystem {
    /// `IMAGE_VERSION`, `GARDENLINUX_VERSION` or `VERSION_ID` from os-release.
    pub version: String,
    /// `PRETTY_NAME` from os-release.
    pub pretty_version: String,
    /// `VARIANT_ID`, or else `ID`, from os-release.
    #[serde(rename = "variantID")]
    pub variant_id: String,
    /// As `uname -r` prints it.
    pub kernel_release: String,
    /// From the firmware's DMI table.
    pub hardware_vendor: String,
    /// From the firmware's DMI table.
    pub hardware_model: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Capabilities {
    /// The CPU's architecture.
    pub cpu_arch: String,
    /// Total memory, as a quantity.
    pub memory: String,
    /// Logical CPUs, as a quantity.
    pub cpus: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DomainCapabilities {
    /// The guests' architecture.
    pub arch: String,
    /// `kvm`, or `qemu` where guests are emulated.
    pub hypervisor_type: String,
    /// Devices, and their models as in `video/virtio`.
    pub supported_devices: Vec<String>,
    /// CPU modes, such as `host-passthrough`.
    pub supported_cpu_modes: Vec<String>,
    /// Features, such as `sev`.
    pub supported_features: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Instance {
    /// The domain's UUID.
    pub id: String,
    /// The domain's name.
    pub name: String,
    /// Whether it is running or paused.
    pub active: bool,
    /// The Machine that it belongs to, as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
}
