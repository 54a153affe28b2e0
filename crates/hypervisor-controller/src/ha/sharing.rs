//! Proves, while a host can still be asked, which other hosts have its guests' disks.

use std::collections::BTreeMap;

use drover_api::kvm::hypervisor::OFFBOARDED;
use drover_api::kvm::recovery::SharedDisks;
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_fleet::{HostView, survey};
use drover_rpc::v1::{Instance, InstanceState};
use kube::ResourceExt;

use super::Guard;

/// Room for a whole host's guests many times over, at a cost that does not grow with the fleet.
const PEERS_ASKED: usize = 16;

/// Whether someone else than its host has its definition.
pub fn can_be_restarted(guest: &Instance) -> bool {
    guest.nova || guest.owner.is_some()
}

impl Guard<'_> {
    pub async fn prove_sharing(&self, hypervisor: &Hypervisor, view: &HostView, status: &mut HypervisorStatus) {
        if view.fault().is_some() {
            return;
        }
        let guests = view.instances.iter().filter(|it| can_be_restarted(it) && it.state() != InstanceState::InTransit);
        let guests: Vec<_> = guests.map(|guest| (&guest.id, guest.revision)).collect();
        if guests.is_empty() || !hypervisor.spec.high_availability {
            return status.shared_disks.clear();
        }
        let ask = async {
            let is_peer = |it: &Hypervisor| {
                let is_alike = |it: &HypervisorStatus| {
                    it.pool == status.pool && it.service_id.is_some() == status.service_id.is_some()
                };
                it.name_any() != view.name
                    && it.condition(OFFBOARDED).is_none()
                    && it.status.as_ref().is_some_and(is_alike)
            };
            let mut names: Vec<_> = self.context.hypervisors.filter(is_peer).iter().map(|it| it.name_any()).collect();
            // Those that follow it by name, so that each host has other peers.
            names.sort_by_cached_key(|name| (*name < view.name, name.clone()));
            names.truncate(PEERS_ASKED);
            let peers: Vec<_> = names.iter().filter_map(|name| self.context.fleet.agent(name).ok()).collect();
            let (source, ids) =
                (self.context.fleet.agent(&view.name).map_err(|_| None)?, guests.iter().map(|it| it.0.clone()));
            let answers = survey::shared_with(&source, ids.clone().collect(), &peers).await.map_err(|_| None)?;

            // For a peer that is silent, what was proved before stands.
            let shares = |host: &String, id: &String| match answers.get(host) {
                Some(shared) => shared.contains(id),
                None => status.shared_disks.iter().any(|it| it.hosts.contains(host) && it.instances.contains(id)),
            };
            let mut groups = BTreeMap::<Vec<_>, Vec<_>>::new();
            for id in ids {
                groups.entry(names.iter().filter(|host| shares(host, &id)).cloned().collect()).or_default().push(id);
            }
            groups.remove(&Vec::new());
            let proved = groups.into_iter().map(|(hosts, instances)| SharedDisks { instances, hosts }).collect();
            if answers.len() == names.len() { Ok(proved) } else { Err(Some(proved)) }
        };
        if let Ok(proved) | Err(Some(proved)) = self.proofs.get(&view.name, &guests, ask).await {
            status.shared_disks = proved;
        }
    }
}
