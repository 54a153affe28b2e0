//! Drains through Nova, with its fake driver.

use std::fs;

use drover_e2e::keystone::Keystone;
use drover_e2e::lab::condition;
use drover_e2e::nova::{Nova, text};
use drover_e2e::{attempt, becomes, sh, until};
use serde_json::{Value, json};

fn taking(seconds: u32) -> Value {
    json!({"metadata": {"seconds": seconds.to_string()}})
}

#[test]
fn each_server_moves_as_its_state_allows_and_only_our_own_disabling_is_undone() {
    let nova = Nova::clean();
    let [active, paused, stopped, suspended] =
        ["active", "paused", "stopped", "asleep"].map(|name| nova.boot("hv1", name, &Value::Null));
    for (id, action) in [(&paused, "pause"), (&stopped, "os-stop"), (&suspended, "suspend")] {
        nova.act(id, &json!({action: null}));
        nova.settled(id);
    }
    nova.set_service("hv3", &json!({"status": "disabled", "disabled_reason": "bad RAM"}));
    attempt!("kubectl drover drain hv1 --dry-run").fails_with("3 of 4 guests can move");
    assert_eq!(nova.service("hv1")["status"], "enabled");

    nova.lab.configure_drains("bandwidth: 100Mi");
    attempt!("kubectl drover drain hv1").fails_with("SUSPENDED; resume it");
    let moves = nova.lab.list("migrations");
    let outcomes: Vec<_> = moves.iter().map(|it| condition(it, "Succeeded")["reason"].take()).collect();
    assert_eq!(outcomes, ["Completed"; 3], "the command waits for the last move");
    assert_eq!(nova.service("hv1")["status"], "disabled");
    becomes(&["ACTIVE on hv2", "PAUSED on hv2", "SHUTOFF on hv2"], || {
        [&active, &paused, &stopped].map(|id| nova.settled(id))
    });
    assert_eq!(nova.migrations(&stopped), ["confirmed"]);
    assert_eq!(nova.lab.get("evi/drain-hv1")["status"]["hypervisorServiceId"], nova.service("hv1")["id"]);
    assert!(text(&nova.lab.condition("eviction/drain-hv1", "PolicyHonoured")["message"]).ends_with("not bandwidth"));

    nova.set_service("hv1", &json!({"status": "enabled"}));
    becomes("disabled", || nova.service("hv1")["status"].clone());
    nova.act(&suspended, &json!({"resume": null}));
    nova.lab.await_reason("eviction/drain-hv1", "Evicting", "Succeeded");
    assert_eq!(nova.servers("host=hv1").len(), 0);

    sh!("kubectl drover drain hv3; kubectl drover undrain hv3; kubectl drover undrain hv1");
    assert_eq!(
        (&nova.service("hv1")["status"], &nova.service("hv3")["disabled_reason"]),
        (&json!("enabled"), &json!("bad RAM"))
    );
    sh!("kubectl drover migrate active --to hv1");
    assert_eq!(nova.settled(&active), "ACTIVE on hv1");
}

#[test]
fn failures_are_named_and_a_cancel_aborts() {
    let nova = Nova::clean();
    let flavor = json!({"id": "huge", "name": "huge", "ram": 700_000, "vcpus": 1, "disk": 1});
    nova.compute("POST", "flavors", &json!({"flavor": flavor}));
    let [huge, ..] =
        ["hv1", "hv2", "hv3"].map(|host| nova.boot(host, &format!("huge-{host}"), &json!({"flavorRef": "huge"})));
    let failing = nova.boot("hv1", "failing", &json!({"metadata": {"fail": "yes"}}));
    let [slow, doomed] = ["slow", "doomed"].map(|name| nova.boot("hv1", name, &taking(600)));
    nova.lab.configure_drains("maxAttempts: 2");

    let eviction = nova.lab.evict("hv1");
    becomes(&["running"], || nova.migrations(&doomed));
    nova.compute("DELETE", &format!("servers/{doomed}"), &Value::Null);
    let status = || nova.lab.get(&eviction)["status"].take();
    becomes(&json!(["failing", "huge-hv1", "slow"]), || status()["outstandingInstances"].take());
    until("two are blocked", || status()["blockers"][1].is_object());
    let blockers = status()["blockers"].take();
    assert_eq!([&blockers[0]["reason"], &blockers[1]["reason"]], ["NovaFailed", "NoValidHost"], "{blockers}");
    assert!(text(&blockers[1]["message"]).contains("No valid host"));
    assert_eq!([&failing, &huge].map(|id| nova.migrations(id)), [["error", "error"], ["error", "error"]]);

    becomes(&["running"], || nova.migrations(&slow));
    sh!("kubectl delete {eviction} --timeout 2m");
    assert_eq!((nova.migrations(&slow), nova.settled(&slow)), (vec!["cancelled".into()], "ACTIVE on hv1".into()));
    assert_eq!(nova.service("hv1")["status"], "enabled");
}

#[test]
fn each_server_moves_once_through_a_dead_token_a_restart_and_a_crash() {
    let nova = Nova::clean();
    // Nova strands a server if its API dies while it takes a move, so the first two are held until that is over.
    let hold = nova.lab.folder.join("nova/hold");
    fs::write(&hold, "").unwrap();
    let held = json!({"metadata": {"seconds": "3", "held_by": hold}});
    let ids: Vec<_> = (0..9).map(|number| nova.request("hv1", &format!("server{number}"), &held)).collect();
    for id in &ids {
        assert_eq!(nova.settled(id), "ACTIVE on hv1");
    }
    nova.lab.configure_drains("maxPerSource: 2");
    let eviction = nova.lab.evict("hv1");
    becomes(&["running"; 2], || ids.iter().flat_map(|id| nova.migrations(id)).collect::<Vec<_>>());

    // Setting a password revokes the user's tokens, and Nova forgets the ones that it has checked when it restarts.
    let user = text(&nova.keystone.named("users", "drover")["id"]);
    nova.keystone.call("PATCH", &format!("users/{user}"), &json!({"user": {"password": Keystone::admin_password()}}));
    sh!(r"printf '[api]\nmax_limit = 4\n' >$DROVER_LAB/nova/paged.conf
          lab kill nova-api; lab start nova-api --config-file $DROVER_LAB/nova/paged.conf");
    until("a new token reads a second page", || Nova::requests("GET /v2.1/servers/detail.*marker=") > 0);
    fs::remove_file(hold).unwrap();

    for count in [4, 6] {
        until("more moves begin", || nova.lab.list("migrations").len() >= count);
        sh!("lab kill eviction-controller; lab start eviction-controller");
    }
    nova.lab.await_reason(&eviction, "Evicting", "Succeeded");
    for id in &ids {
        assert_eq!(nova.migrations(id), ["completed"]);
    }
    assert_eq!(nova.servers("host=hv1").len(), 0);
    sh!("lab kill nova-api");
}

#[test]
fn a_group_moves_one_at_a_time_and_an_incoming_server_is_waited_for() {
    let nova = Nova::clean();
    let group = json!({"server_group": {"name": "apart", "policy": "soft-anti-affinity"}});
    let mut member = taking(2);
    member["os:scheduler_hints"] =
        json!({"group": nova.compute("POST", "os-server-groups", &group)["server_group"]["id"]});
    let members = ["one", "two", "three"].map(|name| nova.boot("hv1", name, &member));
    let eviction = nova.lab.evict("hv1");
    until("the group has left", || {
        let here = nova.servers("host=hv1");
        assert!(here.iter().filter(|server| server["status"] == "MIGRATING").count() <= 1);
        here.is_empty()
    });
    for id in &members {
        assert_eq!(nova.migrations(id).len(), 1);
    }
    sh!("kubectl delete {eviction}");

    let incoming = nova.boot("hv2", "incoming", &taking(6));
    nova.migrate(&incoming, Some("hv1"));
    becomes(&["running"], || nova.migrations(&incoming));
    sh!("kubectl drover drain hv1");
    assert_eq!(nova.migrations(&incoming), ["completed", "completed"]);
    assert_eq!(nova.servers("host=hv1").len(), 0);
}

#[test]
fn a_restart_of_nova_compute_strands_no_move() {
    let nova = Nova::clean();
    let ids: Vec<_> = (0..5).map(|number| nova.boot("hv1", &format!("server{number}"), &taking(600))).collect();
    nova.lab.configure_drains("maxPerSource: 5");
    let eviction = nova.lab.evict("hv1");
    becomes(&["queued", "running", "running", "running", "running"], || {
        let mut statuses: Vec<_> = ids.iter().flat_map(|id| nova.migrations(id)).collect();
        statuses.sort();
        statuses
    });
    let first: Vec<_> = nova.lab.list("migrations").iter().map(|it| text(&it["metadata"]["name"])).collect();
    nova.restart_compute("hv1", "");
    for name in first {
        nova.lab.await_reason(&format!("migration/{name}"), "Succeeded", "NovaFailed");
    }
    sh!("kubectl delete {eviction} --timeout 2m");
}
