//! Cleans up after moves that the agents still hold and no Migration answers for, such as one deleted by force.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use drover_api::kvm::Migration;
use drover_fleet::AgentError;
use futures::future::join_all;
use kube::ResourceExt;
use tracing::{info, warn};

use super::CANCELLED;
use super::conclude::Move;
use crate::context::Context;

const INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(context: &Context) {
    let mut suspects = HashSet::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let found = find(context);
        // Only on a second sighting, because a view may be a moment behind a move that has just ended.
        let confirmed = found.values().filter(|orphan| suspects.contains(&orphan.id));
        join_all(confirmed.map(async |orphan| {
            if let Err(error) = clean_up(context, orphan).await {
                warn!(id = orphan.id, %error, "cannot clean up an orphaned move");
            }
        }))
        .await;
        suspects = found.into_keys().collect();
    }
}

fn find(context: &Context) -> HashMap<String, Move> {
    let mut held = HashMap::new();
    for view in context.fleet.views().iter().filter(|view| view.fault().is_none()) {
        let mut add = |id: &String, instance_id: &String, origin: &String, destination: &String| {
            held.insert(
                id.clone(),
                Move {
                    id: id.clone(),
                    instance_id: instance_id.clone(),
                    origin: origin.clone(),
                    destination: destination.clone(),
                },
            );
        };
        for (reservation, guest) in view.reservations.values().filter_map(|held| Some((held, held.instance.as_ref()?)))
        {
            add(&reservation.id, &guest.id, &reservation.origin, &view.name);
        }
        for departure in view.departures.values().filter(|departure| !departure.destination.is_empty()) {
            add(&departure.id, &departure.instance_id, &view.name, &departure.destination);
        }
    }
    for migration in context.migrations.filter(Migration::is_active) {
        held.remove(&migration.uid().unwrap_or_default());
    }
    held
}

async fn clean_up(context: &Context, orphan: &Move) -> Result<(), AgentError> {
    let departure = orphan.departure(context).await?;
    if departure.as_ref().is_some_and(|departure| !departure.ended) {
        return context
            .fleet
            .agent(&orphan.origin)?
            .abort(&orphan.id, CANCELLED, "its Migration no longer exists")
            .await;
    }
    let conclusion = orphan.conclude(context, departure.as_ref()).await?;
    info!(id = orphan.id, guest = orphan.instance_id, ?conclusion, "looked at an orphaned move");
    Ok(())
}
