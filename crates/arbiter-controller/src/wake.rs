//! Which objects to look at again when something else changes.

use drover_api::ceph::{RemoteArbiter, RemoteCluster};
use drover_runtime::{key, key_in};
use futures::{Stream, StreamExt, stream};
use kube::ResourceExt;
use tokio_stream::wrappers::BroadcastStream;

use crate::context::{Context, cluster_key};
use crate::rook;

/// A reader that falls further behind looks at everything.
pub const BACKLOG: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    /// By its key.
    Secret(String),
    /// One of the objects of the monitor that has this name at its site.
    Monitor(String),
    /// The RemoteCluster with this key can be used.
    Site(String),
}

pub fn secret_key(cluster: &RemoteCluster) -> String {
    key_in(&cluster.namespace().unwrap_or_default(), &cluster.secret_name())
}

fn reads(arbiter: &RemoteArbiter, secret: &str) -> bool {
    rook::SECRETS.iter().any(|name| key_in(arbiter.ceph_namespace(), name) == secret)
}

fn keys<K: kube::Resource>(objects: &[std::sync::Arc<K>]) -> impl Stream<Item = String> + use<K> {
    stream::iter(objects.iter().map(|object| key(&**object)).collect::<Vec<_>>())
}

pub fn clusters(context: &Context) -> impl Stream<Item = String> {
    let secrets = BroadcastStream::new(context.news.subscribe()).flat_map(|news| {
        let concerns = |cluster: &_| news.as_ref().map_or(true, |news| *news == News::Secret(secret_key(cluster)));
        keys(&context.clusters.filter(concerns))
    });
    // An arbiter is also the first to notice that its site has gone.
    stream::select(secrets, context.arbiters.changes().map(|arbiter| cluster_key(&arbiter)))
}

pub fn arbiters(context: &Context) -> impl Stream<Item = String> {
    let news = BroadcastStream::new(context.news.subscribe()).flat_map(|news| {
        keys(&context.arbiters.filter(|arbiter| match &news {
            Ok(News::Secret(secret)) => reads(arbiter, secret),
            Ok(News::Monitor(name)) => {
                arbiter.status.as_ref().and_then(|status| status.remote_name.as_ref()) == Some(name)
            }
            Ok(News::Site(cluster)) => cluster_key(arbiter) == *cluster,
            Err(_) => true,
        }))
    });
    let clusters = context.clusters.changes().flat_map(|cluster| keys(&context.users_of(&cluster)));
    let rook = context
        .rook
        .changes()
        .flat_map(|namespace| keys(&context.arbiters.filter(|arbiter| arbiter.ceph_namespace() == namespace)));
    stream::select(news, stream::select(clusters, rook))
}

/// Passes on changes of the Secrets that are in use, and lets go of what no object needs any more.
pub async fn relay(context: &Context) {
    let is_used = |secret: &str| {
        !context.clusters.filter(|cluster| secret_key(cluster) == secret).is_empty()
            || !context.arbiters.filter(|arbiter| reads(arbiter, secret)).is_empty()
    };
    let secrets = context.secrets.changes().for_each(async |secret| {
        let secret = key_in(&secret.namespace.unwrap_or_default(), &secret.name.unwrap_or_default());
        if is_used(&secret) {
            _ = context.news.send(News::Secret(secret));
        }
    });
    let edits = stream::select(context.clusters.changes().map(drop), context.arbiters.changes().map(drop));
    let tidy = edits.ready_chunks(BACKLOG).for_each(async |_| {
        context.sites.lock().retain(|cluster, _| context.clusters.get(cluster).is_some());
        context.secrets.retain(is_used);
    });
    tokio::join!(secrets, tidy);
}
