//! Dead hosts, with sushy-tools as their BMC.

use std::thread::sleep;
use std::time::Duration;

use drover_e2e::nova::{Nova, text};
use drover_e2e::{Guest, attempt, becomes, sh, until};
use serde_json::{Value, json};

const TAINT: &str = "kubectl taint node hv1 node.kubernetes.io/out-of-service";
/// Longer than `suspectAfter` and a heartbeat together.
const LONG_ENOUGH: Duration = Duration::from_secs(20);

fn protected() -> Nova {
    let nova = Nova::clean();
    let settings = "{testFlavor: tiny, testImage: guest, resync: 3s, suspectAfter: 12s}";
    nova.lab.configure("hypervisor", &format!("{settings} # {}", sh!("date +%N")));
    // It forgets an earlier mass outage.
    sh!("lab kill hypervisor-controller; lab start hypervisor-controller");
    nova.connect_bmcs();
    nova
}

fn consenting() -> Value {
    json!({"metadata": {"drover:evacuate": "always"}})
}

#[track_caller]
fn assert_left_alone(nova: &Nova, id: &str) {
    assert_eq!((nova.migrations(id).len(), &nova.service("hv1")["forced_down"]), (0, &json!(false)));
    assert!(!nova.lab.folder.join("hv1/powered-off").exists());
}

#[test]
fn a_dead_hosts_shared_server_runs_elsewhere_and_not_again_at_home() {
    let nova = protected();
    // Only hv1 and hv2 share the folder.
    sh!("printf '[DEFAULT]\ninstances_path = /var/lib/libvirt/shared/instances\n' >$DROVER_LAB/nova/shared.conf
         mkdir $DROVER_LAB/shared/instances; lab on hv3 umount /var/lib/libvirt/shared");
    let real = "--config-file $DROVER_LAB/nova/libvirt.conf --config-file $DROVER_LAB/nova/shared.conf";
    for host in ["hv1", "hv2"] {
        nova.restart_compute(host, real);
    }
    let id = nova.boot("hv1", "shared", &Value::Null);
    let disk = || sh!("stat --format %i.%W $DROVER_LAB/shared/instances/{id}/disk");
    let original = disk();
    Guest::new("plain").boot("hv1");
    becomes(&json!([{"instances": [id], "hosts": ["hv2"]}]), || {
        nova.lab.get("hv/hv1")["status"]["sharedDisks"].clone()
    });

    // It runs on, cut off, so the fence is all that keeps the server from running twice.
    sh!("ip link set hv1-eth0 down");
    becomes("hv2", || nova.server(&id)["OS-EXT-SRV-ATTR:host"].clone());
    attempt!("lab pid hv1").fails_with("not running");
    assert_eq!((sh!("virsh -c hv2 domstate {id}"), disk()), ("running".into(), original));
    nova.lab.await_reason("hv/hv1", "GuestsRecovered", "GuestsLeft");
    assert!(text(&nova.lab.condition("hv/hv1", "GuestsRecovered")["message"]).starts_with("Not restarted: plain;"));
    assert_eq!(nova.lab.get("hv/hv1")["status"]["maintenance"], "ha");

    attempt!("kubectl drover unfence hv1").fails_with("has not returned");
    nova.bring_back("hv1", real);
    until("Nova has removed the old copy", || nova.lab.domains("hv1") == ["plain"]);
    assert_eq!(sh!("virsh -c hv2 domstate {id}"), "running");
    nova.delete_servers();
    sh!("lab on hv3 mount --bind $DROVER_LAB/shared /var/lib/libvirt/shared");
    for host in ["hv1", "hv2"] {
        nova.restart_compute(host, "");
    }
}

#[test]
fn nothing_is_restarted_until_the_host_is_known_to_be_off_and_a_local_disk_never_is() {
    let nova = protected();
    let (id, local) = (nova.boot("hv1", "willing", &consenting()), nova.boot("hv1", "local", &Value::Null));
    sh!("lab kill hv1/agent; {TAINT}=:NoExecute");
    sleep(LONG_ENOUGH);
    assert_left_alone(&nova, &id);

    let protect = |is_on: bool| nova.lab.patch("hv/hv1", &json!({"spec": {"highAvailability": is_on}}));
    sh!("{TAINT}-; touch $DROVER_LAB/hv1/bmc-stuck; lab kill hv1");
    nova.lab.await_reason("hv/hv1", "Fenced", "FenceFailed");
    protect(false);
    until("it is no longer tried", || nova.lab.condition("hv/hv1", "Fenced").is_null());
    protect(true);
    until("it is tried again", || !nova.lab.condition("hv/hv1", "Fenced").is_null());
    let other = "https://10.77.0.62:8443/redfish/v1/Systems/77000000-0000-4000-8000-000000000002";
    nova.lab.patch("hv/hv1", &json!({"spec": {"maintenance": "ha", "bmc": {"address": other}}}));
    until("it is refused", || text(&nova.lab.condition("hv/hv1", "Fenced")["message"]).contains("check spec.bmc"));
    nova.lab.patch("hv/hv1", &json!({"spec": {"bmc": null}}));
    nova.lab.await_reason("hv/hv1", "Fenced", "NoWayToFence");
    assert_left_alone(&nova, &id);

    sh!("lab pid hv2; {TAINT}=:NoExecute");
    nova.lab.await_reason("hv/hv1", "GuestsRecovered", "GuestsLeft");
    assert_eq!([nova.migrations(&id), nova.migrations(&local)], [vec!["done"], vec![]]);
    assert!(sh!("kubectl drover status hv1").contains("a rebuild would lose their data"));
    sh!("{TAINT}-");
    nova.bring_back("hv1", "");
    assert_eq!(nova.settled(&local), "ACTIVE on hv1");
}

#[test]
fn a_fence_counts_only_while_the_host_is_silent_and_its_bmc_says_off() {
    let nova = protected();
    let id = nova.boot("hv1", "willing", &consenting());
    let restarts_nothing = |reason: &str| {
        nova.lab.await_reason("hv/hv1", "Fenced", reason);
        sleep(Duration::from_secs(2));
        assert_eq!((nova.migrations(&id).len(), &nova.service("hv1")["forced_down"]), (0, &json!(false)));
    };
    sh!("touch $DROVER_LAB/hv1/{{bmc-stuck,powered-off}}");
    nova.lab.patch("hv/hv1", &json!({"spec": {"maintenance": "ha"}}));
    restarts_nothing("StillAnswering");
    sh!("rm $DROVER_LAB/hv1/{{bmc-stuck,powered-off}}; lab kill hv1");
    restarts_nothing("PoweredOn");
    sh!("lab kill bmc");
    restarts_nothing("Unconfirmed");

    sh!("touch $DROVER_LAB/hv1/powered-off; lab start bmc");
    becomes(&["done"], || nova.migrations(&id));
    nova.bring_back("hv1", "");
}

#[test]
fn a_planned_reboot_and_a_mass_outage_restart_nothing() {
    let nova = protected();
    let id = nova.boot("hv1", "willing", &consenting());
    sh!("lab pid hv1/systemd || lab start hv1/systemd");
    nova.lab.patch("hv/hv1", &json!({"spec": {"evacuateOnReboot": false, "rebootRequest": id}}));
    until("it reboots", || nova.lab.folder.join("hv1/run/reset").exists());
    sh!("lab kill hv1; lab kill hypervisor-controller; lab start hypervisor-controller");
    sleep(LONG_ENOUGH);
    assert_left_alone(&nova, &id);
    sh!("lab start hv1; lab start hv1/nova");
    nova.lab.await_reason("hv/hv1", "OperatingSystemUpdate", "Completed");
    nova.lab.patch("hv/hv1", &json!({"spec": {"evacuateOnReboot": true}}));

    sh!("ip link set hv1-eth0 down; ip link set hv2-eth0 down");
    nova.lab.await_reason("hv/hv1", "Fenced", "MassOutage");
    // The straggler is not taken for a single dead host.
    sh!("ip link set hv2-eth0 up");
    nova.lab.await_reason("hv/hv2", "Ready", "Ready");
    sleep(Duration::from_secs(8));
    assert_left_alone(&nova, &id);
    sh!("ip link set hv1-eth0 up");
    nova.lab.await_ready();
}
