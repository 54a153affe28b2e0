//! Has Nova rebuild a fenced host's servers elsewhere, if their data is not on that host.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::READY;
use drover_api::kvm::recovery::{Casualty, Fate, Fence, GUESTS_RECOVERED, SharedDisks};
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_api::naming::some_of;
use drover_fleet::HostView;
use drover_openstack::Result;
use drover_openstack::nova::{Nova, Server, Stage};
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::Context;

/// In a server's metadata: `always` accepts the loss of its local disks, and `never` leaves it down.
const CONSENT: &str = "drover:evacuate";
const MAX_ATTEMPTS: u32 = 10;
/// Retry n waits for n² times this, so the last comes after some twenty minutes.
const RETRY_SECONDS: i64 = 5;
/// A rebuild whose destination dies is never closed.
const REBUILD_SECONDS: i64 = 900;
const MOVES_CHECKED: usize = 1000;

#[derive(Debug, PartialEq)]
enum Plan<'a> {
    Anywhere,
    /// These Hypervisors have its disks. Elsewhere Nova would make new ones from the image.
    Among(&'a [String]),
    Leave(String),
}

fn plan<'a>(server: &Server, shared: &'a [SharedDisks]) -> Plan<'a> {
    let consent = server.metadata.get(CONSENT).map(|word| word.trim().to_ascii_lowercase());
    // An owner who finds the server dead will try these, and they never end.
    let task = server.task.as_ref().filter(|task| !task.starts_with("reboot") && !task.starts_with("powering-"));
    match (consent.as_deref(), shared.iter().find(|group| group.instances.contains(&server.id))) {
        (Some(word), _) if word != "always" => {
            Plan::Leave(format!("Its property {CONSENT} is {word:?}, not \"always\""))
        }
        // It may be halfway to another host, and running there.
        _ if task.is_some() || !["active", "stopped", "error"].contains(&&*server.state) => Plan::Leave(format!(
            "It is {}. If it runs nowhere: openstack server set --state error {}",
            task.unwrap_or(&server.state),
            server.id
        )),
        _ if server.has_only_volumes() => Plan::Anywhere,
        (_, Some(group)) => Plan::Among(&group.hosts),
        (Some(_), None) => Plan::Anywhere,
        (None, None) => Plan::Leave(format!(
            "Its disks were not proved to be shared, and a rebuild would lose their data. To accept that: \
             openstack server set --property {CONSENT}=always {}",
            server.id
        )),
    }
}

/// Returns whether no guest is being restarted. Nothing new is begun unless the host `is_off`.
pub async fn run(
    context: &Context,
    hypervisor: &Hypervisor,
    is_off: bool,
    status: &mut HypervisorStatus,
) -> Result<bool> {
    let Some(fence) = &mut status.fence else { return Ok(true) };
    let is_busy = |fence: &Fence| fence.guests.iter().any(|guest| guest.state == Fate::Restarting);
    if let Some((cloud, host)) = context.cloud.as_ref().zip(hypervisor.nova_host())
        && let Some(service) = &status.service_id
        && (is_off || is_busy(fence))
    {
        let (nova, shared) = (cloud.login.nova().await?, &status.shared_disks);
        Evacuation { context, nova, host, service, shared, is_off }.advance(fence).await?;
    }

    // The machine controller restarts its own.
    let views = context.fleet.views();
    for guest in fence.guests.iter_mut().filter(|guest| guest.state == Fate::Left) {
        let has_it = |view: &&Arc<HostView>| {
            view.name != hypervisor.name_any() && view.instance(&guest.id).is_some_and(|it| it.owner.is_some())
        };
        if let Some(view) = views.iter().find(has_it) {
            (guest.state, guest.message) = (Fate::Restarted, format!("It is on {}", view.name));
        }
    }

    let names = |fate| fence.guests.iter().filter(|it| it.state == fate).map(|it| it.name.clone()).collect::<Vec<_>>();
    let finding = match (names(Fate::Restarting), names(Fate::Left)) {
        (restarting, _) if !restarting.is_empty() => {
            Finding::no("Restarting", format!("Restarting {}", some_of(&restarting)))
        }
        (_, left) if !left.is_empty() => {
            Finding::no("GuestsLeft", format!("Not restarted: {}; see status.fence.guests", some_of(&left)))
        }
        _ => Finding::yes("Recovered", "No guest is left on the host"),
    };
    status.conditions.set(GUESTS_RECOVERED, finding);
    Ok(!is_busy(fence))
}

struct Evacuation<'a> {
    context: &'a Context,
    nova: Nova,
    /// Nova's name for it.
    host: &'a str,
    service: &'a str,
    shared: &'a [SharedDisks],
    is_off: bool,
}

impl Evacuation<'_> {
    async fn advance(&self, fence: &mut Fence) -> Result<()> {
        let force_down = async {
            let is_up = self.nova.compute_services(Some(self.host)).await?.iter().any(|service| !service.forced_down);
            if is_up && self.is_off { self.nova.set_forced_down(self.service, true).await } else { Ok(()) }
        };
        // In this order. A rebuilt server is idle on its old host for a moment, while its migration is still open.
        let look =
            async { Ok((self.nova.moves_at(self.host, MOVES_CHECKED).await?, self.nova.servers_on(self.host).await?)) };
        let ((), (moves, servers)) = tokio::try_join!(force_down, look)?;
        let newest: BTreeMap<_, _> = moves.iter().rev().map(|it| (&it.server, it)).collect();
        let is_under_way = |server: &Server| {
            newest
                .get(&server.id)
                .is_some_and(|it| it.migration_type.as_deref() == Some("evacuation") && it.stage() != Stage::Over)
        };

        let mut guests: BTreeMap<_, _> = fence.guests.iter().map(|guest| (guest.id.clone(), guest.clone())).collect();
        let fenced = fence.time.0;
        let here = servers.iter().enumerate().map(|(index, server)| {
            let known = guests.remove(&server.id).unwrap_or_default();
            let stopped = if server.state == "error" { known.stopped } else { server.state == "stopped" };
            let guest = Casualty { id: server.id.clone(), name: server.name.clone(), stopped, ..known };
            let seconds =
                guest.last_attempt.as_ref().map_or(fenced, |time| time.0).duration_until(Timestamp::now()).as_secs();
            async move {
                if is_under_way(server) && seconds > REBUILD_SECONDS {
                    let message = "Its rebuild has not ended; see: openstack server migration list".into();
                    Casualty { state: Fate::Left, message, ..guest }
                } else if is_under_way(server) {
                    Casualty { state: Fate::Restarting, message: "Nova is rebuilding it".into(), ..guest }
                } else {
                    self.begin(server, guest, index, seconds).await
                }
            }
        });
        let mut all = join_all(here).await;
        for gone in join_all(guests.into_values().map(|guest| self.trace(guest, &newest))).await {
            all.push(gone?);
        }
        all.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
        fence.guests = all;
        Ok(())
    }

    async fn begin(&self, server: &Server, guest: Casualty, index: usize, seconds: i64) -> Casualty {
        let left = |message| Casualty { state: Fate::Left, message, ..guest.clone() };
        let to = match plan(server, self.shared) {
            Plan::Leave(why) => return left(why),
            _ if guest.stopped && server.state == "error" => {
                return left(format!("It was stopped, and another try would start it: {}", server.fault()));
            }
            _ if !self.is_off => return left("Its host is no longer known to be off".into()),
            _ if guest.attempts >= MAX_ATTEMPTS => {
                return left(format!("Nova failed {MAX_ATTEMPTS} times: {}", server.fault()));
            }
            _ if seconds < RETRY_SECONDS * i64::from(guest.attempts).pow(2) => {
                let message =
                    if server.status == "ERROR" { format!("Will retry: {}", server.fault()) } else { guest.message };
                return Casualty { state: Fate::Restarting, message, ..guest };
            }
            Plan::Anywhere => None,
            Plan::Among(hosts) => {
                let hosts = hosts.iter().filter_map(|host| self.context.hypervisors.get(host));
                let open: Vec<_> =
                    hosts.filter(|it| it.condition(READY).is_some_and(|ready| ready.status == "True")).collect();
                let turn = open.iter().cycle().nth(index + guest.attempts as usize);
                match turn.and_then(|it| it.nova_host()) {
                    Some(host) => Some(host.to_owned()),
                    None => return left("None of the hosts that have its disks is open".into()),
                }
            }
        };
        let asked = self.nova.evacuate(&server.id, to.as_deref()).await;
        let message = asked.map_or_else(|error| format!("Will retry: {error}"), |()| "Nova is rebuilding it".into());
        Casualty {
            state: Fate::Restarting,
            message,
            attempts: guest.attempts + 1,
            last_attempt: Some(Time(Timestamp::now())),
            ..guest
        }
    }

    /// What became of a guest that Nova does not list on the host. Someone else may have evacuated it.
    async fn trace<T>(&self, guest: Casualty, moved: &BTreeMap<&String, T>) -> Result<Casualty> {
        if guest.state == Fate::Restarted || (guest.state == Fate::Left && !moved.contains_key(&guest.id)) {
            return Ok(guest);
        }
        let (state, message) = match self.nova.server(&guest.id).await? {
            None => (Fate::Restarted, "It was deleted".into()),
            Some(server) if server.status == "ERROR" => (Fate::Left, format!("Its rebuild failed: {}", server.fault())),
            Some(server) => (Fate::Restarted, format!("{} on {}", server.status, server.host.unwrap_or_default())),
        };
        Ok(Casualty { state, message, ..guest })
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn data_is_lost_only_with_consent() {
        let shared = [SharedDisks { instances: vec!["shared".into()], hosts: vec!["hv2".into()] }];
        let plan = |mut server: Value| {
            server["OS-EXT-STS:vm_state"] = server["state"].as_str().unwrap_or("active").into();
            plan(&serde_json::from_value(server).unwrap(), &shared)
        };
        assert_eq!(plan(json!({"image": "", "OS-EXT-STS:task_state": "rebooting_hard"})), Plan::Anywhere);
        assert_eq!(plan(json!({"metadata": {CONSENT: "Always"}})), Plan::Anywhere);
        assert_eq!(plan(json!({"id": "shared", "metadata": {CONSENT: "always"}})), Plan::Among(&shared[0].hosts));
        for left in [
            json!({"image": {"id": "a"}}),
            json!({"image": "", "flavor": {"ephemeral": 1}}),
            json!({"image": "", "metadata": {CONSENT: "never"}}),
            json!({"image": "", "state": "paused"}),
            json!({"image": "", "OS-EXT-STS:task_state": "migrating"}),
        ] {
            assert_matches!(plan(left.clone()), Plan::Leave(_), "{left}");
        }
    }
}
