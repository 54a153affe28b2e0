//! Which namespaces a controller of namespaced kinds looks after. docs/namespaces.md has the rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;

use crate::{Cache, Object, Runtime};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct NamespaceFlags {
    /// Look after this namespace alone, whatever its annotations and labels say. [default: all]
    #[arg(long, env = "WATCH_NAMESPACE", value_name = "NAMESPACE")]
    watch_namespace: Option<String>,
}

type Occupancy = Box<dyn Fn(&str) -> bool + Send + Sync>;

pub struct Namespaces {
    runtime: Runtime,
    /// Unset when one namespace is watched, which then needs no cluster-wide right.
    all: Option<Cache<Namespace>>,
    /// For each cache, whether it has an object in a namespace.
    occupants: Mutex<Vec<Occupancy>>,
}

fn says_true(map: &BTreeMap<String, String>, key: &str) -> bool {
    map.get(key).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

impl Namespaces {
    pub async fn watch(runtime: &mut Runtime, flags: NamespaceFlags) -> Arc<Self> {
        runtime.watched = flags.watch_namespace.filter(|namespace| !namespace.is_empty());
        let all = match runtime.watched {
            Some(_) => None,
            None => Some(Cache::cluster(&runtime.client, watcher::Config::default(), |_| {}).await),
        };
        Arc::new(Self { runtime: runtime.clone(), all, occupants: Mutex::default() })
    }

    /// A cache of our objects of one kind. Those in an excluded namespace are held, but not reconciled.
    pub async fn cache<K: Object + Resource<Scope = NamespaceResourceScope>>(self: &Arc<Self>) -> Cache<K> {
        let Runtime { client, watched, scope, .. } = &self.runtime;
        let mut cache = Cache::<K>::namespaced(client, watched.as_deref(), scope.watch()).await;
        let store = cache.store();
        let occupies =
            move |namespace: &str| store.find(|object| object.meta().namespace.as_deref() == Some(namespace)).is_some();
        self.occupants.lock().push(Box::new(occupies));
        cache.namespaces = Some(self.clone());
        cache
    }

    /// A Namespace that has not been seen yet may turn out to be excluded, so it waits.
    pub fn manages(&self, namespace: &str) -> bool {
        let exclude = self.runtime.scope.qualified("exclude");
        match &self.all {
            Some(all) => all.get(namespace).is_some_and(|found| !says_true(found.annotations(), &exclude)),
            None => self.runtime.watched.as_deref() == Some(namespace),
        }
    }

    pub(crate) fn may_have_settings(&self, namespace: &str) -> bool {
        let label = self.runtime.scope.qualified("config-enabled");
        let has_opted_in =
            |all: &Cache<Namespace>| all.get(namespace).is_some_and(|found| says_true(found.labels(), &label));
        self.manages(namespace)
            && (self.all.as_ref().is_none_or(has_opted_in)
                || self.occupants.lock().iter().any(|occupies| occupies(namespace)))
    }

    /// The name of each Namespace that changes.
    pub fn changes(&self) -> BoxStream<'static, String> {
        stream::iter(self.all.as_ref().map(Cache::changes)).flatten().map(|namespace| namespace.name_any()).boxed()
    }
}
