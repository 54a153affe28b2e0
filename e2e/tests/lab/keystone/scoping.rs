//! Which namespaces are looked after, and whose settings count in them.

use drover_e2e::keystone::{Keystone, Tenant, managed};
use drover_e2e::{becomes, sh, until};
use serde_json::{Value, json};

/// A project named after its namespace, for the controller of that `instance`.
fn add_project(tenant: &Tenant, name: &str, instance: Option<&str>) {
    let mut project = managed("Project", name, json!({"name": format!("{}-{name}", tenant.name)}));
    project["metadata"]["labels"] =
        instance.map_or(json!({}), |instance| json!({"wva.llmd.ai/controller-instance": instance}));
    tenant.apply(&[project]);
}

fn configure(namespace: &str, settings: &str) {
    let metadata = json!({"name": "drover-keystone-config", "namespace": namespace});
    drover_e2e::Lab::running()
        .apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"default": settings}}));
}

/// Whether a controller has read the namespace's ConfigMap, which must be a bad one.
fn complained(namespace: &str) -> bool {
    !sh!("kubectl --namespace {namespace} get events --field-selector reason=InvalidSettings -o name").is_empty()
}

/// Once this returns, the controller has dealt with all that came before.
fn let_it_catch_up(name: &str) {
    let witness = Tenant::new(name);
    configure(name, "witness: 1");
    add_project(&witness, "a", None);
    witness.await_success(&["project/a"]);
    until("the witness's complaint", || complained(name));
}

fn await_repair(tenant: &Tenant, keystone: &Keystone) {
    keystone.call("PATCH", &format!("projects/{}", tenant.id("project/a")), &json!({"project": {"enabled": false}}));
    becomes(&true, || keystone.named("projects", &format!("{}-a", tenant.name))["enabled"].clone());
}

#[test]
fn exclusion_takes_effect_live_in_both_directions() {
    let (tenant, keystone) = (Tenant::new("excluded"), Keystone::admin());
    add_project(&tenant, "a", None);
    tenant.await_success(&["project/a"]);
    sh!("kubectl annotate namespace excluded kube-system kube-public kube-node-lease c5c3.io/exclude=true
         kubectl label namespace excluded c5c3.io/config-enabled=true");
    let_it_catch_up("witness-1");

    add_project(&tenant, "b", None);
    tenant.kubectl("delete project a --wait=false");
    for namespace in ["excluded", "kube-system"] {
        configure(namespace, "bad: 1");
    }
    let_it_catch_up("witness-2");
    let exist = || ["excluded-a", "excluded-b"].map(|name| !keystone.named("projects", name).is_null());
    assert_eq!(exist(), [true, false]);
    assert!(tenant.get("project/b")["status"].is_null() && !complained("excluded") && !complained("kube-system"));

    sh!("kubectl annotate namespace excluded c5c3.io/exclude-");
    becomes(&[false, true], exist);
    until("its ConfigMap is read", || complained("excluded"));
    tenant.remove();
}

#[test]
fn a_configmap_is_read_only_beside_our_objects_or_after_opting_in() {
    let [plain, opted_in] = ["plain", "opted-in"].map(Tenant::new);
    sh!("kubectl label namespace opted-in c5c3.io/config-enabled=true");
    for namespace in ["plain", "opted-in"] {
        configure(namespace, "resyncPeriod: soon");
    }
    until("the label counts", || complained("opted-in"));
    assert!(!complained("plain"));
    add_project(&plain, "a", None);
    until("an object counts", || complained("plain"));

    // Settings that were made before any object apply to the first.
    configure("opted-in", "resyncPeriod: 1s");
    add_project(&opted_in, "a", None);
    opted_in.await_success(&["project/a"]);
    await_repair(&opted_in, &Keystone::admin());
    opted_in.remove();
}

#[test]
fn local_settings_go_over_global_ones_and_outlast_a_bad_edit() {
    let (keystone, [local, global]) = (Keystone::admin(), ["local", "global"].map(Tenant::new));
    configure("drover-system", "resyncPeriod: 1s");
    configure("local", "resyncPeriod: 0s");
    configure("global", "rotationOverlap: 5m");
    for tenant in [&local, &global] {
        add_project(tenant, "a", None);
        tenant.await_success(&["project/a"]);
    }
    await_repair(&global, &keystone);
    configure("local", "resyncPeriod: [");
    until("the mistake is an Event", || complained("local"));

    keystone.call("PATCH", &format!("projects/{}", local.id("project/a")), &json!({"project": {"enabled": false}}));
    (0..2).for_each(|_| await_repair(&global, &keystone));
    assert_eq!(keystone.named("projects", "local-a")["enabled"], false);
    local.kubectl("delete configmap drover-keystone-config");
    await_repair(&local, &keystone);
    sh!("kubectl --namespace drover-system delete configmap drover-keystone-config");
}

#[test]
fn each_tenant_can_have_a_controller_with_no_cluster_wide_rights() {
    let tenants = ["tenant-a", "tenant-b", "tenant-c"].map(Tenant::new);
    sh!("lab kill keystone-controller; kubectl create namespace wva-system
         kubectl annotate namespace tenant-a wva.llmd.ai/exclude=true");
    for (name, flag) in [("tenant-a", "--watch-namespace=tenant-a"), ("tenant-b", "")] {
        let values = format!("instance={name},controllers.keystone.watchNamespace={name}");
        sh!("helm template drover deploy/chart --namespace wva-system --show-only templates/rbac.yaml --set {values} | kubectl apply -f -
             token=$(kubectl --namespace wva-system create token drover-keystone-controller)
             sed \"s/token: [^}}]*/token: $token/\" $KUBECONFIG >$DROVER_LAB/keystone-controller.{name}.conf
             CONTROLLER_INSTANCE={name} WATCH_NAMESPACE=tenant-b \
                 lab start keystone-controller.{name} {flag} --namespace wva-system --label-domain wva.llmd.ai");
    }
    let account = "system:serviceaccount:wva-system:drover-keystone-controller";
    assert_eq!(sh!("kubectl auth can-i list secrets --all-namespaces --as {account} || true"), "no");

    for tenant in &tenants {
        configure(&tenant.name, "bad: 1");
        add_project(tenant, "unlabelled", None);
        add_project(tenant, "for-a", Some("tenant-a"));
        add_project(tenant, "for-b", Some("tenant-b"));
    }
    tenants[0].await_success(&["project/for-a"]);
    tenants[1].await_success(&["project/for-b"]);
    until("both read their ConfigMaps", || complained("tenant-a") && complained("tenant-b"));
    let name = |project: Value| project["name"].as_str().unwrap().to_owned();
    let mut made: Vec<_> = Keystone::admin().list("projects?name__startswith=tenant-").into_iter().map(name).collect();
    made.sort();
    assert_eq!(made, ["tenant-a-for-a", "tenant-b-for-b"]);
    assert!(!complained("tenant-c"));
    assert_eq!(sh!("kubectl --namespace wva-system get leases -o name | wc -l"), "2");
    sh!("lab kill keystone-controller.tenant-a; lab kill keystone-controller.tenant-b");
}
