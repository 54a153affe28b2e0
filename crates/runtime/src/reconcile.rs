//! The loop around every reconciler. It owns the reporting: status, Events, metrics and back-off.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::condition::{Condition, Finding, HasConditions};
use futures::{FutureExt, Stream, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use kube::core::object::HasStatus;
use kube::runtime::applier;
use kube::runtime::controller::{Action, Config};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Semaphore;
use tracing::{debug, info, warn};

use crate::{Cache, Object, Runtime, key, key_in};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// The API server refuses a longer note.
const MAX_NOTE_BYTES: usize = 1024;

/// Each Event in flight is a connection, and a thousand hosts may become ready together.
static EVENT_SLOTS: Semaphore = Semaphore::const_new(4);

/// An object whose status has conditions.
pub trait Reported:
    Object + HasStatus<Status: HasConditions + Clone + Default + PartialEq + Serialize + Send + Sync>
{
}
impl<K: Object + HasStatus<Status: HasConditions + Clone + Default + PartialEq + Serialize + Send + Sync>> Reported
    for K
{
}

/// Why a reconcile could not finish. It is retried with back-off.
pub trait Failure: std::error::Error + Send {
    /// One word, for the condition, the Event and the metric. `None` means only that the object changed under us.
    fn reason(&self) -> Option<&'static str>;
}

impl Failure for kube::Error {
    fn reason(&self) -> Option<&'static str> {
        match self {
            Self::Api(status) if status.code == 409 || status.is_not_found() => None,
            _ => Some("KubernetesError"),
        }
    }
}

impl Failure for Infallible {
    fn reason(&self) -> Option<&'static str> {
        None
    }
}

/// A failure that is only a reason and a message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: Option<&'static str>,
    pub message: String,
}

impl Problem {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason: Some(reason), message: message.into() }
    }
}

impl Failure for Problem {
    fn reason(&self) -> Option<&'static str> {
        self.reason
    }
}

impl From<kube::Error> for Problem {
    fn from(error: kube::Error) -> Self {
        let message = if let kube::Error::Api(status) = &error { status.message.clone() } else { error.to_string() };
        Self { reason: error.reason(), message }
    }
}

impl From<Problem> for Finding {
    fn from(problem: Problem) -> Self {
        Self::no(problem.reason.unwrap_or("Conflict"), problem.message)
    }
}

/// When to look at an object again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    OnChange,
    /// Or on a change, if that comes first.
    After(Duration),
}

pub trait Reconciler: Send + Sync {
    type Object: Reported;
    type Error: Failure;

    /// The condition that sums the object up. Failures show there, and each new reason in it is an Event.
    const HEADLINE: &str;
    /// The headline's reasons that need nobody's attention.
    const ROUTINE: &[&str];
    /// How many objects may be reconciled at once. Zero is no limit.
    const CONCURRENCY: u16 = 0;
    /// Whether routine reasons are Events too.
    const ANNOUNCES_ROUTINE: bool = true;

    fn report_failure(status: &mut <Self::Object as HasStatus>::Status, reason: &str, message: &str) {
        status.conditions_mut().set(Self::HEADLINE, Finding::unknown(reason, message));
    }

    /// Observes, decides, acts, and edits `status`. That is stored if it changed, after a failure too.
    fn reconcile(
        &self,
        object: &Self::Object,
        status: &mut <Self::Object as HasStatus>::Status,
    ) -> impl Future<Output = Result<Next, Self::Error>> + Send;
}

impl Runtime {
    /// Reconciles each object in `cache` whenever it changes or `wake` gives its key.
    pub async fn reconcile<R: Reconciler>(
        &self,
        reconciler: &R,
        cache: &Cache<R::Object>,
        wake: impl Stream<Item = String>,
    ) {
        let changed = cache.changes().map(|object| key(&*object));
        let readmitted =
            stream::iter(&cache.namespaces).flat_map(|namespaces| namespaces.changes()).flat_map(|namespace| {
                stream::iter(cache.filter(|object| object.namespace().as_ref() == Some(&namespace)))
                    .map(|object| key(&*object))
            });
        let queue = stream::select(stream::select(changed, readmitted), wake)
            .map(|key| Ok::<_, Infallible>(cache.reference(&key)));
        let failures = Failures::default();
        applier(
            |object, _| self.pass(reconciler, cache, object, &failures).map(Ok::<_, Infallible>).boxed(),
            |_, _, _| Action::await_change(),
            Arc::new(()),
            cache.store(),
            queue,
            Config::default().concurrency(R::CONCURRENCY),
        )
        .for_each(async |result| {
            if let Err(kube::runtime::controller::Error::ObjectNotFound(gone)) = result {
                failures.forget(
                    &gone.namespace.map_or_else(|| gone.name.clone(), |namespace| key_in(&namespace, &gone.name)),
                );
            }
        })
        .await;
    }

    async fn pass<R: Reconciler>(
        &self,
        reconciler: &R,
        cache: &Cache<R::Object>,
        object: Arc<R::Object>,
        failures: &Failures,
    ) -> Action {
        if cache.namespaces.as_ref().zip(object.namespace()).is_some_and(|(all, own)| !all.manages(&own)) {
            return Action::await_change();
        }
        let (start, kind, name) = (Instant::now(), <R::Object as kube::Resource>::kind(&()), key(&*object));
        let mut status = object.status().cloned().unwrap_or_default();
        let mut outcome =
            reconciler.reconcile(&object, &mut status).await.map_err(|error| (error.reason(), error.to_string()));
        if let Err((Some(reason), message)) = &outcome {
            R::report_failure(&mut status, reason, message);
        }
        if let Err(error) = self.report::<R>(cache, &object, status).await {
            outcome = outcome.and(Err((error.reason(), format!("cannot write the status: {error}"))));
        }

        let result = outcome.as_ref().map_or_else(|(reason, _)| reason.unwrap_or("Conflict"), |_| "ok");
        self.metrics.record_reconcile(&kind, result, start.elapsed());
        match outcome {
            Ok(next) => {
                failures.forget(&name);
                match next {
                    Next::OnChange => Action::await_change(),
                    Next::After(delay) => Action::requeue(delay),
                }
            }
            Err((reason, error)) => {
                if let Some(reason) = reason {
                    warn!(%kind, name, reason, error, "reconcile failed");
                } else {
                    debug!(%kind, name, error, "reconcile lost a race");
                }
                Action::requeue(failures.back_off(name))
            }
        }
    }

    async fn report<R: Reconciler>(
        &self,
        cache: &Cache<R::Object>,
        object: &R::Object,
        mut status: <R::Object as HasStatus>::Status,
    ) -> kube::Result<()> {
        let blank = Default::default();
        let before = object.status().unwrap_or(&blank);
        let metadata = kube::Resource::meta(object);
        status.conditions_mut().stamp(before.conditions(), metadata.generation, Timestamp::now());
        if status == *before {
            return Ok(());
        }
        cache.write_status(object, &status, &self.program()).await?;

        let is_news = |headline: &&Condition| Some(headline.reason.as_str()) != before.conditions().reason(R::HEADLINE);
        if let Some(Condition { reason, message, .. }) = status.conditions().get(R::HEADLINE).filter(is_news).cloned() {
            let reference = kube::Resource::object_ref(object, &());
            info!(kind = reference.kind, name = key(object), reason, "{message}");
            let type_ = match R::ROUTINE.contains(&reason.as_str()) {
                true if R::ANNOUNCES_ROUTINE => EventType::Normal,
                true => return Ok(()),
                false => EventType::Warning,
            };
            self.publish(
                Event { type_, reason, note: Some(message), action: "Reconcile".into(), secondary: None },
                reference,
            );
        }
        Ok(())
    }

    /// Records an Event in the background. Losing one never fails a reconcile.
    pub fn publish(&self, mut event: Event, about: ObjectReference) {
        if let Some(note) = &mut event.note {
            note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
        }
        let reporter = Reporter { controller: self.program(), instance: Some(self.replica.clone()) };
        let recorder = Recorder::new(self.client.clone(), reporter);
        tokio::spawn(async move {
            let _slot = EVENT_SLOTS.acquire().await;
            if let Err(error) = recorder.publish(&event, &about).await {
                warn!(%error, "cannot record an Event");
            }
        });
    }
}

/// Consecutive failures, by object name.
#[derive(Default)]
struct Failures(Mutex<HashMap<String, u32>>);

impl Failures {
    fn back_off(&self, name: String) -> Duration {
        let mut failures = self.0.lock();
        let count = failures.entry(name).and_modify(|count| *count = count.saturating_add(1)).or_default();
        FIRST_RETRY.saturating_mul(2_u32.saturating_pow(*count)).min(LONGEST_RETRY)
    }

    fn forget(&self, name: &str) {
        self.0.lock().remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_object_backs_off_alone_up_to_a_ceiling() {
        let failures = Failures::default();
        let delays: Vec<_> = (0..100).map(|_| failures.back_off("a".into())).collect();
        assert_eq!((delays[0], delays[1], delays[99]), (FIRST_RETRY, FIRST_RETRY * 2, LONGEST_RETRY));
        assert_eq!(failures.back_off("b".into()), FIRST_RETRY);
        failures.forget("a");
        assert_eq!(failures.back_off("a".into()), FIRST_RETRY);
    }
}
