//! `status`.

use drover_api::kvm::eviction::EVICTING;
use drover_api::kvm::hypervisor::READY;
use drover_api::kvm::migration::SUCCEEDED;
use drover_api::kvm::recovery::FENCED;
use drover_api::kvm::update::OPERATING_SYSTEM_UPDATE;
use drover_api::kvm::{Eviction, Hypervisor, Migration};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::json;

use crate::cluster::Cluster;
use crate::output::{self, Format, or_dash, say};
use crate::progress::activity;

pub async fn show(cluster: &Cluster, host: Option<&str>, format: Format) -> anyhow::Result<()> {
    let all = ListParams::default();
    let hypervisors = async {
        match host {
            Some(host) => Ok(vec![cluster.hypervisor(host).await?]),
            None => anyhow::Ok(cluster.hypervisors.list(&all).await?.items),
        }
    };
    let (hypervisors, evictions, migrations) =
        tokio::join!(hypervisors, cluster.evictions.list(&all), cluster.migrations.list(&all));
    let (hypervisors, mut evictions, mut migrations) = (hypervisors?, evictions?.items, migrations?.items);
    evictions.retain(|eviction| !eviction.spec.dry_run && host.is_none_or(|host| eviction.closes(host)));
    migrations.retain(|migration| {
        migration.origin().is_some()
            && !migration.operation().is_final()
            && (host.is_none() || [migration.origin(), migration.destination()].contains(&host))
    });

    format.print(&json!({"hypervisors": hypervisors, "evictions": evictions, "migrations": migrations}), || {
        if hypervisors.is_empty() {
            say("There are no Hypervisors. Label a Node node-role.kubernetes.io/hypervisor to add one.");
        }
        output::table(["HOST", "STATE", "GUESTS", "MEMORY", "CPUS", "DETAIL"], hypervisors.iter().map(host_row));
        let guests = hypervisors
            .iter()
            .filter(|_| host.is_some())
            .flat_map(|host| &host.status)
            .flat_map(|status| &status.instances);
        section(
            ["GUEST", "UUID", "ACTIVE"],
            guests.map(|guest| [guest.name.clone(), guest.id.clone(), guest.active.to_string()]).collect(),
        );
        let casualties = hypervisors.iter().flat_map(|host| host.fence().into_iter().flat_map(|fence| &fence.guests));
        section(
            ["GUEST OF A FENCED HOST", "STATE", "DETAIL"],
            casualties.map(|guest| [guest.name.clone(), format!("{:?}", guest.state), guest.message.clone()]).collect(),
        );
        section(["EVICTION", "HOST", "STATE", "REASON", "DETAIL"], evictions.iter().map(eviction_row).collect());
        section(["MIGRATION", "FROM", "TO", "DETAIL"], migrations.iter().map(migration_row).collect());
        output::blockers(evictions.iter().flat_map(|eviction| &eviction.status).flat_map(|status| &status.blockers));
    })
}

fn section<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) {
    if !rows.is_empty() {
        say("");
        output::table(header, rows);
    }
}

fn host_row(hypervisor: &Hypervisor) -> [String; 6] {
    let status = hypervisor.status.clone().unwrap_or_default();
    let (ready, has) = (status.conditions.get(READY), status.capabilities.as_ref());
    let gib = has
        .and_then(|has| drover_api::units::bytes(&has.memory))
        .map(|bytes| format!("{:.0} GiB", bytes as f64 / f64::from(1 << 30)));
    [
        hypervisor.name_any(),
        or_dash(ready.map(|ready| &ready.reason)),
        or_dash(status.num_instances),
        or_dash(gib),
        or_dash(has.map(|has| &has.cpus)),
        status
            .conditions
            .get(FENCED)
            .or(ready.filter(|ready| ready.status != "True"))
            .or(status.conditions.get(OPERATING_SYSTEM_UPDATE).filter(|update| update.status != "True"))
            .map_or_default(|it| match &*it.type_ {
                OPERATING_SYSTEM_UPDATE => format!("Update {}: {}", it.reason.to_lowercase(), it.message),
                _ => it.message.clone(),
            }),
    ]
}

fn eviction_row(eviction: &Eviction) -> [String; 5] {
    let detail =
        eviction.status.as_ref().and_then(|status| status.conditions.get(EVICTING)).map(|evicting| &evicting.message);
    [
        eviction.name_any(),
        eviction.spec.hypervisor.clone(),
        or_dash(eviction.state()),
        eviction.spec.reason.clone(),
        or_dash(detail),
    ]
}

fn migration_row(migration: &Migration) -> [String; 4] {
    let status = migration.status.clone().unwrap_or_default();
    let trouble = status.conditions.get(SUCCEEDED).filter(|condition| condition.reason != "InProgress");
    let detail = trouble.map_or_else(|| activity(&status), |trouble| trouble.message.clone());
    [migration.name_any(), or_dash(migration.origin()), or_dash(migration.destination()), detail]
}
