//! Moves that someone else began, with virsh or through Nova. They are reported and never touched.

use std::time::Duration;

use drover_rpc::v1::{Departure, JobStats};
use jiff::Timestamp;

use super::Moves;
use crate::libvirt::{guest, job};
use crate::state::State;

/// Long enough for a controller that was restarting to make a record of it.
const KEPT_AFTER_END: Duration = Duration::from_mins(5);

/// The guest's departure that may still get news from libvirt.
fn open_departure<'a>(state: &'a mut State, instance_id: &str) -> Option<&'a mut Departure> {
    let is_open = |departure: &Departure| !departure.ended || !departure.destination.is_empty();
    state.departures.values_mut().find(|departure| departure.instance_id == instance_id && is_open(departure))
}

impl Moves {
    /// libvirt announces each pass over a guest's memory, also for a save or a dump.
    pub fn notice_pass(&self, instance_id: String) {
        let mut is_known = false;
        self.host.state.update(|state| is_known = open_departure(state, &instance_id).is_some());
        if is_known {
            return;
        }
        let this = self.clone();
        tokio::spawn(async move {
            let id = instance_id.clone();
            let job = this.host.libvirt.act(move |connection| {
                guest::lookup(connection, &id)?.map_or(Ok(None), |domain| job::outgoing(&domain))
            });
            if let Ok(Some(stats)) = job.await {
                this.notice(&instance_id, stats, false);
            }
        });
    }

    pub fn notice_completion(&self, instance_id: &str, stats: JobStats) {
        self.notice(instance_id, stats, true);
    }

    fn notice(&self, instance_id: &str, stats: JobStats, completed: bool) {
        let started_unix_ms = Timestamp::now().as_millisecond() - stats.elapsed_ms.cast_signed();
        let mut new = None;
        self.host.state.update(|state| match open_departure(state, instance_id) {
            Some(departure) if completed => (departure.stats, departure.completed) = (Some(stats), true),
            Some(_) => {}
            None => {
                let departure = Departure {
                    id: uuid::Uuid::new_v4().to_string(),
                    instance_id: instance_id.into(),
                    instance_name: state.instances.get(instance_id).map_or_default(|instance| instance.name.clone()),
                    started_unix_ms,
                    stats: Some(stats),
                    completed,
                    ..Departure::default()
                };
                state.departures.insert(new.insert(departure.id.clone()).clone(), departure);
            }
        });
        if let Some(id) = new {
            tokio::spawn(self.clone().follow_foreign(id));
        }
    }

    async fn follow_foreign(self, id: String) {
        self.follow(&id, None).await;
        self.host
            .state
            .update(|state| _ = state.departures.entry(id.clone()).and_modify(|departure| departure.ended = true));
        tokio::time::sleep(KEPT_AFTER_END).await;
        self.host.state.update(|state| _ = state.departures.remove(&id));
    }
}
