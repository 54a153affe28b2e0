//! Joining and leaving.

use drover_e2e::ceph::{self, ROOK, SITE, arbiter, listed_ids, monmap, path, quorum, remote_objects, remote_pods};
use drover_e2e::{attempt, becomes, sh, until};
use serde_json::json;

use super::{await_joined, await_removed};

/// Prints the manual's first block in `language`.
fn from_manual(language: &str) -> String {
    format!("sed -n '/^```{language}/,/^```$/{{/^```$/q; /^```/!p}}' docs/arbiter.md")
}

#[test]
fn the_manuals_arbiter_breaks_a_tie_and_stays_while_it_is_needed() {
    let (lab, object) = (ceph::clean(), path("arbiter"));
    sh!("{ROOK} delete secret arbiter-site --ignore-not-found");
    sh!("{} | bash -eo pipefail; {} | kubectl apply -f -", from_manual("sh"), from_manual("yaml"));
    await_joined(&lab, "arbiter", "a b c d ext-a");
    assert_eq!(lab.condition(&object, "CephClusterConfigured")["status"], "True");
    let address = lab.get(&object)["status"]["address"].as_str().unwrap().to_owned();
    assert!(sh!("ceph mon dump").contains(&format!("v2:{address}/0 mon.ext-a")) && address.starts_with("10.77.0.20:3"));
    let sent = sh!("{SITE} get secrets --selector ceph.c5c3.io/monitor -o 'jsonpath={{..data.keyring}}' | base64 -d");
    assert!(sent.contains("[mon.]") && sent.matches("key =").count() == 1);

    let pod = remote_pods();
    sh!("lab kill mon-a; lab kill mon-b");
    await_joined(&lab, "arbiter", "c d ext-a");
    lab.patch(&object, &json!({"spec": {"deployment": {"resources": {"limits": {"memory": "1Gi"}}}}}));
    lab.await_reason(&object, "ArbiterDeploymentReady", "RestartPending");
    sh!("kubectl delete {object} --wait=false");
    lab.await_reason(&object, "Ready", "NeededForQuorum");
    assert!(lab.get(&object)["status"]["message"].as_str().unwrap().ends_with("a, b"));
    assert_eq!((remote_pods(), listed_ids(), quorum()), (pod, "ext-a".into(), "c d ext-a".into()));

    sh!("{SITE} delete secrets --selector ceph.c5c3.io/monitor");
    until("it still heals", || remote_objects().contains("secret/"));

    sh!("lab start mon-a; lab start mon-b");
    await_removed(&lab, &object);
}

#[test]
fn two_arbiters_get_their_own_ids_and_leave_on_their_own() {
    let lab = ceph::clean();
    let items = [arbiter("one", &json!({})), arbiter("two", &json!({"service": {"type": "LoadBalancer"}}))];
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
    let status = |name, field: &str| lab.get(&path(name))["status"][field].as_str().unwrap_or_default().to_owned();
    until("it waits for a load balancer", || status("two", "message").contains("IPv4 address"));
    let assigned = json!({"status": {"loadBalancer": {"ingress": [{"ip": "10.78.0.9"}]}}});
    until("the Service takes its address", || {
        attempt!("{SITE} patch service {} --subresource status --patch '{assigned}'", status("two", "remoteName")).code
            == 0
    });
    await_joined(&lab, "one", "a b c d ext-a ext-b");
    await_joined(&lab, "two", "a b c d ext-a ext-b");
    assert_eq!(status("two", "address"), "10.78.0.9:3300");

    // Four of six would be left without one of them, and three without both.
    sh!("lab kill mon-a");
    becomes("b c d ext-a ext-b", quorum);
    let old = remote_pods();
    let limit = json!({"spec": {"deployment": {"resources": {"limits": {"memory": "1Gi"}}}}});
    sh!("{ROOK} patch remotearbiter one two --type merge --patch '{limit}'");
    until("both have restarted", || {
        let pods = remote_pods();
        let is_fresh = |pod: &&str| !old.contains(pod);
        if pods.lines().filter(is_fresh).count() == 2 {
            return true;
        }
        let deleted = sh!("{SITE} get pods -o 'jsonpath={{..deletionTimestamp}}'");
        assert!(deleted.split_whitespace().count() < 2 && !pods.is_empty(), "both are down at once");
        false
    });
    sh!("lab start mon-a");
    await_joined(&lab, "two", "a b c d ext-a ext-b");
    until("the turn is given back", || !sh!("{ROOK} get cephcluster my-cluster -o yaml").contains("restarting"));

    let (stays, goes) = (status("two", "monId"), status("one", "remoteName"));
    sh!("{ROOK} delete remotearbiter one --timeout 3m");
    await_joined(&lab, "two", &format!("a b c d {stays}"));
    assert!(!remote_objects().contains(&goes) && listed_ids() == stays);
    lab.await_reason("--namespace rook-ceph remotecluster/site", "Ready", "Ready");

    sh!("{ROOK} delete remotecluster site --wait=false");
    lab.await_reason("--namespace rook-ceph remotecluster/site", "Ready", "InUse");
    sh!("{ROOK} delete remotearbiter two --wait=false");
    await_removed(&lab, &path("two"));
    until("the RemoteCluster is gone", || lab.list("--all-namespaces remoteclusters").is_empty());
}

#[test]
fn another_namespace_needs_consent_and_can_be_deleted_whole() {
    let (lab, object) = (ceph::clean(), "--namespace team remotearbiter/theirs");
    sh!("kubectl create namespace team
         kubectl --namespace team create secret generic theirs --from-file kubeconfig.yaml=$DROVER_LAB/site/arbiter.conf");
    let remote = json!({"spec": {"namespace": "external-arbiter"}});
    let ceph = json!({"name": "my-cluster", "namespace": "rook-ceph"});
    let mut theirs = arbiter("theirs", &json!({"remoteCluster": remote, "cephCluster": ceph, "monIdPrefix": "t-"}));
    theirs["metadata"]["namespace"] = "team".into();
    lab.apply(&theirs);
    lab.await_reason(object, "RemoteClusterReady", "OK");
    lab.await_reason(object, "Ready", "NotAllowed");
    assert_eq!((remote_objects(), listed_ids()), (String::new(), String::new()));

    sh!("{}", lab.get(object)["status"]["message"].as_str().unwrap().split_once("allow it: ").unwrap().1);
    becomes("a b c d t-a", quorum);
    sh!("kubectl delete namespace team --timeout 3m");
    await_removed(&lab, object);
}

#[test]
fn what_cannot_work_is_refused_or_named() {
    let (lab, object, rook) = (ceph::clean(), path("odd"), "--namespace rook-ceph cephcluster/my-cluster");
    for (fields, cause) in [
        (json!({"service": {"type": "NodePort"}}), "nodeIp is needed"),
        (json!({"service": {"type": "NodePort", "nodeIp": "site"}}), "ipv4"),
        (json!({"remoteCluster": {}}), "exactly one"),
        (json!({"monIdPrefix": "$(id)"}), "monIdPrefix"),
    ] {
        attempt!("kubectl apply -f - <<<'{}'", arbiter("odd", &fields)).fails_with(cause);
    }

    lab.patch(rook, &json!({"spec": {"external": {"enable": true}}}));
    lab.apply(&arbiter("odd", &json!({"deployment": {"nodeSelector": {"nowhere": "true"}}})));
    let says = |words: &str| until(words, || lab.get(&object)["status"]["message"].to_string().contains(words));
    says("spec.external.enable");
    lab.patch(rook, &json!({"spec": {"external": null, "mon": {"stretchCluster": {"zones": [{"name": "a"}]}}}}));
    says("spec.mon.stretchCluster");
    assert_eq!((remote_objects(), listed_ids()), (String::new(), String::new()));

    lab.patch(rook, &json!({"spec": {"mon": {"stretchCluster": null}}}));
    says("has no node");
    attempt!("kubectl apply -f - <<<'{}'", arbiter("odd", &json!({"monIdPrefix": "x"}))).fails_with("immutable");
    sh!("kubectl delete {object} --wait=false");
    await_removed(&lab, &object);
}

#[test]
fn a_monitor_that_has_left_does_not_come_back_with_a_new_store() {
    let (lab, object) = (ceph::clean(), path("leaver"));
    lab.apply(&arbiter("leaver", &json!({})));
    await_joined(&lab, "leaver", "a b c d ext-a");
    sh!("lab kill rook; kubectl delete {object} --wait=false");
    becomes("", listed_ids);
    sh!("lab kill arbiter-controller; lab start rook");
    becomes("a b c d", monmap);
    sh!("{SITE} delete pods --all");
    until("the new pod stands back", || {
        attempt!("{SITE} logs {} -c mon", remote_pods()).stdout.contains("being removed")
    });
    assert_eq!(monmap(), "a b c d");
    sh!("lab start arbiter-controller");
    await_removed(&lab, &object);
}
