//! Application credentials: creating one as its user, and replacing it with an overlap.

mod store;

use std::time::Duration;

use drover_api::keystone::{
    ApplicationCredential, CredentialFilter, CredentialResource, Origin, Project, Role, Service, User,
};
use drover_openstack::{Method, Session};
use jiff::Timestamp;
use serde_json::{Value, json};

use self::store::Store;
use crate::collection::{Fields, object, text};
use crate::kinds::{Creation, Extra, Kind, Plan, Shape};
use crate::pass::{Findings, Pass, Stop};
use crate::password::Password;
use crate::references::Resolver;

#[derive(Debug)]
pub struct Credential {
    /// The User object's key.
    user: String,
    project_id: Option<String>,
    secret: String,
    is_generated: bool,
    /// What Keystone takes at creation, and returns in another form.
    terms: Fields,
    period: Option<Duration>,
    overlap: Option<Duration>,
}

impl Credential {
    fn input(&self) -> Password {
        Password { secret: self.secret.clone(), key: "value".into() }
    }

    /// Whether one that was found has the secret that we would have given it, and so is not someone else's.
    pub async fn has_our_secret(&self, pass: &Pass<'_>, id: &str) -> Result<bool, Stop> {
        let secret = if self.is_generated {
            Store::open(pass, &self.secret).await?.latest_value()
        } else {
            self.input().read(pass.subject).await.ok().map(|given| given.text)
        };
        match secret {
            Some(secret) => Ok(pass.site.session.accepts_credential(id, &secret).await?),
            None => Ok(false),
        }
    }
}

impl Kind for ApplicationCredential {
    const SHAPE: &'static Shape = &Shape {
        kind: "ApplicationCredential",
        collection: "application_credentials",
        identity: &["name"],
        creation: Creation::Sealed,
        contents: &[],
    };

    fn wanted(wanted: &CredentialResource, refs: &mut Resolver) -> Plan {
        let (secret, is_generated) = match &wanted.secret_ref {
            Value::String(name) => (name.as_str(), false),
            Value::Object(fields) if fields.len() == 1 => (text(fields, "name"), true),
            _ => ("", false),
        };
        refs.secret(secret);
        if secret.is_empty() {
            refs.fault("secretRef must be a Secret's name, or {name: NAME}".into());
        } else if wanted.rotation.is_some() && !is_generated {
            refs.fault("rotation needs a generated secret; write secretRef as {name: NAME}".into());
        }
        if let Some(expiry) = wanted.expires_at.as_ref().filter(|expiry| expiry.0 <= Timestamp::now()) {
            refs.fault(format!("expiresAt {} is in the past", expiry.0));
        }

        let mut roles: Vec<_> = wanted.roles.iter().flatten().map(|name| json!({"name": name})).collect();
        roles.extend(wanted.role_refs.iter().flatten().map(|role| json!({"id": refs.id::<Role>(Some(role))})));
        let rules = wanted.access_rules.iter().flatten().map(|rule| {
            let service = refs.id::<Service>(rule.service_ref.as_ref()).and(rule.service_ref.as_ref());
            let service = service.and_then(|name| refs.context.shelves.services.cache.get(&refs.key(&name.0)));
            let type_ = service.and_then(|service| service.status.as_ref()?.resource.as_ref()?.r#type.clone());
            json!({"path": rule.path, "method": rule.method, "service": type_})
        });
        let rules: Vec<_> = rules.collect();
        let terms = json!({
            "roles": Some(roles).filter(|roles| !roles.is_empty()),
            "access_rules": Some(rules).filter(|rules| !rules.is_empty()),
            "expires_at": wanted.expires_at,
        });
        let rotation = wanted.rotation.as_ref();
        let credential = Credential {
            user: refs.key(&wanted.user_ref.0),
            project_id: refs.id::<Project>(wanted.project_ref.as_ref()),
            secret: secret.into(),
            is_generated,
            terms: object(terms),
            period: rotation
                .and_then(|rotation| Some(rotation.period.as_ref()?.get()))
                .filter(|period| !period.is_zero()),
            overlap: rotation.and_then(|rotation| Some(rotation.overlap.as_ref()?.get())),
        };
        let fields = json!({"name": refs.name(wanted.name.as_ref()), "description": wanted.description, "unrestricted": wanted.unrestricted});
        Plan {
            fields: object(fields),
            user_id: refs.id::<User>(Some(&wanted.user_ref)),
            extra: Extra::Credential(credential.into()),
        }
    }

    fn filter(filter: &CredentialFilter, refs: &mut Resolver) -> Plan {
        let user_id = refs.id::<User>(Some(&filter.user_ref));
        Plan { user_id, ..json!({"name": filter.name, "description": filter.description}).into() }
    }
}

pub async fn maintain(pass: &Pass<'_>, credential: &Credential, findings: &mut Findings) -> Result<(), Stop> {
    let name = text(&pass.subject.plan.fields, "name");
    if credential.is_generated {
        keep_generated(pass, credential, name, findings).await?;
    } else if findings.seen.is_none() {
        let given = credential.input().read(pass.subject).await?;
        findings.wrote = true;
        findings.take(pass, issue(pass, credential, name, &given.text).await?, Origin::Created);
    }

    let retiring_in = |at: Timestamp| Timestamp::now().duration_until(at).try_into().unwrap_or_default();
    match text(&findings.notes, "retiringAt").parse().ok().map(retiring_in) {
        // The login was copied from the Secret, and has not been updated.
        Some(Duration::ZERO) if pass.rests_on(text(&findings.notes, "retiringID")) => {}
        Some(Duration::ZERO) => retire(pass, findings).await?,
        Some(wait) => findings.next = Some(wait),
        None => {}
    }
    Ok(())
}

async fn retire(pass: &Pass<'_>, findings: &mut Findings) -> Result<(), Stop> {
    if let Some(id) = findings.notes.get("retiringID").and_then(Value::as_str).filter(|id| !pass.rests_on(id)) {
        pass.collection().delete(id).await?;
        findings.wrote = true;
    }
    findings.notes.retain(|name, _| !name.starts_with("retiring"));
    Ok(())
}

/// The Secret is written before Keystone is called and again after, so a crash at any point loses nothing.
async fn keep_generated(
    pass: &Pass<'_>,
    credential: &Credential,
    name: &str,
    findings: &mut Findings,
) -> Result<(), Stop> {
    let mut store = Store::open(pass, &credential.secret).await?;
    let known = findings.seen.clone();
    let published = match (store.published_id(), &known) {
        (Some(id), Some(known)) if id == text(known, "id") => Some(known.clone()),
        (Some(id), _) => pass.collection().get(&id).await?,
        // The user gave the secret of a credential that exists.
        (None, _) => known.clone().filter(|_| store.given_value().is_some()),
    };
    let is_due =
        store.due_in(pass, credential.period) == Some(Duration::ZERO) && !findings.notes.contains_key("retiringID");

    let current = if let Some(current) = published.filter(|_| !is_due && !store.has_staged()) {
        current
    } else {
        let is_first = known.is_none() && findings.record.id.is_none();
        let (name, value) = store.stage(pass, name, is_first).await?;
        findings.wrote = true;
        issue(pass, credential, &name, &value).await?
    };
    store.publish(pass, text(&current, "id")).await?;

    let replaced = known.as_ref().map(|known| text(known, "id")).filter(|id| *id != text(&current, "id"));
    if let Some(old) = replaced.filter(|_| {
        pass.subject.envelope.may_delete(findings.record.origin) || findings.record.origin == Some(Origin::Created)
    }) {
        retire(pass, findings).await?;
        let overlap = credential
            .overlap
            .unwrap_or_else(|| pass.subject.context.settings.of(pass.subject.namespace()).rotation_overlap);
        let at = Timestamp::now().checked_add(overlap + Duration::from_secs(1)).unwrap_or(Timestamp::MAX);
        findings.notes.extend(object(json!({"retiringID": old, "retiringAt": format!("{at:.0}")})));
    }
    let origin = findings.record.origin.filter(|_| known.is_some() && replaced.is_none());
    findings.take(pass, current, origin.unwrap_or(Origin::Created));
    findings.next = store.due_in(pass, credential.period).map(|wait| wait.max(Duration::from_secs(1)));
    Ok(())
}

/// Keystone lets only the user itself create one, and takes the project from its token.
async fn issue(pass: &Pass<'_>, credential: &Credential, name: &str, secret: &str) -> Result<Fields, Stop> {
    let (subject, collection) = (pass.subject, pass.collection());
    let user = subject.context.shelves.users.cache.get(&credential.user);
    let default_project =
        user.as_ref().and_then(|user| user.status.as_ref()?.resource.as_ref()?.default_project_id.as_deref());
    let (own_project, user_id) =
        (pass.token.project.as_ref().map(|project| project.id.as_str()), collection.user_id.unwrap_or_default());
    let is_login = user_id == pass.token.user.id;
    let project = credential.project_id.as_deref().or(default_project.filter(|_| !is_login)).or(own_project);

    let mut as_user = None;
    if !is_login || project != own_project {
        let password = user.as_ref().and_then(|user| Password::of(user.spec.resource.as_ref()?)).ok_or_else(|| {
            Stop::Invalid(
                "only a user can create its own credential, and this one is not the login and has no password".into(),
            )
        })?;
        let cloud = pass.site.session.cloud.as_user(user_id, &password.read(subject).await?.text, project);
        as_user = Some(Session::new(cloud, subject.context.sites.policy.clone())?);
    }
    let mut body = subject.plan.fields.clone();
    body.extend(credential.terms.clone().into_iter().chain(object(json!({"name": name, "secret": secret}))));
    let keystone = as_user.as_ref().map_or(collection.keystone(), Session::identity);
    let mut issued = match keystone.call(Method::POST, &collection.path(None), &[], Some(&collection.wrap(body))).await
    {
        // An earlier attempt got through, or else someone took the name meanwhile.
        Err(conflict) if conflict.is(409) => match by_name(pass, name).await? {
            Some(found) if pass.site.session.accepts_credential(text(&found, "id"), secret).await? => found,
            _ => return Err(conflict.into()),
        },
        // The role, or its grant, may be on its way in another object.
        Err(error) if error.is(400) || matches!(error, drover_openstack::Error::Login { .. }) => {
            return Err(Stop::Transient(format!(
                "{error}; does the user have the roles on project {}?",
                project.unwrap_or("(none)")
            )));
        }
        answer => collection.unwrap(answer?)?,
    };
    issued.remove("secret");
    Ok(issued)
}

async fn by_name(pass: &Pass<'_>, name: &str) -> Result<Option<Fields>, Stop> {
    let listing = pass.collection().list(&object(json!({"name": name}))).await?;
    Ok(listing.entries.into_iter().find(|entry| text(entry, "name") == name))
}

/// Removes what there is beside the current credential: the one before it, one half made, and the Secret.
pub async fn remove(pass: &Pass<'_>, credential: &Credential, findings: &Findings) -> Result<(), Stop> {
    let mut ids = Vec::from_iter(findings.notes.get("retiringID").and_then(Value::as_str).map(str::to_owned));
    let store = match Store::open(pass, &credential.secret).await {
        Err(Stop::Invalid(_)) => None,
        opened => credential.is_generated.then_some(opened?),
    };
    if let Some(store) = &store {
        ids.extend(store.published_id());
        if let Some(name) = store.staged_name() {
            ids.extend(by_name(pass, name).await?.map(|staged| text(&staged, "id").to_owned()));
        }
    }
    for id in ids.iter().filter(|id| Some(*id) != findings.record.id.as_ref()) {
        pass.collection().delete(id).await?;
    }
    match store {
        Some(store) => store.remove(pass).await,
        None => Ok(()),
    }
}
