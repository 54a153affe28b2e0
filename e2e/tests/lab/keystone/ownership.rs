//! We delete only what we created, and never what we stand on.

use drover_e2e::keystone::{Keystone, Tenant, managed, manifest};
use serde_json::{Value, json};

fn on_delete(kind: &str, name: &str, choice: &str, resource: &Value) -> Value {
    manifest(kind, name, json!({"managedOptions": {"onDelete": choice}, "resource": resource}))
}

#[test]
fn what_was_there_is_adopted_and_deleted_only_on_request() {
    let (tenant, keystone) = (Tenant::new("adoption"), Keystone::admin());
    let [kept, _] = ["kept", "given-up"].map(|name| keystone.create("project", &json!({"name": name})));
    keystone.create("project", &json!({"name": "Case"}));
    tenant.apply(&[
        managed("Project", "kept", json!({"description": "now managed"})),
        on_delete("Project", "given-up", "delete", &json!({})),
        on_delete("Project", "detached", "detach", &json!({})),
        managed("Project", "case", json!({})),
    ]);
    tenant.await_success(&["project/kept", "project/given-up", "project/detached"]);
    assert_eq!(
        [tenant.id("project/kept"), tenant.get("project/kept")["status"]["origin"].to_string()],
        [kept, "\"Adopted\"".into()]
    );
    tenant.await_state("project/case", "InvalidConfiguration", "differs only by case");

    tenant.remove();
    let exists = |name| !keystone.named("projects", name).is_null();
    assert_eq!(["kept", "given-up", "detached", "Case"].map(exists), [true, false, true, true]);
}

#[test]
fn two_objects_cannot_own_one_resource() {
    let (first, second, keystone) = (Tenant::new("first"), Tenant::new("second"), Keystone::admin());
    let service = |name: &str| on_delete("Service", name, "delete", &json!({"name": "contested", "type": "x"}));
    first.apply(&[service("a"), service("b"), service("c")]);
    let origins = || {
        ["a", "b", "c"]
            .map(|name| first.get(&format!("service/{name}"))["status"]["conditions"][0]["reason"].to_string())
    };
    drover_e2e::becomes(&2, || origins().iter().filter(|reason| reason.contains("InvalidConfiguration")).count());
    second.apply(&[service("a")]);
    second.await_state("service/a", "InvalidConfiguration", "Service first/");

    second.remove();
    assert_eq!(keystone.list("services?name=contested").len(), 1);
    first.remove();
    assert!(keystone.named("services", "contested").is_null());
}

#[test]
fn the_logins_own_foundations_are_never_removed() {
    let tenant = Tenant::new("foundations");
    let grant = json!({"roleRef": "admin", "userRef": "admin", "projectRef": "admin"});
    tenant.apply(&[
        on_delete("Domain", "home", "delete", &json!({"name": "Default", "description": "Default domain"})),
        on_delete("Project", "admin", "delete", &json!({"domainRef": "home"})),
        on_delete("User", "admin", "delete", &json!({"domainRef": "default"})),
        on_delete("Role", "admin", "delete", &json!({"description": "Admin role"})),
        on_delete("RoleAssignment", "admin", "delete", &grant),
    ]);
    tenant.await_success(&["roleassignment/admin", "role/admin"]);
    tenant.apply(&[on_delete("User", "admin", "delete", &json!({"domainRef": "default", "enabled": false}))]);
    tenant.await_state("user/admin", "InvalidConfiguration", "the login depends on it");
    tenant.remove();
    let role = Keystone::admin().named("roles", "admin");
    assert_eq!((&role["description"], &role["options"]["immutable"]), (&json!("Admin role"), &json!(true)));
}

#[test]
fn an_enabled_domain_goes_only_once_it_holds_nothing_of_others() {
    let (tenant, keystone) = (Tenant::new("holding"), Keystone::admin());
    tenant.apply(&[managed("Domain", "holding", json!({}))]);
    tenant.await_success(&["domain/holding"]);
    let user = keystone.create("user", &json!({"name": "stranger", "domain_id": tenant.id("domain/holding")}));
    tenant.kubectl("delete domain.openstack holding --wait=false");
    tenant.await_state("domain/holding", "Progressing", "it still holds User \"stranger\"");
    assert_eq!(keystone.named("domains", "holding")["enabled"], true);

    keystone.call("DELETE", &format!("users/{user}"), &Value::Null);
    tenant.remove();
    assert!(keystone.named("domains", "holding").is_null());
}
