//! Brings the monitor's objects at the remote site up to date.

use drover_api::ceph::arbiter::CEPH_CLUSTER_READY;
use drover_api::condition::Finding;
use kube::ResourceExt;

use super::Pass;
use super::health::Health;
use super::summary::reason;
use crate::error::Error;
use crate::manifests::{self, Monitor, REVISION_ANNOTATION};
use crate::rook::Source;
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
            // The kubeconfig may have come to lead to another cluster.
            None if stored.in_monmap && crate::quorum::knock(address, self.context.egress).await.is_ok() => {
                let message = format!("A monitor answers at {address}, but the remote site has no Deployment {name}");
                return Err(Error::blocked("RunningElsewhere", message));
            }
            Some(found) => {
                let wanted = deployment["metadata"]["annotations"][REVISION_ANNOTATION].as_str();
                let restarts = found.annotations().get(REVISION_ANNOTATION).map(String::as_str) != wanted;
                if restarts && !can_restart(health, id, is_rook_ready) {
                    return Ok(Some(Finding::yes(
                        "RestartPending",
                        "A change waits until Ceph can spare this monitor",
                    )));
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
}

/// Rook restarts its own monitors while it is not ready.
fn can_restart(health: &Health, id: &str, is_rook_ready: bool) -> bool {
    match health.quorum() {
        Some(quorum) if quorum.includes(id) => is_rook_ready && quorum.survives_restart_of(id),
        // It may be in the very election that needs it.
        Some(quorum) => quorum.stands() || quorum.is_blank(),
        None => !health.is_running(),
    }
}
