//! The Migration reconciler. Each step is stored before it is taken, so any leader can carry on from the status.
//!
//! ```text
//! pending -> preparing -> running -> finishing -> completed, failed or cancelled
//! ```

mod by_nova;
mod conclude;
pub mod orphans;
pub mod record;
mod resolve;
mod statistics;

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::migration::{Operation, SUCCEEDED};
use drover_api::kvm::{Migration, MigrationStatus};
use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use drover_fleet::{AgentError, survey};
use drover_rpc::v1::{Blocker, Departure, Outcome, StartMigrationRequest};
use drover_runtime::{Next, Reconciler};
use futures::future::ready;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use self::conclude::{Conclusion, Move};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::pacer::Airspace;

/// Keeps the object until both hosts have cleaned up.
pub const FINALIZER: &str = "kvm.c5c3.io/migration";
pub const IN_PROGRESS: &str = "InProgress";
const CANCELLED: &str = "Cancelled";
/// How often a running move's figures are written.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// How long a move that has not begun waits for a silent host before it gives way to another plan.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn run(context: &Context) {
    let involving = |host: &str| {
        let is_involved = |migration: &Migration| {
            !migration.operation().is_final() && [migration.origin(), migration.destination()].contains(&Some(host))
        };
        stream::iter(context.migrations.filter(is_involved)).map(|migration| migration.name_any())
    };
    let hosts = context.fleet.changes().filter_map(|change| ready(change.is_structural.then_some(change.host)));
    let evicted = context.evictions.changes().map(|eviction| eviction.spec.hypervisor.clone());
    let wake = stream::select(hosts, evicted).flat_map(|host| involving(&host));
    context.runtime.reconcile(&Migrations(context), &context.migrations, wake).await;
}

struct Migrations<'a>(&'a Context);

impl Reconciler for Migrations<'_> {
    type Object = Migration;
    type Error = Error;

    const HEADLINE: &'static str = SUCCEEDED;
    const ROUTINE: &'static [&'static str] = &[IN_PROGRESS, "Completed", CANCELLED];
    /// The object is itself the record of an event.
    const ANNOUNCES_ROUTINE: bool = false;

    async fn reconcile(&self, migration: &Migration, status: &mut MigrationStatus) -> Result<Next> {
        let (context, operation) = (self.0, migration.operation());
        if operation.is_final() {
            return self.retire(migration, status).await;
        }
        if migration.spec.instance.is_none() {
            return Ok(record::update(context, migration, status));
        }
        if migration.metadata.deletion_timestamp.is_none()
            && context.migrations.set_finalizer(migration, FINALIZER, true).await?
        {
            return Ok(Next::OnChange);
        }

        let cancellation = self.cancellation(migration);
        if let Some(known) = migration.nova() {
            return by_nova::carry_on(context, migration, known, cancellation, status).await;
        }
        let Some(this) = Move::of(migration) else {
            match cancellation {
                Some(why) => end(context, status, Err(Blocker::new(CANCELLED, why)), None),
                None => resolve::resolve(context, migration, status).await?,
            }
            return Ok(Next::OnChange);
        };
        match (operation, cancellation) {
            (Operation::Running, why) => self.follow(&this, why, status).await,
            (Operation::Finishing, _) => self.finish(&this, status).await,
            (_, Some(why)) => Ok(give_up(&Blocker::new(CANCELLED, why), status)),
            (_, None) => match self.start(&this, status).await {
                Err(AgentError::Refused(why)) => Ok(give_up(&Blocker::new("Refused", why), status)),
                Err(AgentError::Unavailable(why)) if age(migration) > PATIENCE => {
                    Ok(give_up(&Blocker::new("HostUnavailable", why), status))
                }
                result => Ok(result?),
            },
        }
    }
}

impl Migrations<'_> {
    /// Why the move is no longer wanted, if it is not.
    fn cancellation(&self, migration: &Migration) -> Option<&'static str> {
        let is_drained = |host| !self.0.evictions.filter(|eviction| eviction.drains(host)).is_empty();
        if migration.metadata.deletion_timestamp.is_some() {
            Some("the Migration was deleted")
        } else if migration.eviction().is_some() && !migration.origin().is_some_and(is_drained) {
            Some("the drain was cancelled")
        } else if migration.operation() != Operation::Pending
            && migration.destination().is_some_and(|host| self.0.is_closed(host))
        {
            Some("the destination is being drained")
        } else {
            None
        }
    }

    async fn start(&self, this: &Move, status: &mut MigrationStatus) -> Result<Next, AgentError> {
        let context = self.0;
        let origin = context.fleet.live_view(&this.origin)?;
        // An earlier call may have got through though its answer did not.
        if !origin.departures.contains_key(&this.id) {
            let (source, destination) = (context.fleet.agent(&this.origin)?, context.fleet.agent(&this.destination)?);
            let libvirt_address = context.fleet.live_view(&this.destination)?.host.libvirt_address.clone();
            let response = survey::reserve(&source, &destination, &this.id, &this.instance_id).await?;
            let Some(reservation) = response.reservation else {
                let blocker = response
                    .blockers
                    .into_iter()
                    .next()
                    .unwrap_or_else(|| Blocker::new("Refused", "no reason was given"));
                return Ok(give_up(
                    &Blocker { message: format!("{}: {}", this.destination, blocker.message), ..blocker },
                    status,
                ));
            };

            let settings = context.settings.current();
            let rules = settings.rules().with(reservation.instance.as_ref().and_then(|guest| guest.policy.as_deref()));
            let copies_disks = reservation.files.iter().any(|file| file.role() == drover_rpc::v1::FileRole::Disk);
            let airspace = Airspace::of(context, context.fleet.live_view(&this.origin)?);
            let paced = airspace.paced(context).find(|(id, ..)| *id == this.id && !copies_disks);
            let bandwidth = paced.map_or(settings.limits().bandwidth_mib.unwrap_or(0), |(.., bandwidth)| bandwidth);
            let request = StartMigrationRequest {
                reservation: Some(reservation),
                destination: this.destination.clone(),
                libvirt_address,
                address: self.migration_address(&this.destination).unwrap_or_default(),
                options: Some(rules.options(settings.connections.get().into())),
                tuning: Some(rules.first_tuning(bandwidth)),
            };
            source.start(request).await?;
        }
        (status.operation, status.started) = (Some(Operation::Running), Some(Time(Timestamp::now())));
        in_progress(status);
        Ok(Next::OnChange)
    }

    fn migration_address(&self, host: &str) -> Option<String> {
        let hypervisor = self.0.hypervisors.get(host)?;
        let given =
            hypervisor.spec.migration_address.clone().or_else(|| hypervisor.status.as_ref()?.migration_address.clone());
        given.or_else(|| Some(drover_rpc::host_of(hypervisor.agent_address()?).into()))
    }

    async fn follow(&self, this: &Move, cancellation: Option<&str>, status: &mut MigrationStatus) -> Result<Next> {
        // The stream may be a moment behind the call that started the move.
        let streamed =
            self.0.fleet.live_view(&this.origin).ok().and_then(|view| view.departures.get(&this.id).cloned());
        let departure = match streamed {
            Some(departure) => Some(departure),
            None => this.departure(self.0).await?,
        };
        in_progress(status);
        let Some(departure) = departure.as_ref().filter(|departure| !departure.ended) else {
            departure.inspect(|departure| note_end(departure, status));
            status.operation = Some(Operation::Finishing);
            return Ok(Next::OnChange);
        };

        statistics::copy_now_and_then(departure, status);
        if departure.tuning.is_some_and(|tuning| tuning.post_copy) {
            status.conditions.set(SUCCEEDED, Finding::unknown(IN_PROGRESS, "In post-copy, which cannot be aborted"));
        } else if let Some(why) = cancellation.filter(|_| departure.abort.is_none()) {
            self.0.fleet.agent(&this.origin)?.abort(&this.id, CANCELLED, why).await?;
        }
        Ok(Next::After(PROGRESS_INTERVAL))
    }

    async fn finish(&self, this: &Move, status: &mut MigrationStatus) -> Result<Next> {
        let departure = this.departure(self.0).await?;
        if departure.is_some() && status.started.is_none() {
            // It began after all, just as we gave up on it.
            (status.operation, status.started, status.err_msg) =
                (Some(Operation::Running), Some(Time(Timestamp::now())), None);
            return Ok(Next::OnChange);
        }
        let conclusion = if status.started.is_some() {
            this.conclude(self.0, departure.as_ref()).await?
        } else {
            this.abandon(self.0).await?
        };
        let result = match conclusion {
            Conclusion::Settled(Outcome::Moved) => Ok(()),
            Conclusion::Settled(Outcome::Gone | Outcome::GoneAfterArriving) => {
                Err(Blocker::new("GuestRemoved", "the guest is on neither host; it was stopped or deleted"))
            }
            Conclusion::Settled(_) => Err(failure(status)),
            Conclusion::NotYet => return Ok(Next::After(PROGRESS_INTERVAL)),
            Conclusion::NeedsAPerson(message) => {
                status.conditions.set(SUCCEEDED, Finding::unknown("NeedsAttention", message));
                return Ok(Next::After(PROGRESS_INTERVAL * 5));
            }
        };
        end(self.0, status, result, departure.as_ref());
        Ok(Next::OnChange)
    }

    /// Lets go of a move that is over, and prunes it in time if it is ours.
    async fn retire(&self, migration: &Migration, status: &MigrationStatus) -> Result<Next> {
        let context = self.0;
        let is_ours = migration.labels().get(MANAGED_BY_LABEL).is_some_and(|manager| manager == MANAGED_BY);
        if context.migrations.set_finalizer(migration, FINALIZER, false).await? || !is_ours {
            return Ok(Next::OnChange);
        }
        let keep = context.settings.current().keep_finished;
        let kept = status
            .finished
            .as_ref()
            .map_or(keep, |finished| Timestamp::now().duration_since(finished.0).unsigned_abs());
        // A drain counts its attempts by these.
        let is_counted = migration.operation() == Operation::Failed
            && !context
                .evictions
                .filter(|eviction| eviction.metadata.uid.as_deref() == migration.eviction())
                .is_empty();
        if kept < keep || is_counted {
            return Ok(Next::After(keep.checked_sub(kept).unwrap_or(keep).min(Duration::from_mins(1))));
        }
        context.migrations.delete(migration).await?;
        Ok(Next::OnChange)
    }
}

fn age(migration: &Migration) -> Duration {
    migration
        .creation_timestamp()
        .map_or(Duration::ZERO, |created| Timestamp::now().duration_since(created.0).unsigned_abs())
}

fn in_progress(status: &mut MigrationStatus) {
    let [name, origin] = [&status.instance_name, &status.origin].map(|text| text.as_deref().unwrap_or_default());
    let to = status.destination.as_ref().map_or_default(|destination| format!(" to {destination}"));
    status.conditions.set(SUCCEEDED, Finding::unknown(IN_PROGRESS, format!("Moving {name} from {origin}{to}")));
}

/// Until the move is settled its failure is kept in `errMsg`, as "Reason: message".
fn note_failure(reason: &str, message: &str, status: &mut MigrationStatus) {
    status.err_msg = Some(format!("{reason}: {message}"));
}

fn failure(status: &MigrationStatus) -> Blocker {
    let noted = status.err_msg.as_ref().and_then(|text| text.split_once(": "));
    let (reason, message) = noted.unwrap_or(("Interrupted", "the job ended while the agent or libvirt was down"));
    Blocker::new(reason, message)
}

fn note_end(departure: &Departure, status: &mut MigrationStatus) {
    statistics::copy(departure, status);
    match &departure.abort {
        _ if departure.completed => {}
        Some(cause) => note_failure(&cause.reason, &cause.message, status),
        None if !departure.error.is_empty() => note_failure("LibvirtError", &departure.error, status),
        None => {}
    }
}

/// For a move that has not begun but may hold a reservation.
fn give_up(why: &Blocker, status: &mut MigrationStatus) -> Next {
    note_failure(&why.reason, &why.message, status);
    status.operation = Some(Operation::Finishing);
    Next::OnChange
}

fn end(context: &Context, status: &mut MigrationStatus, result: Result<(), Blocker>, departure: Option<&Departure>) {
    let (operation, label) = match &result {
        Ok(()) => (Operation::Completed, "completed"),
        Err(why) if why.reason == CANCELLED => (Operation::Cancelled, "cancelled"),
        Err(_) => (Operation::Failed, "failed"),
    };
    context.metrics.move_ended(label, departure);
    (status.operation, status.finished, status.statistics.time_remaining) =
        (Some(operation), Some(Time(Timestamp::now())), None);
    status.err_msg = result.as_ref().err().map(|why| why.message.clone());
    let arrived =
        || format!("The guest is on {}", status.destination.as_deref().unwrap_or("a host outside this fleet"));
    let finding =
        result.map_or_else(|why| Finding::no(why.reason, why.message), |()| Finding::yes("Completed", arrived()));
    status.conditions.set(SUCCEEDED, finding);
}
