//! Which addresses a network has, and who holds each.
//!
//! An address is in its Machine's status before a guest hears of it, so the ledger can be rebuilt from those.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use drover_api::machines::machine::ResolvedInterface;
use drover_api::machines::network::NetworkConfigurationSpec;
use drover_api::machines::{Machine, MachineStatus};
use drover_runtime::key;
use ipnet::Ipv4Net;
use parking_lot::{Mutex, MutexGuard};

use crate::blueprint::invalid;
use crate::context::Result;

/// An address on a VLAN.
pub type Slot = (u16, Ipv4Addr);

/// A subnet, or the whole of a network that has none.
pub struct Pool {
    pub name: Option<String>,
    pub net: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    pub usable: Vec<RangeInclusive<u32>>,
}

pub fn cidr(text: &str) -> Result<Ipv4Net> {
    let net: Ipv4Net = text.parse().map_err(|_| invalid(format!("{text} is not a CIDR")))?;
    if net == net.trunc() {
        Ok(net)
    } else {
        Err(invalid(format!("{text} has host bits set; did you mean {}?", net.trunc())))
    }
}

pub fn overlap(a: Ipv4Net, b: Ipv4Net) -> bool {
    a.contains(&b) || b.contains(&a)
}

pub fn pools(spec: &NetworkConfigurationSpec) -> Result<Vec<Pool>> {
    let gateway = |text: Option<&String>, net: Ipv4Net| {
        let parse = |text: &String| {
            text.parse()
                .ok()
                .filter(|it: &Ipv4Addr| net.contains(it))
                .ok_or_else(|| invalid(format!("The gateway {text} is not in {net}")))
        };
        text.map(parse).transpose()
    };
    let whole = cidr(&spec.cidr)?;
    let common = gateway(spec.gateway.as_ref(), whole)?;
    let mut pools = Vec::<Pool>::new();
    for subnet in &spec.subnets {
        let net = cidr(&subnet.cidr)?;
        if !whole.contains(&net) {
            return Err(invalid(format!("The subnet {} is not within {whole}", subnet.name)));
        } else if let Some(other) =
            pools.iter().find(|it| overlap(it.net, net) || it.name.as_ref() == Some(&subnet.name))
        {
            return Err(invalid(format!("The subnet {} overlaps {}, or has its name", subnet.name, other.net)));
        }
        let gateway = gateway(subnet.gateway.as_ref(), net)?.or(common.filter(|it| net.contains(it)));
        pools.push(Pool { name: Some(subnet.name.clone()), net, gateway, usable: Vec::new() });
    }
    if pools.is_empty() {
        pools.push(Pool { name: None, net: whole, gateway: common, usable: Vec::new() });
    }

    let servers = spec.dns.iter().flat_map(|dns| &dns.servers).filter_map(|server| server.parse().ok());
    let singles =
        pools.iter().filter_map(|pool| pool.gateway).chain(common).chain(servers).map(|it: Ipv4Addr| Ok(it.into()));
    let holes: Vec<Ipv4Net> = spec.reserved.iter().map(|text| cidr(text)).chain(singles).collect::<Result<_>>()?;
    for pool in &mut pools {
        let ends = pool.net.hosts().next().zip(pool.net.hosts().next_back());
        pool.usable.extend(ends.map(|(first, last)| first.to_bits()..=last.to_bits()));
        for (from, to) in holes.iter().map(|hole| (hole.network().to_bits(), hole.broadcast().to_bits())) {
            let cut = |range: &RangeInclusive<u32>| {
                let (start, end) = (*range.start(), *range.end());
                [
                    from.checked_sub(1).map(|before| start..=end.min(before)),
                    to.checked_add(1).map(|after| start.max(after)..=end),
                ]
            };
            pool.usable = pool.usable.iter().flat_map(cut).flatten().filter(|range| !range.is_empty()).collect();
        }
    }
    Ok(pools)
}

impl Pool {
    pub fn offers(&self, address: Ipv4Addr) -> bool {
        self.usable.iter().any(|range| range.contains(&address.to_bits()))
    }

    pub fn size(&self) -> u64 {
        self.usable.iter().map(|range| u64::from(range.end() - range.start()) + 1).sum()
    }
}

pub fn slot(interface: &ResolvedInterface) -> Option<Slot> {
    Some((interface.vlan, interface.ipv4.as_ref()?.parse::<Ipv4Net>().ok()?.addr()))
}

fn slots(status: &MachineStatus) -> impl Iterator<Item = Slot> {
    let retired =
        |text: &String| text.split_once('/').and_then(|(vlan, address)| vlan.parse().ok().zip(address.parse().ok()));
    status
        .resolved
        .iter()
        .flat_map(|it| &it.interfaces)
        .filter_map(slot)
        .chain(status.retired_addresses.iter().filter_map(retired))
}

#[derive(Default)]
pub struct Ledger(Mutex<Holders>);

#[derive(Default)]
pub struct Holders {
    /// The key of each address's Machine.
    by_slot: BTreeMap<Slot, String>,
    by_machine: HashMap<String, Vec<Slot>>,
}

impl Ledger {
    pub fn load(&self, machines: &[Arc<Machine>]) {
        for machine in machines {
            self.lock().set(&key(&**machine), &machine.status);
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Holders> {
        self.0.lock()
    }
}

impl Holders {
    /// From now on the Machine holds the addresses in these statuses, and no others.
    pub fn set<'a>(&mut self, machine: &str, statuses: impl IntoIterator<Item = &'a MachineStatus>) {
        for slot in self.by_machine.remove(machine).unwrap_or_default() {
            self.by_slot.remove(&slot);
        }
        for slot in statuses.into_iter().flat_map(slots) {
            if self.by_slot.entry(slot).or_insert_with(|| machine.into()) == machine {
                self.by_machine.entry(machine.into()).or_default().push(slot);
            }
        }
    }

    pub fn is_free_for(&self, machine: &str, slot: Slot) -> bool {
        self.by_slot.get(&slot).is_none_or(|holder| holder == machine)
    }

    pub fn first_free(&self, vlan: u16, pool: &Pool, taken: &[Slot]) -> Option<Ipv4Addr> {
        let mut all = pool.usable.iter().cloned().flatten().map(Ipv4Addr::from_bits);
        all.find(|address| !self.by_slot.contains_key(&(vlan, *address)) && !taken.contains(&(vlan, *address)))
    }

    pub fn count(&self, vlan: u16, pool: &Pool) -> u64 {
        let held = |range: &RangeInclusive<u32>| {
            self.by_slot.range((vlan, (*range.start()).into())..=(vlan, (*range.end()).into())).count()
        };
        pool.usable.iter().map(held).sum::<usize>() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_usable_address_is_handed_out_exactly_once(holes in prop::collection::vec((0_u8..32, 28_u8..33), 0..4), gateway in 0_u8..32) {
            let holes: Vec<_> = holes.iter().map(|(last, prefix)| Ipv4Net::new([10, 0, 0, *last].into(), *prefix).unwrap().trunc()).collect();
            let (reserved, gateway) = (holes.iter().map(ToString::to_string).collect(), Ipv4Addr::new(10, 0, 0, gateway));
            let spec = NetworkConfigurationSpec { cidr: "10.0.0.0/27".into(), gateway: Some(gateway.to_string()), reserved, ..Default::default() };
            let (pool, mut holders, mut given) = (pools(&spec).unwrap().remove(0), Holders::default(), HashSet::new());
            while let Some(address) = holders.first_free(7, &pool, &[]) {
                prop_assert!(given.insert(address));
                holders.set(&address.to_string(), [&MachineStatus { retired_addresses: vec![format!("7/{address}")], ..Default::default() }]);
            }
            let expected = pool.net.hosts().filter(|it| *it != gateway && !holes.iter().any(|hole| hole.contains(it)));
            prop_assert_eq!(&given, &expected.collect());
            prop_assert_eq!((pool.size(), holders.count(7, &pool)), (given.len() as u64, given.len() as u64));
        }
    }
}
