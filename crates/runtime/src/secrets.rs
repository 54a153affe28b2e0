//! The Secrets that objects refer to, and no others. Only metadata is watched, and each is fetched when asked for.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ObjectMeta, PartialObjectMeta, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::cache::{api_in, bounded, events, finalizer_patch};
use crate::{Runtime, key, key_in};

/// Filled by the first reader. It is replaced and not emptied, so a slow read cannot bring back an old version.
type Slot = Arc<OnceCell<Option<Arc<Secret>>>>;

/// An empty value counts as none.
pub fn secret_value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    Some(&*secret.data.as_ref()?.get(key)?.0).filter(|bytes| !bytes.is_empty())
}

pub struct Secrets {
    client: Client,
    watched: Option<String>,
    held: Mutex<HashMap<String, Slot>>,
}

impl Secrets {
    pub fn new(runtime: &Runtime) -> Self {
        Self { client: runtime.client.clone(), watched: runtime.watched.clone(), held: Mutex::default() }
    }

    fn api(&self, namespace: &str) -> Api<Secret> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The metadata of each Secret that changes or goes. What is held stays current only while this is polled.
    pub fn changes(&self) -> impl Stream<Item = ObjectMeta> {
        let api = api_in::<PartialObjectMeta<Secret>>(&self.client, self.watched.as_deref());
        events(api, watcher::Config::default()).flat_map(|event| {
            let mut held = self.held.lock();
            stream::iter(match event {
                Event::Apply(secret) | Event::InitApply(secret) | Event::Delete(secret) => {
                    held.remove(&key(&secret));
                    vec![secret.metadata]
                }
                // Some may have been deleted while the watch was down.
                Event::InitDone => {
                    held.drain().filter_map(|(_, slot)| Some(slot.get()?.as_ref()?.metadata.clone())).collect()
                }
                Event::Init => Vec::new(),
            })
        })
    }

    pub async fn get(&self, namespace: &str, name: &str) -> kube::Result<Option<Arc<Secret>>> {
        // Anything else would change the path of the request.
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte)) || name.starts_with('.') {
            return Ok(None);
        }
        let slot = self.held.lock().entry(key_in(namespace, name)).or_default().clone();
        let fetch = async || Ok(bounded(self.api(namespace).get_opt(name)).await?.map(Arc::new));
        slot.get_or_try_init(fetch).await.cloned()
    }

    /// Lets go of those whose key `is_wanted` no longer accepts.
    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        self.held.lock().retain(|key, _| is_wanted(key));
    }

    pub async fn create(&self, secret: &Secret) -> kube::Result<Secret> {
        let created =
            bounded(self.api(&secret.namespace().unwrap_or_default()).create(&PostParams::default(), secret)).await;
        self.held.lock().remove(&key(secret));
        created
    }

    pub async fn delete(&self, secret: &Secret) -> kube::Result<()> {
        let preconditions = Some(Preconditions { uid: secret.uid(), resource_version: None });
        let (api, name) = (self.api(&secret.namespace().unwrap_or_default()), secret.name_any());
        bounded(api.delete(&name, &DeleteParams { preconditions, ..DeleteParams::default() })).await.map(drop)
    }

    /// Adds or removes a finalizer, if there is such a Secret.
    pub async fn set_finalizer(&self, namespace: &str, name: &str, finalizer: &str, wanted: bool) -> kube::Result<()> {
        let Some(secret) = self.get(namespace, name).await? else { return Ok(()) };
        match finalizer_patch(&*secret, finalizer, wanted) {
            Some(patch) => self.patch(&secret.metadata, patch).await.map(drop),
            None => Ok(()),
        }
    }

    /// Merges `patch` in, unless the Secret has changed since it was read.
    pub async fn patch(&self, read: &ObjectMeta, mut patch: Value) -> kube::Result<Secret> {
        let [namespace, name] = [&read.namespace, &read.name].map(|text| text.as_deref().unwrap_or_default());
        patch["metadata"]["resourceVersion"] = read.resource_version.clone().into();
        let patched = bounded(self.api(namespace).patch(name, &PatchParams::default(), &Patch::Merge(patch))).await;
        self.held.lock().remove(&key_in(namespace, name));
        patched
    }
}
