//! OVSNodes, against Open vSwitch's own tools.

use drover_e2e::guest::assert_unharmed;
use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use serde_json::{Value, json};

const NODE: &str = "--namespace drover-system ovsnode/hv1";

fn on_hv1(script: &str) -> String {
    drover_e2e::shell::run("lab on hv1 bash -eo pipefail", script).success()
}

fn await_agreement(lab: &Lab) {
    let bridge = |name: &str| {
        let count = |script: String| on_hv1(&script).parse::<u32>().unwrap();
        let ports = count(format!("ovs-vsctl list-ports {name} | wc -l")) + 1;
        let flows = count(format!(
            "ovs-ofctl -O OpenFlow10,OpenFlow13,OpenFlow15 dump-aggregate {name} | sed 's/.*flow_count=//'"
        ));
        json!({"name": name, "ports": ports, "flows": flows, "status": "Active"})
    };
    becomes(&None, || {
        let truth = Value::from_iter(on_hv1("ovs-vsctl list-br").lines().map(bridge));
        Some((lab.get(NODE)["status"]["bridges"].clone(), truth)).filter(|(ours, truth)| ours != truth)
    });
}

#[test]
fn ports_and_flows_are_counted_through_a_restart_of_ovsdb() {
    let lab = Lab::clean();
    await_agreement(&lab);
    let status = &lab.get(NODE)["status"];
    assert_eq!(status["ovsVersion"], on_hv1("ovs-appctl version | sed -n '1s/.* //p'"));
    assert_eq!(
        status["ovnController"]["chassisId"],
        on_hv1("ovs-vsctl get Open_vSwitch . external_ids:system-id | tr -d '\"'")
    );
    assert_eq!(status["dpdkEnabled"], false);
    assert_eq!(lab.get(NODE)["spec"]["nodeRef"]["name"], "hv1");

    on_hv1(
        r#"ovs-vsctl set Open_vSwitch . external_ids:note='"a \"}{\" \\ b"'
        for version in 10 13 15; do
            ovs-vsctl add-br br$version -- set Bridge br$version datapath_type=netdev protocols=OpenFlow$version
            seq $version | sed 's/.*/priority=&,actions=drop/' | ovs-ofctl -O OpenFlow$version add-flows br$version -
        done
        ovs-vsctl $(seq 2000 | sed 's/.*/-- add-port br13 p& -- set Interface p& type=patch options:peer=none/')"#,
    );
    await_agreement(&lab);

    sh!("lab kill hv1/ovsdb");
    lab.await_reason(NODE, "OVSDBConnected", "ConnectFailed");
    assert_eq!(lab.condition(NODE, "Ready")["status"], "False");
    sh!("lab start hv1/ovsdb");
    on_hv1("ovs-vsctl del-br br10 -- del-br br13 -- del-br br15");
    await_agreement(&lab);
    lab.await_reason(NODE, "Ready", "Ready");
}

#[test]
fn a_failed_bond_member_shows() {
    let lab = Lab::clean();
    for (link, status, active) in [("down", "Degraded", 1), ("up", "Active", 2)] {
        sh!("ip link set hv1-eth1 {link}");
        let bond = json!([{"name": "bond0", "mode": "active-backup", "status": status, "members": 2, "activeMembers": active}]);
        becomes(&bond, || lab.get(NODE)["status"]["interfaces"]["bonds"].clone());
        assert_eq!(on_hv1("ovs-appctl bond/show bond0 | grep -c '^member .*: enabled'"), active.to_string());
    }
}

#[test]
fn a_host_cut_off_from_ovn_takes_no_guest_that_needs_it() {
    let lab = Lab::clean();
    let port = "<interface type='bridge'><source bridge='br-int'/><virtualport type='openvswitch'/></interface>";
    let guests = [Guest::new("wired").with("DEVICES", port), Guest::new("bare")];
    for guest in &guests {
        guest.boot("hv2");
    }

    on_hv1("ip rule add dport 6642 prohibit");
    lab.await_reason(NODE, "OVNControllerConnected", "Disconnected");
    assert_eq!(on_hv1("ovn-appctl -t ovn-controller connection-status"), "not connected");
    attempt!("kubectl drover migrate wired --to hv1").fails_with("southbound");
    sh!("kubectl drover migrate bare --to hv1");

    on_hv1("ip rule delete dport 6642 prohibit");
    until("OVN is back", || lab.get(NODE)["status"]["ovnController"]["connected"] == true);
    sh!("kubectl drover migrate wired --to hv1");
    await_agreement(&lab);
    assert_unharmed(&guests);
}
