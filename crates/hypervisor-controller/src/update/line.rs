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

/// Also if its status does not say so yet, so that the order does not depend on which host is looked at first.
fn is_in_line(host: &Hypervisor) -> bool {
    match host.update_step() {
        None | Some(step::COMPLETED | step::INSTALLED | step::PAUSED) => {
            host.awaits_reboot() && !host.spec.update_paused
        }
        Some(step) => step::IN_LINE.contains(&step),
    }
}

pub fn head(hosts: &[Arc<Hypervisor>]) -> Option<&Arc<Hypervisor>> {
    hosts.iter().filter(|it| is_in_line(it)).min_by_key(|it| it.place_in_a_roll())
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
            out: if host.is_drained() { Vec::new() } else { if_spent(others(&is_out)) },
        }
    }
}
