//! Single Migrations: those that a user asks for, and records of those begun with virsh.

use drover_e2e::guest::{assert_unharmed, boot_all};
use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use serde_json::{Value, json};

fn request(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "kvm.c5c3.io/v1alpha1", "kind": "Migration", "metadata": {"name": name}, "spec": spec})
}

fn assert_has_statistics(status: &Value) {
    let mib = |field: &str| drover_api::units::bytes(status[field].as_str().unwrap()).unwrap() >> 20;
    assert!((16..=40).contains(&mib("memProcessed")) && (20..=22).contains(&mib("memTotal")), "{status:#}");
    assert_eq!((mib("dataRemaining"), &status["memPageSize"], &status["type"]), (0, &json!("4Ki"), &json!("live")));
    assert!(status["memNormal"].as_u64() >= Some(4096) && status["memIteration"].as_u64() >= Some(2), "{status:#}");
    assert_eq!([mib("dataTotal"), mib("dataProcessed"), mib("diskTotal")], [mib("memTotal"), mib("memProcessed"), 0]);
    assert!(status["memConstant"].as_u64() > Some(0) && status["memPostcopyRequests"] == 0, "{status:#}");
    for field in ["started", "autoConvergeThrottle", "timeThrottled", "timeElapsed", "setupTime", "downtime", "memBps"]
    {
        assert!(status[field].is_string(), "{field} in {status:#}");
    }
}

#[test]
fn a_users_migration_is_carried_out_and_kept_while_ours_is_pruned() {
    let lab = Lab::clean();
    let guests = [Guest::new("web").sized(16, 8)];
    boot_all("hv1", &guests);
    lab.configure_drains("keepFinished: 1s");
    lab.apply(&request("mine", &json!({"instance": "web", "destination": "hv3"})));
    lab.await_reason("migration/mine", "Succeeded", "Completed");
    assert_eq!(guests[0].host(), "hv3");
    assert_has_statistics(&lab.get("migration/mine")["status"]);
    attempt!(r#"kubectl patch mig mine --type merge -p '{{"spec":{{"destination":"hv2"}}}}'"#).fails_with("immutable");

    sh!("kubectl drover drain hv3");
    becomes("migration.kvm.c5c3.io/mine", || sh!("kubectl get migrations -o name"));
    attempt!("kubectl drover migrate nobody").fails_with("no guest has the name");
    assert_unharmed(&guests);
}

#[test]
fn a_guest_has_one_move_and_deleting_that_aborts_it() {
    let lab = Lab::clean();
    let guests = [Guest::new("web").sized(32, 16)];
    boot_all("hv1", &guests);
    lab.cap_link("hv1", 16);
    lab.apply(&request("first", &json!({"instance": "web"})));
    lab.await_transfer("hv1");
    attempt!("kubectl drover migrate web").fails_with("mov");

    sh!("kubectl delete migration first");
    assert_eq!(guests[0].host(), "hv1");
    assert_unharmed(&guests);
    lab.await_settled();
}

#[test]
fn a_move_begun_with_virsh_is_recorded_and_left_alone() {
    let lab = Lab::clean();
    let guests = [Guest::new("quick").sized(16, 8), Guest::new("slow").sized(16, 1)];
    boot_all("hv1", &guests);
    let migrate = "virsh -c hv1 migrate --live --p2p --persistent --undefinesource --desturi qemu+tls://hv2/system";
    sh!("{migrate} quick");
    let only_record = || lab.list("migrations").pop().unwrap_or_default()["status"].clone();
    becomes("completed", || only_record()["operation"].clone());
    assert_has_statistics(&only_record());
    assert_eq!([&only_record()["origin"], &only_record()["destination"]], ["hv1", "hv2"]);
    sh!("kubectl delete migrations --all");

    sh!("{migrate} slow --bandwidth 1 &>/dev/null &");
    becomes("running", || only_record()["operation"].clone());
    sh!("kubectl delete migrations --all; virsh -c hv1 migrate-setspeed slow 1000");
    until("it arrives", || guests[1].hosts() == ["hv2"]);
    assert_unharmed(&guests[..1]);
}
