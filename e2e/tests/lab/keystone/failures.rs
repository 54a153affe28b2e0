//! Outages, lost writes and short lists.

use drover_e2e::keystone::{Keystone, Tenant, managed, manifest};
use drover_e2e::{becomes, sh};
use serde_json::json;

#[test]
fn a_create_converges_once_keystone_is_back() {
    let tenant = Tenant::new("outage");
    sh!("lab kill keystone");
    tenant.apply(&[managed("Project", "patient", json!({}))]);
    tenant.await_state("project/patient", "TransientError", "cannot reach https://");
    sh!("lab start keystone");
    tenant.await_success(&["project/patient"]);
    assert_eq!(Keystone::admin().named("projects", "patient")["id"], tenant.id("project/patient"));
    tenant.remove();
}

#[test]
fn a_login_that_never_worked_can_be_deleted_and_made_again() {
    let tenant = Tenant::new("retry");
    tenant.kubectl("patch secret clouds --type json -p '[{\"op\": \"remove\", \"path\": \"/data/cacert\"}]'");
    tenant.apply(&[managed("Project", "retry", json!({}))]);
    tenant.await_state("project/retry", "TransientError", "cacert");
    tenant.kubectl("delete secret clouds --timeout 2m");
    tenant.add_credentials("clouds");
    tenant.await_success(&["project/retry"]);
    tenant.remove();
}

#[test]
fn what_was_created_before_a_crash_is_found_again_and_is_still_ours() {
    let (tenant, keystone) = (Tenant::new("amnesia"), Keystone::admin());
    let objects = ["service/amnesia", "endpoint/amnesia", "project/amnesia", "user/amnesia", "roleassignment/amnesia"];
    tenant.apply(&[
        managed("Service", "amnesia", json!({"type": "amnesia"})),
        managed(
            "Endpoint",
            "amnesia",
            json!({"serviceRef": "amnesia", "interface": "public", "url": "http://amnesia"}),
        ),
        managed("Project", "amnesia", json!({})),
        managed("User", "amnesia", json!({})),
        manifest("Role", "reader", json!({"import": {"filter": {"name": "reader"}}})),
        managed(
            "RoleAssignment",
            "amnesia",
            json!({"roleRef": "reader", "userRef": "amnesia", "projectRef": "amnesia"}),
        ),
    ]);
    tenant.await_success(&objects);
    let ids = objects.map(|object| tenant.id(object));

    // This is all that a crash between the create and the status write leaves.
    sh!("lab kill keystone-controller");
    for object in objects.map(drover_e2e::keystone::qualified) {
        tenant.kubectl(&format!(r#"patch {object} --subresource status --type merge -p '{{"status": null}}'"#));
    }
    tenant.kubectl("delete endpoint.openstack.k-orc.cloud amnesia --wait=false; lab start keystone-controller");
    for (object, id) in objects.iter().zip(&ids).filter(|(object, _)| !object.starts_with("endpoint")) {
        tenant.await_success(&[object]);
        assert_eq!((&tenant.id(object), &tenant.get(object)["status"]["origin"]), (id, &json!("Created")));
    }
    assert_eq!(keystone.list("services?type=amnesia").len(), 1);
    becomes(&0, || keystone.list(&format!("endpoints?service_id={}", ids[0])).len());
    tenant.remove();
}

#[test]
fn a_truncated_list_is_never_read_as_absence() {
    let (tenant, keystone) = (Tenant::new("truncated"), Keystone::admin());
    let names = ["t1", "t2", "t3"];
    let ids = names.map(|name| keystone.create("service", &json!({"name": name, "type": "truncated"})));
    let restart = "lab kill keystone; lab start keystone";
    sh!("printf '[DEFAULT]\\nlist_limit = 1\\n' >>$DROVER_LAB/keystone/keystone.conf; {restart}");
    tenant.apply(
        &names.map(|name| manifest("Service", name, json!({"resyncPeriod": "1s", "resource": {"type": "truncated"}}))),
    );
    tenant.await_success(&["service/t1", "service/t2", "service/t3"]);
    let synced = || tenant.get("service/t3")["status"]["lastSyncTime"].clone();
    let first = synced();
    drover_e2e::until("a resync", || synced() != first);

    sh!("sed -i '/DEFAULT/,$d' $DROVER_LAB/keystone/keystone.conf; {restart}");
    assert_eq!(names.map(|name| tenant.id(&format!("service/{name}"))), ids);
    assert_eq!(keystone.list("services?type=truncated").len(), 3);
    tenant.remove();
}

#[test]
fn bad_credentials_are_named_and_stall_nobody_else() {
    let tenant = Tenant::new("credentials");
    let file = sh!("cat $DROVER_LAB/keystone/clouds.yaml");
    let ca = sh!("cat $DROVER_LAB/keystone/ca.crt");
    let cases = [
        ("no-ca", json!({"clouds.yaml": file}), "TransientError", "certificate"),
        ("bad-ca", json!({"clouds.yaml": file, "cacert": "text"}), "InvalidConfiguration", "no PEM certificate"),
        (
            "refused",
            json!({"clouds.yaml": file.replace("password: \"", "password: \"x"), "cacert": ca}),
            "TransientError",
            "cannot log in",
        ),
        ("garbled", json!({"clouds.yaml": "clouds: ["}), "InvalidConfiguration", "line 1"),
    ];
    for (name, data, ..) in &cases {
        tenant.secret(name, data);
        let credentials = json!({"secretName": name, "cloudName": "openstack"});
        tenant.apply(&[manifest("Role", name, json!({"cloudCredentialsRef": credentials, "resource": {}}))]);
    }
    tenant.apply(&[managed("Role", "fine", json!({}))]);
    tenant.await_success(&["role/fine"]);
    for (name, _, reason, words) in cases {
        tenant.await_state(&format!("role/{name}"), reason, words);
    }
    tenant.secret("garbled", &json!({"clouds.yaml": file, "cacert": ca}));
    tenant.await_success(&["role/garbled"]);
    tenant.remove();
}
