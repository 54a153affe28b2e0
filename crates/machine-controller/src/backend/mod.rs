//! What a type of provider must do. All else about a Machine is the same on each.

pub mod libvirt;

use std::time::Duration;

use async_trait::async_trait;
use drover_api::machines::machine::Blueprint;
use drover_api::machines::provider::MachineProviderSpec;
use drover_api::machines::{Machine, MachineProvider, MachineStatus};
use futures::stream::BoxStream;

use crate::context::Result;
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

    /// For `spec.restore`: sets the ID and the host of the guest that was deleted.
    async fn find_deleted(
        &self,
        machine: &Machine,
        provider: &MachineProvider,
        status: &mut MachineStatus,
    ) -> Result<()>;

    /// Takes the guest a step closer. It may create it only while `status.created` is false, and an error must never
    /// be taken for its absence.
    async fn converge(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting>;

    /// Stops the guest as `job.power` says, and then deletes it.
    async fn remove(&self, job: &Job<'_>, status: &mut MachineStatus) -> Result<Sighting>;

    /// How often to look at a guest that is at rest, if no event tells.
    fn poll_interval(&self) -> Option<Duration> {
        None
    }
}

pub struct Backends<'a> {
    pub libvirt: libvirt::Libvirt<'a>,
}

impl Backends<'_> {
    pub fn of(&self, _: &MachineProvider) -> &dyn Backend {
        &self.libvirt
    }

    /// The keys of the Machines whose guests have changed.
    pub fn news(&self) -> BoxStream<'_, String> {
        self.libvirt.news()
    }

    pub async fn run(&self) {
        self.libvirt.run().await;
    }
}
