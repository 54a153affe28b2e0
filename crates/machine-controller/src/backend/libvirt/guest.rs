//! A blueprint in the agent's terms.

use drover_api::machines::machine::{Firmware, ResolvedDisk, ResolvedInterface};
use drover_api::machines::provider::BridgeType;
use drover_api::machines::{Machine, MachineStatus};
use drover_rpc::v1::{self, Dependency, DependencyKind, Disk, Guest, Hardware, Nic, Owner};
use kube::ResourceExt;

use crate::backend::{Job, Power};

pub fn owner(machine: &Machine, epoch: u32) -> Owner {
    Owner { namespace: machine.namespace().unwrap_or_default(), name: machine.name_any(), epoch }
}

pub fn image(folder: &str, image: &drover_api::machines::Image) -> v1::Image {
    v1::Image { folder: folder.into(), url: image.url.clone(), sha256: image.sha256.clone().unwrap_or_default() }
}

pub fn power(power: Power) -> i32 {
    match power {
        Power::On => v1::Power::On,
        Power::ShutDown => v1::Power::ShutDown,
        Power::Off => v1::Power::Off,
    }
    .into()
}

fn nic(interface: &ResolvedInterface) -> Nic {
    let kind = match interface.bridge_type {
        BridgeType::Ovs => DependencyKind::OvsBridge,
        BridgeType::Linux => DependencyKind::Link,
        BridgeType::Network => DependencyKind::Network,
    };
    Nic {
        mac: interface.mac.clone(),
        model: format!("{:?}", interface.model).to_lowercase(),
        attachment: Some(Dependency { kind: kind.into(), name: interface.bridge.clone() }),
        vlan: interface.vlan.into(),
        addressing: serde_json::json!([interface.ipv4, interface.gateway, interface.dns]).to_string(),
    }
}

pub fn describe(job: &Job, status: &MachineStatus) -> Guest {
    let (spec, blueprint, owner) = (&job.machine.spec, job.blueprint, owner(job.machine, status.epoch));
    let disk = |disk: &ResolvedDisk| Disk {
        name: disk.name.clone(),
        folder: disk.storage.clone(),
        size_bytes: disk.bytes,
        image: disk.image.as_ref().map(|it| image(&disk.storage, it)),
        cdrom: disk.cdrom,
        boot_order: disk.boot_order,
        must_exist: status.disk_bytes.contains_key(&disk.name),
    };
    // XML cannot hold these at all.
    let printable = |text: &String| {
        text.replace(|it: char| (it.is_control() && it != '\n') || ('\u{fffe}'..='\u{ffff}').contains(&it), " ")
    };
    Guest {
        id: job.id.into(),
        name: blueprint.name.clone(),
        hardware: Some(Hardware {
            sockets: blueprint.sockets,
            cores: blueprint.cores,
            threads: blueprint.threads,
            memory_bytes: blueprint.memory_bytes,
            uefi: blueprint.firmware != Firmware::Bios,
            tpm: blueprint.firmware == Firmware::Tpm,
            nics: blueprint.interfaces.iter().map(nic).collect(),
            anti_affinity_group: spec
                .anti_affinity_group
                .as_ref()
                .map_or_default(|it| format!("{}/{it}", owner.namespace)),
        }),
        owner: Some(owner),
        disks: blueprint.disks.iter().map(disk).collect(),
        folder: blueprint.storage.clone(),
        other_folders: job
            .provider
            .spec
            .storage
            .available_storage
            .iter()
            .filter_map(|it| it.path.clone())
            .filter(|_| status.created)
            .collect(),
        seed: job.seed.cloned().unwrap_or_default(),
        description: spec.description.as_ref().map_or_default(printable),
        tags: spec.tags.iter().map(|(key, value)| (printable(key), printable(value))).collect(),
        unplugged: blueprint.interfaces.iter().filter(|it| it.unplugged).map(|it| it.mac.clone()).collect(),
    }
}
