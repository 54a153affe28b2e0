//! What a Machine does on every provider, and then what is particular to two of them.

use std::thread::{scope, sleep};
use std::time::Duration;

use drover_e2e::machines::{Machines, PROVIDER, machine};
use drover_e2e::nova::text;
use drover_e2e::{attempt, becomes, sh, until};
use serde_json::{Value, json};

use super::worlds::{KubeVirt, LIVE_VMS, Libvirt, Proxmox, World};

fn within(world: &dyn World, test: impl FnOnce(&Machines) + Send) {
    let m = &Machines::clean();
    world.install(m);
    becomes("Healthy", || m.lab.get(PROVIDER)["status"]["health"]["status"].clone());
    scope(|scope| {
        let test = scope.spawn(|| test(m));
        while !test.is_finished() {
            world.tick(m);
            sleep(Duration::from_millis(200));
        }
    });
    sh!("kubectl delete machines --all-namespaces --all --timeout 1m");
    world.clear();
    sh!("lab kill machine-controller; lab start machine-controller");
}

fn disks(sizes: &[&str]) -> Value {
    sizes.iter().zip(["root", "data"]).map(|(size, name)| json!({"name": name, "size": size})).collect()
}

fn conform(world: &dyn World) {
    within(world, |m| {
        let has = |vms: &[&str]| becomes(&vms, || world.vms(m));
        // The controller dies at several points of the creation.
        m.create("a", &json!({"disks": disks(&["8Mi"]), "network": {"interfaces": [{"name": "eth0"}]}, "sshKeys": ["ssh-ed25519 AAAA"], "tags": {"a": "b c"}}));
        for pause in ["0", "0.2", "0.3"] {
            sh!("sleep {pause}; lab kill machine-controller; lab start machine-controller");
        }
        m.await_ready("a");
        has(&["running 32 8"]);
        let id = text(&m.status("a")["machineID"]);

        m.edit("a", &json!({"disks": disks(&["16Mi", "4Mi"])}));
        has(&["running 32 16 4"]);
        m.edit("a", &json!({"disks": disks(&["8Mi", "4Mi"])}));
        m.await_reason("a", "Synced", "CannotShrink");
        m.edit(
            "a",
            &json!({"disks": disks(&["16Mi", "4Mi"]), "memory": 48, "firmware": "tpm", "powerState": "Stopped"}),
        );
        has(&["stopped 48 16 4"]);
        becomes("Stopped", || m.status("a")["phase"].clone());

        world.set_reachable(m, false);
        sh!("kubectl delete machine a --wait=false");
        until("the outage is reported", || {
            text(&m.lab.condition(&machine("a"), "Ready")["reason"]).ends_with("Unavailable")
        });
        assert_eq!(world.vms(m), ["stopped 48 16 4"]);
        world.set_reachable(m, true);
        until("it is deleted", || m.status("a").is_null());
        has(&[]);

        // Something makes it afresh before the mistake is seen.
        m.create("a", &json!({"disks": disks(&["8Mi"])}));
        m.await_ready("a");
        sh!("kubectl delete machine a --timeout 1m");
        m.create("a", &json!({"disks": disks(&["16Mi", "4Mi"]), "firmware": "tpm", "restore": true}));
        assert!(m.await_reason("a", "Ready", "AmbiguousRestore").contains(&id));
        sh!("kubectl annotate machine a vitistack.io/restore={id}");
        has(&["running 32 16 4"]);
        m.await_ready("a");
        assert_eq!((text(&m.status("a")["machineID"]), world.set_aside(m)), (id, 1));
        sh!("kubectl delete machine a --timeout 1m");
        world.end_grace_period();
        becomes(&0, || world.set_aside(m));

        m.create("b", &json!({"disks": disks(&["8Mi"])}));
        m.await_ready("b");
        world.disown(m, "b");
        m.edit("b", &json!({"powerState": "Stopped"}));
        m.await_reason("b", "Ready", "NotOurs");
        sh!("kubectl delete machine b --timeout 1m");
        assert_eq!(world.vms(m), ["running 32 8"]);

        world.lose_all();
        m.create("c", &json!({"disks": disks(&["8Mi"]), "powerState": "Stopped"}));
        m.await_ready("c");
        world.lose_all();
        m.edit("c", &json!({"powerState": "Running"}));
        m.await_reason("c", "Ready", "GuestMissing");
        assert_eq!(world.vms(m), [""; 0]);
    });
}

#[test]
fn on_libvirt() {
    conform(&Libvirt);
}

#[test]
fn on_proxmox() {
    conform(&Proxmox);
}

#[test]
fn on_kubevirt() {
    conform(&KubeVirt { is_remote: true });
}

#[test]
fn proxmox_vms_survive_a_race_a_slow_clone_and_a_move() {
    within(&Proxmox, |m| {
        Proxmox::edit(".rival = true");
        m.create("raced", &json!({}));
        m.await_ready("raced");
        assert_eq!(
            (&m.status("raced")["providerID"], &Proxmox::state()["vms"]["100"]["config"]),
            (&json!("101"), &json!({"name": "rival"}))
        );
        Proxmox::edit(r#".vms["101"].node = "pve2""#);
        becomes("pve2", || m.status("raced")["host"].clone());
        m.edit("raced", &json!({"memory": 64}));
        m.await_reason("raced", "RestartRequired", "SpecChanged");

        let config = json!({"template": 1, "boot": "order=virtio0", "virtio0": "a:base-9000-disk-0,size=4M", "ide2": "a:vm-9000-cloudinit,media=cdrom", "net0": "virtio"});
        Proxmox::edit(&format!(
            r#".seconds = 3 | .vms["9000"] = {}"#,
            json!({"node": "pve1", "status": "stopped", "config": config, "pending": []})
        ));
        m.lab.patch("--namespace drover-system proxmoxconfig/defaults", &json!({"spec": {"defaultNode": null}}));
        m.create("cloned", &json!({"os": {"distribution": "cloned"}, "disks": disks(&["8Mi"])}));
        until("the clone has begun", || Proxmox::state()["vms"]["102"].is_object());
        sh!("lab kill machine-controller");
        Proxmox::edit(".seconds = 0.05");
        sh!("lab start machine-controller");
        m.await_ready("cloned");
        let state = Proxmox::state();
        let config = &state["vms"]["102"]["config"];
        assert_eq!(
            (state["vms"].as_object().unwrap().len(), &config["ide2"], &config["net0"]),
            (4, &Value::Null, &Value::Null)
        );
        assert!(text(&config["virtio0"]).contains("size=8M") && text(&config["scsi30"]).contains("serial=seed-"));
        assert!(!state["imports"].to_string().contains("seed"), "{state}");

        for name in ["left", "right"] {
            m.create(name, &json!({"antiAffinityGroup": "a"}));
        }
        let [left, right] = ["left", "right"].map(|name| m.await_ready(name));
        assert_ne!(left, right);
        m.create("threaded", &json!({"cpu": {"threads": 2}}));
        assert!(m.await_reason("threaded", "Ready", "Unsupported").ends_with("cpu.threads"));
        let health = || text(&m.lab.get(PROVIDER)["status"]["health"]["message"]);
        m.lab.patch(PROVIDER, &json!({"spec": {"endpoint": {"caBundle": null}}}));
        until("the certificate is refused", || health().contains("certificate"));
        m.lab.patch(PROVIDER, &json!({"spec": {"endpoint": {"insecureSkipVerify": true}}}));
        becomes("Machines can be made there", health);
    });
}

#[test]
fn tenants_that_share_a_kubevirt_namespace_get_nothing_of_each_others() {
    within(&KubeVirt { is_remote: false }, |m| {
        for name in ["red/web", "web"] {
            m.create(
                name,
                &json!({"disks": disks(&["8Mi"]), "userData": format!("#{name}"), "antiAffinityGroup": "a"}),
            );
            m.await_ready(name);
        }
        let vm = |name: &str| text(&m.status(name)["providerID"]).replace("blue/", "");
        let user_data = |name: &str| {
            attempt!("kubectl --namespace blue get secret {} -o jsonpath={{.data.userdata}} | base64 -d", vm(name))
                .stdout
        };
        assert_eq!(["red/web", "web"].map(user_data), ["#red/web", "#web"]);
        let policy = m.lab.get(&format!("--namespace blue networkpolicy/{}", vm("red/web")));
        assert_eq!(
            policy["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"],
            json!({"vitistack.io/tenant": "red"})
        );
        sh!("kubectl delete machine web");
        assert_eq!((m.lab.list(LIVE_VMS).len(), user_data("red/web")), (1, "#red/web".into()));

        m.apply("MachineProvider", "red/own", &json!({"type": "kubevirt"}));
        m.lab.await_reason("--namespace red machineprovider/own", "Ready", "NotAllowed");
        let login = json!({"type": "kubeconfig", "credentialsRef": {"name": "remote", "namespace": "drover-system"}});
        m.apply("MachineProvider", "red/borrowed", &json!({"type": "kubevirt", "authentication": login}));
        m.lab.await_reason("--namespace red machineprovider/borrowed", "Ready", "NotAllowed");
    });
}
