//! A working connection to a remote namespace, and the monitors' objects in it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_runtime::{Cache, Object};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Service};
use kube::runtime::watcher;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::broadcast;
use tokio::task::JoinSet;

use crate::error::Error;
use crate::manifests::{MONITOR_LABEL, digest};
use crate::wake::News;

/// All that a connection is made from.
#[derive(PartialEq)]
pub struct Access {
    pub kubeconfig: Vec<u8>,
    pub namespace: String,
    pub timeout: Duration,
}

pub struct Site {
    pub access: Access,
    pub client: Client,
    pub deployments: Cache<Deployment>,
    pub services: Cache<Service>,
    pub secrets: Cache<Secret>,
    pub config_maps: Cache<ConfigMap>,
    pub pods: Cache<Pod>,
    /// By UID.
    applied: Mutex<HashMap<Option<String>, Applied>>,
    _relay: JoinSet<()>,
}

/// The digest of a manifest, and the version of the object that it gave.
type Applied = (String, Option<String>);

fn monitor_of(object: &impl ResourceExt) -> &str {
    object.labels().get(MONITOR_LABEL).map_or("", String::as_str)
}

fn changes<K: Object>(cache: &Cache<K>) -> BoxStream<'static, News> {
    cache.changes().map(|object| News::Monitor(monitor_of(&*object).into())).boxed()
}

/// Changes with every edit, but not with a Deployment's status.
fn version(object: &impl ResourceExt) -> Option<String> {
    object.meta().generation.map(|generation| generation.to_string()).or_else(|| object.resource_version())
}

impl Access {
    /// A remote call, under this site's deadline.
    pub async fn call<T>(&self, doing: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
        let late = |_| Error::blocked("Unreachable", format!("Cannot {doing}: no answer in {:?}", self.timeout));
        tokio::time::timeout(self.timeout, call).await.map_err(late)?.map_err(|error| Error::remote(doing, error))
    }
}

impl Site {
    pub async fn open(access: Access, client: Client, news: broadcast::Sender<News>) -> Result<Self, Error> {
        async fn watch<K>(client: &Client, access: &Access) -> Cache<K>
        where
            K: Object + kube::Resource<Scope = kube::core::NamespaceResourceScope>,
        {
            Cache::namespaced(client, Some(&access.namespace), watcher::Config::default().labels(MONITOR_LABEL)).await
        }
        let (c, a) = (&client, &access);
        let lists = async { Ok(tokio::join!(watch(c, a), watch(c, a), watch(c, a), watch(c, a), watch(c, a))) };
        let (deployments, services, secrets, config_maps, pods) =
            Box::pin(access.call("list objects at the remote site", lists)).await?;

        let all = [changes(&deployments), changes(&services), changes(&secrets), changes(&config_maps), changes(&pods)];
        let mut relay = JoinSet::new();
        relay.spawn(stream::select_all(all).map(move |change| _ = news.send(change)).collect());
        let applied = Mutex::default();
        Ok(Self { access, client, deployments, services, secrets, config_maps, pods, applied, _relay: relay })
    }

    /// Applies `manifest`, unless neither it nor the object has changed since the last time.
    pub async fn ensure<K: Object>(&self, cache: &Cache<K>, manifest: &Value) -> Result<Arc<K>, Error> {
        let (name, wanted) = (manifest["metadata"]["name"].as_str().unwrap_or_default(), digest(manifest));
        let is_current =
            |found: &Arc<K>| self.applied.lock().get(&found.uid()) == Some(&(wanted.clone(), version(&**found)));
        if let Some(found) = cache.get(name).filter(is_current) {
            return Ok(found);
        }
        let doing = format!("write {} {name} at the remote site", K::kind(&()));
        let written = self.access.call(&doing, Box::pin(cache.apply(manifest))).await?;
        self.applied.lock().insert(written.uid(), (wanted, version(&written)));
        Ok(written.into())
    }

    pub async fn delete<K: Object>(&self, cache: &Cache<K>, name: &str) -> Result<(), Error> {
        let Some(object) = cache.get(name) else { return Ok(()) };
        self.applied.lock().remove(&object.uid());
        self.access.call(&format!("delete {} {name} at the remote site", K::kind(&())), cache.delete(&object)).await
    }

    pub fn pods_of(&self, monitor: &str) -> Vec<Arc<Pod>> {
        self.pods.filter(|pod| monitor_of(pod) == monitor)
    }
}
