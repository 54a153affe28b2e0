//! What is shared stays put, what is local is copied, and nothing is overwritten.

use std::fs;

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::{Guest, HOSTS, Lab, attempt, sh};

fn disk(name: &str, format: &str, target: &str) -> String {
    let source = format!("<source file='/var/lib/libvirt/images/{name}'/>");
    format!("<disk type='file'><driver type='{format}'/>{source}<target dev='{target}' bus='virtio'/></disk>")
}

#[test]
fn a_shared_folder_is_told_from_one_that_only_looks_like_it() {
    let lab = Lab::clean();
    let guests = [Guest::new("shared").with("DISK", "shared"), Guest::new("alike").with("DISK", "local")];
    boot_all("hv1", &guests);
    let inode = || sh!("stat -c %i $DROVER_LAB/shared/shared.img");
    let before = inode();
    for host in ["hv2", "hv3"] {
        fs::copy(lab.image("hv1", "alike.img"), lab.image(host, "alike.img")).unwrap();
    }

    attempt!("kubectl drover drain hv1").fails_with("FileExists");
    assert_eq!(lab.domains("hv1"), ["alike"]);
    assert_eq!(inode(), before);
    assert_eq!(sh!("find $DROVER_LAB/shared -name 'set-aside-*'"), "");

    fs::remove_file(lab.image("hv3", "alike.img")).unwrap();
    lab.await_reason("eviction/drain-hv1", "Evicting", "Succeeded");
    assert_eq!(guests[1].host(), "hv3");
    assert_unharmed(&guests);
}

#[test]
fn local_disks_arrive_whole_and_the_old_ones_are_set_aside() {
    let lab = Lab::clean();
    let images = lab.image("hv1", "").display().to_string();
    sh!(
        "cd {images}; head -c 12M /dev/urandom >base; head -c 3M /dev/urandom >'a <&> b'; head -c 1M /dev/urandom >seed
         cp base $DROVER_LAB/hv2/var/lib/libvirt/images; cp base $DROVER_LAB/hv3/var/lib/libvirt/images"
    );
    sh!("lab on hv1 bash -ec 'cd /var/lib/libvirt/images
         qemu-img create -f qcow2 -b $PWD/base -F raw overlay; qemu-io -c \"write -P 7 1M 2M\" overlay
         qemu-img create -f qcow2 cold 1G; qemu-io -c \"write -P 9 500M 1M\" cold'");
    let cd = "<disk type='file' device='cdrom'><source file='/var/lib/libvirt/images/seed'/><target dev='hdc'/></disk>";
    let devices = disk("overlay", "qcow2", "vdb") + &disk("a &lt;&amp;&gt; b", "raw", "vdc") + cd;
    let running = [Guest::new("running").with("DISK", "local").with("DEVICES", devices)];
    let stopped = Guest::new("stopped").with("START", "no").with("DEVICES", disk("cold", "qcow2", "vdb"));
    running[0].boot("hv1");
    stopped.boot("hv1");

    sh!("kubectl drover drain hv1");
    assert_eq!((stopped.info("State").as_str(), stopped.uptime()), ("shut off", 0));
    assert_eq!(sh!("ls {images}"), "base");
    for (guest, name) in [(&running[0], "overlay"), (&running[0], "a <&> b"), (&running[0], "seed"), (&stopped, "cold")]
    {
        let (host, path) = (guest.host(), format!("'/var/lib/libvirt/images/{name}'"));
        sh!("lab on {host} qemu-img compare -U {path} {images}/.drover/set-aside-*/'{name}'");
    }
    let copy = lab.list("migrations").into_iter().find(|it| it["status"]["instanceName"] == "running").unwrap();
    for figure in ["dataTotal", "dataProcessed", "diskTotal", "diskProcessed"] {
        assert!(copy["status"][figure].as_str().is_some_and(|it| it.ends_with('i')), "{figure} in {copy:#}");
    }
    let used_mib: u32 = sh!("du -m {} | cut -f1", lab.image(stopped.host(), "cold").display()).parse().unwrap();
    assert!(used_mib < 10, "a sparse disk grew to {used_mib} MiB");
    assert_unharmed(&running);

    // The way back is clear, because the old copies are no longer at their paths.
    sh!("kubectl drover undrain hv1 && kubectl drover migrate running --to hv1");
    lab.await_settled();
}

#[test]
fn nvram_and_tpm_state_travel_with_the_guest() {
    let lab = Lab::clean();
    let firmware = |name: &str| {
        let nvram = format!("<nvram template='/usr/share/OVMF/OVMF_VARS.fd'>/var/lib/libvirt/images/{name}.fd</nvram>");
        let loader = "<loader readonly='yes' type='pflash'>/usr/share/OVMF/OVMF_CODE.fd</loader>";
        Guest::new(name).with("OS", format!("{loader}{nvram}")).with("RAM", "64").with("START", "no")
    };
    let (live, cold) = (firmware("live"), firmware("cold"));
    let tpm =
        [Guest::new("tpm").with("DEVICES", "<tpm model='tpm-tis'><backend type='emulator' version='2.0'/></tpm>")];
    boot_all("hv1", &[live.clone(), cold.clone(), tpm[0].clone()]);
    sh!("virsh -c hv1 'start cold --paused; destroy cold; start live --paused'");
    sh!("printf ours | dd of={} bs=1 seek=100000 conv=notrunc", lab.image("hv1", "cold.fd").display());
    let variables = |host, guest: &Guest| fs::read(lab.image(host, &format!("{}.fd", guest.name))).unwrap();
    let before = [&live, &cold].map(|guest| variables("hv1", guest));

    sh!("kubectl drover drain hv1");
    for (guest, before) in [&live, &cold].into_iter().zip(before) {
        assert!(variables(guest.host(), guest) == before, "the firmware variables of {} have changed", guest.name);
    }
    let has_state =
        |host: &&str| lab.folder.join(host).join("var/lib/libvirt/swtpm").join(tpm[0].info("UUID")).exists();
    assert_eq!(HOSTS.into_iter().filter(has_state).collect::<Vec<_>>(), [tpm[0].host()]);
    assert_unharmed(&tpm);
}

#[test]
fn a_local_disk_that_two_guests_use_is_not_copied() {
    let lab = Lab::clean();
    sh!("lab on hv1 truncate -s 1M /var/lib/libvirt/images/common");
    for name in ["one", "two"] {
        Guest::new(name).with("START", "no").with("DEVICES", disk("common", "raw", "vdb")).boot("hv1");
    }
    attempt!("kubectl drover migrate one --to hv2").fails_with("two uses it too");
    sh!("virsh -c hv1 undefine two; kubectl drover migrate one --to hv2");
    assert!(lab.image("hv2", "common").exists());
}
