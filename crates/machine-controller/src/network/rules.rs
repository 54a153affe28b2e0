//! Which networks may be used, and by whom. In a conflict the older object wins. Pure functions.

use std::sync::Arc;

use drover_api::machines::network::Isolation;
use drover_api::machines::{NetworkConfiguration, NetworkNamespace, READY};
use drover_runtime::{Problem, key};
use kube::{Resource, ResourceExt};

use super::addresses::{cidr, overlap};
use crate::context::Result;

pub struct Rules {
    pub networks: Vec<Arc<NetworkConfiguration>>,
    pub segments: Vec<Arc<NetworkNamespace>>,
}

fn is_older<K: Resource>(a: &K, b: &K) -> bool {
    let rank = |it: &K| (it.creation_timestamp().map(|time| time.0), key(it));
    rank(a) < rank(b)
}

fn overlaps(a: &str, b: &str) -> bool {
    cidr(a).is_ok_and(|a| cidr(b).is_ok_and(|b| overlap(a, b)))
}

/// Its VLAN and range never change, so the verdict on those stands through any edit.
fn has_lost(network: &NetworkConfiguration) -> bool {
    matches!(network.status.as_ref().and_then(|status| status.conditions.reason(READY)), Some("Overlap" | "VlanShared"))
}

impl Rules {
    pub fn segment_of(&self, network: &NetworkConfiguration) -> Option<&Arc<NetworkNamespace>> {
        let net = cidr(&network.spec.cidr).ok()?;
        let covers = |it: &&Arc<NetworkNamespace>| {
            it.metadata.namespace == network.metadata.namespace
                && cidr(&it.spec.cidr).is_ok_and(|range| range.contains(&net))
        };
        self.segments.iter().filter(covers).reduce(|a, b| if is_older(&**a, &**b) { a } else { b })
    }

    /// The strict NetworkNamespace that it is in.
    pub fn wall(&self, network: &NetworkConfiguration) -> Option<String> {
        self.segment_of(network)
            .filter(|segment| segment.spec.isolation == Isolation::Strict)
            .map(|segment| key(&**segment))
    }

    pub fn may_use(&self, namespace: &str, network: &NetworkConfiguration) -> bool {
        network.namespace().as_deref() == Some(namespace)
            || self.segment_of(network).is_some_and(|it| {
                it.spec.allowed_namespaces.iter().any(|allowed| allowed == "*" || allowed == namespace)
            })
    }

    /// Whether a VLAN is closed to interfaces that have no network.
    pub fn is_walled(&self, vlan: u16) -> bool {
        let claims = |it: &Arc<NetworkConfiguration>| {
            vlan != 0 && it.spec.vlan_id() == vlan && self.wall(it).is_some() && !has_lost(it)
        };
        self.networks.iter().any(claims)
    }

    pub fn check_network(&self, network: &NetworkConfiguration) -> Result<()> {
        let (vlan, wall) = (network.spec.vlan_id(), self.wall(network));
        if let Some(wall) = wall.as_ref().filter(|_| vlan == 0) {
            return Err(Problem::new(
                "VlanShared",
                format!("It is in the strict NetworkNamespace {wall}, so it needs a VLAN"),
            ));
        }
        // One that has lost a conflict of its own claims nothing.
        let rivals = self.networks.iter().filter(|other| is_older(&***other, network) && !has_lost(other));
        for other in rivals {
            let (is_on_vlan, is_beside) =
                (other.spec.vlan_id() == vlan, other.metadata.namespace == network.metadata.namespace);
            let rival = if is_beside { key(&**other) } else { "another namespace's network".into() };
            if (is_on_vlan || is_beside) && overlaps(&other.spec.cidr, &network.spec.cidr) {
                return Err(Problem::new("Overlap", format!("It overlaps {rival}, which has {}", other.spec.cidr)));
            } else if is_on_vlan && self.wall(other) != wall {
                return Err(Problem::new(
                    "VlanShared",
                    format!("It shares VLAN {vlan} with {rival}, and one of the two is isolated"),
                ));
            }
        }
        Ok(())
    }

    pub fn check_segment(&self, segment: &NetworkNamespace) -> Result<()> {
        cidr(&segment.spec.cidr)?;
        let mut older = self
            .segments
            .iter()
            .filter(|it| it.metadata.namespace == segment.metadata.namespace && is_older(&***it, segment));
        let rival = older.find(|other| overlaps(&other.spec.cidr, &segment.spec.cidr));
        rival.map_or(Ok(()), |it| {
            Err(Problem::new("Overlap", format!("It overlaps {}, which has {}", it.name_any(), it.spec.cidr)))
        })
    }
}
