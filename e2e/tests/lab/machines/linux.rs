//! Real Linux guests, with the real cloud-init.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use drover_e2e::machines::Machines;
use drover_e2e::nova::text;
use drover_e2e::shell::command;
use drover_e2e::{attempt, becomes, sh, until};
use serde_json::json;

/// From hv3, which has a port on the guests' VLAN.
fn ssh(address: &str) -> String {
    let options = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ConnectTimeout=10 -o BatchMode=yes";
    format!("lab on hv3 ssh -q -F none -i $DROVER_LAB/ssh-key {options} debian@{address}")
}

#[test]
fn a_guest_takes_its_key_and_address_and_keeps_its_connection_through_a_drain() {
    let m = Machines::clean();
    sh!("rm -f $DROVER_LAB/ssh-key*; ssh-keygen -q -t ed25519 -N '' -f $DROVER_LAB/ssh-key
         lab on hv3 ovs-vsctl --may-exist add-port br-phy probe tag=130 -- set Interface probe type=internal
         lab on hv3 ip address replace 10.4.1.1/24 dev probe; lab on hv3 ip link set probe up
         kubectl create secret generic greeting --dry-run=client -o json \
             --from-literal userData=$'#cloud-config\\r\\nwrite_files: [{{path: /etc/greeting, content: hello}}]' | kubectl apply -f -");
    let subnets = json!([{"name": "other", "cidr": "10.4.0.0/24"}, {"name": "web", "cidr": "10.4.1.0/24", "gateway": "10.4.1.1"}]);
    m.apply(
        "NetworkConfiguration",
        "net",
        &json!({"cidr": "10.4.0.0/16", "vlan": {"id": 130}, "subnets": subnets, "dns": {"servers": ["10.4.1.1"], "searchDomains": ["lab.test"]}}),
    );
    // The same range, so that only the VLAN keeps it apart.
    m.apply("NetworkNamespace", "red/walls", &json!({"cidr": "10.4.0.0/16"}));
    let apart = json!([{"name": "web", "cidr": "10.4.1.0/24"}]);
    m.apply(
        "NetworkConfiguration",
        "red/net",
        &json!({"cidr": "10.4.0.0/16", "vlan": {"id": 131}, "subnets": apart, "reserved": ["10.4.1.0/25"]}),
    );
    let spec = json!({
        "memory": 256, "os": {"type": "linux", "distribution": "debian"}, "stopTimeout": "10m", "antiAffinityGroup": "web",
        "sshKeys": [sh!("cat $DROVER_LAB/ssh-key.pub")], "storagePath": "/var/lib/libvirt/shared/machines",
        "network": {"interfaces": [{"name": "eth0", "networkRef": {"name": "net"}, "subnet": "web"}]},
    });
    let names = ["web", "peer", "red/apart"];
    for name in names {
        let mut spec = spec.clone();
        if name == "web" {
            spec["userDataSecretRef"] = json!({"name": "greeting"});
        }
        m.create(name, &spec);
    }
    let hosts = names.map(|name| m.await_ready(name));
    let [web, peer, apart] = names.map(|name| text(&m.status(name)["ipAddresses"][0]));
    assert_ne!(hosts[0], hosts[1]);
    becomes("web hello", || attempt!("{} 'echo $(hostname) $(</etc/greeting)'", ssh(&web)).stdout);
    m.lab.assert_never_shown("/etc/greeting");
    let network = sh!("{} 'ip route; cat /etc/network/interfaces.d/*'", ssh(&web));
    for line in ["default via 10.4.1.1", "dns-nameservers 10.4.1.1", "dns-search lab.test"] {
        assert!(network.contains(line), "{network}");
    }

    let reaches = |address: &str| attempt!("{} sudo busybox ping -c 1 -W 2 {address}", ssh(&web)).code == 0;
    until("the peer answers", || reaches(&peer));
    sh!("lab on hv3 ovs-vsctl set Port probe tag=131");
    until("the isolated guest is up", || attempt!("lab on hv3 busybox ping -c 1 -W 1 {apart}").code == 0);
    sh!("lab on hv3 ovs-vsctl set Port probe tag=130");
    assert!(!reaches(&apart));

    let mut session =
        command(&format!("{} cat", ssh(&web))).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (session.stdin.take().unwrap(), BufReader::new(session.stdout.take().unwrap()).lines());
    let mut echoes =
        |word: &str| writeln!(input, "{word}").is_ok() && output.next().is_some_and(|line| line.unwrap() == word);
    assert!(echoes("before"));
    sh!("kubectl drover drain {}", hosts[0]);
    assert!(echoes("after"));
    until("the Machine has followed", || m.status("web")["host"] != hosts[0]);
    drop(input);
    session.wait().unwrap();

    // Long before its timeout, so it shut down by itself.
    m.edit("web", &json!({"powerState": "Stopped"}));
    m.await_ready("web");
    assert_eq!(m.virsh("web", "domstate", "--reason"), "shut off (shutdown)");
}
