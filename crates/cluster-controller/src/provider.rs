//! The KubernetesProvider reconciler, and what a provider's spec means.

use std::fmt;
use std::sync::Arc;

use drover_api::clusters::provider::{KubernetesProviderSpec, Manifest};
use drover_api::clusters::{KubernetesCluster, KubernetesProvider};
use drover_api::condition::Finding;
use drover_api::machines::{READY, RESOURCE_READY, ReadyStatus};
use drover_runtime::{Next, Problem, Reconciler};
use ipnet::Ipv4Net;
use kube::ResourceExt;

use crate::context::{Context, Result, invalid};

/// The first in which a node can join etcd as a learner, and so cannot cost it its quorum.
const OLDEST_MINOR: u32 = 27;

/// Of Kubernetes 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub fn parse(text: &str) -> Result<Self> {
        let parts = text.trim_start_matches('v').strip_prefix("1.").and_then(|rest| rest.split_once('.'));
        let version =
            parts.and_then(|(minor, patch)| Some(Self { minor: minor.parse().ok()?, patch: patch.parse().ok()? }));
        version
            .filter(|it| it.minor >= OLDEST_MINOR)
            .ok_or_else(|| invalid(format!("{text} is not a version from 1.{OLDEST_MINOR}.0 on")))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "1.{}.{}", self.minor, self.patch)
    }
}

pub fn version(spec: &KubernetesProviderSpec) -> &str {
    spec.cluster.version.as_ref().unwrap_or(&spec.version)
}

/// The pods' and the Services'.
pub fn ranges(spec: &KubernetesProviderSpec) -> [&str; 2] {
    [
        spec.network.pod_cidr.as_deref().unwrap_or("10.244.0.0/16"),
        spec.network.service_cidr.as_deref().unwrap_or("10.96.0.0/12"),
    ]
}

/// In the order in which they are applied.
pub fn chosen_manifests(spec: &KubernetesProviderSpec) -> Result<Vec<&Manifest>> {
    let ingress = spec
        .addons
        .ingress_controller
        .as_ref()
        .filter(|it| it.enabled)
        .map(|it| it.type_.as_deref().unwrap_or("ingress"));
    let storage = spec.addons.storage.as_ref().filter(|it| it.enabled).map(|_| "storage");
    let find = |name| {
        let found = spec.manifests.iter().find(|manifest| manifest.name == name);
        found.ok_or_else(|| {
            invalid(format!("The provider's manifests lack {name}; add one with a configMap, or a url and sha256"))
        })
    };
    let chosen = [spec.network.cni.as_deref(), storage, ingress].into_iter().flatten().map(find);
    chosen.chain(spec.manifests.iter().filter(|manifest| manifest.always).map(Ok)).collect()
}

pub fn validate(spec: &KubernetesProviderSpec) -> Result<()> {
    Version::parse(version(spec))?;
    if spec.cluster.api_server.admission_plugins.iter().any(|it| it == "PodSecurityPolicy") {
        return Err(invalid(
            "PodSecurityPolicy was removed in 1.25, and an API server with it does not start; use PodSecurity",
        ));
    }
    let [pods, services] =
        ranges(spec).map(|text| text.parse::<Ipv4Net>().map_err(|_| invalid(format!("{text} is not a CIDR"))));
    let (pods, services) = (pods?, services?);
    // Each node gets a /24, and kubeadm refuses the rest.
    if pods.contains(&services)
        || services.contains(&pods)
        || !(8..=23).contains(&pods.prefix_len())
        || !(12..=28).contains(&services.prefix_len())
    {
        return Err(invalid("podCIDR must be a /8 to /23 and serviceCIDR a /12 to /28, and they must not overlap"));
    }
    chosen_manifests(spec).map(drop)
}

fn is_operators(context: &Context, provider: &KubernetesProvider) -> bool {
    let mut places = context.limits.provider_namespace.iter().chain([&context.runtime.namespace]);
    places.any(|place| provider.metadata.namespace.as_ref() == Some(place))
}

/// The one whose key is `pinned`, or else the one that the cluster's spec means.
pub fn of(context: &Context, cluster: &KubernetesCluster, pinned: Option<&String>) -> Result<Arc<KubernetesProvider>> {
    let (namespace, data) = (cluster.namespace().unwrap_or_default(), &cluster.spec.data);
    let mut usable = context.providers.filter(|it| {
        pinned.is_none_or(|name| *name == drover_runtime::key(it))
            && (it.metadata.namespace == cluster.metadata.namespace
                || it.spec.allowed_namespaces.iter().any(|it| it == "*" || *it == namespace))
    });
    // Or any tenant could offer a provider to all, and so choose others' images and add-ons.
    usable.retain(|it| it.metadata.namespace == cluster.metadata.namespace || is_operators(context, it));
    usable.sort_by_key(|it| it.metadata.namespace != cluster.metadata.namespace);
    let named = usable.iter().find(|it| pinned.is_some() || it.metadata.name == data.provider).cloned();
    usable.retain(|it| data.region.is_none() || it.spec.region == data.region);
    named.or_else(|| <[_; 1]>::try_from(usable).ok().map(|[only]| only)).ok_or_else(|| {
        Problem::new("ProviderNotFound", "No KubernetesProvider that this namespace may use has the name in data.provider, or is the only one of the region")
    })
}

pub async fn run(context: &Context) {
    context.runtime.reconcile(&Providers(context), &context.providers, futures::stream::pending()).await;
}

struct Providers<'a>(&'a Context);

impl Reconciler for Providers<'_> {
    type Object = KubernetesProvider;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];

    async fn reconcile(&self, provider: &KubernetesProvider, status: &mut ReadyStatus) -> Result<Next> {
        let is_idle = !provider.spec.allowed_namespaces.is_empty() && !is_operators(self.0, provider);
        let remark = is_idle.then(|| "allowedNamespaces counts only in the operator's namespaces".into());
        status.conditions.set_unsupported(remark.as_slice());
        let ready = Finding::yes(RESOURCE_READY, "Clusters can use it");
        status.conditions.set(READY, validate(&provider.spec).map_or_else(Finding::from, |()| ready));
        Ok(Next::OnChange)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(mut fields: Value) -> KubernetesProviderSpec {
        (fields["type"], fields["version"]) = ("kubeadm".into(), "v1.34.2".into());
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn what_no_cluster_could_start_with_is_refused_by_name() {
        for (fields, words) in [
            (json!({"cluster": {"version": "1.26.9"}}), "from 1.27.0 on"),
            (json!({"cluster": {"apiServer": {"admissionPlugins": ["PodSecurityPolicy"]}}}), "use PodSecurity"),
            (json!({"network": {"podCIDR": "10.0.0.0/8", "serviceCIDR": "10.1.0.0/16"}}), "must not overlap"),
            (json!({"network": {"cni": "calico"}}), "lack calico"),
        ] {
            assert!(validate(&spec(fields)).unwrap_err().message.contains(words), "{words}");
        }
    }

    #[test]
    fn the_network_comes_first_and_only_chosen_manifests_follow() {
        let manifests = ["nginx", "idle", "storage", "calico"].map(|name| json!({"name": name, "configMap": name}));
        let addons = json!({"ingressController": {"enabled": true, "type": "nginx"}, "storage": {"enabled": true}});
        let spec = spec(json!({"network": {"cni": "calico"}, "addons": addons, "manifests": manifests}));
        let chosen: Vec<_> = chosen_manifests(&spec).unwrap().iter().map(|it| &it.name).collect();
        assert_eq!(chosen, ["calico", "storage", "nginx"]);
    }
}
