//! One look at one Machine's guest.
//!
//! A guest is defined in two cases only: it has never been seen, or its host is known to be off and its disks were
//! proved to be shared. In the second case the epoch rises first, which disowns the copy on that host.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::kvm::Hypervisor;
use drover_api::machines::MachineStatus;
use drover_api::naming::some_of;
use drover_fleet::{Contact, HostView};
use drover_rpc::v1::{
    Blocker, EnsureGuestRequest, EnsureGuestResponse, Guest, Instance, InstanceState, Owner, RemoveGuestRequest,
};
use drover_runtime::Problem;
use kube::ResourceExt;

use super::{Libvirt, guest, images, problem};
use crate::backend::{Job, Power, Sighting, State};
use crate::context::Result;

/// How long a host's no stands. The last host to say it is asked all along, so a cure there shows at once.
const REFUSAL_KEPT: Duration = Duration::from_mins(10);
/// Between tries to start a guest or to shut it down. Each try causes events, which would cause the next at once.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Memory {
    /// The host that the guest is placed on and has not reached yet, and the room that it will take.
    pub expected: Option<(String, Instance)>,
    refusals: HashMap<String, (Instant, Blocker)>,
    /// A digest of the last request, when that was made, and its answer.
    last: Option<(u64, Instant, EnsureGuestResponse)>,
}

impl Memory {
    pub fn refusal_of(&self, host: &str) -> Option<&Blocker> {
        self.refusals.get(host).filter(|(at, _)| at.elapsed() < REFUSAL_KEPT).map(|(_, blocker)| blocker)
    }
}

pub struct Pass<'a> {
    libvirt: &'a Libvirt<'a>,
    job: &'a Job<'a>,
    status: &'a mut MachineStatus,
    views: Vec<Arc<HostView>>,
}

impl<'a> Pass<'a> {
    pub fn new(libvirt: &'a Libvirt<'a>, job: &'a Job<'a>, status: &'a mut MachineStatus) -> Self {
        Self { libvirt, job, status, views: libvirt.fleet.views() }
    }

    fn guest(&self) -> Guest {
        guest::describe(self.job, self.status)
    }

    fn remember<T>(&self, change: impl FnOnce(&mut Memory) -> T) -> T {
        change(self.libvirt.memory.lock().entry(self.job.id.into()).or_default())
    }

    /// Each domain of this Machine's on a host that answers, with its epoch.
    fn copies(&self) -> Vec<(Arc<HostView>, u32)> {
        let copy = |view: &Arc<HostView>| {
            let owner = view.instance(self.job.id).filter(|_| view.fault().is_none())?.owner.as_deref()?;
            (*owner == guest::owner(self.job.machine, owner.epoch)).then(|| (view.clone(), owner.epoch))
        };
        self.views.iter().filter_map(copy).collect()
    }

    fn disowned(&self) -> Option<&Arc<HostView>> {
        self.views.iter().find(|view| view.instance(self.job.id).is_some_and(|it| it.owner.is_none()))
    }

    fn is_moving(&self) -> bool {
        let id = self.job.id;
        let has_it = |view: &Arc<HostView>| {
            view.instance(id).is_some_and(|it| it.state() == InstanceState::InTransit)
                || view.reservations.values().any(|held| held.instance.as_ref().is_some_and(|it| it.id == id))
                || view.departures.values().any(|it| it.instance_id == id && !(it.ended && it.destination.is_empty()))
        };
        self.views.iter().filter(|view| view.fault().is_none()).any(has_it)
            || !self.libvirt.watches.migrations.filter(|it| it.is_active() && it.instance() == Some(id)).is_empty()
    }

    /// Sets `status.host` to where the guest is. Returns early with what keeps it from being touched.
    async fn locate(&mut self) -> Result<Result<Option<Arc<HostView>>, Sighting>> {
        let (current, stale): (Vec<_>, Vec<_>) =
            self.copies().into_iter().partition(|(_, epoch)| *epoch >= self.status.epoch);
        if self.is_moving() {
            let is_stranded = self.home().is_some_and(|host| host.is_off());
            let stranded = || {
                Sighting::Waiting(
                    "HostFenced",
                    "Its host died during a move, so it may run on the other; see kubectl get migrations".into(),
                )
            };
            return Ok(Err(if is_stranded { stranded() } else { Sighting::Moving }));
        }
        for (view, epoch) in stale.into_iter().filter(|_| self.job.is_stored(self.status)) {
            let guest = Guest { owner: Some(Owner { epoch, ..guest::owner(self.job.machine, 0) }), ..self.guest() };
            if !self
                .take_away(
                    &view.name,
                    RemoveGuestRequest { guest: Some(guest), keep_disks: true, ..Default::default() },
                )
                .await?
            {
                return Err(Problem::new(
                    "StaleCopyRunning",
                    format!("Someone has started an old copy on {}; stop it", view.name),
                ));
            }
        }
        match &current[..] {
            [] => Ok(Ok(None)),
            [(view, _)] => {
                self.status.host = Some(view.name.clone());
                Ok(Ok(Some(view.clone())))
            }
            [(first, _), (second, _), ..] => {
                let message = format!(
                    "It is defined on both {} and {}; undefine the one that is not in use",
                    first.name, second.name
                );
                Ok(Err(Sighting::Waiting("DefinedTwice", message)))
            }
        }
    }

    fn home(&self) -> Option<Arc<Hypervisor>> {
        self.libvirt.watches.hypervisors.get(self.status.host.as_ref()?)
    }

    async fn take_away(&self, host: &str, request: RemoveGuestRequest) -> Result<bool> {
        async { self.libvirt.fleet.agent(host)?.remove_guest(request).await }.await.map_err(problem)
    }

    pub async fn converge(mut self) -> Result<Sighting> {
        // After a restart of the controller, what was known stands until the agent has had its chance to answer.
        let own_view = self.status.host.as_ref().map(|host| self.libvirt.fleet.view(host));
        if own_view.is_some_and(|view| view.is_some_and(|view| view.contact == Contact::Pending)) {
            return Ok(Sighting::Unrecorded);
        }
        match self.locate().await? {
            Err(sighting) => return Ok(sighting),
            Ok(Some(view)) => return self.ensure(&view).await,
            Ok(None) => {}
        }
        let Some(host) = self.status.host.clone() else { return Ok(self.place()) };
        match (self.libvirt.fleet.live_view(&host), self.home()) {
            (Err(_), Some(home)) if home.is_off() => self.restart_elsewhere(&home),
            (Err(error), _) => Err(problem(error)),
            (Ok(_), _) if self.status.created => {
                self.absent().map(|absent| self.behind_a_fence(&host).unwrap_or(absent))
            }
            (Ok(view), home) => match home.map(|home| self.libvirt.require_open(&home)) {
                Some(Err(why)) => self.give_up(&view, Blocker::new("Closed", why)).await,
                _ => self.ensure(&view).await,
            },
        }
    }

    /// Silence is not absence: a drain may have taken it to any host.
    fn absent(&self) -> Result<Sighting> {
        if let Some(view) = self.disowned() {
            return Err(Problem::new(
                "NotOurs",
                format!(
                    "The domain with its UUID on {} is not this Machine's by its metadata, and is left alone",
                    view.name
                ),
            ));
        }
        let reach = self.libvirt.reach_of(self.job.provider);
        let silent = reach
            .iter()
            .filter(|host| !host.is_off())
            .find_map(|host| self.libvirt.fleet.live_view(&host.name_any()).err());
        silent.map_or(Ok(Sighting::Absent), |error| {
            Err(Problem::new("HostUnavailable", format!("The guest is not where it was, and {error}")))
        })
    }

    /// It may have moved, unseen by us, to a host that has died since.
    fn behind_a_fence(&self, last_seen: &str) -> Option<Sighting> {
        let fenced = self.libvirt.reach_of(self.job.provider).into_iter().filter(|host| host.is_off());
        let fenced: Vec<_> = fenced.map(|host| host.name_any()).collect();
        let message = format!(
            "The guest has left {last_seen}, and waits for the fenced {} in case it is there",
            some_of(&fenced)
        );
        (!fenced.is_empty()).then_some(Sighting::Waiting("HostFenced", message))
    }

    fn has_data(&self) -> bool {
        !self.status.disk_bytes.is_empty()
    }

    /// The hosts that were proved to have its disks. A dead host's status keeps the proof.
    fn sharers(&self) -> Vec<Arc<Hypervisor>> {
        let hypervisors = &self.libvirt.watches.hypervisors;
        // An older fence's proof is of the disks that it had then.
        let fenced = hypervisors
            .filter(|host| host.is_off() && (!self.status.created || host.metadata.name == self.status.host));
        let groups = fenced.iter().flat_map(|host| &host.status).flat_map(|status| &status.shared_disks);
        let names =
            groups.filter(|group| group.instances.iter().any(|id| id == self.job.id)).flat_map(|group| &group.hosts);
        names.filter_map(|name| hypervisors.get(name)).collect()
    }

    fn choose(&self, hosts: &[Arc<Hypervisor>]) -> Result<String, String> {
        self.libvirt.place(&self.guest().as_instance(self.job.power == Power::On), hosts)
    }

    fn place(&mut self) -> Sighting {
        match self.choose(&self.libvirt.hosts_of(self.job.provider)) {
            Ok(host) => {
                self.status.host = Some(host);
                Sighting::Unrecorded
            }
            Err(why) => Sighting::Waiting("Unschedulable", why),
        }
    }

    fn restart_elsewhere(&mut self, home: &Hypervisor) -> Result<Sighting> {
        let fenced = |why: &str| Problem::new("HostFenced", format!("{} is fenced, and {why}", home.name_any()));
        let was_there = home.fence().is_some_and(|fence| fence.guests.iter().any(|guest| guest.id == self.job.id));
        // If it was not last seen there, a drain may have taken it to a host that is silent just now.
        if !was_there {
            self.absent()?;
        }
        let hosts = if self.has_data() { self.sharers() } else { self.libvirt.hosts_of(self.job.provider) };
        if self.has_data() && hosts.is_empty() {
            return Err(fenced("the guest's disks were not proved to be shared, so it waits for that host"));
        }
        let host = self.choose(&hosts).map_err(|why| fenced(&why.replacen("No", "no", 1)))?;
        (self.status.host, self.status.epoch, self.status.created) = (Some(host), self.status.epoch + 1, false);
        Ok(Sighting::Unrecorded)
    }

    /// The host that it was placed on will not have it, and has not defined it.
    async fn give_up(&mut self, view: &HostView, blocker: Blocker) -> Result<Sighting> {
        let message = format!("{}: {}", view.name, blocker.message);
        // Placement sees for itself when these pass.
        if !["Closed", "NotEnoughMemory", "AntiAffinity", "NameClash", "HostUnavailable"].contains(&&*blocker.reason) {
            self.remember(|memory| memory.refusals.insert(view.name.clone(), (Instant::now(), blocker)));
        }
        let hosts = if self.has_data() { self.sharers() } else { self.libvirt.hosts_of(self.job.provider) };
        let other = match self.choose(&hosts) {
            Ok(other) if other != view.name => other,
            Err(why) if !hosts.is_empty() => return Ok(Sighting::Waiting("Unschedulable", why)),
            _ => return Ok(Sighting::Waiting("Unschedulable", message)),
        };
        let request = RemoveGuestRequest {
            guest: Some(self.guest()),
            keep_disks: self.has_data(),
            never_created: true,
            ..Default::default()
        };
        if !self.take_away(&view.name, request).await? {
            self.status.created = true;
            return Ok(Sighting::Unrecorded);
        }
        self.status.host = Some(other);
        Ok(Sighting::Unrecorded)
    }

    async fn ensure(&mut self, view: &HostView) -> Result<Sighting> {
        let (mut guest, seen, is_on) = (self.guest(), view.instance(self.job.id), self.job.power == Power::On);
        self.remember(|memory| memory.expected = seen.is_none().then(|| (view.name.clone(), guest.as_instance(is_on))));
        if !self.job.is_stored(self.status) {
            return Ok(Sighting::Unrecorded);
        }
        let progress = |disk: &drover_rpc::v1::Disk| {
            disk.base().filter(|_| !disk.must_exist).map_or(Ok(None), |it| images::progress(view, &it))
        };
        let download = guest.disks.iter().map(progress).find(|it| *it != Ok(None)).map(|news| match news {
            Ok(news) => Sighting::Waiting("Downloading", news.unwrap_or_default()),
            Err(failed) => Sighting::Waiting("DownloadFailed", failed.message),
        });
        // An image that will not come must not keep a running guest from being stopped, or cut off from a network.
        guest.disks.retain(|disk| progress(disk) == Ok(None));
        let download = match download {
            Some(waiting) if !seen.is_some_and(Instance::is_active) => return Ok(waiting),
            download => download.filter(|_| is_on),
        };

        let request = EnsureGuestRequest {
            guest: Some(guest),
            power: guest::power(self.job.power),
            create: !self.status.created,
        };
        let EnsureGuestResponse { instance, blocker, needs_restart, disk_bytes } = self.call(view, request).await?;
        let Some(instance) = instance else {
            return match blocker {
                Some(blocker) if seen.is_none() => self.give_up(view, blocker).await,
                Some(blocker) => Ok(Sighting::Waiting("CannotStart", format!("{}: {}", view.name, blocker.message))),
                // The agent knows that it has defined it once, and that it has left since.
                None => {
                    self.status.created = true;
                    Ok(Sighting::Moving)
                }
            };
        };
        (self.status.created, self.status.disk_bytes) = (true, disk_bytes.into_iter().collect());
        let state = match (instance.state(), blocker) {
            (_, Some(blocker)) => {
                return Ok(Sighting::Waiting("CannotStart", format!("{}: {}", view.name, blocker.message)));
            }
            (InstanceState::Stopped, _) => State::Stopped,
            (InstanceState::Paused, _) => State::Paused,
            _ => State::Running,
        };
        Ok(download.unwrap_or(Sighting::Present { state, needs_restart }))
    }

    /// Asks the agent only if the request or the guest has changed.
    async fn call(&self, view: &HostView, request: EnsureGuestRequest) -> Result<EnsureGuestResponse> {
        let digest =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(serde_json::json!([view.name, request]).to_string());
        if let Some((_, at, answer)) = self.remember(|memory| memory.last.clone()).filter(|last| last.0 == digest) {
            let is_done = answer.blocker.is_none()
                && answer.instance.as_ref().is_some_and(|it| it.is_active() == (self.job.power == Power::On));
            let is_unchanged = answer.instance.as_ref() == view.instance(self.job.id);
            if (is_done && is_unchanged)
                || (!is_done && at.elapsed() < RETRY_INTERVAL && (is_unchanged || answer.blocker.is_some()))
            {
                return Ok(answer);
            }
        }
        let answer =
            async { self.libvirt.fleet.agent(&view.name)?.ensure_guest(request).await }.await.map_err(problem)?;
        self.remember(|memory| memory.last = Some((digest, Instant::now(), answer.clone())));
        Ok(answer)
    }

    pub async fn remove(mut self) -> Result<Sighting> {
        let seen = match self.locate().await? {
            Err(sighting) => return Ok(sighting),
            Ok(seen) => seen,
        };
        // Its disks are then somebody else's too.
        if seen.is_none() && self.disowned().is_some() {
            return Ok(Sighting::Absent);
        }
        // Deleting its Hypervisor is how an operator lets go of a host that will never return.
        let Some(host) = self.home().map(|home| home.name_any()) else {
            return self.status.host.as_ref().map_or(Ok(Sighting::Absent), |_| self.absent());
        };
        if self.home().is_some_and(|home| home.is_off()) {
            let message = format!("It waits for {host} to return, or for that Hypervisor to be deleted");
            return Ok(Sighting::Waiting("HostFenced", message));
        }
        let request = RemoveGuestRequest {
            guest: Some(self.guest()),
            power: guest::power(self.job.power),
            keep_disks: false,
            is_lost: seen.is_none() && self.absent().is_ok(),
            never_created: !self.status.created && !self.has_data(),
        };
        match (self.take_away(&host, request).await?, seen) {
            (true, _) => Ok(Sighting::Absent),
            (false, Some(_)) => Ok(Sighting::Present { state: State::Running, needs_restart: false }),
            (false, None) => self.absent().map(|_| Sighting::Moving),
        }
    }
}
