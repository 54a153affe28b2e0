//! A cluster with KubeVirt, and the watch that tells when a VM there changes.

use std::time::Duration;

use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use drover_rpc::root_cause;
use drover_runtime::Problem;
use futures::StreamExt;
use futures::channel::mpsc::UnboundedSender;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::task::JoinSet;

use super::manifests::MACHINE_ANNOTATION;
use crate::context::Result;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Site {
    pub client: Client,
    /// Of the Secret that it was made from.
    pub version: Option<String>,
    /// Ends with the site.
    _watch: JoinSet<()>,
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("kubevirt.io", "v1", kind))
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(kube::Error::Api(status).into()),
        Ok(Err(kube::Error::Api(status))) => {
            Err(Problem::new("ProviderRefused", format!("KubeVirt's cluster: {}", status.message.trim())))
        }
        Ok(Err(error)) => {
            Err(Problem::new("ProviderUnavailable", format!("Cannot reach KubeVirt's cluster: {}", root_cause(&error))))
        }
        Err(_) => Err(Problem::new("ProviderUnavailable", "KubeVirt's cluster does not answer")),
    }
}

impl Site {
    /// `news` gets the key of each Machine whose VM changes.
    pub fn new(client: Client, version: Option<String>, news: UnboundedSender<String>) -> Self {
        let ours = watcher::Config::default().labels(&format!("{MANAGED_BY_LABEL}={MANAGED_BY}"));
        let all = Api::<DynamicObject>::all_with(client.clone(), &resource("VirtualMachine"));
        let mut watch = JoinSet::new();
        watch.spawn(watcher(all, ours).default_backoff().touched_objects().for_each(move |vm| {
            _ = vm
                .ok()
                .and_then(|vm| vm.annotations().get(MACHINE_ANNOTATION).cloned())
                .map(|machine| news.unbounded_send(machine));
            std::future::ready(())
        }));
        Self { client, version, _watch: watch }
    }

    pub fn api(&self, kind: &str, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, &resource(kind))
    }

    /// `None` only if the API server says so of this very object. A proxy's 404, or a kind that is gone, is an error.
    pub async fn get(&self, kind: &str, namespace: &str, name: &str) -> Result<Option<DynamicObject>> {
        let get = async {
            match self.api(kind, namespace).get(name).await {
                Err(kube::Error::Api(status))
                    if status.code == 404 && status.details.as_ref().is_some_and(|it| it.name == name) =>
                {
                    Ok(None)
                }
                found => found.map(Some),
            }
        };
        call(get).await
    }
}
