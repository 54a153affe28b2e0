//! A Machine from its creation to its deletion, and back.

use drover_e2e::machines::{Machines, PROVIDER, machine, object};
use drover_e2e::nova::text;
use drover_e2e::{Guest, becomes, sh};
use serde_json::{Value, json};

#[test]
fn edits_keep_the_guest_and_its_data() {
    let m = Machines::clean();
    let disks =
        |root: &str, more: &[Value]| json!({"disks": ([&[json!({"name": "root", "size": root})], more].concat())});
    m.create("web", &json!({"disks": [{"name": "root", "size": "8Mi"}], "tags": {"role": "<web>"}, "network": {"interfaces": [{"name": "eth0"}]}}));
    m.await_ready("web");
    let identity = || [m.virsh("web", "domid", ""), m.virsh("web", "domiflist", "| grep -o '52:.*'")];
    let size =
        |target: &str| m.virsh("web", "domblkinfo", &format!("{target} | awk '/Capacity/ {{print $2 / 1048576}}'"));
    let before = identity();
    assert!(
        m.virsh("web", "dumpxml", "").contains("&lt;web&gt;")
            && m.virsh("web", "dominfo", "| grep Autostart").ends_with("disable")
    );

    let data = [json!({"name": "data", "size": "4Mi"})];
    m.edit("web", &disks("16Mi", &data));
    m.await_ready("web");
    becomes(&json!({"root": 16 << 20, "data": 4 << 20}), || m.status("web")["diskBytes"].clone());
    assert_eq!((identity(), ["vda", "vdb"].map(size)), (before.clone(), ["16", "4"].map(String::from)));
    m.edit("web", &disks("8Mi", &data));
    m.await_reason("web", "Synced", "CannotShrink");

    m.edit("web", &disks("16Mi", &data));
    m.edit("web", &json!({"memory": "48Mi", "firmware": "tpm", "cpu": {"sockets": 2}}));
    m.await_reason("web", "RestartRequired", "SpecChanged");
    assert_eq!(identity(), before);
    m.edit("web", &json!({"powerState": "Stopped", "stopTimeout": "3s"}));
    m.await_reason("web", "Ready", "Stopping");
    m.await_ready("web");
    m.edit("web", &disks("32Mi", &data));
    becomes("32", || size("vda"));
    m.edit("web", &json!({"powerState": "Running"}));
    m.await_ready("web");
    assert!(m.virsh("web", "dominfo", "").contains("49152 KiB") && m.virsh("web", "dumpxml", "").contains("OVMF"));
    assert!(m.virsh("web", "dumpxml", "").contains("<topology sockets='2'"));
    assert_eq!((&identity()[1], m.lab.condition(&machine("web"), "RestartRequired")), (&before[1], Value::Null));

    let host = m.await_ready("web");
    m.virsh("web", "destroy", "");
    becomes(&[format!("{host} running")], || m.copies("web"));
}

#[test]
fn a_deletion_can_be_undone() {
    let m = Machines::clean();
    let spec = json!({"powerState": "Stopped", "storagePath": "/var/lib/libvirt/images/own"});
    m.create("db", &spec);
    let (host, id) = (m.await_ready("db"), m.status("db")["machineID"].clone());
    let disk = format!("$DROVER_LAB/{host}/var/lib/libvirt/images/own/*.qcow2");
    let qemu_io =
        |command: &str| sh!("lab on {host} qemu-io -c '{command}' /var/lib/libvirt/images/own/$(basename {disk})");
    qemu_io("write -P 7 4096 512");
    sh!("kubectl delete machine db; ! compgen -G \"{disk}\"");
    assert_eq!(m.lab.domains(&host), [""; 0]);

    let restore = json!({"restore": true, "powerState": "Stopped", "storagePath": spec["storagePath"]});
    m.create("red/db", &restore);
    m.await_reason("red/db", "Ready", "NothingToRestore");
    m.create("db", &restore);
    assert_eq!((m.await_ready("db"), &m.status("db")["machineID"]), (host.clone(), &id));
    qemu_io("read -P 7 4096 512");
}

#[test]
fn placement_honours_groups_projects_and_names_that_are_taken() {
    let m = Machines::clean();
    m.lab.patch("hv/hv3", &json!({"spec": {"allowedProjects": ["red"]}}));
    let foreign = Guest::new("web").with("START", "no");
    foreign.boot("hv1");
    let untouched = sh!("virsh -c hv1 dumpxml web");
    let group = json!({"antiAffinityGroup": "web"});
    m.create("web", &group);
    assert_eq!(m.await_ready("web"), "hv2");
    m.create("second", &group);
    m.create("third", &group);
    assert_eq!(m.await_ready("second"), "hv1");
    assert!(m.await_reason("third", "Ready", "Unschedulable").contains("hv3: its allowedProjects lack default"));
    assert!(drover_e2e::attempt!("kubectl drover check hv2").stdout.contains("allowedProjects"));
    m.lab.patch("hv/hv3", &json!({"spec": {"allowedProjects": []}}));
    assert_eq!(m.await_ready("third"), "hv3");
    sh!("kubectl delete machines --all");
    assert_eq!(sh!("virsh -c hv1 dumpxml web"), untouched);
}

#[test]
fn a_provider_enforces_what_it_offers() {
    let m = Machines::clean();
    let class = json!({"cpu": {"cores": 2}, "memory": {"quantity": "40Mi"}});
    m.apply("MachineClass", "small", &class);
    m.apply("MachineClass", "gpu", &json!({"cpu": class["cpu"], "memory": class["memory"], "gpu": {"cores": 1}}));
    m.apply("MachineProvider", "red/mine", &json!({"type": "libvirt"}));
    let limits =
        json!({"maxMachines": 1, "supportedInstanceTypes": ["small", "gpu"], "features": ["migration", "backup"]});
    m.lab.patch(PROVIDER, &json!({"spec": {"allowedNamespaces": ["default"], "capabilities": limits}}));
    let small = |extra: Value| {
        let mut spec = json!({"instanceType": "small", "memory": null});
        spec.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        spec
    };
    m.create("first", &small(json!({})));
    m.await_ready("first");
    assert_eq!(m.virsh("first", "dominfo", "| awk '/^CPU.s|^Max mem/ {printf \"%s \", $(NF - (NF > 2))}'"), "2 40960");
    for (name, spec, reason) in [
        ("second", small(json!({})), "ProviderFull"),
        ("classless", json!({}), "NotAllowed"),
        ("gpu", json!({"instanceType": "gpu"}), "Unsupported"),
        ("blue/stranger", small(json!({})), "NotAllowed"),
        ("red/own", small(json!({"providerRef": {"name": "mine"}})), "NotAllowed"),
        ("vlan", small(json!({"network": {"interfaces": [{"name": "a", "vlan": 7}]}})), "NotAllowed"),
        ("bridge", small(json!({"network": {"interfaces": [{"name": "a", "bridge": "br-int"}]}})), "NotAllowed"),
        ("path", small(json!({"storagePath": "/var/lib/libvirt/qemu"})), "NotAllowed"),
        ("secret", small(json!({"userDataSecretRef": {"name": "none"}})), "SecretNotFound"),
    ] {
        m.create(name, &spec);
        m.await_reason(name, "Ready", reason);
    }
    let escape = object("Machine", "escape", &json!({"storagePath": "/var/lib/libvirt/images/../qemu"}));
    drover_e2e::shell::run("kubectl apply -f -", &escape.to_string()).fails_with("spec.storagePath");
    assert_eq!(text(&m.lab.condition(PROVIDER, "SpecSupported")["message"]), "The feature backup is not offered");
    sh!("kubectl delete machine first");
    m.await_ready("second");
}
