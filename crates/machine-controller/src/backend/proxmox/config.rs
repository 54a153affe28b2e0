//! A VM's configuration in Proxmox's terms. Pure functions.
//!
//! A disk is known by its serial number, which is its name, and never by its slot.

use std::collections::{BTreeMap, BTreeSet};

use drover_api::machines::machine::{Firmware, ResolvedDisk};
use drover_api::naming::stem;
use drover_runtime::key;
use jiff::Timestamp;
use serde_json::Value;

use super::api::{Params, params};
use crate::backend::Job;

pub const MAX_SERIAL_BYTES: usize = 20;
pub const SEED_SLOT: &str = "scsi30";

/// The first line of our VM's description. A copy has the same one, but another ID.
pub fn marker(job: &Job, vmid: &str) -> String {
    format!("Drover's Machine {} ({}) is VM {vmid}.", key(job.machine), job.id)
}

/// How the name of a VM that is set aside begins. The time follows.
pub const SET_ASIDE_NAME: &str = "set-aside-";

/// The last line of such a VM's description. A tenant's text is never the first line or the last.
pub fn epitaph(at: Timestamp) -> String {
    format!("Set aside at {at:.0}")
}

pub struct Config(pub Value);

fn is_drive(slot: &str) -> bool {
    ["scsi", "virtio", "sata", "ide"]
        .iter()
        .any(|bus| slot.strip_prefix(bus).is_some_and(|it| it.parse::<u8>().is_ok()))
}

impl Config {
    pub fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub fn first_line(&self) -> &str {
        self.text("description").lines().next().unwrap_or_default()
    }

    pub fn last_line(&self) -> &str {
        self.text("description").trim_end().lines().last().unwrap_or_default()
    }

    /// If it is a VM of ours that is set aside: its Machine's key and ID, and since when.
    pub fn set_aside(&self, vmid: &str) -> Option<(&str, &str, Timestamp)> {
        let owner = self.first_line().strip_prefix("Drover's Machine ")?.strip_suffix(&format!(") is VM {vmid}."))?;
        let (machine, id) = owner.split_once(" (")?;
        Some((machine, id, self.last_line().strip_prefix("Set aside at ")?.parse().ok()?))
    }

    /// Proxmox changes the order, the letter case and the type of what it is given.
    pub fn has(&self, key: &str, wanted: &str) -> bool {
        let parts = |text: &str| -> BTreeSet<_> {
            text.split([',', ';']).filter(|it| !["", "link_down=0"].contains(it)).map(str::to_lowercase).collect()
        };
        let stored = self.0[key].as_u64().map_or_else(|| self.text(key).into(), |number| number.to_string());
        // An administrator may add options of their own, such as a firewall.
        let is_ours = |part: &String| key == "tags" || part.starts_with("tag=") || part.starts_with("link_down=");
        let (stored, wanted) = if key == "boot" { return stored == wanted } else { (parts(&stored), parts(wanted)) };
        wanted.is_subset(&stored) && !stored.difference(&wanted).any(is_ours)
    }

    pub fn disk_bytes(&self) -> BTreeMap<String, u64> {
        let slots = self.keys().filter(|slot| is_drive(slot) && *slot != SEED_SLOT);
        slots.filter_map(|slot| Some((self.option(slot, "serial")?.into(), self.bytes(slot)))).collect()
    }

    /// An option in a value such as `local-lvm:vm-100-disk-0,size=8G`.
    pub fn option(&self, slot: &str, name: &str) -> Option<&str> {
        self.text(slot).split(',').find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.as_object().into_iter().flat_map(|fields| fields.keys()).map(String::as_str)
    }

    pub fn slot_of(&self, disk: &str) -> Option<&str> {
        self.keys().find(|slot| is_drive(slot) && *slot != SEED_SLOT && self.option(slot, "serial") == Some(disk))
    }

    pub fn bytes(&self, slot: &str) -> u64 {
        let size = self.option(slot, "size").unwrap_or_default();
        let unit =
            ["K", "M", "G", "T"].iter().position(|unit| size.ends_with(unit)).map_or(0, |index| 10 * (index + 1));
        (size.trim_end_matches(char::is_alphabetic).parse::<f64>().unwrap_or(0.0) * (1_u64 << unit) as f64) as u64
    }

    pub fn free_slot(&self) -> Option<String> {
        (0..30).map(|number| format!("scsi{number}")).find(|slot| self.0[slot].is_null())
    }

    /// The disk that a template boots from.
    pub fn boot_slot(&self) -> Option<&str> {
        let order = self.option("boot", "order").unwrap_or_default().split(';');
        order
            .chain(self.keys())
            .find(|slot| is_drive(slot) && !self.text(slot).is_empty() && self.option(slot, "media") != Some("cdrom"))
    }

    /// A template's own cloud-init drive would compete with our seed.
    pub fn rival_seed(&self) -> Option<&str> {
        let is_seed = |volume: &str| volume.split_once(':').is_some_and(|(_, name)| name.contains("-cloudinit"));
        let mut discs = self.keys().filter(|slot| is_drive(slot) && self.option(slot, "media") == Some("cdrom"));
        discs.find(|slot| self.text(slot).split(',').next().is_some_and(is_seed))
    }
}

/// `source` is a volume to import, whose size it then has.
pub fn new_disk(disk: &ResolvedDisk, source: Option<&str>) -> String {
    let size = source.map_or_else(
        || (disk.bytes as f64 / f64::from(1 << 30)).to_string(),
        |volume| format!("0,import-from={volume}"),
    );
    format!("{}:{size},discard=on,serial={}", disk.storage, disk.name)
}

/// Proxmox's tags are single words of a few characters.
fn tag((key, value): (&String, &String)) -> String {
    let whole = if value.is_empty() { key.clone() } else { format!("{key}.{value}") };
    let word = whole.to_lowercase().replace(|it: char| !it.is_ascii_alphanumeric() && !"_-+.".contains(it), "_");
    if word.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_') { word } else { format!("_{word}") }
}

/// All but the interfaces, the disks and the description.
pub fn settings(job: &Job, config: &Config) -> Params {
    let blueprint = job.blueprint;
    let mut bootable: Vec<_> = blueprint.disks.iter().filter(|disk| disk.boot_order > 0).collect();
    bootable.sort_by_key(|disk| disk.boot_order);
    let order: Vec<_> = bootable.iter().filter_map(|disk| config.slot_of(&disk.name)).collect();
    let mut all = params([
        ("name", &stem(&blueprint.name)),
        ("smbios1", &format!("uuid={}", job.id)),
        ("sockets", &blueprint.sockets),
        ("cores", &blueprint.cores),
        ("memory", &(blueprint.memory_bytes >> 20)),
        ("bios", &if blueprint.firmware == Firmware::Bios { "seabios" } else { "ovmf" }),
        ("tags", &job.machine.spec.tags.iter().map(tag).collect::<Vec<_>>().join(";")),
    ]);
    all.extend((!order.is_empty()).then(|| ("boot".into(), format!("order={}", order.join(";")))));
    all
}

pub fn interfaces(job: &Job) -> Params {
    let mut all = Params::new();
    for (index, it) in job.blueprint.interfaces.iter().enumerate() {
        let vlan = if it.vlan == 0 { String::new() } else { format!(",tag={}", it.vlan) };
        let model = format!("{:?}", it.model).to_lowercase();
        all.push((
            format!("net{index}"),
            format!("{model}={},bridge={}{vlan},link_down={}", it.mac, it.bridge, u8::from(it.unplugged)),
        ));
    }
    all
}

/// Interfaces that it should not have, also a template's.
pub fn surplus_interfaces<'a>(job: &Job, config: &'a Config) -> Vec<&'a str> {
    config
        .keys()
        .filter(|key| {
            key.strip_prefix("net")
                .and_then(|it| it.parse().ok())
                .is_some_and(|index: usize| index >= job.blueprint.interfaces.len())
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_templates_disks_are_told_apart() {
        let config = Config(json!({
            "boot": "order=ide2;virtio0;net0", "scsihw": "virtio-scsi-single", "ide2": "a:vm-9-cloudinit,media=cdrom",
            "virtio0": "a:base-9-disk-0,size=3584M", "scsi0": "a:base-9-disk-1,serial=data,size=2G",
        }));
        assert_eq!(
            [config.boot_slot(), config.rival_seed(), config.slot_of("data")],
            ["virtio0", "ide2", "scsi0"].map(Some)
        );
        assert_eq!((config.bytes("virtio0"), config.free_slot().unwrap()), (3584 << 20, "scsi1".into()));
        assert_eq!(tag((&"-A b".into(), &"c;d".into())), "_-a_b.c_d");
        assert_eq!(Config(json!({"scsi0": "cloudinit:vm-9-disk-0"})).rival_seed(), None);
    }

    #[test]
    fn settings_are_compared_as_proxmox_stores_them() {
        let config = Config(json!({"cores": 2, "tags": "a;b", "net0": "virtio=AA:BB,bridge=vmbr0,firewall=1,tag=5"}));
        let has = |(key, wanted)| config.has(key, wanted);
        assert!(
            [("cores", "2"), ("tags", "b;a"), ("net0", "virtio=aa:bb,bridge=vmbr0,tag=5,link_down=0")]
                .into_iter()
                .all(has)
        );
        let other =
            [("cores", "3"), ("tags", ""), ("net0", "virtio=aa:bb,bridge=vmbr0"), ("net0", "tag=5,link_down=1")];
        assert!(!other.into_iter().any(has));
    }
}
