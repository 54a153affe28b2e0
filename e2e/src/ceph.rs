//! Arbiters, and what Ceph and the remote site say of them.

use serde_json::{Value, json};

use crate::lab::Lab;
use crate::shell::becomes;
use crate::{attempt, sh};

pub const ROOK: &str = "kubectl --namespace rook-ceph";
pub const SITE: &str = "kubectl --context site --namespace external-arbiter";

/// A lab with no arbiter and one RemoteCluster, `site`.
pub fn clean() -> Lab {
    let lab = Lab::running();
    sh!("for name in mon-{{a,b,c,d}} site/apiserver rook arbiter-controller; do
             lab signal CONT $name 2>/dev/null || lab start $name
         done
         kubectl --context site apply -f deploy/arbiter-site.yaml
         kubectl delete remotearbiters,remoteclusters --all --all-namespaces --timeout 3m
         kubectl replace -f hack/lab.d/cephcluster.yaml");
    becomes("a b c d", monmap);
    lab.apply(&remote_cluster("site", &site_spec()));
    lab
}

pub fn site_spec() -> Value {
    json!({"namespace": "external-arbiter", "accesskeyRef": {"name": "arbiter-kubeconfig"}})
}

fn object(kind: &str, name: &str, spec: &Value) -> Value {
    let metadata = json!({"name": name, "namespace": "rook-ceph"});
    json!({"apiVersion": "ceph.c5c3.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn remote_cluster(name: &str, spec: &Value) -> Value {
    object("RemoteCluster", name, spec)
}

/// `fields` go over a spec that works.
pub fn arbiter(name: &str, fields: &Value) -> Value {
    let mut spec =
        json!({"remoteCluster": {"name": "site"}, "cephCluster": {"name": "my-cluster"}, "checkInterval": "3s"});
    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object("RemoteArbiter", name, &spec)
}

/// An arbiter's name as [`Lab::get`] wants it.
pub fn path(name: &str) -> String {
    format!("--namespace rook-ceph remotearbiter/{name}")
}

fn ask(filter: &str) -> String {
    attempt!("timeout 8 ceph quorum_status | jq -r '{filter} | sort | join(\" \")'").stdout
}

/// The monitors in quorum, or nothing if Ceph does not answer.
pub fn quorum() -> String {
    ask(".quorum_names")
}

pub fn monmap() -> String {
    ask(".monmap.mons | map(.name)")
}

pub fn listed_ids() -> String {
    sh!("{ROOK} get cephcluster my-cluster -o json | jq -r '.spec.mon.externalMonIDs // [] | sort | join(\" \")'")
}

pub fn remote_objects() -> String {
    sh!("{SITE} get deployments,pods,services,secrets,configmaps --selector ceph.c5c3.io/monitor -o name")
}

pub fn remote_pods() -> String {
    sh!("{SITE} get pods -o name")
}
