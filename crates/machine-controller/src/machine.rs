//! The Machine reconciler.

use std::collections::HashMap;
use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::machines::machine::{Phase, PowerState, RESTART_REQUIRED, SYNCED};
use drover_api::machines::{Machine, MachineProvider, MachineStatus, READY, RESOURCE_READY};
use drover_api::units::Interval;
use drover_runtime::{Next, Problem, Reconciler, edits, key, wake};
use futures::StreamExt;
use futures::stream::{self, select_all};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::backend::{Backends, Job, Power, Sighting, State};
use crate::blueprint::Sources;
use crate::context::{Context, FINALIZER, Result};
use crate::network::addresses::slot;
use crate::network::interfaces;
use crate::provider::is_used_by;
use crate::restore;
use crate::seed::{self, Seed};

const STOP_TIMEOUT: Duration = Duration::from_mins(2);
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(context: &Context, backends: &Backends<'_>) {
    let reconciler = Machines { context, backends, admitted: Mutex::default() };
    let machines = &context.machines;
    let is_stuck = |it: &Machine| !it.status.as_ref().is_some_and(|status| status.conditions.is_true(SYNCED));
    let gone = machines.changes().filter(|it| std::future::ready(machines.get(&key(&**it)).is_none())).map(|it| {
        context.addresses.lock().set(&key(&*it), []);
        reconciler.admitted.lock().remove(&key(&*it));
    });
    let secrets = context.secrets.changes().flat_map(|secret| {
        let name = |it: &Machine| it.spec.user_data_secret_ref.as_ref().map(|reference| reference.name.clone());
        stream::iter(machines.filter(|it| it.metadata.namespace == secret.namespace && name(it) == secret.name))
            .map(|it| key(&*it))
    });
    let edits = select_all([
        edits(&context.classes),
        edits(&context.providers),
        edits(&context.networks),
        edits(&context.segments),
        backends.edits(),
    ]);
    let freed = stream::select(gone, context.networks.changes().map(drop));
    let wake = select_all([
        wake(edits, machines, |_| true),
        wake(freed, machines, is_stuck),
        secrets.boxed(),
        backends.news(),
    ]);
    context.runtime.reconcile(&reconciler, machines, wake).await;
}

struct Machines<'a> {
    context: &'a Context,
    backends: &'a Backends<'a>,
    /// The provider of each Machine that counts against a limit, since its status may not say so yet.
    admitted: Mutex<HashMap<String, String>>,
}

impl Reconciler for Machines<'_> {
    type Object = Machine;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] =
        &[RESOURCE_READY, "Creating", "Downloading", "Starting", "Stopping", "Terminating"];
    const ANNOUNCES_ROUTINE: bool = false;

    fn report_failure(status: &mut MachineStatus, reason: &str, message: &str) {
        status.conditions.set(READY, Finding::no(reason, message));
        status.phase.get_or_insert_default();
    }

    async fn reconcile(&self, machine: &Machine, status: &mut MachineStatus) -> Result<Next> {
        let (context, is_deleted) = (self.context, machine.metadata.deletion_timestamp.is_some());
        let is_needed = !is_deleted || status.resolved.is_some();
        if context.machines.set_finalizer(machine, FINALIZER, is_needed).await? || !is_needed {
            return Ok(Next::OnChange);
        }
        let provider = match &status.provider {
            Some(name) => context
                .providers
                .get(name)
                .ok_or_else(|| Problem::new("ProviderNotFound", format!("The MachineProvider {name} is gone"))),
            None => context.find_provider(&machine.namespace().unwrap_or_default(), machine.spec.provider_ref.as_ref()),
        }?;
        context.require_trusted(&provider)?;

        let seed = if is_deleted { None } else { self.sync(machine, &provider, status).await? };
        if let Some(resolved) = &mut status.resolved {
            interfaces::enforce(context, machine, &mut resolved.interfaces);
        }
        let (Some(id), Some(blueprint)) = (status.machine_id.clone(), status.resolved.clone()) else {
            return Ok(Next::OnChange);
        };
        let stop_timeout = machine
            .spec
            .stop_timeout
            .as_ref()
            .or(provider.spec.stop_timeout.as_ref())
            .map_or(STOP_TIMEOUT, Interval::get);
        let (backend, power) = (self.backends.of(&provider), power(machine, stop_timeout, status));
        let job = Job {
            machine,
            provider: &provider,
            id: &id,
            blueprint: &blueprint,
            seed: seed.as_ref(),
            power,
            stop_timeout,
        };
        let sighting = if is_deleted {
            status.phase = Some(Phase::Terminating);
            backend.remove(&job, status).await
        } else {
            backend.converge(&job, status).await
        };
        match sighting.inspect_err(|_| status.state = status.state.take().map(|_| "unknown".into()))? {
            Sighting::Absent if is_deleted => {
                context.machines.set_finalizer(machine, FINALIZER, false).await?;
                *status = machine.status.clone().unwrap_or_default();
                Ok(Next::OnChange)
            }
            sighting => {
                let is_at_rest = report(sighting, power, is_deleted, status);
                Ok(if is_at_rest { backend.poll_interval() } else { Some(RECHECK_INTERVAL) }
                    .map_or(Next::OnChange, Next::After))
            }
        }
    }
}

impl Machines<'_> {
    /// Brings the blueprint up to date. A guest that exists goes on as it was if that fails.
    async fn sync(
        &self,
        machine: &Machine,
        provider: &MachineProvider,
        status: &mut MachineStatus,
    ) -> Result<Option<Seed>> {
        let resolved = self.resolve(machine, provider, status).await;
        let synced = resolved
            .as_ref()
            .map_or_else(|problem| problem.clone().into(), |_| Finding::yes("Synced", "The spec can be followed"));
        status.conditions.set(SYNCED, synced);
        if status.resolved.is_none() || (status.disk_bytes.is_empty() && !status.created) {
            resolved.map(Some)
        } else {
            Ok(resolved.ok())
        }
    }

    async fn resolve(&self, machine: &Machine, provider: &MachineProvider, status: &mut MachineStatus) -> Result<Seed> {
        let (context, backend) = (self.context, self.backends.of(provider));
        context.admit(&machine.namespace().unwrap_or_default(), provider)?;
        let (spec, mut remarks) = (&backend.complete(provider), Vec::new());
        let (classes, provider_name) = (&context.classes.all(), &provider.name_any());
        let mut blueprint =
            Sources { machine, status, classes, provider_name, provider: spec }.resolve(&mut remarks)?;
        status.conditions.set_unsupported(&remarks);
        let user_data = seed::user_data(&context.secrets, machine).await?;
        if status.machine_id.is_none() && machine.spec.restore {
            restore::choose(machine, backend.find_deleted(machine, provider).await?, status)?;
        }

        let mut next = MachineStatus { machine_id: status.machine_id.clone().or(machine.uid()), ..status.clone() };
        let mut holders = context.addresses.lock();
        blueprint.interfaces = interfaces::resolve(context, &holders, machine, &next, spec)?;
        if let Some(what) = backend.refusal(machine, &blueprint) {
            return Err(Problem::new("Unsupported", format!("The provider does not support {what}")));
        }
        let seed =
            seed::build(machine, next.machine_id.as_deref().unwrap_or_default(), &blueprint, user_data.as_deref())?;
        if next.provider.is_none() {
            self.admit(machine, provider)?;
        }
        let slots: Vec<_> = blueprint.interfaces.iter().filter_map(slot).collect();
        let dropped = status
            .resolved
            .iter()
            .flat_map(|it| &it.interfaces)
            .filter_map(slot)
            .filter(|it| status.created && !slots.contains(it));
        next.retired_addresses.extend(dropped.map(|(vlan, address)| format!("{vlan}/{address}")));
        next.ip_addresses = slots.iter().map(|(_, address)| address.to_string()).collect();
        (next.provider, next.resolved) = (Some(key(provider)), Some(blueprint));
        holders.set(&key(machine), machine.status.iter().chain([&next]));
        *status = next;
        Ok(seed)
    }

    fn admit(&self, machine: &Machine, provider: &MachineProvider) -> Result<()> {
        let (name, own) = (key(provider), key(machine));
        if provider.metadata.deletion_timestamp.is_some() {
            return Err(Problem::new("ProviderNotFound", format!("The MachineProvider {name} is being deleted")));
        }
        let Some(limit) = provider.spec.capabilities.max_machines else { return Ok(()) };
        let mut admitted = self.admitted.lock();
        let counts = |it: &Machine| key(it) != own && (is_used_by(&name, it) || admitted.get(&key(it)) == Some(&name));
        if self.context.machines.filter(counts).len() >= limit as usize {
            return Err(Problem::new("ProviderFull", format!("The MachineProvider {name} allows {limit} Machines")));
        }
        admitted.insert(own, name);
        Ok(())
    }
}

fn power(machine: &Machine, patience: Duration, status: &mut MachineStatus) -> Power {
    if machine.metadata.deletion_timestamp.is_none() && machine.spec.power_state != Some(PowerState::Stopped) {
        status.stopping_since = None;
        return Power::On;
    }
    let waited = status.stopping_since.as_ref().map(|since| since.0.duration_until(Timestamp::now()).unsigned_abs());
    if waited.unwrap_or_default() >= patience { Power::Off } else { Power::ShutDown }
}

/// Returns whether the guest is as it should be.
fn report(sighting: Sighting, power: Power, is_deleted: bool, status: &mut MachineStatus) -> bool {
    let (phase, state, ready) = match sighting {
        Sighting::Unrecorded if status.created => return false,
        Sighting::Moving => {
            status.state = Some("moving".into());
            return false;
        }
        Sighting::Unrecorded => (Phase::Creating, None, Finding::no("Creating", "The guest is being made")),
        Sighting::Waiting(reason, message) if status.created => {
            status.conditions.set(READY, Finding::no(reason, message));
            return false;
        }
        Sighting::Waiting(reason, message) => {
            (if status.host.is_some() { Phase::Creating } else { Phase::Pending }, None, Finding::no(reason, message))
        }
        Sighting::Absent => {
            let message =
                "Someone else removed the guest, and it is not made anew. Delete the Machine, and create it again";
            (Phase::Failed, None, Finding::no("GuestMissing", message))
        }
        Sighting::Present { state, needs_restart } => {
            status.created = true;
            if state == State::Stopped {
                (status.stopping_since, status.retired_addresses) = (None, Vec::new());
            } else if power != Power::On {
                status.stopping_since.get_or_insert(Time(Timestamp::now()));
            }
            if needs_restart || !status.retired_addresses.is_empty() {
                let message = "A change waits for a restart: set powerState to Stopped, and then to Running";
                status.conditions.set(RESTART_REQUIRED, Finding::yes("SpecChanged", message));
            } else {
                status.conditions.remove(RESTART_REQUIRED);
            }
            let (phase, ready) = match (state, power) {
                (State::Running, Power::On) => (Phase::Running, Finding::yes(RESOURCE_READY, "The guest is running")),
                (State::Paused, Power::On) => {
                    (Phase::Running, Finding::no("Paused", "A person or an I/O error has paused the guest"))
                }
                (State::Stopped, Power::On) => (Phase::Stopped, Finding::no("Starting", "The guest is being started")),
                (State::Stopped, _) => (Phase::Stopped, Finding::yes(RESOURCE_READY, "The guest is stopped")),
                _ => (
                    Phase::Stopping,
                    Finding::no("Stopping", "The guest was asked to shut down, and has until stopTimeout"),
                ),
            };
            (phase, Some(format!("{state:?}").to_lowercase()), ready)
        }
    };
    let is_at_rest = ready.holds == Some(true) && !is_deleted;
    (status.phase, status.state) = (Some(if is_deleted { Phase::Terminating } else { phase }), state);
    status.conditions.set(READY, ready);
    is_at_rest
}
