//! A host's life in Nova. It is a reconciler of its own, so that a slow OpenStack never delays what the agents report.
//!
//! ```text
//! found in Nova -> onboarding -> traits and aggregates -> offboarding
//! ```
//!
//! Whether the host's service is enabled is for the eviction controller alone, which reads the conditions set here.

mod aggregates;
mod identity;
mod node;
mod offboarding;
mod onboarding;
mod traits;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::onboarding::{ADOPTED, INITIAL, SUCCEEDED};
use drover_api::kvm::hypervisor::{
    AGGREGATES_UPDATED, NOVA_SYNCED, OFFBOARDED, ONBOARDING, TERMINATING, TRAITS_UPDATED,
};
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_openstack::nova::{Aggregate, ComputeService, Nova};
use drover_openstack::placement::Traits;
use drover_openstack::{Login, LoginFlags, Recent};
use drover_runtime::{Next, Reconciler, Runtime};
use futures::StreamExt;
use futures::stream::select;
use kube::ResourceExt;
use parking_lot::Mutex;

pub use self::node::{Hold, mark_node};
use crate::Context;
use crate::error::{Error, Result};
use crate::settings::Tunables;

/// How often Nova is asked while a host is on its way in.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// OpenStack, and its latest answers. The whole fleet shares one list of services and one of aggregates.
pub struct Cloud {
    pub login: Login,
    services: Recent<Vec<ComputeService>>,
    aggregates: Recent<Vec<Aggregate>>,
    /// By resource provider.
    traits: Mutex<HashMap<String, Arc<Recent<Traits>>>>,
}

impl Cloud {
    pub fn new(runtime: &Runtime, flags: LoginFlags) -> Option<Self> {
        let login = flags.login(runtime.metrics.call_recorder("openstack"))?;
        let (services, aggregates, traits) = Default::default();
        Some(Self { login, services, aggregates, traits })
    }
}

pub async fn run(context: &Context) {
    let Some(cloud) = &context.cloud else { return };
    let nodes = context.nodes.changes().map(|node| node.name_any());
    let evicted = context.evictions.changes().map(|eviction| eviction.spec.hypervisor.clone());
    context.runtime.reconcile(&Lifecycles { context, cloud }, &context.hypervisors, select(nodes, evicted)).await;
}

struct Lifecycles<'a> {
    context: &'a Context,
    cloud: &'a Cloud,
}

/// One look at one host.
struct Pass<'a> {
    context: &'a Context,
    cloud: &'a Cloud,
    nova: Nova,
    settings: Arc<Tunables>,
    hypervisor: &'a Hypervisor,
    status: &'a mut HypervisorStatus,
}

impl Reconciler for Lifecycles<'_> {
    type Object = Hypervisor;
    type Error = Error;

    const HEADLINE: &'static str = NOVA_SYNCED;
    const ROUTINE: &'static [&'static str] = &["Synced", identity::NOT_REGISTERED];
    const CONCURRENCY: u16 = 16;
    const ANNOUNCES_ROUTINE: bool = false;

    async fn reconcile(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> Result<Next> {
        let Self { context, cloud } = *self;
        let is_managed = hypervisor.spec.lifecycle_enabled;
        let is_leaving = is_managed && status.conditions.is_true(TERMINATING);
        // Before OpenStack is asked anything, because the drain and the Node must not depend on its being up.
        if is_leaving && status.service_id.is_some() && status.conditions.get(OFFBOARDED).is_none() {
            status.conditions.set(OFFBOARDED, Finding::no(offboarding::DRAINING, "Waiting for the host to be empty"));
            return Ok(Next::OnChange);
        } else if !is_leaving {
            status.conditions.remove(OFFBOARDED);
        }
        mark_node(context, &hypervisor.name_any(), Hold::of(hypervisor)).await?;
        if status.conditions.is_true(OFFBOARDED) {
            return Ok(Next::OnChange);
        }

        let (nova, settings) = (cloud.login.nova().await?, context.settings.current());
        let mut pass = Pass { context, cloud, nova, settings, hypervisor, status };
        if pass.status.conditions.get(OFFBOARDED).is_some() {
            return pass.offboard().await;
        }
        Ok(Next::After(if pass.maintain().await? { pass.settings.resync } else { POLL_INTERVAL }))
    }
}

impl Pass<'_> {
    /// Returns whether nothing more is about to happen.
    async fn maintain(&mut self) -> Result<bool> {
        let is_managed = self.hypervisor.spec.lifecycle_enabled;
        let Some(service) = self.identify().await? else {
            self.status.conditions.remove(ONBOARDING);
            if is_managed {
                self.status.conditions.set(ONBOARDING, Finding::yes(INITIAL, "Waiting for nova-compute to register"));
            }
            return Ok(true);
        };
        if !is_managed {
            self.status.conditions.remove(TRAITS_UPDATED);
            self.status.conditions.remove(AGGREGATES_UPDATED);
            return self.abort_onboarding("lifecycleEnabled was turned off").await;
        }
        if matches!(self.status.conditions.reason(ONBOARDING), Some(SUCCEEDED | ADOPTED)) {
            // A failure of one must not keep the others from being enforced.
            let (traits, aggregates) = (self.keep_traits().await, self.keep_aggregates(&service.host).await);
            let projects = self.keep_projects(&service.host, &self.hypervisor.spec.allowed_projects).await;
            return traits.and(aggregates).and(projects).map(|_| true);
        }
        self.onboard(&service).await
    }

    /// The status as the API server has it. Nothing is added in OpenStack that it does not record.
    fn stored(&self) -> Option<&HypervisorStatus> {
        self.hypervisor.status.as_ref()
    }
}

/// What to change so that something has all that is `wanted`, and nothing else that we added.
#[derive(Debug, PartialEq)]
struct Difference {
    add: Vec<String>,
    remove: Vec<String>,
    /// What is ours before, during and after the change.
    ours: Vec<String>,
}

impl Difference {
    fn between(present: &[&str], wanted: &[String], added: &[String]) -> Self {
        let sorted = |names: Vec<&String>| Vec::from_iter(names.into_iter().cloned().collect::<BTreeSet<_>>());
        let is_present = |name: &&String| present.contains(&name.as_str());
        let add = sorted(wanted.iter().filter(|name| !is_present(name)).collect());
        Self {
            remove: sorted(added.iter().filter(|name| is_present(name) && !wanted.contains(name)).collect()),
            ours: sorted(added.iter().filter(is_present).chain(&add).collect()),
            add,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn after_any_edits_the_host_has_what_is_wanted_and_what_was_never_ours(
            theirs in prop::collection::btree_set("[a-e]", 0..4),
            edits in prop::collection::vec(prop::collection::vec("[a-e]", 0..4), 1..6),
        ) {
            let (mut present, mut added) = (theirs.clone(), Vec::new());
            for wanted in &edits {
                for is_again in [false, true] {
                    let change = Difference::between(&present.iter().map(String::as_str).collect::<Vec<_>>(), wanted, &added);
                    prop_assert!(!is_again || (change.add.is_empty() && change.remove.is_empty()));
                    present.retain(|name| !change.remove.contains(name));
                    present.extend(change.add);
                    added = change.ours;
                }
                prop_assert_eq!(&present, &theirs.iter().chain(wanted).cloned().collect());
            }
        }
    }
}
