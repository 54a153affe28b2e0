//! What is left on a host for more guests. The planner and the destination's agent use the same sums.

use std::collections::{BTreeMap, BTreeSet};

use crate::v1::{Blocker, Copy, Host, Instance};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    /// Free bytes by huge page size. Size zero is ordinary memory.
    memory: BTreeMap<u64, u64>,
    dedicated_cpus: BTreeSet<u32>,
    groups: BTreeSet<String>,
    names: BTreeSet<String>,
    ids: BTreeSet<String>,
    /// Bytes that were promised since the host reported its free space, by file system.
    promised_disk: BTreeMap<u64, u64>,
}

impl Room {
    /// `guests` are those on the host and those on their way to it. A guest that is both counts once.
    pub fn new<'a>(host: &Host, guests: impl IntoIterator<Item = &'a Instance>) -> Self {
        let mut memory: BTreeMap<_, _> = host.huge_page_bytes.iter().map(|(size, bytes)| (*size, *bytes)).collect();
        memory.insert(0, host.allocatable_memory_bytes);
        let mut room = Self { memory, ..Self::default() };
        guests.into_iter().for_each(|guest| room.take(guest));
        room
    }

    pub fn free_memory(&self) -> u64 {
        self.memory.get(&0).copied().unwrap_or(0)
    }

    pub fn guests(&self) -> usize {
        self.ids.len()
    }

    pub fn take(&mut self, guest: &Instance) {
        if !self.ids.insert(guest.id.clone()) {
            return;
        }
        self.names.insert(guest.name.clone());
        self.groups.extend(guest.anti_affinity_group().map(str::to_owned));
        if let Some(footprint) = guest.footprint.as_ref().filter(|_| guest.is_active()) {
            let free = self.memory.entry(footprint.huge_page_size).or_default();
            *free = free.saturating_sub(footprint.memory_bytes);
            self.dedicated_cpus.extend(&footprint.dedicated_cpus);
        }
    }

    pub fn take_disk(&mut self, copies: &[Copy]) {
        for copy in copies {
            *self.promised_disk.entry(copy.filesystem).or_default() += copy.bytes;
        }
    }

    /// Why `copies` do not fit, if they do not.
    pub fn disk_objection(&self, copies: &[Copy]) -> Option<Blocker> {
        copies.iter().find_map(|copy| {
            let needed: u64 =
                copies.iter().filter(|other| other.filesystem == copy.filesystem).map(|other| other.bytes).sum();
            let free = copy.free_bytes.saturating_sub(self.promised_disk.get(&copy.filesystem).copied().unwrap_or(0));
            let message = || format!("{} needs {} MiB and {} MiB are free", copy.path, needed >> 20, free >> 20);
            (needed > free).then(|| Blocker::new("NotEnoughDisk", message()))
        })
    }

    /// Why `guest` does not fit, if it does not.
    pub fn objection(&self, guest: &Instance) -> Option<Blocker> {
        let objection = |reason, message: String| Some(Blocker::new(reason, message));
        if self.ids.contains(&guest.id) {
            return objection("NameClash", format!("a domain with the UUID {} exists already", guest.id));
        }
        if self.names.contains(&guest.name) {
            return objection("NameClash", format!("another domain is called {}", guest.name));
        }
        if let Some(group) = guest.anti_affinity_group().filter(|group| self.groups.contains(*group)) {
            return objection("AntiAffinity", format!("a guest of the group {group} is there already"));
        }
        let footprint = guest.footprint.as_ref().filter(|_| guest.is_active())?;
        let free = self.memory.get(&footprint.huge_page_size).copied().unwrap_or(0);
        if free < footprint.memory_bytes {
            let (needed, free) = (footprint.memory_bytes >> 20, free >> 20);
            return match footprint.huge_page_size >> 10 {
                0 => objection("NotEnoughMemory", format!("it needs {needed} MiB and {free} MiB are free")),
                kib => {
                    objection("HugePages", format!("it needs {needed} MiB in {kib} KiB pages and {free} MiB are free"))
                }
            };
        }
        let cpu = footprint.dedicated_cpus.iter().find(|cpu| self.dedicated_cpus.contains(cpu))?;
        objection("PinnedCpus", format!("another guest is pinned to CPU {cpu}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{Footprint, InstanceState};

    const GIB: u64 = 1 << 30;

    fn guest(name: &str, memory_bytes: u64, huge_page_size: u64, cpus: &[u32]) -> Instance {
        let footprint = Some(Footprint { memory_bytes, huge_page_size, dedicated_cpus: cpus.into() });
        Instance {
            id: name.into(),
            name: name.into(),
            state: InstanceState::Running.into(),
            footprint,
            ..Instance::default()
        }
    }

    fn reason(present: &[Instance], new: &Instance) -> Option<String> {
        let host =
            Host { allocatable_memory_bytes: 4 * GIB, huge_page_bytes: [(GIB, 2 * GIB)].into(), ..Host::default() };
        Room::new(&host, present).objection(new).map(|blocker| blocker.reason)
    }

    #[test]
    fn each_resource_is_counted_apart() {
        let present = [guest("a", 3 * GIB, 0, &[1]), guest("b", GIB, GIB, &[])];
        assert_eq!(reason(&present, &guest("c", GIB, 0, &[2])), None);
        assert_eq!(reason(&present, &guest("c", GIB, GIB, &[])), None);
        assert_eq!(reason(&present, &guest("c", 2 * GIB, 0, &[])).unwrap(), "NotEnoughMemory");
        assert_eq!(reason(&present, &guest("c", 2 * GIB, GIB, &[])).unwrap(), "HugePages");
        assert_eq!(reason(&present, &guest("c", GIB, 2 << 20, &[])).unwrap(), "HugePages");
        assert_eq!(reason(&present, &guest("c", GIB, 0, &[1])).unwrap(), "PinnedCpus");
    }

    #[test]
    fn a_guest_that_is_reserved_and_present_counts_once() {
        let twice = [guest("a", 2 * GIB, 0, &[]), guest("a", 2 * GIB, 0, &[])];
        assert_eq!(reason(&twice, &guest("b", 2 * GIB, 0, &[])), None);
    }

    #[test]
    fn a_stopped_guest_takes_only_its_name() {
        let stopped = [Instance { state: InstanceState::Stopped.into(), ..guest("a", 4 * GIB, 0, &[1]) }];
        assert_eq!(reason(&stopped, &guest("b", 4 * GIB, 0, &[1])), None);
        assert_eq!(reason(&stopped, &Instance { name: "a".into(), ..guest("b", 1, 0, &[]) }).unwrap(), "NameClash");
    }
}
