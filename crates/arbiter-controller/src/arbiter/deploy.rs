//! Brings the monitor's objects at the remote site up to date.

use drover_api::ceph::arbiter::CEPH_CLUSTER_READY;
use drover_api::condition::Finding;
use kube::ResourceExt;

use super::Pass;
use super::health::Health;
use super::summary::reason;
use crate::error::Error;
use crate::ids;
use crate::manifests::{self, Monitor, REVISION_ANNOTATION};
use crate::rook::{CephCluster, Source};
use crate::site::Site;

impl Pass<'_> {
    /// Returns what it is waiting for, if it could not finish.
    pub async fn deploy(&mut self, site: &Site, source: &Source, health: &Health) -> Result<Option<Finding>, Error> {
        let (stored, options) = (self.stored(), &self.arbiter.spec.service);
        let (Some(id), Some(name)) = (&stored.mon_id, &stored.remote_name) else { return Ok(None) };
        if *name != manifests::remote_name(id, source) {
            let message = "The CephCluster is now another Ceph cluster; delete this RemoteArbiter and create it again";
            return Err(Error::blocked("ClusterReplaced", message));
        }

        // The kubeconfig may have come to lead to another cluster, which must not be sent the key.
        if let Some(address) = stored.address.filter(|_| stored.in_monmap && health.deployment.is_none())
            && crate::quorum::knock(address, self.context.egress).await.is_ok()
        {
            let message = format!("A monitor answers at {address}, but the remote site has no Deployment {name}");
            return Err(Error::blocked("RunningElsewhere", message));
        }

        let service = manifests::service(name, options, stored.address, site.services.get(name).as_deref());
        let offered = manifests::addresses(&*site.ensure(&site.services, &service).await?, options);
        let Some(address) = stored.address else {
            self.status.address = offered.first().copied();
            let message = format!("Waiting for an IPv4 address on the remote Service {name}");
            return Ok(offered.is_empty().then(|| Finding::no(reason::WAITING, message)));
        };

        let monitor = Monitor { arbiter: self.arbiter, source, id, name, address, rejoins: stored.rejoins };
        let (secret, config_map, deployment) = (monitor.secret(), monitor.config_map(), monitor.deployment());
        tokio::try_join!(site.ensure(&site.secrets, &secret), site.ensure(&site.config_maps, &config_map))?;

        let is_rook_ready = self.status.conditions.is_true(CEPH_CLUSTER_READY);
        match &health.deployment {
            // Listing the ID sets Rook to work, and until that ends it may take the monitor for a stranger.
            None if !is_rook_ready && !stored.in_monmap => return Ok(None),
            Some(found) => {
                let wanted = deployment["metadata"]["annotations"][REVISION_ANNOTATION].as_str();
                let restarts = found.annotations().get(REVISION_ANNOTATION).map(String::as_str) != wanted;
                if restarts && !self.begin_restart(&source.cluster, health, id).await? {
                    return Ok(Some(Finding::yes(
                        "RestartPending",
                        "A change waits until Ceph can spare this monitor",
                    )));
                }
                let is_back = health.pod_revision() == wanted && health.quorum().is_some_and(|it| it.includes(id));
                if is_back && !restarts && ids::restarting(&source.cluster) == Some(id) {
                    self.context.rook.clusters.patch(&source.cluster, ids::restart_patch(None)).await?;
                }
            }
            None => {}
        }
        site.ensure(&site.deployments, &deployment).await?;

        if !offered.is_empty() && !offered.contains(&address) {
            let message = format!(
                "The remote Service {name} has moved from {address} to {}, and a monitor cannot. Give it back its \
                 address, or replace this RemoteArbiter",
                offered[0]
            );
            return Err(Error::blocked("AddressChanged", message));
        }
        Ok(None)
    }

    /// Returns whether the monitor may restart now. One that votes takes the turn to do so.
    async fn begin_restart(&self, cluster: &CephCluster, health: &Health, id: &str) -> Result<bool, Error> {
        // Rook restarts its own monitors while it is not ready.
        let is_rook_ready = self.status.conditions.is_true(CEPH_CLUSTER_READY);
        let is_cut_off = health.is_long_absent && is_rook_ready;
        match health.quorum() {
            Some(quorum) if quorum.includes(id) => {
                let may = is_rook_ready
                    && ids::restarting(cluster).is_none_or(|other| other == id)
                    && quorum.survives_restart_of(id, &ids::unlisted(cluster));
                if may {
                    self.context.rook.clusters.patch(cluster, ids::restart_patch(Some(id))).await?;
                }
                Ok(may)
            }
            // It may be in the very election that needs it.
            Some(quorum) => Ok(quorum.stands() || quorum.is_blank() || is_cut_off),
            None => Ok(!health.is_running()),
        }
    }
}
