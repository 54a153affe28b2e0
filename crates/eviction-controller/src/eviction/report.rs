//! Puts a drain into words and figures for its status. Pure functions.

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::eviction::{
    Blocker, EVICTING, HYPERVISOR_DISABLED, HYPERVISOR_RE_ENABLED, MIGRATING_INSTANCE, POLICY_HONOURED,
    PREFLIGHT_CHECKS_SUCCEEDED, PlannedMove, reason,
};
use drover_api::kvm::{Eviction, EvictionStatus, Hypervisor};
use drover_api::units::{self, MIB};
use drover_fleet::HostView;
use drover_fleet::placement::Destination;
use drover_fleet::schedule::Link;
use drover_fleet::schedule::simulate::Run;
use drover_openstack::nova::ComputeService;
use drover_rpc::v1::Instance;

use super::plan::Plan;

/// A message names this many guests. The lists in the status have them all.
const GUESTS_NAMED: usize = 5;
/// Keeps the status of a host with a thousand blocked guests under etcd's limit.
const MAX_MESSAGE_BYTES: usize = 800;

pub fn unknown_host(eviction: &Eviction, status: &mut EvictionStatus) {
    let message = format!("There is no Hypervisor {}; kubectl get hypervisors lists them", eviction.spec.hypervisor);
    // Not False, which scripts take to mean that the host is empty.
    status.conditions.set(EVICTING, Finding::unknown(reason::UNKNOWN_HYPERVISOR, &message));
    status.conditions.set(PREFLIGHT_CHECKS_SUCCEEDED, Finding::no(reason::UNKNOWN_HYPERVISOR, message));
}

pub fn host(
    eviction: &Eviction,
    hypervisor: &Hypervisor,
    service: Option<&ComputeService>,
    status: &mut EvictionStatus,
) {
    status.hypervisor_service_id = hypervisor.status.as_ref().and_then(|status| status.service_id.clone());
    if eviction.spec.dry_run {
        status.conditions.set(HYPERVISOR_DISABLED, Finding::no(reason::DRY_RUN, "A dry run leaves the host open"));
    } else {
        let message = format!("The host takes no new guests{}", disabled_in_nova(service).unwrap_or_default());
        status.conditions.set(HYPERVISOR_DISABLED, Finding::yes(reason::SUCCEEDED, message));
        status.conditions.set(
            HYPERVISOR_RE_ENABLED,
            Finding::no("EvictionExists", "The host reopens when its last Eviction is deleted"),
        );
    }
}

fn disabled_in_nova(service: Option<&ComputeService>) -> Option<String> {
    let reason = service.filter(|service| !service.is_enabled())?.disabled_reason.as_deref();
    Some(format!(". Its service in Nova is disabled: {}", reason.unwrap_or("no reason given")))
}

pub fn not_disabled(error: &drover_openstack::Error, status: &mut EvictionStatus) {
    status.conditions.set(HYPERVISOR_DISABLED, Finding::unknown(error.reason(), error.to_string()));
}

/// `settings` are set, and do not apply to the moves that Nova carries out.
pub fn ignored(settings: &[&str], status: &mut EvictionStatus) {
    let finding = match settings {
        [] => Finding::yes("NoneSet", "Nova moves its servers under the limits in its own configuration"),
        _ => Finding::no(
            "NovaDecides",
            format!("Nova's moves follow its own configuration, and not {}", settings.join(", ")),
        ),
    };
    status.conditions.set(POLICY_HONOURED, finding);
}

pub fn awaiting(what: &str, status: &mut EvictionStatus) {
    status.conditions.set(EVICTING, Finding::yes(reason::RUNNING, format!("Waiting for {what}")));
}

pub fn empty(status: &mut EvictionStatus) {
    inventory(&Plan::default(), &HostView::default(), status);
    status.conditions.set(MIGRATING_INSTANCE, Finding::no(reason::SUCCEEDED, "No guest is left to move"));
    status.conditions.set(EVICTING, Finding::no(reason::SUCCEEDED, "The host is empty"));
}

/// `started` of the waiting guests have just been set in motion.
pub fn progress(plan: &Plan, view: &HostView, started: usize, status: &mut EvictionStatus) {
    inventory(plan, view, status);
    let (left, moving, blocked) = (view.instances.len(), plan.moving.len() + started, plan.blocked.len());
    let migrating = if moving == 0 {
        Finding::no("Idle", "No guest is moving")
    } else {
        Finding::yes(reason::RUNNING, "Guests are moving")
    };
    status.conditions.set(MIGRATING_INSTANCE, migrating);
    let evicting = match blocked {
        _ if left == 0 || (blocked == left && plan.is_any_leaving) => {
            Finding::yes(reason::RUNNING, "Waiting for the last moves to settle")
        }
        0 => Finding::yes(reason::RUNNING, format!("{} left", guests(left))),
        _ if blocked == left => Finding::yes(reason::BLOCKED, cannot_move(&status.blockers)),
        _ => Finding::yes(reason::RUNNING, format!("{} left, {blocked} blocked", guests(left))),
    };
    status.conditions.set(EVICTING, evicting);
}

/// `runs` belong to the plan's waiting guests.
pub fn dry_run(plan: &Plan, view: &HostView, runs: &[Run], link: Option<Link>, status: &mut EvictionStatus) {
    let time = |seconds: f64| units::duration(Duration::from_millis((seconds * 10.0).round() as u64 * 100));
    inventory(plan, view, status);
    for ((guest, _), run) in plan.waiting.iter().zip(runs) {
        if let Ok(index) = status.plan.binary_search_by(|planned| planned.instance.cmp(&guest.name)) {
            status.plan[index].predicted_duration = Some(time(run.end - run.start));
        }
    }
    let total = time(runs.iter().map(|run| run.end).fold(0.0, f64::max));
    let basis = if link.is_some() { "as last measured" } else { "assumed until a move has been seen" };
    let rate = link.unwrap_or_default().rate as u64 / MIB;
    let message = format!(
        "{} of {} can move, in about {total} on a link of {rate} MiB/s ({basis})",
        status.plan.len(),
        guests(view.instances.len())
    );
    status.predicted_duration = Some(total);
    status.conditions.set(MIGRATING_INSTANCE, Finding::no(reason::DRY_RUN, "A dry run moves nothing"));
    status.conditions.set(EVICTING, Finding::no(reason::DRY_RUN, message));
}

/// Returns whether the status already said that nothing is left to do.
pub fn withdrawn(
    aborting: usize,
    others: &[String],
    service: Option<&ComputeService>,
    status: &mut EvictionStatus,
) -> bool {
    let in_nova = disabled_in_nova(service);
    let reopened = match others {
        _ if aborting > 0 => Finding::no(reason::CANCELLING, format!("Waiting for {aborting} moves to end")),
        [] => match &in_nova {
            Some(why) => Finding::no("DisabledInNova", format!("No Eviction closes the host{why}")),
            None => Finding::yes(reason::SUCCEEDED, "The host takes guests again"),
        },
        _ => Finding::no("OtherEvictions", format!("The host stays closed by Eviction {}", others.join(", "))),
    };
    let was_said = status.conditions.reason(HYPERVISOR_RE_ENABLED) == Some(&reopened.reason);
    if aborting > 0 {
        status.conditions.set(EVICTING, Finding::yes(reason::CANCELLING, &reopened.message));
    } else if others.is_empty() && in_nova.is_none() {
        status.conditions.set(HYPERVISOR_DISABLED, Finding::no("ReEnabled", &reopened.message));
    }
    status.conditions.set(HYPERVISOR_RE_ENABLED, reopened);
    was_said && aborting == 0
}

fn inventory(plan: &Plan, view: &HostView, status: &mut EvictionStatus) {
    status.outstanding_ram_mb = Some(view.instances.iter().map(Instance::memory_bytes).sum::<u64>() / MIB);
    status.outstanding_instances = view.instances.iter().map(|guest| guest.name.clone()).collect();
    status.outstanding_instances.sort();

    status.plan = plan.moving.iter().chain(&plan.waiting).map(planned).collect();
    status.plan.sort_by(|a, b| a.instance.cmp(&b.instance));

    let blocker = |(guest, blocker): &(&Instance, drover_rpc::v1::Blocker)| Blocker {
        instance: guest.name.clone(),
        reason: blocker.reason.clone(),
        message: blocker.message[..blocker.message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
    };
    status.blockers = plan.blocked.iter().map(blocker).collect();
    status.blockers.sort_by(|a, b| a.instance.cmp(&b.instance));
    let preflight = match &status.blockers[..] {
        [] => Finding::yes(reason::SUCCEEDED, "No guest is blocked"),
        blockers => Finding::no("Failed", cannot_move(blockers)),
    };
    status.conditions.set(PREFLIGHT_CHECKS_SUCCEEDED, preflight);
}

fn planned((guest, to): &(&Instance, Option<Destination>)) -> PlannedMove {
    PlannedMove {
        instance: guest.name.clone(),
        destination: to.as_ref().map(|to| to.host.clone()),
        memory: units::quantity(guest.memory_bytes()),
        disk: to.as_ref().filter(|to| to.disk_bytes > 0).map(|to| units::quantity(to.disk_bytes)),
        predicted_duration: None,
    }
}

fn guests(count: usize) -> String {
    format!("{count} guest{}", if count == 1 { "" } else { "s" })
}

fn cannot_move(blockers: &[Blocker]) -> String {
    let named: Vec<_> = blockers
        .iter()
        .take(GUESTS_NAMED)
        .map(|blocker| format!("{} ({})", blocker.instance, blocker.reason))
        .collect();
    let more = if blockers.len() > GUESTS_NAMED { " and more" } else { "" };
    format!("{} cannot move: {}{more}; see status.blockers", guests(blockers.len()), named.join(", "))
}
