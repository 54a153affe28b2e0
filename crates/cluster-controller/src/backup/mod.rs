//! The EtcdBackup reconciler.

mod schedule;
mod snapshot;
mod storage;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_api::clusters::EtcdBackup;
use drover_api::clusters::backup::{BackupPhase, EtcdBackupStatus};
use drover_api::condition::Finding;
use drover_api::machines::{READY, RESOURCE_READY};
use drover_api::naming::digest;
use drover_api::units;
use drover_runtime::{Next, Problem, Reconciler, key};
use futures::stream;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Semaphore;

use self::storage::Shelf;
use crate::context::{Context, Result};
use crate::etcd::Etcd;

/// Each holds a few parts of an upload in memory.
const BACKUPS_AT_ONCE: usize = 4;
const LONGEST_RUN: Duration = Duration::from_hours(1);
/// Timers do not count the time for which a machine sleeps or a clock jumps.
const LONGEST_WAIT: Duration = Duration::from_mins(10);

pub async fn run(context: &Context) {
    let backups = context.backups.clone();
    context.runtime.metrics.gauge("etcd_backup_failing", "Whether an EtcdBackup's newest run failed", move || {
        let is_failing = |it: &EtcdBackup| {
            it.status.as_ref().is_some_and(|it| it.conditions.get(READY).is_some_and(|it| it.status == "False"))
        };
        backups.all().iter().map(|it| (vec![("backup", key(&**it))], f64::from(is_failing(it)))).collect()
    });
    let reconciler = Backups { context, slots: Semaphore::new(BACKUPS_AT_ONCE), turns: Mutex::default() };
    context.runtime.reconcile(&reconciler, &context.backups, stream::pending()).await;
}

struct Backups<'a> {
    context: &'a Context,
    slots: Semaphore,
    /// By namespace.
    turns: Mutex<HashMap<Option<String>, Arc<tokio::sync::Mutex<()>>>>,
}

impl Reconciler for Backups<'_> {
    type Object = EtcdBackup;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY, "Running"];

    fn report_failure(status: &mut EtcdBackupStatus, reason: &str, message: &str) {
        (status.phase, status.next_backup_time) = (Some(BackupPhase::Failed), None);
        status.conditions.set(READY, Finding::no(reason, message));
    }

    async fn reconcile(&self, backup: &EtcdBackup, status: &mut EtcdBackupStatus) -> Result<Next> {
        let cron = backup
            .spec
            .schedule
            .as_deref()
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .map(schedule::parse)
            .transpose()?;
        // The time names the backup, so a run that is repeated after a crash finds its own work.
        if let (Some(BackupPhase::Running), Some(began)) = (status.phase, status.last_attempt_time.clone()) {
            let (phase, ready) = match self.take_turn(backup, began, status).await {
                Ok(ready) => (BackupPhase::Completed, ready),
                Err(problem) => (BackupPhase::Failed, storage::locate(problem, &backup.spec.storage_location).into()),
            };
            status.phase = Some(phase);
            status.conditions.set(READY, ready);
        }
        let (now, is_edited) = (
            Timestamp::now(),
            status.conditions.get(READY).is_some_and(|it| {
                it.observed_generation.is_some() && it.observed_generation != backup.metadata.generation
            }),
        );
        let due = schedule::next(cron.as_ref(), status, is_edited);
        status.next_backup_time = due.filter(|due| *due > now).map(Time);
        match due {
            Some(due) if due <= now => {
                // Two backups in one second would have one name.
                let earliest = status.last_attempt_time.as_ref().map_or(0, |last| last.0.as_second() + 1);
                (status.phase, status.last_attempt_time) =
                    (Some(BackupPhase::Running), Timestamp::from_second(now.as_second().max(earliest)).ok().map(Time));
                if status.conditions.get(READY).is_none() {
                    status.conditions.set(READY, Finding::unknown("Running", "The first backup is being taken"));
                }
                Ok(Next::OnChange)
            }
            due => {
                if let Some(same) = status.conditions.get(READY).map(Finding::from) {
                    status.conditions.set(READY, same);
                }
                Ok(due.map_or(Next::OnChange, |due| {
                    Next::After(now.duration_until(due).unsigned_abs().min(LONGEST_WAIT))
                }))
            }
        }
    }
}

impl Backups<'_> {
    /// A namespace takes one slot at most, and not for ever.
    async fn take_turn(&self, backup: &EtcdBackup, began: Time, status: &mut EtcdBackupStatus) -> Result<Finding> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            turns.entry(backup.namespace()).or_default().clone()
        };
        let (_turn, _slot) = (turn.lock().await, self.slots.acquire().await);
        let run = tokio::time::timeout(LONGEST_RUN, Box::pin(self.back_up(backup, began, status)));
        run.await.map_err(|_| Problem::new("TimedOut", "The backup took over an hour"))?
    }

    async fn back_up(&self, backup: &EtcdBackup, began: Time, status: &mut EtcdBackupStatus) -> Result<Finding> {
        let (context, spec) = (self.context, &backup.spec);
        let secret = spec.etcd_secret_ref.clone().unwrap_or_else(|| format!("{}-etcd", spec.cluster_name));
        let secret = context.secret(&backup.namespace().unwrap_or_default(), &secret).await?;
        let mut etcd = Etcd::connect(&secret, context.limits.egress).await?;
        // An etcd that is made again at the same address has the same ID.
        let source = digest(&json!([etcd.cluster_id, secret.optional("ca.crt")]));
        let shelf = Shelf::open(context, backup, &source).await?;
        let (name, mut stored) = (shelf.name(began.0), shelf.list().await?);
        if !stored.iter().any(|it| it.location == name) {
            stored.push(snapshot::store(etcd.snapshot().await?, shelf.store.clone(), name.clone()).await?);
        }
        status.backup_size = stored.iter().find(|it| it.location == name).map(|it| units::quantity(it.size));
        (status.last_backup_time, status.last_backup, status.backup_count) =
            (Some(began), Some(name.to_string()), stored.len() as u32);

        stored.retain(|it| it.location < name);
        for old in stored.iter().rev().skip(spec.retention.saturating_sub(1) as usize) {
            // No failure, or the retries would fill the storage and then crowd out all older backups.
            if let Err(problem) = shelf.delete(old).await {
                return Ok(Finding::yes(
                    "NotPruned",
                    format!("The newest backup is verified, but an old one stays: {problem}"),
                ));
            }
            status.backup_count -= 1;
        }
        Ok(Finding::yes(RESOURCE_READY, "The newest backup is verified"))
    }
}
