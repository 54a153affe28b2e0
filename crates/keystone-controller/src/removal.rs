//! What happens to the resource when its object is deleted.

use std::collections::BTreeSet;
use std::time::Duration;

use drover_api::keystone::{ManagementPolicy, Origin, RoleAssignment};
use drover_openstack::{Cloud, Token};
use serde_json::json;
use tokio::time::timeout;
use tracing::info;

use crate::collection::{Collection, Fields, object, text};
use crate::context::finalizer;
use crate::graph::Node;
use crate::kinds::{Extra, Kind, grant};
use crate::pass::{Findings, Pass, Stop, Subject};
use crate::references::{Resolution, Wait};
use crate::{converge, credential, members, upkeep};

/// A message names this many of the things that are in the way.
const NAMED: usize = 5;
/// Another cloud that hangs must not hold up deletions in this one.
const OTHER_LOGIN_PATIENCE: Duration = Duration::from_secs(3);

/// There is no success to report, because the object is then gone.
pub async fn remove(subject: &Subject<'_>, resolution: &Resolution, findings: &Findings) -> Stop {
    let (node, ours) = (Node { kind: subject.shape.kind, key: subject.key.clone() }, finalizer(subject.shape.kind));
    let kept = upkeep::kept_guards(subject.context, &node, subject.metadata);
    let finalizers = kept.as_deref().unwrap_or(subject.finalizers());
    match finalizers.iter().find(|other| **other != ours) {
        Some(_) if kept.is_some() => subject.patch(json!({"finalizers": finalizers})).await,
        Some(other) => Wait { message: format!("Waiting for finalizer {other} to be removed"), is_brief: false }.into(),
        None if subject.finalizers().is_empty() => Stop::Again,
        None if finalizers.is_empty() => subject.patch(json!({"finalizers": []})).await,
        None => match release(subject, resolution, findings).await {
            Ok(()) => subject.patch(json!({"finalizers": []})).await,
            // Giving up would leave the object here for ever.
            Err(Stop::Invalid(message)) => Stop::Transient(message),
            Err(stop) => stop,
        },
    }
}

async fn release(subject: &Subject<'_>, resolution: &Resolution, findings: &Findings) -> Result<(), Stop> {
    let record = &findings.record;
    let origin_at_most = record.origin.filter(|_| record.id.is_some()).or(Some(Origin::Created));
    if resolution.waits.iter().any(|wait| wait.is_brief) {
        Stop::unless_none(&resolution.waits)?;
    }
    // Nothing is created before its referents exist, and their guards keep them from going first.
    let cannot_exist =
        !resolution.waits.is_empty() && (record.id.is_none() || matches!(subject.plan.extra, Extra::Credential(_)));
    if subject.envelope.management_policy == ManagementPolicy::Unmanaged
        || !subject.envelope.may_delete(origin_at_most)
        || cannot_exist
    {
        return Ok(());
    }
    let site = subject.site().await?;
    let _slot = site.passes.acquire().await;
    let pass = &Pass { subject, site: &site, token: site.session.token().await?, due_since: None };

    let id = match &record.id {
        Some(id) if subject.envelope.may_delete(record.origin) => id.clone(),
        Some(_) => return Ok(()),
        // It may have been created just before a crash.
        None => match converge::find(pass, &converge::wanted(pass), None).await {
            Ok(Some(found))
                if converge::origin_of(pass, &found).await? == Origin::Created
                    && converge::rival(pass, &found, None).await?.is_none() =>
            {
                text(&found, "id").into()
            }
            Ok(_) | Err(Stop::Invalid(_)) => return Ok(()),
            Err(stop) => return Err(stop),
        },
    };
    if is_foundation(pass, &id).await? {
        info!(
            kind = subject.shape.kind,
            name = subject.key,
            id,
            "leaving it in Keystone, because the login depends on it"
        );
        return Ok(());
    }
    wait_for_other_logins(pass, &id).await?;
    wait_until_empty(pass, &id).await?;

    let collection = pass.collection();
    if subject.shape.kind == "Domain" {
        match collection.update(&id, object(json!({"enabled": false}))).await {
            Err(gone) if gone.is(404) => return Ok(()),
            disabled => _ = disabled?,
        }
    }
    collection.delete(&id).await?;
    if let Extra::Credential(credential) = &subject.plan.extra {
        credential::remove(pass, credential, findings).await?;
    }
    Ok(())
}

/// Whether a grant is of one of the token's roles, on the very project or domain that the token is for.
fn is_in_scope(token: &Token, grant: &Fields) -> bool {
    let scopes = [("project_id", &token.project), ("domain_id", &token.domain)];
    token.roles.iter().any(|role| role.id == text(grant, "role_id"))
        && scopes.iter().any(|(field, scope)| scope.as_ref().is_some_and(|scope| scope.id == text(grant, field)))
}

fn supports(token: &Token, cloud: &Cloud, id: &str) -> bool {
    match grant::from_id(id) {
        Some(grant) => is_in_scope(token, &grant) && text(&grant, "user_id") == token.user.id,
        None => token.foundations(cloud).contains(&id),
    }
}

async fn is_foundation(pass: &Pass<'_>, id: &str) -> Result<bool, Stop> {
    // The login may have its role through a group.
    let grants = match pass.subject.shape.kind {
        "Group" => {
            Collection { shape: RoleAssignment::SHAPE, ..pass.collection() }
                .list(&object(json!({"group_id": id})))
                .await?
                .entries
        }
        _ => Vec::from_iter(grant::from_id(id)),
    };
    let group =
        grants.iter().filter(|grant| is_in_scope(&pass.token, grant)).find_map(|grant| grant.get("group_id")?.as_str());
    match group {
        Some(group) => members::has(pass, group, &pass.token.user.id).await,
        None => Ok(supports(&pass.token, &pass.site.session.cloud, id)),
    }
}

/// Objects that log in as this user, say, could not be cleaned up without it.
async fn wait_for_other_logins(pass: &Pass<'_>, id: &str) -> Result<(), Stop> {
    let (context, own) =
        (pass.subject.context, (pass.subject.namespace(), &pass.subject.envelope.cloud_credentials_ref));
    let logins: BTreeSet<_> = context.shelves.all().iter().flat_map(|shelf| shelf.logins_needed(own)).collect();
    for [namespace, name, cloud] in logins.iter().filter(|[namespace, ..]| context.namespaces.manages(namespace)) {
        let Some(Ok(site)) =
            context.secrets.get(namespace, name).await?.map(|secret| context.sites.get(&secret, cloud))
        else {
            continue;
        };
        let token = match site.session.latest_token() {
            None => timeout(OTHER_LOGIN_PATIENCE, site.session.token()).await.ok().and_then(Result::ok),
            known => known,
        };
        if token.is_some_and(|token| supports(&token, &site.session.cloud, id)) {
            let message =
                format!("Waiting for the objects that log in with Secret {namespace}/{name}, which depends on this");
            return Err(Stop::Waiting { message, is_brief: false, poll: Some(Duration::from_secs(1)) });
        }
    }
    Ok(())
}

/// What is ours has gone by now, and Keystone would take the rest along.
async fn wait_until_empty(pass: &Pass<'_>, id: &str) -> Result<(), Stop> {
    let mut names = Vec::new();
    for (shape, field) in pass.subject.shape.contents {
        let listing = Collection { shape, ..pass.collection() }.list(&object(json!({*field: id}))).await?;
        let show = |entry: &Fields| {
            format!("{} {}", shape.kind, entry.get("name").or(entry.get("id")).cloned().unwrap_or_default())
        };
        names.extend(
            listing.entries.iter().filter(|entry| text(entry, field).eq_ignore_ascii_case(id)).take(NAMED).map(show),
        );
        if names.is_empty() && !listing.is_complete {
            return Err(Stop::Transient("Keystone cut its list short, so the resource may not be empty".into()));
        }
    }
    names.truncate(NAMED);
    if names.is_empty() {
        return Ok(());
    }
    Err(Stop::polling(format!(
        "Waiting for OpenStack resource to be deleted: it still holds {}; remove what it holds, or set onDelete: detach",
        names.join(", ")
    )))
}
