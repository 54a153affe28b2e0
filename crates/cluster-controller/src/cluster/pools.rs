//! What each pool's nodes should be, and how many.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use drover_api::clusters::cluster::{KubernetesClusterStatus, NodePool};
use drover_api::units::MIB;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::autoscale::{self, Pressure};
use super::marks::{CONTROL_PLANE, has_joined, is_leaving, pool_of};
use super::plan::Pool;
use super::sight::Sight;
use super::{Pass, digest, usage};
use crate::context::Result;

impl Pass<'_> {
    fn pool(&self, name: &str) -> Option<&NodePool> {
        self.cluster.spec.topology.workers.node_pools.iter().find(|pool| pool.name == name)
    }

    pub(super) fn class(&self, pool: &str) -> Option<&String> {
        self.pool(pool)
            .map_or(&self.cluster.spec.topology.control_plane.machine_class, |pool| &pool.machine_class)
            .as_ref()
    }

    pub(super) fn labels(&self, pool: &str) -> BTreeMap<String, String> {
        let (data, own) = (
            &self.cluster.spec.data,
            self.pool(pool).map_or(&self.cluster.spec.topology.control_plane.metadata, |pool| &pool.metadata),
        );
        let place = [("region", &data.region), ("zone", &data.zone)];
        place
            .iter()
            .filter_map(|(key, value)| Some((format!("topology.kubernetes.io/{key}"), (*value).clone()?)))
            .chain(own.labels.clone())
            .collect()
    }

    /// A digest of all that a node of the pool cannot change.
    pub(super) fn template(&self, pool: &str) -> String {
        let (spec, settings) = (&self.provider.spec, self.kubeadm.settings);
        let api =
            (pool == CONTROL_PLANE).then_some((&settings.api_server.admission_plugins, &settings.image_repository));
        let machine = json!([
            self.class(pool),
            spec.machine_provider_ref,
            spec.node_distribution,
            spec.node_disk_size,
            self.cluster.spec.network_ref
        ]);
        digest(&json!([self.kubeadm.version.to_string(), machine, settings.dns.upstream_servers, api]))
    }

    /// Whether a new node of the pool would take the pod, as far as its selector and its requests tell.
    fn would_take(&self, pool: &NodePool, pod: &Pod) -> bool {
        let labels = self.labels(&pool.name);
        let mut selector = pod.spec.iter().flat_map(|spec| spec.node_selector.iter().flatten());
        let class = pool.machine_class.as_ref().and_then(|name| self.context.classes.get(name));
        let [cores, bytes] = usage::requests(pod);
        let is_enough = class.is_none_or(|class| {
            let cpus: u32 =
                [class.spec.cpu.sockets, class.spec.cpu.cores, class.spec.cpu.threads].into_iter().flatten().product();
            cores <= f64::from(cpus) && bytes <= class.spec.memory.quantity.bytes(MIB).unwrap_or(0) as f64
        });
        is_enough
            && selector.all(|(key, value)| {
                labels.get(key) == Some(value) || ["kubernetes.io/os", "kubernetes.io/arch"].contains(&&**key)
            })
    }

    /// The control plane first.
    pub(super) fn pools(
        &self,
        sight: &Sight,
        idle_since: &mut HashMap<String, Instant>,
        status: &mut KubernetesClusterStatus,
    ) -> Result<Vec<Pool>> {
        self.require_distinct_pools()?;
        let (topology, thresholds) =
            (&self.cluster.spec.topology, self.context.settings.of(&self.cluster.namespace().unwrap_or_default()));
        let mut waiting: Vec<_> =
            sight.pods.iter().filter_map(|pod| Some((usage::unschedulable_since(pod)?, pod))).collect();
        let mut sizes = BTreeMap::new();
        for (pool, bounds) in topology
            .workers
            .node_pools
            .iter()
            .filter_map(|pool| Some((pool, pool.autoscaling.as_ref().filter(|it| it.enabled)?)))
        {
            let now = status.pool_sizes.get(&pool.name).copied().unwrap_or(pool.replicas);
            let members: Vec<_> = sight.members.iter().filter(|member| member.pool == pool.name).collect();
            let is_sound = members.len() == now as usize
                && members.iter().all(|it| it.is_ready && !it.is_leaving && it.template == self.template(&pool.name));
            // A node that has died must not keep the pool from growing for its pods.
            let staying = || self.machines.iter().filter(|it| pool_of(it) == pool.name && !is_leaving(it));
            let is_settled = staying().count() >= now as usize && staying().all(|machine| has_joined(machine));
            let since = waiting.iter().filter(|(_, pod)| self.would_take(pool, pod)).map(|(since, _)| *since).min();
            // Each pod grows one pool only.
            waiting.retain(|(_, pod)| (is_settled && now >= bounds.max_replicas) || !self.would_take(pool, pod));
            let was_idle = idle_since.remove(&pool.name);
            if is_sound
                && since.is_none()
                && autoscale::is_idle(&members.iter().map(|it| it.load).collect::<Vec<_>>(), &thresholds)
            {
                idle_since.insert(pool.name.clone(), was_idle.unwrap_or_else(Instant::now));
            }
            // A node that has only just become ready has not had its chance to take the pod.
            let since = since.map(|since| {
                since.max(sight.newest_node).duration_until(Timestamp::now()).try_into().unwrap_or_default()
            });
            let pressure =
                Pressure { is_settled, wanted_for: since, idle_for: idle_since.get(&pool.name).map(Instant::elapsed) };
            sizes.insert(pool.name.clone(), autoscale::size(now, bounds, &pressure, &thresholds));
        }
        status.pool_sizes = sizes;

        let workers = topology
            .workers
            .node_pools
            .iter()
            .map(|pool| (&*pool.name, *status.pool_sizes.get(&pool.name).unwrap_or(&pool.replicas)));
        let all = [(CONTROL_PLANE, topology.control_plane.replicas)].into_iter().chain(workers);
        Ok(all
            .map(|(name, replicas)| Pool {
                name: name.into(),
                replicas: replicas as usize,
                template: self.template(name),
            })
            .collect())
    }
}
