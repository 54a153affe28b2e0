//! A Machine as KubeVirt's objects. Pure functions.
//!
//! Tenants may share a target namespace. So no name that a tenant writes becomes a reference there: each object is
//! named after the Machine's UID, and a NetworkPolicy keeps other tenants' VMs out.

use drover_api::machines::machine::{Firmware, ResolvedDisk, ResolvedInterface};
use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL, joined};
use drover_runtime::key;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::backend::{Job, Power};
use crate::seed::Seed;

pub const ID_LABEL: &str = "vitistack.io/machine-id";
pub const MACHINE_ANNOTATION: &str = "vitistack.io/machine";
/// On the halted VM of a deleted Machine: since when, in Unix time.
pub const SET_ASIDE_LABEL: &str = "vitistack.io/set-aside";
const TENANT_LABEL: &str = "vitistack.io/tenant";
const GROUP_LABEL: &str = "vitistack.io/anti-affinity";
/// The bridge that stands for the pod network.
pub const POD_NETWORK: &str = "pod";

pub fn name(job: &Job) -> String {
    let [_, unique] = joined(&[&job.machine.namespace().unwrap_or_default(), &job.machine.name_any(), job.id]);
    unique
}

/// KubeVirt wants a DNS label, which a disk's or an interface's name need not be.
fn label(name: &str) -> String {
    let [label, _] = joined(&[name]);
    label
}

pub fn claim(vm: &str, disk: &ResolvedDisk) -> String {
    let [_, unique] = joined(&[vm, &disk.name]);
    unique
}

/// KubeVirt adds twelve characters to it for a volume's name.
fn keys_secret(job: &Job) -> String {
    format!("{}-keys", job.id)
}

fn data_volume(vm: &str, disk: &ResolvedDisk) -> Value {
    let source = match (disk.template.as_ref().and_then(|it| it.split_once('/')), &disk.image) {
        (Some((namespace, name)), _) => json!({"pvc": {"namespace": namespace, "name": name}}),
        (None, Some(image)) => json!({"http": {"url": image.url}}),
        (None, None) => json!({"blank": {}}),
    };
    let mut storage = json!({"resources": {"requests": {"storage": disk.bytes.to_string()}}});
    if !disk.storage.is_empty() {
        storage["storageClassName"] = disk.storage.as_str().into();
    }
    json!({"metadata": {"name": claim(vm, disk)}, "spec": {"source": source, "storage": storage}})
}

/// The device, and the network that it is on.
fn interface(it: &ResolvedInterface) -> (Value, Value) {
    let (name, state) = (label(&it.name), if it.unplugged { "down" } else { "up" });
    let mut device = json!({"name": name, "macAddress": it.mac, "model": it.model, "state": state});
    if it.bridge == POD_NETWORK {
        device["masquerade"] = json!({});
        return (device, json!({"name": name, "pod": {}}));
    }
    device["bridge"] = json!({});
    let attachment = if it.vlan == 0 { it.bridge.clone() } else { format!("{}-{}", it.bridge, it.vlan) };
    (device, json!({"name": name, "multus": {"networkName": attachment}}))
}

pub fn virtual_machine(job: &Job, vm: &str) -> Value {
    let (spec, blueprint, tenant) = (&job.machine.spec, job.blueprint, job.machine.namespace().unwrap_or_default());
    let mut labels = json!({MANAGED_BY_LABEL: MANAGED_BY, ID_LABEL: job.id, TENANT_LABEL: tenant});
    let (mut disks, mut volumes) = (Vec::new(), Vec::new());
    for disk in &blueprint.disks {
        let name = format!("disk-{}", &label(&disk.name)[label(&disk.name).len().saturating_sub(58)..]);
        let mut device = json!({"name": name, "serial": disk.name, "disk": {"bus": "virtio"}});
        if disk.boot_order > 0 {
            device["bootOrder"] = disk.boot_order.into();
        }
        disks.push(device);
        volumes.push(json!({"name": name, "dataVolume": {"name": claim(vm, disk)}}));
    }
    let mut seed = json!({"secretRef": {"name": vm}});
    if !blueprint.interfaces.is_empty() {
        seed["networkDataSecretRef"] = json!({"name": vm});
    }
    disks.push(json!({"name": "seed", "disk": {"bus": "virtio"}}));
    volumes.push(json!({"name": "seed", "cloudInitNoCloud": seed}));
    let (interfaces, networks): (Vec<_>, Vec<_>) = blueprint.interfaces.iter().map(interface).unzip();
    let keys = json!({"sshPublicKey": {"source": {"secret": {"secretName": keys_secret(job)}}, "propagationMethod": {"noCloud": {}}}});

    let mut template = json!({
        "metadata": {"labels": labels},
        "spec": {
            "hostname": label(&blueprint.name),
            "terminationGracePeriodSeconds": job.stop_timeout.as_secs(),
            "accessCredentials": Vec::from_iter((!spec.ssh_keys.is_empty()).then_some(keys)),
            "domain": {
                "cpu": {"sockets": blueprint.sockets, "cores": blueprint.cores, "threads": blueprint.threads},
                "memory": {"guest": format!("{}Mi", blueprint.memory_bytes >> 20)},
                "firmware": {"uuid": job.id, "bootloader": {"bios": {}, "efi": null}},
                "devices": {"disks": disks, "interfaces": interfaces, "autoattachPodInterface": false, "tpm": null},
            },
            "networks": networks,
            "volumes": volumes,
            "affinity": null,
        },
    });
    let domain = &mut template["spec"]["domain"];
    if blueprint.firmware != Firmware::Bios {
        domain["firmware"]["bootloader"] = json!({"bios": null, "efi": {"secureBoot": false}});
    }
    if blueprint.firmware == Firmware::Tpm {
        domain["devices"]["tpm"] = json!({"persistent": true});
    }
    template["metadata"]["labels"][GROUP_LABEL] = json!(spec.anti_affinity_group);
    if let Some(group) = &spec.anti_affinity_group {
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {TENANT_LABEL: tenant, GROUP_LABEL: group}}});
        template["spec"]["affinity"] =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    }
    let annotations = json!({MACHINE_ANNOTATION: key(job.machine), "description": spec.description, "vitistack.io/tags": json!(spec.tags).to_string()});
    labels[SET_ASIDE_LABEL] = Value::Null;
    json!({
        "metadata": {"name": vm, "labels": labels, "annotations": annotations},
        "spec": {
            "runStrategy": if job.power == Power::On { "Always" } else { "Halted" },
            "dataVolumeTemplates": blueprint.disks.iter().map(|disk| data_volume(vm, disk)).collect::<Vec<_>>(),
            "template": template,
        },
    })
}

/// KubeVirt has no vendor data, which is what makes a changed address arrive. So that goes with the user's own.
fn user_data(job: &Job, seed: &Seed) -> String {
    let [own, ours] = ["user-data", "vendor-data"].map(|name| seed.get(name).map_or("", String::as_str));
    let can_be_wrapped = own.starts_with("#cloud-config\n") || own.starts_with("#!");
    if can_be_wrapped && job.blueprint.interfaces.iter().any(|it| it.ipv4.is_some()) {
        format!("#cloud-config-archive\n{}\n", json!([{"content": ours}, {"content": own}]))
    } else {
        own.into()
    }
}

/// Each Secret's name and `stringData`.
pub fn secrets(job: &Job, vm: &str, seed: &Seed) -> [(String, Value); 2] {
    let data =
        json!({"userdata": user_data(job, seed), "networkdata": seed.get("network-config").map_or("", String::as_str)});
    let keys = job
        .machine
        .spec
        .ssh_keys
        .iter()
        .enumerate()
        .map(|(index, key)| (format!("key{index}"), Value::from(key.trim())));
    [(vm.into(), data), (keys_secret(job), keys.collect())]
}

/// Admits the tenant's own VMs, and whatever is not a VM of Drover's.
pub fn network_policy(job: &Job) -> Value {
    let own = json!({"podSelector": {"matchLabels": {TENANT_LABEL: job.machine.namespace()}}});
    let others = json!({"namespaceSelector": {}, "podSelector": {"matchExpressions": [{"key": TENANT_LABEL, "operator": "DoesNotExist"}]}});
    json!({"podSelector": {"matchLabels": {ID_LABEL: job.id}}, "policyTypes": ["Ingress"], "ingress": [{"from": [own, others]}]})
}
