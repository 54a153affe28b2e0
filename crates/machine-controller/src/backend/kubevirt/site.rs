//! A cluster with KubeVirt, and the watch that tells when a VM there changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use drover_runtime::{Problem, innermost};
use futures::StreamExt;
use futures::channel::mpsc::UnboundedSender;
use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::manifests::{ID_LABEL, MACHINE_ANNOTATION, SET_ASIDE_LABEL};
use crate::context::Result;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// Longer than a watch waits before it tries again.
const FAILURE_KEPT: Duration = Duration::from_mins(1);
pub const VM: &str = "VirtualMachine";
pub const INSTANCE: &str = "VirtualMachineInstance";

/// What a site is made from.
#[derive(PartialEq)]
pub struct Version {
    /// Of the Secret.
    pub login: Option<String>,
    /// Without one, all are watched.
    pub namespace: Option<String>,
}

pub struct Site {
    pub client: Client,
    pub version: Version,
    vms: Api<DynamicObject>,
    failure: Arc<Mutex<Option<(Instant, String)>>>,
    /// Ends with the site.
    _watch: JoinSet<()>,
}

/// The key of a VM's Machine.
pub fn machine_of(vm: &DynamicObject) -> Option<&String> {
    vm.annotations().get(MACHINE_ANNOTATION)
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
            Err(Problem::new("ProviderUnavailable", format!("Cannot reach KubeVirt's cluster: {}", innermost(&error))))
        }
        Err(_) => Err(Problem::new("ProviderUnavailable", "KubeVirt's cluster does not answer")),
    }
}

impl Site {
    /// `news` gets the key of each Machine whose VM changes.
    pub fn new(client: Client, version: Version, news: UnboundedSender<String>) -> Self {
        let (ours, vm) =
            (watcher::Config::default().labels(&format!("{MANAGED_BY_LABEL}={MANAGED_BY}")), &resource(VM));
        let vms = match &version.namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, vm),
            None => Api::all_with(client.clone(), vm),
        };
        let (mut watch, failure) = (JoinSet::new(), Arc::new(Mutex::new(None)));
        let noted = failure.clone();
        watch.spawn(watcher(vms.clone(), ours).default_backoff().touched_objects().for_each(move |vm| {
            match vm {
                Ok(vm) => _ = machine_of(&vm).map(|machine| news.unbounded_send(machine.clone())),
                Err(error) => *noted.lock() = Some((Instant::now(), innermost(&error))),
            }
            std::future::ready(())
        }));
        Self { client, version, vms, failure, _watch: watch }
    }

    /// Why its watch does not work, if it does not.
    pub fn trouble(&self) -> Option<String> {
        let failure =
            self.failure.lock().clone().filter(|(at, why)| at.elapsed() < FAILURE_KEPT && why.contains("forbidden"));
        failure.map(|(_, why)| format!("Cannot watch VirtualMachines: {why}"))
    }

    /// Each VM that is set aside, and since when.
    pub async fn set_aside(&self) -> Result<Vec<(DynamicObject, Timestamp)>> {
        let marked =
            ListParams::default().labels(&format!("{MANAGED_BY_LABEL}={MANAGED_BY},{ID_LABEL},{SET_ASIDE_LABEL}"));
        let since = |vm: DynamicObject| {
            let at = Timestamp::from_second(vm.labels().get(SET_ASIDE_LABEL)?.parse().ok()?).ok()?;
            (vm.data["spec"]["runStrategy"] == "Halted" && vm.metadata.deletion_timestamp.is_none()).then_some((vm, at))
        };
        Ok(call(self.vms.list(&marked)).await?.into_iter().filter_map(since).collect())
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
