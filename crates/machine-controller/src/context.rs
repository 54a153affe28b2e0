//! What the reconcilers share.

use std::sync::Arc;

use drover_api::machines::libvirt::XKvm;
use drover_api::machines::provider::ProviderType;
use drover_api::machines::{
    Application, Machine, MachineClass, MachineProvider, NetworkConfiguration, NetworkNamespace, Reference,
};
use drover_runtime::{Cache, Namespaces, Problem, Runtime, Secrets, key, key_in};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::network::addresses::Ledger;

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// Keeps a Machine until its guest is gone, and a provider or a network until no Machine uses it.
pub const FINALIZER: &str = "vitistack.io/machines";

pub struct Context {
    pub runtime: Runtime,
    pub machines: Cache<Machine>,
    pub classes: Cache<MachineClass>,
    pub providers: Cache<MachineProvider>,
    pub networks: Cache<NetworkConfiguration>,
    pub segments: Cache<NetworkNamespace>,
    pub applications: Cache<Application>,
    pub xkvms: Cache<XKvm>,
    pub secrets: Secrets,
    pub addresses: Ledger,
    namespaces: Arc<Namespaces>,
    operator_namespaces: Vec<String>,
}

impl Context {
    pub async fn fill(runtime: Runtime, namespaces: &Arc<Namespaces>, mut operator_namespaces: Vec<String>) -> Self {
        let (machines, classes, providers, networks, segments, applications, xkvms) = tokio::join!(
            namespaces.cache(),
            Cache::cluster(&runtime.client, runtime.scope.watch(), |_| {}),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
            namespaces.cache(),
        );
        operator_namespaces.insert(0, runtime.namespace.clone());
        let (secrets, addresses) = (Secrets::new(&runtime), Ledger::default());
        Self {
            runtime,
            machines,
            classes,
            providers,
            networks,
            segments,
            applications,
            xkvms,
            secrets,
            addresses,
            namespaces: namespaces.clone(),
            operator_namespaces,
        }
    }

    pub fn manages(&self, machine: &Machine) -> bool {
        self.namespaces.manages(&machine.namespace().unwrap_or_default())
    }

    /// A provider with no login of its own works with ours, so a tenant's does not count.
    pub fn require_trusted(&self, provider: &MachineProvider) -> Result<()> {
        let has_login = provider.spec.type_ != ProviderType::Libvirt && provider.spec.authentication.is_some();
        if has_login || self.operator_namespaces.contains(&provider.namespace().unwrap_or_default()) {
            return Ok(());
        }
        Err(Problem::new(
            "NotAllowed",
            format!("A provider with no login of its own counts only in {}", self.operator_namespaces.join(" or ")),
        ))
    }

    /// The provider that an object in `namespace` means, if it may use it.
    pub fn find_provider(&self, namespace: &str, reference: Option<&Reference>) -> Result<Arc<MachineProvider>> {
        let places: Vec<&str> = match reference.and_then(|it| it.namespace.as_deref()) {
            Some(given) => vec![given],
            None => [namespace].into_iter().chain(self.operator_namespaces.iter().map(String::as_str)).collect(),
        };
        let name = reference.map_or("default", |it| &it.name);
        let only = || {
            let usable = |it: &MachineProvider| {
                places.contains(&&*it.namespace().unwrap_or_default()) && self.admit(namespace, it).is_ok()
            };
            <[_; 1]>::try_from(self.providers.filter(usable)).ok().filter(|_| reference.is_none()).map(|[only]| only)
        };
        let found = places.iter().find_map(|place| self.providers.get(&key_in(place, name))).or_else(only);
        let found = found.ok_or_else(|| {
            let hint = if reference.is_none() { ", and not exactly one other that this namespace may use" } else { "" };
            Problem::new(
                "ProviderNotFound",
                format!("There is no MachineProvider {name} in {}{hint}", places.join(" or ")),
            )
        })?;
        self.admit(namespace, &found).map(|()| found)
    }

    /// The Secret with a provider's login, which must be of the `kind` given.
    pub async fn login(&self, provider: &MachineProvider, kind: &str) -> Result<Arc<Secret>> {
        let (namespace, given) = (
            provider.namespace().unwrap_or_default(),
            provider.spec.authentication.as_ref().filter(|it| it.type_ == kind),
        );
        let reference = &given
            .ok_or_else(|| Problem::new("Invalid", format!("The provider needs authentication of the type {kind}")))?
            .credentials_ref;
        if reference.namespace.as_ref().is_some_and(|other| *other != namespace) {
            return Err(Problem::new("NotAllowed", "credentialsRef must be in the provider's own namespace"));
        }
        let secret = self.secrets.get(&namespace, &reference.name).await?;
        secret
            .ok_or_else(|| Problem::new("SecretNotFound", format!("There is no Secret {namespace}/{}", reference.name)))
    }

    pub fn admit(&self, namespace: &str, provider: &MachineProvider) -> Result<()> {
        self.require_trusted(provider)?;
        if provider.namespace().as_deref() == Some(namespace)
            || provider.spec.allowed_namespaces.iter().any(|it| it == "*" || it == namespace)
        {
            return Ok(());
        }
        Err(Problem::new(
            "NotAllowed",
            format!("The allowedNamespaces of the MachineProvider {} lack {namespace}", key(provider)),
        ))
    }
}
