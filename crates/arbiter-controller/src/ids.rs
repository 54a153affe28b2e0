//! Monitor IDs. An annotation on the CephCluster names each ID's arbiter.
//!
//! It is written in the same conditional patch as `externalMonIDs`, so two arbiters cannot both win. It outlasts the
//! listing, so an ID is not handed out while its last owner is still in the monmap.

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::error::Error;
use crate::rook::CephCluster;

const PREFIX: &str = "arbiter.ceph.c5c3.io/";
/// The owner of an ID whose monitor may still be in the monmap, or even come back.
const LOST: &str = "lost";
/// Names the one voting arbiter that may restart. Two that went together would each count on the other's vote.
const RESTARTING: &str = "ceph.c5c3.io/restarting";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Rook leaves the monitor alone.
    Listed,
    /// Rook takes it out of the monmap.
    Unlisted,
    Released,
    /// Unlisted, and never used again.
    Lost,
}

fn claims(cluster: &CephCluster) -> impl Iterator<Item = (&str, &str)> {
    cluster.annotations().iter().filter_map(|(key, owner)| Some((key.strip_prefix(PREFIX)?, owner.as_str())))
}

fn owner_of<'a>(cluster: &'a CephCluster, id: &str) -> Option<&'a str> {
    claims(cluster).find_map(|(claimed, owner)| (claimed == id).then_some(owner))
}

fn is_listed(cluster: &CephCluster, id: &str) -> bool {
    cluster.spec.mon.external_ids.iter().any(|listed| listed == id)
}

pub fn claimed_by<'a>(cluster: &'a CephCluster, owner: &str) -> Option<&'a str> {
    claims(cluster).find_map(|(id, claimant)| (claimant == owner).then_some(id))
}

/// The monitors that Rook may remove at any moment.
pub fn unlisted(cluster: &CephCluster) -> Vec<&str> {
    claims(cluster).map(|(id, _)| id).filter(|id| !is_listed(cluster, id)).collect()
}

pub fn restarting(cluster: &CephCluster) -> Option<&str> {
    cluster
        .annotations()
        .get(RESTARTING)
        .map(String::as_str)
        .filter(|id| owner_of(cluster, id).is_some_and(|owner| owner != LOST))
}

/// The merge patch that gives the turn to restart to `id`, or to nobody.
pub fn restart_patch(id: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {RESTARTING: id}}})
}

/// The ID that `owner` has, or else the first one that is free and not `taken`.
pub fn choose(cluster: &CephCluster, owner: &str, prefix: &str, taken: &[String]) -> Result<String, Error> {
    let is_free = |id: &String| !taken.contains(id) && !is_listed(cluster, id) && owner_of(cluster, id).is_none();
    let first_free = || ('a'..='z').map(|letter| format!("{prefix}{letter}")).find(is_free);
    let exhausted = || Error::blocked("NoFreeId", format!("{prefix}a to {prefix}z are taken; use another monIdPrefix"));
    claimed_by(cluster, owner).map(str::to_owned).or_else(first_free).ok_or_else(exhausted)
}

/// The merge patch that gives `id` this standing, if one is needed. Another arbiter's ID is left alone.
pub fn patch(cluster: &CephCluster, owner: &str, id: &str, standing: Standing) -> Result<Option<Value>, Error> {
    let current = owner_of(cluster, id);
    match current.filter(|current| *current != owner) {
        Some(other) if standing == Standing::Listed => {
            return Err(Error::blocked("IdTaken", format!("The CephCluster's annotation {PREFIX}{id} names {other}")));
        }
        Some(_) => return Ok(None),
        None => {}
    }
    let (listed, claimant) = match standing {
        Standing::Listed => (true, Some(owner)),
        Standing::Unlisted => (false, Some(owner)),
        Standing::Released => (false, None),
        Standing::Lost => (false, Some(LOST)),
    };
    if (listed, claimant) == (is_listed(cluster, id), current) {
        return Ok(None);
    }
    let others = cluster.spec.mon.external_ids.iter().map(String::as_str).filter(|other| *other != id);
    let ids: Vec<_> = others.chain(listed.then_some(id)).collect();
    let still_restarting = restarting(cluster).filter(|other| *other != id || claimant == Some(owner));
    Ok(Some(json!({
        "metadata": {"annotations": {format!("{PREFIX}{id}"): claimant, RESTARTING: still_restarting}},
        "spec": {"mon": {"externalMonIDs": ids}},
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster() -> CephCluster {
        let annotations = json!({"arbiter.ceph.c5c3.io/ext-b": "ns/leaving", "arbiter.ceph.c5c3.io/ext-c": "ns/ours"});
        let spec = json!({"mon": {"externalMonIDs": ["ext-a", "ext-c"]}});
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap()
    }

    #[test]
    fn an_id_is_free_only_if_nobody_lists_claims_or_uses_it() {
        assert_eq!(choose(&cluster(), "ns/new", "ext-", &["ext-d".into()]).unwrap(), "ext-e");
        assert_eq!(choose(&cluster(), "ns/ours", "ext-", &[]).unwrap(), "ext-c");
        let all: Vec<_> = ('a'..='z').map(|letter| format!("x{letter}")).collect();
        assert!(choose(&cluster(), "ns/new", "x", &all).is_err());
        assert_eq!(unlisted(&cluster()), ["ext-b"]);
    }

    #[test]
    fn only_our_own_id_is_edited() {
        let patch = |id, standing| patch(&cluster(), "ns/ours", id, standing);
        assert_eq!(patch("ext-c", Standing::Listed).unwrap(), None);
        assert_eq!(patch("ext-b", Standing::Released).unwrap(), None);
        assert!(patch("ext-b", Standing::Listed).is_err());
        let released = patch("ext-c", Standing::Released).unwrap().unwrap();
        assert_eq!(released["spec"]["mon"]["externalMonIDs"], json!(["ext-a"]));
        assert_eq!(released["metadata"]["annotations"], json!({"arbiter.ceph.c5c3.io/ext-c": null, RESTARTING: null}));
    }
}
