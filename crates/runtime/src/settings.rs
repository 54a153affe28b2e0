//! A controller's settings: YAML under the key `default` of the ConfigMap `drover-<controller>-config`.
//!
//! Each setting comes from an object's own namespace, or else from the controller's, or else from the defaults.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::events::{Event, EventType};
use kube::runtime::watcher;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tracing::{info, warn};

use crate::{Cache, Namespaces, Runtime, key_in};

const KEY: &str = "default";

/// The latest valid settings. Edits apply at once.
pub struct Settings<T> {
    runtime: Runtime,
    name: String,
    global: Cache<ConfigMap>,
    local: Option<(Arc<Namespaces>, Cache<ConfigMap>)>,
    read: Mutex<Read<T>>,
}

/// Both by namespace.
#[derive(Default)]
struct Read<T> {
    layers: HashMap<String, Layer>,
    merged: HashMap<String, Arc<T>>,
}

#[derive(Default)]
struct Layer {
    /// Of the ConfigMap as it was last looked at, good or bad.
    version: Option<String>,
    last_good: Map<String, Value>,
}

impl<T: DeserializeOwned + Default + Send + Sync + 'static> Settings<T> {
    /// Without `namespaces`, there is only the controller's own ConfigMap.
    pub async fn watch(runtime: &Runtime, namespaces: Option<&Arc<Namespaces>>) -> Arc<Self> {
        let name = format!("drover-{}-config", runtime.controller);
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let watch = |namespace| Cache::<ConfigMap>::namespaced(&runtime.client, namespace, config.clone());
        let global = watch(Some(&runtime.namespace)).await;
        let mut edited = global.changes().filter_map(async |found| found.namespace()).boxed();
        let mut local = None;
        if let Some(namespaces) = namespaces {
            let cache = watch(runtime.watched.as_deref()).await;
            let found = cache.changes().filter_map(async |found| found.namespace()).boxed();
            edited = stream::select_all([edited, found, namespaces.changes()]).boxed();
            local = Some((namespaces.clone(), cache));
        }

        let settings = Arc::new(Self { runtime: runtime.clone(), name, global, local, read: Mutex::default() });
        // So that a mistake is reported when it is made, and not when the settings are next needed.
        let reader = settings.clone();
        tokio::spawn(edited.map(move |namespace| reader.of(&namespace)).for_each(async |_| {}));
        settings
    }

    pub fn parse(text: &str) -> Result<T, serde_saphyr::Error> {
        let options = serde_saphyr::options! { coerce_quoted_scalars: true };
        Ok(serde_saphyr::from_str_with_options::<Option<T>>(text, options)?.unwrap_or_default())
    }

    /// Yields whenever the controller's own ConfigMap changes.
    pub fn changes(&self) -> impl futures::Stream<Item = ()> + use<T> {
        self.global.changes().map(drop)
    }

    pub fn current(&self) -> Arc<T> {
        self.of(&self.runtime.namespace)
    }

    pub fn of(&self, namespace: &str) -> Arc<T> {
        let home = self.runtime.namespace.as_str();
        let local = self.local.as_ref().filter(|_| namespace != home).and_then(|(namespaces, cache)| {
            cache.get(&key_in(namespace, &self.name)).filter(|_| namespaces.may_have_settings(namespace))
        });
        let mut read = self.read.lock();
        self.refresh(&mut read, home, self.global.get(&self.name).as_deref());
        if namespace != home {
            self.refresh(&mut read, namespace, local.as_deref());
        }

        let Read { layers, merged } = &mut *read;
        let namespace = if layers.contains_key(namespace) { namespace } else { home };
        let merge = || {
            let fields = [home, namespace]
                .into_iter()
                .filter_map(|name| layers.get(name))
                .flat_map(|layer| layer.last_good.clone());
            // Each field was valid on its own.
            Arc::new(Self::parse(&Value::Object(fields.collect()).to_string()).unwrap_or_default())
        };
        merged.entry(namespace.into()).or_insert_with(merge).clone()
    }

    fn refresh(&self, read: &mut Read<T>, namespace: &str, found: Option<&ConfigMap>) {
        let version = found.and_then(ResourceExt::resource_version);
        if read.layers.get(namespace).and_then(|layer| layer.version.as_ref()) == version.as_ref() {
            return;
        }
        read.merged.clear();
        let Some(found) = found else { return drop(read.layers.remove(namespace)) };
        let layer = read.layers.entry(namespace.into()).or_default();
        layer.version = version;
        match Self::fields(found) {
            Ok(fields) => {
                info!(namespace, name = self.name, "read the settings");
                layer.last_good = fields;
            }
            Err(error) => {
                warn!(namespace, name = self.name, error, "ignoring invalid settings");
                let note = Some(format!("The settings in force stay so: {error}"));
                let (reason, action) = ("InvalidSettings".into(), "Read".into());
                let event = Event { type_: EventType::Warning, reason, note, action, secondary: None };
                self.runtime.publish(event, found.object_ref(&()));
            }
        }
    }

    fn fields(found: &ConfigMap) -> Result<Map<String, Value>, String> {
        let mut data = found.data.clone().unwrap_or_default();
        let text = data.remove(KEY).unwrap_or_default();
        if let Some(other) = data.keys().next() {
            return Err(format!("there is a key {other:?}, and all settings go under the key {KEY:?}"));
        }
        let fields = Self::parse(&text).and_then(|_| serde_saphyr::from_str::<Option<_>>(&text));
        fields.map(Option::unwrap_or_default).map_err(|error| error.to_string())
    }
}

/// For `deserialize_with`: a time such as `300ms` or `1h`.
pub fn time_setting<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(input)?;
    let time = text.to_lowercase().parse::<SignedDuration>().ok().and_then(|time| time.try_into().ok());
    time.ok_or_else(|| D::Error::custom(format!("{text:?} is not a time such as 300ms or 1h")))
}
