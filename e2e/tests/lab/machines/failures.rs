//! A guest is never doubled, and never made anew.

use drover_e2e::machines::Machines;
use drover_e2e::nova::text;
use drover_e2e::{becomes, sh, until};
use serde_json::json;

#[test]
fn a_machine_follows_a_drain_while_its_controller_restarts() {
    let (m, names) = (Machines::clean(), ["local", "shared", "stopped"]);
    sh!("kubectl drover drain hv2; kubectl drover drain hv3");
    m.create("local", &json!({}));
    m.create("shared", &json!({"storagePath": "/var/lib/libvirt/shared/machines"}));
    m.create("stopped", &json!({"powerState": "Stopped"}));
    assert_eq!(names.map(|name| m.await_ready(name)), ["hv1"; 3]);
    sh!("kubectl drover undrain hv2");
    m.lab.cap_link("hv1", 48);
    let eviction = m.lab.evict("hv1");
    until("a guest is arriving", || !m.lab.domains("hv2").is_empty());
    sh!("lab kill machine-controller; lab start machine-controller");
    m.lab.await_reason(&eviction, "Evicting", "Succeeded");
    for (name, state) in names.iter().zip(["running", "running", "shut off"]) {
        becomes("hv2", || m.status(name)["host"].clone());
        assert_eq!(m.copies(name), [format!("hv2 {state}")]);
    }
    assert_eq!(m.virsh("local", "domstate", "--reason"), "running (migrated)");

    // It moves while nobody looks, to a host that then falls silent.
    sh!("kubectl delete {eviction}; lab kill machine-controller; kubectl drover migrate shared --to hv1");
    sh!("lab kill hv1/agent; lab start machine-controller");
    m.await_reason("shared", "Ready", "HostUnavailable");
    sh!("lab start hv1/agent");
    assert_eq!((m.await_ready("shared"), m.copies("shared")), ("hv1".into(), vec!["hv1 running".into()]));

    sh!("virsh -c hv2 undefine stopped");
    m.await_reason("stopped", "Ready", "GuestMissing");
    assert_eq!(m.copies("stopped"), [""; 0]);

    let disk = "$DROVER_LAB/hv2/var/lib/libvirt/images/machines/default_local_*.qcow2";
    sh!("rm {disk}; virsh -c hv2 destroy local");
    until("the lost disk is named", || {
        text(&m.lab.condition("machine/local", "Ready")["message"]).contains(".root.qcow2")
    });
    sh!("! compgen -G \"{disk}\"");
}

#[test]
fn a_fenced_hosts_shared_machine_runs_elsewhere_and_not_again_at_home() {
    let m = Machines::clean();
    sh!("kubectl drover drain hv2; kubectl drover drain hv3");
    m.create("local", &json!({}));
    m.create("shared", &json!({"disks": [{"name": "root", "type": "shared"}]}));
    assert_eq!(["local", "shared"].map(|name| m.await_ready(name)), ["hv1"; 2]);
    sh!("kubectl delete evictions --all; virsh -c hv1 autostart local");
    let disk = || sh!("stat --format %i.%W $DROVER_LAB/shared/machines/*.qcow2");
    let (original, id) = (disk(), m.status("shared")["machineID"].clone());
    becomes(&json!([id]), || m.lab.get("hv/hv1")["status"]["sharedDisks"][0]["instances"].clone());

    sh!("lab kill hv1");
    m.await_reason("shared", "Ready", "HostUnavailable");
    assert_eq!(m.copies("shared"), [""; 0]);
    sh!("kubectl taint node hv1 node.kubernetes.io/out-of-service=:NoExecute");
    let host = m.await_ready("shared");
    assert!(m.await_reason("local", "Ready", "HostFenced").contains("not proved to be shared"));
    until("the host's status says so", || {
        text(&m.lab.condition("hv/hv1", "GuestsRecovered")["message"]).starts_with("Not restarted: local;")
    });

    sh!("lab kill machine-controller; lab start hv1");
    assert_eq!(m.copies("shared"), ["hv1 shut off".into(), format!("{host} running")]);
    // QEMU's lock would keep the old copy from starting with its disk.
    sh!("virsh -c hv1 detach-disk shared vda --config; virsh -c hv1 start shared; lab start machine-controller");
    m.await_reason("shared", "Ready", "StaleCopyRunning");
    sh!("virsh -c hv1 destroy shared");
    becomes(&[format!("{host} running")], || m.copies("shared"));
    assert_eq!((m.await_ready("local"), disk()), ("hv1".into(), original));
    assert!(m.virsh("local", "dominfo", "| grep Autostart").ends_with("disable"));
    sh!("kubectl taint node hv1 node.kubernetes.io/out-of-service-; kubectl drover unfence hv1");
}

#[test]
fn a_machine_that_moved_unseen_to_a_host_that_died_is_not_called_lost() {
    let m = Machines::clean();
    m.create("web", &json!({}));
    let other = if m.await_ready("web") == "hv1" { "hv2" } else { "hv1" };
    sh!("lab kill machine-controller; kubectl drover migrate web --to {other}; lab kill {other}
         kubectl taint node {other} node.kubernetes.io/out-of-service=:NoExecute; lab start machine-controller");
    assert!(m.await_reason("web", "Ready", "HostFenced").contains(other));
    sh!("lab start {other}");
    assert_eq!((m.await_ready("web"), m.copies("web")), (other.into(), vec![format!("{other} running")]));
    sh!("kubectl taint node {other} node.kubernetes.io/out-of-service-; kubectl drover unfence {other}");
}

#[test]
fn a_machine_that_is_defined_twice_starts_on_neither_host() {
    let m = Machines::clean();
    m.create("twin", &json!({"powerState": "Stopped"}));
    let home = m.await_ready("twin");
    let other = if home == "hv1" { "hv2" } else { "hv1" };
    sh!("virsh -c {home} dumpxml twin | virsh -c {other} define /dev/stdin");
    m.await_reason("twin", "Ready", "DefinedTwice");
    m.edit("twin", &json!({"powerState": "Running"}));
    m.await_reason("twin", "Ready", "DefinedTwice");
    assert!(m.copies("twin").iter().all(|copy| copy.ends_with("shut off")));
    sh!("virsh -c {other} undefine twin");
    becomes(&[format!("{home} running")], || m.copies("twin"));
}

#[test]
fn a_creation_that_is_cut_short_resumes() {
    let m = Machines::clean();
    let names: Vec<_> = (0..6).map(|number| format!("guest{number}")).collect();
    for (name, victim) in names.iter().zip(["machine-controller", "hv1/agent", "hv2/libvirtd"].iter().cycle()) {
        m.create(name, &json!({"disks": [{"name": "a"}, {"name": "b", "size": 1}, {"name": "c", "size": 1}]}));
        sh!("sleep 0.1; lab kill {victim}; lab start {victim}");
    }
    for name in &names {
        let host = m.await_ready(name);
        assert_eq!(m.copies(name), [format!("{host} running")]);
    }
    assert_eq!(sh!("ls $DROVER_LAB/hv?/var/lib/libvirt/images/machines/*.qcow2 | wc -l"), "18");
}
