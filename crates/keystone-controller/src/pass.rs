//! One look at one object, whatever its kind, and the ways in which it can stop short.

use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::keystone::{Envelope, Record};
use drover_openstack::Token;
use drover_runtime::Failure;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::collection::{Collection, Fields};
use crate::context::{Context, finalizer};
use crate::kinds::{Plan, Shape};
use crate::references::{Wait, missing};
use crate::shelf::Shelf;
use crate::sites::Site;

/// Holds the object's UID once we have found that its resource does not exist, so that one found later is ours.
const CREATING_ANNOTATION: &str = "c5c3.io/creating";

#[derive(Debug, thiserror::Error)]
pub enum Stop {
    /// We changed the object, and another pass follows.
    #[error("the object changed")]
    Again,
    #[error("{message}")]
    Waiting { message: String, is_brief: bool, poll: Option<Duration> },
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unrecoverable(String),
    #[error("{0}")]
    Transient(String),
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
}

impl Stop {
    /// For what sends us no event.
    pub fn polling(message: impl Into<String>) -> Self {
        Self::Waiting { message: message.into(), is_brief: false, poll: Some(Duration::from_secs(15)) }
    }

    pub fn unless_none(waits: &[Wait]) -> Result<(), Self> {
        let message = waits.iter().map(|wait| wait.message.as_str()).collect::<Vec<_>>().join("\n");
        let is_brief = waits.iter().all(|wait| wait.is_brief);
        if waits.is_empty() { Ok(()) } else { Err(Self::Waiting { message, is_brief, poll: None }) }
    }
}

impl From<Wait> for Stop {
    fn from(Wait { message, is_brief }: Wait) -> Self {
        Self::Waiting { message, is_brief, poll: None }
    }
}

impl From<drover_openstack::Error> for Stop {
    fn from(error: drover_openstack::Error) -> Self {
        let is_lasting = matches!(error, drover_openstack::Error::Configuration(_))
            || [400, 409, 501].iter().any(|status| error.is(*status));
        if is_lasting { Self::Invalid(error.to_string()) } else { Self::Transient(error.to_string()) }
    }
}

impl Failure for Stop {
    fn reason(&self) -> Option<&'static str> {
        match self {
            Self::Kubernetes(error) => error.reason().and(Some("TransientError")),
            _ => Some("TransientError"),
        }
    }
}

/// The object, as it was read.
pub struct Subject<'a> {
    pub context: &'a Context,
    pub shelf: &'a dyn Shelf,
    pub shape: &'static Shape,
    pub key: String,
    pub metadata: &'a ObjectMeta,
    pub envelope: &'a Envelope,
    pub import_id: Option<&'a str>,
    pub plan: Plan,
}

/// What the pass has learnt, for the status.
pub struct Findings {
    pub record: Record,
    /// `status.resource` as it was, in which some kinds keep notes of their own.
    pub notes: Fields,
    /// The resource, once it has been read in this pass.
    pub seen: Option<Fields>,
    /// Keystone had to be changed.
    pub wrote: bool,
    /// When something will need doing without any event.
    pub next: Option<Duration>,
}

/// A subject with a login.
pub struct Pass<'a> {
    pub subject: &'a Subject<'a>,
    pub site: &'a Site,
    pub token: Arc<Token>,
    /// Set if a list that began since then will do in place of a question about this one resource.
    pub due_since: Option<Instant>,
}

impl Subject<'_> {
    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(name).map(String::as_str)
    }

    pub fn finalizers(&self) -> &[String] {
        self.metadata.finalizers.as_deref().unwrap_or_default()
    }

    pub async fn secret(&self, name: &str) -> Result<Arc<Secret>, Stop> {
        Ok(self.context.secrets.get(self.namespace(), name).await?.ok_or_else(|| missing("Secret", name))?)
    }

    pub async fn site(&self) -> Result<Arc<Site>, Stop> {
        let credentials = &self.envelope.cloud_credentials_ref;
        self.context.sites.get(&*self.secret(&credentials.secret_name).await?, &credentials.cloud_name)
    }

    pub fn meant_to_create(&self) -> bool {
        self.annotation(CREATING_ANNOTATION) == Some(self.uid())
    }

    pub async fn patch(&self, metadata: Value) -> Stop {
        let patched = self.shelf.patch_metadata(&self.key, self.metadata.resource_version.as_deref(), metadata).await;
        patched.map_or_else(Stop::from, |()| Stop::Again)
    }

    /// Stores our finalizer and, if `creating`, that intent. Returns only if they were there already.
    pub async fn hold(&self, creating: bool) -> Result<(), Stop> {
        let (mut finalizers, ours) = (self.finalizers().to_vec(), finalizer(self.shape.kind));
        if finalizers.contains(&ours) && (!creating || self.meant_to_create()) {
            return Ok(());
        }
        finalizers.retain(|other| *other != ours);
        finalizers.push(ours);
        let mut metadata = json!({"finalizers": finalizers});
        if creating {
            metadata["annotations"] = json!({CREATING_ANNOTATION: self.uid()});
        }
        Err(self.patch(metadata).await)
    }
}

impl Pass<'_> {
    pub fn collection(&self) -> Collection<'_> {
        Collection { site: self.site, shape: self.subject.shape, user_id: self.subject.plan.user_id.as_deref() }
    }

    /// Whether the login would fail without the resource of this ID.
    pub fn rests_on(&self, id: &str) -> bool {
        self.token.foundations(&self.site.session.cloud).contains(&id)
    }
}
