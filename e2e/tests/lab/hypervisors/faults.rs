//! Strikes in mid-drain. `ROUNDS=100 SEED=1 hack/e2e hypervisors faults::at_random` draws many more.

use std::thread::sleep;
use std::time::{Duration, Instant};

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::lab::CONTROLLERS;
use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// `SOURCE` and `DESTINATION` stand for the hosts of a move that is running.
    Crash(&'static str),
    DestinationQemu,
    Link,
    GuestStarted,
    GuestDeleted,
    GuestMovedIn,
}
use Fault::{Crash, DestinationQemu, GuestDeleted, GuestMovedIn, GuestStarted, Link};

macro_rules! faults {
    ($($name:ident: $fault:expr,)*) => {
        const FAULTS: &[Fault] = &[$($fault),*];
        $(#[test] fn $name() { round($fault, &mut StdRng::seed_from_u64(0)); })*
    };
}

faults! {
    the_controller_dies: Crash("eviction-controller"),
    the_api_server_dies: Crash("apiserver"),
    the_source_agent_dies: Crash("SOURCE/agent"),
    the_destination_agent_dies: Crash("DESTINATION/agent"),
    the_source_libvirtd_dies: Crash("SOURCE/libvirtd"),
    the_destination_libvirtd_dies: Crash("DESTINATION/libvirtd"),
    the_destination_qemu_dies: DestinationQemu,
    the_link_is_cut: Link,
    a_guest_is_started_on_the_source: GuestStarted,
    a_guest_is_deleted: GuestDeleted,
    a_guest_is_moved_in_by_hand: GuestMovedIn,
}

#[test]
fn at_random() {
    let setting = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let first = setting("SEED", 1);
    for seed in first..first + setting("ROUNDS", 1) {
        let mut random = StdRng::seed_from_u64(seed);
        let fault = *FAULTS.choose(&mut random).unwrap();
        println!("seed {seed}: {fault:?}");
        round(fault, &mut random);
    }
}

fn round(fault: Fault, random: &mut StdRng) {
    let lab = Lab::clean();
    let disks = ["nbd", "local", "shared", "local"];
    let mut guests: Vec<_> =
        Guest::several(4).into_iter().zip(disks).map(|(guest, disk)| guest.sized(8, 4).with("DISK", disk)).collect();
    boot_all("hv1", &guests);
    let visitor = Guest::new("visitor");
    if matches!(fault, GuestMovedIn) {
        visitor.boot("hv2");
    }
    lab.cap_link("hv1", 96);
    let eviction = lab.evict("hv1");
    let moving = lab.await_transfer("hv1");
    let destination = if lab.domains("hv2").contains(&moving) { "hv2" } else { "hv3" };
    sleep(Duration::from_millis(random.random_range(0..1200)));
    let outage = Duration::from_millis(random.random_range(0..3000));

    match fault {
        Crash(name) => {
            let name = name.replace("SOURCE", "hv1").replace("DESTINATION", destination);
            sh!("lab kill {name}");
            let killed = Instant::now();
            if name == "hv1/agent" {
                // It may have held a marker, which is swept only once it is a day old.
                sh!("find $DROVER_LAB/{{shared,hv1/var/lib/libvirt}} -name '.drover-marker-*' -delete");
            }
            sleep(outage);
            sh!("lab start {name}");
            if name == "apiserver" {
                // A leader exits after 10 s without its lease, and here no kubelet starts it again.
                sleep(Duration::from_secs(11).saturating_sub(killed.elapsed()));
                sh!("for name in {}; do lab pid $name || lab start $name; done", CONTROLLERS.join(" "));
            }
        }
        DestinationQemu => kill_an_incoming_qemu(),
        Link => {
            sh!("ip link set hv1-eth0 down");
            // Some cuts pass before libvirt's keep-alive notices, and some do not.
            sleep(outage * 15);
            sh!("ip link set hv1-eth0 up");
        }
        GuestStarted => {
            Guest::new(&visitor.name).with("START", "no").boot("hv1");
            // The drain may be quicker, and move it while it is still stopped.
            until("it starts", || {
                attempt!("virsh -c hv1 start visitor || virsh -c hv2 start visitor || virsh -c hv3 start visitor").code
                    == 0
            });
            until("its first second", || visitor.uptime() > 0);
        }
        GuestDeleted => guests.retain(|guest| guest.name != moving || !delete(&lab, guest)),
        GuestMovedIn => {
            sh!("virsh -c hv2 migrate visitor --live --p2p --persistent --undefinesource qemu+tls://hv1/system");
        }
    }
    guests.extend(matches!(fault, GuestStarted | GuestMovedIn).then_some(visitor));

    becomes(&0, || {
        follow_advice(&lab);
        lab.domains("hv1").len()
    });
    lab.await_reason(&eviction, "Evicting", "Succeeded");
    lab.await_settled();
    assert_unharmed(&guests);
    assert_eq!(lab.domains("hv2").len() + lab.domains("hv3").len(), guests.len());
    for guest in &guests {
        assert_eq!(guest.info("Persistent"), "yes", "{}", guest.name);
    }
    let copies =
        sh!("cd $DROVER_LAB; find hv?/var/lib/libvirt/images -maxdepth 1 -type f -printf '%f\\n' | sort | uniq -d");
    assert_eq!(copies, "", "a local disk is in two places");
    // Its agent would remember the move for minutes, and a controller that a later test restarts would record it again.
    if matches!(fault, GuestMovedIn) {
        sh!("lab kill hv2/agent; lab start hv2/agent");
    }
}

/// Runs the command that a blocker on hv1 gives, if it gives one. Returns whether it did.
fn follow_advice(lab: &Lab) -> bool {
    let message = lab.get("eviction/hv1")["status"]["blockers"][0]["message"].clone();
    let Some((_, command)) = message.as_str().and_then(|message| message.split_once("run on its host: ")) else {
        return false;
    };
    println!("following the advice: {command}");
    drover_e2e::shell::run("lab on hv1 bash", command).success();
    sh!("kubectl delete migrations --all");
    until("it tries again", || lab.condition("eviction/hv1", "Evicting")["reason"] != "Blocked");
    true
}

/// Once a QEMU has its guest, killing it would be a crash of the guest and not a fault of the move. So the link is
/// slowed to a crawl while one is chosen.
fn kill_an_incoming_qemu() {
    let lab = Lab::running();
    lab.cap_link("hv1", 2);
    let name = lab.await_transfer("hv1");
    for host in ["hv2", "hv3"] {
        let is_incoming = format!("virsh -c {host} domstate {name} --reason | grep 'paused (migrating)'");
        attempt!("{is_incoming} && lab on {host} kill -KILL $(cat $DROVER_LAB/{host}/run/libvirt/qemu/{name}.pid)");
    }
    lab.cap_link("hv1", 96);
}

/// As an operator would, on the source. Returns whether it is gone, for it may have left just in time.
fn delete(lab: &Lab, guest: &Guest) -> bool {
    let name = &guest.name;
    attempt!("virsh -c hv1 'destroy {name}; undefine {name}'");
    lab.await_reason("eviction/hv1", "Evicting", "Succeeded");
    guest.hosts().is_empty()
}

#[test]
fn a_lost_last_answer_leaves_one_copy() {
    let lab = Lab::clean();
    let guest = Guest::new("twin").sized(16, 1);
    guest.boot("hv1");
    lab.cap_link("hv1", 8);
    sh!("kubectl drover migrate twin --to hv2 &>/dev/null &");
    lab.await_transfer("hv1");
    // Only libvirt's answers are lost. The destination still hears that it should start the guest.
    sh!("lab on hv2 ip rule add sport 16514 blackhole");
    lab.uncap_link("hv1");
    becomes(&["hv2"], || guest.hosts());
    sh!("lab on hv2 ip rule delete sport 16514 blackhole");
    assert_eq!(guest.info("State"), "running");
    lab.await_settled();
}

#[test]
fn what_a_dying_libvirtd_leaves_in_qemu_is_named_with_its_cure() {
    let lab = Lab::clean();
    let guest = Guest::new("scarred").with("DISK", "local");
    guest.boot("hv1");
    let node = r#"{"driver": "null-co", "node-name": "migration-vda-storage"}"#;
    sh!("virsh -c hv1 qemu-monitor-command scarred blockdev-add '{node}'");
    lab.configure_drains("maxAttempts: 1");
    let eviction = lab.evict("hv1");
    lab.await_reason(&eviction, "Evicting", "Blocked");
    assert!(follow_advice(&lab));
    lab.await_reason(&eviction, "Evicting", "Succeeded");
    assert_unharmed(&[guest]);
}
