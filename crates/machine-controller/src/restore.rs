//! `spec.restore`: which of the guests that were set aside a new Machine takes over.

use std::collections::BTreeMap;

use drover_api::machines::{Machine, MachineStatus};
use drover_api::naming::some_of;
use drover_runtime::Problem;
use kube::ResourceExt;

use crate::backend::Deleted;
use crate::context::Result;

const CHOICE_ANNOTATION: &str = "vitistack.io/restore";

/// The newest is not a safe guess: it may be the blank guest that a GitOps tool made in between.
pub fn choose(machine: &Machine, mut found: Vec<Deleted>, status: &mut MachineStatus) -> Result<()> {
    found.sort_by_key(|it| it.at);
    let mut by_id: BTreeMap<_, _> =
        found.into_iter().filter_map(|it| Some((it.status.machine_id.clone()?, it))).collect();
    by_id.retain(|id, _| machine.annotations().get(CHOICE_ANNOTATION).is_none_or(|chosen| chosen.trim() == id));
    if by_id.len() > 1 {
        let all: Vec<_> = by_id.iter().map(|(id, it)| format!("{id} (deleted {})", it.at)).collect();
        let message = format!("Annotate the Machine with {CHOICE_ANNOTATION}=ID, for one of {}", some_of(&all));
        return Err(Problem::new("AmbiguousRestore", message));
    }
    let (_, chosen) = by_id.pop_first().ok_or_else(|| {
        Problem::new(
            "NothingToRestore",
            "No such guest is set aside for a Machine of this name; unset restore to start afresh",
        )
    })?;
    *status = MachineStatus { conditions: status.conditions.clone(), phase: status.phase, ..chosen.status };
    Ok(())
}
