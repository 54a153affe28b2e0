//! Users' passwords. Setting one revokes the user's tokens, so that is done only when it really differs.

use drover_api::keystone::UserResource;
use drover_runtime::secret_value;
use kube::ResourceExt;
use serde_json::json;

use crate::collection::{Fields, object, text};
use crate::pass::{Findings, Pass, Stop, Subject};
use crate::references::Wait;

/// Where a password is.
#[derive(Debug)]
pub struct Password {
    pub secret: String,
    pub key: String,
}

pub struct Revealed {
    pub text: String,
    secret: String,
    /// Changes with any edit of the Secret, and says nothing about the password.
    version: String,
}

impl Password {
    pub fn of(user: &UserResource) -> Option<Self> {
        let keyed = user.password_secret_ref.as_ref();
        let secret = user.password_ref.as_ref().or(keyed.map(|keyed| &keyed.name))?.0.clone();
        Some(Self { secret, key: keyed.and_then(|keyed| keyed.key.clone()).unwrap_or_else(|| "password".into()) })
    }

    pub async fn read(&self, subject: &Subject<'_>) -> Result<Revealed, Stop> {
        let (Self { secret: name, key }, secret) = (self, subject.secret(&self.secret).await?);
        let absent = || Wait { message: format!("Waiting for Secret/{name} to have the key {key}"), is_brief: false };
        let text = String::from_utf8(secret_value(&secret, key).ok_or_else(absent)?.into());
        Ok(Revealed {
            text: text.map_err(|_| Stop::Invalid(format!("the key {key} of Secret/{name} is not UTF-8")))?,
            secret: name.clone(),
            version: [secret.uid(), secret.resource_version(), Some(key.clone())]
                .map(Option::unwrap_or_default)
                .join("/"),
        })
    }
}

impl Revealed {
    pub fn note(&self, notes: &mut Fields) {
        notes.extend(object(json!({"appliedPasswordRef": self.secret, "appliedPasswordVersion": self.version})));
    }
}

pub async fn apply(pass: &Pass<'_>, source: &Password, findings: &mut Findings) -> Result<(), Stop> {
    let (password, id) = (source.read(pass.subject).await?, findings.record.id.clone().unwrap_or_default());
    // The edit may have been to a label, or to another user's key.
    if text(&findings.notes, "appliedPasswordVersion") != password.version
        && !pass.site.session.accepts_password(&id, &password.text).await?
    {
        if id == pass.token.user.id && !findings.notes.contains_key("appliedPasswordVersion") {
            return Err(Stop::Invalid(
                "this is the login's own user, and the Secret does not hold its present password".into(),
            ));
        }
        findings.wrote = true;
        findings.seen = Some(pass.collection().update(&id, object(json!({"password": password.text}))).await?);
    }
    password.note(&mut findings.notes);
    Ok(())
}
