//! The Domain, Volumes and Pools of each Machine. Their names tell providers apart, while libvirt keeps the plain one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::marker::PhantomData;
use std::sync::Arc;

use drover_api::condition::Finding;
use drover_api::machines::libvirt::{
    Domain, DomainFacts, DomainSpec, INSTANCE_LABEL, ORIGINAL_NAME_ANNOTATION, Pool, PoolFacts, PoolSpec, Volume,
    VolumeFacts, VolumeSpec,
};
use drover_api::machines::machine::PowerState;
use drover_api::machines::provider::{NamingStrategy, ProviderType};
use drover_api::machines::{Machine, MachineProvider, READY, RESOURCE_READY, ReadyStatus};
use drover_api::naming;
use drover_runtime::{Cache, Namespaces, Next, Object, Problem, Reconciler, Reported, edits, key, owners, wake};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use kube::core::object::{HasSpec, HasStatus};
use tracing::warn;

use crate::context::{Context, Result};

/// They are only for people, so they wait until a burst of Machines has its guests.
const DELAY: std::time::Duration = std::time::Duration::from_millis(300);

/// On a Domain: a digest of the records that its Machine had when the others were last removed.
const SIBLINGS_ANNOTATION: &str = "libvirt.nourspeed.io/siblings";

pub struct Records {
    domains: Cache<Domain>,
    volumes: Cache<Volume>,
    pools: Cache<Pool>,
}

fn prefix(provider: &MachineProvider) -> Option<String> {
    let name = provider.name_any();
    match provider.spec.naming_strategy.unwrap_or_default() {
        NamingStrategy::ProviderPrefix => Some(name),
        NamingStrategy::HostPrefix => {
            let host = ["libvirt-", "provider-", "config-"]
                .iter()
                .fold(&*name, |name, it| name.strip_prefix(it).unwrap_or(name));
            Some(
                ["-libvirt", "-provider", "-config"]
                    .iter()
                    .fold(host, |name, it| name.strip_suffix(it).unwrap_or(name))
                    .into(),
            )
        }
        NamingStrategy::Manual => None,
    }
}

struct Keeper<'a> {
    context: &'a Context,
    machine: &'a Machine,
    provider: &'a MachineProvider,
}

impl Keeper<'_> {
    /// Its name is the prefix, the `kind`, the Machine's name, and the `part` if there is one.
    async fn keep<K: Object + HasSpec<Spec: PartialEq + Clone>>(
        &self,
        cache: &Cache<K>,
        kind: Option<&str>,
        part: Option<&str>,
        mut record: K,
    ) -> Result<Option<Arc<K>>> {
        let (prefix, name) = (prefix(self.provider), self.machine.name_any());
        let parts: Vec<_> = [prefix.as_deref(), kind, Some(&name), part].into_iter().flatten().collect();
        let given = self.machine.labels().get(INSTANCE_LABEL).filter(|_| prefix.is_none()).cloned();
        let [instance, _] = naming::joined(&[&self.provider.name_any()]);
        let original = record.name_any();
        record.labels_mut().insert(INSTANCE_LABEL.into(), given.unwrap_or(instance));
        record.annotations_mut().insert(ORIGINAL_NAME_ANNOTATION.into(), original);
        Ok(self.context.runtime.keep_child(cache, self.machine, &naming::joined(&parts), record, false).await?)
    }
}

impl Records {
    pub async fn fill(namespaces: &Arc<Namespaces>) -> Self {
        let (domains, volumes, pools) = tokio::join!(namespaces.cache(), namespaces.cache(), namespaces.cache());
        Self { domains, volumes, pools }
    }

    pub async fn run(&self, context: &Context) {
        let changed = stream::select_all([
            context.machines.changes().map(|machine| key(&*machine)).boxed(),
            wake(edits(&context.providers), &context.machines, |_| true),
            self.domains.changes().flat_map(|it| stream::iter(owners::<Machine>(&*it))).boxed(),
            self.volumes.changes().flat_map(|it| stream::iter(owners::<Machine>(&*it))).boxed(),
            self.pools.changes().flat_map(|it| stream::iter(owners::<Machine>(&*it))).boxed(),
        ]);
        let keep = async |names: Vec<String>| {
            tokio::time::sleep(DELAY).await;
            for machine in
                std::collections::BTreeSet::from_iter(names).iter().filter_map(|name| context.machines.get(name))
            {
                tokio::task::yield_now().await;
                if let Err(error @ Problem { reason: Some(_), .. }) = self.keep(context, &machine).await {
                    warn!(name = key(&*machine), %error, "cannot write a Machine's Domain, Volumes or Pools");
                }
            }
        };
        tokio::join!(
            changed.ready_chunks(4096).for_each(keep),
            mark(context, &self.domains),
            mark(context, &self.volumes),
            mark(context, &self.pools),
        );
    }

    async fn keep(&self, context: &Context, machine: &Machine) -> Result<()> {
        let is_kept = machine.metadata.deletion_timestamp.is_none() && context.manages(machine);
        let Some(status) = machine.status.as_ref().filter(|status| status.created && is_kept) else { return Ok(()) };
        let provider = status
            .provider
            .as_ref()
            .and_then(|it| context.providers.get(it))
            .filter(|it| it.spec.type_ == ProviderType::Libvirt);
        let Some((provider, blueprint)) = provider.zip(status.resolved.as_ref()) else { return Ok(()) };
        let (keeper, host) = (Keeper { context, machine, provider: &provider }, &status.host);

        let (mut pools, mut volumes) = (Vec::<Arc<Pool>>::new(), Vec::new());
        for disk in blueprint.disks.iter().filter(|disk| !disk.cdrom) {
            let path = Some(disk.storage.clone());
            if !pools.iter().any(|pool| pool.spec.for_provider.path == path) {
                let name = format!("pool-{}", blueprint.name);
                let pool = Pool::new(
                    &name.clone(),
                    PoolSpec { for_provider: PoolFacts { name, path: path.clone() }, host: host.clone() },
                );
                pools.extend(keeper.keep(&self.pools, Some("pool"), pools.first().map(|_| &*disk.name), pool).await?);
            }
            let (namespace, id) =
                (machine.namespace().unwrap_or_default(), status.machine_id.as_deref().unwrap_or_default());
            let for_provider = VolumeFacts {
                name: format!("{namespace}_{}_{id}.{}.qcow2", machine.name_any(), disk.name),
                pool: pools.iter().find(|pool| pool.spec.for_provider.path == path).map(|pool| pool.name_any()),
                size: status.disk_bytes.get(&disk.name).copied(),
            };
            let volume = Volume::new(&disk.name, VolumeSpec { for_provider, host: host.clone() });
            volumes.extend(
                keeper
                    .keep(&self.volumes, Some("volume"), Some(&*disk.name).filter(|it| *it != "root"), volume)
                    .await?,
            );
        }
        let for_provider = DomainFacts {
            name: blueprint.name.clone(),
            memory: Some(blueprint.memory_bytes >> 20),
            vcpu: Some(blueprint.sockets * blueprint.cores * blueprint.threads),
            running: Some(machine.spec.power_state != Some(PowerState::Stopped)),
        };
        let domain = Domain::new(&blueprint.name, DomainSpec { for_provider, host: host.clone() });
        let domain = keeper.keep(&self.domains, None, None, domain).await?;
        // Looking for others means reading every record, so it is done only when ours have changed.
        let uids = domain
            .iter()
            .map(|it| it.uid())
            .chain(volumes.iter().map(|it| it.uid()))
            .chain(pools.iter().map(|it| it.uid()));
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(uids.collect::<Vec<_>>()).to_string();
        if domain.as_ref().is_some_and(|it| it.annotations().get(SIBLINGS_ANNOTATION) == Some(&digest)) {
            return Ok(());
        }
        self.domains.prune(machine, domain.as_slice()).await?;
        self.volumes.prune(machine, &volumes).await?;
        self.pools.prune(machine, &pools).await?;
        if let Some(domain) = domain {
            self.domains
                .patch_metadata(&domain, serde_json::json!({"annotations": {SIBLINGS_ANNOTATION: digest}}))
                .await?;
        }
        Ok(())
    }
}

async fn mark<K: Reported + HasStatus<Status = ReadyStatus>>(context: &Context, cache: &Cache<K>) {
    context.runtime.reconcile(&Marker(PhantomData), cache, stream::pending()).await;
}

/// Says whether a record stands for anything.
struct Marker<K>(PhantomData<K>);

impl<K: Reported + HasStatus<Status = ReadyStatus>> Reconciler for Marker<K> {
    type Object = K;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];
    const ANNOUNCES_ROUTINE: bool = false;

    async fn reconcile(&self, record: &K, status: &mut ReadyStatus) -> Result<Next> {
        let ready = match owners::<Machine>(record).first() {
            Some(machine) => Finding::yes(RESOURCE_READY, format!("It was made for the Machine {machine}")),
            None => Finding::no(
                "Unsupported",
                "Only Drover writes this kind. Create a Machine or an XKvm; the manual naming strategy keeps its name",
            ),
        };
        status.conditions.set(READY, ready);
        Ok(Next::OnChange)
    }
}

#[cfg(test)]
mod tests {
    use drover_api::machines::provider::MachineProviderSpec;

    use super::*;

    #[test]
    fn a_host_prefix_drops_the_usual_words() {
        let spec = MachineProviderSpec { naming_strategy: Some(NamingStrategy::HostPrefix), ..Default::default() };
        let prefixes = ["libvirt-host1", "provider-prod-01-libvirt"]
            .map(|name| prefix(&MachineProvider::new(name, spec.clone())).unwrap());
        assert_eq!(prefixes, ["host1", "prod-01"]);
    }
}
