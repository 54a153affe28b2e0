//! What a type of provider must do. All else about a Machine is the same on each.

mod defaults;
pub mod kubevirt;
pub mod libvirt;
pub mod proxmox;

use std::time::Duration;

use async_trait::async_trait;
use drover_api::machines::machine::Blueprint;
use drover_api::machines::provider::{BridgeType, MachineProviderSpec, ProviderType};
use drover_api::machines::{Machine, MachineProvider, MachineStatus};
use drover_api::naming::digest;
use drover_runtime::edits;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use jiff::Timestamp;

use crate::context::{Context, Result};
use crate::seed::Seed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Power {
    On,
    /// Press the button. It is asked again every few seconds.
    ShutDown,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    Paused,
    Stopped,
}

/// One Machine, as it should be.
pub struct Job<'a> {
    pub machine: &'a Machine,
    pub provider: &'a MachineProvider,
    pub id: &'a str,
    pub blueprint: &'a Blueprint,
    /// Unset while the spec cannot be followed. The guest then keeps the one that it has.
    pub seed: Option<&'a Seed>,
    pub power: Power,
    pub stop_timeout: Duration,
}

impl Job<'_> {
    /// Whether the API server has all that is about to be acted on. If not, return [`Sighting::Unrecorded`].
    pub fn is_stored(&self, status: &MachineStatus) -> bool {
        let intent =
            |it: &MachineStatus| (it.host.clone(), it.epoch, it.created, it.provider_id.clone(), it.machine_id.clone());
        self.machine.status.as_ref().is_some_and(|it| intent(it) == intent(status) && it.resolved == status.resolved)
    }
}

pub enum Sighting {
    Present {
        state: State,
        needs_restart: bool,
    },
    /// The next pass follows once the status is written.
    Unrecorded,
    /// It is on its way to being as it should, with a reason and a message.
    Waiting(&'static str, String),
    Moving,
    /// Those who could have it say that they do not. After [`Backend::remove`], this is success.
    Absent,
}

/// A guest that was set aside.
pub struct Deleted {
    pub at: Timestamp,
    /// What a Machine that takes it over starts from. Its disks are listed, so that none of them is made anew.
    pub status: MachineStatus,
}

#[async_trait]
pub trait Backend: Sync {
    fn features(&self) -> &'static [&'static str];

    /// The fields of `spec` that are set and mean nothing here.
    fn idle_fields(&self, spec: &MachineProviderSpec) -> Vec<&'static str>;

    /// The provider's spec, with this type's defaults.
    fn complete(&self, provider: &MachineProvider) -> MachineProviderSpec;

    /// What it cannot do of this, by name.
    fn refusal(&self, machine: &Machine, blueprint: &Blueprint) -> Option<String>;

    /// An error if no Machine can be made, and a message if only some part is down.
    async fn health(&self, provider: &MachineProvider) -> Result<Option<String>>;

    /// The guests that were set aside for a Machine of this name.
    async fn find_deleted(&self, machine: &Machine, provider: &MachineProvider) -> Result<Vec<Deleted>>;

    /// Destroys the guests that were set aside before this time, if nothing else does.
    async fn purge(&self, _: &MachineProvider, _before: Timestamp) -> Result<()> {
        Ok(())
    }

    /// Takes the guest a step closer. It may create it only while `status.created` is false, and an error must never
    /// be taken for its absence.
    async fn converge(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting>;

    /// Stops the guest as `job.power` says, and then sets it aside.
    async fn remove(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting>;

    /// How often to look at a guest that is at rest, if no event tells.
    fn poll_interval(&self) -> Option<Duration> {
        None
    }
}

/// The fields of a provider that only libvirt reads.
fn libvirt_fields(spec: &MachineProviderSpec) -> Vec<&'static str> {
    let fields = [
        ("hosts", !spec.hosts.is_empty()),
        ("hostLabels", !spec.host_labels.is_empty()),
        ("namingStrategy", spec.naming_strategy.is_some()),
        ("storage.allowedPaths", !spec.storage.allowed_paths.is_empty()),
        ("A bridge's type", spec.bridges.iter().any(|it| it.type_ != BridgeType::default())),
        ("A storage's path", spec.storage.available_storage.iter().any(|it| it.path.is_some())),
    ];
    fields.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
}

/// What only the agents can do. Another system would fetch a tenant's URL without our guards.
fn needs_libvirt(machine: &Machine) -> Option<&'static str> {
    let spec = &machine.spec;
    let fields = [
        ("a disk's own image; use os", spec.disks.iter().any(|disk| disk.image.is_some())),
        ("a CD drive", spec.disks.iter().any(|disk| disk.cdrom)),
        ("storagePath", spec.storage_path.is_some()),
    ];
    fields.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}

pub struct Backends<'a> {
    pub libvirt: libvirt::Libvirt<'a>,
    pub proxmox: proxmox::Proxmox<'a>,
    pub kubevirt: kubevirt::KubeVirt<'a>,
}

impl Backends<'_> {
    pub fn of(&self, provider: &MachineProvider) -> &dyn Backend {
        match provider.spec.type_ {
            ProviderType::Libvirt => &self.libvirt,
            ProviderType::Proxmox => &self.proxmox,
            ProviderType::Kubevirt => &self.kubevirt,
        }
    }

    /// The keys of the Machines whose guests have changed.
    pub fn news(&self) -> BoxStream<'_, String> {
        stream::select(self.libvirt.news(), self.kubevirt.news()).boxed()
    }

    /// Yields when a ProxmoxConfig or a KubevirtConfig is edited.
    pub fn edits(&self) -> BoxStream<'_, ()> {
        stream::select(edits(&self.proxmox.configs), edits(&self.kubevirt.configs)).boxed()
    }

    pub async fn run(&self, context: &Context) {
        tokio::join!(
            self.libvirt.run(),
            defaults::run(context, &self.proxmox.configs, ProviderType::Proxmox),
            defaults::run(context, &self.kubevirt.configs, ProviderType::Kubevirt),
        );
    }
}
