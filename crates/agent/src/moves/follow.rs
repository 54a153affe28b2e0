//! Follows a running job: publishes its statistics, and applies the tuning or the abort that was asked for.
//!
//! One task does all of this for a job, so an abort and a switch to post-copy cannot cross.

use std::sync::Arc;
use std::time::Duration;

use drover_rpc::TRICKLE;
use drover_rpc::v1::{Departure, JobStats, Tuning};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};
use virt::connect::Connect;

use super::Moves;
use super::transfer::{self, Transfer};
use crate::error::Result;
use crate::libvirt::{Connection, ffi, guest, job};

/// The scheduler hands the link from one move to the next on these figures.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A controller that is still there holds the move again at once. Without one, it would crawl for hours.
const LONGEST_HOLD: Duration = Duration::from_secs(30);
/// The final statistics come in an event, on another connection.
const COMPLETION_WAIT: Duration = Duration::from_secs(1);

impl Moves {
    pub(super) fn departure(&self, id: &str) -> Departure {
        self.host.state.read(|state| state.departures.get(id).cloned()).unwrap_or_default()
    }

    /// Without a `transfer`, follows a job that was started before the agent was.
    pub(super) async fn run_departure(self, id: String, transfer: Option<Transfer>) {
        let call = transfer.map(|transfer| {
            let (this, id) = (self.clone(), id.clone());
            tokio::spawn(async move {
                let connection = this.host.libvirt.connect().await?;
                let run = tokio::task::spawn_blocking(move || {
                    let remember = |undo| {
                        this.rewrite(&id, |leaving| {
                            leaving.undo = Some(undo);
                            Ok(())
                        })
                    };
                    transfer.run(&connection, remember).inspect_err(|_| {
                        _ = this
                            .freeze_if_in_doubt(&connection, &id)
                            .inspect_err(|error| warn!(id, %error, "cannot pause a guest"));
                    })
                });
                run.await.unwrap_or(Err(crate::error::Error::Unavailable("the agent is stopping")))
            })
        });
        let error = self.follow(&id, call).await;
        let end = move |departure: &mut Departure| {
            (departure.ended, departure.error) = (true, error.unwrap_or_default());
            Ok(())
        };
        if let Err(error) = self.record(id, end).await {
            warn!(%error, "cannot record the end of a move");
        }
    }

    /// If only the destination's last answer was lost, libvirt resumes the guest here while it runs there too.
    fn freeze_if_in_doubt(&self, connection: &Connect, id: &str) -> Result<()> {
        let departure = self.departure(id);
        if departure.stats.is_some_and(|stats| stats.iteration > 1 && stats.memory_remaining == 0)
            && let Some(domain) = guest::lookup(connection, &departure.instance_id)?
        {
            // Before the journal, because each moment in which both run can damage a shared disk.
            domain.suspend()?;
            self.host
                .state
                .update(|state| _ = state.departures.entry(id.into()).and_modify(|known| known.frozen = true));
            self.rewrite(id, |leaving| {
                leaving.departure.frozen = true;
                Ok(())
            })?;
            warn!(id, guest = departure.instance_name, "paused until the destination says whether it has the guest");
        }
        Ok(())
    }

    /// Returns once the call has returned and libvirt says that it has no job, with the call's error if it had one.
    /// The call alone proves nothing: it also fails when our connection does, while the job carries on.
    pub(super) async fn follow(&self, id: &str, mut call: Option<JoinHandle<Result<()>>>) -> Option<String> {
        let (mut connection, mut applied, mut error) = (None, None, None);
        let mut changes = self.host.state.subscribe();
        let (mut polled, mut last_free) = (Instant::now(), Instant::now());
        loop {
            if self.departure(id).tuning.is_none_or(|tuning| tuning.bandwidth_mib != TRICKLE) {
                last_free = Instant::now();
            } else if last_free.elapsed() > LONGEST_HOLD {
                self.host.state.update(|state| {
                    let tuning = state.departures.get_mut(id).and_then(|departure| departure.tuning.as_mut());
                    if let Some(tuning) = tuning {
                        tuning.bandwidth_mib = 0;
                    }
                });
                last_free = Instant::now();
            }
            let departure = self.departure(id);
            let orders = (departure.tuning, departure.abort.is_some());
            let is_untouched =
                || self.departures.get(id).is_ok_and(|leaving| leaving.is_some_and(|leaving| leaving.undo.is_none()));
            if call.is_none() && is_untouched() {
                return error.or_else(|| Some("the agent restarted before the move began".into()));
            }
            match self.poll(&mut connection, departure, applied).await {
                Ok(None) if call.is_none() => break,
                Ok(None) => {}
                Ok(Some((stats, now_applied))) => {
                    applied = now_applied;
                    let interval = std::mem::replace(&mut polled, Instant::now()).elapsed();
                    self.host.state.update(|state| {
                        state
                            .departures
                            .get_mut(id)
                            .into_iter()
                            .for_each(|departure| advance(departure, stats, interval));
                    });
                }
                Err(error) => {
                    debug!(id, %error, "cannot read a job");
                    connection = None;
                }
            }
            let has_new_orders = |departure: &Departure| (departure.tuning, departure.abort.is_some()) != orders;
            tokio::select! {
                () = sleep(POLL_INTERVAL) => {}
                _ = changes.wait_for(|state| state.departures.get(id).is_some_and(has_new_orders)) => {}
                Some(Ok(result)) = futures::future::OptionFuture::from(call.as_mut()) => {
                    (call, error) = (None, result.err().map(|error| error.to_string()));
                }
            }
        }
        let departure = self.departure(id);
        if error.is_none() && (departure.copies_disks || !departure.offline) {
            let completed =
                changes.wait_for(|state| state.departures.get(id).is_none_or(|departure| departure.completed));
            _ = timeout(COMPLETION_WAIT, completed).await;
        }
        error
    }

    /// Returns the job's statistics and the tuning that is now in force, or `None` if there is no job.
    async fn poll(
        &self,
        connection: &mut Option<Arc<Connection>>,
        departure: Departure,
        applied: Option<Tuning>,
    ) -> Result<Option<(JobStats, Option<Tuning>)>> {
        let connection = match connection {
            Some(open) => open.clone(),
            None => connection.insert(self.host.libvirt.connect().await?).clone(),
        };
        let poll = move || {
            let Some(domain) = guest::lookup(&connection, &departure.instance_id)? else { return Ok(None) };
            let Some(stats) = job::outgoing(&domain)? else { return Ok(None) };
            // Both can fail while the job is changing phase, and are tried again at the next poll.
            if departure.abort.is_some() {
                _ = ffi::abort_job(&domain);
            } else if let Some(tuning) = departure.tuning.filter(|tuning| Some(*tuning) != applied)
                && (stats.iteration > 0 || !departure.copies_disks)
                && transfer::apply(&domain, tuning).is_ok()
            {
                return Ok(Some((stats, Some(tuning))));
            }
            Ok(Some((stats, applied)))
        };
        self.host.libvirt.blocking(poll).await
    }
}

fn advance(departure: &mut Departure, mut stats: JobStats, interval: Duration) {
    let (before, interval_ms) = (departure.stats.unwrap_or_default(), interval.as_millis() as u64);
    // libvirt forgets the figures a moment before it ends a job.
    if departure.completed || stats.memory_processed < before.memory_processed {
        return;
    }
    // libvirt reports no rate for disks that are copied over NBD.
    if stats.disk_rate == 0 {
        stats.disk_rate = stats.disk_processed.saturating_sub(before.disk_processed) * 1000 / interval_ms.max(1);
    }
    let moved = (stats.memory_processed, stats.disk_processed) != (before.memory_processed, before.disk_processed);
    departure.stalled_ms = if moved { 0 } else { departure.stalled_ms + interval_ms };
    departure.pass_ms = if stats.iteration == before.iteration { departure.pass_ms + interval_ms } else { 0 };
    if stats.throttle_percent > 0 {
        departure.throttled_ms += interval_ms;
    }
    departure.stats = Some(stats);
}
