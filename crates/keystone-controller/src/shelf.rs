//! The objects of one kind, behind an interface that is the same for all kinds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::keystone::{
    AVAILABLE, ApplicationCredential, CloudCredentialsRef, Domain, Endpoint, Group, Origin, Project, Region, Role,
    RoleAssignment, Service, User,
};
use drover_runtime::{Cache, Namespaces, key};
use futures::StreamExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::context::Context;
use crate::graph::Node;
use crate::kinds::Kind;
use crate::reconcile::Objects;
use crate::references::resolve;
use crate::upkeep;

pub struct Summary {
    pub uid: String,
    pub id: Option<String>,
    pub is_available: bool,
    pub is_deleted: bool,
    /// It has no status yet.
    pub is_new: bool,
}

/// What is remembered of an object between passes. Losing it costs one list for each kind.
#[derive(Clone, Copy, Default)]
pub struct Memo {
    /// When it was first seen or fell due. A list that began since then is good enough for it.
    pub due_since: Option<Instant>,
    /// A digest of all that its last clean pass depended on, and when that pass wanted the next.
    pub settled: Option<(u64, Option<Instant>)>,
}

pub trait Shelf: Sync {
    fn kind(&self) -> &'static str;
    fn summary(&self, key: &str) -> Option<Summary>;
    /// The key of an object, other than `except`, that manages the resource.
    fn manager_of(&self, id: &str, cloud_id: Option<&str>, except: &str) -> Option<String>;
    /// The namespace, Secret and cloud of each login, other than `own`, that will be needed to delete a resource.
    fn logins_needed(&self, own: (&str, &CloudCredentialsRef)) -> Vec<[String; 3]>;
    /// Asks the API server, because the object may belong to another installation.
    fn exists<'a>(&'a self, namespace: &'a str, name: &'a str, uid: &'a str) -> BoxFuture<'a, kube::Result<bool>>;
    /// Adds a finalizer, unless the object is being deleted.
    fn guard<'a>(&'a self, key: &'a str, finalizer: &'a str) -> BoxFuture<'a, kube::Result<()>>;
    /// Refused if the object is no longer at that resource version.
    fn patch_metadata<'a>(
        &'a self,
        key: &'a str,
        version: Option<&'a str>,
        metadata: Value,
    ) -> BoxFuture<'a, kube::Result<()>>;
    fn memos(&self) -> &Mutex<HashMap<String, Memo>>;
    fn wake(&self, key: String);
    /// Wakes the objects whose resync period has a boundary between the two times.
    fn wake_due(&self, context: &Context, between: [Duration; 2]);
    fn link_all(&self, context: &Context);
    fn run<'a>(&'a self, context: &'a Context) -> LocalBoxFuture<'a, ()>;
}

pub struct Typed<K: Kind> {
    pub cache: Cache<K>,
    memos: Mutex<HashMap<String, Memo>>,
    wakes: UnboundedSender<String>,
    woken: Mutex<Option<UnboundedReceiver<String>>>,
}

impl<K: Kind> Typed<K> {
    async fn fill(namespaces: &Arc<Namespaces>) -> Self {
        let (wakes, woken) = unbounded_channel();
        Self { cache: namespaces.cache().await, memos: Mutex::default(), wakes, woken: Mutex::new(Some(woken)) }
    }

    /// Brings the graph up to date with one object, which may be gone.
    fn link(&self, context: &Context, key: String) {
        let references = self.cache.get(&key).map(|object| resolve(context, &*object).1.references);
        if references.is_some() {
            self.memos.lock().entry(key.clone()).or_insert(Memo { due_since: Some(Instant::now()), settled: None });
        } else {
            self.memos.lock().remove(&key);
        }
        let node = Node { kind: K::SHAPE.kind, key };
        let dropped = context.graph.link(&node, &references.unwrap_or_default());
        dropped.into_iter().chain(context.graph.users(&node)).for_each(|other| upkeep::wake(context, other));
    }
}

impl<K: Kind> Shelf for Typed<K> {
    fn kind(&self) -> &'static str {
        K::SHAPE.kind
    }

    fn summary(&self, key: &str) -> Option<Summary> {
        let object = self.cache.get(key)?;
        Some(Summary {
            uid: object.uid()?,
            id: object.record().and_then(|record| record.id.clone()),
            is_available: object.record().is_some_and(|record| record.conditions.is_true(AVAILABLE)),
            is_deleted: object.meta().deletion_timestamp.is_some(),
            is_new: object.record().is_none(),
        })
    }

    fn manager_of(&self, id: &str, cloud_id: Option<&str>, except: &str) -> Option<String> {
        let manages = |object: &K| {
            object.record().is_some_and(|record| {
                (record.id.as_deref(), record.cloud_id.as_deref()) == (Some(id), cloud_id)
                    && record.origin != Some(Origin::Imported)
            })
        };
        self.cache.filter(manages).iter().map(|object| key(&**object)).find(|key| key != except)
    }

    fn logins_needed(&self, own: (&str, &CloudCredentialsRef)) -> Vec<[String; 3]> {
        let needs_another = |object: &K| {
            (object.meta().namespace.as_deref(), &object.envelope().cloud_credentials_ref) != (Some(own.0), own.1)
                && object
                    .record()
                    .is_some_and(|record| record.id.is_some() && object.envelope().may_delete(record.origin))
        };
        let login = |object: Arc<K>| {
            let CloudCredentialsRef { secret_name, cloud_name } = object.envelope().cloud_credentials_ref.clone();
            [object.namespace().unwrap_or_default(), secret_name, cloud_name]
        };
        self.cache.filter(needs_another).into_iter().map(login).collect()
    }

    fn exists<'a>(&'a self, namespace: &'a str, name: &'a str, uid: &'a str) -> BoxFuture<'a, kube::Result<bool>> {
        Box::pin(async move {
            match self.cache.api(Some(namespace)).get_metadata_opt(name).await {
                // It is in a namespace that is not ours, and silence is not absence.
                Err(kube::Error::Api(status)) if status.code == 403 => Ok(true),
                found => Ok(found?.is_some_and(|found| found.metadata.uid.as_deref() == Some(uid))),
            }
        })
    }

    fn guard<'a>(&'a self, key: &'a str, finalizer: &'a str) -> BoxFuture<'a, kube::Result<()>> {
        Box::pin(async move {
            match self.cache.get(key).filter(|object| object.meta().deletion_timestamp.is_none()) {
                Some(object) => self.cache.set_finalizer(&object, finalizer, true).await.map(drop),
                None => Ok(()),
            }
        })
    }

    fn patch_metadata<'a>(
        &'a self,
        key: &'a str,
        version: Option<&'a str>,
        metadata: Value,
    ) -> BoxFuture<'a, kube::Result<()>> {
        Box::pin(async move {
            // A newer version has a pass of its own coming.
            match self.cache.get(key).filter(|object| object.meta().resource_version.as_deref() == version) {
                Some(object) => self.cache.patch_metadata(&object, metadata).await.map(drop),
                None => Ok(()),
            }
        })
    }

    fn memos(&self) -> &Mutex<HashMap<String, Memo>> {
        &self.memos
    }

    fn wake(&self, key: String) {
        _ = self.wakes.send(key);
    }

    fn wake_due(&self, context: &Context, between: [Duration; 2]) {
        let now = Instant::now();
        for object in self.cache.all() {
            let period = context.resync_period(&object.namespace().unwrap_or_default(), object.envelope()).as_millis();
            if between[0].as_millis().checked_div(period) != between[1].as_millis().checked_div(period) {
                self.memos.lock().insert(key(&*object), Memo { due_since: Some(now), settled: None });
                self.wake(key(&*object));
            }
        }
    }

    fn link_all(&self, context: &Context) {
        self.cache.all().iter().for_each(|object| self.link(context, key(&**object)));
    }

    fn run<'a>(&'a self, context: &'a Context) -> LocalBoxFuture<'a, ()> {
        let woken = futures::stream::iter(self.woken.lock().take()).flat_map(UnboundedReceiverStream::new);
        let links = self.cache.changes().for_each(async |object| self.link(context, key(&*object)));
        Box::pin(async move {
            let objects = Objects { context, shelf: self };
            tokio::join!(links, context.runtime.reconcile(&objects, &self.cache, woken));
        })
    }
}

macro_rules! shelves {
    ($($field:ident: $kind:ty,)*) => {
        pub struct Shelves {
            $(pub $field: Typed<$kind>,)*
        }

        impl Shelves {
            pub async fn fill(namespaces: &Arc<Namespaces>) -> Self {
                Self { $($field: Box::pin(Typed::fill(namespaces)).await,)* }
            }

            pub fn all(&self) -> [&dyn Shelf; 10] {
                [$(&self.$field),*]
            }
        }
    };
}

shelves! {
    domains: Domain,
    projects: Project,
    users: User,
    groups: Group,
    roles: Role,
    grants: RoleAssignment,
    regions: Region,
    services: Service,
    endpoints: Endpoint,
    credentials: ApplicationCredential,
}

impl Shelves {
    pub fn of(&self, kind: &str) -> Option<&dyn Shelf> {
        self.all().into_iter().find(|shelf| shelf.kind() == kind)
    }
}
