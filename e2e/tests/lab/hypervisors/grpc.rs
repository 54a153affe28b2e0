//! The agent's API, through grpcurl.

use drover_e2e::{Guest, Lab, attempt, sh};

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
