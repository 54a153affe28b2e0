//! Rolling updates and reboots, through real systemd and logind.

use std::thread::scope;

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::{Guest, HOSTS, Lab, attempt, becomes, sh, until};
use serde_json::json;

fn with_systemd() -> Lab {
    let lab = Lab::clean();
    for host in HOSTS {
        sh!("lab pid {host}/systemd || lab start {host}/systemd");
    }
    lab.configure("hypervisor", &format!("installAttempts: 2 # {}", sh!("date +%N")));
    lab
}

fn version(host: &str) -> String {
    sh!("lab on {host} sed -n s/^IMAGE_VERSION=//p /etc/os-release")
}

/// Plays each host's firmware while `work` runs, and returns the hosts that rebooted, in order.
fn reboots(lab: &Lab, work: impl FnOnce() + Send) -> Vec<&'static str> {
    let mut rebooted = Vec::new();
    scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            let mut closed: Vec<_> = lab.list("evictions").into_iter().map(|mut it| it["spec"].take()).collect();
            closed.retain(|spec| spec["dryRun"] == false);
            assert!(closed.len() <= 1, "two hosts are out: {closed:?}");
            for host in HOSTS.into_iter().filter(|host| lab.folder.join(host).join("run/reset").exists()) {
                assert_eq!(lab.domains(host), [""; 0], "{host} rebooted with guests");
                sh!("lab kill {host}; lab start {host}");
                rebooted.push(host);
            }
        }
    });
    rebooted
}

#[test]
fn a_roll_survives_its_controller_halts_at_a_failure_and_moves_most_guests_once() {
    let (lab, guests) = (with_systemd(), Guest::several(5));
    boot_all("hv1", &guests[..2]);
    boot_all("hv2", &guests[2..]);
    sh!("echo fail >$DROVER_LAB/hv1/var/lib/update-fault");
    let rebooted = reboots(&lab, || {
        sh!("kubectl drover upgrade --to 2.0 --no-wait");
        lab.await_reason("hv/hv3", "OperatingSystemUpdate", "Rebooting");
        sh!("lab kill hypervisor-controller; lab start hypervisor-controller");
        attempt!("kubectl drover upgrade").fails_with("the update of hv1 failed");
    });
    assert_eq!((rebooted, sh!("cat $DROVER_LAB/hv?/var/log/updates | wc -l")), (vec!["hv3"], "3".into()));
    assert_eq!(guests[0].host(), "hv1");
    lab.await_reason("hv/hv2", "OperatingSystemUpdate", "Halted");
    assert!(sh!("kubectl drover status hv1").contains("Update failed: Gave up"));

    sh!("rm $DROVER_LAB/hv1/var/lib/update-fault; kubectl drover upgrade --pause");
    lab.await_reason("hv/hv2", "OperatingSystemUpdate", "Paused");
    let rebooted = reboots(&lab, || {
        sh!("kubectl drover upgrade --resume --no-wait");
        lab.await_reason("hv/hv1", "OperatingSystemUpdate", "Draining");
        sh!("lab kill hypervisor-controller; lab start hypervisor-controller; kubectl drover upgrade");
    });
    assert_eq!((rebooted, HOSTS.map(version)), (vec!["hv1", "hv2"], ["2.0"; 3].map(String::from)));
    assert_unharmed(&guests);
    let mut moves = lab.list("migrations");
    moves.retain(|it| it["status"]["operation"] == "completed" && it["spec"]["instance"].is_string());
    assert_eq!(moves.len(), guests.len());
    lab.await_ready();
}

#[test]
fn a_blocked_host_is_skipped_and_one_that_comes_back_wrong_stays_closed() {
    let (lab, pinned) = (with_systemd(), Guest::new("pinned").with_policy("automaticMoves='no'"));
    pinned.boot("hv1");
    attempt!("kubectl drover upgrade --reboot --dry-run").fails_with("hv1/pinned");
    let rebooted =
        reboots(&lab, || attempt!("kubectl drover upgrade hv1 hv2 --reboot").fails_with("pinned cannot move"));
    assert_eq!(rebooted, ["hv2"]);

    sh!("kubectl drover upgrade --cancel; echo ignore >$DROVER_LAB/hv3/var/lib/update-fault");
    assert_eq!(reboots(&lab, || attempt!("kubectl drover upgrade hv3 --to 3.0").fails_with("not 3.0")), ["hv3"]);
    attempt!("kubectl drover migrate pinned --to hv3").fails_with("closed");
    attempt!("kubectl drover upgrade --to latest").fails_with("must name a version");
    sh!("kubectl drover upgrade --cancel");
    lab.await_ready();
    assert_unharmed(&[pinned]);
}

#[test]
fn a_reboot_that_is_begun_on_the_host_waits_for_the_drain() {
    let (lab, guests) = (with_systemd(), [Guest::new("web").sized(16, 4)]);
    boot_all("hv1", &guests);
    lab.await_reason("hv/hv1", "ShutdownDelayed", "LimitTooShort");
    sh!("echo InhibitDelayMaxSec=600 >>$DROVER_LAB/hv1/etc/systemd/logind.conf");
    sh!("lab on hv1 busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
         RestartUnit ss systemd-logind.service replace");
    lab.await_reason("hv/hv1", "ShutdownDelayed", "Inhibited");
    until("the lock is held", || sh!("lab on hv1 systemd-inhibit --list").contains("Drover"));
    lab.cap_link("hv1", 48);
    let rebooted = reboots(&lab, || {
        sh!(
            "lab on hv1 busctl call org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager Reboot b false"
        );
        lab.await_reason("hv/hv1", "Ready", "Rebooting");
        lab.await_ready();
    });
    assert_eq!(rebooted, ["hv1"]);
    assert_unharmed(&guests);

    lab.patch("hv/hv1", &json!({"spec": {"evacuateOnReboot": false}}));
    becomes(&false, || sh!("lab on hv1 systemd-inhibit --list").contains("Drover"));
    lab.patch("hv/hv1", &json!({"spec": {"evacuateOnReboot": true}}));
}
