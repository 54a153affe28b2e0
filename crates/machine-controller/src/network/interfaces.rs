//! Gives each of a Machine's interfaces its bridge, VLAN, MAC and address.

use std::net::Ipv4Addr;

use drover_api::machines::machine::{Interface, ResolvedInterface};
use drover_api::machines::provider::MachineProviderSpec;
use drover_api::machines::{Machine, MachineStatus, NetworkConfiguration, READY};
use drover_runtime::{Problem, key, key_in};
use ipnet::Ipv4Net;
use kube::ResourceExt;
use sha2::{Digest, Sha256};

use super::addresses::{Holders, Slot, pools, slot};
use super::rules::Rules;
use crate::blueprint::{invalid, not_allowed, require_distinct};
use crate::context::{Context, Result};

/// Locally administered, with 40 bits of a digest.
fn mac(id: &str, interface: &str) -> String {
    Sha256::digest(format!("{id}/{interface}"))[..5].iter().fold("52".into(), |mac, byte| format!("{mac}:{byte:02x}"))
}

struct Wiring<'a> {
    context: &'a Context,
    rules: Rules,
    holders: &'a Holders,
    machine: &'a Machine,
    status: &'a MachineStatus,
    provider: &'a MachineProviderSpec,
    /// By this Machine's earlier interfaces.
    taken: Vec<Slot>,
}

pub fn resolve(
    context: &Context,
    holders: &Holders,
    machine: &Machine,
    status: &MachineStatus,
    provider: &MachineProviderSpec,
) -> Result<Vec<ResolvedInterface>> {
    let wanted = machine.spec.network.as_ref().map_or(&[][..], |network| &network.interfaces);
    require_distinct("interfaces", wanted.iter().map(|interface| &interface.name))?;
    let mut wiring =
        Wiring { context, rules: super::rules(context), holders, machine, status, provider, taken: Vec::new() };
    wanted.iter().map(|interface| wiring.interface(interface)).collect()
}

/// Takes down the links of networks that the Machine has lost the right to.
pub fn enforce(context: &Context, machine: &Machine, interfaces: &mut [ResolvedInterface]) {
    let (rules, namespace) = (super::rules(context), machine.namespace().unwrap_or_default());
    for interface in interfaces {
        let network = interface.network.as_ref().and_then(|name| context.networks.get(name));
        interface.unplugged = network.is_some_and(|network| !rules.may_use(&namespace, &network));
    }
}

impl Wiring<'_> {
    fn interface(&mut self, spec: &Interface) -> Result<ResolvedInterface> {
        let earlier = self.status.resolved.iter().flat_map(|it| &it.interfaces).find(|it| it.name == spec.name);
        let bridges = &self.provider.bridges;
        // A new order of the provider's bridges must not move it.
        let kept = earlier.map(|it| &it.bridge).filter(|name| bridges.iter().any(|bridge| bridge.name == **name));
        let bridge =
            bridges.iter().find(|bridge| spec.bridge.as_ref().or(kept).is_none_or(|name| bridge.name == *name));
        let bridge = bridge.ok_or_else(|| {
            not_allowed(format!("The provider's bridges lack {}", spec.bridge.as_deref().unwrap_or("one for it")))
        })?;
        let fixed = spec.ipv4.as_ref().map(|text| {
            text.parse::<Ipv4Net>().map_err(|_| invalid(format!("{text} is not an address with a prefix")))
        });
        let mut resolved = ResolvedInterface {
            name: spec.name.clone(),
            mac: mac(self.status.machine_id.as_deref().unwrap_or_default(), &spec.name),
            model: spec.model.unwrap_or_default(),
            bridge: bridge.name.clone(),
            bridge_type: bridge.type_,
            vlan: spec.vlan.unwrap_or(0),
            ipv4: spec.ipv4.clone(),
            ..ResolvedInterface::default()
        };
        let fixed = fixed.transpose()?.map(|net| net.addr());
        match &spec.network_ref {
            Some(_) if spec.vlan.is_some() => {
                return Err(invalid(format!("{} has both a networkRef and a vlan", spec.name)));
            }
            Some(reference) => {
                let namespace = self.machine.namespace().unwrap_or_default();
                let name = key_in(reference.namespace.as_ref().unwrap_or(&namespace), &reference.name);
                // A network that is not for this namespace is not revealed to it.
                let network = self.context.networks.get(&name).filter(|it| self.rules.may_use(&namespace, it));
                let network = network.ok_or_else(|| {
                    Problem::new(
                        "NetworkNotFound",
                        format!("There is no NetworkConfiguration {name} that {namespace} may use"),
                    )
                })?;
                self.join(
                    spec,
                    &network,
                    fixed,
                    earlier.filter(|it| it.network.as_ref() == Some(&name)),
                    &mut resolved,
                )?;
            }
            None if spec.subnet.is_some() => {
                return Err(invalid(format!("{} has a subnet, and no networkRef", spec.name)));
            }
            None if self.rules.is_walled(resolved.vlan) => {
                return Err(not_allowed(format!("VLAN {} belongs to an isolated network", resolved.vlan)));
            }
            None => {}
        }
        if !bridge.allows(resolved.vlan) {
            return Err(not_allowed(format!(
                "The provider does not allow VLAN {} on the bridge {}",
                resolved.vlan, bridge.name
            )));
        }
        if let Some(gateway) = &spec.gateway {
            resolved.gateway = Some(
                gateway.parse::<Ipv4Addr>().map_err(|_| invalid(format!("{gateway} is not an address")))?.to_string(),
            );
        }
        match slot(&resolved) {
            Some(slot) if self.taken.contains(&slot) || !self.holders.is_free_for(&key(self.machine), slot) => {
                return Err(Problem::new(
                    "AddressInUse",
                    format!("Another interface on VLAN {} has {}", slot.0, slot.1),
                ));
            }
            slot => self.taken.extend(slot),
        }
        Ok(resolved)
    }

    fn join(
        &self,
        spec: &Interface,
        network: &NetworkConfiguration,
        fixed: Option<Ipv4Addr>,
        earlier: Option<&ResolvedInterface>,
        resolved: &mut ResolvedInterface,
    ) -> Result<()> {
        let (name, vlan) = (key(network), network.spec.vlan_id());
        if !super::is_usable(network) || (earlier.is_none() && network.metadata.deletion_timestamp.is_some()) {
            let why =
                network.status.as_ref().and_then(|it| it.conditions.get(READY)).filter(|_| super::is_refused(network));
            return Err(Problem::new(
                "NetworkNotReady",
                format!("{name}: {}", why.map_or("It is being changed or deleted", |it| &it.message)),
            ));
        }
        let mut pools = pools(&network.spec)?;
        pools.retain(|pool| spec.subnet.is_none() || pool.name == spec.subnet);
        if pools.is_empty() {
            return Err(invalid(format!("{name} has no subnet {}", spec.subnet.as_deref().unwrap_or_default())));
        }
        let offer = |address| Some((pools.iter().find(|pool| pool.offers(address))?, address));
        let is_ours = |it: &Slot| self.holders.is_free_for(&key(self.machine), (vlan, it.1));
        let (pool, address) = if let Some(fixed) = fixed {
            offer(fixed).ok_or_else(|| invalid(format!("{fixed} is not an address that {name} hands out")))?
        } else {
            let free = || pools.iter().find_map(|pool| Some((pool, self.holders.first_free(vlan, pool, &self.taken)?)));
            let kept = earlier.and_then(slot).filter(is_ours).and_then(|(_, address)| offer(address));
            kept.or_else(free).ok_or_else(|| Problem::new(super::EXHAUSTED, format!("{name} has no free address")))?
        };
        let ipv4 = format!("{address}/{}", pool.net.prefix_len());
        if spec.ipv4.as_ref().is_some_and(|given| *given != ipv4) {
            return Err(invalid(format!("In {name} the address of {} must be written {ipv4}", spec.name)));
        }
        (resolved.network, resolved.vlan, resolved.dns) = (Some(name), vlan, network.spec.dns.clone());
        resolved.ipv4 = Some(ipv4);
        resolved.gateway = pool.gateway.map(|gateway| gateway.to_string());
        Ok(())
    }
}
