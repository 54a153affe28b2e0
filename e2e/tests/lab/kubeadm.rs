//! The slow suite: real kubeadm, kubelets and etcd, from the user data that Drover writes.
//!
//! The nodes are namespaces and not guests. So the test plays the machine controller, and `hack/lab node` cloud-init.

use std::collections::BTreeSet;
use std::thread::{scope, sleep};
use std::time::Duration;

use drover_e2e::clusters::{announce, clean};
use drover_e2e::machines::object;
use drover_e2e::nova::text;
use drover_e2e::{Lab, attempt, becomes, sh, until};
use serde_json::{Value, json};

const INSIDE: &str = "kubectl --kubeconfig $DROVER_LAB/inner.conf --request-timeout 5s";

fn run_machines(lab: &Lab, is_over: impl Fn() -> bool) {
    let (mut running, mut last) = (BTreeSet::new(), 10);
    while !is_over() {
        let names: BTreeSet<_> = sh!("kubectl get machines -o name | cut -d/ -f2").lines().map(str::to_owned).collect();
        for name in running.extract_if(.., |name| !names.contains(name)) {
            sh!("lab kill {name}");
        }
        for name in names {
            if !running.contains(&name) && !lab.get(&format!("secret/{name}-bootstrap")).is_null() {
                last += 1;
                lab.patch(
                    &format!("machine/{name} --subresource status"),
                    &json!({"status": {"created": true, "ipAddresses": [format!("10.77.0.{last}")]}}),
                );
                sh!(
                    "kubectl get secret {name}-bootstrap -o jsonpath={{.data.userData}} | base64 -d | lab node {name} {last}"
                );
                running.insert(name);
            }
        }
        sleep(Duration::from_millis(500));
    }
}

/// The cluster's own word on its ready Nodes, by their label `role`.
fn nodes() -> String {
    attempt!("{INSIDE} get nodes --no-headers -L role | awk '$2 == \"Ready\" {{print $NF}}' | sort | xargs").stdout
}

/// Runs the commands in the manual on the only control plane node.
fn restore(lab: &Lab) {
    let (node, file) =
        (sh!("kubectl get machines -o name | grep control"), text(&lab.get("etcdbackup/k")["status"]["lastBackup"]));
    let address = text(&lab.get(&node)["status"]["ipAddresses"][0]);
    let steps =
        include_str!("../../../docs/backups.md").split("```sh").last().and_then(|rest| rest.split("```").next());
    let steps = steps
        .unwrap()
        .replace("10.4.1.2", &address)
        .replace("snapshot.db", &format!("$DROVER_LAB/backups/default/{file}"));
    let steps = steps.replace("etcdutl", concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/etcdutl"));
    // The node has no systemd.
    let steps = steps.replace("systemctl restart kubelet", "");
    drover_e2e::shell::run(&format!("lab on $(basename {node}) bash -e"), &steps).success();
}

fn scenario(lab: &Lab) {
    sh!("kubectl create configmap extra --from-literal a=$'apiVersion: v1\\nkind: ConfigMap\\nmetadata: {{name: extra}}\\ndata: {{pods: \"${{POD_CIDR}}\"}}'
         kubectl create configmap storage --from-literal a='{{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {{name: fast}}, provisioner: none}}'
         kubectl create configmap drover-cluster-config --from-literal default='{{growAfter: 1s, shrinkAfter: 1s, scaleToZero: true}}'");
    let provider = json!({
        "type": "kubeadm", "version": "1.34.2", "addons": {"storage": {"enabled": true, "defaultClass": "fast"}},
        "manifests": [{"name": "extra", "always": true, "configMap": "extra"}, {"name": "storage", "configMap": "storage"}],
        "cluster": {"imageRepository": "localhost/k8s", "apiServer": {"admissionPlugins": ["NamespaceAutoProvision"]}},
    });
    lab.apply(&object("KubernetesProvider", "kubeadm", &provider));
    lab.apply(&object("NetworkConfiguration", "net", &json!({"cidr": "10.77.0.0/26"})));
    let pool = |name: &str, replicas: u8, autoscaling: Value| json!({"name": name, "replicas": replicas, "autoscaling": autoscaling, "metadata": {"labels": {"role": name}}});
    let pools = [pool("fixed", 1, Value::Null), pool("burst", 0, json!({"enabled": true, "maxReplicas": 1}))];
    let control_plane = json!({"replicas": 1, "metadata": {"labels": {"role": "control"}}});
    lab.apply(&object(
        "KubernetesCluster",
        "k",
        &json!({"topology": {"controlPlane": control_plane, "workers": {"nodePools": pools}}}),
    ));
    announce(lab, "k");
    until("there is a kubeconfig", || !lab.get("secret/k-kubeconfig").is_null());
    sh!("kubectl get secret k-kubeconfig -o jsonpath={{.data.kubeconfig}} | base64 -d >$DROVER_LAB/inner.conf");
    becomes("control fixed", nodes);
    lab.await_reason("kc/k", "Ready", "ResourceReady");
    assert_eq!(sh!("{INSIDE} get configmap extra -o jsonpath={{.data.pods}}"), "10.244.0.0/16");
    assert!(sh!("{INSIDE} get storageclasses").contains("fast (default)"));
    sh!("{INSIDE} --namespace provisioned create configmap by-the-plugin");

    sh!(
        r#"{INSIDE} run work --image localhost/pause:lab --overrides '{{"spec": {{"nodeSelector": {{"role": "burst"}}}}}}'"#
    );
    becomes("burst control fixed", nodes);
    sh!("{INSIDE} delete pod work --now");
    becomes("control fixed", nodes);

    // The only control plane node is replaced too, and its data with it.
    let names = || attempt!("{INSIDE} get nodes -o name").stdout;
    let old = names();
    lab.patch("kp/kubeadm", &json!({"spec": {"version": "1.34.3"}}));
    for node in old.lines() {
        until(node, || Some(names()).is_some_and(|now| !now.is_empty() && !now.contains(node)));
        sh!("lab kill cluster-controller; lab start cluster-controller");
    }
    becomes("control fixed", nodes);
    lab.await_reason("kc/k", "Ready", "ResourceReady");
    sh!("{INSIDE} --namespace provisioned get configmap by-the-plugin");
    becomes("kube-apiserver:v1.34.3 kube-proxy:v1.34.3", || {
        sh!(
            "{INSIDE} --namespace kube-system get pods -o yaml | grep -oE 'kube-(apiserver|proxy):v.*' | sort -u | xargs"
        )
    });
    assert_ne!(text(&lab.get("kc/k")["status"]["state"]["cluster"]["resources"]["cpu"]["used"]), "");

    lab.apply(&object(
        "EtcdBackup",
        "k",
        &json!({"clusterName": "k", "storageLocation": {"type": "local", "path": "k"}}),
    ));
    lab.await_reason("etcdbackup/k", "Ready", "ResourceReady");
    sh!("{INSIDE} --namespace provisioned delete configmap by-the-plugin");
    restore(lab);
    until("the data is back", || attempt!("{INSIDE} --namespace provisioned get configmap by-the-plugin").code == 0);
    lab.patch("kc/k", &json!({"spec": {"topology": {"controlPlane": {"replicas": 3}}}}));
    becomes("control control control fixed", nodes);
    let worn = sh!("kubectl get machines -o name | grep control | head -1");
    sh!("kubectl annotate {worn} vitistack.io/replace=");
    until("it is replaced", || lab.get(&worn).is_null());
    becomes("control control control fixed", nodes);
    lab.patch("kc/k", &json!({"spec": {"topology": {"controlPlane": {"replicas": 1}}}}));
    becomes("control fixed", nodes);
    lab.await_reason("kc/k", "Ready", "ResourceReady");
    sh!("{INSIDE} --namespace provisioned get configmap by-the-plugin; kubectl delete kc k");
}

#[test]
fn a_cluster_is_made_scaled_upgraded_and_backed_up() {
    let lab = &clean();
    scope(|scope| {
        let scenario = scope.spawn(|| scenario(lab));
        run_machines(lab, || scenario.is_finished());
    });
}
