//! A host's guests as its agent and Nova see them together.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use drover_fleet::HostView;
use drover_openstack::Result;
use drover_openstack::nova::{Server, Stage};
use drover_rpc::v1::{Blocker, Footprint, Instance, InstanceState};

use super::Compute;

/// Listing servers is costly for Nova, and each of our own moves reports its result anyway.
pub const SERVERS_KEPT: Duration = Duration::from_secs(5);
const MOVES_CHECKED: usize = 1000;

pub struct Census {
    /// With a guest for each server, under Nova's name for it.
    pub view: Arc<HostView>,
    /// By ID.
    servers: HashMap<String, Result<InstanceState, Blocker>>,
}

/// How Nova can move a server now, or why it cannot.
pub fn state_of(server: &Server) -> Result<InstanceState, Blocker> {
    let cure = match &*server.status {
        _ if server.task.is_some() => return Ok(InstanceState::InTransit),
        "BUILD" => return Ok(InstanceState::InTransit),
        "ACTIVE" => return Ok(InstanceState::Running),
        "PAUSED" => return Ok(InstanceState::Paused),
        "SHUTOFF" => return Ok(InstanceState::Stopped),
        "SUSPENDED" => "resume it".into(),
        "RESCUE" => "unrescue it".into(),
        "VERIFY_RESIZE" => "confirm or revert its resize".into(),
        "ERROR" => format!("reboot it hard or delete it ({})", server.fault()),
        _ => "make it active, paused or stopped".into(),
    };
    Err(Blocker::new("ServerState", format!("Nova cannot move a server that is {}; {cure}", server.status)))
}

impl Census {
    pub async fn take(view: Arc<HostView>, compute: Option<&Compute<'_>>, is_dry_run: bool) -> Result<Self> {
        let Some(compute) = compute else { return Ok(Self { view, servers: HashMap::new() }) };
        Ok(Self::merge(&view, &compute.servers(if is_dry_run { Duration::ZERO } else { SERVERS_KEPT }).await?))
    }

    fn merge(view: &HostView, listed: &[Server]) -> Self {
        let servers: HashMap<_, _> = listed.iter().map(|server| (server.id.clone(), state_of(server))).collect();
        let mut view = view.clone();
        let as_guest = |server: &Server| Instance {
            id: server.id.clone(),
            name: if server.name.is_empty() { &server.id } else { &server.name }.clone(),
            state: state_of(server).unwrap_or(InstanceState::Stopped).into(),
            footprint: Some(Footprint { memory_bytes: server.memory_bytes(), ..Footprint::default() }),
            nova: true,
            ..view.instance(&server.id).cloned().unwrap_or_default()
        };
        let guests: Vec<_> = listed.iter().map(as_guest).collect();
        view.instances.retain(|domain| !servers.contains_key(&domain.id));
        // Nova's records and libvirt disagree for a moment in each boot, move and deletion.
        view.instances
            .iter_mut()
            .filter(|domain| domain.nova)
            .for_each(|domain| domain.set_state(InstanceState::InTransit));
        view.instances.extend(guests);
        view.instances.sort_by(|a, b| a.id.cmp(&b.id));
        Self { view: view.into(), servers }
    }

    /// `None` unless Nova lists the guest on this host.
    pub fn server(&self, guest: &Instance) -> Option<&Result<InstanceState, Blocker>> {
        self.servers.get(&guest.id)
    }

    /// For a guest that has been in transit for too long.
    pub fn overdue(&self, guest: &Instance) -> Blocker {
        match self.server(guest) {
            Some(_) => Blocker::new("InTransit", "Nova is busy with it; see: openstack server event list"),
            None if guest.nova => Blocker::new(
                "OwnedByNova",
                "it is Nova's, but Nova does not list it on this host; it may be soft-deleted",
            ),
            None => Blocker::new("InTransit", "it is starting, arriving, or frozen by a move that someone else began"),
        }
    }

    /// The parts of servers' own policies that are set, and that only our own moves follow.
    pub fn ignored_policies(&self) -> BTreeSet<&'static str> {
        let policies =
            self.view.instances.iter().filter(|it| self.server(it).is_some()).filter_map(|it| it.policy.as_deref());
        let parts = policies.flat_map(|policy| {
            [
                policy.max_pause_ms.map(|_| "a server's maxPause"),
                policy.max_throttle_percent.map(|_| "a server's maxThrottle"),
                policy.post_copy.map(|_| "a server's postCopy"),
                (!policy.anti_affinity_group.is_empty()).then_some("a server's antiAffinityGroup"),
            ]
        });
        parts.flatten().collect()
    }

    pub fn has_servers(&self) -> bool {
        !self.servers.is_empty()
    }
}

impl Compute<'_> {
    /// What Nova says, just now, is still here or could yet come. A resize that is reverted comes back.
    pub async fn loose_end(&self) -> Result<Option<String>> {
        // In this order, because a server is listed on its new host before its migration ends.
        let moves = self.cloud.nova().await?.moves_at(&self.host, MOVES_CHECKED).await?;
        // Nova never closes the record of an attempt that a crash cut short, so only a server's newest counts.
        let mut seen = BTreeSet::new();
        for open in moves.iter().filter(|it| seen.insert(&it.server) && it.stage() != Stage::Over) {
            let server = self.cloud.nova().await?.server(&open.server).await?;
            if server.is_some_and(|server| server.task.is_some() || server.status == "VERIFY_RESIZE") {
                return Ok(Some(format!(
                    "Nova's migration {} of server {}, which is {}",
                    open.id, open.server, open.status
                )));
            }
        }
        Ok(self.servers(Duration::ZERO).await?.first().map(|server| format!("Nova's server {}", server.name)))
    }
}
