//! The MachineClass reconciler.

use drover_api::condition::Finding;
use drover_api::machines::{MachineClass, READY, RESOURCE_READY, ReadyStatus};
use drover_runtime::{Next, Problem, Reconciler};
use kube::ResourceExt;

use crate::context::{Context, Result};

pub async fn run(context: &Context) {
    context.runtime.reconcile(&Classes, &context.classes, futures::stream::pending()).await;
}

/// A class that was disabled still serves the Machines that have it.
pub fn require_usable(class: &MachineClass, is_in_use: bool) -> Result<()> {
    if class.spec.gpu.is_some() {
        Err(Problem::new(
            "Unsupported",
            format!("The MachineClass {} has a GPU, which is not supported", class.name_any()),
        ))
    } else if !class.spec.enabled && !is_in_use {
        Err(Problem::new("Disabled", format!("The MachineClass {} is not enabled", class.name_any())))
    } else {
        Ok(())
    }
}

struct Classes;

impl Reconciler for Classes {
    type Object = MachineClass;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY, "Disabled"];
    const ANNOUNCES_ROUTINE: bool = false;

    async fn reconcile(&self, class: &MachineClass, status: &mut ReadyStatus) -> Result<Next> {
        let ready = Finding::yes(RESOURCE_READY, "Machines can use it");
        status.conditions.set(READY, require_usable(class, false).map_or_else(Finding::from, |()| ready));
        Ok(Next::OnChange)
    }
}
