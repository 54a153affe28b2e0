//! Groups' members.

use std::collections::BTreeSet;

use drover_api::keystone::Origin;
use drover_openstack::Method;
use serde::Deserialize;
use serde_json::json;

use crate::pass::{Findings, Pass, Stop};

const ADDED: &str = "addedMemberIDs";

pub async fn has(pass: &Pass<'_>, group_id: &str, user_id: &str) -> Result<bool, Stop> {
    Ok(pass.collection().keystone().get(&["groups", group_id, "users", user_id]).await?.is_some())
}

/// Without a list of `wanted` members, only those that we added earlier are removed.
pub async fn apply(pass: &Pass<'_>, wanted: Option<&[String]>, findings: &mut Findings) -> Result<(), Stop> {
    let mut added =
        findings.notes.get(ADDED).and_then(|ids| BTreeSet::<String>::deserialize(ids).ok()).unwrap_or_default();
    if wanted.is_none() && added.is_empty() {
        return Ok(());
    }
    let (keystone, group) = (pass.collection().keystone(), findings.record.id.clone().unwrap_or_default());
    let listed = keystone.call(Method::GET, &["groups", &group, "users"], &[], None).await?;
    let present: BTreeSet<_> = listed["users"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|user| Some(user["id"].as_str()?.to_owned()))
        .collect();
    let is_exact = wanted.is_some() && findings.record.origin == Some(Origin::Created);
    let wanted: BTreeSet<_> = wanted.unwrap_or_default().iter().cloned().collect();

    let ours = if is_exact { &present | &added } else { added.clone() };
    let changes = async {
        for user in wanted.difference(&present) {
            if listed["truncated"] == true && has(pass, &group, user).await? {
                continue;
            }
            findings.wrote = true;
            added.insert(user.clone());
            keystone.call(Method::PUT, &["groups", &group, "users", user], &[], None).await?;
        }
        for user in ours.difference(&wanted).filter(|user| **user != pass.token.user.id) {
            findings.wrote = true;
            keystone.delete(&["groups", &group, "users", user]).await?;
            added.remove(user);
        }
        Ok(())
    };
    let result = changes.await;
    findings.notes.insert(ADDED.into(), json!(added));
    result
}
