//! Stacks. The machine controller is not running, so the test says when a network is ready.

use drover_e2e::clusters::clean;
use drover_e2e::machines::object;
use drover_e2e::nova::text;
use drover_e2e::{becomes, sh, until};
use serde_json::json;

#[test]
fn a_stack_makes_its_parts_in_order_and_removes_them_in_reverse() {
    let lab = clean();
    lab.apply(&object(
        "KubernetesProvider",
        "kubeadm",
        &json!({"type": "kubeadm", "version": "1.34.3", "region": "west", "machineProviderRef": {"name": "metal"}}),
    ));
    let stack = |config| {
        let cluster = json!({"type": "kubernetes-cluster", "name": "prod", "config": config});
        object(
            "VitiStack",
            "all",
            &json!({"region": "west", "environment": "live", "components": [cluster, {"type": "network", "name": "net", "config": {"cidr": "10.77.0.0/26"}}]}),
        )
    };
    let says = |words: &str| until(words, || text(&lab.condition("vitistack/all", "Ready")["message"]).contains(words));
    lab.apply(&stack(json!({"version": "1.33.1", "nodeCount": 5, "machineClass": "big"})));
    says("NetworkConfiguration net");
    assert!(lab.get("kc/prod").is_null());

    let ready = json!({"type": "Ready", "status": "True", "reason": "ResourceReady", "message": "", "observedGeneration": 1, "lastTransitionTime": "2027-01-01T00:00:00Z"});
    lab.patch("netconf/net --subresource status", &json!({"status": {"conditions": [ready]}}));
    let first = "machine/prod-control-first";
    becomes(&json!("1.33.1"), || lab.get(first)["spec"]["os"]["version"].clone());
    becomes(&true, || !lab.get("secret/prod-control-first-bootstrap").is_null());
    assert_eq!(
        (lab.list("machines").len(), &lab.get(first)["spec"]["network"]["interfaces"][0]["networkRef"]["name"]),
        (1, &json!("net"))
    );

    let spec = &lab.get(first)["spec"];
    assert_eq!(
        [&spec["instanceType"], &spec["tags"]["environment"], &spec["providerRef"]["name"]],
        ["big", "live", "metal"]
    );
    assert!(text(&lab.get("kc/prod")["status"]["state"]["endpoints"][0]["address"]).starts_with("https://10.78.0."));

    // New keys would shut out the nodes that it has.
    sh!("kubectl delete secret prod-pki");
    lab.await_reason("kc/prod", "Ready", "SecretNotFound");

    lab.apply(&stack(json!({"version": "1.33.1", "nodeCuont": 2})));
    says("has nodeCuont");
    lab.apply(&stack(json!({"version": "1.33.1", "nodeCount": "2"})));
    becomes(&2, || lab.get("kc/prod")["spec"]["topology"]["workers"]["nodePools"][0]["replicas"].clone());

    lab.patch(first, &json!({"metadata": {"finalizers": ["example.com/slow"]}}));
    sh!("kubectl delete vitistack all --wait=false");
    until("the Machine is being deleted", || lab.get(first)["metadata"]["deletionTimestamp"].is_string());
    assert!(lab.get("netconf/net")["metadata"]["uid"].is_string());
    lab.patch(first, &json!({"metadata": {"finalizers": []}}));
    becomes("", || {
        sh!("kubectl get vitistacks,netconf,kc,cpvip,machines,secrets -o name | grep -vE 's3|source-etcd' || true")
    });
}
