//! A shared IP, through the real kube-proxy.

use std::collections::BTreeSet;

use drover_e2e::clusters::{announce, clean};
use drover_e2e::machines::object;
use drover_e2e::{attempt, becomes, sh};
use serde_json::{Value, json};

#[test]
fn a_client_keeps_working_when_a_member_dies() {
    let lab = clean();
    sh!("for n in 51 52; do
             mkdir -p $DROVER_LAB/member$n; echo $n >$DROVER_LAB/member$n/index.html; ip address replace 10.77.0.$n/32 dev mgmt
             lab on hub busybox httpd -p 10.77.0.$n:7000 -h $DROVER_LAB/member$n </dev/null &>/dev/null
         done");
    let apply = |name: &str, spec: Value| lab.apply(&object("ControlPlaneVirtualSharedIP", name, &spec));
    apply("api", json!({"ipAddress": "10.78.0.10", "port": 7000, "poolMembers": ["10.77.0.51", "10.77.0.52"]}));
    lab.await_reason("cpvip/api", "Ready", "NotAnnounced");
    let address = announce(&lab, "api");
    let answers =
        || -> BTreeSet<_> { (0..30).map(|_| attempt!("curl --silent --max-time 1 {address}:7000").stdout).collect() };
    let set = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect::<BTreeSet<_>>();
    becomes(&set(&["51", "52"]), answers);

    let kill = |n: u8| sh!("kill $(ss -Hlptn src 10.77.0.{n}:7000 | grep -oP 'pid=\\K[0-9]+')");
    kill(51);
    lab.await_reason("cpvip/api", "Ready", "Degraded");
    becomes(&set(&["52"]), answers);
    kill(52);

    sh!("kubectl get namespace red || kubectl create namespace red");
    lab.apply(&object("Machine", "red/private", &json!({})));
    lab.patch(
        "--namespace red machine/private --subresource status",
        &json!({"status": {"ipAddresses": ["10.77.0.53"]}}),
    );
    for (name, spec, reason) in [
        ("prying", json!({"poolMembers": ["10.77.0.53"]}), "NotAllowed"),
        ("twin", json!({"ipAddress": "10.78.0.10"}), "AddressInUse"),
        ("outside", json!({"ipAddress": "10.77.0.62"}), "NotAllowed"),
        ("detour", json!({"poolMembers": ["10.96.0.1"]}), "NotAllowed"),
    ] {
        apply(name, spec);
        lab.await_reason(&format!("cpvip/{name}"), "Ready", reason);
    }
    assert_eq!(lab.get("endpointslice/shared-detour")["endpoints"], Value::Null);
}
