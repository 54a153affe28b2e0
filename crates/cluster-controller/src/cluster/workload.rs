//! The calls to a cluster's own API.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_api::naming::{MANAGED_BY, some_of};
use drover_runtime::{Problem, innermost, key};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, PodSpec, Secret};
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::api::{DeleteParams, DynamicObject, EvictParams, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::discovery::{Scope, pinned_kind};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::usage;
use crate::context::{Result, invalid};
use crate::provider::Version;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// It is renewed until its node has joined.
const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_mins(15);
const PAGE_SIZE: u32 = 250;
const MAX_PODS: usize = 50_000;
/// On a Node that we made, so that no other is ever deleted.
pub const OURS_LABEL: &str = "vitistack.io/machine";

/// Newer versions need these, and only `kubeadm init` makes them. Each has its name, its role and its subject.
const BINDINGS: [(&str, &str, &str, &str); 2] = [
    ("kubeadm:cluster-admins", "cluster-admin", "Group", "kubeadm:cluster-admins"),
    ("kubeadm:apiserver-kubelet-client", "system:kubelet-api-admin", "User", "kube-apiserver-kubelet-client"),
];

pub struct Workload(pub Client);

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(Problem::new("ClusterRefused", status.message)),
        Ok(Err(error)) => {
            Err(Problem::new("ClusterUnreachable", format!("Cannot reach its API: {}", innermost(&error))))
        }
        Err(_) => Err(Problem::new("ClusterUnreachable", "Its API does not answer")),
    }
}

fn as_us() -> PatchParams {
    PatchParams::apply(MANAGED_BY).force()
}

impl Workload {
    fn system<K: kube::Resource<Scope = kube::core::NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.0.clone(), "kube-system")
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        Ok(call(Api::all(self.0.clone()).list(&ListParams::default())).await?.items)
    }

    /// Those that have not ended, with only what we read of each.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let (mut all, mut params) =
            (Vec::new(), ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed").limit(PAGE_SIZE));
        for _ in 0..MAX_PODS / PAGE_SIZE as usize {
            let page = call(Api::<Pod>::all(self.0.clone()).list(&params)).await?;
            all.extend(page.items.into_iter().map(|mut pod| {
                (pod.metadata.managed_fields, pod.metadata.annotations) = (None, None);
                pod.spec = pod.spec.map(|PodSpec { node_name, node_selector, containers, .. }| PodSpec {
                    node_name,
                    node_selector,
                    containers,
                    ..PodSpec::default()
                });
                pod
            }));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
        Err(invalid(format!("The cluster has over {MAX_PODS} pods")))
    }

    /// Labels that we set earlier and no longer want are removed.
    pub async fn label(&self, node: &Node, labels: &BTreeMap<String, String>) -> Result<()> {
        let ours = node
            .managed_fields()
            .iter()
            .find(|it| it.manager.as_deref() == Some(MANAGED_BY))
            .and_then(|it| it.fields_v1.as_ref());
        let owned =
            ours.and_then(|fields| fields.0["f:metadata"]["f:labels"].as_object()).map_or(0, serde_json::Map::len);
        if owned == labels.len() && labels.iter().all(|(key, value)| node.labels().get(key) == Some(value)) {
            return Ok(());
        }
        let manifest = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name_any(), "labels": labels, "uid": node.uid()}});
        call(Api::<Node>::all(self.0.clone()).patch(&node.name_any(), &as_us(), &Patch::Apply(manifest)))
            .await
            .map(drop)
    }

    pub async fn delete_node(&self, name: &str) -> Result<()> {
        call(Api::<Node>::all(self.0.clone()).delete_opt(name, &DeleteParams::default())).await.map(drop)
    }

    /// Evicts its pods, within their disruption budgets. Returns what it still waits for.
    pub async fn drain(&self, node: &Node, pods: &[Pod]) -> Result<Option<String>> {
        let name = node.name_any();
        if node.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true) {
            // The pods were listed before this, so the list may lack one.
            return call(Api::<Node>::all(self.0.clone()).cordon(&name))
                .await
                .map(|_| Some("it to be cordoned".into()));
        }
        let mut left = Vec::new();
        for pod in pods.iter().filter(|pod| usage::node_of(pod) == Some(&name) && usage::is_movable(pod)) {
            if pod.metadata.deletion_timestamp.is_none() {
                let api = Api::<Pod>::namespaced(self.0.clone(), &pod.namespace().unwrap_or_default());
                let refusal = call(api.evict(&pod.name_any(), &EvictParams::default())).await.err();
                left.push(refusal.map_or_else(|| key(pod), |refusal| format!("{} ({})", key(pod), refusal.message)));
            } else if usage::is_ready(node) {
                left.push(key(pod));
            }
        }
        Ok((!left.is_empty()).then(|| some_of(&left)))
    }

    /// Keeps a join token valid for a few minutes more, or withdraws it.
    pub async fn keep_token(&self, (id, secret): (String, String), is_wanted: bool) -> Result<()> {
        let (api, name) = (self.system::<Secret>(), format!("bootstrap-token-{id}"));
        if !is_wanted {
            return call(api.delete_opt(&name, &DeleteParams::default())).await.map(drop);
        }
        // It moves once a minute, so most passes change nothing.
        let expiry =
            Timestamp::from_second(Timestamp::now().as_second() / 60 * 60).unwrap_or_default() + TOKEN_LIFETIME;
        let data = json!({
            "token-id": id, "token-secret": secret, "expiration": expiry, "usage-bootstrap-authentication": "true",
            "usage-bootstrap-signing": "true", "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        });
        let manifest = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": "bootstrap.kubernetes.io/token", "stringData": data});
        call(api.patch(&name, &as_us(), &Patch::Apply(manifest))).await.map(drop)
    }

    /// What `kubeadm upgrade` would do for a node that joins, which takes its version and its flags from this.
    pub async fn configure(&self, cluster_configuration: &Value) -> Result<()> {
        for (name, role, kind, subject) in BINDINGS {
            let binding = json!({
                "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": name},
                "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
                "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": subject}],
            });
            call(Api::<ClusterRoleBinding>::all(self.0.clone()).patch(name, &as_us(), &Patch::Apply(binding))).await?;
        }
        let patch = json!({"data": {"ClusterConfiguration": cluster_configuration.to_string()}});
        call(self.system::<ConfigMap>().patch("kubeadm-config", &PatchParams::default(), &Patch::Merge(patch)))
            .await
            .map(drop)
    }

    pub async fn upgrade_proxy(&self, version: Version) -> Result<()> {
        let api = self.system::<DaemonSet>();
        let proxy = json!(call(api.get_opt("kube-proxy")).await?);
        let Some((repository, _)) =
            proxy["spec"]["template"]["spec"]["containers"][0]["image"].as_str().and_then(|it| it.rsplit_once(':'))
        else {
            return Ok(());
        };
        let patch = json!({"spec": {"template": {"spec": {"containers": [{"name": "kube-proxy", "image": format!("{repository}:v{version}")}]}}}});
        call(api.patch("kube-proxy", &PatchParams::default(), &Patch::Strategic(patch))).await.map(drop)
    }

    pub async fn apply(&self, object: &DynamicObject) -> Result<()> {
        let kind = object.types.as_ref().and_then(|types| GroupVersionKind::try_from(types).ok());
        let kind = kind.ok_or_else(|| invalid(format!("{} has no apiVersion and kind", object.name_any())))?;
        let (resource, capabilities) = call(pinned_kind(&self.0, &kind)).await?;
        let api = match capabilities.scope {
            Scope::Cluster => Api::<DynamicObject>::all_with(self.0.clone(), &resource),
            Scope::Namespaced => Api::namespaced_with(
                self.0.clone(),
                object.metadata.namespace.as_deref().unwrap_or("default"),
                &resource,
            ),
        };
        call(api.patch(&object.name_any(), &as_us(), &Patch::Apply(object))).await.map(drop)
    }
}
