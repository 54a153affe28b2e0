//! XKvms, and the names of Domains, Volumes and Pools.

use drover_e2e::machines::{Machines, PROVIDER};
use drover_e2e::{becomes, sh};
use serde_json::json;

#[test]
fn guests_of_one_name_run_on_two_hosts_and_their_objects_never_collide() {
    let m = Machines::clean();
    let provider = |name: &str, host: &str, strategy: &str| {
        let mut spec = m.lab.get(PROVIDER)["spec"].take();
        (spec["hosts"], spec["namingStrategy"]) = (json!([host]), strategy.into());
        m.apply("MachineProvider", &format!("drover-system/{name}"), &spec);
    };
    let xkvm = |name: &str, provider: &str| {
        m.apply("XKvm", name, &json!({"providerConfigRef": provider, "memory": 32, "vcpu": 1}));
    };
    let listed = |rest: &str| {
        sh!("kubectl get domains,volumes,pools --no-headers -o custom-columns=:.metadata.name {rest} | sort | xargs")
    };
    provider("libvirt-host1", "hv1", "provider-prefix");
    provider("libvirt-host2", "hv2", "host-prefix");
    xkvm("red/webserver", "libvirt-host1");
    xkvm("blue/webserver", "libvirt-host2");
    assert_eq!(["red/webserver", "blue/webserver"].map(|name| m.await_ready(name)), ["hv1", "hv2"]);
    assert_eq!(["hv1", "hv2"].map(|host| m.lab.domains(host)), [["webserver"]; 2]);
    let of = |instance: &str| listed(&format!("--all-namespaces -l libvirt.nourspeed.io/instance={instance}"));
    becomes("libvirt-host1-pool-webserver libvirt-host1-volume-webserver libvirt-host1-webserver", || {
        of("libvirt-host1")
    });
    becomes("host2-pool-webserver host2-volume-webserver host2-webserver", || of("libvirt-host2"));
    let domain = m.lab.get("--namespace red domains.libvirt.nourspeed.io/libvirt-host1-webserver");
    assert_eq!(domain["metadata"]["annotations"]["libvirt.nourspeed.io/original-name"], "webserver");
    assert_eq!(domain["spec"]["forProvider"]["name"], "webserver");

    provider("plain", "hv3", "manual");
    xkvm("blue/db", "plain");
    becomes("db pool-db volume-db", || of("plain"));

    provider("a-b", "hv3", "provider-prefix");
    provider("a", "hv3", "provider-prefix");
    xkvm("c", "a-b");
    xkvm("b-c", "a");
    xkvm(&"x".repeat(63), "a");
    becomes(&9, || listed("").split(' ').filter(|name| (1..=63).contains(&name.len())).count());
    sh!("kubectl --namespace red delete xkvm webserver --cascade=foreground");
    becomes("", || of("libvirt-host1"));
    assert_eq!(m.lab.domains("hv1"), [""; 0]);
}
