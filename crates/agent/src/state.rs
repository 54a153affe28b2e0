//! All that the agent knows, and the stream of changes to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_rpc::HEARTBEAT;
use drover_rpc::room::Room;
use drover_rpc::v1::{
    Departure, Download, Host, Incident, Instance, InstanceState, Reservation, Switch, System, WatchResponse,
};
use futures::Stream;
use tokio::sync::watch;
use tokio::time::timeout;

const INCIDENTS_KEPT: usize = 100;
/// A failing disk can raise thousands a second.
const REPEAT_INTERVAL_MS: i64 = 10_000;

#[derive(Default)]
pub struct State {
    /// Unset until the first attempt to reach libvirt is over.
    pub host: Option<Host>,
    pub switch: Option<Switch>,
    pub system: System,
    pub instances: BTreeMap<String, Instance>,
    pub departures: BTreeMap<String, Departure>,
    pub reservations: BTreeMap<String, Reservation>,
    /// The images that are wanted, by path.
    pub downloads: BTreeMap<String, Download>,
    /// Guests of ours that are being changed just now, with the room that they are about to take.
    pub claimed: BTreeMap<String, Instance>,
}

#[derive(Clone)]
pub struct Shared(Arc<watch::Sender<State>>);

impl Shared {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.0.borrow())
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.0.send_modify(change);
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    /// Each message is worked out only when the reader asks for it, so nothing queues behind a slow one.
    pub fn changes(&self) -> impl Stream<Item = WatchResponse> + use<> {
        futures::stream::unfold((self.subscribe(), State::default()), async |(mut receiver, mut sent)| {
            let news = async {
                loop {
                    let news = sent.catch_up(&receiver.borrow_and_update());
                    if news != WatchResponse::default() || receiver.changed().await.is_err() {
                        return news;
                    }
                }
            };
            let message = timeout(HEARTBEAT, news).await.unwrap_or_default();
            Some((message, (receiver, sent)))
        })
    }
}

impl State {
    /// Whether libvirt is known to have no guest, and none is on its way in or out.
    pub fn is_empty(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.libvirt_error.is_empty())
            && self.instances.is_empty()
            && self.reservations.is_empty()
            && self.departures.values().all(|departure| departure.ended && departure.destination.is_empty())
    }

    /// What is left for `guest`, whose own present share is not counted. `fresh` are known better than by the observer.
    pub fn room_for<'a>(&'a self, guest: &Instance, fresh: impl Iterator<Item = &'a Instance>) -> Room {
        let reserved = self.reservations.values().filter_map(|held| held.instance.as_ref());
        let known = self.instances.values().filter(|known| known.name != guest.name);
        let others = self.claimed.values().chain(known).filter(|other| other.id != guest.id);
        Room::new(&self.host.clone().unwrap_or_default(), reserved.chain(others).chain(fresh))
    }

    pub fn record_incident(&mut self, id: &str, kind: &str, detail: String) {
        // The copy at the losing end of a move also stops as failed, and the guest is fine.
        let Some(guest) = self.instances.get(id).filter(|guest| guest.state() != InstanceState::InTransit) else {
            return;
        };
        let (now, all) = (jiff::Timestamp::now().as_millisecond(), &mut self.system.incidents);
        if all.iter().any(|it| it.instance_id == id && it.kind == kind && now - it.unix_ms < REPEAT_INTERVAL_MS) {
            return;
        }
        let unix_ms = all.last().map_or(now, |last| now.max(last.unix_ms + 1));
        all.drain(..all.len().saturating_sub(INCIDENTS_KEPT - 1));
        all.push(Incident {
            unix_ms,
            instance_id: id.into(),
            instance_name: guest.name.clone(),
            kind: kind.into(),
            detail,
        });
    }

    /// Becomes equal to `now`, and returns the difference.
    fn catch_up(&mut self, now: &Self) -> WatchResponse {
        // Before libvirt has been asked, an empty list would look like an empty host.
        if now.host.is_none() {
            return WatchResponse::default();
        }
        let (instances, removed_instances) = catch_up_map(&mut self.instances, &now.instances);
        let (departures, removed_departures) = catch_up_map(&mut self.departures, &now.departures);
        let (reservations, removed_reservations) = catch_up_map(&mut self.reservations, &now.reservations);
        let (downloads, removed_downloads) = catch_up_map(&mut self.downloads, &now.downloads);
        WatchResponse {
            downloads,
            removed_downloads,
            host: now.host.as_ref().and_then(|host| catch_up_value(&mut self.host, host)),
            switch: now.switch.as_ref().and_then(|switch| catch_up_value(&mut self.switch, switch)),
            system: (self.system != now.system).then(|| {
                self.system.clone_from(&now.system);
                now.system.clone()
            }),
            instances,
            removed_instances,
            departures,
            removed_departures,
            reservations,
            removed_reservations,
        }
    }
}

fn catch_up_value<T: Clone + PartialEq>(sent: &mut Option<T>, now: &T) -> Option<T> {
    (sent.as_ref() != Some(now)).then(|| sent.insert(now.clone()).clone())
}

fn catch_up_map<T: Clone + PartialEq>(
    sent: &mut BTreeMap<String, T>,
    now: &BTreeMap<String, T>,
) -> (Vec<T>, Vec<String>) {
    let removed = sent.extract_if(.., |id, _| !now.contains_key(id)).map(|(id, _)| id).collect();
    let mut changed = Vec::new();
    for (id, value) in now {
        if sent.get(id) != Some(value) {
            sent.insert(id.clone(), value.clone());
            changed.push(value.clone());
        }
    }
    (changed, removed)
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};

    use super::*;

    fn put(state: &Shared, id: &str, revision: u64) {
        state.update(|state| {
            _ = state.instances.insert(id.into(), Instance { id: id.into(), revision, ..Instance::default() });
        });
    }

    #[tokio::test]
    async fn a_slow_reader_gets_one_message_with_the_net_change() {
        let state = Shared::new();
        let mut changes = Box::pin(state.changes());
        put(&state, "a", 0);
        assert!(changes.next().now_or_never().is_none(), "nothing is said before libvirt has been asked");
        state.update(|state| state.host = Some(Host::default()));
        assert_eq!(changes.next().await.unwrap().instances.len(), 1);

        (0..1000).for_each(|revision| put(&state, "b", revision));
        state.update(|state| _ = state.instances.remove("a"));
        let news = changes.next().await.unwrap();
        assert_eq!(news.instances.iter().map(|instance| instance.revision).collect::<Vec<_>>(), [999]);
        assert_eq!((news.removed_instances, news.host), (vec!["a".into()], None));
    }
}
