//! What the reconcilers share.

use std::path::PathBuf;
use std::sync::Arc;

use drover_api::clusters::{EtcdBackup, KubernetesCluster, KubernetesProvider, SharedIp, VitiStack};
use drover_api::machines::{Machine, MachineClass, NetworkConfiguration, NetworkNamespace};
use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use drover_runtime::{Cache, Egress, Namespaces, Problem, Runtime, Secrets, Settings, secret_value};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher;

use crate::cluster::autoscale::Thresholds;

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// What the operator lets tenants use.
#[derive(clap::Args)]
pub struct Limits {
    /// A range that shared addresses come from. Can be repeated.
    #[arg(long, value_name = "CIDR")]
    pub shared_ip_range: Vec<Ipv4Net>,
    /// A range that shared addresses may lead to, such as the Machines' networks. Can be repeated.
    #[arg(long, value_name = "CIDR")]
    pub member_range: Vec<Ipv4Net>,
    /// A namespace whose KubernetesProviders other namespaces may use, besides the controller's own. Can be repeated.
    #[arg(long, value_name = "NAMESPACE")]
    pub provider_namespace: Vec<String>,
    /// The folder for local backups. Each namespace gets its own in it.
    #[arg(long, value_name = "FOLDER")]
    pub backup_root: Option<PathBuf>,
    #[command(flatten)]
    pub egress: Egress,
}

pub struct Context {
    pub runtime: Runtime,
    pub limits: Limits,
    pub settings: Arc<Settings<Thresholds>>,
    pub secrets: Secrets,
    pub backups: Cache<EtcdBackup>,
    pub shared_ips: Cache<SharedIp>,
    pub providers: Cache<KubernetesProvider>,
    pub clusters: Cache<KubernetesCluster>,
    pub stacks: Cache<VitiStack>,
    pub machines: Cache<Machine>,
    pub classes: Cache<MachineClass>,
    pub networks: Cache<NetworkConfiguration>,
    pub segments: Cache<NetworkNamespace>,
    /// Only ours.
    pub services: Cache<Service>,
    pub slices: Cache<EndpointSlice>,
}

impl Context {
    pub async fn fill(runtime: Runtime, namespaces: &Arc<Namespaces>, limits: Limits) -> Self {
        let (client, ours) =
            (&runtime.client, watcher::Config::default().labels(&format!("{MANAGED_BY_LABEL}={MANAGED_BY}")));
        let (backups, shared_ips, providers, clusters, stacks, machines, networks, segments) = tokio::join!(
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
        );
        let (classes, services, slices, settings) = tokio::join!(
            Cache::cluster(client, runtime.scope.watch(), |_| {}),
            Cache::namespaced(client, None, ours.clone()),
            Cache::namespaced(client, None, ours),
            Settings::watch(&runtime, Some(namespaces)),
        );
        let secrets = Secrets::new(&runtime);
        Self {
            runtime,
            limits,
            settings,
            secrets,
            backups,
            shared_ips,
            providers,
            clusters,
            stacks,
            machines,
            classes,
            networks,
            segments,
            services,
            slices,
        }
    }

    pub async fn secret(&self, namespace: &str, name: &str) -> Result<Values> {
        let secret = self.secrets.get(namespace, name).await?;
        secret.map(Values).ok_or_else(|| Problem::new("SecretNotFound", format!("There is no Secret {name}")))
    }
}

/// A Secret's values as text, without the blanks that editors and `echo` put around them.
pub struct Values(pub Arc<Secret>);

impl Values {
    pub fn optional(&self, key: &str) -> Option<String> {
        secret_value(&self.0, key)
            .map(|bytes| String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').trim().to_owned())
    }

    pub fn get(&self, key: &str) -> Result<String> {
        let name = self.0.metadata.name.as_deref().unwrap_or_default();
        self.optional(key).ok_or_else(|| Problem::new("SecretNotFound", format!("The Secret {name} has no {key}")))
    }
}

pub fn invalid(message: impl Into<String>) -> Problem {
    Problem::new("Invalid", message)
}
