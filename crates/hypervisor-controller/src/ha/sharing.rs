//! Proves, while a host can still be asked, which other hosts have its guests' disks.

use std::collections::BTreeMap;
use std::time::Instant;

use drover_api::kvm::hypervisor::OFFBOARDED;
use drover_api::kvm::recovery::SharedDisks;
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_fleet::{HostView, survey};
use drover_rpc::v1::{Instance, InstanceState};
use kube::ResourceExt;

use super::Guard;
use crate::memo::KEEP_A_NO;

/// Room for a whole host's guests many times over, at a cost that does not grow with the fleet.
const PEERS_ASKED: usize = 16;

/// Whether someone else than its host has its definition.
pub fn can_be_restarted(guest: &Instance) -> bool {
    guest.nova || guest.owner.is_some()
}

/// Which peers have one guest's disks.
#[derive(Clone)]
pub struct Proof {
    id: String,
    revision: u64,
    hosts: Vec<String>,
    made: Instant,
}

impl Guard<'_> {
    pub async fn prove_sharing(&self, hypervisor: &Hypervisor, view: &HostView, status: &mut HypervisorStatus) {
        if view.fault().is_some() {
            return;
        }
        let guests = view.instances.iter().filter(|it| can_be_restarted(it) && it.state() != InstanceState::InTransit);
        let guests: BTreeMap<_, _> = guests.map(|guest| (&guest.id, guest.revision)).collect();
        if guests.is_empty() || !hypervisor.spec.high_availability {
            return status.shared_disks.clear();
        }
        let ask = self.prove(&view.name, &guests, status);
        if let Ok(proofs) | Err(Some(proofs)) = self.proofs.get(&view.name, &guests, ask).await {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for proof in proofs.into_iter().filter(|proof| !proof.hosts.is_empty()) {
                groups.entry(proof.hosts).or_default().push(proof.id);
            }
            status.shared_disks =
                groups.into_iter().map(|(hosts, instances)| SharedDisks { instances, hosts }).collect();
        }
    }

    /// A drain changes the guests with each move, so those that were proved a moment ago are not asked about again.
    /// Such an answer is kept as briefly as one that lacks a peer's.
    async fn prove(
        &self,
        host: &str,
        revisions: &BTreeMap<&String, u64>,
        status: &HypervisorStatus,
    ) -> Result<Vec<Proof>, Option<Vec<Proof>>> {
        let mut proofs = self.proofs.last(host).unwrap_or(Err(None)).unwrap_or_else(Option::unwrap_or_default);
        proofs.retain(|it| revisions.get(&it.id) == Some(&it.revision) && it.made.elapsed() < KEEP_A_NO);
        let (mut unproved, mut is_complete) = (revisions.clone(), proofs.is_empty());
        for proof in &proofs {
            unproved.remove(&proof.id);
        }

        if !unproved.is_empty() {
            let (fleet, names) = (&self.context.fleet, self.peers_of(host, status));
            let peers: Vec<_> = names.iter().filter_map(|name| fleet.agent(name).ok()).collect();
            let (source, ids) = (fleet.agent(host).map_err(|_| None)?, unproved.keys().copied().cloned().collect());
            let answers = survey::shared_with(&source, ids, &peers).await.map_err(|_| None)?;
            is_complete &= answers.len() == names.len();
            // For a peer that is silent, what was proved before stands.
            let shares = |host: &String, id: &String| match answers.get(host) {
                Some(shared) => shared.contains(id),
                None => status.shared_disks.iter().any(|it| it.hosts.contains(host) && it.instances.contains(id)),
            };
            proofs.extend(unproved.into_iter().map(|(id, revision)| {
                let hosts = names.iter().filter(|host| shares(host, id)).cloned().collect();
                Proof { id: id.clone(), revision, hosts, made: Instant::now() }
            }));
            proofs.sort_by(|a, b| a.id.cmp(&b.id));
        }
        if is_complete { Ok(proofs) } else { Err(Some(proofs)) }
    }

    fn peers_of(&self, host: &str, status: &HypervisorStatus) -> Vec<String> {
        let is_alike =
            |it: &HypervisorStatus| it.pool == status.pool && it.service_id.is_some() == status.service_id.is_some();
        let is_peer = |it: &Hypervisor| {
            it.name_any() != host && it.condition(OFFBOARDED).is_none() && it.status.as_ref().is_some_and(is_alike)
        };
        let mut names: Vec<_> = self.context.hypervisors.filter(is_peer).iter().map(|it| it.name_any()).collect();
        // Those that follow it by name, so that each host has other peers.
        names.sort_by_cached_key(|name| (**name < *host, name.clone()));
        names.truncate(PEERS_ASKED);
        names
    }
}
