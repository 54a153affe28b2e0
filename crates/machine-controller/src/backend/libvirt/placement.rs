//! Which hosts a provider has, and which of them gets a guest.

use std::cmp::Reverse;
use std::sync::Arc;

use drover_api::kvm::Hypervisor;
use drover_api::kvm::hypervisor::READY;
use drover_api::machines::MachineProvider;
use drover_fleet::HostView;
use drover_fleet::placement::{Site, Traveller, by_host, place};
use drover_fleet::survey::Answer;
use drover_rpc::room::Room;
use drover_rpc::v1::{Instance, Verdict};
use kube::ResourceExt;

use super::Libvirt;

/// The emptiest hosts are tried first, and the others only if the guest fits on none of those.
const FIRST_BATCH: usize = 16;

fn pool(hypervisor: &Hypervisor) -> Option<&String> {
    hypervisor.status.as_ref()?.pool.as_ref()
}

impl Libvirt<'_> {
    /// Nova would not count a guest that it does not know, so its hosts are left out.
    pub(super) fn hosts_of(&self, provider: &MachineProvider) -> Vec<Arc<Hypervisor>> {
        let spec = &provider.spec;
        let mut hosts = self.watches.hypervisors.filter(|host| {
            host.nova_host().is_none()
                && (spec.hosts.is_empty() || spec.hosts.contains(&host.name_any()))
                && spec.host_labels.iter().all(|(key, value)| host.labels().get(key) == Some(value))
        });
        hosts.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        hosts
    }

    /// Its hosts, and those that a drain can move their guests to.
    pub(super) fn reach_of(&self, provider: &MachineProvider) -> Vec<Arc<Hypervisor>> {
        let own = self.hosts_of(provider);
        let pools: std::collections::HashSet<_> = own.iter().map(|host| pool(host)).collect();
        self.watches.hypervisors.filter(|host| host.nova_host().is_none() && pools.contains(&pool(host)))
    }

    pub(super) fn require_open(&self, host: &Hypervisor) -> Result<Arc<HostView>, String> {
        let view = self.fleet.live_view(&host.name_any()).map_err(|_| "it is unreachable")?;
        match host.condition(READY) {
            _ if view.instances.iter().any(|guest| guest.nova) => Err("it belongs to Nova".into()),
            Some(ready) if ready.status == "True" && host.spec.draining_mode().is_none() => Ok(view),
            ready => Err(format!("it is closed ({})", ready.map_or("New", |ready| &ready.reason))),
        }
    }

    /// Chooses a host, and holds room there until the guest is seen. The error says why there is none.
    pub(super) fn place(&self, guest: &Instance, hosts: &[Arc<Hypervisor>]) -> Result<String, String> {
        let (mut open, mut closed) = (Vec::new(), Vec::new());
        for host in hosts {
            match self.require_open(host) {
                Ok(view) => open.push((host, view)),
                Err(why) => closed.push((host.name_any(), why)),
            }
        }
        let mut memory = self.memory.lock();
        memory.entry(guest.id.clone()).or_default().expected = None;
        let expected: Vec<_> = memory.values().filter_map(|it| it.expected.as_ref()).collect();
        let coming =
            |view: &HostView| expected.iter().filter(|it| it.0 == view.name).map(|it| &it.1).collect::<Vec<_>>();
        open.sort_by_cached_key(|(host, view)| {
            let used: u64 =
                view.occupants().chain(coming(view)).filter(|it| it.is_active()).map(Instance::memory_bytes).sum();
            (host.awaits_reboot(), Reverse(view.host.allocatable_memory_bytes.saturating_sub(used)))
        });

        let answer = |view: &HostView| -> Answer {
            let blockers = memory[&guest.id].refusal_of(&view.name).into_iter().cloned().collect();
            Ok([(guest.id.clone(), Verdict { blockers, ..Verdict::default() })].into())
        };
        let attempt = |count| {
            let answers: Vec<_> = open.iter().take(count).map(|(_, view)| answer(view)).collect();
            let sites = open.iter().zip(&answers).map(|((host, view), answer)| Site {
                name: &view.name,
                room: Room::new(&view.host, view.occupants().chain(coming(view))),
                answer,
                awaits_reboot: host.awaits_reboot(),
                projects: &host.spec.allowed_projects,
            });
            place(&[Traveller { instance: guest, failed_at: Vec::new() }], &mut sites.collect::<Vec<_>>()).remove(0)
        };
        let chosen = attempt(FIRST_BATCH).or_else(|_| attempt(usize::MAX)).map_err(|blocker| {
            let parts = [blocker.message, by_host(closed.iter().map(|(host, why)| (&**host, &**why)))];
            let why = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ");
            if hosts.is_empty() { "The provider has no host".into() } else { format!("No host can take it. {why}") }
        })?;
        memory.entry(guest.id.clone()).or_default().expected = Some((chosen.host.clone(), guest.clone()));
        Ok(chosen.host)
    }
}
