//! Where each guest goes. Pure functions.

use std::cmp::Reverse;

use drover_rpc::room::Room;
use drover_rpc::v1::{Blocker, Instance, Verdict};

use crate::survey::Answer;

/// A blocker's message names this many hosts and counts the rest.
const HOSTS_NAMED: usize = 4;

/// A host that is open to new guests.
pub struct Site<'a> {
    pub name: &'a str,
    pub room: Room,
    pub answer: &'a Answer,
    /// A guest that came here would soon have to move again.
    pub awaits_reboot: bool,
    /// The only namespaces whose Machines it takes. Empty admits all.
    pub projects: &'a [String],
}

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub host: String,
    pub disk_bytes: u64,
}

#[derive(Clone)]
pub struct Traveller<'a> {
    pub instance: &'a Instance,
    /// Hosts where a move of this guest has failed. They are chosen last.
    pub failed_at: Vec<&'a str>,
}

pub fn project_objection(projects: &[String], guest: &Instance) -> Option<Blocker> {
    let owner = guest.owner.as_ref().filter(|owner| !projects.is_empty() && !projects.contains(&owner.namespace))?;
    Some(Blocker::new("ProjectNotAllowed", format!("its allowedProjects lack {}", owner.namespace)))
}

impl Site<'_> {
    /// The host's own verdict, if that is a yes. Room is left out.
    fn welcomes(&self, guest: &Instance) -> Option<&Verdict> {
        self.answer
            .as_ref()
            .ok()?
            .get(&guest.id)
            .filter(|verdict| verdict.blockers.is_empty() && verdict.digests_wanted.is_empty())
    }

    fn objection(&self, guest: &Instance) -> Option<Blocker> {
        if let Some(objection) = project_objection(self.projects, guest) {
            return Some(objection);
        }
        if let Some(verdict) = self.welcomes(guest) {
            return self.room.objection(guest).or_else(|| self.room.disk_objection(&verdict.copies));
        }
        Some(match self.answer {
            Err(error) => Blocker::new("HostUnavailable", error),
            Ok(verdicts) => {
                let first = verdicts.get(&guest.id).and_then(|verdict| verdict.blockers.first());
                first.cloned().unwrap_or_else(|| Blocker::new("Unverified", "it has not been checked yet"))
            }
        })
    }
}

/// Places the guests together, and returns the result for each in order.
///
/// Those with the fewest choices go first, then the largest, so that easy guests do not take the only room that a
/// hard one could use. Each goes to a host that awaits no reboot if it can, and then to where most memory is free,
/// which also spreads the traffic.
pub fn place(guests: &[Traveller], sites: &mut [Site]) -> Vec<Result<Destination, Blocker>> {
    let mut order: Vec<_> = guests.iter().enumerate().collect();
    order.sort_by_cached_key(|(_, Traveller { instance, .. })| {
        let choices = sites.iter().filter(|site| site.objection(instance).is_none()).count();
        (choices, instance.anti_affinity_group().is_none(), Reverse(instance.memory_bytes()), &instance.id)
    });
    let mut results: Vec<_> = order.into_iter().map(|(index, guest)| (index, place_one(guest, sites))).collect();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn place_one(guest: &Traveller, sites: &mut [Site]) -> Result<Destination, Blocker> {
    let open = sites.iter_mut().filter(|site| site.objection(guest.instance).is_none());
    let best = open.min_by_key(|site| {
        (
            guest.failed_at.contains(&site.name),
            site.awaits_reboot,
            Reverse(site.room.free_memory()),
            site.room.guests(),
            site.name,
        )
    });
    let Some(site) = best else { return Err(explain(guest.instance, sites)) };
    let copies = site.welcomes(guest.instance).map_or_default(|verdict| verdict.copies.clone());
    site.room.take(guest.instance);
    site.room.take_disk(&copies);
    Ok(Destination { host: site.name.into(), disk_bytes: copies.iter().map(|copy| copy.bytes).sum() })
}

fn explain(guest: &Instance, sites: &[Site]) -> Blocker {
    let mut objections: Vec<_> = sites.iter().filter_map(|site| Some((site.name, site.objection(guest)?))).collect();
    objections.sort_by_key(|(name, _)| *name);
    let reason = objections.first().map_or("NoDestination", |(_, objection)| &objection.reason);
    Blocker::new(reason, by_host(objections.iter().map(|(name, objection)| (*name, objection.message.as_str()))))
}

/// Joins remarks about hosts into one message, in which hosts with the same remark share it.
pub fn by_host<'a>(remarks: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut remarks = remarks.into_iter();
    let mut groups: Vec<(Vec<_>, _)> = Vec::new();
    for (host, remark) in remarks.by_ref().take(HOSTS_NAMED) {
        match groups.iter_mut().find(|(_, same)| *same == remark) {
            Some((hosts, _)) => hosts.push(host),
            None => groups.push((vec![host], remark)),
        }
    }
    let mut parts: Vec<_> = groups.iter().map(|(hosts, remark)| format!("{}: {remark}", hosts.join(", "))).collect();
    parts.extend(Some(remarks.count()).filter(|rest| *rest > 0).map(|rest| format!("and {rest} more hosts")));
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use drover_rpc::v1::{Footprint, Host, InstanceState, MovePolicy};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn guest(index: usize, memory_bytes: u64, group: &str) -> Instance {
        Instance {
            id: index.to_string(),
            name: format!("guest{index}"),
            state: InstanceState::Running.into(),
            footprint: Some(Footprint { memory_bytes, ..Footprint::default() }),
            policy: Some(MovePolicy { anti_affinity_group: group.into(), ..MovePolicy::default() }.into()),
            ..Instance::default()
        }
    }

    /// Host `n` is called `n`, and refuses the guests for which `refuses(n, guest)` holds.
    fn plan(
        guests: &[Instance],
        memory: &[u64],
        refuses: impl Fn(usize, usize) -> bool,
    ) -> Vec<Result<usize, Blocker>> {
        let verdict = |host, guest| Verdict {
            blockers: refuses(host, guest).then(|| Blocker::new("Network", "no bridge")).into_iter().collect(),
            ..Verdict::default()
        };
        let answer = |host| {
            (format!("{host}"), Ok((0..guests.len()).map(|guest| (guest.to_string(), verdict(host, guest))).collect()))
        };
        let answers: Vec<(String, Answer)> = (0..memory.len()).map(answer).collect();
        let room = |memory: &u64| Room::new(&Host { allocatable_memory_bytes: *memory, ..Host::default() }, []);
        let mut sites: Vec<_> = answers
            .iter()
            .zip(memory)
            .map(|((name, answer), memory)| Site {
                name,
                room: room(memory),
                answer,
                awaits_reboot: false,
                projects: &[],
            })
            .collect();
        let guests: Vec<_> = guests.iter().map(|instance| Traveller { instance, failed_at: Vec::new() }).collect();
        place(&guests, &mut sites).into_iter().map(|placed| placed.map(|to| to.host.parse().unwrap())).collect()
    }

    #[test]
    fn a_guest_with_one_choice_gets_it() {
        let guests = [guest(0, 8, ""), guest(1, 4, "")];
        assert_eq!(plan(&guests, &[10, 9], |host, guest| (host, guest) == (1, 1)), [Ok(1), Ok(0)]);
    }

    #[test]
    fn a_blocker_names_the_hosts_and_their_reasons() {
        let blocker = plan(&[guest(0, 1, "")], &[9; 6], |_, _| true).remove(0).unwrap_err();
        assert_eq!(blocker, Blocker::new("Network", "0, 1, 2, 3: no bridge; and 2 more hosts"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn nothing_is_overbooked_and_nothing_that_fits_is_blocked(
            shapes in prop::collection::vec((1_u64..30, "[ab]?"), 0..20),
            memory in prop::collection::vec(0_u64..100, 0..5),
            refusals in prop::collection::hash_set((0_usize..5, 0_usize..20), 0..20),
        ) {
            let guests: Vec<_> = shapes.iter().enumerate().map(|(index, (size, group))| guest(index, *size, group)).collect();
            let placed = plan(&guests, &memory, |host, guest| refusals.contains(&(host, guest)));
            prop_assert_eq!(&placed, &plan(&guests, &memory, |host, guest| refusals.contains(&(host, guest))));

            let (mut free, mut groups) = (memory.clone(), HashSet::new());
            for (index, host) in placed.iter().enumerate().filter_map(|(index, host)| Some((index, *host.as_ref().ok()?))) {
                let (size, group) = &shapes[index];
                prop_assert!(free[host] >= *size && !refusals.contains(&(host, index)));
                prop_assert!(group.is_empty() || groups.insert((host, group)));
                free[host] -= size;
            }
            for (index, (size, group)) in shapes.iter().enumerate().filter(|(index, _)| placed[*index].is_err()) {
                let fits = |host: usize| free[host] >= *size && !refusals.contains(&(host, index)) && !groups.contains(&(host, group));
                prop_assert!(!(0..memory.len()).any(fits));
            }
        }
    }
}
