//! The agent's API, through grpcurl.

use drover_e2e::guest::assert_unharmed;
use drover_e2e::{Guest, Lab, attempt, sh};
use serde_json::{Value, json};

const TO_HV1: &str = "-cacert $DROVER_LAB/pki/ca.crt";

fn as_holder_of(name: &str) -> String {
    format!("grpcurl {TO_HV1} -cert $DROVER_LAB/pki/{name}.crt -key $DROVER_LAB/pki/{name}.key")
}

#[test]
fn the_commands_in_the_manual_work() {
    let _lab = Lab::clean();
    let guest = Guest::new("web");
    guest.boot("hv1");
    let examples = "sed -n '/^```sh/,/^```$/{/^```/!p}' docs/debugging.md";
    let printed = sh!("{examples} >$DROVER_LAB/examples; lab on hv1 env --chdir $DROVER_LAB/pki bash -e ../examples");
    for expected in
        ["drover.v1.AgentService", "rpc Reserve", "\"SERVING\"", "br-int", "libvirtVersion", &guest.info("UUID")]
    {
        assert!(printed.contains(expected), "{expected} is not in:\n{printed}");
    }
    assert_eq!(sh!("stat -c '%U %a' $DROVER_LAB/hv1/run/drover/agent.sock"), "root 600");
}

#[test]
fn only_a_controllers_certificate_is_let_in() {
    let _lab = Lab::clean();
    let call =
        "-import-path proto -proto drover/v1/agent.proto -connect-timeout 2 hv1:16510 drover.v1.AgentService/GetHost";
    assert!(sh!("{} {call}", as_holder_of("client")).contains("libvirtVersion"));
    attempt!("{} {call}", as_holder_of("hv2")).fails_with("PermissionDenied");
    for stranger in
        [TO_HV1, "-plaintext", &format!("{TO_HV1} -cert $DROVER_LAB/hv2/libvirt.crt -key $DROVER_LAB/hv2/libvirt.key")]
    {
        let outcome = attempt!("grpcurl {stranger} {call}");
        assert!(outcome.code != 0 && outcome.stdout.is_empty(), "{outcome:?}");
    }
}

#[test]
fn a_leader_that_has_been_replaced_is_refused() {
    let _lab = Lab::clean();
    Guest::new("web").boot("hv1");
    sh!("kubectl drover migrate web");
    let abort = r#"-d '{"id": "a"}' hv1:16510 drover.v1.AgentService/AbortMigration"#;
    attempt!("{} -H 'drover-term: 1' {abort}", as_holder_of("client")).fails_with("term 1 is over");
}

#[test]
fn the_agent_itself_refuses_what_would_lose_a_guest() {
    let (lab, guests) = (Lab::clean(), [Guest::new("web").sized(32, 1)]);
    let call = |host: &str, method: &str, request: &Value| {
        attempt!("{} -d '{request}' {host}:16510 drover.v1.AgentService/{method}", as_holder_of("client"))
    };
    guests[0].boot("hv1");
    let uuid = guests[0].info("UUID");
    sh!("kubectl drover drain hv3");
    lab.cap_link("hv1", 8);
    lab.evict("hv1");
    lab.await_transfer("hv1");
    let moves: Value = serde_json::from_str(&call("hv1", "ListMigrations", &json!({})).success()).unwrap();
    let id = &moves["departures"][0]["id"];
    call("hv1", "TuneMigration", &json!({"id": id, "tuning": {"postCopy": true}})).fails_with("may not use post-copy");
    for (host, outcome) in [("hv1", "OUTCOME_MOVED"), ("hv2", "OUTCOME_STAYED")] {
        call(host, "Settle", &json!({"id": id, "outcome": outcome})).fails_with("contradicts");
        let boot = &lab.get(&format!("hv/{host}"))["status"]["bootId"];
        call(host, "Reboot", &json!({"bootId": boot})).fails_with("a guest is active here");
    }
    call("hv3", "Reboot", &json!({"bootId": "an earlier one"})).fails_with("the host is in boot");
    let guest = json!({"id": uuid, "name": "web", "owner": {"namespace": "a", "name": "web"}});
    call("hv1", "RemoveGuest", &json!({"guest": guest})).fails_with("move");
    lab.uncap_link("hv1");
    lab.await_settled();
    call("hv2", "RemoveGuest", &json!({"guest": guest})).fails_with("is not this Machine's");
    assert_unharmed(&guests);
}
