//! What both reconcilers share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_api::ceph::{RemoteArbiter, RemoteCluster};
use drover_api::units::Interval;
use drover_runtime::{Cache, Egress, Namespaces, Next, Runtime, Secrets, key, key_in};
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::rook::Rook;
use crate::site::Site;
use crate::wake::{BACKLOG, News};

pub const FINALIZER: &str = "ceph.c5c3.io/finalizer";
/// Each check starts a process at the remote site.
const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Context {
    pub runtime: Runtime,
    pub egress: Egress,
    pub clusters: Cache<RemoteCluster>,
    pub arbiters: Cache<RemoteArbiter>,
    pub secrets: Secrets,
    pub rook: Rook,
    /// By RemoteCluster, those that passed their last check.
    pub sites: Mutex<HashMap<String, Arc<Site>>>,
    pub news: broadcast::Sender<News>,
}

impl Context {
    pub async fn fill(runtime: Runtime, namespaces: &Arc<Namespaces>, egress: Egress) -> Self {
        let (clusters, arbiters, rook) = tokio::join!(namespaces.cache(), namespaces.cache(), Rook::watch(&runtime));
        let (secrets, news) = (Secrets::new(&runtime), broadcast::Sender::new(BACKLOG));
        Self { runtime, egress, clusters, arbiters, secrets, rook, sites: Mutex::default(), news }
    }

    pub fn users_of(&self, cluster: &RemoteCluster) -> Vec<Arc<RemoteArbiter>> {
        let cluster = key(cluster);
        self.arbiters.filter(|arbiter| cluster_key(arbiter) == cluster)
    }
}

pub fn cluster_key(arbiter: &RemoteArbiter) -> String {
    key_in(&arbiter.namespace().unwrap_or_default(), &arbiter.remote_cluster_name())
}

pub fn next_check(interval: &Interval) -> Next {
    match interval.get() {
        Duration::ZERO => Next::OnChange,
        interval => Next::After(interval.max(SHORTEST_CHECK_INTERVAL)),
    }
}
