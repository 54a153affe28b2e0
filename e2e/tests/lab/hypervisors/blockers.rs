//! A guest that cannot move is named with the reason, while the rest move.

use std::collections::BTreeMap;

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::shell::run;
use drover_e2e::{Guest, Lab, attempt, becomes, sh};

const SECRET: &str = "77000000-0000-4000-8000-0000000000aa";

fn blockers(lab: &Lab) -> BTreeMap<String, String> {
    let status = &lab.get("eviction/drain-hv1")["status"];
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    status["blockers"].as_array().unwrap().iter().map(|one| (text(&one["instance"]), text(&one["reason"]))).collect()
}

/// Things that only hv1 has.
fn furnish_source() {
    sh!("lab on hv1 bash -ec 'ip link add only-here type bridge 2>/dev/null || true
         cd /var/lib/libvirt/images; head -c 9M /dev/urandom | tee base >other
         for name in base other; do qemu-img create -f qcow2 -b $PWD/$name -F raw on-$name; done
         qemu-img create -f qcow2 snapshots 1M; truncate -s 1M /run/outside'
         for host in hv2 hv3; do head -c 9M /dev/zero >$DROVER_LAB/$host/var/lib/libvirt/images/other; done");
    let define = |kind: &str, xml: &str| run(&format!("virsh -c hv1 {kind}-define /dev/stdin"), xml).success();
    define("secret", &format!("<secret><uuid>{SECRET}</uuid></secret>"));
    define("nwfilter", &format!("<filter name='only-here'><uuid>{SECRET}</uuid></filter>"));
}

#[test]
fn each_kind_of_obstacle_is_named() {
    let lab = Lab::clean();
    furnish_source();
    let stopped = |name: &str| Guest::new(name).with("START", "no");
    let device = |name: &str, xml: &str| stopped(name).with("DEVICES", xml);
    let disk = |path: &str, format: &str| {
        format!("<disk type='file'><driver type='{format}'/><source file='{path}'/><target dev='vdb'/></disk>")
    };
    let image = |name: &str| disk(&format!("/var/lib/libvirt/images/{name}"), "qcow2");
    let nova = "<metadata><n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/1.1'/></metadata>";
    let pci =
        "<hostdev mode='subsystem' type='pci'><source><address bus='9' slot='9' function='0'/></source></hostdev>";
    let rbd = format!(
        "<disk type='network'><auth username='a'><secret type='ceph' uuid='{SECRET}'/></auth>
         <source protocol='rbd' name='a/b'><host name='hub'/></source><target dev='vdb'/></disk>"
    );
    let bridged = "<interface type='bridge'><source bridge='only-here'/></interface>";
    let filtered = "<interface type='ethernet'><filterref filter='only-here'/></interface>";
    let cases = [
        (Guest::new("bridge").with("DEVICES", bridged), "Network"),
        (device("network", "<interface type='network'><source network='none'/></interface>"), "Network"),
        (device("filter", filtered), "NetworkFilter"),
        (device("secret", &rbd), "Secret"),
        (device("pci", pci), "PassedThroughDevice"),
        (device("tpm", "<tpm><backend type='emulator'/></tpm>"), "TpmState"),
        (device("no-base", &image("on-base")), "FileMissing"),
        (device("other-base", &image("on-other")), "FileDiffers"),
        (device("outside", &disk("/run/outside", "raw")), "SharingUnproved"),
        (stopped("pinned").with("DOMAIN", "<vcpu cpuset='4000'>1</vcpu>"), "PinnedCpus"),
        (stopped("cpu").with("DOMAIN", "<cpu mode='custom'><model>Icelake-Server</model></cpu>"), "CpuModel"),
        (Guest::new("nova").with("DOMAIN", nova), "OwnedByNova"),
        (Guest::new("manual").with_policy("automaticMoves='no'"), "ManualOnly"),
        (stopped("typo").with_policy("maxPause='soon'"), "InvalidPolicy"),
        (stopped("snapshots").with("DISK", "local"), "Snapshots"),
        (Guest::new("saved"), "ManagedSave"),
        (Guest::new("clash"), "NameClash"),
    ];
    let free = [Guest::new("free")];
    boot_all("hv1", &cases.iter().map(|(guest, _)| guest).chain(&free).cloned().collect::<Vec<_>>());
    sh!("virsh -c hv1 managedsave saved; virsh -c hv1 snapshot-create-as snapshots --disk-only
         for host in hv2 hv3; do virsh -c hv1 dumpxml clash --inactive | grep -v '<uuid>' | virsh -c $host define /dev/stdin; done");

    attempt!("kubectl drover check hv1").fails_with("hv1/bridge");
    let drained = attempt!("kubectl drover drain hv1");
    drained.fails_with("hv2, hv3: there is no bridge or link only-here");
    assert_eq!(drained.code, 1);
    let mut wanted: BTreeMap<_, _> =
        cases.iter().map(|(guest, reason)| (guest.name.clone(), (*reason).into())).collect();
    assert_eq!(blockers(&lab), wanted);
    assert_eq!(lab.domains("hv1").len(), cases.len());
    assert_eq!(lab.condition("eviction/drain-hv1", "PreflightChecksSucceeded")["status"], "False");
    assert_unharmed(&free);

    // The drain notices by itself when an obstacle has gone.
    sh!(
        "virsh -c hv2 undefine clash; virsh -c hv3 undefine clash; virsh -c hv1 start saved; kubectl drover migrate manual"
    );
    wanted.retain(|name, _| !["clash", "saved", "manual"].contains(&name.as_str()));
    becomes(&wanted.len(), || lab.domains("hv1").len());
    becomes(&wanted, || blockers(&lab));
    assert_unharmed(&["clash", "manual", "bridge", "nova"].map(Guest::new));
}

#[test]
fn memory_is_never_overbooked() {
    let lab = Lab::clean();
    // Guests touch only a few MiB of what they are promised.
    let total_mib: u32 = sh!("awk '/^MemTotal/ {{print int($2 / 1024)}}' /proc/meminfo").parse().unwrap();
    let large = |guest: Guest| guest.with("RAM", (total_mib / 2).to_string());
    let guests: Vec<_> = Guest::several(3).into_iter().map(large).collect();
    boot_all("hv1", &guests);

    attempt!("kubectl drover drain hv1").fails_with("NotEnoughMemory");
    assert_eq!(["hv1", "hv2", "hv3"].map(|host| lab.domains(host).len()), [1, 1, 1]);
    assert_unharmed(&guests);
}
