//! Leader election on a Lease.
//!
//! Written here because agents need each leadership numbered, to refuse the calls of one that has ended.

use std::time::Duration;

use anyhow::anyhow;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use crate::Runtime;

/// How long a standby waits after the last renewal that it saw.
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader acts after sending its last renewal. The gap to `DURATION` covers calls in flight.
const ACTING_TIME: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);

/// Numbers a leadership. A later one has a higher term, even if the Lease was deleted in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub i64);

/// The term is the lease's acquire time, in microseconds.
fn term_of(lease: &Lease) -> Term {
    Term(lease.spec.as_ref().and_then(|spec| spec.acquire_time.as_ref()).map_or(0, |time| time.0.as_microsecond()))
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

pub(crate) struct Claim {
    api: Api<Lease>,
    name: String,
    replica: String,
    /// The lease as we last wrote it, and when we sent that write.
    held: Option<(Lease, Instant)>,
    /// Another holder's last write, and when we first saw it. Clocks of different machines are never compared.
    seen: Option<(Option<String>, Instant)>,
}

impl Claim {
    pub fn new(runtime: &Runtime) -> Self {
        // Installations that share a namespace must not share a lease.
        let parts = [runtime.scope.instance(), runtime.watched.as_deref()].into_iter().flatten();
        Self {
            api: Api::namespaced(runtime.client.clone(), &runtime.namespace),
            name: parts
                .fold(runtime.program(), |name, part| format!("{name}-{}", part.to_lowercase().replace('_', "-"))),
            replica: runtime.replica.clone(),
            held: None,
            seen: None,
        }
    }

    pub async fn acquire(&mut self) -> Term {
        loop {
            match timeout(CALL_TIMEOUT, self.try_acquire()).await {
                Ok(Ok(Some(term))) => return term,
                Ok(Ok(None)) => {}
                Ok(Err(error)) => warn!(%error, lease = self.name, "cannot take the lease"),
                Err(_) => warn!(lease = self.name, "the API server did not answer"),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn try_acquire(&mut self) -> kube::Result<Option<Term>> {
        let found = self.api.get_opt(&self.name).await?;
        if let Some(taken) = found.as_ref().filter(|lease| holder(lease).is_some_and(|holder| holder != self.replica)) {
            let version = taken.resource_version();
            self.seen.take_if(|(seen, _)| *seen != version);
            if self.seen.get_or_insert((version, Instant::now())).1.elapsed() < DURATION {
                return Ok(None);
            }
        }

        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        let mut lease = found.unwrap_or(Lease { metadata, spec: None });
        let term = Timestamp::now().as_microsecond().max(term_of(&lease).0 + 1);
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.replica.clone());
        spec.lease_duration_seconds = DURATION.as_secs().try_into().ok();
        spec.acquire_time = Timestamp::from_microsecond(term).ok().map(MicroTime);
        self.write(lease).await?;
        Ok(Some(Term(term)))
    }

    async fn write(&mut self, mut lease: Lease) -> kube::Result<()> {
        let sent = Instant::now();
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        let written = match lease.resource_version() {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        self.held = Some((written, sent));
        Ok(())
    }

    /// Renews the lease until that fails, and says why it did.
    pub async fn hold(&mut self) -> anyhow::Error {
        while let Some((lease, sent)) = self.held.clone() {
            if timeout_at(sent + ACTING_TIME, self.renew(lease)).await.is_err() {
                return anyhow!("stopped leading: the lease {} could not be renewed in time", self.name);
            }
        }
        anyhow!("stopped leading: another replica has the lease {}", self.name)
    }

    async fn renew(&mut self, mut lease: Lease) {
        sleep(RENEW_INTERVAL).await;
        while !matches!(timeout(CALL_TIMEOUT, self.write(lease.clone())).await, Ok(Ok(()))) {
            // A write whose answer was lost may have gone through, so look before concluding anything.
            match timeout(CALL_TIMEOUT, self.api.get_opt(&self.name)).await {
                Ok(Ok(Some(found))) if term_of(&found) == term_of(&lease) && holder(&found) == holder(&lease) => {
                    lease = found;
                }
                Ok(Ok(_)) => return self.held = None,
                _ => warn!(lease = self.name, "cannot renew the lease"),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Lets a standby take over without waiting. If this fails, the lease runs out by itself.
    pub async fn release(&mut self) {
        if let Some((mut lease, _)) = self.held.take() {
            lease.spec.get_or_insert_default().holder_identity = None;
            _ = timeout(CALL_TIMEOUT, self.write(lease)).await;
        }
    }
}
