//! ProxmoxConfig and KubevirtConfig: which one a provider has, and what that adds to its spec.

use std::sync::Arc;

use drover_api::condition::Finding;
use drover_api::machines::provider::{MachineProviderSpec, ProviderType, StorageClass};
use drover_api::machines::{MachineProvider, READY, RESOURCE_READY, ReadyStatus};
use drover_api::naming::some_of;
use drover_runtime::{Cache, Next, Object, Problem, Reconciler, Reported, edits, key, wake};
use kube::ResourceExt;
use kube::core::object::HasStatus;

use crate::context::{Context, Result};

/// The one of the provider's name, or else the only one of its namespace.
pub fn config_of<K: Object>(configs: &Cache<K>, provider: &MachineProvider) -> Option<Arc<K>> {
    let beside = || {
        <[_; 1]>::try_from(configs.filter(|it| it.meta().namespace == provider.metadata.namespace))
            .ok()
            .map(|[only]| only)
    };
    configs.get(&key(provider)).or_else(beside)
}

pub fn with_storage(provider: &MachineProvider, default: Option<String>) -> MachineProviderSpec {
    let mut spec = provider.spec.clone();
    let storage = &mut spec.storage;
    storage.default_storage_class = storage.default_storage_class.take().or(default);
    storage.available_storage.iter_mut().for_each(|class| class.path = None);
    if let Some(name) = storage
        .default_storage_class
        .clone()
        .filter(|name| !storage.available_storage.iter().any(|it| it.name == *name))
    {
        storage.available_storage.push(StorageClass { name, ..StorageClass::default() });
    }
    spec
}

pub async fn run<K: Reported + HasStatus<Status = ReadyStatus>>(
    context: &Context,
    configs: &Cache<K>,
    type_: ProviderType,
) {
    let edited = futures::stream::select(edits(&context.providers), edits(configs));
    context.runtime.reconcile(&Defaults { context, configs, type_ }, configs, wake(edited, configs, |_| true)).await;
}

struct Defaults<'a, K: Object> {
    context: &'a Context,
    configs: &'a Cache<K>,
    type_: ProviderType,
}

impl<K: Reported + HasStatus<Status = ReadyStatus>> Reconciler for Defaults<'_, K> {
    type Object = K;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];

    async fn reconcile(&self, config: &K, status: &mut ReadyStatus) -> Result<Next> {
        let uses_it = |it: &MachineProvider| {
            it.spec.type_ == self.type_ && config_of(self.configs, it).is_some_and(|it| it.uid() == config.uid())
        };
        let mut users: Vec<_> =
            self.context.providers.filter(uses_it).iter().map(|provider| provider.name_any()).collect();
        users.sort();
        let ready = match &users[..] {
            [] => Finding::no(
                "Unused",
                "No provider of its type and namespace has it; with several, give it the provider's name",
            ),
            users => Finding::yes(RESOURCE_READY, format!("It applies to {}", some_of(users))),
        };
        status.conditions.set(READY, ready);
        Ok(Next::OnChange)
    }
}
