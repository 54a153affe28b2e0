//! Migrations with an empty spec, which record moves that someone else began. They never touch the move.

use std::collections::{HashMap, HashSet};

use drover_api::kvm::migration::{MigrationType, ORIGIN_ANNOTATION, Operation};
use drover_api::kvm::{Migration, MigrationSpec, MigrationStatus};
use drover_api::naming;
use drover_rpc::v1::{Blocker, Departure};
use drover_runtime::{Failure, Next};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use tracing::warn;

use super::{PROGRESS_INTERVAL, end, in_progress, statistics};
use crate::context::Context;

/// The source agent's ID for the move.
const DEPARTURE_ANNOTATION: &str = "kvm.c5c3.io/departure";

/// Creates one record for each such move. A record that is deleted stays deleted.
pub async fn run(context: &Context) {
    let mut recorded = HashMap::<String, HashSet<String>>::new();
    let mut changes = context.fleet.changes();
    while let Some(change) = changes.next().await {
        let mut known = recorded.remove(&change.host).unwrap_or_default();
        let Some(view) = context.fleet.view(&change.host) else { continue };
        known.retain(|id| view.departures.contains_key(id));
        for departure in view.departures.values().filter(|departure| departure.destination.is_empty()) {
            let is_ours = || !context.migrations.filter(|it| crate::nova::is_job_of(it, departure)).is_empty();
            if !known.contains(&departure.id) && (is_ours() || create(context, &view.name, departure).await) {
                known.insert(departure.id.clone());
            }
        }
        recorded.extend((!known.is_empty()).then_some((change.host, known)));
    }
}

async fn create(context: &Context, origin: &str, departure: &Departure) -> bool {
    let suffix = naming::stem(departure.id.split('-').next().unwrap_or_default());
    let mut record =
        Migration::new(&format!("{}-{suffix}", naming::stem(&departure.instance_name)), MigrationSpec::default());
    *record.labels_mut() = context.runtime.scope.child_labels();
    *record.annotations_mut() =
        [(ORIGIN_ANNOTATION.into(), origin.into()), (DEPARTURE_ANNOTATION.into(), departure.id.clone())].into();
    match context.migrations.create(&record).await {
        Err(error) if error.reason().is_some() => {
            warn!(%error, guest = departure.instance_name, "cannot record a move");
            false
        }
        _ => true,
    }
}

/// An empty Migration that we did not create is someone else's record, and is left as it is.
pub fn update(context: &Context, record: &Migration, status: &mut MigrationStatus) -> Next {
    let Some((id, origin)) = record.annotations().get(DEPARTURE_ANNOTATION).zip(record.origin()) else {
        return Next::OnChange;
    };
    let view = context.fleet.live_view(origin).ok();
    if view.is_none() && context.hypervisors.get(origin).is_some() {
        return Next::OnChange;
    }
    let departure = view.as_ref().and_then(|view| view.departures.get(id));
    if let Some(departure) = departure {
        (status.instance_id, status.instance_name) =
            (Some(departure.instance_id.clone()), Some(departure.instance_name.clone()));
        (status.origin, status.type_, status.operation) =
            (Some(origin.into()), Some(MigrationType::Live), Some(Operation::Running));
        status.started = Timestamp::from_second(departure.started_unix_ms / 1000).ok().map(Time);
        let has_guest = |host: &&std::sync::Arc<drover_fleet::HostView>| {
            host.name != origin
                && host.instance(&departure.instance_id).is_some_and(drover_rpc::v1::Instance::is_active)
        };
        status.destination = status
            .destination
            .take()
            .or_else(|| context.fleet.views().iter().find(has_guest).map(|host| host.name.clone()));
    }
    match departure {
        Some(departure) if !departure.ended => {
            statistics::copy_now_and_then(departure, status);
            in_progress(status);
            return Next::After(PROGRESS_INTERVAL);
        }
        Some(departure) => {
            statistics::copy(departure, status);
            let failed =
                Blocker::new("LibvirtError", "it failed or was aborted; whoever began it has libvirt's reason");
            end(context, status, if departure.completed { Ok(()) } else { Err(failed) }, Some(departure));
        }
        None => end(
            context,
            status,
            Err(Blocker::new("Interrupted", "the agent lost sight of the move, so its result is not known")),
            None,
        ),
    }
    Next::OnChange
}
