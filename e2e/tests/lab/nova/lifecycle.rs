//! Onboarding, traits, aggregates and offboarding.

use drover_e2e::nova::{Nova, in_nova, text};
use drover_e2e::{attempt, becomes, sh, until};
use serde_json::{Value, json};

fn traits_path(nova: &Nova, host: &str) -> String {
    format!(
        "resource_providers/{}/traits",
        text(&nova.lab.get(&format!("hypervisor/{host}"))["status"]["hypervisorId"])
    )
}

fn custom_traits(nova: &Nova, host: &str) -> Vec<String> {
    let answer = nova.placement("GET", &traits_path(nova, host), &Value::Null);
    let mut all: Vec<_> = answer["traits"].as_array().unwrap().iter().map(text).collect();
    assert!(all.iter().any(|name| name == "COMPUTE_NODE"), "Nova's own traits are gone: {all:?}");
    all.retain(|name| name.starts_with("CUSTOM_"));
    all.sort();
    all
}

fn aggregates(nova: &Nova, host: &str) -> Vec<String> {
    let mut all = nova.list("os-aggregates", "aggregates");
    all.retain(|aggregate| aggregate["hosts"].as_array().unwrap().contains(&in_nova(host).into()));
    let mut names: Vec<_> = all.iter().map(|aggregate| text(&aggregate["name"])).collect();
    names.sort();
    names
}

/// Returns the path for its actions.
fn create_aggregate(nova: &Nova, fields: &Value) -> String {
    format!(
        "os-aggregates/{}/action",
        nova.compute("POST", "os-aggregates", &json!({"aggregate": fields}))["aggregate"]["id"]
    )
}

fn admits_us(nova: &Nova, host: &str) -> bool {
    nova.settled(&nova.request(host, "tenant", &Value::Null)).starts_with("ACTIVE")
}

#[test]
fn a_host_is_onboarded_drained_returned_and_offboarded() {
    let nova = Nova::clean();
    let (lab, object) = (&nova.lab, "hypervisor/hv3");
    nova.unregister("hv3");
    sh!("lab start hv3/nova");
    nova.await_registered("hv3");
    assert_eq!(
        (&nova.service("hv3")["status"], lab.condition(object, "Onboarding")),
        (&json!("disabled"), Value::Null)
    );

    let settings = "{testFlavor: tiny, testImage: guest, resync: 3s";
    lab.configure("hypervisor", &format!("{settings}, testConsoleText: never}}"));
    create_aggregate(&nova, &json!({"name": "fast"}));
    lab.patch(
        object,
        &json!({"spec": {"lifecycleEnabled": true, "customTraits": ["CUSTOM_NEW"], "aggregates": ["fast"]}}),
    );
    becomes("enabled", || nova.service("hv3")["status"].clone());
    assert!(!admits_us(&nova, "hv3"));
    // The time runs out only once the first test server is up. The other two may fail while they still boot.
    becomes(&1, || nova.servers("host=hv3.lab&status=ACTIVE").len());
    lab.configure("hypervisor", &format!("{settings}, testConsoleText: never, testTimeout: 1s}}"));
    lab.await_reason(object, "Onboarding", "Failed");
    assert_eq!(lab.get(object)["status"]["failedTests"][0], "its console did not show \"never\" after 1s");
    let message = text(&lab.condition(object, "Onboarding")["message"]);
    assert!(message.starts_with("3 test servers failed") && message.contains("after 1s"), "{message}");
    becomes("disabled", || nova.service("hv3")["status"].clone());
    assert_eq!(nova.servers("host=hv3.lab").len(), 0);

    lab.configure("hypervisor", &format!("{settings}, testConsoleText: FAKE CONSOLE}}"));
    lab.patch(object, &json!({"spec": {"customTraits": ["CUSTOM_NEWER"]}}));
    lab.await_reason(object, "Onboarding", "Succeeded");
    assert_eq!(
        (custom_traits(&nova, "hv3"), aggregates(&nova, "hv3")),
        (vec!["CUSTOM_NEWER".into()], vec!["fast".into()])
    );
    assert_eq!(nova.servers("host=hv3.lab").len(), 0);

    let first = nova.boot("hv3", "first", &Value::Null);
    lab.patch(object, &json!({"spec": {"maintenance": "manual"}}));
    lab.await_reason(object, "Ready", "Evicted");
    assert!(!nova.settled(&first).contains("hv3"));
    lab.patch(object, &json!({"spec": {"maintenance": ""}}));
    becomes("enabled", || nova.service("hv3")["status"].clone());

    let stubborn = nova.boot("hv3", "stubborn", &Value::Null);
    nova.act(&stubborn, &json!({"suspend": null}));
    lab.patch(object, &json!({"spec": {"allowedProjects": ["nobody"]}}));
    becomes(&2, || aggregates(&nova, "hv3").len());
    let mut node = lab.get("node/hv3");
    sh!("kubectl delete node hv3 --wait=false");
    until("the drain is blocked", || lab.list("evictions").iter().any(|it| it["status"]["blockers"][0].is_object()));
    assert_eq!(lab.condition(object, "Offboarded")["reason"], "Draining");
    assert!(!lab.get("node/hv3").to_string().contains("NoExecute") && nova.service("hv3").is_object());
    nova.act(&stubborn, &json!({"resume": null}));
    until("the Node is tainted", || lab.get("node/hv3").to_string().contains("NoExecute"));
    sh!("lab kill hv3/nova");
    until("the Node is gone", || lab.get("node/hv3").is_null());
    assert_eq!(
        ["Offboarded", "Terminating"].map(|type_| lab.condition(object, type_)["status"].clone()),
        ["True", "True"]
    );
    assert!(nova.service("hv3").is_null() && nova.settled(&stubborn).starts_with("ACTIVE"));
    assert!(!nova.placement("GET", "resource_providers", &Value::Null).to_string().contains("hv3"));
    assert!(!nova.compute("GET", "os-aggregates", &Value::Null).to_string().contains("hv3"));

    lab.patch(object, &json!({"spec": {"lifecycleEnabled": false}}));
    node["metadata"] = json!({"name": "hv3", "labels": node["metadata"]["labels"]});
    drover_e2e::shell::run("kubectl create -f -", &node.to_string()).success();
}

#[test]
fn an_adopted_host_keeps_what_it_had_and_drift_is_repaired() {
    let nova = Nova::clean();
    let (lab, object) = (&nova.lab, "hypervisor/hv2");
    nova.boot("hv2", "resident", &Value::Null);
    nova.set_service("hv2", &json!({"status": "disabled", "disabled_reason": "flaky fan"}));
    let edit_traits = |edit: &dyn Fn(&mut Vec<Value>)| {
        let mut traits = nova.placement("GET", &traits_path(&nova, "hv2"), &Value::Null);
        edit(traits["traits"].as_array_mut().unwrap());
        assert!(nova.placement("PUT", &traits_path(&nova, "hv2"), &traits)["traits"].is_array());
    };
    nova.placement("PUT", "traits/CUSTOM_THEIRS", &Value::Null);
    edit_traits(&|traits| traits.push("CUSTOM_THEIRS".into()));
    nova.compute("POST", &create_aggregate(&nova, &json!({"name": "theirs"})), &json!({"add_host": {"host": "hv2"}}));
    let [east, _] =
        ["east", "west"].map(|zone| create_aggregate(&nova, &json!({"name": zone, "availability_zone": zone})));

    attempt!(r#"kubectl patch {object} --type merge --patch '{{"spec": {{"customTraits": ["ssd"]}}}}'"#)
        .fails_with("CUSTOM_");
    let spec = json!({"lifecycleEnabled": true, "customTraits": ["CUSTOM_OURS", "CUSTOM_THEIRS"], "aggregates": ["theirs", "eest"]});
    lab.patch(object, &json!({"spec": spec}));
    lab.await_reason(object, "AggregatesUpdated", "AggregateMissing");
    assert_eq!(lab.condition(object, "Onboarding")["reason"], "Adopted");
    becomes(&["CUSTOM_OURS", "CUSTOM_THEIRS"], || custom_traits(&nova, "hv2"));
    assert_eq!(nova.service("hv2")["disabled_reason"], "flaky fan");

    // Nova will not change the zone of a host that has servers.
    nova.delete_servers();
    lab.patch(object, &json!({"spec": {"aggregates": ["theirs", "east"]}}));
    becomes(&["east", "theirs"], || aggregates(&nova, "hv2"));
    edit_traits(&|traits| traits.retain(|name| name != "CUSTOM_OURS"));
    nova.compute("POST", &east, &json!({"remove_host": {"host": "hv2"}}));
    becomes(&["CUSTOM_OURS", "CUSTOM_THEIRS"], || custom_traits(&nova, "hv2"));
    becomes(&["east", "theirs"], || aggregates(&nova, "hv2"));
    lab.await_reason(object, "TraitsUpdated", "Succeeded");
    lab.patch(object, &json!({"spec": {"aggregates": ["east", "west"]}}));
    lab.await_reason(object, "AggregatesUpdated", "ZoneConflict");
    lab.patch(object, &json!({"spec": {"aggregates": ["west"]}}));
    becomes(&["theirs", "west"], || aggregates(&nova, "hv2"));
    // Nova lists the host before it tells Placement. A service enabled in between stays shut there until its next sync.
    lab.await_reason(object, "AggregatesUpdated", "Succeeded");

    // This changes the provider's generation behind Drover's back.
    nova.set_service("hv2", &json!({"status": "enabled"}));
    let others: Vec<_> = (0..7).map(|number| format!("{number:032x}")).collect();
    lab.patch(object, &json!({"spec": {"customTraits": [], "aggregates": [], "allowedProjects": others}}));
    becomes(&["drover-projects-0:hv2", "theirs"], || aggregates(&nova, "hv2"));
    assert_eq!(custom_traits(&nova, "hv2"), ["CUSTOM_THEIRS"]);
    assert!(!admits_us(&nova, "hv2"));
    let ours = text(&nova.keystone.named("projects", "admin")["id"]).to_uppercase();
    lab.patch(object, &json!({"spec": {"allowedProjects": ([others, vec![ours]].concat())}}));
    becomes(&3, || aggregates(&nova, "hv2").len());
    until("the scheduler has heard of it", || admits_us(&nova, "hv2"));
    lab.patch(object, &json!({"spec": {"allowedProjects": []}}));
    becomes(&["theirs"], || aggregates(&nova, "hv2"));
}

#[test]
fn onboarding_that_is_cut_short_admits_nobody_and_the_test_can_be_skipped() {
    let nova = Nova::clean();
    let (lab, object) = (&nova.lab, "hypervisor/hv1");
    lab.configure("hypervisor", "{testFlavor: tiny, testImage: guest, resync: 3s, testConsoleText: never}");
    lab.patch(object, &json!({"spec": {"lifecycleEnabled": true}}));
    becomes(&1, || nova.servers("host=hv1").len());
    lab.patch(object, &json!({"spec": {"lifecycleEnabled": false}}));
    lab.await_reason(object, "Ready", "NotOnboarded");
    assert!(nova.servers("host=hv1").is_empty() && !admits_us(&nova, "hv1"));

    // A test server would never pass.
    lab.patch(object, &json!({"spec": {"lifecycleEnabled": true, "skipTests": true}}));
    lab.await_reason(object, "Onboarding", "Succeeded");
    assert!(admits_us(&nova, "hv1"));
}
