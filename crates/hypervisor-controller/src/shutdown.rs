//! A reboot that was begun on the host waits, behind logind's inhibitor, for a drain.

use drover_api::condition::Finding;
use drover_api::kvm::eviction::reason::SUCCEEDED;
use drover_api::kvm::update::{SHUTDOWN_DELAYED, Shutdown, step};
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_fleet::{Contact, HostView};
use drover_rpc::v1::Instance;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::Context;
use crate::error::Result;
use crate::evictions::{self, Purpose};

/// What a gigabit link carries in a minute, with a fifth to spare for memory that is sent twice.
const BYTES_A_MINUTE: u64 = 6 << 30;

pub fn describe(hypervisor: &Hypervisor, view: &HostView, status: &mut HypervisorStatus) {
    let is_going = view.system.shutting_down;
    match (&view.contact, &status.shutdown) {
        (Contact::Live, _) if !is_going => status.shutdown = None,
        // The time to come back is counted from the end of the drain, which is when the agent falls silent.
        (Contact::Live, None) => status.shutdown = Some(Shutdown { down_since: None }),
        (Contact::Lost(_), Some(Shutdown { down_since: None })) => {
            status.shutdown = Some(Shutdown { down_since: Some(Time(jiff::Timestamp::now())) });
        }
        _ => {}
    }
    if view.fault().is_none() {
        status.conditions.set(SHUTDOWN_DELAYED, protection(hypervisor, view));
    }
}

fn protection(hypervisor: &Hypervisor, view: &HostView) -> Finding {
    let memory: u64 = view.instances.iter().filter(|guest| guest.is_active()).map(Instance::memory_bytes).sum();
    let (needed, limit) = (memory.div_ceil(BYTES_A_MINUTE) * 60, view.system.max_shutdown_delay_ms / 1000);
    if !hypervisor.spec.evacuate_on_reboot {
        Finding::no("Disabled", "evacuateOnReboot is off")
    } else if !view.system.logind_error.is_empty() {
        Finding::no("LogindUnreachable", format!("A reboot would stop the guests: {}", view.system.logind_error))
    } else if limit < needed.max(60) {
        let needed = needed.max(60);
        let cure = format!("set InhibitDelayMaxSec={needed} or more in logind.conf");
        Finding::no("LimitTooShort", format!("logind waits {limit} s, and a drain at 1 Gbit/s may take longer; {cure}"))
    } else {
        Finding::yes("Inhibited", format!("A reboot waits up to {limit} s for a drain"))
    }
}

/// A drain that is blocked keeps the inhibitor too, so that a person has until logind's limit to cure that.
pub async fn keep(context: &Context, hypervisor: &Hypervisor, view: &HostView) -> Result<()> {
    let is_wanted = hypervisor.spec.evacuate_on_reboot && hypervisor.update_step() != Some(step::REBOOTING);
    let is_going = hypervisor.status.as_ref().is_some_and(|status| status.shutdown.is_some());
    let reason = (is_wanted && is_going).then(|| "The host is shutting down".into());
    let drain = evictions::keep(context, hypervisor, Purpose::Shutdown, reason).await?;
    let delay = is_wanted && drain.is_none_or(|drain| drain.state() != Some(SUCCEEDED));
    if view.contact == Contact::Live && view.system.delays_shutdown != delay {
        context.fleet.agent(&view.name)?.delay_shutdown(delay).await?;
    }
    Ok(())
}
