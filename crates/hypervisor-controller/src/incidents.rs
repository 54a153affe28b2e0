//! Guests' crashes, watchdogs and I/O errors, as Events on their Hypervisor and as a metric.

use std::collections::HashMap;

use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_rpc::v1::Incident;
use drover_runtime::Runtime;
use drover_runtime::metrics::Labels;
use kube::runtime::events::{Event, EventType};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

/// An agent's word becomes a label, so only these are taken.
const KINDS: [&str; 3] = ["GuestCrashed", "GuestWatchdog", "GuestIOError"];

pub struct Incidents {
    counts: Family<Labels, Counter>,
    /// By host. The status has it too, for our successor, but a write of that can lose a race.
    announced: Mutex<HashMap<String, i64>>,
}

impl Incidents {
    pub fn new(runtime: &Runtime) -> Self {
        let counts = Family::<Labels, Counter>::default();
        runtime.metrics.register("guest_incidents", "Guests' crashes, watchdogs and I/O errors", &counts);
        // So that the first one shows as an increase.
        for kind in KINDS {
            _ = counts.get_or_create(&vec![("kind", kind.into())]);
        }
        Self { counts, announced: Mutex::default() }
    }

    pub fn announce(
        &self,
        runtime: &Runtime,
        hypervisor: &Hypervisor,
        all: &[Incident],
        status: &mut HypervisorStatus,
    ) {
        let Some(newest) = all.last().map(|incident| incident.unix_ms) else { return };
        let known = self.announced.lock().insert(hypervisor.name_any(), newest).or(status.last_incident);
        status.last_incident = Some(newest);
        for incident in all.iter().filter(|it| Some(it.unix_ms) > known && KINDS.contains(&&*it.kind)) {
            let Incident { instance_name, instance_id, kind, detail, .. } = incident;
            self.counts.get_or_create(&vec![("kind", kind.clone())]).inc();
            let note = Some(format!("{instance_name} ({instance_id}) {detail}"));
            let event = Event {
                type_: EventType::Warning,
                reason: kind.clone(),
                note,
                action: "Observe".into(),
                secondary: None,
            };
            runtime.publish(event, hypervisor.object_ref(&()));
        }
    }
}
