//! Creating, importing, repairing and deleting, in any order.

use drover_e2e::keystone::{KINDS, Keystone, Tenant, by_password, log_in, managed, manifest};
use drover_e2e::lab::condition;
use drover_e2e::shell::run;
use drover_e2e::{attempt, becomes, sh, until};
use serde_json::{Value, json};

#[test]
fn the_manuals_example_bootstraps_a_service_that_can_log_in() {
    let (tenant, keystone) = (Tenant::new("manual"), Keystone::admin());
    tenant.secret("passwords", &json!({"nova": "s3cret"}));
    sh!("sed -n '/^```yaml/,/^```$/{{s/^```.*/---/;p}}' docs/keystone.md | kubectl --namespace manual apply -f -");
    tenant.kubectl(&format!("wait {KINDS} --all --for condition=Available --timeout 2m"));

    let scope = json!({"project": {"name": "service", "domain": {"id": "default"}}});
    assert!(log_in(&by_password("nova", "s3cret"), &scope).is_some());
    std::fs::write(tenant.lab.folder.join("generated.yaml"), tenant.read_secret("nova-credential", "clouds.yaml"))
        .unwrap();
    let catalogue = sh!(
        "OS_CLIENT_CONFIG_FILE=$DROVER_LAB/generated.yaml openstack --os-cacert $DROVER_LAB/keystone/ca.crt catalog show compute"
    );
    assert!(catalogue.contains("https://compute.example.com"), "{catalogue}");

    tenant.remove();
    assert!(
        [("users", "nova"), ("projects", "service"), ("services", "nova")]
            .iter()
            .all(|(all, name)| keystone.named(all, name).is_null())
    );
    assert!(!keystone.named("roles", "member").is_null());
}

#[test]
fn objects_wait_for_each_other_both_ways_in_k_orcs_words() {
    let (tenant, keystone) = (Tenant::new("order"), Keystone::admin());
    tenant.apply(&[
        managed("RoleAssignment", "grant", json!({"roleRef": "auditor", "groupRef": "team", "domainRef": "acme"})),
        managed("Group", "team", json!({"domainRef": "acme", "memberRefs": ["ann", "bob"]})),
        managed("User", "ann", json!({"domainRef": "acme", "defaultProjectRef": "web", "enabled": false})),
        managed("Project", "web", json!({"domainRef": "acme", "tags": ["b", "a"]})),
        managed("Role", "auditor", json!({"domainRef": "acme"})),
        managed(
            "Endpoint",
            "api",
            json!({"serviceRef": "dns", "regionRef": "north", "interface": "admin", "url": "http://a"}),
        ),
        managed("Service", "dns", json!({"type": "dns"})),
        managed("Region", "north", json!({})),
    ]);
    tenant.await_state(
        "user/ann",
        "Progressing",
        "Waiting for Domain/acme to be created\nWaiting for Project/web to be ready",
    );
    assert_eq!(condition(&tenant.get("user/ann"), "Available")["status"], "False");
    tenant.apply(&[managed("Domain", "acme", json!({}))]);
    tenant.await_state("group/team", "Progressing", "Waiting for User/bob to be created");
    tenant.apply(&[managed("User", "bob", json!({"domainRef": "acme"}))]);
    tenant.await_success(&["group/team", "roleassignment/grant", "endpoint/api", "user/ann"]);

    let (domain, team) = (tenant.id("domain/acme"), tenant.id("group/team"));
    let shown = json!({"name": "ann", "domainID": domain, "defaultProjectID": tenant.id("project/web")});
    assert_eq!(tenant.get("user/ann")["status"]["resource"], shown);
    assert_eq!(keystone.list(&format!("role_assignments?group.id={team}&scope.domain.id={domain}")).len(), 1);
    assert_eq!(keystone.list("endpoints?region_id=north")[0]["service_id"], tenant.id("service/dns"));
    assert_eq!(keystone.list(&format!("groups/{team}/users")).len(), 2);
    tenant.delete("user/bob");
    assert_eq!(keystone.list(&format!("groups/{team}/users")).len(), 1);

    assert!(tenant.get("domain/acme")["metadata"]["finalizers"].to_string().contains("openstack.k-orc.cloud/user"));
    tenant.kubectl("delete domain.openstack acme --wait=false");
    tenant.await_state("domain/acme", "Progressing", "Waiting for finalizer openstack.k-orc.cloud/");
    assert_eq!(keystone.named("domains", "acme")["enabled"], true);
    tenant.remove();
    assert!(keystone.named("domains", "acme").is_null() && keystone.named("services", "dns").is_null());
    assert_eq!(keystone.list("regions").len(), 1);
}

#[test]
fn imports_read_and_never_write() {
    let (tenant, keystone) = (Tenant::new("imports"), Keystone::admin());
    let import = |kind, name, import: Value| manifest(kind, name, json!({"import": import}));
    tenant.apply(&[
        import("Domain", "home", json!({"id": "default"})),
        import("Domain", "absent", json!({"id": "no such/../domain"})),
        import("Role", "absent", json!({"id": "0123"})),
        import("Endpoint", "several", json!({"filter": {"url": drover_e2e::keystone::URL}})),
        import("Project", "tagged", json!({"filter": {"domainRef": "home", "tags": ["gold"], "notTagsAny": ["old"]}})),
    ]);
    tenant.await_success(&["domain/home"]);
    assert_eq!(tenant.get("domain/home")["status"]["resource"]["name"], "Default");
    tenant.await_state("domain/absent", "InvalidConfiguration", "cannot be an ID");
    tenant.await_state("role/absent", "UnrecoverableError", "referenced resource does not exist in OpenStack");
    tenant.await_state(
        "endpoint/several",
        "InvalidConfiguration",
        "found more than one matching OpenStack resource during import",
    );
    tenant.await_state("project/tagged", "Progressing", "Waiting for OpenStack resource to be created externally");

    keystone.create("project", &json!({"name": "old-gold", "tags": ["gold", "old"]}));
    let id = keystone.create("project", &json!({"name": "gold", "tags": ["gold"]}));
    tenant.await_success(&["project/tagged"]);
    assert_eq!(tenant.id("project/tagged"), id);
    tenant.remove();
    assert_eq!(keystone.named("projects", "gold")["id"], id);
}

#[test]
fn drift_is_repaired_with_one_list_and_edits_apply() {
    let (tenant, keystone) = (Tenant::new("drift"), Keystone::admin());
    let project = |name: &str, text: &str| {
        manifest("Project", name, json!({"resyncPeriod": "3s", "resource": {"description": text, "tags": ["t"]}}))
    };
    tenant.apply(&["d1", "d2", "d3", "d4"].map(|name| project(name, "ours")));
    tenant.await_success(&["project/d1", "project/d2", "project/d3", "project/d4"]);
    let seen = Keystone::requests().len();
    until("two resyncs", || Keystone::requests().len() >= seen + 2);
    assert_eq!(Keystone::requests()[seen..seen + 2], ["GET /v3/projects"; 2]);

    let change = json!({"project": {"description": "theirs", "enabled": false, "tags": []}});
    keystone.call("PATCH", &format!("projects/{}", tenant.id("project/d1")), &change);
    keystone.call("DELETE", &format!("projects/{}", tenant.id("project/d2")), &Value::Null);
    tenant.apply(&[project("d3", "edited")]);
    let state = |name| ["description", "enabled", "tags"].map(|field| keystone.named("projects", name)[field].clone());
    for (name, text) in [("d1", "ours"), ("d2", "ours"), ("d3", "edited")] {
        becomes(&[json!(text), json!(true), json!(["t"])], || state(name));
    }
    tenant.remove();
}

#[test]
fn mistakes_are_refused_at_admission() {
    let tenant = Tenant::new("admission");
    tenant.apply(&[managed("Project", "fixed", json!({}))]);
    for (object, words) in [
        (managed("Project", "fixed", json!({"domainRef": "other"})), "domainRef is immutable"),
        (manifest("Project", "a", json!({})), "resource must be specified"),
        (manifest("Project", "a", json!({"import": {"filter": {}}})), "at least 1 properties"),
        (manifest("Project", "a", json!({"import": {"id": "x", "filter": {"name": "x"}}})), "at most 1"),
        (manifest("Project", "a", json!({"resource": {}, "resyncPeriod": "-1m"})), "resyncPeriod"),
        (
            managed("RoleAssignment", "a", json!({"roleRef": "r", "projectRef": "p"})),
            "exactly one of userRef or groupRef",
        ),
    ] {
        run("kubectl --namespace admission apply -f -", &object.to_string()).fails_with(words);
    }
    tenant.remove();
    attempt!("kubectl get namespace admission").fails_with("not found");
}
