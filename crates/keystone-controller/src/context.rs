//! What the reconcilers share.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use drover_api::keystone::{Envelope, GROUP};
use drover_runtime::{Namespaces, Runtime, Secrets, Settings, time_setting};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::graph::Graph;
use crate::ledger::Ledger;
use crate::shelf::Shelves;
use crate::sites::Sites;

/// What the ConfigMap `drover-keystone-config` can set. docs/keystone.md explains each value.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Tunables {
    #[serde(deserialize_with = "time_setting")]
    resync_period: Duration,
    #[serde(deserialize_with = "time_setting")]
    pub rotation_overlap: Duration,
}

impl Default for Tunables {
    fn default() -> Self {
        Self { resync_period: Duration::from_mins(10), rotation_overlap: Duration::from_hours(1) }
    }
}

pub struct Context {
    pub runtime: Runtime,
    pub namespaces: Arc<Namespaces>,
    pub settings: Arc<Settings<Tunables>>,
    pub secrets: Secrets,
    pub shelves: Shelves,
    pub sites: Sites,
    pub graph: Graph,
    pub ledger: Ledger,
    /// The keys of Secrets that may have a guard to lift.
    pub loose_secrets: Mutex<HashSet<String>>,
}

impl Context {
    pub async fn fill(runtime: Runtime, namespaces: Arc<Namespaces>, sites: Sites) -> Self {
        let shelves = Shelves::fill(&namespaces).await;
        let settings = Settings::watch(&runtime, Some(&namespaces)).await;
        let (secrets, graph, ledger) = (Secrets::new(&runtime), Graph::default(), Ledger::default());
        Self { runtime, namespaces, settings, secrets, shelves, sites, graph, ledger, loose_secrets: Mutex::default() }
    }

    pub fn resync_period(&self, namespace: &str, envelope: &Envelope) -> Duration {
        envelope
            .resync_period
            .as_ref()
            .map_or_else(|| self.settings.of(namespace).resync_period, drover_api::units::Interval::get)
    }

    /// Installations can share a Secret, and none may lift another's guard.
    pub fn secret_guard(&self, kind: &str) -> String {
        let suffix = self.runtime.scope.instance().map(|instance| format!(".{}", drover_api::naming::stem(instance)));
        finalizer(kind) + &suffix.unwrap_or_default()
    }
}

/// An object of this kind carries it, and puts it on those that it refers to.
pub fn finalizer(kind: &str) -> String {
    format!("{GROUP}/{}", kind.to_lowercase())
}
