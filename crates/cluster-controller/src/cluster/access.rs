//! How a cluster is reached: its shared address, and the Secrets with its keys and logins.

use std::sync::Arc;

use drover_api::clusters::shared_ip::ControlPlaneVirtualSharedIPSpec;
use drover_api::clusters::{KubernetesCluster, SharedIp};
use drover_api::machines::Machine;
use drover_runtime::{Problem, is_owned_by};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::Pass;
use super::kubeadm::API_PORT;
use super::marks::{CONTROL_PLANE, address_of, has_joined, is_leaving, pool_of};
use super::pki::{self, Data};
use super::workload::Workload;
use crate::context::{Context, Result, Values, invalid};

pub fn etcd_url(address: &str) -> String {
    format!("https://{address}:2379")
}

/// The addresses of the control plane's nodes that are staying.
fn masters(machines: &[Arc<Machine>]) -> impl Iterator<Item = &String> {
    machines
        .iter()
        .filter(|it| pool_of(it) == CONTROL_PLANE && !is_leaving(it))
        .filter_map(|machine| address_of(machine))
}

pub async fn keep_shared_ip(
    context: &Context,
    cluster: &KubernetesCluster,
    machines: &[Arc<Machine>],
) -> Result<Arc<SharedIp>> {
    // A joining API server opens its port long before it can serve, and kubeadm joins through this very address.
    let mut serving = machines.to_vec();
    serving.retain(|machine| has_joined(machine));
    let pool_members =
        if masters(&serving).next().is_some() { masters(&serving) } else { masters(machines) }.cloned().collect();
    // The address is in every certificate, so a shared IP that is made again must get the same one.
    let endpoint = cluster.status.as_ref().and_then(|status| status.state.endpoints.first());
    let earlier = endpoint.and_then(|it| it.address.strip_prefix("https://")?.split(':').next()).map(str::to_owned);
    let spec = ControlPlaneVirtualSharedIPSpec {
        ip_address: earlier.or(cluster.spec.ip_address.clone()),
        port: API_PORT,
        pool_members,
    };
    let name = cluster.name_any();
    let kept = context
        .runtime
        .keep_child(&context.shared_ips, cluster, std::slice::from_ref(&name), SharedIp::new("", spec), false)
        .await?;
    kept.ok_or_else(|| {
        Problem::new("NameTaken", format!("There is a ControlPlaneVirtualSharedIP {name} that is not this cluster's"))
    })
}

/// Creates or updates a Secret of `owner`'s, from what it holds now.
pub async fn keep_secret(
    context: &Context,
    owner: &(impl Resource<DynamicType = ()> + Sync),
    name: String,
    make: impl FnOnce(Option<&Values>) -> Result<Data>,
) -> Result<Values> {
    let earlier = context.secrets.get(&owner.namespace().unwrap_or_default(), &name).await?.map(Values);
    if earlier.as_ref().is_some_and(|it| !is_owned_by(&*it.0, owner)) {
        return Err(Problem::new("NameTaken", format!("There is a Secret {name} that is not this cluster's")));
    }
    let data = Some(make(earlier.as_ref())?.into_iter().map(|(key, text)| (key, ByteString(text.into()))).collect());
    Ok(Values(match earlier {
        Some(Values(earlier)) if earlier.data == data => earlier,
        Some(Values(earlier)) => context.secrets.patch(&earlier.metadata, json!({"data": data})).await?.into(),
        None => {
            let metadata = ObjectMeta { name: Some(name), namespace: owner.namespace(), ..ObjectMeta::default() };
            let secret =
                Secret { metadata: context.runtime.scope.child_of(owner, metadata), data, ..Secret::default() };
            context.secrets.create(&secret).await?.into()
        }
    }))
}

/// A Secret that is there already is used as it is, so that a cluster can be given its keys, or get them back.
pub async fn keep_pki(context: &Context, cluster: &KubernetesCluster, is_in_use: bool) -> Result<Values> {
    let name = format!("{}-pki", cluster.name_any());
    match context.secret(&cluster.namespace().unwrap_or_default(), &name).await {
        Err(Problem { reason: Some("SecretNotFound"), .. }) if !is_in_use => {
            keep_secret(context, cluster, name, |_| pki::generate()).await
        }
        found => found,
    }
}

impl Pass<'_> {
    /// Keeps the Secrets `NAME-kubeconfig` and `NAME-etcd`. Returns a client of the one, and the other.
    pub(super) async fn keep_logins(&self) -> Result<(Workload, Values)> {
        let (context, name) = (self.context, self.kubeadm.name);
        let kubeconfig = |earlier: Option<&Values>| {
            let mut data = pki::client(&self.pki, "ca", earlier)?;
            let encoded = |key: &str| ByteString(data[key].clone().into());
            let config = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": name,
                "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
                "clusters": [{"name": name, "cluster": {"server": format!("https://{}:{API_PORT}", self.kubeadm.address), "certificate-authority-data": encoded("ca.crt")}}],
                "users": [{"name": name, "user": {"client-certificate-data": encoded("tls.crt"), "client-key-data": encoded("tls.key")}}],
            });
            data.insert("kubeconfig".into(), format!("{config:#}\n"));
            Ok(data)
        };
        let etcd = |earlier: Option<&Values>| {
            let endpoints: Vec<_> = masters(&self.machines).map(|address| etcd_url(address)).collect();
            let mut data = pki::client(&self.pki, "etcd-ca", earlier)?;
            data.insert("endpoints".into(), endpoints.join(",") + "\n");
            Ok(data)
        };
        let kubeconfig =
            keep_secret(context, self.cluster, format!("{name}-kubeconfig"), kubeconfig).await?.get("kubeconfig")?;
        let client = context
            .runtime
            .remote_client(kubeconfig.as_bytes(), context.limits.egress)
            .await
            .map_err(|it| invalid(it.to_string()))?;
        Ok((Workload(client), keep_secret(context, self.cluster, format!("{name}-etcd"), etcd).await?))
    }
}
