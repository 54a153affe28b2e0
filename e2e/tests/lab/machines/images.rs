//! Downloads.

use drover_e2e::machines::{IMAGES, Machines, PROVIDER};
use drover_e2e::{attempt, sh, until};
use serde_json::json;

#[test]
fn an_image_is_resumed_checked_and_shared_and_a_bad_one_is_named() {
    let m = Machines::clean();
    m.lab.patch(PROVIDER, &json!({"spec": {"hosts": ["hv1"]}}));
    sh!("cd $DROVER_LAB/images.d; head -c 6M /dev/urandom | cat tiny.img - >big.img; gzip <tiny.img >tiny.gz
         qemu-img create -q -f qcow2 -u -b other -F raw layered.img 1M; : >../images.log");
    let digest = sh!("sha256sum $DROVER_LAB/images.d/big.img | cut -c -64");
    let from = |file: &str, sha256: Option<&str>| {
        let disk = json!({"name": "root", "image": {"url": format!("{IMAGES}/{file}"), "sha256": sha256}});
        json!({"disks": [disk], "powerState": "Stopped"})
    };
    sh!("tc qdisc replace dev hv1-eth0 root tbf rate 16mbit burst 64kb latency 50ms");
    m.create("first", &from("big.img", Some(&digest.to_uppercase())));
    until("it shows progress", || m.await_reason("first", "Ready", "Downloading").contains("% of 7 MiB"));
    sh!("lab kill hv1/agent; tc qdisc delete dev hv1-eth0 root; lab start hv1/agent");
    m.create("second", &from("big.img", Some(&digest)));
    assert_eq!(["first", "second"].map(|name| m.await_ready(name)), ["hv1"; 2]);
    assert_eq!(sh!("grep -oP '^10.77.0.1:.*response:\\K.*' $DROVER_LAB/images.log | xargs"), "200 206");
    assert_eq!(sh!("sha256sum $DROVER_LAB/hv1/var/lib/libvirt/images/machines/images/*.img | cut -c -64"), digest);

    for (name, spec, words) in [
        ("digest", from("tiny.img", Some(&digest)), "SHA-256"),
        ("layered", from("layered.img", None), "names another file"),
        ("packed", from("tiny.gz", None), "gzip"),
        ("absent", from("absent.img", None), "404"),
    ] {
        m.create(name, &spec);
        assert!(m.await_reason(name, "Ready", "DownloadFailed").contains(words), "{words}");
    }
    assert_eq!(attempt!("virsh -c hv1 list --all --name | xargs").stdout, "first second");
}
