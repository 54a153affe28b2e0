//! One host's next step. Pure functions.

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::eviction::{EVICTING, reason};
use drover_api::kvm::hypervisor::LIBVIRT_CONNECTION;
use drover_api::kvm::update::{OPERATING_SYSTEM_UPDATE, Turn, UpdateStatus, step};
use drover_api::kvm::{Eviction, Hypervisor};
use drover_api::naming::some_of;
use drover_fleet::HostView;
use drover_rpc::v1::{InstallUpdateRequest, RebootRequest};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::line::Line;
use crate::settings::Tunables;

const FIRST_RETRY: Duration = Duration::from_secs(5);
const AFTER_A_CHECK: Duration = Duration::from_mins(1);
/// Each try throttles the guests that could not move.
const AFTER_A_DRAIN: Duration = Duration::from_hours(1);
const RESUME: &str = "kubectl drover upgrade --resume tries again";

pub struct Seen<'a> {
    pub hypervisor: &'a Hypervisor,
    pub settings: &'a Tunables,
    /// It looks at every host, so it is worked out only when needed.
    pub line: &'a (dyn Fn() -> Line + Sync),
    /// Only if it is current.
    pub view: Option<&'a HostView>,
    pub check: Option<&'a Eviction>,
    pub drain: Option<&'a Eviction>,
    pub is_down_in_nova: bool,
    pub now: Timestamp,
}

pub enum Command {
    Install(InstallUpdateRequest),
    Reboot(RebootRequest),
}

/// A host that came back wrong stays closed.
pub fn closes(hypervisor: &Hypervisor) -> bool {
    let turn = hypervisor.status.as_ref().and_then(|status| status.update_status.as_ref()?.turn.as_ref());
    match hypervisor.update_step() {
        Some(step::DRAINING | step::REBOOTING) => hypervisor.spec.evacuate_on_reboot,
        Some(step::FAILED) => hypervisor.spec.evacuate_on_reboot && turn.is_some_and(|turn| turn.boot_id.is_some()),
        _ => false,
    }
}

fn under_way(step: &str, message: impl Into<String>) -> Finding {
    Finding::unknown(step, message)
}

impl Seen<'_> {
    fn after(&self, delay: Duration) -> Option<Time> {
        self.now.checked_add(delay).ok().map(Time)
    }

    fn is_due(&self, turn: &Turn) -> bool {
        turn.until.as_ref().is_none_or(|until| until.0 <= self.now)
    }

    /// From the status, so that the boot and the version that it has are of one moment.
    fn is_up(&self) -> bool {
        self.hypervisor.condition(LIBVIRT_CONNECTION).is_some_and(|it| it.status == "True")
    }

    /// In the middle of its turn, for longer than a reboot may take.
    fn is_lost(&self) -> bool {
        let since = self.hypervisor.condition(LIBVIRT_CONNECTION).map(|it| it.last_transition_time.0);
        !self.is_up()
            && self.hypervisor.update_step().is_some_and(|it| step::UNDER_WAY.contains(&it))
            && since.is_some_and(|since| since.duration_until(self.now).unsigned_abs() > self.settings.reboot_timeout)
    }

    fn has_rebooted(&self, turn: &Turn) -> bool {
        self.hypervisor.status.as_ref().is_some_and(|status| status.boot_id != turn.boot_id)
    }

    fn as_before(&self) -> Finding {
        let before = self.hypervisor.condition(OPERATING_SYSTEM_UPDATE);
        before.map_or(Finding::no(step::QUEUED, ""), |it| Finding::no(&it.reason, &it.message))
    }
}

pub fn decide(seen: &Seen, progress: &mut UpdateStatus) -> (Finding, Option<Command>) {
    let (hypervisor, spec) = (seen.hypervisor, &seen.hypervisor.spec);
    if hypervisor.update_step() == Some(step::REBOOTING)
        && let Some(turn) = progress.turn.clone()
    {
        return reboot(seen, turn, progress);
    }
    let is_outdated = |turn: &mut Turn| {
        (&turn.version, &turn.reboot_request, &turn.retry) != (&spec.version, &spec.reboot_request, &spec.update_retry)
    };
    // It came back too late, but it did reboot.
    if let Some(turn) =
        progress.turn.take_if(is_outdated).filter(|turn| turn.boot_id.is_some() && seen.has_rebooted(turn))
    {
        progress.rebooted_for = turn.reboot_request;
        return (Finding::no(step::QUEUED, "Waiting for its turn"), None);
    } else if progress.turn.is_some() && hypervisor.update_step() == Some(step::FAILED) {
        return (seen.as_before(), None);
    } else if progress.turn.is_some() && seen.is_lost() {
        return (Finding::no(step::FAILED, format!("Gave up waiting for the agent and libvirt ({RESUME})")), None);
    }
    let missing = hypervisor.missing_version();
    let to_install = missing.filter(|version| progress.installed.as_deref() != Some(version));
    if to_install.is_none() && !hypervisor.awaits_reboot() {
        progress.turn = None;
        // If the host leaves this version again, it may no longer have it.
        progress.installed.take_if(|_| missing.is_none());
        let staged =
            |version| Finding::yes(step::INSTALLED, format!("{version} is installed, and runs after a reboot"));
        return (missing.map_or(Finding::yes(step::COMPLETED, "Nothing is left to do"), staged), None);
    }

    let finding = match (hypervisor.update_step(), &mut progress.turn) {
        (Some(step::BLOCKED), Some(turn)) if !seen.is_due(turn) => seen.as_before(),
        (Some(step::CHECKING), Some(turn)) => match seen.check.filter(|check| check.state() == Some(reason::DRY_RUN)) {
            None => under_way(step::CHECKING, "Asking whether every guest can move"),
            Some(check) => {
                blocked(seen, check, turn, AFTER_A_CHECK).unwrap_or(under_way(step::INSTALLING, "Every guest can move"))
            }
        },
        (Some(step::INSTALLING), Some(turn)) => match to_install {
            Some(version) => return install(seen, version, progress),
            None => leave(seen, turn),
        },
        (Some(step::DRAINING), Some(turn)) => match seen.drain.map(|drain| (drain, drain.state())) {
            Some((_, Some(reason::SUCCEEDED))) | None => begin_reboot(seen, turn),
            Some((drain, state)) => {
                let stuck =
                    (state == Some(reason::BLOCKED)).then(|| blocked(seen, drain, turn, AFTER_A_DRAIN)).flatten();
                let news = drain.status.as_ref().and_then(|status| status.conditions.get(EVICTING));
                stuck.unwrap_or(under_way(step::DRAINING, news.map_or("Moving the guests away", |it| &it.message)))
            }
        },
        _ => wait_in_line(seen, progress),
    };
    (finding, None)
}

fn too_many_out(out: &[String]) -> String {
    format!("Waiting for {} to be back in service; see the setting maxUnavailable", some_of(out))
}

fn wait_in_line(seen: &Seen, progress: &mut UpdateStatus) -> Finding {
    let (hypervisor, spec) = (seen.hypervisor, &seen.hypervisor.spec);
    progress.turn = None;
    if spec.update_paused {
        return Finding::no(step::PAUSED, "spec.updatePaused is set");
    } else if hypervisor.is_in_ha_maintenance() {
        return Finding::no(step::UNREACHABLE, "The host is skipped while it is fenced");
    } else if !seen.is_up() {
        return Finding::no(step::UNREACHABLE, "The host is skipped until its agent and libvirt answer");
    }
    let line = (seen.line)();
    if !line.is_next {
        return Finding::no(step::QUEUED, "Waiting for its turn");
    } else if let Some(failed) = line.failed {
        return Finding::no(step::HALTED, format!("The roll is halted, because the update of {failed} failed"));
    } else if !line.busy.is_empty() {
        return Finding::no(step::WAITING, format!("Next after {}", some_of(&line.busy)));
    } else if !line.out.is_empty() && hypervisor.awaits_reboot() {
        return Finding::no(step::WAITING, too_many_out(&line.out));
    }
    progress.turn = Some(Turn {
        id: seen.now.as_millisecond().to_string(),
        version: spec.version.clone(),
        reboot_request: spec.reboot_request.clone(),
        retry: spec.update_retry.clone(),
        ..Turn::default()
    });
    let must_drain = hypervisor.awaits_reboot() && spec.evacuate_on_reboot;
    under_way(if must_drain { step::CHECKING } else { step::INSTALLING }, "It is the host's turn")
}

fn blocked(seen: &Seen, eviction: &Eviction, turn: &mut Turn, retry: Duration) -> Option<Finding> {
    let blockers = &eviction.status.as_ref()?.blockers;
    let (first, names) = (blockers.first()?, blockers.iter().map(|it| it.instance.clone()).collect::<Vec<_>>());
    turn.until = seen.after(retry);
    Some(Finding::no(
        step::BLOCKED,
        format!("Skipped for now, because {} cannot move: {}", some_of(&names), first.message),
    ))
}

fn install(seen: &Seen, version: &str, progress: &mut UpdateStatus) -> (Finding, Option<Command>) {
    let turn = progress.turn.clone().unwrap_or_default();
    let id = format!("{}-{}", turn.id, turn.failures);
    let installing = under_way(step::INSTALLING, format!("Installing {version}"));
    match seen.view.map(|view| view.system.update.as_ref().filter(|update| update.id == id)) {
        _ if !seen.is_due(&turn) => (Finding { holds: None, ..seen.as_before() }, None),
        None => (under_way(step::INSTALLING, "Waiting for the agent and libvirt to answer"), None),
        Some(None) => (installing, Some(Command::Install(InstallUpdateRequest { id, version: version.into() }))),
        Some(Some(update)) if !update.error.is_empty() => (installation_failed(seen, progress, &update.error), None),
        Some(Some(update)) => {
            if update.ended {
                progress.installed = Some(version.into());
            }
            (installing, None)
        }
    }
}

pub fn installation_failed(seen: &Seen, progress: &mut UpdateStatus, why: &str) -> Finding {
    let turn = progress.turn.get_or_insert_default();
    turn.failures += 1;
    if turn.failures >= seen.settings.install_attempts.get() {
        turn.until = None;
        return Finding::no(
            step::FAILED,
            format!("Gave up after {} attempts to install ({RESUME}): {why}", turn.failures),
        );
    }
    turn.until = seen.after(FIRST_RETRY * turn.failures.min(10).pow(2));
    under_way(step::INSTALLING, format!("Attempt {} to install failed: {why}", turn.failures))
}

/// Takes the host out of service. The fleet may have changed since the turn began.
fn leave(seen: &Seen, turn: &mut Turn) -> Finding {
    let line = (seen.line)();
    if let Some(failed) = line.failed {
        Finding::no(step::HALTED, format!("The roll is halted, because the update of {failed} failed"))
    } else if !line.out.is_empty() {
        Finding::no(step::WAITING, too_many_out(&line.out))
    } else if seen.hypervisor.spec.update_paused {
        Finding::no(step::PAUSED, "spec.updatePaused is set")
    } else if seen.hypervisor.spec.evacuate_on_reboot {
        under_way(step::DRAINING, "Moving the guests away")
    } else {
        begin_reboot(seen, turn)
    }
}

fn begin_reboot(seen: &Seen, turn: &mut Turn) -> Finding {
    turn.boot_id = seen.hypervisor.status.as_ref().and_then(|status| status.boot_id.clone());
    turn.until = seen.after(seen.settings.reboot_timeout);
    under_way(step::REBOOTING, "Rebooting")
}

fn reboot(seen: &Seen, turn: Turn, progress: &mut UpdateStatus) -> (Finding, Option<Command>) {
    let status = seen.hypervisor.status.as_ref();
    let running = status.and_then(|status| status.operating_system.as_ref()).map_or("", |os| &os.version);
    let awaited = match turn.version.as_ref().filter(|wanted| !wanted.is_empty() && *wanted != running) {
        _ if !seen.has_rebooted(&turn) => "the host to reboot",
        _ if !seen.is_up() => "libvirt to start",
        Some(wanted) => {
            progress.installed = None;
            return (
                Finding::no(step::FAILED, format!("The host came back with {running}, not {wanted} ({RESUME})")),
                None,
            );
        }
        None if seen.is_down_in_nova => "nova-compute to start",
        None => {
            (progress.rebooted_for, progress.turn) = (turn.reboot_request, None);
            return (Finding::yes(step::COMPLETED, "Nothing is left to do"), None);
        }
    };
    if seen.is_due(&turn) {
        return (Finding::no(step::FAILED, format!("Gave up waiting for {awaited} ({RESUME})")), None);
    }
    let (boot_id, stop_guests) = (turn.boot_id.unwrap_or_default(), !seen.hypervisor.spec.evacuate_on_reboot);
    let is_wanted = seen.view.is_some_and(|view| view.system.boot_id == boot_id && !view.system.shutting_down);
    let command = is_wanted.then_some(Command::Reboot(RebootRequest { boot_id, stop_guests }));
    (under_way(step::REBOOTING, format!("Waiting for {awaited}")), command)
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::sync::Arc;

    use drover_api::kvm::HypervisorSpec;
    use drover_rpc::v1::Update;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{from_value, json};

    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Kind {
        Sound,
        Stuck,
        Broken,
    }

    /// One pass over one host, whose commands take effect at once.
    fn pass(all: &mut [Arc<Hypervisor>], index: usize, view: &mut HostView, kind: Kind, settings: &Tunables) {
        let answer = |state: &str| -> Eviction {
            let blockers = (kind == Kind::Stuck).then(|| json!({"instance": "a", "reason": "", "message": ""}));
            let condition = json!({"type": EVICTING, "status": "False", "reason": state, "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH});
            let status = json!({"blockers": Vec::from_iter(blockers), "conditions": [condition]});
            from_value(json!({"metadata": {}, "spec": {"hypervisor": "", "reason": ""}, "status": status})).unwrap()
        };
        let (check, drain, mut status) =
            (answer(reason::DRY_RUN), answer(reason::SUCCEEDED), all[index].status.clone().unwrap());
        let line = || Line::of(&all[index], all, &[], settings.max_unavailable.get());
        let seen = Seen {
            hypervisor: &all[index],
            settings,
            line: &line,
            view: Some(view),
            check: Some(&check),
            drain: Some(&drain),
            is_down_in_nova: false,
            now: Timestamp::UNIX_EPOCH,
        };
        let (finding, command) = decide(&seen, status.update_status.get_or_insert_default());
        status.conditions.set(OPERATING_SYSTEM_UPDATE, finding);
        match command {
            Some(Command::Install(request)) => {
                view.system.update = Some(Update { id: request.id, ended: true, error: String::new() });
            }
            Some(Command::Reboot(_)) => {
                view.system.boot_id.push('+');
                status.boot_id = Some(view.system.boot_id.clone());
                status.operating_system.get_or_insert_default().version =
                    if kind == Kind::Broken { "1" } else { "2" }.into();
            }
            None => {}
        }
        Arc::make_mut(&mut all[index]).status = Some(status);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

        #[test]
        fn in_any_order_the_budget_holds_and_no_host_reboots_twice(
            kinds in prop::collection::vec(prop_oneof![6 => Just(Kind::Sound), 1 => Just(Kind::Stuck), 1 => Just(Kind::Broken)], 1..6),
            order in prop::collection::vec(0_usize..6, 0..80),
            budget in 1_usize..3,
        ) {
            let settings = Tunables { max_unavailable: NonZeroUsize::new(budget).unwrap(), ..Tunables::default() };
            let host = |index: usize| {
                let spec = HypervisorSpec { version: Some("2".into()), reboot: true, evacuate_on_reboot: true, ..Default::default() };
                let mut host = Hypervisor::new(&index.to_string(), spec);
                let status = host.status.get_or_insert_default();
                status.boot_id = Some(String::new());
                status.conditions.set(LIBVIRT_CONNECTION, Finding::yes("", ""));
                Arc::new(host)
            };
            let (mut all, mut views): (Vec<_>, Vec<_>) = (0..kinds.len()).map(|index| (host(index), HostView::default())).unzip();
            let count = |all: &[Arc<Hypervisor>], steps: &[&str]| all.iter().filter(|it| it.update_step().is_some_and(|it| steps.contains(&it))).count();
            for index in order.into_iter().chain(0..300).map(|index| index % kinds.len()) {
                pass(&mut all, index, &mut views[index], kinds[index], &settings);
                prop_assert!(count(&all, &[step::DRAINING, step::REBOOTING, step::FAILED]) <= budget);
                let first_has_begun = all[0].update_step().is_some_and(|it| !step::IN_LINE.contains(&it));
                prop_assert!(first_has_begun || count(&all, &step::UNDER_WAY) == 0);
            }
            for ((host, view), kind) in all.iter().zip(&views).zip(&kinds) {
                prop_assert!(view.system.boot_id.len() <= usize::from(*kind != Kind::Stuck));
                let end = if *kind == Kind::Stuck { step::BLOCKED } else { step::COMPLETED };
                prop_assert!(kinds.contains(&Kind::Broken) || host.update_step() == Some(end));
            }
            prop_assert_eq!(kinds.contains(&Kind::Broken), count(&all, &[step::FAILED]) > 0);
        }
    }
}
