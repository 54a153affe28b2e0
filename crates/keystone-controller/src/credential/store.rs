//! The Secret that a generated credential is kept in.

use std::sync::Arc;
use std::time::Duration;

use drover_api::keystone::ROTATE_ANNOTATION;
use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use drover_runtime::secret_value;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::pass::{Pass, Stop};

/// The name of the ApplicationCredential that writes here.
const WRITER: &str = "c5c3.io/credential";
const ISSUED_AT: &str = "c5c3.io/issued-at";
/// With the key `next`: a credential that may or may not be in Keystone yet.
const NEXT_NAME: &str = "c5c3.io/next-name";

pub struct Store {
    name: String,
    secret: Option<Arc<Secret>>,
}

fn encoded(text: &[u8]) -> Value {
    json!(ByteString(text.into()))
}

impl Store {
    pub async fn open(pass: &Pass<'_>, name: &str) -> Result<Self, Stop> {
        let subject = pass.subject;
        let store = Self { name: name.into(), secret: subject.context.secrets.get(subject.namespace(), name).await? };
        let is_free = || ["id", "clouds.yaml", "next", "cacert"].iter().all(|key| store.get(key).is_none());
        if store.annotation(WRITER).map_or_else(is_free, |writer| Some(writer) == subject.metadata.name.as_deref()) {
            return Ok(store);
        }
        Err(Stop::Invalid(format!("Secret/{name} holds other credentials, which are never overwritten")))
    }

    fn get(&self, key: &str) -> Option<String> {
        Some(String::from_utf8_lossy(secret_value(self.secret.as_ref()?, key)?).into())
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.secret.as_ref()?.annotations().get(name).map(String::as_str)
    }

    pub fn published_id(&self) -> Option<String> {
        // After an edit of `value`, the Secret no longer tells what the credential's secret is.
        let value = Value::from(self.get("value")?).to_string();
        self.get("id").filter(|_| self.get("clouds.yaml").is_some_and(|file| file.contains(&value)))
    }

    pub fn latest_value(&self) -> Option<String> {
        self.get("next").or_else(|| self.get("value"))
    }

    /// A secret that the user put there for us to use.
    pub fn given_value(&self) -> Option<String> {
        self.get("value").filter(|_| self.annotation(ISSUED_AT).is_none())
    }

    pub fn staged_name(&self) -> Option<&str> {
        self.get("next").and(self.annotation(NEXT_NAME))
    }

    pub fn has_staged(&self) -> bool {
        self.staged_name().is_some()
    }

    /// How long until it should be rotated, if ever.
    pub fn due_in(&self, pass: &Pass, period: Option<Duration>) -> Option<Duration> {
        let issued: Timestamp = self.annotation(ISSUED_AT)?.parse().ok()?;
        if pass
            .subject
            .annotation(ROTATE_ANNOTATION)
            .is_some_and(|asked| Some(asked) != self.annotation(ROTATE_ANNOTATION))
        {
            return Some(Duration::ZERO);
        }
        Some(period?.saturating_sub(Timestamp::now().duration_since(issued).unsigned_abs()))
    }

    async fn write(&mut self, pass: &Pass<'_>, mut annotations: Value, data: Value) -> Result<(), Stop> {
        let (context, subject) = (pass.subject.context, pass.subject);
        annotations[WRITER] = json!(subject.metadata.name);
        let mut secret = json!({"metadata": {"annotations": annotations}, "data": data});
        let written = if let Some(existing) = &self.secret {
            context.secrets.patch(&existing.metadata, secret).await?
        } else {
            // It has no owner reference, because it must stay for as long as the credential does.
            secret["metadata"]["labels"] = json!(context.runtime.scope.child_labels());
            (secret["metadata"]["name"], secret["metadata"]["namespace"]) =
                (json!(self.name), json!(subject.namespace()));
            context.secrets.create(&serde_json::from_value(secret).map_err(kube::Error::SerdeError)?).await?
        };
        self.secret = Some(written.into());
        Ok(())
    }

    /// The name and secret of the next credential. Names are unique for a user, so only the first is plain.
    pub async fn stage(&mut self, pass: &Pass<'_>, name: &str, is_first: bool) -> Result<(String, String), Stop> {
        if let Some((name, value)) = self.staged_name().zip(self.get("next")) {
            return Ok((name.into(), value));
        }
        let random = || Uuid::new_v4().simple().to_string();
        let name = if is_first { name.into() } else { format!("{name:.246}-{:.8}", random()) };
        let value = self.given_value().unwrap_or_else(|| random() + &random());
        self.write(pass, json!({NEXT_NAME: name}), json!({"next": encoded(value.as_bytes())})).await?;
        Ok((name, value))
    }

    /// Makes the staged secret, or else the present one, the current credential under this ID.
    pub async fn publish(&mut self, pass: &Pass<'_>, id: &str) -> Result<(), Stop> {
        let (cloud, value) = (&pass.site.session.cloud, self.latest_value().unwrap_or_default());
        let file = cloud.file_for_credential(&pass.subject.envelope.cloud_credentials_ref.cloud_name, id, &value);
        let ca = cloud.ca().map(|ca| String::from_utf8_lossy(ca).into_owned());
        if !self.has_staged() && self.get("clouds.yaml").as_ref() == Some(&file) && self.get("cacert") == ca {
            return Ok(());
        }
        let mut annotations = json!({NEXT_NAME: null});
        if self.get("id").as_deref() != Some(id) {
            annotations[ISSUED_AT] = json!(Timestamp::now());
            annotations[ROTATE_ANNOTATION] = json!(pass.subject.annotation(ROTATE_ANNOTATION));
        }
        let [id, value, file] = [id, &value, &file].map(|text| encoded(text.as_bytes()));
        let data =
            json!({"id": id, "value": value, "clouds.yaml": file, "cacert": cloud.ca().map(encoded), "next": null});
        self.write(pass, annotations, data).await
    }

    /// A Secret that the user made stays.
    pub async fn remove(self, pass: &Pass<'_>) -> Result<(), Stop> {
        let is_ours =
            |secret: &&Arc<Secret>| secret.labels().get(MANAGED_BY_LABEL).is_some_and(|manager| manager == MANAGED_BY);
        match self.secret.as_ref().filter(is_ours).filter(|_| self.annotation(WRITER).is_some()) {
            Some(secret) => Ok(pass.subject.context.secrets.delete(secret).await?),
            None => Ok(()),
        }
    }
}
