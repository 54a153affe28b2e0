//! `unfence`.

use std::time::Duration;

use anyhow::{Context, bail};
use drover_api::kvm::hypervisor::{LIBVIRT_CONNECTION, Maintenance};
use drover_api::kvm::recovery::{FENCED, GUESTS_RECOVERED};
use futures::TryStreamExt;
use serde_json::json;

use crate::cluster::{Cluster, follow};
use crate::output::{Format, say};

const PATIENCE: Duration = Duration::from_secs(15);

pub async fn unfence(cluster: &Cluster, host: &str, format: Format) -> anyhow::Result<bool> {
    let mut hypervisor = cluster.hypervisor(host).await?;
    let mut spec = json!({});
    if hypervisor.spec.maintenance == Some(Maintenance::Ha) {
        spec["maintenance"] = "".into();
    }
    if let Some(fence) = hypervisor.fence() {
        // Otherwise it would open by itself on its return, with nobody looking.
        if hypervisor.condition(LIBVIRT_CONNECTION).is_none_or(|connection| connection.status != "True") {
            bail!("{host} has not returned; its agent and libvirt must answer first");
        }
        spec["clearFence"] = fence.id.clone().into();
    }
    hypervisor = cluster.edit(host, &spec).await?;

    let mut versions = follow(&cluster.hypervisors, host);
    let cleared = async {
        while hypervisor.is_in_ha_maintenance() {
            hypervisor = versions.try_next().await?.flatten().context("the Hypervisor was deleted")?;
        }
        anyhow::Ok(())
    };
    let is_clear = tokio::time::timeout(PATIENCE, cleared).await.ok().transpose()?.is_some();
    format.print(&hypervisor, || {
        let trouble = hypervisor
            .condition(GUESTS_RECOVERED)
            .filter(|it| it.status == "Unknown" || it.reason == "Restarting")
            .or(hypervisor.condition(FENCED));
        say(match trouble.filter(|_| !is_clear) {
            Some(trouble) => format!("{host} is still fenced: {}", trouble.message),
            None => format!("{host} is not fenced."),
        });
    })?;
    Ok(is_clear)
}
