//! RemoteCluster: the Secret, the kubeconfig in it, and the rights that it gives.

use drover_e2e::ceph::{self, ROOK, SITE, remote_cluster};
use drover_e2e::{sh, until};
use serde_json::json;

#[test]
fn each_check_names_its_fault_and_recovers() {
    let (lab, object) = (ceph::clean(), "--namespace rook-ceph remotecluster/checked");
    let fails = |check: &str, words: &str| {
        until(words, || lab.condition(object, check)["message"].to_string().contains(words));
        assert_eq!(lab.get(object)["status"]["state"], "Error");
    };
    let store = |edit: &str| {
        sh!("sed '{edit}' $DROVER_LAB/site/arbiter.conf |
             {ROOK} create secret generic checked --from-file kubeconfig.yaml=/dev/stdin --dry-run=client -o json | {ROOK} apply -f -");
    };
    sh!("{ROOK} delete secret checked --ignore-not-found");
    lab.apply(&remote_cluster(
        "checked",
        &json!({"namespace": "external-arbiter", "checkInterval": "1s", "timeout": "0"}),
    ));
    fails("SecretAvailable", "no Secret checked");
    sh!("{ROOK} create secret generic checked --from-literal config=a");
    fails("ConfigValid", "nothing under the key kubeconfig.yaml");
    store("s/token: .*}}/exec: {command: \"false\"}}}/");
    fails("ConfigValid", "it uses exec");
    store("s/token: \"/&x/");
    fails("ClusterReachable", "credentials were refused");
    store("s/:6443/:6444/");
    fails("ClusterReachable", "refused (os error");

    store("");
    lab.await_reason(object, "Ready", "Ready");
    sh!(
        "{SITE} patch role drover-arbiter --type json --patch '[{{op: remove, path: /rules/0/verbs/4}}, {{op: remove, path: /rules/2}}]'"
    );
    fails("HasEnoughPermissions", "may not delete deployments, list pods, watch pods\"");
    sh!("kubectl --context site apply -f deploy/arbiter-site.yaml");
    lab.await_reason(object, "Ready", "Ready");
}

#[test]
fn a_site_that_hangs_delays_no_other_object_and_no_corrected_secret() {
    let lab = ceph::clean();
    sh!("{ROOK} delete secret hung --ignore-not-found
         sed s/:6443/:6445/ $DROVER_LAB/site/arbiter.conf | {ROOK} create secret generic hung --from-file kubeconfig.yaml=/dev/stdin
         lab on site iptables --insert INPUT --protocol tcp --dport 6445 --jump DROP");
    // With no timeout, each check would outlast this test.
    let spec = json!({"namespace": "external-arbiter", "accesskeyRef": {"name": "hung"}, "timeout": "0"});
    let items: Vec<_> = (0..30).map(|number| remote_cluster(&format!("hung-{number}"), &spec)).collect();
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
    lab.await_reason("--namespace rook-ceph remotecluster/hung-29", "Ready", "Checking");
    lab.apply(&remote_cluster("late", &ceph::site_spec()));
    lab.await_reason("--namespace rook-ceph remotecluster/late", "Ready", "Ready");

    sh!(
        "{ROOK} create secret generic hung --from-file kubeconfig.yaml=$DROVER_LAB/site/arbiter.conf --dry-run=client -o json | {ROOK} replace -f -"
    );
    sh!("{ROOK} wait remoteclusters --all --for condition=Ready --timeout 1m");
}
