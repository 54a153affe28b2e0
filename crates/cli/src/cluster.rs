//! The connection to Kubernetes, with kubectl's usual flags.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use drover_api::kvm::{Eviction, Hypervisor, Migration};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::{ListParams, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// How long a new object may go without a status before the user is told to look at the controller.
pub const FIRST_ANSWER: Duration = Duration::from_secs(90);
pub const NO_ANSWER: &str = "the eviction controller has not answered; is it running?";

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// The kubeconfig file to use.
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use.
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig cluster to use.
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig user to use.
    #[arg(long, global = true)]
    user: Option<String>,
    /// The address of the API server.
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<String>,
    /// A bearer token for the API server.
    #[arg(long, global = true)]
    token: Option<String>,
    /// A user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// A group to impersonate. Can be repeated.
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
}

pub struct Cluster {
    pub client: Client,
    /// As the kubeconfig has it.
    pub name: Option<String>,
    pub hypervisors: Api<Hypervisor>,
    pub evictions: Api<Eviction>,
    pub migrations: Api<Migration>,
}

impl Cluster {
    pub async fn connect(flags: ClusterFlags) -> anyhow::Result<Self> {
        let is_default = flags.context.is_none() && flags.cluster.is_none() && flags.user.is_none();
        let mut options = KubeConfigOptions::default();
        (options.context, options.cluster, options.user) = (flags.context, flags.cluster, flags.user);
        let file = flags.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from).ok();
        let name = options.cluster.clone().or_else(|| {
            let file = file?;
            let wanted = options.context.clone().or(file.current_context)?;
            Some(file.contexts.into_iter().find(|context| context.name == wanted)?.context?.cluster)
        });
        let mut config = match flags.kubeconfig {
            Some(file) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            None if is_default => Config::infer().await?,
            None => Config::from_kubeconfig(&options).await?,
        };
        if let Some(server) = flags.server {
            config.cluster_url = server.parse().context("--server is not a URL")?;
        }
        config.auth_info.token = flags.token.map(Into::into).or(config.auth_info.token);
        config.auth_info.impersonate = flags.impersonate.or(config.auth_info.impersonate);
        config.auth_info.impersonate_groups =
            Some(flags.as_group).filter(|groups| !groups.is_empty()).or(config.auth_info.impersonate_groups);
        let client = Client::try_from(config)?;
        Ok(Self {
            hypervisors: Api::all(client.clone()),
            evictions: Api::all(client.clone()),
            migrations: Api::all(client.clone()),
            client,
            name,
        })
    }

    /// The hosts that are named, or else all that match `labels`.
    pub async fn select(&self, hosts: &[String], labels: Option<&str>) -> anyhow::Result<Vec<Hypervisor>> {
        if hosts.is_empty() {
            return Ok(self.hypervisors.list(&ListParams::default().labels(labels.unwrap_or_default())).await?.items);
        }
        futures::future::try_join_all(hosts.iter().map(|host| self.hypervisor(host))).await
    }

    pub async fn edit(&self, host: &str, spec: &Value) -> anyhow::Result<Hypervisor> {
        Ok(self.hypervisors.patch(host, &PatchParams::default(), &Patch::Merge(json!({"spec": spec}))).await?)
    }

    pub async fn hypervisor(&self, host: &str) -> anyhow::Result<Hypervisor> {
        let is_a_name =
            !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        let found = if is_a_name { self.hypervisors.get_opt(host).await? } else { None };
        found.ok_or_else(|| anyhow!("there is no Hypervisor {host:?}; `kubectl drover status` lists them"))
    }
}

/// The labels that hand an object to the same installation of the controllers as `hypervisor`.
pub fn instance_labels(hypervisor: &Hypervisor) -> BTreeMap<String, String> {
    let mut labels = hypervisor.labels().clone();
    labels.retain(|key, _| key.ends_with("/controller-instance"));
    labels
}

/// Each version of one object, and `None` once it is gone. Rides out an outage of the API server.
pub fn follow<K>(api: &Api<K>, name: &str) -> BoxStream<'static, anyhow::Result<Option<K>>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    patiently(watcher::watch_object(api.clone(), name).default_backoff())
}

/// Skips a watch's errors, except those that retrying cannot cure.
pub fn patiently<T: Send + 'static>(
    watch: impl futures::Stream<Item = watcher::Result<T>> + Send + 'static,
) -> BoxStream<'static, anyhow::Result<T>> {
    let is_lasting = |error: &watcher::Error| matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) | watcher::Error::WatchStartFailed(kube::Error::Api(status)) if status.code == 403);
    watch.filter(move |item| std::future::ready(item.as_ref().err().is_none_or(is_lasting))).err_into().boxed()
}

/// The API server's own words if it refused, and otherwise the causes without their repeats.
pub fn explain(error: &anyhow::Error) -> String {
    match error.chain().find_map(|cause| cause.downcast_ref()) {
        Some(kube::Error::Api(status))
            if status.code == 404 && status.details.as_ref().is_none_or(|it| it.name.is_empty()) =>
        {
            format!("{}; is Drover installed in this cluster?", status.message.trim())
        }
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => error
            .chain()
            .map(ToString::to_string)
            .reduce(|all, cause| if all.contains(&cause) { all } else { format!("{all}: {cause}") })
            .unwrap_or_default(),
    }
}
