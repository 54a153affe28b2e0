//! Nova's real driver, beside our agents.

use drover_e2e::guest::assert_unharmed;
use drover_e2e::nova::{Nova, text};
use drover_e2e::{Guest, attempt, sh, until};
use serde_json::Value;

#[test]
fn a_real_server_goes_through_nova_and_its_neighbour_does_not() {
    let nova = Nova::clean();
    nova.unregister("hv3");
    for host in ["hv1", "hv2"] {
        nova.restart_compute(host, "--config-file $DROVER_LAB/nova/libvirt.conf");
    }
    let id = nova.boot("hv1", "real", &Value::Null);
    let console = |host| attempt!("cat $DROVER_LAB/{host}/var/lib/nova/instances/{id}/console.log").stdout;
    until("the server counts", || console("hv1").contains("00000002"));
    let plain = Guest::new("plain");
    plain.boot("hv1");

    nova.lab.cap_link("hv1", 96);
    sh!("kubectl drover drain hv1 --timeout 3m");
    assert_eq!((nova.lab.domains("hv1").len(), plain.host()), (0, "hv3"));
    assert_eq!((nova.settled(&id), sh!("virsh -c hv2 domstate {id}")), ("ACTIVE on hv2".into(), "running".into()));
    until("it counts on", || console("hv2").lines().count() > 2);
    assert!(!console("hv2").contains("00000001") && !console("hv2").contains('!'));
    assert_unharmed(&[plain]);

    let mut moves = nova.lab.list("migrations");
    moves.retain(|migration| migration["status"]["instanceId"] == *id);
    let [status] = &moves.iter().map(|migration| &migration["status"]).collect::<Vec<_>>()[..] else {
        panic!("{moves:?}")
    };
    assert_eq!([&status["instanceName"], &status["destination"]], ["real", "hv2"]);
    let sent = drover_api::units::bytes(&text(&status["memProcessed"]));
    assert!(sent > Some(16 << 20) && status["memIteration"].as_u64() > Some(1), "{status}");

    nova.delete_servers();
    for host in ["hv1", "hv2"] {
        nova.restart_compute(host, "");
    }
}
