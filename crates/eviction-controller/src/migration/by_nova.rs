//! A move that Nova carries out. Its own record of the move is only a hint: the server's host says how it went.

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::migration::{MigrationType, NovaMove, Operation, SUCCEEDED};
use drover_api::kvm::{Migration, MigrationStatus};
use drover_openstack::Error;
use drover_openstack::nova::{Move, Nova, Server, Stage};
use drover_rpc::v1::{Blocker, InstanceState};
use drover_runtime::Next;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::{CANCELLED, PROGRESS_INTERVAL, end, in_progress, resolve, statistics};
use crate::context::Context;
use crate::error::Result;
use crate::nova::census::{SERVERS_KEPT, state_of};
use crate::nova::{Cloud, Compute, POLL_INTERVAL, job_of};

/// Nova marks a migration as failed a moment before it records why.
const EXPLANATION_WAIT: Duration = Duration::from_secs(1);
/// Nova records each abort as an action, so one is given time before it is repeated.
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// More attempts than one server sees while we follow one.
const OWN_MOVES_READ: usize = 8;

/// The server that a Migration names, unless it names a guest that is not Nova's.
pub async fn find(context: &Context, cloud: &Cloud, migration: &Migration) -> Result<Option<Result<Server, Blocker>>> {
    let mut wanted = migration.spec.instance.clone().unwrap_or_default();
    match resolve::domain(context, migration) {
        Some(domain) if !domain.nova => return Ok(None),
        Some(domain) => wanted = domain.id,
        None => {}
    }
    let nova = cloud.nova().await?;
    if wanted.parse::<uuid::Uuid>().is_ok() {
        return Ok(nova.server(&wanted.to_lowercase()).await?.map(Ok));
    }
    let mut named = nova.servers_named(&wanted).await?;
    let ambiguous = Blocker::new("AmbiguousName", format!("{} servers are called {wanted}; give a UUID", named.len()));
    Ok(named.pop().map(|server| if named.is_empty() { Ok(server) } else { Err(ambiguous) }))
}

/// The first step: stores all that is needed to know Nova's record of this move when it appears.
pub async fn prepare(
    context: &Context,
    migration: &Migration,
    server: &Server,
    status: &mut MigrationStatus,
) -> Result<Result<(), Blocker>> {
    let refuse = |reason, message: String| Ok(Err(Blocker::new(reason, message)));
    let (name, source) = (&server.name, server.host.clone().unwrap_or_default());
    (status.instance_id, status.instance_name) = (Some(server.id.clone()), Some(name.clone()));
    status.origin = context.host_in_nova(&source);
    let Some(compute) = status.origin.as_ref().and_then(|origin| context.compute(origin)) else {
        return refuse("GuestNotFound", format!("{name} is on no Hypervisor of this fleet"));
    };
    if migration.origin().is_some_and(|expected| Some(expected) != status.origin.as_deref()) {
        status.origin = migration.origin().map(str::to_owned);
        context.compute(migration.origin().unwrap_or_default()).unwrap_or(compute).note(&server.id, Some(server)).await;
        return refuse("GuestNotFound", format!("{name} has moved to {source} meanwhile"));
    }
    compute.note(&server.id, Some(server)).await;
    status.type_ = Some(match state_of(server) {
        Ok(InstanceState::InTransit) => return refuse("AlreadyMoving", format!("Nova is busy with {name}")),
        Ok(InstanceState::Stopped) => MigrationType::Offline,
        Ok(_) => MigrationType::Live,
        Err(blocker) => return Ok(Err(blocker)),
    });
    if let Some(rival) = resolve::rival(context, &server.id) {
        return refuse("AlreadyMoving", format!("Migration {rival} is moving {name}"));
    }
    match &migration.spec.destination {
        Some(host) if status.origin.as_ref() == Some(host) => {
            return refuse("AlreadyThere", format!("{name} is on {host}"));
        }
        Some(host) if context.compute(host).is_none() => {
            return refuse("NoDestination", format!("{host} is not a host of Nova's"));
        }
        _ => {}
    }
    let after =
        compute.moves(&context.settings.current().limits()).await?.iter().map(|earlier| earlier.id).max().unwrap_or(0);
    let server_group = match server.server_groups.first() {
        None if migration.instance() != Some(&server.id) => {
            compute.cloud.nova().await?.server(&server.id).await?.and_then(|mut whole| whole.server_groups.pop())
        }
        group => group.cloned(),
    };
    status.nova = Some(NovaMove { source, after, migration_id: None, server_group });
    (status.destination, status.operation) = (migration.spec.destination.clone(), Some(Operation::Preparing));
    in_progress(status);
    Ok(Ok(()))
}

pub struct Pass<'a> {
    context: &'a Context,
    compute: Compute<'a>,
    nova: Nova,
    migration: &'a Migration,
    server: &'a str,
    known: &'a NovaMove,
    cancellation: Option<&'a str>,
    status: &'a mut MigrationStatus,
}

pub async fn carry_on(
    context: &Context,
    migration: &Migration,
    known: &NovaMove,
    cancellation: Option<&str>,
    status: &mut MigrationStatus,
) -> Result<Next> {
    let unconfigured =
        || Error::Configuration("Nova began this move, and the controller now has no login for it".into());
    let cloud = context.cloud.as_ref().ok_or_else(unconfigured)?;
    let (compute, server) = (cloud.compute(&known.source), migration.instance().unwrap_or_default());
    let mut pass = Pass { context, compute, nova: cloud.nova().await?, migration, server, known, cancellation, status };
    match pass.record().await? {
        None if migration.operation() == Operation::Preparing && cancellation.is_none() => pass.submit().await,
        Some(record) if record.stage() != Stage::Over => pass.follow(&record).await,
        record => pass.conclude(record.as_ref()).await,
    }
}

impl Pass<'_> {
    fn ours(&self, moves: &[Move]) -> Option<Move> {
        // A tenant's resize is theirs to confirm.
        let type_ = if self.status.type_ == Some(MigrationType::Live) { "live-migration" } else { "migration" };
        let is_ours = |it: &&Move| {
            it.server == self.server
                && it.migration_type.as_deref() == Some(type_)
                && self.known.migration_id.map_or(it.id > self.known.after, |id| it.id == id)
        };
        moves.iter().filter(is_ours).min_by_key(|it| it.id).cloned()
    }

    async fn record(&self) -> Result<Option<Move>> {
        let recent = self.compute.moves(&self.context.settings.current().limits()).await?;
        let reaches_back = recent.last().is_none_or(|oldest| oldest.id <= self.known.after) || self.known.after == 0;
        match self.ours(&recent) {
            None if !reaches_back || self.known.migration_id.is_some() => {
                Ok(self.ours(&self.nova.moves_of(self.server, OWN_MOVES_READ).await?))
            }
            found => Ok(found),
        }
    }

    /// Nova's scheduler does not see a move that is under way, and could send two of a group to one host.
    fn take_turn(&self, group: &str) -> Result<(), String> {
        let (mut turns, uid) = (self.compute.cloud.turns.lock(), self.migration.uid().unwrap_or_default());
        let active = self.context.migrations.filter(Migration::is_active);
        turns.retain(|_, holder| active.iter().any(|it| it.metadata.uid.as_ref() == Some(holder)));
        let has_begun =
            |it: &Migration| it.operation() != Operation::Preparing || turns.get(group) == it.metadata.uid.as_ref();
        let mut members = active.iter().filter(|it| it.nova().and_then(|it| it.server_group.as_deref()) == Some(group));
        if let Some(first) = members.find(|it| it.metadata.uid.as_ref() != Some(&uid) && has_begun(it)) {
            return Err(format!("Waiting for Migration {}, whose server is in the same group", first.name_any()));
        }
        turns.insert(group.into(), uid);
        Ok(())
    }

    async fn submit(&mut self) -> Result<Next> {
        if let Some(Err(message)) = self.known.server_group.as_ref().map(|group| self.take_turn(group)) {
            self.status.conditions.set(SUCCEEDED, Finding::unknown(super::IN_PROGRESS, message));
            return Ok(Next::After(POLL_INTERVAL));
        }
        let to = self.migration.spec.destination.as_ref().and_then(|host| self.context.compute(host));
        let is_live = self.status.type_ == Some(MigrationType::Live);
        match self.nova.migrate(self.server, is_live, to.as_ref().map(|to| &*to.host)).await {
            Err(Error::Refused { status: ..500, message }) => {
                // An earlier request may have got through though its answer did not.
                let server = self.nova.server(self.server).await?;
                let is_busy = server.as_ref().is_some_and(Server::is_in_a_move);
                if !is_busy {
                    self.compute.note(self.server, server.as_ref()).await;
                    let reason = if server.is_some() { "NovaRefused" } else { "GuestRemoved" };
                    end(self.context, self.status, Err(Blocker::new(reason, message)), None);
                    return Ok(Next::OnChange);
                }
            }
            accepted => accepted?,
        }
        (self.status.operation, self.status.started) = (Some(Operation::Running), Some(Time(Timestamp::now())));
        in_progress(self.status);
        Ok(Next::After(POLL_INTERVAL))
    }

    fn note_progress(&mut self, record: &Move) {
        self.status.started.get_or_insert_with(|| Time(Timestamp::now()));
        self.status.nova.get_or_insert_default().migration_id = Some(record.id);
        if let Some(host) = &record.destination {
            self.status.destination = Some(self.context.host_in_nova(host).unwrap_or_else(|| host.clone()));
        }
    }

    fn job(&self) -> Option<drover_rpc::v1::Departure> {
        job_of(self.migration, &*self.context.fleet.view(self.migration.origin()?)?).cloned()
    }

    async fn follow(&mut self, record: &Move) -> Result<Next> {
        self.note_progress(record);
        self.job().inspect(|job| statistics::copy_now_and_then(job, self.status));
        in_progress(self.status);
        let is_done = record.stage() == Stage::Unconfirmed || record.status == "confirming";
        self.status.operation = Some(if is_done { Operation::Finishing } else { Operation::Running });
        if self.compute.service().await?.is_some_and(|service| service.is_down()) {
            let Move { id, status, .. } = record;
            let message =
                format!("nova-compute on {} is down, and Nova's migration {id} is {status}", self.compute.host);
            self.status.conditions.set(SUCCEEDED, Finding::unknown("NeedsAttention", message));
            return Ok(Next::After(SLOW_POLL_INTERVAL));
        }
        if record.stage() == Stage::Unconfirmed {
            match self.nova.confirm(record).await {
                Err(Error::Refused { status: ..500, .. }) => return self.conclude(Some(record)).await,
                confirmed => confirmed?,
            }
        } else if self.is_abandoned().await? {
            return self.conclude(Some(record)).await;
        } else if self.cancellation.is_some() && self.status.type_ == Some(MigrationType::Live) {
            // A cold migration cannot be aborted, and is seen through.
            match self.nova.abort(record).await {
                Err(Error::Refused { status: 400 | 409, .. }) => {}
                aborted => return Ok(aborted.map(|()| Next::After(SLOW_POLL_INTERVAL))?),
            }
        }
        Ok(Next::After(POLL_INTERVAL))
    }

    fn has_run_for(&self, time: Duration) -> bool {
        self.status.started.as_ref().is_none_or(|at| Timestamp::now().duration_since(at.0).unsigned_abs() > time)
    }

    /// A nova-compute that restarts lets go of its servers, and leaves the records of queued migrations open.
    async fn is_abandoned(&self) -> Result<bool> {
        let is_busy = |server: &Server| server.id == self.server && server.task.is_some();
        Ok(self.has_run_for(SERVERS_KEPT * 2) && !self.compute.servers(SERVERS_KEPT).await?.iter().any(is_busy))
    }

    /// Without a record, Nova has yet to write it, or has removed it with the server, or was never asked.
    async fn conclude(&mut self, record: Option<&Move>) -> Result<Next> {
        if record.is_none() && self.known.migration_id.is_none() && !self.has_run_for(SLOW_POLL_INTERVAL * 2) {
            return Ok(Next::After(POLL_INTERVAL));
        }
        let server = self.nova.server(self.server).await?;
        let has_left = |server: &Server| server.host.as_ref() != Some(&self.known.source);
        let is_confirmed = record.is_some_and(|it| it.status == "confirmed");
        let result = match &server {
            None => Err(Blocker::new("GuestRemoved", "the server was deleted")),
            // Nova updates the server a moment after the record.
            Some(server) if server.status == "VERIFY_RESIZE" && is_confirmed && has_left(server) => Ok(()),
            Some(server) if server.status == "VERIFY_RESIZE" && record.is_none_or(|it| it.stage() == Stage::Over) => {
                Err(Blocker::new("AlreadyMoving", "someone else has resized the server"))
            }
            Some(server) if server.is_in_a_move() => {
                return Ok(Next::After(if record.is_some() { POLL_INTERVAL } else { PROGRESS_INTERVAL }));
            }
            Some(server) if server.status == "ERROR" => Err(Blocker::new("ServerError", server.fault())),
            Some(server) if has_left(server) => Ok(()),
            Some(_) => Err(self.failure(record).await?),
        };
        record.inspect(|record| self.note_progress(record));
        if let Some(host) = server.as_ref().and_then(|server| server.host.as_ref()).filter(|_| result.is_ok()) {
            self.status.destination = Some(self.context.host_in_nova(host).unwrap_or_else(|| host.clone()));
        }
        self.compute.note(self.server, server.as_ref()).await;
        let job = self.job();
        job.as_ref().inspect(|job| statistics::copy(job, self.status));
        end(self.context, self.status, result, job.as_ref());
        Ok(Next::OnChange)
    }

    async fn failure(&self, record: Option<&Move>) -> Result<Blocker> {
        let Some(Move { id, status, .. }) = record.filter(|_| self.cancellation.is_none()) else {
            let lost = || Blocker::new("NovaFailed", "Nova accepted the request, and has no record of it");
            return Ok(self.cancellation.map_or_else(lost, |why| Blocker::new(CANCELLED, why)));
        };
        let mut cause = self.nova.last_failure(self.server).await?;
        if cause.is_none() && status == "error" {
            tokio::time::sleep(EXPLANATION_WAIT).await;
            cause = self.nova.last_failure(self.server).await?;
        }
        let host = &self.known.source;
        Ok(match cause {
            Some(cause) if cause.contains("No valid host") => Blocker::new("NoValidHost", cause.trim()),
            Some(cause) => Blocker::new("NovaFailed", cause.trim()),
            None => Blocker::new(
                "NovaFailed",
                format!(
                    "Nova's migration {id} is {status}, and the server is still on {host}; see nova-compute's log there"
                ),
            ),
        })
    }
}
