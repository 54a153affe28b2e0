//! Whether a silent host may be dead. Silence is timed on this process's own clock, so a restart only delays it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use drover_api::kvm::Hypervisor;
use drover_api::kvm::eviction::reason::SUCCEEDED;
use drover_api::kvm::update::step;
use drover_fleet::Contact;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;

use crate::Context;

/// A kubelet renews its Lease every ten seconds.
pub const NODE_HEARTBEAT: Duration = Duration::from_secs(12);
/// After a mass outage, how many times `suspectAfter` the stragglers get. It is also how long a fenced host still
/// counts as silent, so that a fault which creeps through the fleet is stopped.
const PATIENCE_FACTOR: u32 = 10;

pub enum Verdict {
    /// Its agent or its Node is heard, or it has no Node to ask.
    Alive,
    /// It was meant to go down.
    Excused,
    /// With the time until that means something.
    Silent(Duration),
    OneOfMany(String),
    Suspect,
    /// Silent, and tainted by the operator.
    DeclaredOff,
}

struct Silence {
    since: Instant,
    lease_version: Option<String>,
    /// When its Node was last heard in this silence of its agent.
    node_heard: Option<Instant>,
}

pub struct Silences<'a> {
    context: &'a Context,
    leases: Api<Lease>,
    hosts: Mutex<HashMap<String, Silence>>,
    /// When each host was first heard with the taint on.
    tainted: Mutex<HashMap<String, Instant>>,
    last_mass_outage: Mutex<Option<Instant>>,
}

/// One host may always die, provided that some other is heard.
fn is_mass_outage(silent: usize, heard: usize, percent: u8) -> bool {
    heard == 0 || silent > ((silent + heard) * usize::from(percent) / 100).max(1)
}

impl<'a> Silences<'a> {
    pub fn new(context: &'a Context) -> Self {
        let leases = Api::namespaced(context.runtime.client.clone(), "kube-node-lease");
        Self { context, leases, hosts: Mutex::default(), tainted: Mutex::default(), last_mass_outage: Mutex::default() }
    }

    pub async fn judge(&self, hypervisor: &Hypervisor, is_live: bool, is_tainted: bool) -> kube::Result<Verdict> {
        let (name, settings) = (hypervisor.name_any(), self.context.settings.current());
        if is_live || (!is_tainted && self.is_excused(hypervisor)) {
            self.hosts.lock().remove(&name);
            return Ok(if is_live { Verdict::Alive } else { Verdict::Excused });
        }
        // While we cannot reach the API server, the kubelet may not either.
        let lease = self.leases.get_opt(&name).await.inspect_err(|_| _ = self.hosts.lock().remove(&name))?;
        let (lease_version, now) = (lease.and_then(|lease| lease.resource_version()), Instant::now());
        let (quiet, is_heard) = {
            let mut hosts = self.hosts.lock();
            let first = || Silence { since: now, lease_version: lease_version.clone(), node_heard: None };
            let silence = hosts.entry(name).or_insert_with(first);
            if silence.lease_version != lease_version {
                *silence = Silence { node_heard: Some(now), ..first() };
            }
            (now - silence.since, silence.is_node_heard())
        };
        Ok(match lease_version {
            _ if is_tainted && (lease_version.is_none() || quiet >= NODE_HEARTBEAT) => Verdict::DeclaredOff,
            None => Verdict::Alive,
            _ if is_heard => Verdict::Alive,
            _ if is_tainted => Verdict::Silent(NODE_HEARTBEAT.saturating_sub(quiet)),
            _ if quiet < settings.suspect_after => Verdict::Silent(settings.suspect_after.saturating_sub(quiet)),
            _ => self.mass_outage().map_or(Verdict::Suspect, Verdict::OneOfMany),
        })
    }

    /// Whether the host has been heard for too long since it was tainted for that to be only our own lag.
    pub fn belies_taint(&self, host: &str, is_tainted: bool, is_alive: bool) -> bool {
        let mut tainted = self.tainted.lock();
        if !is_tainted {
            tainted.remove(host);
        }
        is_tainted && is_alive && tainted.entry(host.into()).or_insert_with(Instant::now).elapsed() > NODE_HEARTBEAT * 2
    }

    fn is_excused(&self, hypervisor: &Hypervisor) -> bool {
        let name = hypervisor.name_any();
        // It has nothing to restart, and someone may be flashing its firmware.
        let is_drained =
            !self.context.evictions.filter(|it| it.closes(&name) && it.state() == Some(SUCCEEDED)).is_empty();
        let shutdown = hypervisor.status.as_ref().and_then(|status| status.shutdown.as_ref());
        let is_recent = |since: Timestamp| {
            since.duration_until(Timestamp::now()).unsigned_abs() < self.context.settings.current().reboot_timeout
        };
        is_drained
            || hypervisor.update_step() == Some(step::REBOOTING)
            || shutdown.is_some_and(|shutdown| shutdown.down_since.as_ref().is_none_or(|since| is_recent(since.0)))
    }

    fn mass_outage(&self) -> Option<String> {
        let settings = self.context.settings.current();
        let patience = settings.suspect_after * PATIENCE_FACTOR;
        let (mut silent, mut heard) = (0, 0);
        for host in self.context.hypervisors.all() {
            let Some(view) = self.context.fleet.view(&host.name_any()) else { continue };
            let is_history =
                host.fence().is_some_and(|it| it.time.0.duration_until(Timestamp::now()).unsigned_abs() > patience);
            if view.contact == Contact::Live {
                heard += 1;
            } else if !is_history
                && !self.hosts.lock().get(&view.name).is_some_and(Silence::is_node_heard)
                && !self.is_excused(&host)
            {
                silent += 1;
            }
        }
        let mut last = self.last_mass_outage.lock();
        if is_mass_outage(silent, heard, settings.max_silent_percent) {
            *last = Some(Instant::now());
        }
        last.filter(|last| last.elapsed() < patience).map(|_| {
            "Too many hosts fell silent together, so Drover may be the one that is cut off. Nothing is fenced. \
             If this host is dead, set maintenance: ha"
                .into()
        })
    }
}

impl Silence {
    fn is_node_heard(&self) -> bool {
        self.node_heard.is_some_and(|heard| heard.elapsed() < NODE_HEARTBEAT)
    }
}

#[cfg(test)]
mod tests {
    use super::is_mass_outage;

    #[test]
    fn one_host_or_a_quarter_may_die_while_others_are_heard() {
        assert!(![(1, 1), (1, 2), (25, 75)].iter().any(|(silent, heard)| is_mass_outage(*silent, *heard, 25)));
        assert!([(1, 0), (2, 1), (2, 5), (26, 74)].iter().all(|(silent, heard)| is_mass_outage(*silent, *heard, 25)));
    }
}
