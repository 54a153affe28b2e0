//! Rook's objects, and what a monitor needs from them.

use std::sync::Arc;

use drover_api::ceph::RemoteArbiter;
use drover_api::ceph::arbiter::ALLOWED_NAMESPACES_ANNOTATION;
use drover_runtime::{Cache, Object, Runtime, Secrets, key_in, secret_value};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::Config;
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ceph_files;
use crate::error::Error;

const KEYRING: &str = "rook-ceph-mons-keyring";
const PEERS: &str = "rook-ceph-config";
pub const SECRETS: [&str; 2] = [KEYRING, PEERS];
const OVERRIDES: &str = "rook-config-override";

/// Only the parts that we read.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "ceph.rook.io", version = "v1", kind = "CephCluster", namespaced, schema = "disabled")]
#[kube(status = "CephClusterStatus")]
pub struct CephClusterSpec {
    #[serde(default)]
    pub mon: Mon,
    #[serde(default)]
    external: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mon {
    pub count: usize,
    #[serde(rename = "externalMonIDs")]
    pub external_ids: Vec<String>,
    stretch_cluster: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CephClusterStatus {
    phase: String,
}

impl CephCluster {
    pub fn phase(&self) -> &str {
        self.status.as_ref().map_or("", |status| &status.phase)
    }

    fn allowed_namespaces(&self) -> impl Iterator<Item = &str> {
        self.annotations()
            .get(ALLOWED_NAMESPACES_ANNOTATION)
            .into_iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
    }

    fn allows(&self, namespace: &str) -> bool {
        self.allowed_namespaces().chain(self.metadata.namespace.as_deref()).any(|it| it.eq_ignore_ascii_case(namespace))
    }

    /// The setting under which Rook ignores `externalMonIDs`, if it has one.
    fn unsupported_mode(&self) -> Option<&'static str> {
        if self.spec.external["enable"] == true {
            return Some("spec.external.enable");
        }
        let zones = self.spec.mon.stretch_cluster["zones"].as_array();
        zones.is_some_and(|zones| !zones.is_empty()).then_some("spec.mon.stretchCluster")
    }
}

/// What a monitor of one Ceph cluster is made from.
pub struct Source {
    pub cluster: Arc<CephCluster>,
    pub image: String,
    pub fsid: String,
    /// The `mon.` key alone.
    pub keyring: String,
    pub mon_host: String,
    pub monitor_names: Vec<String>,
    pub overrides: String,
}

pub struct Rook {
    pub clusters: Cache<CephCluster>,
    monitors: Cache<Deployment>,
    overrides: Cache<ConfigMap>,
}

fn incomplete(what: &str) -> Error {
    Error::blocked("RookIncomplete", format!("Rook has not made {what}"))
}

fn image_and_fsid(deployment: &Deployment) -> Option<(String, String)> {
    let containers = &deployment.spec.as_ref()?.template.spec.as_ref()?.containers;
    let monitor = containers.iter().find(|container| container.name == "mon")?;
    let fsid = monitor.args.iter().flatten().find_map(|argument| argument.strip_prefix("--fsid="))?;
    Some((monitor.image.clone()?, fsid.parse::<uuid::Uuid>().ok()?.to_string()))
}

impl Rook {
    pub async fn watch(runtime: &Runtime) -> Self {
        let (client, namespace) = (&runtime.client, runtime.watched.as_deref());
        let (clusters, monitors, overrides) = tokio::join!(
            Cache::namespaced(client, namespace, Config::default()),
            // A canary only tries out a node.
            Cache::namespaced(client, namespace, Config::default().labels("ceph_daemon_type=mon,mon_canary!=true")),
            Cache::namespaced(client, namespace, Config::default().fields(&format!("metadata.name={OVERRIDES}"))),
        );
        Self { clusters, monitors, overrides }
    }

    /// The namespace of each object that changes.
    pub fn changes(&self) -> impl Stream<Item = String> {
        fn of<K: Object>(cache: &Cache<K>) -> BoxStream<'static, String> {
            cache.changes().map(|object| object.namespace().unwrap_or_default()).boxed()
        }
        stream::select_all([of(&self.clusters), of(&self.monitors), of(&self.overrides)])
    }

    pub fn cluster_of(&self, arbiter: &RemoteArbiter) -> Option<Arc<CephCluster>> {
        self.clusters.get(&key_in(arbiter.ceph_namespace(), &arbiter.spec.ceph_cluster.name))
    }

    /// The CephCluster, if `arbiter` may and can join it.
    fn joinable(&self, arbiter: &RemoteArbiter) -> Result<Arc<CephCluster>, Error> {
        let (namespace, name) = (arbiter.ceph_namespace(), &arbiter.spec.ceph_cluster.name);
        let own = arbiter.namespace().unwrap_or_default();
        let absent = || Error::blocked("CephClusterMissing", format!("There is no CephCluster {namespace}/{name}"));
        let cluster = self.cluster_of(arbiter).ok_or_else(absent)?;
        if !cluster.allows(&own) {
            // The reader will paste this into a shell.
            let is_name =
                |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
            let list = cluster.allowed_namespaces().filter(is_name).chain([&*own]).collect::<Vec<_>>().join(",");
            let message = format!(
                "An arbiter is given the key to all of Ceph, so the owner of CephCluster {namespace}/{name} must allow \
                 it: kubectl --namespace {namespace} annotate --overwrite cephcluster {name} \
                 {ALLOWED_NAMESPACES_ANNOTATION}={list}"
            );
            return Err(Error::blocked("NotAllowed", message));
        }
        if let Some(setting) = cluster.unsupported_mode() {
            let message = format!(
                "CephCluster {namespace}/{name} sets {setting}, under which Rook ignores externalMonIDs and would not \
                 keep this monitor. An arbiter needs a cluster in Rook's normal mode"
            );
            return Err(Error::blocked("UnsupportedMode", message));
        }
        Ok(cluster)
    }

    pub async fn source(&self, arbiter: &RemoteArbiter, secrets: &Secrets) -> Result<Source, Error> {
        let (cluster, namespace) = (self.joinable(arbiter)?, arbiter.ceph_namespace());
        let mut monitors = self.monitors.filter(|monitor| {
            monitor.metadata.namespace == cluster.metadata.namespace
                && monitor.labels().get("app.kubernetes.io/part-of") == cluster.metadata.name.as_ref()
        });
        monitors.sort_by_key(|monitor| monitor.name_any());
        let found = monitors.iter().find_map(|monitor| image_and_fsid(monitor));
        let (image, fsid) = found.ok_or_else(|| incomplete(&format!("a monitor's Deployment in {namespace}")))?;

        let text = async |name: &str, key: &str| {
            let secret = secrets.get(namespace, name).await?;
            let value = secret.as_ref().and_then(|secret| secret_value(secret, key)).map(String::from_utf8_lossy);
            value.map(String::from).ok_or_else(|| incomplete(&format!("the key {key} of Secret {namespace}/{name}")))
        };
        let keyring = ceph_files::monitor_keyring(&text(KEYRING, "keyring").await?);
        let overrides = self.overrides.get(&key_in(namespace, OVERRIDES));
        Ok(Source {
            image,
            fsid,
            keyring: keyring.ok_or_else(|| incomplete(&format!("a key for mon. in Secret {namespace}/{KEYRING}")))?,
            mon_host: text(PEERS, "mon_host").await?.split_whitespace().collect::<Vec<_>>().join(" "),
            monitor_names: text(PEERS, "mon_initial_members")
                .await?
                .split(',')
                .map(|name| name.trim().into())
                .collect(),
            overrides: overrides.and_then(|found| found.data.as_ref()?.get("config").cloned()).unwrap_or_default(),
            cluster,
        })
    }
}
