//! Addresses, and who may use a network.

use std::collections::BTreeSet;

use drover_e2e::machines::Machines;
use drover_e2e::nova::text;
use drover_e2e::{becomes, sh};
use serde_json::{Value, json};

fn on(namespace: &str, name: &str) -> Value {
    json!({"powerState": "Stopped", "network": {"interfaces": [{"name": "eth0", "networkRef": {"namespace": namespace, "name": name}}]}})
}

#[test]
fn no_address_is_handed_out_twice_and_running_out_is_reported() {
    let m = Machines::clean();
    m.apply(
        "NetworkConfiguration",
        "small",
        &json!({"cidr": "10.1.0.0/29", "gateway": "10.1.0.1", "vlan": {"id": 100}}),
    );
    let names = ["a", "b", "c", "d", "e"];
    for name in names {
        m.create(name, &on("default", "small"));
        if name == "c" {
            sh!("lab kill machine-controller; lab start machine-controller");
        }
    }
    let address = |name: &str| {
        m.await_ready(name);
        text(&m.status(name)["ipAddresses"][0])
    };
    assert_eq!(BTreeSet::from(names.map(address)), (2..=6).map(|last| format!("10.1.0.{last}")).collect());
    m.create("f", &on("default", "small"));
    m.await_reason("f", "Ready", "Exhausted");
    m.lab.await_reason("netconf/small", "Ready", "Exhausted");
    m.create("red/fixed", &json!({"network": {"interfaces": [{"name": "eth0", "vlan": 100, "ipv4": "10.1.0.2/29"}]}}));
    m.await_reason("red/fixed", "Ready", "AddressInUse");
    let freed = address("b");
    sh!("kubectl --namespace red delete machine fixed; kubectl delete machine b");
    assert_eq!(address("f"), freed);

    m.apply("NetworkConfiguration", "red/wide", &json!({"cidr": "10.1.0.0/24", "vlan": {"id": 100}}));
    m.lab.await_reason("--namespace red netconf/wide", "Ready", "Overlap");
}

#[test]
fn an_isolated_network_keeps_its_vlan_and_its_guest_list() {
    let m = Machines::clean();
    m.apply("NetworkNamespace", "red/walls", &json!({"cidr": "10.2.0.0/16", "isolation": "strict"}));
    m.apply("NetworkConfiguration", "red/inner", &json!({"cidr": "10.2.1.0/24", "vlan": {"id": 120}}));
    m.lab.await_reason("--namespace red netconf/inner", "Ready", "ResourceReady");
    sh!("sleep 1");
    m.apply("NetworkConfiguration", "blue/outer", &json!({"cidr": "10.3.0.0/24", "vlan": {"id": 120}}));
    m.lab.await_reason("--namespace blue netconf/outer", "Ready", "VlanShared");
    m.create("blue/raw", &json!({"network": {"interfaces": [{"name": "eth0", "vlan": 120}]}}));
    m.await_reason("blue/raw", "Ready", "NotAllowed");

    m.create("blue/guest", &json!({"network": on("red", "inner")["network"]}));
    m.await_reason("blue/guest", "Ready", "NetworkNotFound");
    let allow = |namespaces: Value| {
        m.lab.patch("--namespace red netns/walls", &json!({"spec": {"allowedNamespaces": namespaces}}));
    };
    allow(json!(["blue"]));
    let host = m.await_ready("blue/guest");
    let port = m.virsh("blue/guest", "domiflist", "| grep -o 'vnet[0-9]*'");
    assert_eq!(sh!("lab on {host} ovs-vsctl get Port {port} tag"), "120");
    allow(json!([]));
    let link = || m.virsh("blue/guest", "domif-getlink", &port);
    becomes(&format!("{port} down"), link);
    m.edit("blue/guest", &json!({"network": {"interfaces": [{"name": "eth0", "vlan": 101}]}}));
    m.await_reason("blue/guest", "RestartRequired", "SpecChanged");
    assert_eq!(link(), format!("{port} down"));
}
