//! The Application reconciler: a Kraken manifest's assets first, and then a Machine for each resource.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::machines::application::{ApplicationSpec, ApplicationStatus, NetworkDevice, Resource, StorageDevice};
use drover_api::machines::machine::{Cpu, Disk, Interface, Network, NicModel, PowerState, RESTART_REQUIRED};
use drover_api::machines::provider::ProviderType;
use drover_api::machines::{Application, Image, Machine, MachineProvider, MachineSpec, READY, RESOURCE_READY, kraken};
use drover_api::naming::{joined, some_of};
use drover_api::units::Size;
use drover_runtime::{Next, Problem, Reconciler, edits, is_owned_by, owners, wake};
use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;

use crate::backend::Backends;
use crate::context::{Context, Result};

const PROGRESSING: &str = "Progressing";
/// The reasons of a Machine's that pass by themselves.
const PASSING: [&str; 5] = [RESOURCE_READY, "Creating", "Downloading", "Starting", "Stopping"];
const DOWNLOAD_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn run(context: &Context, backends: &Backends<'_>) {
    let machines = context.machines.changes().flat_map(|machine| stream::iter(owners::<Application>(&*machine)));
    let edited = wake(edits(&context.providers), &context.applications, |_| true);
    context
        .runtime
        .reconcile(&Applications { context, backends }, &context.applications, stream::select(machines, edited))
        .await;
}

struct Applications<'a> {
    context: &'a Context,
    backends: &'a Backends<'a>,
}

impl Reconciler for Applications<'_> {
    type Object = Application;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY, PROGRESSING, "Downloading"];

    async fn reconcile(&self, application: &Application, status: &mut ApplicationStatus) -> Result<Next> {
        let context = self.context;
        if application.metadata.deletion_timestamp.is_some() {
            return Ok(Next::OnChange);
        }
        let faults = |all: Vec<kraken::Problem>| {
            Problem::new("Invalid", some_of(&all.iter().map(ToString::to_string).collect::<Vec<_>>()))
        };
        let spec = &kraken::check(&application.spec).map_err(faults)?;
        let provider =
            &context.find_provider(&application.namespace().unwrap_or_default(), spec.provider_ref.as_ref())?;
        // Later each Machine waits for its own assets, so that one bad URL cannot hold up other edits.
        let is_applied = !context.machines.filter(|machine| is_owned_by(machine, application)).is_empty();
        if provider.spec.type_ == ProviderType::Libvirt
            && !is_applied
            && let Some(news) = self.backends.libvirt.assets_progress(application, provider)?
        {
            status.conditions.set(READY, Finding::no("Downloading", news));
            return Ok(Next::After(DOWNLOAD_POLL_INTERVAL));
        }

        let keep = async |resource: Resource| {
            let (names, wanted) = (
                joined(&[&application.name_any(), &resource.name]),
                Machine::new("", machine(spec, &resource, provider)),
            );
            let kept = context.runtime.keep_child(&context.machines, application, &names, wanted, true).await?;
            kept.ok_or_else(|| Problem::new("NameTaken", format!("The Machine {} is another's", names[1])))
        };
        let machines: Vec<_> = stream::iter(spec.resources.clone()).map(keep).buffered(16).try_collect().await?;
        let leaving = context.machines.prune(application, &machines).await?;
        let lacks_tools = provider.spec.guest_tools.is_none() && spec.resources.iter().any(is_windows);
        status.conditions.set_unsupported(
            lacks_tools.then(|| "os: windows attaches nothing, since the provider has no guestTools".into()).as_slice(),
        );
        sum_up(&machines, leaving, status);
        Ok(Next::OnChange)
    }
}

fn sum_up(machines: &[Arc<Machine>], leaving: usize, status: &mut ApplicationStatus) {
    let findings: Vec<_> = machines.iter().filter_map(|it| Some((it.name_any(), it.readiness()?))).collect();
    let ready = findings.iter().filter(|(_, it)| it.holds == Some(true)).count();
    let waits =
        |it: &&Arc<Machine>| it.status.as_ref().is_some_and(|status| status.conditions.is_true(RESTART_REQUIRED));
    let restart = match &machines.iter().filter(waits).map(|it| it.name_any()).collect::<Vec<_>>()[..] {
        [] => String::new(),
        names => format!(". A change to {} waits for state: shutoff, and then running", some_of(names)),
    };
    let count = format!("{ready} of {} Machines are ready", machines.len());
    let finding = match findings.iter().find(|(_, it)| !PASSING.contains(&&*it.reason)) {
        Some((name, trouble)) => Finding::no(&trouble.reason, format!("The Machine {name}: {}", trouble.message)),
        None if leaving > 0 => Finding::no(PROGRESSING, format!("{count}, and {leaving} are being deleted")),
        None if ready < machines.len() => Finding::no(PROGRESSING, count),
        None => Finding::yes(RESOURCE_READY, count + &restart),
    };
    status.ready_machines = ready as u32;
    status.conditions.set(READY, finding);
}

fn is_windows(resource: &Resource) -> bool {
    resource.spec.os.as_deref() == Some("windows")
}

fn machine(application: &ApplicationSpec, resource: &Resource, provider: &MachineProvider) -> MachineSpec {
    let (spec, cloud_init) = (&resource.spec, resource.spec.cloud_init_data.clone().unwrap_or_default());
    let disk = |device: &StorageDevice| {
        let asset = application.assets.iter().find(|asset| Some(&asset.name) == device.source.as_ref());
        Disk {
            name: device.name.clone(),
            size: device.capacity.map(Size::exactly),
            boot_order: device.boot,
            image: asset.map(|asset| Image { url: asset.url.clone(), sha256: asset.sha256.clone() }),
            cdrom: device.type_ == kraken::CDROM,
            ..Disk::default()
        }
    };
    let tools = provider.spec.guest_tools.clone().filter(|_| is_windows(resource));
    let tools =
        tools.map(|image| Disk { name: "guest-tools".into(), image: Some(image), cdrom: true, ..Disk::default() });
    let interface = |device: &NetworkDevice| {
        let model = match &*device.type_ {
            "intel_e1000" => NicModel::E1000,
            "rtl8139" => NicModel::Rtl8139,
            _ => NicModel::Virtio,
        };
        Interface { name: device.name.clone(), vlan: Some(device.vlan), model: Some(model), ..Interface::default() }
    };
    let mut tags = BTreeMap::<String, String>::new();
    for tag in &spec.tags {
        // Two values for one key are both kept, the second whole.
        let (key, value) = tag.split_once(':').filter(|(key, _)| !tags.contains_key(*key)).unwrap_or((tag, ""));
        tags.entry(key.into()).or_insert(value.into());
    }
    MachineSpec {
        provider_ref: application.provider_ref.clone(),
        name: Some(resource.name.clone()),
        description: spec.description.clone(),
        cpu: Some(Cpu { cores: Some(spec.cpu.max(1)), ..Cpu::default() }),
        memory: Some(Size::exactly(spec.memory)),
        firmware: Some(spec.machine_type),
        disks: spec.storage_devices.iter().map(disk).chain(tools).collect(),
        network: Some(Network { interfaces: spec.network_devices.iter().map(interface).collect() }),
        user_data: cloud_init.user_data,
        meta_data: cloud_init.meta_data,
        tags,
        power_state: Some(if spec.state == "running" { PowerState::Running } else { PowerState::Stopped }),
        restore: application.restore,
        ..MachineSpec::default()
    }
}
