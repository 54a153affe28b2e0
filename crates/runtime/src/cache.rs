//! A watched collection of objects that also reflects our own writes at once.
//!
//! Without that, a planner that has just created a Migration could run again before the watch reports it,
//! and create another.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use drover_api::naming::MANAGED_BY;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::{DeserializeGuard, NamespaceResourceScope};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tracing::warn;

use crate::Namespaces;

const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// Each one in flight is a connection, and a thousand objects may change together.
const WRITES_AT_ONCE: usize = 16;
/// kube's own back-off grows to half a minute, which a drain would spend idle after every outage.
const WATCH_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Another project's CRD may never be installed.
const MISSING_KIND_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Small pages keep the memory that a list needs close to what the cache needs anyway.
const PAGE_SIZE: u32 = 50;

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static> Object
    for K
{
}

#[derive(Clone)]
pub struct Cache<K: Object> {
    api: Api<K>,
    /// Narrows `api` to an object's own namespace.
    narrow: fn(Client, &str) -> Api<K>,
    /// Set for a kind that namespace scoping applies to.
    pub(crate) namespaces: Option<Arc<Namespaces>>,
    writes: Arc<Semaphore>,
    store: Store<K>,
    inner: Arc<Mutex<Inner<K>>>,
    /// Ends with the last clone.
    _watch: Arc<JoinSet<()>>,
}

struct Inner<K: Object> {
    writer: Writer<K>,
    store: Store<K>,
    trim: fn(&mut K),
    /// The newest resource version that the watch has delivered.
    watched: u64,
    subscribers: Vec<UnboundedSender<Arc<K>>>,
}

/// How an object is named to a cache or a reconciler: `namespace/name`, or only the name if it has no namespace.
pub fn key(object: &impl Resource) -> String {
    object
        .meta()
        .namespace
        .as_ref()
        .map_or_else(|| object.name_any(), |namespace| key_in(namespace, &object.name_any()))
}

pub fn key_in(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

/// Watches for ever. An outage is logged and ridden out, and a kind that is not installed has no objects.
pub(crate) fn events<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static>(
    api: Api<K>,
    config: watcher::Config,
) -> BoxStream<'static, Event<K>> {
    let url = api.resource_url().to_owned();
    let survive = move |event: watcher::Result<Event<K>>| {
        let (events, pause) = match event {
            Ok(event) => return stream::iter([event]).left_stream(),
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => {
                (vec![Event::Init, Event::InitDone], MISSING_KIND_RETRY_INTERVAL)
            }
            Err(error) => {
                warn!(url, %error, "cannot watch; will retry");
                (Vec::new(), WATCH_RETRY_INTERVAL)
            }
        };
        stream::iter(events).chain(stream::once(sleep(pause)).filter_map(async |()| None)).right_stream()
    };
    watcher::watcher(api, config.page_size(PAGE_SIZE)).flat_map(survive).boxed()
}

fn version(object: &impl Resource) -> u64 {
    object.meta().resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

impl<K: Object> Inner<K> {
    fn new(trim: fn(&mut K)) -> Self {
        let writer = Writer::default();
        Self { store: writer.as_reader(), writer, trim, watched: 0, subscribers: Vec::new() }
    }

    fn trimmed(&self, mut object: K) -> K {
        object.meta_mut().managed_fields = None;
        (self.trim)(&mut object);
        object
    }

    fn notify(&mut self, object: &Arc<K>) {
        self.subscribers.retain(|subscriber| subscriber.send(object.clone()).is_ok());
    }

    fn put(&mut self, object: K) {
        let key = ObjectRef::from_obj(&object);
        if self.store.get(&key).is_none_or(|cached| version(&*cached) < version(&object)) {
            self.writer.apply_watcher_event(&Event::Apply(self.trimmed(object)));
            self.store.get(&key).inspect(|object| self.notify(object));
        }
    }

    /// If the watch is past this write, it may also have seen the object deleted.
    fn wrote(&mut self, object: K) {
        if version(&object) > self.watched {
            self.put(object);
        }
    }

    fn watched(&mut self, event: Event<K>) {
        if let Event::Apply(object) | Event::Delete(object) = &event {
            self.watched = version(object);
        }
        match event {
            Event::Apply(object) => self.put(object),
            Event::Delete(object) => {
                self.writer.apply_watcher_event(&Event::Delete(object.clone()));
                self.notify(&Arc::new(object));
            }
            Event::Init => self.writer.apply_watcher_event(&event),
            Event::InitApply(object) => self.writer.apply_watcher_event(&Event::InitApply(self.trimmed(object))),
            Event::InitDone => {
                // Those from before the list are announced too, because some may have been deleted.
                let before = self.store.state();
                self.writer.apply_watcher_event(&event);
                before.iter().chain(&self.store.state()).for_each(|object| self.notify(object));
            }
        }
    }
}

/// Drops an object that does not fit its type, so that it cannot stall the others.
fn readable<K: Object>(event: Event<DeserializeGuard<K>>) -> Option<Event<K>> {
    let read = |guarded: DeserializeGuard<K>| {
        let complain = |invalid: &kube::core::error_boundary::InvalidObject| {
            warn!(
                kind = &*K::kind(&()),
                name = invalid.metadata.name,
                error = invalid.error,
                "ignoring an unreadable object"
            );
        };
        guarded.0.inspect_err(complain).ok()
    };
    match event {
        Event::Apply(object) => read(object).map(Event::Apply),
        Event::Delete(object) => read(object).map(Event::Delete),
        Event::InitApply(object) => read(object).map(Event::InitApply),
        Event::Init => Some(Event::Init),
        Event::InitDone => Some(Event::InitDone),
    }
}

impl<K: Object> Cache<K> {
    /// Watches a cluster-scoped kind, and waits for the first list. `trim` drops what this program never reads.
    pub async fn cluster(client: &Client, config: watcher::Config, trim: fn(&mut K)) -> Self {
        Self::fill(Api::all(client.clone()), |client, _| Api::all(client), Api::all(client.clone()), config, trim).await
    }

    /// Watches one namespace, or all, and waits for the first list.
    pub async fn namespaced(client: &Client, namespace: Option<&str>, config: watcher::Config) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        Self::fill(api_in(client, namespace), Api::namespaced, api_in(client, namespace), config, |_| {}).await
    }

    async fn fill(
        api: Api<K>,
        narrow: fn(Client, &str) -> Api<K>,
        guarded: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        trim: fn(&mut K),
    ) -> Self {
        let inner = Inner::new(trim);
        let (store, inner) = (inner.store.clone(), Arc::new(Mutex::new(inner)));
        let (mut watch, fed) = (JoinSet::new(), inner.clone());
        watch.spawn(events(guarded, config).for_each(move |event| {
            if let Some(event) = readable(event) {
                fed.lock().watched(event);
            }
            std::future::ready(())
        }));
        // Fails only if the writer is dropped, and we hold it.
        _ = store.wait_until_ready().await;
        let writes = Semaphore::new(WRITES_AT_ONCE).into();
        Self { api, narrow, namespaces: None, writes, store, inner, _watch: watch.into() }
    }

    pub(crate) fn store(&self) -> Store<K> {
        self.store.clone()
    }

    /// The way around the cache, for the rare read that must be current.
    pub fn api(&self, namespace: Option<&str>) -> Api<K> {
        namespace.map_or_else(|| self.api.clone(), |namespace| (self.narrow)(self.api.clone().into(), namespace))
    }

    fn api_of(&self, object: &K) -> Api<K> {
        self.api(object.meta().namespace.as_deref())
    }

    /// By [`key`]. In a cache of one namespace, the name is enough.
    pub fn get(&self, key: &str) -> Option<Arc<K>> {
        self.store.get(&self.reference(key))
    }

    pub(crate) fn reference(&self, key: &str) -> ObjectRef<K> {
        let (namespace, name) =
            key.split_once('/').map_or((self.api.namespace(), key), |(namespace, name)| (Some(namespace), name));
        let mut reference = ObjectRef::new(name);
        reference.namespace = namespace.map(str::to_owned);
        reference
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.store.state()
    }

    pub fn filter(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        self.store.state_filter(wanted)
    }

    /// Every object now, and then each one that changes or is deleted.
    pub fn changes(&self) -> BoxStream<'static, Arc<K>> {
        let (sender, receiver) = unbounded_channel();
        self.inner.lock().subscribers.push(sender);
        stream::iter(self.all()).chain(UnboundedReceiverStream::new(receiver)).boxed()
    }

    async fn write(&self, request: impl Future<Output = kube::Result<K>>) -> kube::Result<K> {
        let _slot = self.writes.acquire().await;
        let written = bounded(request).await?;
        self.inner.lock().wrote(written.clone());
        Ok(written)
    }

    pub async fn create(&self, object: &K) -> kube::Result<K> {
        self.write(self.api_of(object).create(&PostParams::default(), object)).await
    }

    /// Refused if the object has changed since it was read.
    pub async fn replace(&self, object: &K) -> kube::Result<K> {
        self.write(self.api_of(object).replace(&object.name_any(), &PostParams::default(), object)).await
    }

    /// Deletes this very object, and not a later one of the same name. That it is gone already is no error.
    pub async fn delete(&self, object: &K) -> kube::Result<()> {
        self.delete_version(object, None).await
    }

    pub(crate) async fn delete_version(&self, object: &K, resource_version: Option<String>) -> kube::Result<()> {
        let preconditions = Some(Preconditions { uid: object.uid(), resource_version });
        match bounded(
            self.api_of(object).delete(&object.name_any(), &DeleteParams { preconditions, ..DeleteParams::default() }),
        )
        .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            result => result.map(drop),
        }
    }

    /// Creates or updates an object that is ours alone. Fields that `manifest` has stopped naming are removed.
    pub async fn apply(&self, manifest: &Value) -> kube::Result<K> {
        let text = |field| manifest["metadata"][field].as_str();
        let (api, params) = (self.api(text("namespace")), PatchParams::apply(MANAGED_BY).force());
        self.write(api.patch(text("name").unwrap_or_default(), &params, &Patch::Apply(manifest))).await
    }

    /// Merges `patch` in, unless the object has changed since it was read.
    pub async fn patch(&self, object: &K, mut patch: Value) -> kube::Result<K> {
        patch["metadata"]["resourceVersion"] = json!(object.resource_version());
        self.write(self.api_of(object).patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))).await
    }

    pub async fn patch_metadata(&self, object: &K, metadata: Value) -> kube::Result<K> {
        self.patch(object, json!({"metadata": metadata})).await
    }

    /// Adds or removes a finalizer. Returns whether it had to, in which case another reconcile follows.
    pub async fn set_finalizer(&self, object: &K, finalizer: &str, wanted: bool) -> kube::Result<bool> {
        match finalizer_patch(object, finalizer, wanted) {
            Some(patch) => self.patch(object, patch).await.map(|_| true),
            None => Ok(false),
        }
    }

    /// Refused if the object has changed since it was read, so a decision made on old facts is never stored.
    pub(crate) async fn write_status(&self, object: &K, status: &impl Serialize, manager: &str) -> kube::Result<K> {
        let patch = Patch::Apply(json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"resourceVersion": object.resource_version()},
            "status": status,
        }));
        self.write(self.api_of(object).patch_status(&object.name_any(), &PatchParams::apply(manager).force(), &patch))
            .await
    }
}

/// `None` if nothing has to change, or if it is too late: an object that is being deleted takes no new finalizer.
pub(crate) fn finalizer_patch(object: &impl Resource, finalizer: &str, wanted: bool) -> Option<Value> {
    let mut finalizers: Vec<_> = object.finalizers().iter().map(String::as_str).collect();
    if finalizers.contains(&finalizer) == wanted || (wanted && object.meta().deletion_timestamp.is_some()) {
        return None;
    }
    finalizers.retain(|other| *other != finalizer);
    finalizers.extend(wanted.then_some(finalizer));
    Some(json!({"metadata": {"finalizers": finalizers}}))
}

pub(crate) fn api_in<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
{
    namespace.map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace))
}

pub(crate) async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    timeout(WRITE_TIMEOUT, request).await.map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;

    use super::*;

    fn node(version: u64) -> Node {
        serde_json::from_value(json!({"metadata": {"name": "a", "resourceVersion": version.to_string()}})).unwrap()
    }

    fn versions(cache: &Inner<Node>) -> Vec<u64> {
        cache.store.state().iter().map(|node| version(&**node)).collect()
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let mut cache = Inner::new(|_| {});
        cache.wrote(node(7));
        cache.watched(Event::Apply(node(6)));
        assert_eq!(versions(&cache), [7]);
    }

    #[test]
    fn a_late_answer_does_not_bring_back_a_deleted_object() {
        let mut cache = Inner::new(|_| {});
        cache.watched(Event::Apply(node(7)));
        cache.watched(Event::Delete(node(8)));
        cache.wrote(node(7));
        assert_eq!(versions(&cache), Vec::<u64>::new());
    }

    #[test]
    fn an_unreadable_object_is_skipped() {
        let bad = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a"}, "spec": {"taints": 1}});
        assert!(readable::<Node>(Event::Apply(serde_json::from_value(bad).unwrap())).is_none());
    }
}
