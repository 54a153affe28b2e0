//! A controller's settings: YAML under the key `default` of the ConfigMap `drover-<controller>-config`.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Resource;
use kube::runtime::events::{Event, EventType};
use kube::runtime::watcher;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{Cache, Runtime};

const KEY: &str = "default";

/// The latest valid settings. Edits apply at once.
#[derive(Clone)]
pub struct Settings<T>(watch::Receiver<Arc<T>>);

impl<T: DeserializeOwned + Default + Send + Sync + 'static> Settings<T> {
    pub async fn watch(runtime: &Runtime) -> Self {
        let name = format!("drover-{}-config", runtime.controller);
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let cache = Cache::<ConfigMap>::namespaced(&runtime.client, &runtime.namespace, config).await;
        let (sender, receiver) = watch::channel(Arc::default());
        let mut changes = cache.changes();
        let runtime = runtime.clone();
        let reload = move || {
            let found = cache.all().pop();
            let text = found.as_ref().and_then(|found| found.data.as_ref()?.get(KEY));
            match (Self::parse(text.map_or("", String::as_str)), found.as_ref()) {
                (Ok(settings), _) => {
                    info!(name, "read the settings");
                    sender.send_replace(Arc::new(settings));
                }
                (Err(error), Some(found)) => {
                    warn!(name, %error, "ignoring invalid settings");
                    let note = Some(format!("The settings in force stay so: {error}"));
                    let (reason, action) = ("InvalidSettings".into(), "Read".into());
                    runtime.publish(
                        Event { type_: EventType::Warning, reason, note, action, secondary: None },
                        found.object_ref(&()),
                    );
                }
                (Err(_), None) => {}
            }
        };
        reload();
        tokio::spawn(async move {
            while changes.next().await.is_some() {
                reload();
            }
        });
        Self(receiver)
    }

    pub fn parse(text: &str) -> Result<T, serde_saphyr::Error> {
        Ok(serde_saphyr::from_str::<Option<T>>(text)?.unwrap_or_default())
    }

    pub fn current(&self) -> Arc<T> {
        self.0.borrow().clone()
    }
}
