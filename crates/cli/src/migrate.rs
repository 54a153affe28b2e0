//! `migrate`.

use anyhow::Context;
use drover_api::kvm::migration::{Operation, SUCCEEDED};
use drover_api::kvm::{Migration, MigrationSpec};
use drover_api::naming::{self, MANAGED_BY, MANAGED_BY_LABEL};
use futures::TryStreamExt;
use kube::ResourceExt;
use kube::api::{ListParams, PostParams};
use tokio::time::timeout;

use crate::cluster::{Cluster, FIRST_ANSWER, NO_ANSWER, follow, instance_labels};
use crate::output::{Format, or_dash, say};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct MigrateFlags {
    /// The guest's name or UUID.
    guest: String,
    /// The host to move it to. [default: the one with most free memory that can take it]
    #[arg(long, value_name = "HOST")]
    to: Option<String>,
}

pub async fn migrate(
    cluster: &Cluster,
    MigrateFlags { guest, to }: MigrateFlags,
    format: Format,
) -> anyhow::Result<bool> {
    // Any host of the guest's installation will do, to learn which controllers should get the Migration.
    let neighbour = match &to {
        Some(host) => Some(cluster.hypervisor(host).await?),
        None => cluster.hypervisors.list(&ListParams::default()).await?.into_iter().find(|host| {
            host.status
                .iter()
                .flat_map(|status| &status.instances)
                .any(|instance| instance.name == guest || instance.id == guest)
        }),
    };
    let mut migration = Migration::new("", MigrationSpec { instance: Some(guest.clone()), destination: to });
    (migration.metadata.name, migration.metadata.generate_name) = (None, Some(format!("{}-", naming::stem(&guest))));
    *migration.labels_mut() = neighbour.as_ref().map_or_default(instance_labels);
    migration.labels_mut().insert(MANAGED_BY_LABEL.into(), MANAGED_BY.into());
    migration = cluster.migrations.create(&PostParams::default(), &migration).await?;

    let name = migration.name_any();
    let mut progress = Progress::new(format);
    progress.note(&format!("Ctrl-C only stops watching; `kubectl delete migration {name}` aborts."));
    let mut versions = follow(&cluster.migrations, &name);
    let mut trouble = None;
    while !migration.operation().is_final() {
        let next = if migration.status.is_some() {
            versions.try_next().await
        } else {
            timeout(FIRST_ANSWER, versions.try_next()).await.context(NO_ANSWER)?
        };
        migration = next?.flatten().context("the Migration was deleted")?;
        progress.update(&migration);
        let waiting = migration.status.as_ref().and_then(|status| status.conditions.get(SUCCEEDED));
        if let Some(waiting) = waiting.filter(|waiting| waiting.status == "Unknown" && waiting.reason != "InProgress")
            && trouble.replace(waiting.reason.clone()).as_ref() != Some(&waiting.reason)
        {
            progress.note(&format!("waiting: {}", waiting.message));
        }
    }
    drop(progress);
    format.print(&migration, || {
        // A move of a guest that was found has had its line already.
        if let Some(status) = migration.status.as_ref().filter(|status| status.instance_name.is_none()) {
            say(format!("failed: {}", or_dash(status.err_msg.as_ref())));
        }
    })?;
    Ok(migration.operation() == Operation::Completed)
}
