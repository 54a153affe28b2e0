//! A watched collection of objects that also reflects our own writes at once.
//!
//! Without that, a planner that has just created a Migration could run again before the watch reports it,
//! and create another.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::{DeserializeGuard, NamespaceResourceScope};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tracing::warn;

const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// kube's own back-off grows to half a minute, which a drain would spend idle after every outage.
const WATCH_RETRY_INTERVAL: Duration = Duration::from_secs(1);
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
    store: Store<K>,
    inner: Arc<Mutex<Inner<K>>>,
}

struct Inner<K: Object> {
    writer: Writer<K>,
    store: Store<K>,
    trim: fn(&mut K),
    /// The newest resource version that the watch has delivered.
    watched: u64,
    subscribers: Vec<UnboundedSender<Arc<K>>>,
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
        Self::fill(Api::all(client.clone()), Api::all(client.clone()), config, trim).await
    }

    /// Watches one namespace, and waits for the first list.
    pub async fn namespaced(client: &Client, namespace: &str, config: watcher::Config) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        let guarded = Api::namespaced(client.clone(), namespace);
        Self::fill(Api::namespaced(client.clone(), namespace), guarded, config, |_| {}).await
    }

    async fn fill(api: Api<K>, guarded: Api<DeserializeGuard<K>>, config: watcher::Config, trim: fn(&mut K)) -> Self {
        let inner = Inner::new(trim);
        let cache = Self { api, store: inner.store.clone(), inner: Arc::new(Mutex::new(inner)) };
        let inner = cache.inner.clone();
        let mut events = watcher::watcher(guarded, config.page_size(PAGE_SIZE))
            .try_filter_map(async |event| Ok(readable(event)))
            .boxed();
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => inner.lock().watched(event),
                    Err(error) => {
                        warn!(kind = &*K::kind(&()), %error, "cannot watch; will retry");
                        sleep(WATCH_RETRY_INTERVAL).await;
                    }
                }
            }
        });
        // Fails only if the writer is dropped, and we hold it.
        _ = cache.store.wait_until_ready().await;
        cache
    }

    pub(crate) fn store(&self) -> Store<K> {
        self.store.clone()
    }

    /// The way around the cache, for the rare read that must be current.
    pub fn api(&self) -> &Api<K> {
        &self.api
    }

    /// In a cache of a namespaced kind, looks in the namespace that it watches.
    pub fn get(&self, name: &str) -> Option<Arc<K>> {
        self.store.get(&self.key(name))
    }

    pub(crate) fn key(&self, name: &str) -> ObjectRef<K> {
        let mut key = ObjectRef::new(name);
        key.namespace = self.api.namespace().map(str::to_owned);
        key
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
        futures::stream::iter(self.all()).chain(UnboundedReceiverStream::new(receiver)).boxed()
    }

    async fn write(&self, request: impl Future<Output = kube::Result<K>>) -> kube::Result<K> {
        let written = bounded(request).await?;
        self.inner.lock().wrote(written.clone());
        Ok(written)
    }

    pub async fn create(&self, object: &K) -> kube::Result<K> {
        self.write(self.api.create(&PostParams::default(), object)).await
    }

    /// Deletes this very object, and not a later one of the same name. That it is gone already is no error.
    pub async fn delete(&self, object: &K) -> kube::Result<()> {
        let preconditions = Some(Preconditions { uid: object.uid(), resource_version: None });
        match bounded(self.api.delete(&object.name_any(), &DeleteParams { preconditions, ..DeleteParams::default() }))
            .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            result => result.map(drop),
        }
    }

    /// Merges `metadata` into the object's, unless the object has changed since it was read.
    pub async fn patch_metadata(&self, object: &K, mut metadata: serde_json::Value) -> kube::Result<K> {
        metadata["resourceVersion"] = json!(object.resource_version());
        let patch = Patch::Merge(json!({"metadata": metadata}));
        self.write(self.api.patch(&object.name_any(), &PatchParams::default(), &patch)).await
    }

    /// Adds or removes a finalizer. Returns whether it had to, in which case another reconcile follows.
    pub async fn set_finalizer(&self, object: &K, finalizer: &str, wanted: bool) -> kube::Result<bool> {
        let mut finalizers: Vec<_> = object.finalizers().iter().map(String::as_str).collect();
        if finalizers.contains(&finalizer) == wanted {
            return Ok(false);
        }
        finalizers.retain(|other| *other != finalizer);
        finalizers.extend(wanted.then_some(finalizer));
        self.patch_metadata(object, json!({"finalizers": finalizers})).await.map(|_| true)
    }

    /// Refused if the object has changed since it was read, so a decision made on old facts is never stored.
    pub(crate) async fn write_status(&self, object: &K, status: &impl Serialize, manager: &str) -> kube::Result<K> {
        let patch = Patch::Apply(json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"resourceVersion": object.resource_version()},
            "status": status,
        }));
        self.write(self.api.patch_status(&object.name_any(), &PatchParams::apply(manager).force(), &patch)).await
    }
}

async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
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
        assert!(versions(&cache).is_empty());
    }

    #[test]
    fn an_unreadable_object_is_skipped() {
        let bad = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a"}, "spec": {"taints": 1}});
        assert!(readable::<Node>(Event::Apply(serde_json::from_value(bad).unwrap())).is_none());
    }
}
