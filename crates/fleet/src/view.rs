//! One host, as its agent last described it.

use std::collections::BTreeMap;

use drover_rpc::v1::{Departure, Download, Host, Instance, Reservation, Switch, System, WatchResponse};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Contact {
    /// The first attempt is not over, so nothing is known either way.
    #[default]
    Pending,
    Live,
    Lost(String),
}

/// Without contact this is the last known state. Silence is not absence.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostView {
    pub name: String,
    pub contact: Contact,
    pub host: Host,
    pub switch: Option<Switch>,
    pub system: System,
    /// Ordered by ID.
    pub instances: Vec<Instance>,
    pub departures: BTreeMap<String, Departure>,
    pub reservations: BTreeMap<String, Reservation>,
    /// By path.
    pub downloads: BTreeMap<String, Download>,
}

impl HostView {
    /// Why what this says about guests cannot be trusted, if it cannot.
    pub fn fault(&self) -> Option<String> {
        match &self.contact {
            Contact::Pending => Some(format!("the agent on {} has not answered yet", self.name)),
            Contact::Lost(error) => Some(format!("the agent on {} is unreachable: {error}", self.name)),
            Contact::Live if self.host.libvirt_error.is_empty() => None,
            Contact::Live => Some(format!("libvirt on {} is unreachable: {}", self.name, self.host.libvirt_error)),
        }
    }

    pub fn instance(&self, id: &str) -> Option<&Instance> {
        self.position(id).ok().map(|index| &self.instances[index])
    }

    fn position(&self, id: &str) -> Result<usize, usize> {
        self.instances.binary_search_by(|instance| instance.id.as_str().cmp(id))
    }

    /// The guests that are here or have room reserved here.
    pub fn occupants(&self) -> impl Iterator<Item = &Instance> {
        self.reservations.values().filter_map(|held| held.instance.as_ref()).chain(&self.instances)
    }

    /// Returns whether anything changed but the statistics and tuning of running moves, and downloads.
    pub(crate) fn apply(&mut self, news: WatchResponse) -> bool {
        let is_progress = |new: &Departure| self.departures.get(&new.id).is_some_and(|old| old.ended == new.ended);
        let is_only_progress = news.departures.iter().all(is_progress)
            && (news.host.is_none()
                && news.switch.is_none()
                && news.system.is_none()
                && news.instances.is_empty()
                && news.reservations.is_empty())
            && [&news.removed_instances, &news.removed_departures, &news.removed_reservations]
                .iter()
                .all(|ids| ids.is_empty());

        if let Some(host) = news.host {
            self.host = host;
        }
        if let Some(system) = news.system {
            self.system = system;
        }
        self.switch = news.switch.or(self.switch.take());
        self.instances.retain(|instance| !news.removed_instances.contains(&instance.id));
        self.instances.reserve_exact(news.instances.len().saturating_sub(self.instances.len()));
        for instance in news.instances {
            match self.position(&instance.id) {
                Ok(index) => self.instances[index] = instance,
                Err(index) => self.instances.insert(index, instance),
            }
        }
        self.departures.retain(|id, _| !news.removed_departures.contains(id));
        self.departures.extend(news.departures.into_iter().map(|departure| (departure.id.clone(), departure)));
        self.reservations.retain(|id, _| !news.removed_reservations.contains(id));
        self.reservations.extend(news.reservations.into_iter().map(|held| (held.id.clone(), held)));
        self.downloads.retain(|path, _| !news.removed_downloads.contains(path));
        self.downloads.extend(news.downloads.into_iter().filter_map(|it| Some((it.image.as_ref()?.path(), it))));
        !is_only_progress
    }
}
