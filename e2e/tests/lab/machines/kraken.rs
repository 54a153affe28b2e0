//! Kraken manifests, through `kubectl drover`.

use drover_e2e::machines::{IMAGES, Machines};
use drover_e2e::{HOSTS, attempt, becomes, sh};

#[test]
fn an_application_is_created_edited_and_removed_and_leaves_nothing() {
    let m = Machines::clean();
    sh!("for host in hv1 hv2 hv3; do lab kill $host/agent; lab start $host/agent --keep-set-aside 4s; done
         printf 'images: {IMAGES}\nenvironment: test\ncpus: 1\n' >$DROVER_LAB/values.yaml");
    let flags = "--values $DROVER_LAB/values.yaml --set environment=prod";
    let faults = attempt!("kubectl drover validate -f e2e/shop.yaml --set cpus=200");
    faults.fails_with("spec.resources[0].name: the variable environment has no value");
    faults.fails_with("spec.resources[1].spec.cpu: is \"200\"");

    sh!("kubectl drover apply -f e2e/shop.yaml {flags} --timeout 2m");
    let xml = |name: &str| m.virsh(name, "dumpxml", "");
    for (name, parts) in [
        ("shop-web-prod", &["<name>web-prod<", "Front of hub", "e1000", "<tag id='110'/>", "key=\"env\">prod<"][..]),
        ("shop-app", &["firmware='efi'", "device='cdrom'", "<boot order='2'/>"]),
        ("shop-data", &["<tpm model"]),
    ] {
        assert!(parts.iter().all(|part| xml(name).contains(part)), "{parts:?} in {}", xml(name));
    }
    assert_eq!(["shop-web-prod", "shop-app"].map(|name| m.virsh(name, "domstate", "")), ["running", "shut off"]);
    let seed = "mtype -i $DROVER_LAB/hv?/var/lib/libvirt/images/machines/*web-prod*.seed ::user-data";
    assert_eq!(sh!("{seed}"), "#cloud-config\nfinal_message: prod in {{ v1.region }}");

    sh!("head -n -9 e2e/shop.yaml | kubectl drover apply -f - {flags} --set cpus=2 --timeout 2m");
    assert!(
        xml("shop-app").contains(">2</vcpu>") && !HOSTS.iter().any(|host| m.lab.domains(host).contains(&"data".into()))
    );
    sh!("kubectl drover delete -f e2e/shop.yaml --timeout 2m");
    assert!(HOSTS.iter().all(|host| m.lab.domains(host).is_empty()));
    becomes("", || sh!("kubectl get machines,domains,volumes,pools -o name"));
    becomes("", || attempt!("find $DROVER_LAB/hv?/var/lib/libvirt/{{images,swtpm,qemu/nvram}} -type f").stdout);
}
