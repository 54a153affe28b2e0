//! Whose turn it is. Pure functions.

use std::collections::HashSet;
use std::sync::Arc;

use drover_api::kvm::hypervisor::READY;
use drover_api::kvm::update::step;
use drover_api::kvm::{Eviction, Hypervisor};
use kube::ResourceExt;

/// Hosts in these states serve guests, or never did.
const NOT_OUT: [&str; 4] = ["Ready", "Offboarded", "Onboarding", "NotOnboarded"];

/// The rest of the fleet, as one host sees it.
#[derive(Debug, Default)]
pub struct Line {
    pub is_next: bool,
    pub failed: Option<String>,
    /// The hosts that use up the budget for turns, if it is used up.
    pub busy: Vec<String>,
    /// The hosts that use up the budget for being out of service, if it is used up and this host is not out already.
    pub out: Vec<String>,
}

fn is_drained(hypervisor: &Hypervisor) -> bool {
    hypervisor.condition(READY).is_some_and(|ready| ready.reason == "Evicted")
}

/// The emptiest goes first, so that the others' guests have an updated host to move to.
pub fn head(hosts: &[Arc<Hypervisor>]) -> Option<&Arc<Hypervisor>> {
    let in_line = hosts.iter().filter(|it| it.update_step().is_some_and(|it| step::IN_LINE.contains(&it)));
    in_line.min_by_key(|it| (!is_drained(it), it.status.as_ref().map(|status| status.num_instances), &it.metadata.name))
}

impl Line {
    pub fn of(host: &Hypervisor, all: &[Arc<Hypervisor>], evictions: &[Arc<Eviction>], budget: usize) -> Self {
        let closed: HashSet<_> = evictions.iter().filter(|it| !it.spec.dry_run).map(|it| &it.spec.hypervisor).collect();
        let others = |wanted: &dyn Fn(&Hypervisor) -> bool| {
            let others = all.iter().filter(|it| it.metadata.name != host.metadata.name && wanted(it));
            let mut names: Vec<_> = others.map(|it| it.name_any()).collect();
            names.sort();
            names
        };
        let is_out = |it: &Hypervisor| match it.condition(READY).map(|ready| &*ready.reason) {
            Some("Offboarded") => false,
            state => {
                state.is_some_and(|state| !NOT_OUT.contains(&state))
                    || matches!(it.update_step(), Some(step::DRAINING | step::REBOOTING))
                    || closed.contains(&it.name_any())
            }
        };
        let if_spent = |names: Vec<String>| if names.len() < budget { Vec::new() } else { names };
        Self {
            is_next: head(all).is_some_and(|head| head.metadata.name == host.metadata.name),
            failed: others(&|it| it.update_step() == Some(step::FAILED)).into_iter().next(),
            busy: if_spent(others(&|it| it.update_step().is_some_and(|it| step::UNDER_WAY.contains(&it)))),
            out: if is_drained(host) { Vec::new() } else { if_spent(others(&is_out)) },
        }
    }
}
