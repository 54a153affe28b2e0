//! The one reconciler for all kinds. It decides whether Keystone needs asking, and words the result as K-ORC does.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::condition::Finding;
use drover_api::keystone::{AVAILABLE, Origin, PROGRESSING, ROTATE_ANNOTATION, Record, Status};
use drover_runtime::{Next, Reconciler, key, key_in};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;

use crate::collection::{Fields, object};
use crate::context::Context;
use crate::graph::{Node, SECRET};
use crate::kinds::Kind;
use crate::pass::{Findings, Pass, Stop, Subject};
use crate::references::{Resolution, Wait, resolve};
use crate::shelf::{Memo, Typed};
use crate::{converge, removal, upkeep};

const SUCCESS: &str = "Success";
/// The rest of a `kubectl apply` arrives within this, so a referent that is missing is not reported at once.
const GRACE: Duration = Duration::from_secs(2);

pub struct Objects<'a, K: Kind> {
    pub context: &'a Context,
    pub shelf: &'a Typed<K>,
}

impl<K: Kind> Reconciler for Objects<'_, K> {
    type Object = K;
    type Error = Stop;

    const HEADLINE: &'static str = PROGRESSING;
    const ROUTINE: &'static [&'static str] = &[SUCCESS, PROGRESSING];
    const ANNOUNCES_ROUTINE: bool = false;

    fn report_failure(status: &mut Status<K::Observed>, reason: &str, message: &str) {
        status.record.conditions.set(PROGRESSING, Finding::yes(reason, message));
    }

    async fn reconcile(&self, object: &K, status: &mut Status<K::Observed>) -> Result<Next, Stop> {
        let (plan, resolution) = resolve(self.context, object);
        let subject = Subject {
            context: self.context,
            shelf: self.shelf,
            shape: K::SHAPE,
            key: key(object),
            metadata: object.meta(),
            envelope: object.envelope(),
            import_id: object.import().and_then(|import| import.id.as_deref()),
            plan,
        };
        let mut observed = serde_json::to_value(&status.resource).unwrap_or_default();
        let next = Box::pin(reconcile(&subject, &resolution, &mut status.record, &mut observed)).await;
        status.resource = serde_json::from_value(observed).unwrap_or_default();
        next
    }
}

async fn reconcile(
    subject: &Subject<'_>,
    resolution: &Resolution,
    record: &mut Record,
    observed: &mut Value,
) -> Result<Next, Stop> {
    let mut findings =
        Findings { record: record.clone(), notes: object(observed.clone()), seen: None, wrote: false, next: None };
    let result = if subject.metadata.deletion_timestamp.is_some() {
        Err(removal::remove(subject, resolution, &findings).await)
    } else {
        look(subject, resolution, &mut findings).await
    };
    let is_young = || memo(subject).due_since.is_some_and(|since| since.elapsed() < GRACE);
    match &result {
        Err(Stop::Again) => return Ok(Next::OnChange),
        Ok(Outcome::Skipped(next)) => return Ok(next.map_or(Next::OnChange, Next::After)),
        // Each status is a write, and this one would be replaced in a moment.
        Err(Stop::Waiting { is_brief, poll: None, .. })
            if record.conditions.get(PROGRESSING).is_none() && findings.seen.is_none() && (*is_brief || is_young()) =>
        {
            return Ok(Next::After(GRACE));
        }
        _ => {}
    }

    let (before, was_read) = ((record.clone(), observed.clone()), findings.seen.is_some());
    *record = findings.record;
    if let Some(seen) = findings.seen {
        *observed = presentable(subject, seen, &findings.notes).into();
    } else if record.id.is_none() {
        *observed = Value::Null;
    }
    word(record, result.as_ref().err(), was_read);
    match result {
        Ok(_) => {
            let was_clean = before
                .0
                .conditions
                .get(PROGRESSING)
                .is_some_and(|old| old.reason == SUCCESS && old.observed_generation == subject.metadata.generation);
            if !was_clean || before.0.id != record.id || findings.wrote || subject.envelope.resync_period.is_some() {
                record.last_sync_time = Timestamp::from_second(Timestamp::now().as_second()).ok().map(Time);
            }
            Ok(findings.next.map_or(Next::OnChange, Next::After))
        }
        Err(Stop::Waiting { poll, .. }) => Ok(poll.map_or(Next::OnChange, Next::After)),
        Err(Stop::Invalid(_) | Stop::Unrecoverable(_)) => Ok(findings.next.map_or(Next::OnChange, Next::After)),
        Err(failure) => Err(failure),
    }
}

enum Outcome {
    Synced,
    /// Nothing that it depends on has changed since its last clean pass.
    Skipped(Option<Duration>),
}

fn memo(subject: &Subject) -> Memo {
    subject.shelf.memos().lock().get(&subject.key).copied().unwrap_or_default()
}

async fn look(subject: &Subject<'_>, resolution: &Resolution, findings: &mut Findings) -> Result<Outcome, Stop> {
    let context = subject.context;
    // Before any guard is placed, or it could be lifted again as unused.
    let node = Node { kind: subject.shape.kind, key: subject.key.clone() };
    for node in context.graph.link(&node, &resolution.references) {
        upkeep::wake(context, node);
    }
    let progressing = findings.record.conditions.get(PROGRESSING);
    let is_current = progressing.is_some_and(|old| old.observed_generation == subject.metadata.generation);
    // An import that was edited may mean another resource.
    if !is_current && findings.record.origin == Some(Origin::Imported) {
        findings.record.id = None;
    }
    if !resolution.faults.is_empty() {
        let waits = resolution.waits.iter().map(|wait| wait.message.clone());
        return Err(Stop::Invalid(resolution.faults.iter().cloned().chain(waits).collect::<Vec<_>>().join("\n")));
    }
    let name = &subject.envelope.cloud_credentials_ref.secret_name;
    // It can no longer be guarded, and what we created could not be deleted without it.
    if subject.finalizers().is_empty() && subject.secret(name).await?.metadata.deletion_timestamp.is_some() {
        upkeep::let_go_of_secrets(context, &node, &resolution.references);
        let message = format!("Waiting for Secret/{name} to be ready; it is being deleted, so name another");
        return Err(Wait { message, is_brief: false }.into());
    }
    let site = subject.site().await?;
    Stop::unless_none(&resolution.waits)?;
    let _slot = site.passes.acquire().await;
    upkeep::place_guards(context, subject.shape.kind, &resolution.references).await?;

    let inputs = inputs(subject, resolution, Arc::as_ptr(&site).addr()).await?;
    let digest = |record: &Record| BuildHasherDefault::<DefaultHasher>::new().hash_one((&inputs, &record.id));
    let Memo { due_since, settled } = memo(subject);
    if let Some((known, next)) = settled
        && known == digest(&findings.record)
        && is_current
        && findings.record.conditions.reason(PROGRESSING) == Some(SUCCESS)
        && next.is_none_or(|next| next > Instant::now())
    {
        return Ok(Outcome::Skipped(next.map(|next| next.saturating_duration_since(Instant::now()))));
    }

    let shared = due_since.filter(|_| is_current || findings.record.id.is_none());
    let pass = Pass { subject, site: &site, token: site.session.token().await?, due_since: shared };
    let result = converge::converge(&pass, findings).await.and_then(|()| Stop::unless_none(&resolution.gaps));
    let mut memos = subject.shelf.memos().lock();
    // If it fell due again meanwhile, that stands.
    if let Some(memo) =
        memos.get_mut(&subject.key).filter(|memo| memo.due_since == due_since && !matches!(result, Err(Stop::Again)))
    {
        let next = findings.next.map(|wait| Instant::now() + wait);
        *memo = Memo { due_since: None, settled: result.is_ok().then(|| (digest(&findings.record), next)) };
    }
    result.map(|()| Outcome::Synced)
}

/// All that a pass depends on outside Keystone.
async fn inputs(subject: &Subject<'_>, resolution: &Resolution, site: usize) -> Result<String, Stop> {
    let mut versions = Vec::new();
    let own_secrets =
        resolution.references.iter().filter(|reference| reference.to.kind == SECRET && !reference.is_guarded);
    for name in own_secrets.filter_map(|secret| secret.to.key.strip_prefix(&key_in(subject.namespace(), ""))) {
        let secret = subject.context.secrets.get(subject.namespace(), name).await?;
        versions.push(secret.and_then(|secret| secret.metadata.resource_version.clone()));
    }
    let (plan, rotate) = (&subject.plan, subject.annotation(ROTATE_ANNOTATION));
    Ok(format!(
        "{:?}",
        (subject.uid(), site, versions, &plan.fields, &plan.user_id, &plan.extra, rotate, resolution.gaps.len())
    ))
}

/// Keystone's answer as K-ORC shows it, with our own notes.
fn presentable(subject: &Subject, mut seen: Fields, notes: &Fields) -> Fields {
    const NOTES: [&str; 5] =
        ["appliedPasswordRef", "appliedPasswordVersion", "addedMemberIDs", "retiringID", "retiringAt"];
    seen.retain(|name, _| !NOTES.contains(&name.as_str()));
    seen.extend(NOTES.into_iter().filter_map(|name| Some((name.into(), notes.get(name)?.clone()))));
    let is_disabled_user =
        |name: &str, value: &Value| subject.shape.kind == "User" && name == "enabled" && value == false;
    seen.retain(|name, value| {
        !(value.is_null()
            || value == ""
            || value.as_array().is_some_and(Vec::is_empty)
            || is_disabled_user(name, value))
    });
    for (_, time) in seen.iter_mut().filter(|(name, _)| name.ends_with("expires_at")) {
        *time = format!("{}Z", time.as_str().unwrap_or_default().split(['.', 'Z']).next().unwrap_or_default()).into();
    }
    seen
}

fn word(record: &mut Record, stop: Option<&Stop>, was_read: bool) {
    let progressing = match stop {
        None => Finding::no(SUCCESS, "OpenStack resource is up to date"),
        Some(Stop::Waiting { message, .. }) => Finding::yes(PROGRESSING, message),
        Some(Stop::Invalid(message)) => Finding::no("InvalidConfiguration", message),
        Some(Stop::Unrecoverable(message)) => Finding::no("UnrecoverableError", message),
        // Only a race, which the next pass sorts out.
        Some(Stop::Kubernetes(error)) if drover_runtime::Failure::reason(error).is_none() && !was_read => return,
        Some(failure) => Finding::yes("TransientError", failure.to_string()),
    };
    let available = match (stop, &record.id) {
        _ if was_read => Some(Finding::yes(SUCCESS, "OpenStack resource is available")),
        // Keystone was not asked, so the last answer stands.
        (Some(Stop::Waiting { .. }), Some(_)) => None,
        (Some(Stop::Transient(_) | Stop::Kubernetes(_)), Some(_)) => {
            Some(Finding { holds: None, ..progressing.clone() })
        }
        _ => Some(Finding { holds: Some(false), ..progressing.clone() }),
    };
    if let Some(available) = available {
        record.conditions.set(AVAILABLE, available);
    }
    record.conditions.set(PROGRESSING, progressing);
}
