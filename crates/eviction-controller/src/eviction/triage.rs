//! Sorts a host's guests by what has happened to them so far.

use std::collections::HashMap;
use std::sync::Arc;

use drover_api::kvm::Migration;
use drover_api::kvm::migration::{Operation, SUCCEEDED};
use drover_fleet::HostView;
use drover_rpc::v1::{Blocker, Instance, InstanceState};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::context::Context;

const FIRST_RETRY: SignedDuration = SignedDuration::from_secs(2);
/// Each attempt throttles the guest for a long time. One more may find a faster path; further ones will not.
const ATTEMPTS_TO_CONVERGE: usize = 2;

#[derive(Debug, PartialEq)]
pub enum Standing {
    Ready,
    /// With where to, if that is known.
    Moving(Option<String>),
    /// Will be ready soon without anybody's help.
    Deferred,
    /// Held by libvirt for something that is not ours.
    InTransit,
    Blocked(Blocker),
}

pub struct History<'a> {
    view: &'a HostView,
    /// Moves from or to this host that are not over, by guest.
    active: HashMap<String, Arc<Migration>>,
    /// The failed moves of the drains that are still wanted, by guest.
    failed: HashMap<String, Vec<Arc<Migration>>>,
    max_attempts: usize,
    now: Timestamp,
}

impl<'a> History<'a> {
    pub fn of(context: &Context, view: &'a HostView) -> Self {
        let host = Some(view.name.as_str());
        let drains: Vec<_> = context
            .evictions
            .filter(|eviction| eviction.drains(&view.name))
            .iter()
            .filter_map(|eviction| eviction.uid())
            .collect();
        let migrations =
            context.migrations.filter(|migration| migration.origin() == host || migration.destination() == host);
        Self::new(view, migrations, &drains, context.settings.current().max_attempts.get(), Timestamp::now())
    }

    fn new(
        view: &'a HostView,
        migrations: Vec<Arc<Migration>>,
        drains: &[String],
        max_attempts: usize,
        now: Timestamp,
    ) -> Self {
        let mut history = Self { view, active: HashMap::new(), failed: HashMap::new(), max_attempts, now };
        for migration in migrations {
            let guest = migration.instance().unwrap_or_default().to_owned();
            if migration.is_active() {
                history.active.insert(guest, migration);
            } else if migration.operation() == Operation::Failed
                && drains.iter().any(|uid| Some(uid.as_str()) == migration.eviction())
            {
                history.failed.entry(guest).or_default().push(migration);
            }
        }
        history
    }

    /// Whether a guest may yet arrive, or come back.
    pub fn has_unsettled_moves(&self) -> bool {
        !self.active.is_empty() || !self.view.reservations.is_empty()
    }

    /// Whether a move from here is still making progress. Nova lists a server on its new host before that ends.
    pub fn is_any_leaving(&self) -> bool {
        self.active.values().any(|it| it.origin() == Some(&self.view.name) && self.hindrance(it).is_none())
    }

    fn hindrance(&self, migration: &Migration) -> Option<Blocker> {
        let stuck = migration.status.as_ref()?.conditions.get(SUCCEEDED)?;
        let message = || format!("Migration {} is waiting: {}", migration.name_any(), stuck.message);
        (stuck.reason != crate::migration::IN_PROGRESS && self.now.duration_since(stuck_since(migration)) > STUCK_AFTER)
            .then(|| Blocker::new(&stuck.reason, message()))
    }

    pub fn failures(&self, guest: &Instance) -> &[Arc<Migration>] {
        self.failed.get(&guest.id).map_or(&[], Vec::as_slice)
    }

    pub fn failed_at(&self, guest: &Instance) -> Vec<&str> {
        self.failures(guest).iter().filter_map(|migration| migration.destination()).collect()
    }

    pub fn standing(&self, guest: &Instance) -> Standing {
        if let Some(migration) = self.active.get(&guest.id) {
            let to = migration.destination().filter(|host| *host != self.view.name).map(str::to_owned);
            return self.hindrance(migration).map_or(Standing::Moving(to), Standing::Blocked);
        }
        let mut departures = self.view.departures.values().filter(|departure| departure.instance_id == guest.id);
        if departures.any(|departure| !departure.ended || !departure.destination.is_empty()) {
            return Standing::Moving(None);
        }
        if guest.policy.as_deref().is_some_and(|policy| policy.manual_only) {
            return Standing::Blocked(Blocker::new(
                "ManualOnly",
                "its policy forbids automatic moves; move it with kubectl drover migrate",
            ));
        }
        if guest.state() == InstanceState::InTransit {
            return Standing::InTransit;
        }
        self.after_failures(guest)
    }

    fn after_failures(&self, guest: &Instance) -> Standing {
        let failures = self.failures(guest);
        let outcome = |migration: &'_ Migration| migration.status.as_ref()?.conditions.get(SUCCEEDED).cloned();
        let Some(last) = failures
            .iter()
            .filter_map(|migration| outcome(migration))
            .max_by_key(|outcome| outcome.last_transition_time.0)
        else {
            return Standing::Ready;
        };
        let allowed = if last.reason == "DidNotConverge" {
            ATTEMPTS_TO_CONVERGE.min(self.max_attempts)
        } else {
            self.max_attempts
        };
        if failures.len() >= allowed {
            let message = format!(
                "gave up after {} attempts (delete its failed Migrations to try again): {}",
                failures.len(),
                last.message
            );
            Standing::Blocked(Blocker::new(&last.reason, message))
        } else if self.now.duration_since(last.last_transition_time.0)
            < FIRST_RETRY * (1 << (failures.len() - 1).min(8))
        {
            Standing::Deferred
        } else {
            Standing::Ready
        }
    }
}

/// An agent's restart passes sooner than this.
const STUCK_AFTER: SignedDuration = SignedDuration::from_secs(20);

fn stuck_since(migration: &Migration) -> Timestamp {
    migration.creation_timestamp().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use drover_api::kvm::migration::EVICTION_ANNOTATION;
    use serde_json::json;

    use super::*;

    fn standing(failures: usize, drain: &str, reason: &str, second: i64) -> Standing {
        let condition = json!({"type": SUCCEEDED, "status": "False", "reason": reason, "message": "why", "lastTransitionTime": Timestamp::UNIX_EPOCH});
        let failed = json!({
            "metadata": {"annotations": {EVICTION_ANNOTATION: drain}},
            "spec": {"instance": "a"},
            "status": {"operation": "failed", "conditions": [condition]},
        });
        let (view, failed) = (
            HostView::default(),
            std::iter::repeat_n(Arc::new(serde_json::from_value(failed).unwrap()), failures).collect(),
        );
        let history = History::new(&view, failed, &["this".into()], 3, Timestamp::from_second(second).unwrap());
        history.standing(&Instance { id: "a".into(), ..Instance::default() })
    }

    #[test]
    fn retries_back_off_and_are_bounded() {
        assert_eq!([1, 2].map(|second| standing(1, "this", "Failed", second)), [Standing::Deferred, Standing::Ready]);
        assert_eq!([3, 4].map(|second| standing(2, "this", "Failed", second)), [Standing::Deferred, Standing::Ready]);
        assert_matches!(standing(3, "this", "Failed", 999), Standing::Blocked(it) if it.message.ends_with("why"));
        assert_matches!(standing(2, "this", "DidNotConverge", 999), Standing::Blocked(_));
    }

    #[test]
    fn a_guest_on_its_way_in_keeps_a_host_from_being_empty() {
        let is_unsettled =
            |view: &HostView| History::new(view, Vec::new(), &[], 3, Timestamp::UNIX_EPOCH).has_unsettled_moves();
        let mut view = HostView::default();
        assert!(!is_unsettled(&view));
        view.reservations.insert("a".into(), drover_rpc::v1::Reservation::default());
        assert!(is_unsettled(&view));
    }

    #[test]
    fn a_move_is_awaited_after_its_guest_has_left_unless_it_is_stuck() {
        let is_any_leaving = |origin: &str, reason: &str| {
            let condition = json!({"type": SUCCEEDED, "status": "Unknown", "reason": reason, "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH});
            let status = json!({"operation": "finishing", "origin": origin, "conditions": [condition]});
            let migration =
                serde_json::from_value(json!({"metadata": {}, "spec": {"instance": "a"}, "status": status}));
            let view = HostView { name: "here".into(), ..HostView::default() };
            History::new(&view, vec![Arc::new(migration.unwrap())], &[], 3, Timestamp::MAX).is_any_leaving()
        };
        assert!(is_any_leaving("here", "InProgress"));
        assert!(!is_any_leaving("here", "NeedsAttention"));
        assert!(!is_any_leaving("elsewhere", "InProgress"));
    }

    #[test]
    fn an_earlier_drains_failures_do_not_count() {
        assert_eq!(standing(3, "earlier", "Failed", 0), Standing::Ready);
    }
}
