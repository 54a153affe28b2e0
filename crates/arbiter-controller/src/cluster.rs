//! RemoteCluster: checks access to a site, and keeps it for as long as arbiters need it.

use std::sync::Arc;
use std::time::Duration;

use drover_api::ceph::cluster::{
    CLUSTER_REACHABLE, CONFIG_VALID, HAS_ENOUGH_PERMISSIONS, RemoteClusterStatus, SECRET_AVAILABLE,
};
use drover_api::ceph::{READY, RemoteArbiter, RemoteCluster, State};
use drover_api::condition::Finding;
use drover_runtime::{Next, Reconciler, key, secret_value};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::context::{Context, FINALIZER, next_check};
use crate::error::Error;
use crate::permissions;
use crate::site::{Access, Site};
use crate::wake::{News, secret_key};

const CHECKS: [&str; 4] = [SECRET_AVAILABLE, CONFIG_VALID, CLUSTER_REACHABLE, HAS_ENOUGH_PERMISSIONS];
const LONGEST_TIMEOUT: Duration = Duration::from_mins(5);
/// A Secret that is deleted alone is being replaced. One that goes with its namespace is soon followed by its arbiters.
const SECRET_GRACE: SignedDuration = SignedDuration::from_secs(10);

pub struct Clusters<'a>(pub &'a Context);

fn announce(status: &mut RemoteClusterStatus, state: State, finding: Finding) {
    (status.state, status.message) = (state, finding.message.clone());
    status.conditions.set(READY, finding);
}

/// Records how one check went. After a failure, nothing is known of those that follow.
fn record<T>(status: &mut RemoteClusterStatus, check: &str, result: Result<T, Error>) -> Result<T, Error> {
    match &result {
        Ok(_) => status.conditions.set(check, Finding::yes("OK", "")),
        Err(error) => {
            status.conditions.set(check, error.finding());
            for later in CHECKS.iter().skip_while(|other| **other != check).skip(1) {
                status.conditions.set(later, Finding::unknown("NotChecked", format!("{check} comes first")));
            }
        }
    }
    result
}

fn is_needed(secret: &Secret, users: &[Arc<RemoteArbiter>], now: Timestamp) -> bool {
    let is_recent =
        secret.metadata.deletion_timestamp.as_ref().is_none_or(|at| now.duration_since(at.0) < SECRET_GRACE);
    users.iter().any(|user| is_recent || user.metadata.deletion_timestamp.is_some())
}

impl Reconciler for Clusters<'_> {
    type Object = RemoteCluster;
    type Error = Error;
    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &["Init", "Checking", "Ready", "InUse"];

    fn report_failure(status: &mut RemoteClusterStatus, reason: &str, message: &str) {
        announce(status, State::Error, Finding::no(reason, message));
    }

    async fn reconcile(&self, cluster: &RemoteCluster, status: &mut RemoteClusterStatus) -> Result<Next, Error> {
        let (context, users) = (self.0, self.0.users_of(cluster));
        let is_held = !users.is_empty() || status.guarded_secret.is_some();
        if context.clusters.set_finalizer(cluster, FINALIZER, is_held).await? {
            return Ok(Next::OnChange);
        }
        if cluster.status.is_none() {
            for check in CHECKS {
                status.conditions.set(check, Finding::unknown("Init", ""));
            }
            announce(status, State::Init, Finding::unknown("Init", "Not checked yet"));
            return Ok(Next::OnChange);
        }
        let mut news = context.news.subscribe();
        let secret = context.secrets.get(&cluster.namespace().unwrap_or_default(), &cluster.secret_name()).await?;
        // One that does not work is of no use to keep, and may be deleted in order to be replaced.
        let is_useless = matches!(status.conditions.reason(READY), Some("InvalidKubeconfig" | "Unauthorized"));
        let needed = secret.as_ref().filter(|secret| !is_useless && is_needed(secret, &users, Timestamp::now()));
        if self.guard(cluster, status, needed.map(|secret| secret.name_any())).await? {
            return Ok(Next::OnChange);
        }
        if status.state == State::Init {
            announce(status, State::Progressing, Finding::unknown("Checking", "Checking access to the remote cluster"));
            return Ok(Next::OnChange);
        }

        // A corrected kubeconfig does not wait for the wrong one to time out.
        let edit = News::Secret(secret_key(cluster));
        let edited = async { while news.recv().await.is_ok_and(|news| news != edit) {} };
        let checked = tokio::select! {
            checked = self.check(cluster, status, secret.as_deref()) => checked,
            () = edited => return Ok(Next::OnChange),
        };
        checked.inspect_err(|_| _ = context.sites.lock().remove(&key(cluster)))?;

        if cluster.metadata.deletion_timestamp.is_some() {
            let mut names: Vec<_> = users.iter().map(|user| user.name_any()).collect();
            names.sort();
            let message = format!("Waiting for these RemoteArbiters to be deleted: {}", names.join(", "));
            announce(status, State::Deleting, Finding::yes("InUse", message));
        } else {
            announce(status, State::Ready, Finding::yes("Ready", "Cluster reachable and permissions verified"));
        }
        Ok(match secret.and_then(|secret| secret.metadata.deletion_timestamp.clone()) {
            Some(_) => Next::After(SECRET_GRACE.unsigned_abs() / 4),
            None => next_check(&cluster.spec.check_interval),
        })
    }
}

impl Clusters<'_> {
    /// Keeps this object's finalizer on the Secret `wanted` alone. Returns whether the status must be stored first.
    async fn guard(
        &self,
        cluster: &RemoteCluster,
        status: &mut RemoteClusterStatus,
        wanted: Option<String>,
    ) -> Result<bool, Error> {
        let is_right = status.guarded_secret == wanted;
        if let Some(name) = &status.guarded_secret {
            // One for each object, because several may share a Secret.
            let finalizer = format!("ceph.c5c3.io/{}", cluster.uid().unwrap_or_default());
            self.0.secrets.set_finalizer(&cluster.namespace().unwrap_or_default(), name, &finalizer, is_right).await?;
        }
        status.guarded_secret = wanted;
        Ok(!is_right)
    }

    async fn check(
        &self,
        cluster: &RemoteCluster,
        status: &mut RemoteClusterStatus,
        secret: Option<&Secret>,
    ) -> Result<(), Error> {
        let (context, name, field) = (self.0, cluster.secret_name(), cluster.secret_key());
        let absent = || Error::blocked("SecretMissing", format!("There is no Secret {name} in this namespace"));
        let secret = record(status, SECRET_AVAILABLE, secret.ok_or_else(absent))?;

        let timeout = Some(cluster.spec.timeout.get()).filter(|timeout| !timeout.is_zero());
        let access = Access {
            kubeconfig: secret_value(secret, field).unwrap_or_default().into(),
            namespace: cluster.spec.namespace.clone(),
            timeout: timeout.unwrap_or(LONGEST_TIMEOUT).min(LONGEST_TIMEOUT),
        };
        let open = context.sites.lock().get(&key(cluster)).filter(|site| site.access == access).cloned();
        let client = match &open {
            Some(site) => Ok(site.client.clone()),
            None if access.kubeconfig.is_empty() => Err(format!("Secret {name} has nothing under the key {field}")),
            None => (context.runtime.remote_client(&access.kubeconfig, context.egress).await)
                .map_err(|error| format!("The key {field} of Secret {name} cannot be used: {error}")),
        };
        let client =
            record(status, CONFIG_VALID, client.map_err(|message| Error::blocked("InvalidKubeconfig", message)))?;

        let missing = access.call("reach the remote cluster", permissions::missing(&client, &access.namespace)).await;
        let missing = record(status, CLUSTER_REACHABLE, missing)?;
        let message = format!("In the remote namespace {}, it may not {}", access.namespace, missing.join(", "));
        let allowed = if missing.is_empty() { Ok(()) } else { Err(Error::blocked("MissingPermissions", message)) };
        record(status, HAS_ENOUGH_PERMISSIONS, allowed)?;

        if open.is_none() {
            let site = Site::open(access, client, context.news.clone()).await;
            let site = record(status, CLUSTER_REACHABLE, site)?;
            context.sites.lock().insert(key(cluster), site.into());
            _ = context.news.send(News::Site(key(cluster)));
        }
        Ok(())
    }
}
