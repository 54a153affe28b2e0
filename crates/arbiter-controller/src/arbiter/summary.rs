//! An arbiter's state and message, from its conditions.

use drover_api::ceph::arbiter::{
    ADDRESS_REACHABLE, ARBITER_DEPLOYMENT_READY, CEPH_CLUSTER_CONFIGURED, CEPH_CLUSTER_READY, IN_QUORUM,
    REMOTE_CLUSTER_READY, RemoteArbiterStatus,
};
use drover_api::ceph::{READY, State};
use drover_api::condition::Finding;

/// Those that need nobody's attention.
pub mod reason {
    pub const READY: &str = "Ready";
    pub const WAITING: &str = "Waiting";
    pub const ROOK_BUSY: &str = "CephClusterNotReady";
    pub const STARTING: &str = "Starting";
    pub const JOINING: &str = "Joining";
    pub const LEAVING: &str = "Leaving";
    pub const ROUTINE: &[&str] = &[READY, WAITING, ROOK_BUSY, STARTING, JOINING, LEAVING];
}

/// Causes come before their effects.
const STEPS: [&str; 6] = [
    REMOTE_CLUSTER_READY,
    CEPH_CLUSTER_READY,
    CEPH_CLUSTER_CONFIGURED,
    ARBITER_DEPLOYMENT_READY,
    IN_QUORUM,
    ADDRESS_REACHABLE,
];

pub fn announce(status: &mut RemoteArbiterStatus, state: State, finding: Finding) {
    (status.state, status.message) = (state, finding.message.clone());
    status.conditions.set(READY, finding);
}

pub fn sum_up(status: &mut RemoteArbiterStatus) {
    for step in STEPS {
        if status.conditions.get(step).is_none() {
            status.conditions.set(step, Finding::unknown(reason::WAITING, "Not reached yet"));
        }
    }
    // Rook is often not Ready just when the arbiter matters most.
    let is_excused = |reason: &str| reason == reason::ROOK_BUSY && status.in_monmap;
    let steps = STEPS.iter().filter_map(|step| status.conditions.get(step));
    let unmet: Vec<_> = steps.filter(|step| step.status != "True" && !is_excused(&step.reason)).collect();
    let fault = unmet.iter().find(|step| !reason::ROUTINE.contains(&&*step.reason));
    let (state, finding) = match (fault, unmet.first()) {
        (Some(step), _) => (State::Error, Finding::no(&step.reason, &step.message)),
        (None, Some(step)) if status.mon_id.is_none() => (State::Init, Finding::no(&step.reason, &step.message)),
        (None, Some(step)) => (State::Progressing, Finding::no(&step.reason, &step.message)),
        (None, None) => (State::Ready, Finding::yes(reason::READY, "Arbiter deployed and joined quorum")),
    };
    announce(status, state, finding);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(unmet: &[(&str, &str)]) -> State {
        let mut status = RemoteArbiterStatus { mon_id: Some("x".into()), in_monmap: true, ..Default::default() };
        for step in STEPS {
            status.conditions.set(step, Finding::yes("OK", ""));
        }
        for (step, reason) in unmet {
            status.conditions.set(step, Finding::no(*reason, ""));
        }
        sum_up(&mut status);
        status.state
    }

    #[test]
    fn ready_needs_quorum_and_an_address_but_not_rook() {
        assert_eq!(state(&[(CEPH_CLUSTER_READY, reason::ROOK_BUSY)]), State::Ready);
        assert_eq!(state(&[(IN_QUORUM, reason::JOINING)]), State::Progressing);
        assert_eq!(state(&[(IN_QUORUM, reason::JOINING), (ADDRESS_REACHABLE, "AddressUnreachable")]), State::Error);
    }
}
