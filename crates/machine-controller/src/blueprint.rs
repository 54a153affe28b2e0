//! A Machine's spec with its class and provider filled in. Pure functions.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use drover_api::machines::machine::{Blueprint, Cpu, Disk, Os, ResolvedDisk};
use drover_api::machines::provider::{MachineProviderSpec, OsImage, StorageClass};
use drover_api::machines::{Image, Machine, MachineClass, MachineStatus};
use drover_api::units::{MIB, Size, quantity};
use drover_runtime::Problem;
use kube::ResourceExt;

use crate::class::require_usable;
use crate::context::Result;

const LEAST_MEMORY: u64 = 16 * MIB;
const MOST_CPUS: u32 = 255;
const SECTOR: u64 = 512;

pub struct Sources<'a> {
    pub machine: &'a Machine,
    pub status: &'a MachineStatus,
    pub classes: &'a [Arc<MachineClass>],
    pub provider_name: &'a str,
    /// With its backend's defaults.
    pub provider: &'a MachineProviderSpec,
}

pub fn invalid(message: impl Into<String>) -> Problem {
    Problem::new("Invalid", message)
}

pub fn not_allowed(message: impl Into<String>) -> Problem {
    Problem::new("NotAllowed", message)
}

pub fn require_distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    names
        .into_iter()
        .find(|name| !seen.insert(*name))
        .map_or(Ok(()), |name| Err(invalid(format!("Two {what} are called {name}"))))
}

/// A folder, or the provider's own name for it.
fn location(class: &StorageClass) -> String {
    class.path.as_deref().unwrap_or(&class.name).trim_end_matches('/').into()
}

pub fn default_storage(provider: &MachineProviderSpec) -> Result<String> {
    let (all, wanted) = (&provider.storage.available_storage, provider.storage.default_storage_class.as_ref());
    let found = all.iter().find(|class| wanted.is_none_or(|name| class.name == *name));
    found.map(location).ok_or_else(|| invalid("The provider's availableStorage lacks its default storage"))
}

impl Sources<'_> {
    /// Without interfaces. `remarks` gets what has no effect.
    pub fn resolve(&self, remarks: &mut Vec<String>) -> Result<Blueprint> {
        let (spec, class) = (&self.machine.spec, self.class()?);
        let count = |part: fn(&Cpu) -> Option<u32>| spec.cpu.as_ref().and_then(part).or_else(|| part(&class?.spec.cpu));
        let (sockets, cores, threads) = (count(|it| it.sockets), count(|it| it.cores), count(|it| it.threads));
        let [sockets, cores, threads] = [sockets, cores, threads].map(|count| count.unwrap_or(1));
        if sockets.saturating_mul(cores).saturating_mul(threads) > MOST_CPUS {
            return Err(invalid(format!("A Machine has {MOST_CPUS} CPUs at most")));
        }
        let mut storage = self.storage()?;
        if let Some(before) =
            self.status.resolved.as_ref().filter(|it| !self.status.disk_bytes.is_empty() && it.storage != storage)
        {
            remarks.extend(spec.storage_path.is_some().then(|| format!("Its files stay in {}", before.storage)));
            storage.clone_from(&before.storage);
        }
        Ok(Blueprint {
            name: spec.name.clone().unwrap_or_else(|| self.machine.name_any()),
            sockets,
            cores,
            threads,
            memory_bytes: self.memory(class)?,
            firmware: spec.firmware.unwrap_or_default(),
            disks: self.disks(&storage, remarks)?,
            storage,
            interfaces: Vec::new(),
        })
    }

    fn class(&self) -> Result<Option<&MachineClass>> {
        let spec = &self.machine.spec;
        let class = match &spec.instance_type {
            Some(name) => {
                let found = self.classes.iter().find(|class| class.name_any() == *name);
                Some(found.ok_or_else(|| Problem::new("ClassNotFound", format!("There is no MachineClass {name}")))?)
            }
            None if spec.memory.is_some() => None,
            None => self
                .classes
                .iter()
                .filter(|it| it.spec.default && require_usable(it, false).is_ok())
                .min_by_key(|it| it.name_any()),
        };
        let offered = &self.provider.capabilities.supported_instance_types;
        if !offered.is_empty() && !class.is_some_and(|class| offered.contains(&class.name_any())) {
            return Err(not_allowed(format!("The provider needs one of the instanceTypes {}", offered.join(", "))));
        }
        let Some(class) = class else { return Ok(None) };
        require_usable(class, self.status.created)?;
        let is_ours =
            |it: &String| it == self.provider_name || it.eq_ignore_ascii_case(&format!("{:?}", self.provider.type_));
        if !class.spec.machine_providers.is_empty() && !class.spec.machine_providers.iter().any(is_ours) {
            return Err(not_allowed(format!(
                "The MachineClass {} is for {}",
                class.name_any(),
                class.spec.machine_providers.join(", ")
            )));
        }
        Ok(Some(class))
    }

    fn memory(&self, class: Option<&MachineClass>) -> Result<u64> {
        let preset = class.map(|class| &class.spec.memory);
        let size = self.machine.spec.memory.as_ref().or(preset.map(|it| &it.quantity));
        let size =
            size.ok_or_else(|| invalid("Give memory or an instanceType, since no MachineClass is the default"))?;
        let bound = |size: Option<&Size>| size.and_then(|size| size.bytes(MIB));
        let least = bound(preset.and_then(|it| it.min_quantity.as_ref())).unwrap_or(0).max(LEAST_MEMORY);
        match (size.bytes(MIB), bound(preset.and_then(|it| it.max_quantity.as_ref()))) {
            (Some(bytes), Some(most)) if bytes > most => {
                Err(invalid(format!("Its class allows {} of memory at most", quantity(most))))
            }
            (Some(bytes), _) if bytes >= least => Ok(bytes.next_multiple_of(MIB)),
            _ => Err(invalid(format!("memory must be {} or more", quantity(least)))),
        }
    }

    fn storage(&self) -> Result<String> {
        let Some(path) = &self.machine.spec.storage_path else { return default_storage(self.provider) };
        if !self.provider.storage.allowed_paths.iter().any(|root| Path::new(path).starts_with(root)) {
            return Err(not_allowed(format!("{path} is not under the provider's storage.allowedPaths")));
        }
        Ok(path.trim_end_matches('/').into())
    }

    fn os_image(&self, os: &Os) -> Result<&OsImage> {
        let parts = |os: &Os| [os.type_.clone(), os.distribution.clone(), os.version.clone()];
        // An entry for any Linux would otherwise pass for the distribution that was asked for.
        let matches = |entry: &&OsImage| {
            parts(os).iter().zip(parts(&entry.os)).enumerate().all(|(index, pair)| match pair {
                (Some(wanted), Some(offered)) => wanted.eq_ignore_ascii_case(&offered),
                (wanted, _) => wanted.is_none() || index == 0,
            })
        };
        let wanted = || parts(os).into_iter().flatten().map(|part| format!(" {part}")).collect::<Vec<_>>().concat();
        self.provider
            .images
            .iter()
            .find(matches)
            .ok_or_else(|| Problem::new("ImageNotFound", format!("The provider's images have no OS{}", wanted())))
    }

    fn disks(&self, storage: &str, remarks: &mut Vec<String>) -> Result<Vec<ResolvedDisk>> {
        let spec = &self.machine.spec;
        let root = [Disk { name: "root".into(), ..Disk::default() }];
        let disks = if spec.disks.is_empty() && spec.os.is_some() { &root[..] } else { &spec.disks };
        // Whoever adds a first list of disks rarely means to drop the one that was implied.
        let mut earlier = self
            .status
            .resolved
            .iter()
            .flat_map(|it| &it.disks)
            .filter(|it| self.status.disk_bytes.contains_key(&it.name));
        if let Some(lost) = earlier.find(|it| it.boot_order == 1 && !disks.iter().any(|disk| disk.name == it.name)) {
            return Err(invalid(format!(
                "The guest boots from the disk {}, so list that too; to drop it, boot from another first",
                lost.name
            )));
        }
        require_distinct("disks", disks.iter().map(|disk| &disk.name))?;
        let orders: Vec<_> = disks.iter().filter_map(|disk| disk.boot_order).collect();
        if disks.iter().filter(|disk| disk.boot).count() > 1 || HashSet::<&u32>::from_iter(&orders).len() < orders.len()
        {
            return Err(invalid("Two disks have the same place in the boot order"));
        } else if !orders.is_empty() && disks.iter().any(|disk| disk.boot && disk.boot_order.is_none()) {
            return Err(invalid("Since a disk has a bootOrder, the one with boot: true needs one too"));
        }
        let boot = disks.iter().position(|disk| disk.boot).or(disks.iter().position(|disk| !disk.cdrom)).unwrap_or(0);
        let resolve = |(index, disk): (usize, &Disk)| {
            let boot_order = disk.boot_order.unwrap_or(u32::from(index == boot && orders.is_empty()));
            Ok(ResolvedDisk { boot_order, ..self.disk(disk, index == boot, storage, remarks)? })
        };
        disks.iter().enumerate().map(resolve).collect()
    }

    fn disk(&self, disk: &Disk, is_boot: bool, default: &str, remarks: &mut Vec<String>) -> Result<ResolvedDisk> {
        let (name, all) = (disk.name.clone(), &self.provider.storage.available_storage);
        let class = disk.storage.as_ref().map(|word| {
            all.iter().find(|it| it.name == *word).or(all.iter().find(|it| it.type_.as_ref() == Some(word)))
        });
        if let (Some(None), Some(word)) = (class, &disk.storage) {
            remarks.push(format!("The provider has no storage {word}, so the disk {name} is on its default"));
        }
        let storage = class.flatten().map_or(default.into(), location);
        let bytes = disk
            .size
            .as_ref()
            .map(|size| size.bytes(1 << 30).ok_or_else(|| invalid(format!("The size of {name} is not a size"))));
        let bytes = bytes.transpose()?.map_or(0, |bytes| bytes.next_multiple_of(SECTOR));
        let lower =
            |image: &Image| Image { sha256: image.sha256.as_ref().map(|it| it.to_lowercase()), url: image.url.clone() };
        let image = disk.image.as_ref().map(lower);

        if disk.cdrom && bytes > 0 {
            remarks.push(format!("The size of {name} has no effect, since it is a CD drive"));
        }
        if is_boot && image.is_some() && self.machine.spec.os.is_some() {
            remarks.push(format!("os has no effect, since the disk {name} has an image of its own"));
        }

        let earlier = self.status.resolved.iter().flat_map(|it| &it.disks).find(|it| it.name == name);
        if let Some((earlier, present)) = earlier.zip(self.status.disk_bytes.get(&name)) {
            if disk.cdrom {
                return Err(invalid(format!("The disk {name} cannot become a CD drive")));
            } else if (1..*present).contains(&bytes) && bytes != earlier.bytes {
                return Err(Problem::new(
                    "CannotShrink",
                    format!("The disk {name} has {}, and never shrinks", quantity(*present)),
                ));
            } else if (image.is_some() && image != earlier.image) || (class.is_some() && storage != earlier.storage) {
                remarks.push(format!("The disk {name} exists, so its image and storage stay as they were"));
            }
            return Ok(ResolvedDisk { bytes, ..earlier.clone() });
        }
        let os = self
            .machine
            .spec
            .os
            .as_ref()
            .filter(|_| is_boot && image.is_none())
            .map(|os| self.os_image(os))
            .transpose()?;
        let (image, template) =
            (image.or_else(|| os?.image.as_ref().map(lower)), os.and_then(|os| os.template.clone()));
        if !disk.cdrom && bytes == 0 && image.is_none() && template.is_none() {
            return Err(invalid(format!("The disk {name} needs a size or an image")));
        }
        Ok(ResolvedDisk { name, storage, bytes, image, template, cdrom: disk.cdrom, boot_order: 0 })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn resolve(spec: &Value, status: &MachineStatus) -> Result<Blueprint> {
        let class = |name: &str, more: Value| {
            let mut spec = json!({"cpu": {"cores": 4}, "memory": {"quantity": "16Gi", "maxQuantity": "32Gi"}});
            spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            Arc::new(MachineClass::new(name, from_value(spec).unwrap()))
        };
        let provider = json!({
            "type": "libvirt",
            "storage": {"availableStorage": [{"name": "a", "path": "/a"}], "allowedPaths": ["/srv/vm"]},
            "images": [{"os": {"distribution": "debian"}, "image": {"url": "http://d"}}],
        });
        let classes = &[class("gpu", json!({"default": true, "gpu": {}})), class("medium", json!({"default": true}))];
        let machine = &Machine::new("m", from_value(spec.clone()).unwrap());
        Sources { machine, status, classes, provider_name: "p", provider: &from_value(provider).unwrap() }
            .resolve(&mut Vec::new())
    }

    #[test]
    fn the_spec_overrides_the_class() {
        let size =
            |spec| resolve(&spec, &MachineStatus::default()).map(|it| (it.cores, it.memory_bytes >> 30)).unwrap();
        assert_eq!(
            [json!({}), json!({"instanceType": "medium", "memory": 8192}), json!({"memory": "2Gi"})].map(size),
            [(4, 16), (4, 8), (1, 2)]
        );
    }

    #[test]
    fn what_cannot_be_had_is_refused_by_name() {
        for (spec, reason) in [
            (json!({"instanceType": "gpu"}), "Unsupported"),
            (json!({"instanceType": "medium", "memory": "33Gi"}), "Invalid"),
            (json!({"storagePath": "/srv/vms"}), "NotAllowed"),
            (json!({"os": {"distribution": "ubuntu"}}), "ImageNotFound"),
            (json!({"os": {"distribution": "debian", "version": "13"}}), "ImageNotFound"),
            (json!({"disks": [{"name": "a", "size": 1}, {"name": "a", "size": 1}]}), "Invalid"),
            (
                json!({"disks": [{"name": "a", "size": 1, "boot": true}, {"name": "b", "size": 1, "bootOrder": 1}]}),
                "Invalid",
            ),
        ] {
            assert_eq!(resolve(&spec, &MachineStatus::default()).unwrap_err().reason, Some(reason), "{spec}");
        }
    }

    #[test]
    fn a_disk_that_exists_keeps_its_image_and_never_shrinks() {
        let spec = |size: u32, distribution| json!({"os": {"distribution": distribution}, "disks": [{"name": "root", "size": size}]});
        let resolved = resolve(&spec(2, "Debian"), &MachineStatus::default()).ok();
        let status =
            MachineStatus { resolved, disk_bytes: [("root".into(), 2 << 30)].into(), ..MachineStatus::default() };
        assert_eq!(resolve(&spec(3, "other"), &status).unwrap().disks[0].image.as_ref().unwrap().url, "http://d");
        assert!(
            resolve(&json!({"disks": [{"name": "data", "size": 1}]}), &status)
                .unwrap_err()
                .message
                .contains("list that too")
        );
        assert_eq!(resolve(&spec(1, "debian"), &status).unwrap_err().reason, Some("CannotShrink"));
    }
}
