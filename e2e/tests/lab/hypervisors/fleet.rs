//! Where guests may go, and over which network.

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::{Guest, Lab, attempt, sh};

#[test]
fn no_guest_moves_to_a_host_that_is_draining() {
    let lab = Lab::clean();
    let guests = Guest::several(6);
    boot_all("hv1", &guests[..3]);
    boot_all("hv2", &guests[3..]);
    sh!("lab kill eviction-controller");
    let evictions = ["hv1", "hv2"].map(|host| lab.evict(host));
    sh!("lab start eviction-controller");
    for eviction in evictions {
        lab.await_reason(&eviction, "Evicting", "Succeeded");
    }
    assert_eq!((lab.domains("hv3").len(), lab.list("migrations").len()), (6, 6));
    assert_unharmed(&guests);
}

#[test]
fn a_group_stays_apart() {
    let lab = Lab::clean();
    let guests: Vec<_> =
        Guest::several(3).into_iter().map(|guest| guest.with_policy("antiAffinityGroup='db'")).collect();
    boot_all("hv1", &guests);
    attempt!("kubectl drover drain hv1").fails_with("AntiAffinity");
    assert_eq!(["hv1", "hv2", "hv3"].map(|host| lab.domains(host).len()), [1, 1, 1]);
}

#[test]
fn a_guest_stays_in_its_pool_and_off_novas_hosts() {
    let lab = Lab::clean();
    let nova = "<metadata><n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/1.1'/></metadata>";
    Guest::new("server").with("DOMAIN", nova).with("START", "no").boot("hv3");
    Guest::new("plain").boot("hv1");
    sh!("kubectl label hypervisor hv2 kvm.c5c3.io/pool=other");
    attempt!("kubectl drover drain hv1").fails_with("hv2: it is in another pool; hv3: it belongs to Nova");

    sh!("kubectl label hypervisor hv1 kvm.c5c3.io/pool=other");
    lab.await_reason("eviction/drain-hv1", "Evicting", "Succeeded");
    assert_eq!(lab.domains("hv2"), ["plain"]);
}

#[test]
fn memory_goes_to_the_migration_address_under_the_bandwidth_cap() {
    let lab = Lab::clean();
    Guest::new("web").sized(32, 1).boot("hv1");
    lab.configure_drains("bandwidth: 6Mi");
    sh!(r#"lab on hv2 ip address replace 10.77.0.42/26 dev eth0
           kubectl patch hv hv2 --type merge -p '{{"spec":{{"migrationAddress":"10.77.0.42"}}}}'
           kubectl drover migrate web --to hv2 &>/dev/null &"#);
    lab.await_transfer("hv1");
    assert_eq!(sh!("virsh -c hv1 migrate-getspeed web"), "6");
    assert!(sh!("lab on hv1 ss --tcp --processes dst 10.77.0.42").contains("qemu"));
}
