//! The VMs of deleted Machines. The name makes one easy to find, and only its description proves what it is.

use drover_api::machines::MachineStatus;
use jiff::Timestamp;
use reqwest::Method;

use super::api::{Api, params};
use super::config::{Config, SET_ASIDE_NAME};
use crate::backend::Deleted;
use crate::context::Result;

/// Those that are stopped and were set aside before this time, each with its Machine's key.
async fn list(api: &Api, fresh: bool, before: Timestamp) -> Result<Vec<(String, Deleted)>> {
    let mut all = Vec::new();
    for listed in api.resources(fresh).await?.iter().filter(|it| it["type"] == "qemu" && it["status"] == "stopped") {
        let named = listed["name"].as_str().and_then(|name| name.strip_prefix(SET_ASIDE_NAME)?.parse::<i64>().ok());
        let (Some(node), Some(id), true) =
            (listed["node"].as_str(), super::id_of(listed), named.is_some_and(|it| it <= before.as_second()))
        else {
            continue;
        };
        let config = Config(api.get(&["nodes", node, "qemu", &id, "config"]).await?);
        if let Some((machine, guest, at)) = config.set_aside(&id).filter(|(.., at)| *at <= before) {
            let status = MachineStatus {
                machine_id: Some(guest.into()),
                provider_id: Some(id),
                host: Some(node.into()),
                created: true,
                disk_bytes: config.disk_bytes(),
                ..MachineStatus::default()
            };
            all.push((machine.into(), Deleted { at, status }));
        }
    }
    Ok(all)
}

pub async fn find(api: &Api, machine: &str) -> Result<Vec<Deleted>> {
    Ok(list(api, true, Timestamp::MAX).await?.into_iter().filter(|it| it.0 == machine).map(|it| it.1).collect())
}

pub async fn purge(api: &Api, before: Timestamp) -> Result<()> {
    for (_, Deleted { status, .. }) in list(api, false, before).await? {
        let [node, id] = [&status.host, &status.provider_id].map(|it| it.as_deref().unwrap_or_default());
        api.call(Method::DELETE, &["nodes", node, "qemu", id], &params([("purge", &1)])).await?;
    }
    Ok(())
}
