//! The XKvm reconciler.

use drover_api::condition::Finding;
use drover_api::machines::libvirt::{INSTANCE_LABEL, XKvm, XKvmStatus};
use drover_api::machines::machine::{Cpu, Interface, Network, Os};
use drover_api::machines::{Machine, MachineSpec, READY, RESOURCE_READY, Reference};
use drover_api::units::Size;
use drover_runtime::{Next, Problem, Reconciler, edits, key_in, owners, wake};
use futures::{StreamExt, stream};
use kube::ResourceExt;

use crate::context::{Context, Result};

pub async fn run(context: &Context) {
    let machines = context.machines.changes().flat_map(|machine| stream::iter(owners::<XKvm>(&*machine)));
    let edited = wake(stream::select(edits(&context.providers), edits(&context.networks)), &context.xkvms, |_| true);
    context.runtime.reconcile(&XKvms(context), &context.xkvms, stream::select(machines, edited)).await;
}

struct XKvms<'a>(&'a Context);

impl Reconciler for XKvms<'_> {
    type Object = XKvm;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY, "Creating", "Downloading"];
    const ANNOUNCES_ROUTINE: bool = false;

    async fn reconcile(&self, xkvm: &XKvm, status: &mut XKvmStatus) -> Result<Next> {
        if xkvm.metadata.deletion_timestamp.is_some() {
            return Ok(Next::OnChange);
        }
        let mut wanted = Machine::new("", self.machine(xkvm)?);
        wanted
            .labels_mut()
            .extend(xkvm.labels().get_key_value(INSTANCE_LABEL).map(|(key, value)| (key.clone(), value.clone())));
        let names = drover_api::naming::joined(&[&xkvm.name_any()]);
        let machine = self.0.runtime.keep_child(&self.0.machines, xkvm, &names, wanted, true).await?;
        let machine =
            machine.ok_or_else(|| Problem::new("NameTaken", format!("The Machine {} is another's", names[1])))?;
        status.host = machine.status.as_ref().and_then(|status| status.host.clone());
        status.conditions.set(READY, machine.readiness().unwrap_or(Finding::no("Creating", "Waiting for its Machine")));
        Ok(Next::OnChange)
    }
}

impl XKvms<'_> {
    fn machine(&self, xkvm: &XKvm) -> Result<MachineSpec> {
        let (spec, namespace) = (&xkvm.spec, xkvm.namespace().unwrap_or_default());
        let provider_ref = spec.provider_config_ref.clone().map(|name| Reference { name, namespace: None });
        let bridges = &self.0.find_provider(&namespace, provider_ref.as_ref())?.spec.bridges;
        let (name, eth0) = (
            spec.network_name.as_deref().unwrap_or("default"),
            Interface { name: "eth0".into(), ..Interface::default() },
        );
        let interface = if self.0.networks.get(&key_in(&namespace, name)).is_some() {
            Some(Interface { network_ref: Some(Reference { name: name.into(), namespace: None }), ..eth0 })
        } else if name == "default" && !bridges.iter().any(|bridge| bridge.name == name) {
            bridges.first().map(|_| eth0)
        } else {
            Some(Interface { bridge: Some(name.into()), ..eth0 })
        };
        Ok(MachineSpec {
            provider_ref,
            name: Some(spec.name.clone().unwrap_or_else(|| xkvm.name_any().chars().take(63).collect())),
            cpu: Some(Cpu { cores: spec.vcpu.or(Some(2)), ..Cpu::default() }),
            memory: spec.memory.clone().or(Some(Size::Number(2048))),
            network: Some(Network { interfaces: interface.into_iter().collect() }),
            os: Some(Os::default()),
            storage_path: spec.storage_pool_path.clone(),
            restore: spec.restore,
            ..MachineSpec::default()
        })
    }
}
