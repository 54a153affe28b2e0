//! Passwords and application credentials.

use drover_e2e::keystone::{Keystone, Tenant, by_password, log_in, managed, manifest};
use drover_e2e::{Lab, becomes, sh, until};
use serde_json::{Value, json};

const SECOND: &str = "the-second-password";

fn works(id: &str, secret: &str) -> bool {
    log_in(
        &json!({"methods": ["application_credential"], "application_credential": {"id": id, "secret": secret}}),
        &Value::Null,
    )
    .is_some()
}

fn import_admin() -> Value {
    manifest("User", "admin", json!({"import": {"filter": {"name": "admin"}}}))
}

#[test]
fn only_a_new_password_is_set() {
    let (tenant, keystone) = (Tenant::new("passwords"), Keystone::admin());
    tenant.apply(&[managed("User", "pat", json!({"passwordRef": "pat"}))]);
    tenant.await_state("user/pat", "Progressing", "Waiting for Secret/pat to be created");
    tenant.secret("pat", &json!({"password": "first"}));
    tenant.await_success(&["user/pat"]);
    let log_in_with = |password| log_in(&by_password("pat", password), &Value::Null);
    let token = log_in_with("first").unwrap();

    let applied = || tenant.get("user/pat")["status"]["resource"]["appliedPasswordVersion"].clone();
    let before = applied();
    tenant.secret("pat", &json!({"password": "first", "another": "key"}));
    until("the edit is seen", || applied() != before);
    sh!("lab kill keystone-controller; lab start keystone-controller");
    tenant.apply(&[managed("User", "pat", json!({"passwordRef": "pat", "description": "edited"}))]);
    tenant.apply(&[managed("User", "sam", json!({"passwordSecretRef": {"name": "pat", "key": "another"}}))]);
    tenant.await_success(&["user/pat", "user/sam"]);
    assert!(keystone.accepts(&token) && log_in(&by_password("sam", "key"), &Value::Null).is_some());

    tenant.secret("pat", &json!({"password": SECOND}));
    until("the new password works", || log_in_with(SECOND).is_some());
    assert!(log_in_with("first").is_none());
    Lab::running().assert_never_shown(SECOND);
    tenant.remove();
}

#[test]
fn a_generated_credential_rotates_with_an_overlap() {
    let (tenant, keystone) = (Tenant::new("rotation"), Keystone::admin());
    let credential = |overlap: &str| {
        let resource = json!({"userRef": "admin", "roles": ["reader"], "secretRef": {"name": "out"}, "rotation": {"overlap": overlap}});
        managed("ApplicationCredential", "robot", resource)
    };
    tenant.apply(&[import_admin(), credential("15s")]);
    tenant.await_success(&["applicationcredential/robot"]);
    let current = || ["id", "value"].map(|key| tenant.read_secret("out", key));
    let all = format!("users/{}/application_credentials", tenant.id("user/admin"));
    let old = current();
    assert!(works(&old[0], &old[1]));

    tenant.kubectl("annotate applicationcredential robot c5c3.io/rotate=1");
    until("a new credential", || tenant.id("applicationcredential/robot") != old[0]);
    let new = current();
    assert!(works(&old[0], &old[1]) && works(&new[0], &new[1]) && new[1] != old[1]);
    sh!("lab kill keystone-controller; lab start keystone-controller");
    until("the old one is retired", || !works(&old[0], &old[1]));
    assert_eq!(current(), new);
    Lab::running().assert_never_shown(&new[1]);

    // Nobody knows a secret that was lost, so it is replaced too.
    tenant.kubectl("delete secret out");
    until("another credential", || tenant.id("applicationcredential/robot") != new[0]);
    assert!(works(&current()[0], &current()[1]));

    let last = current();
    tenant.kubectl(
        r#"patch applicationcredential robot --type merge -p '{"spec": {"resource": {"rotation": {"period": "5s"}}}}'"#,
    );
    until("its period is over", || tenant.id("applicationcredential/robot") != last[0]);
    tenant.delete("applicationcredential/robot");
    assert!(keystone.list(&all).is_empty() && !tenant.kubectl("get secrets -o name").contains("secret/out"));
    tenant.remove();
}

#[test]
fn a_given_secret_is_used_and_mistakes_are_named() {
    let tenant = Tenant::new("given");
    let rules = json!([{"method": "GET", "path": "/v3/**", "serviceRef": "identity"}]);
    let credential = |name, resource| managed("ApplicationCredential", name, resource);
    tenant.apply(&[
        import_admin(),
        manifest("Service", "identity", json!({"import": {"filter": {"type": "identity"}}})),
        credential("given", json!({"userRef": "admin", "secretRef": "in", "accessRules": rules, "expiresAt": "2099-01-01T02:00:00+02:00"})),
        credential("late", json!({"userRef": "nobody", "secretRef": {"name": "x"}, "expiresAt": "2025-04-15T00:00:00Z"})),
        credential("greedy", json!({"userRef": "admin", "secretRef": {"name": "clouds"}})),
    ]);
    let late = "expiresAt 2025-04-15T00:00:00Z is in the past\nWaiting for User/nobody to be created";
    tenant.await_state("applicationcredential/late", "InvalidConfiguration", late);
    tenant.await_state("applicationcredential/greedy", "InvalidConfiguration", "never overwritten");
    tenant.await_state("applicationcredential/given", "Progressing", "Waiting for Secret/in to be created");

    tenant.secret("in", &json!({"value": "chosen"}));
    tenant.await_success(&["applicationcredential/given"]);
    assert!(works(&tenant.id("applicationcredential/given"), "chosen"));
    let shown = || tenant.get("applicationcredential/given")["status"]["resource"].clone();
    becomes("2099-01-01T00:00:00Z", || shown()["expiresAt"].clone());
    assert_eq!(shown()["accessRules"][0]["service"], "identity");
    tenant.remove();
}
