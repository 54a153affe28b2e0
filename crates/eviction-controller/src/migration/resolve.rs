//! The first step of a move: which guest, from where, to where.

use std::sync::Arc;

use drover_api::kvm::migration::{MigrationType, Operation};
use drover_api::kvm::{Migration, MigrationStatus};
use drover_fleet::placement::Traveller;
use drover_fleet::{AgentError, HostView};
use drover_rpc::v1::{Blocker, Instance};
use kube::ResourceExt;

use super::{PATIENCE, age, by_nova, end, in_progress};
use crate::context::Context;
use crate::error::Error;
use crate::eviction::preflight::Preflight;

enum Setback {
    Final(Blocker),
    ForNow(AgentError),
}

impl From<AgentError> for Setback {
    fn from(error: AgentError) -> Self {
        Self::ForNow(error)
    }
}

fn refuse<T>(reason: &str, message: String) -> Result<T, Setback> {
    Err(Setback::Final(Blocker::new(reason, message)))
}

pub async fn resolve(context: &Context, migration: &Migration, status: &mut MigrationStatus) -> Result<(), Error> {
    if let Some(cloud) = &context.cloud
        && let Some(found) = by_nova::find(context, cloud, migration).await?
    {
        let prepared = match found {
            Ok(server) => by_nova::prepare(context, migration, &server, status).await?,
            Err(why) => Err(why),
        };
        if prepared.is_err() {
            end(context, status, prepared, None);
        }
        return Ok(());
    }
    match choose(context, migration, status).await {
        Ok(destination) => {
            (status.destination, status.operation) = (Some(destination), Some(Operation::Preparing));
            in_progress(status);
        }
        Err(Setback::Final(why)) => end(context, status, Err(why), None),
        Err(Setback::ForNow(error)) if age(migration) > PATIENCE => {
            end(context, status, Err(Blocker::new("HostUnavailable", error.to_string())), None);
        }
        Err(Setback::ForNow(error)) => return Err(error.into()),
    }
    Ok(())
}

async fn choose(context: &Context, migration: &Migration, status: &mut MigrationStatus) -> Result<String, Setback> {
    let (view, guest) = find(context, migration)?;
    (status.instance_id, status.instance_name, status.origin) =
        (Some(guest.id.clone()), Some(guest.name.clone()), Some(view.name.clone()));
    status.type_ = Some(if guest.is_active() { MigrationType::Live } else { MigrationType::Offline });

    if let Some(rival) = rival(context, &guest.id) {
        return refuse("AlreadyMoving", format!("Migration {rival} is moving {}", guest.name));
    }
    match &migration.spec.destination {
        Some(destination) if *destination == view.name => {
            return refuse("AlreadyThere", format!("{} is on {destination}", guest.name));
        }
        // Its drain has placed it, and the destination has the last word anyway.
        Some(destination) if migration.eviction().is_some() => return Ok(destination.clone()),
        Some(destination) if context.hypervisors.get(destination).is_some() => {
            _ = context.fleet.live_view(destination)?;
        }
        _ => {}
    }
    let mut preflight = Preflight::to(migration.spec.destination.clone());
    preflight.refresh(context, &view, &[&guest]).await?;
    let placed = preflight.place(context, &view.name, &[Traveller { instance: &guest, failed_at: Vec::new() }]).pop();
    let destination = placed.unwrap_or_else(|| Err(Blocker::default())).map_err(Setback::Final)?;
    context.sources.admit(&view.name, &guest, destination.disk_bytes);
    Ok(destination.host)
}

/// The Migration that is moving a guest already. Two that get past this together are told apart by the source.
pub fn rival(context: &Context, guest: &str) -> Option<String> {
    let is_rival =
        |it: &Migration| it.is_active() && it.operation() != Operation::Pending && it.instance() == Some(guest);
    context.migrations.filter(is_rival).first().map(|rival| rival.name_any())
}

/// The one libvirt domain that a Migration names, if there is one.
pub fn domain(context: &Context, migration: &Migration) -> Option<Instance> {
    find(context, migration).ok().map(|(_, guest)| guest)
}

fn find(context: &Context, migration: &Migration) -> Result<(Arc<HostView>, Instance), Setback> {
    let wanted = migration.spec.instance.as_deref().unwrap_or_default();
    let views = match migration.origin() {
        Some(origin) => vec![context.fleet.live_view(origin)?],
        None => context.fleet.views(),
    };
    let is_wanted = |guest: &&Instance| guest.name == wanted || guest.id.eq_ignore_ascii_case(wanted);
    let mut found: Vec<_> =
        views.iter().flat_map(|view| view.instances.iter().filter(is_wanted).map(move |guest| (view, guest))).collect();
    found.sort_by_key(|(view, _)| &view.name);
    match found[..] {
        [(view, guest)] => Ok((context.fleet.live_view(&view.name)?, guest.clone())),
        [] => match views.iter().find_map(|view| view.fault()) {
            Some(fault) => Err(AgentError::Unavailable(format!("no guest {wanted} was found, but {fault}")).into()),
            None => refuse(
                "GuestNotFound",
                format!("no guest has the name or UUID {wanted}; `kubectl drover status HOST` lists them"),
            ),
        },
        [(_, first), ..] => {
            let hosts: Vec<_> = found.iter().map(|(view, guest)| format!("{} ({})", view.name, guest.id)).collect();
            if found.iter().all(|(_, guest)| guest.id == first.id) {
                refuse("AlreadyMoving", format!("{wanted} is in another move, or defined twice: {}", hosts.join(", ")))
            } else {
                refuse("AmbiguousName", format!("there is a {wanted} on {}; give its UUID", hosts.join(" and on ")))
            }
        }
    }
}
