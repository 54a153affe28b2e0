//! The NetworkConfiguration and NetworkNamespace reconcilers.

pub mod addresses;
pub mod interfaces;
mod rules;

use drover_api::condition::Finding;
use drover_api::machines::machine::ResolvedInterface;
use drover_api::machines::network::NetworkConfigurationStatus;
use drover_api::machines::{Machine, NetworkConfiguration, NetworkNamespace, READY, RESOURCE_READY, ReadyStatus};
use drover_runtime::{Next, Problem, Reconciler, key, wake};
use futures::StreamExt;
use futures::stream::select_all;

use self::rules::Rules;
use crate::context::{Context, FINALIZER, Result};

const EXHAUSTED: &str = "Exhausted";

pub async fn run(context: &Context) {
    // The counts are for people, so a burst of Machines need not write them each time.
    let machines =
        context.machines.changes().ready_chunks(4096).then(|_| tokio::time::sleep(std::time::Duration::from_secs(1)));
    let changes = select_all([
        machines.boxed(),
        context.networks.changes().map(drop).boxed(),
        context.segments.changes().map(drop).boxed(),
    ]);
    let (networks, segments) = (Networks(context), Segments(context));
    tokio::join!(
        context.runtime.reconcile(&networks, &context.networks, wake(changes, &context.networks, |_| true)),
        context.runtime.reconcile(
            &segments,
            &context.segments,
            wake(context.segments.changes(), &context.segments, |_| true)
        ),
    );
}

fn verdict(network: &NetworkConfiguration) -> Option<bool> {
    let ready = network.status.as_ref()?.conditions.current(READY, network.metadata.generation)?;
    Some([RESOURCE_READY, EXHAUSTED].contains(&&*ready.reason))
}

fn is_usable(network: &NetworkConfiguration) -> bool {
    verdict(network) == Some(true)
}

fn is_refused(network: &NetworkConfiguration) -> bool {
    verdict(network) == Some(false)
}

fn rules(context: &Context) -> Rules {
    Rules { networks: context.networks.all(), segments: context.segments.all() }
}

fn has_interface(machine: &Machine, wanted: impl Fn(&ResolvedInterface) -> bool) -> bool {
    machine.status.iter().flat_map(|status| &status.resolved).flat_map(|it| &it.interfaces).any(wanted)
}

struct Networks<'a>(&'a Context);

impl Networks<'_> {
    fn examine(&self, network: &NetworkConfiguration, status: &mut NetworkConfigurationStatus) -> Result<Finding> {
        let (rules, vlan, pools) = (rules(self.0), network.spec.vlan_id(), addresses::pools(&network.spec)?);
        rules.check_network(network)?;
        if let Some(wall) = rules.wall(network) {
            let wall_of = |name: &String| self.0.networks.get(name).and_then(|other| rules.wall(&other));
            let is_outsider = |it: &ResolvedInterface| {
                it.vlan == vlan && !it.unplugged && it.network.as_ref().and_then(wall_of).as_ref() != Some(&wall)
            };
            if let Some(machine) =
                self.0.machines.filter(|machine| has_interface(machine, is_outsider)).iter().map(|it| key(&**it)).min()
            {
                return Err(Problem::new(
                    "VlanShared",
                    format!("The Machine {machine} is on VLAN {vlan}, and is not in {wall}"),
                ));
            }
        }
        let holders = self.0.addresses.lock();
        status.allocated_addresses = pools.iter().map(|pool| holders.count(vlan, pool)).sum();
        status.available_addresses = pools.iter().map(addresses::Pool::size).sum::<u64>() - status.allocated_addresses;
        Ok(match status.available_addresses {
            _ if network.metadata.deletion_timestamp.is_some() => {
                Finding::yes("InUse", "It goes once no Machine is on it")
            }
            0 => Finding::no(EXHAUSTED, "Every address is taken"),
            _ => Finding::yes(RESOURCE_READY, "Machines can use it"),
        })
    }
}

impl Reconciler for Networks<'_> {
    type Object = NetworkConfiguration;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];

    async fn reconcile(&self, network: &NetworkConfiguration, status: &mut NetworkConfigurationStatus) -> Result<Next> {
        let name = Some(key(network));
        let is_needed = network.metadata.deletion_timestamp.is_none()
            || !self.0.machines.filter(|machine| has_interface(machine, |it| it.network == name)).is_empty();
        if !self.0.networks.set_finalizer(network, FINALIZER, is_needed).await? {
            let ready = self.examine(network, status).unwrap_or_else(Finding::from);
            status.conditions.set(READY, ready);
        }
        Ok(Next::OnChange)
    }
}

struct Segments<'a>(&'a Context);

impl Reconciler for Segments<'_> {
    type Object = NetworkNamespace;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];

    async fn reconcile(&self, segment: &NetworkNamespace, status: &mut ReadyStatus) -> Result<Next> {
        let ready = Finding::yes(RESOURCE_READY, "It applies to the NetworkConfigurations within its range");
        status.conditions.set(READY, rules(self.0).check_segment(segment).map_or_else(Finding::from, |()| ready));
        Ok(Next::OnChange)
    }
}
