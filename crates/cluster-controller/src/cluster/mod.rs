//! The KubernetesCluster reconciler. A node is never changed: a new one joins, and the old one is drained and goes.
//!
//! ```text
//! keys -> shared IP -> first node -> its API answers -> add-ons -> plan -> add, or drain and remove
//! ```

mod access;
mod addons;
pub mod autoscale;
mod kubeadm;
mod marks;
mod nodes;
mod pki;
mod plan;
mod pools;
mod sight;
mod usage;
mod workload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::clusters::cluster::{ClusterEndpoint, KubernetesClusterStatus};
use drover_api::clusters::{KubernetesCluster, KubernetesProvider, SharedIp};
use drover_api::condition::Finding;
use drover_api::machines::{Machine, READY, RESOURCE_READY};
use drover_api::naming::digest;
use drover_runtime::{Next, Problem, Reconciler, edits, is_owned_by, key, owners, wake};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;

use self::kubeadm::{API_PORT, Kubeadm, Role};
use self::marks::{CONTROL_PLANE, pool_of};
use self::sight::Sight;
use self::workload::Workload;
use crate::context::{Context, Result, Values, invalid};
use crate::provider::{self, Version};

/// Keeps the cluster until its Machines have gone, so that whoever waits for it may then remove its network.
const FINALIZER: &str = "vitistack.io/cluster";
const PROGRESSING: &str = "Progressing";
const ADDONS_APPLIED: &str = "AddonsApplied";
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_secs(15);

pub async fn run(context: &Context) {
    let children = stream::select(
        context.machines.changes().map(|it| owners::<KubernetesCluster>(&*it)),
        context.shared_ips.changes().map(|it| owners::<KubernetesCluster>(&*it)),
    );
    // Reading this stream is what keeps the Secrets current, for the backups too.
    let secrets = context.secrets.changes().filter_map(async |_| None);
    let wake = stream::select_all([
        children.flat_map(stream::iter).boxed(),
        wake(edits(&context.providers), &context.clusters, |_| true),
        secrets.boxed(),
    ]);
    context.runtime.reconcile(&Clusters { context, idle_since: Mutex::default() }, &context.clusters, wake).await;
}

struct Clusters<'a> {
    context: &'a Context,
    /// By the cluster's key, and then by pool.
    idle_since: Mutex<HashMap<String, HashMap<String, Instant>>>,
}

/// One look at one cluster.
struct Pass<'a> {
    context: &'a Context,
    cluster: &'a KubernetesCluster,
    provider: &'a KubernetesProvider,
    kubeadm: Kubeadm<'a>,
    pki: Values,
    /// Ordered by name.
    machines: Vec<Arc<Machine>>,
}

impl Reconciler for Clusters<'_> {
    type Object = KubernetesCluster;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY, PROGRESSING];

    async fn reconcile(&self, cluster: &KubernetesCluster, status: &mut KubernetesClusterStatus) -> Result<Next> {
        let context = self.context;
        if cluster.metadata.deletion_timestamp.is_some() {
            self.idle_since.lock().remove(&key(cluster));
            let left = context.machines.prune(cluster, &[]).await?;
            context.clusters.set_finalizer(cluster, FINALIZER, left > 0).await?;
            status
                .conditions
                .set(READY, Finding::no(PROGRESSING, format!("Waiting for {left} Machines to be deleted")));
            return Ok(Next::OnChange);
        } else if context.clusters.set_finalizer(cluster, FINALIZER, true).await? {
            return Ok(Next::OnChange);
        }
        let mut machines = context.machines.filter(|machine| is_owned_by(machine, cluster));
        machines.sort_by_key(|machine| machine.name_any());
        let provider = &*provider::of(context, cluster, status.provider.as_ref().filter(|_| !machines.is_empty()))?;
        provider::validate(&provider.spec)?;
        let is_meant = provider::of(context, cluster, None).is_ok_and(|meant| meant.uid() == provider.uid());
        let version = pin(cluster, provider, is_meant, &machines, status)?;
        let shared = access::keep_shared_ip(context, cluster, &machines).await?;
        let stored = cluster.status.as_ref().filter(|it| {
            (&it.provider, &it.version, &it.pod_cidr) == (&status.provider, &status.version, &status.pod_cidr)
        });
        let (Some(stored), Some(address)) = (stored, shared.status.as_ref().and_then(|it| it.ip_address.as_deref()))
        else {
            status.conditions.set(
                READY,
                Finding::no(
                    PROGRESSING,
                    shared_ip_trouble(&shared).unwrap_or("Recording its address and its version".into()),
                ),
            );
            return Ok(Next::OnChange);
        };
        status.state.endpoints =
            vec![ClusterEndpoint { name: "kubernetes".into(), address: format!("https://{address}:{API_PORT}") }];

        let [pod_cidr, service_cidr] =
            [&stored.pod_cidr, &stored.service_cidr].map(|it| it.as_deref().unwrap_or_default());
        let kubeadm = Kubeadm {
            name: &cluster.name_any(),
            version,
            address,
            pod_cidr,
            service_cidr,
            settings: &provider.spec.cluster,
        };
        let pki = access::keep_pki(context, cluster, !machines.is_empty() || status.initialised).await?;
        let pass = Pass { context, cluster, provider, kubeadm, pki, machines };
        let waiting = Box::pin(pass.advance(&self.idle_since, &shared, status)).await?;
        let next = Next::After(if waiting.is_some() { BUSY_INTERVAL } else { IDLE_INTERVAL });
        status.conditions.set(
            READY,
            waiting.map_or(Finding::yes(RESOURCE_READY, "Every node is ready"), |it| Finding::no(PROGRESSING, it)),
        );
        Ok(next)
    }
}

fn shared_ip_trouble(shared: &SharedIp) -> Option<String> {
    let ready = shared
        .status
        .as_ref()?
        .conditions
        .get(READY)
        .filter(|it| it.status != "True" && it.reason != "NoHealthyMember")?;
    Some(format!("Its shared IP: {}", ready.message))
}

/// Records what the cluster keeps for life, and returns the version for new nodes.
fn pin(
    cluster: &KubernetesCluster,
    provider: &KubernetesProvider,
    is_meant: bool,
    machines: &[Arc<Machine>],
    status: &mut KubernetesClusterStatus,
) -> Result<Version> {
    let wanted = Version::parse(cluster.spec.topology.version.as_deref().unwrap_or(provider::version(&provider.spec)))?;
    let mut remarks = Vec::from_iter(
        (!is_meant).then(|| format!("The cluster keeps the provider {} that it began with", key(provider))),
    );
    for (kept, range) in
        [&mut status.pod_cidr, &mut status.service_cidr].into_iter().zip(provider::ranges(&provider.spec))
    {
        kept.take_if(|_| machines.is_empty());
        let kept = kept.get_or_insert(range.into());
        remarks.extend((kept != range).then(|| format!("The cluster keeps the range {kept} that it began with")));
    }
    // Only nodes that have joined count, so that an upgrade whose first node fails can be taken back.
    let joined = machines.iter().filter(|machine| marks::has_joined(machine));
    let running = joined.filter_map(|machine| Version::parse(machine.spec.os.as_ref()?.version.as_ref()?).ok());
    let version = match (running.clone().min(), running.max()) {
        (Some(oldest), Some(newest)) if wanted.minor < newest.minor || wanted.minor > oldest.minor + 1 => {
            remarks.push(format!(
                "It cannot go from {oldest} to {wanted}: a version rises by one minor at a time, and never falls"
            ));
            newest
        }
        _ => wanted,
    };
    status.conditions.set_unsupported(&remarks);
    (status.provider, status.version) = (Some(key(provider)), Some(version.to_string()));
    Ok(version)
}

impl Pass<'_> {
    /// Returns what it waits for, if anything.
    async fn advance(
        &self,
        idle_since: &Mutex<HashMap<String, HashMap<String, Instant>>>,
        shared: &SharedIp,
        status: &mut KubernetesClusterStatus,
    ) -> Result<Option<String>> {
        let (workload, etcd_login) = self.keep_logins().await?;
        for machine in &self.machines {
            self.keep_bootstrap(machine).await?;
        }
        let first = self.machines.iter().find(|machine| pool_of(machine) == CONTROL_PLANE);
        let nodes = match (workload.nodes().await, first) {
            (Ok(nodes), Some(_)) if !nodes.is_empty() => nodes,
            (_, None) if status.initialised => {
                return Err(Problem::new(
                    "ControlPlaneLost",
                    "No control plane Machine is left. It is never begun anew; restore a backup",
                ));
            }
            (Err(problem), _) if status.initialised => return Err(problem),
            (_, None) => {
                return self.add(CONTROL_PLANE, Role::First).await.map(|()| Some("Creating the first node".into()));
            }
            (_, Some(first))
                if marks::template_of(first) != self.template(CONTROL_PLANE)
                    && !first.status.as_ref().is_some_and(|it| it.created) =>
            {
                // It has never run, so nothing is lost with it.
                self.context.machines.delete(first).await?;
                return Ok(Some("Replacing the first node".into()));
            }
            (_, Some(first)) => return Ok(shared_ip_trouble(shared).or(Some(marks::awaited(first)))),
        };
        // Stored before a second node exists, and so before the first could go.
        if !std::mem::replace(&mut status.initialised, true) {
            return Ok(Some("Its API answers".into()));
        }

        let pods = workload.pods().await?;
        status.ready_nodes = nodes.iter().filter(|node| usage::is_ready(node)).count() as u32;
        status.state.cluster.resources = usage::resources(&nodes, &pods);
        let applied = self.apply_addons(&workload, status).await;
        status.conditions.set(
            ADDONS_APPLIED,
            applied.clone().map_or_else(Finding::from, |()| Finding::yes("Applied", "The add-ons are applied")),
        );

        let sight = Sight::take(self, workload, &etcd_login, nodes, pods).await?;
        let pools = self.pools(&sight, idle_since.lock().entry(key(self.cluster)).or_default(), status)?;
        // A size that was not stored could be taken back after a node had gone for it.
        if self.cluster.status.as_ref().is_none_or(|stored| stored.pool_sizes != status.pool_sizes) {
            return Ok(Some("Resizing its pools".into()));
        }
        Ok(self.tend_nodes(sight, &pools).await?.or(applied.err().map(|problem| problem.message)))
    }

    async fn apply_addons(&self, workload: &Workload, status: &mut KubernetesClusterStatus) -> Result<()> {
        let manifests = addons::gather(self.context, self.provider).await?;
        let default_class =
            self.provider.spec.addons.storage.as_ref().and_then(|storage| storage.default_class.as_ref());
        let is_upgraded = self
            .machines
            .iter()
            .all(|it| pool_of(it) != CONTROL_PLANE || marks::template_of(it) == self.template(CONTROL_PLANE));
        let wanted =
            Some(digest(&json!([manifests, default_class, is_upgraded.then(|| self.kubeadm.version.to_string())])));
        if status.applied != wanted {
            addons::apply(self.context, workload, manifests, self.kubeadm.pod_cidr, default_class).await?;
            if is_upgraded {
                workload.upgrade_proxy(self.kubeadm.version).await?;
            }
            status.applied = wanted;
        }
        Ok(())
    }

    fn require_distinct_pools(&self) -> Result<()> {
        let mut names: Vec<_> = self.cluster.spec.topology.workers.node_pools.iter().map(|pool| &pool.name).collect();
        names.sort();
        names
            .windows(2)
            .find(|pair| pair[0] == pair[1])
            .map_or(Ok(()), |pair| Err(invalid(format!("Two pools are called {}", pair[0]))))
    }
}
