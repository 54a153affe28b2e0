//! RemoteArbiter: reserves an ID, runs the monitor, and reports what Ceph says of it.

mod deploy;
mod health;
mod removal;
mod summary;

use std::sync::Arc;
use std::time::Duration;

use drover_api::ceph::arbiter::{
    ARBITER_DEPLOYMENT_READY, CEPH_CLUSTER_CONFIGURED, CEPH_CLUSTER_READY, REMOTE_CLUSTER_READY, RemoteArbiterStatus,
};
use drover_api::ceph::{READY, RemoteArbiter, RemoteCluster, State};
use drover_api::condition::Finding;
use drover_runtime::{Next, Reconciler, key};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::json;

use self::health::Health;
use self::summary::reason;
use crate::context::{Context, FINALIZER, cluster_key, next_check};
use crate::error::Error;
use crate::ids::{self, Standing};
use crate::manifests;
use crate::rook::{CephCluster, Source};
use crate::site::Site;

/// Ceph sends no events, so it is asked this often while something is amiss.
const TROUBLE_INTERVAL: Duration = Duration::from_secs(5);
/// And this often just after the monitor has started.
const JOIN_INTERVAL: Duration = Duration::from_millis(300);

pub struct Arbiters<'a>(pub &'a Context);

/// One look at one arbiter.
struct Pass<'a> {
    context: &'a Context,
    arbiter: &'a RemoteArbiter,
    status: &'a mut RemoteArbiterStatus,
}

impl Reconciler for Arbiters<'_> {
    type Object = RemoteArbiter;
    type Error = Error;
    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = reason::ROUTINE;

    fn report_failure(status: &mut RemoteArbiterStatus, reason: &str, message: &str) {
        let state = if status.state == State::Deleting { State::Deleting } else { State::Error };
        summary::announce(status, state, Finding::unknown(reason, message));
    }

    async fn reconcile(&self, arbiter: &RemoteArbiter, status: &mut RemoteArbiterStatus) -> Result<Next, Error> {
        let context = self.0;
        if context.arbiters.set_finalizer(arbiter, FINALIZER, true).await? {
            return Ok(Next::OnChange);
        }
        let cluster = context.clusters.get(&cluster_key(arbiter));
        let site = context.sites.lock().get(&cluster_key(arbiter)).cloned();
        // After a restart, the site's first check is a moment away.
        let is_ready =
            |cluster: &Arc<RemoteCluster>| cluster.status.as_ref().is_some_and(|it| it.conditions.is_true(READY));
        if site.is_none() && cluster.as_ref().is_some_and(is_ready) {
            return Ok(Next::OnChange);
        }
        let mut pass = Pass { context, arbiter, status };
        if arbiter.metadata.deletion_timestamp.is_some() {
            pass.remove(cluster.as_deref(), site.as_deref()).await
        } else {
            pass.maintain(cluster.as_deref(), site.as_deref()).await
        }
    }
}

impl Pass<'_> {
    async fn maintain(&mut self, cluster: Option<&RemoteCluster>, site: Option<&Site>) -> Result<Next, Error> {
        self.keep_inline_cluster(cluster).await?;
        let site = self.report_site(cluster, site);
        let source = self.read_rook().await?;
        match &source {
            Some(source) => match self.reserve_id(source, site.is_some()).await {
                Err(error @ Error::Blocked { .. }) => {
                    self.status.conditions.set(CEPH_CLUSTER_CONFIGURED, error.finding());
                }
                result => result?,
            },
            None => self.status.conditions.remove(CEPH_CLUSTER_CONFIGURED),
        }
        let health = self.observe(site).await;
        // Its store is now useless, and counting the rejoin gives it another.
        if health.is_out_of_monmap && self.stored().in_monmap {
            self.status.rejoins += 1;
        }

        let configured = self.status.conditions.is_true(CEPH_CLUSTER_CONFIGURED);
        let deployed = match site.zip(source.as_ref()).filter(|_| configured) {
            Some((site, source)) => self.deploy(site, source, &health).await,
            None => Ok(None),
        };
        match &deployed {
            Ok(Some(finding)) => self.status.conditions.set(ARBITER_DEPLOYMENT_READY, finding.clone()),
            Err(error) => self.status.conditions.set(ARBITER_DEPLOYMENT_READY, error.finding()),
            Ok(None) => {}
        }
        summary::sum_up(self.status);

        Ok(match deployed {
            Ok(None) if self.status.state == State::Ready => next_check(&self.arbiter.spec.check_interval),
            _ if health.has_just_started(Timestamp::now()) && self.status.state != State::Ready => {
                Next::After(JOIN_INTERVAL)
            }
            _ => Next::After(TROUBLE_INTERVAL),
        })
    }

    /// The status as the API server has it. Nothing is done at the remote site that it does not record.
    fn stored(&self) -> RemoteArbiterStatus {
        self.arbiter.status.clone().unwrap_or_default()
    }

    async fn keep_inline_cluster(&self, found: Option<&RemoteCluster>) -> Result<(), Error> {
        let Some(mut spec) = self.arbiter.spec.remote_cluster.spec.clone() else { return Ok(()) };
        spec.accesskey_ref.get_or_insert_default().name.get_or_insert_with(|| self.arbiter.name_any());
        let (clusters, name) = (&self.context.clusters, self.arbiter.remote_cluster_name());
        let is_ours = |found: &RemoteCluster| {
            found.owner_references().iter().any(|owner| Some(&owner.uid) == self.arbiter.metadata.uid.as_ref())
        };
        match found {
            Some(found) if found.spec == spec => Ok(()),
            Some(found) if !is_ours(found) => {
                Err(Error::blocked("NameTaken", format!("RemoteCluster {name} exists, and is not this arbiter's")))
            }
            Some(found) => {
                let key = spec.accesskey_ref.as_ref().and_then(|secret| secret.key.clone());
                let mut patch = json!({"spec": spec});
                patch["spec"]["accesskeyRef"]["key"] = json!(key);
                Ok(clusters.patch(found, patch).await.map(drop)?)
            }
            None => {
                let named =
                    ObjectMeta { name: Some(name), namespace: self.arbiter.namespace(), ..ObjectMeta::default() };
                let metadata = self.context.runtime.scope.child_of(self.arbiter, named);
                Ok(clusters.create(&RemoteCluster { metadata, spec, status: None }).await.map(drop)?)
            }
        }
    }

    /// Returns the site if this arbiter may use it.
    fn report_site<'s>(&mut self, cluster: Option<&RemoteCluster>, site: Option<&'s Site>) -> Option<&'s Site> {
        let name = self.arbiter.remote_cluster_name();
        let is_closed = cluster.is_some_and(|cluster| cluster.metadata.deletion_timestamp.is_some());
        let finding = match cluster.map(|cluster| cluster.status.clone().unwrap_or_default()) {
            Some(_) if is_closed && self.status.remote_name.is_none() => {
                Finding::no("RemoteClusterDeleted", format!("RemoteCluster {name} is being deleted"))
            }
            Some(_) if site.is_some() => Finding::yes("OK", ""),
            Some(status) if status.state == State::Error => {
                Finding::no("RemoteClusterFailing", format!("RemoteCluster {name}: {}", status.message))
            }
            None if self.arbiter.spec.remote_cluster.name.is_some() => {
                Finding::no("RemoteClusterMissing", format!("There is no RemoteCluster {name} in this namespace"))
            }
            _ => Finding::no(reason::WAITING, format!("RemoteCluster {name} is being checked")),
        };
        let site = site.filter(|_| finding.holds == Some(true));
        self.status.conditions.set(REMOTE_CLUSTER_READY, finding);
        site
    }

    async fn read_rook(&mut self) -> Result<Option<Source>, Error> {
        let source = self.context.rook.source(self.arbiter, &self.context.secrets).await;
        let finding = match &source {
            Ok(source) if source.cluster.phase() == "Ready" => Finding::yes("OK", ""),
            Ok(source) => {
                let message = format!("The CephCluster's phase is {:?}, and not Ready", source.cluster.phase());
                Finding::no(reason::ROOK_BUSY, message)
            }
            Err(Error::Kubernetes(_)) => return source.map(Some),
            Err(error) => error.finding(),
        };
        self.status.conditions.set(CEPH_CLUSTER_READY, finding);
        Ok(source.ok())
    }

    /// Also lists the ID again if someone has taken it off. A new one is taken only if the monitor `can_start`.
    async fn reserve_id(&mut self, source: &Source, can_start: bool) -> Result<(), Error> {
        let id = match self.status.mon_id.clone() {
            Some(id) => id,
            None if can_start && self.status.conditions.is_true(CEPH_CLUSTER_READY) => {
                let is_sibling = |other: &RemoteArbiter| other.ceph_namespace() == self.arbiter.ceph_namespace();
                let siblings = self.context.arbiters.filter(is_sibling);
                let held = siblings.iter().filter_map(|sibling| sibling.status.as_ref()?.mon_id.clone());
                let taken: Vec<_> = held.chain(source.monitor_names.clone()).collect();
                ids::choose(&source.cluster, &key(self.arbiter), &self.arbiter.spec.mon_id_prefix, &taken)?
            }
            None => return Ok(()),
        };
        self.set_standing(&source.cluster, &id, Standing::Listed).await?;
        self.status.conditions.set(CEPH_CLUSTER_CONFIGURED, listed(&id));
        self.status.remote_name.get_or_insert_with(|| manifests::remote_name(&id, source));
        self.status.mon_id = Some(id);
        Ok(())
    }

    async fn set_standing(&self, cluster: &CephCluster, id: &str, standing: Standing) -> Result<(), Error> {
        if let Some(patch) = ids::patch(cluster, &key(self.arbiter), id, standing)? {
            self.context.rook.clusters.patch(cluster, patch).await?;
        }
        Ok(())
    }

    async fn observe(&mut self, site: Option<&Site>) -> Health {
        let health = Health::observe(site, self.status, self.context.egress).await;
        health.report(self.status, Timestamp::now());
        health
    }
}

fn listed(id: &str) -> Finding {
    Finding::yes("OK", format!("{id} is in externalMonIDs"))
}

pub fn register_metrics(context: &Context) {
    let arbiters = context.arbiters.clone();
    context.runtime.metrics.gauge("arbiter_ready", "Whether each arbiter is in quorum and reachable", move || {
        let sample = |arbiter: Arc<RemoteArbiter>| {
            let is_ready = arbiter.status.as_ref().is_some_and(|status| status.conditions.is_true(READY));
            (vec![("arbiter", key(&*arbiter))], f64::from(u8::from(is_ready)))
        };
        arbiters.all().into_iter().map(sample).collect()
    });
}
