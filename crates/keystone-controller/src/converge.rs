//! Finds, creates or imports the resource, and brings it in line with the spec.

use std::time::{Duration, Instant};

use drover_api::keystone::{ManagementPolicy, Origin};
use serde_json::{Value, json};

use crate::collection::{Fields, Listing, object, text};
use crate::kinds::{Creation, Extra};
use crate::ledger::{Entry, Holder};
use crate::pass::{Findings, Pass, Stop};
use crate::{credential, members, password};

/// Keystone keeps attributes that it does not know. This one names the object that created the resource.
const MARK: &str = "drover_owner";

/// On an object whose role we have had to unlock.
const RELOCK_ANNOTATION: &str = "c5c3.io/keep-immutable";

pub async fn converge(pass: &Pass<'_>, findings: &mut Findings) -> Result<(), Stop> {
    let subject = pass.subject;
    if subject.envelope.management_policy == ManagementPolicy::Unmanaged {
        subject.hold(false).await?;
        let found = import(pass, findings.record.id.as_deref()).await?;
        findings.take(pass, found, Origin::Imported);
        return Ok(());
    }
    if subject.shape.creation != Creation::Sealed || findings.record.id.is_some() {
        subject.hold(false).await?;
    }

    let wanted = wanted(pass);
    let identity = Value::from(identity(pass, &wanted)).to_string().to_lowercase();
    let name = format!("{:?} {} {identity}", pass.token.cloud_id(), pass.collection().path(None).join("/"));
    let mut entry = subject.context.ledger.lock(name).await;
    let result = manage(pass, &wanted, &mut entry, findings).await;
    // After a failure too, because the call may have got through.
    if findings.wrote {
        entry.touched = Some(Instant::now());
    }
    result
}

impl Findings {
    pub fn take(&mut self, pass: &Pass, found: Fields, origin: Origin) {
        (self.record.id, self.record.origin) = (Some(text(&found, "id").into()), Some(origin));
        self.record.cloud_id = pass.token.cloud_id().map(str::to_owned);
        self.seen = Some(found);
    }
}

pub fn wanted(pass: &Pass) -> Fields {
    let mut wanted = pass.subject.plan.fields.clone();
    if let Some(unset @ Value::Null) = wanted.get_mut("domain_id") {
        *unset = pass.token.domain.as_ref().map_or("default", |domain| &domain.id).into();
    }
    wanted
}

fn identity(pass: &Pass, wanted: &Fields) -> Fields {
    pass.subject.shape.identity.iter().filter_map(|name| Some(((*name).into(), wanted.get(*name)?.clone()))).collect()
}

/// Keystone's own answer is not enough: it drops `tags` when nothing has them and `not-tags` is given too.
fn matches(entry: &Fields, filter: &Fields) -> bool {
    let tags = || entry.get("tags").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let has = |tag: &str| tags().any(|own| own.eq_ignore_ascii_case(tag));
    filter.iter().all(|(name, value)| match (name.as_str(), value.as_str().map(|list| list.split(','))) {
        ("tags", Some(mut list)) => list.all(has),
        ("tags-any", Some(mut list)) => list.any(has),
        ("not-tags", Some(mut list)) => !list.all(has),
        ("not-tags-any", Some(mut list)) => !list.any(has),
        _ => value.is_null() || entry.get(name) == Some(value),
    })
}

fn only(listing: &Listing, filter: &Fields, during: &str) -> Result<Option<Fields>, Stop> {
    match listing.entries.iter().filter(|entry| matches(entry, filter)).collect::<Vec<_>>()[..] {
        [_, _, ..] => Err(Stop::Invalid(format!("found more than one matching OpenStack resource during {during}"))),
        [] if !listing.is_complete => {
            Err(Stop::Transient("Keystone cut its list short, so the resource may exist; raise its list_limit".into()))
        }
        ref found => Ok(found.first().copied().cloned()),
    }
}

async fn import(pass: &Pass<'_>, known: Option<&str>) -> Result<Fields, Stop> {
    let (collection, filter) = (pass.collection(), &pass.subject.plan.fields);
    let gone = |message: &str| Stop::Unrecoverable(message.into());
    if pass.subject.shape.kind == "ApplicationCredential" && collection.user_id.is_none() {
        return Err(Stop::Invalid("Keystone finds a credential only under its user; import it by a filter".into()));
    }
    match (known, pass.subject.import_id) {
        (Some(id), _) => read(pass, id, None).await?.ok_or_else(|| gone("resource has been deleted from OpenStack")),
        (_, Some(id)) => {
            collection.get(id).await?.ok_or_else(|| gone("referenced resource does not exist in OpenStack"))
        }
        _ => only(&collection.list(filter).await?, filter, "import")?
            .ok_or_else(|| Stop::polling("Waiting for OpenStack resource to be created externally")),
    }
}

/// The list that this pass shares with others, unless the resource has been `touched` since it began.
async fn shared_listing(pass: &Pass<'_>, touched: Option<Instant>) -> Result<Option<std::sync::Arc<Listing>>, Stop> {
    let Some(since) = pass.due_since else { return Ok(None) };
    Ok(Some(pass.collection().listing(since).await?).filter(|listing| Some(listing.began) > touched))
}

/// A list can leave things out without saying so, as it does the roles of domains. Only a 404 is absence.
async fn read(pass: &Pass<'_>, id: &str, touched: Option<Instant>) -> Result<Option<Fields>, Stop> {
    let listing = shared_listing(pass, touched).await?;
    match listing.and_then(|listing| listing.entries.iter().find(|entry| text(entry, "id") == id).cloned()) {
        None => Ok(pass.collection().get(id).await?),
        listed => Ok(listed),
    }
}

pub async fn find(pass: &Pass<'_>, wanted: &Fields, touched: Option<Instant>) -> Result<Option<Fields>, Stop> {
    let (identity, is_unique) = (identity(pass, wanted), pass.subject.shape.creation == Creation::Unique);
    if let Some(id) = identity.get("id").and_then(Value::as_str) {
        return Ok(pass.collection().get(id).await?.filter(|found| matches(found, &identity)));
    }
    let shared = if is_unique { None } else { shared_listing(pass, touched).await? };
    let listing = match shared.filter(|listing| listing.is_complete) {
        Some(shared) => shared,
        None => pass.collection().list(&identity).await?.into(),
    };
    match listing.entries.iter().find(|entry| is_marked_ours(pass, entry) && matches(entry, &identity)) {
        None => only(&listing, &identity, "adoption"),
        ours => Ok(ours.cloned()),
    }
}

fn mark(pass: &Pass) -> String {
    format!("{}/{}", pass.subject.key, pass.subject.uid())
}

fn is_marked_ours(pass: &Pass, found: &Fields) -> bool {
    text(found, MARK) == mark(pass)
}

pub async fn origin_of(pass: &Pass<'_>, found: &Fields) -> Result<Origin, Stop> {
    let is_ours = match &pass.subject.plan.extra {
        Extra::Credential(ours) => {
            pass.subject.meant_to_create() && ours.has_our_secret(pass, text(found, "id")).await?
        }
        _ => is_marked_ours(pass, found) || pass.subject.meant_to_create(),
    };
    Ok(if is_ours { Origin::Created } else { Origin::Adopted })
}

/// The key of another object that manages the resource, if there is one.
pub async fn rival(pass: &Pass<'_>, found: &Fields, holder: Option<&Holder>) -> Result<Option<String>, Stop> {
    let (subject, id) = (pass.subject, text(found, "id"));
    let is_rival = |holder: &&Holder| {
        holder.id == id
            && holder.key != subject.key
            && subject.shelf.summary(&holder.key).is_some_and(|other| other.uid == holder.uid)
    };
    let known = holder.filter(is_rival).map(|holder| holder.key.clone());
    let known = known.or_else(|| subject.shelf.manager_of(id, pass.token.cloud_id(), &subject.key));
    // Anyone who can edit the resource can write the mark, and it becomes part of a request's path.
    let is_name = |part: &&str| {
        part.starts_with(char::is_alphanumeric)
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
    };
    if let (None, [namespace, name, uid]) =
        (&known, &text(found, MARK).split('/').filter(is_name).collect::<Vec<_>>()[..])
        && *uid != subject.uid()
        && subject.shelf.exists(namespace, name, uid).await?
    {
        return Ok(Some(format!("{namespace}/{name}")));
    }
    Ok(known)
}

async fn manage(pass: &Pass<'_>, wanted: &Fields, entry: &mut Entry, findings: &mut Findings) -> Result<(), Stop> {
    let subject = pass.subject;
    let known = match &findings.record.id {
        Some(id) => read(pass, id, entry.touched).await?,
        None => None,
    };
    if let Some(known) = known {
        // Without an origin, the status is K-ORC's.
        findings.take(pass, known, findings.record.origin.unwrap_or(Origin::Adopted));
    } else if let Some((found, origin)) = obtain(pass, wanted, entry, findings).await? {
        let holder = Holder { id: text(&found, "id").into(), key: subject.key.clone(), uid: subject.uid().into() };
        *entry = Entry { touched: Some(Instant::now()), holder: Some(holder) };
        findings.take(pass, found, origin);
    }

    update(pass, wanted, findings).await?;
    match &subject.plan.extra {
        Extra::Password(source) => password::apply(pass, source, findings).await,
        Extra::Credential(credential) => Box::pin(credential::maintain(pass, credential, findings)).await,
        Extra::Members(wanted) => members::apply(pass, Some(wanted), findings).await,
        Extra::None => members::apply(pass, None, findings).await,
    }
}

/// Adopts or creates it. `None` leaves the creation of an application credential to its own module.
async fn obtain(
    pass: &Pass<'_>,
    wanted: &Fields,
    entry: &Entry,
    findings: &mut Findings,
) -> Result<Option<(Fields, Origin)>, Stop> {
    let (subject, creation) = (pass.subject, pass.subject.shape.creation);
    let mut body = wanted.clone();
    let mut found = if creation == Creation::Unique { None } else { find(pass, wanted, entry.touched).await? };
    if found.is_none() {
        if creation == Creation::Sealed {
            subject.hold(true).await?;
        } else {
            body.insert(MARK.into(), mark(pass).into());
        }
        let secret = match &subject.plan.extra {
            Extra::Credential(_) => return Ok(None),
            Extra::Password(source) => Some(source.read(subject).await?),
            _ => None,
        };
        body.extend(secret.as_ref().map(|secret| ("password".into(), secret.text.clone().into())));
        findings.wrote = true;
        match pass.collection().create(body).await {
            Err(conflict) if conflict.is(409) => {
                let clash =
                    format!("Keystone has one whose name differs only by case, accents or trailing spaces: {conflict}");
                found = Some(find(pass, wanted, None).await?.ok_or(Stop::Invalid(clash))?);
                findings.notes.clear();
            }
            created => {
                let created = created?;
                secret.inspect(|secret| secret.note(&mut findings.notes));
                return Ok(Some((created, Origin::Created)));
            }
        }
    }
    let Some(found) = found else { return Ok(None) };
    if let Some(rival) = rival(pass, &found, entry.holder.as_ref()).await? {
        let (kind, id) = (subject.shape.kind, text(&found, "id"));
        // The other may be on its way out, as when an object is renamed.
        findings.next = Some(Duration::from_secs(15));
        return Err(Stop::Invalid(format!("{kind} {rival} manages {id} already; to use it here too, import it")));
    }
    subject.hold(false).await?;
    let origin = origin_of(pass, &found).await?;
    Ok(Some((found, origin)))
}

fn differs(wanted: &Value, found: Option<&Value>) -> bool {
    match (wanted, found.unwrap_or(&Value::Null)) {
        (Value::Null, _) => false,
        (Value::Array(wanted), Value::Array(found)) => {
            wanted.len() != found.len() || !wanted.iter().all(|one| found.contains(one))
        }
        (wanted, Value::Null) => wanted != "",
        (wanted, found) => wanted != found,
    }
}

async fn update(pass: &Pass<'_>, wanted: &Fields, findings: &mut Findings) -> Result<(), Stop> {
    let Some(found) = &findings.seen else { return Ok(()) };
    let mut changes = wanted.clone();
    // A rotated credential has a suffix on its name.
    changes.retain(|name, value| {
        differs(value, found.get(name)) && !(name == "name" && pass.subject.plan.user_id.is_some())
    });
    let (collection, id) = (pass.collection(), text(found, "id"));
    let is_locked = found.get("options").is_some_and(|options| options["immutable"] == true);
    let must_be_locked = pass.subject.annotation(RELOCK_ANNOTATION).is_some();
    if changes.is_empty() && (is_locked || !must_be_locked) {
        return Ok(());
    }
    if pass.subject.shape.creation == Creation::Sealed {
        let names: Vec<_> = changes.keys().map(String::as_str).collect();
        return Err(Stop::Invalid(format!(
            "Keystone cannot change its {}; delete this object and create it again",
            names.join(", ")
        )));
    }
    if pass.rests_on(id) && (changes.contains_key("name") || changes.get("enabled") == Some(&json!(false))) {
        return Err(Stop::Invalid("the login depends on it, so it is neither disabled nor renamed".into()));
    }
    findings.wrote = true;
    // Bootstrap locks its roles. The lock is there against renaming and deleting, and goes back on at once.
    if is_locked && changes.keys().eq(["description"]) {
        if !must_be_locked {
            return Err(pass.subject.patch(json!({"annotations": {RELOCK_ANNOTATION: "true"}})).await);
        }
        collection.update(id, object(json!({"options": {"immutable": false}}))).await?;
    }
    if must_be_locked {
        changes.insert("options".into(), json!({"immutable": true}));
    }
    findings.seen = Some(collection.update(id, changes).await?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn only_a_real_difference_causes_an_update() {
        assert!(
            !differs(&json!(""), None)
                && !differs(&json!(""), Some(&Value::Null))
                && !differs(&Value::Null, Some(&json!(false)))
        );
        assert!(!differs(&json!(["a", "b"]), Some(&json!(["b", "a"]))));
        assert!(
            differs(&json!(""), Some(&json!("old")))
                && differs(&json!([]), Some(&json!(["a"])))
                && differs(&json!(true), None)
        );
    }

    #[test]
    fn a_list_that_was_cut_short_is_never_absence() {
        let listing =
            |is_complete| Listing { began: Instant::now(), entries: vec![object(json!({"name": "a"}))], is_complete };
        let look = |name: &str, is_complete| only(&listing(is_complete), &object(json!({"name": name})), "import");
        assert_matches!(
            (look("a", false), look("b", true), look("b", false)),
            (Ok(Some(_)), Ok(None), Err(Stop::Transient(_)))
        );
    }
}
