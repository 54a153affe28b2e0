//! Proves, while a host can still be asked, which other hosts have its guests' disks.

use std::collections::BTreeMap;

use drover_api::kvm::hypervisor::READY;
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
    guest.nova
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
                it.name_any() != view.name
                    && it.condition(READY).is_some_and(|ready| ready.status == "True")
                    && it.status.as_ref().is_some_and(|it| {
                        it.pool == status.pool && it.service_id.is_some() == status.service_id.is_some()
                    })
            };
            let mut names: Vec<_> = self.context.hypervisors.filter(is_peer).iter().map(|it| it.name_any()).collect();
            // Those that follow it by name, so that each host has other peers.
            names.sort_by_cached_key(|name| (*name < view.name, name.clone()));
            let peers: Vec<_> =
                names.iter().filter_map(|name| self.context.fleet.agent(name).ok()).take(PEERS_ASKED).collect();
            let source =
                self.context.fleet.agent(&view.name).ok().filter(|_| !peers.is_empty()).ok_or("nobody to ask")?;
            let ids = guests.iter().map(|(id, _)| (*id).clone()).collect();
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for (id, hosts) in
                BTreeMap::from_iter(survey::sharers(&source, ids, &peers).await.map_err(|it| it.to_string())?)
            {
                groups.entry(hosts).or_default().push(id);
            }
            Ok(groups.into_iter().map(|(hosts, instances)| SharedDisks { instances, hosts }).collect())
        };
        // If the host is dying just now, what was proved before stands.
        if let Ok(proved) = self.proofs.get(&view.name, &guests, ask).await {
            status.shared_disks = proved;
        }
    }
}
