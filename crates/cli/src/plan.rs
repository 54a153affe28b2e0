//! `drain --dry-run` and `check`. Both ask the controller, through an Eviction that lasts only as long as the question.

use anyhow::{Context, anyhow};
use drover_api::kvm::eviction::{Blocker, EVICTING, reason};
use drover_api::kvm::{Eviction, EvictionSpec, Hypervisor};
use drover_api::naming;
use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};
use serde::Serialize;
use tokio::time::timeout;

use crate::cluster::{Cluster, FIRST_ANSWER, NO_ANSWER, follow, instance_labels};
use crate::output::{self, Format, or_dash, say};

const CHECKS_AT_ONCE: usize = 8;

async fn dry_run(cluster: &Cluster, hypervisor: &Hypervisor) -> anyhow::Result<Eviction> {
    let host = hypervisor.name_any();
    let mut question = Eviction::new(
        "",
        EvictionSpec { hypervisor: host.clone(), reason: "kubectl drover check".into(), dry_run: true },
    );
    (question.metadata.name, question.metadata.generate_name) = (None, Some(format!("check-{}-", naming::stem(&host))));
    *question.labels_mut() = instance_labels(hypervisor);
    let name = cluster.evictions.create(&PostParams::default(), &question).await?.name_any();

    let mut answers = follow(&cluster.evictions, &name)
        .try_filter(|version| std::future::ready(version.as_ref().is_none_or(|version| version.state().is_some())));
    let answer = tokio::select! {
        answer = timeout(FIRST_ANSWER, answers.try_next()) => answer.context(NO_ANSWER),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    cluster.evictions.delete(&name, &DeleteParams::default()).await?;
    answer??.flatten().context("the dry run was deleted")
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Verdict {
    hypervisor: String,
    drainable: bool,
    instances: usize,
    predicted_duration: Option<String>,
    message: String,
    blockers: Vec<Blocker>,
}

impl Verdict {
    fn of(answer: &Eviction) -> Self {
        let status = answer.status.clone().unwrap_or_default();
        Self {
            hypervisor: answer.spec.hypervisor.clone(),
            drainable: answer.state() == Some(reason::DRY_RUN) && status.blockers.is_empty(),
            instances: status.outstanding_instances.len(),
            predicted_duration: status.predicted_duration,
            message: status.conditions.get(EVICTING).map_or_default(|condition| condition.message.clone()),
            blockers: status.blockers,
        }
    }
}

pub async fn show(cluster: &Cluster, hypervisor: &Hypervisor, format: Format) -> anyhow::Result<bool> {
    let answer = dry_run(cluster, hypervisor).await?;
    let verdict = Verdict::of(&answer);
    format.print(&answer, || {
        let moves = answer.status.iter().flat_map(|status| status.plan.clone());
        let rows = moves.map(|planned| {
            [
                planned.instance,
                planned.destination.unwrap_or_else(|| "Nova's choice".into()),
                planned.memory,
                or_dash(planned.disk),
                or_dash(planned.predicted_duration),
            ]
        });
        output::table(["GUEST", "DESTINATION", "MEMORY", "DISK TO COPY", "TIME"], rows);
        output::blockers(&verdict.blockers);
        say(format!("\n{}. Nothing was changed.", verdict.message));
    })?;
    Ok(verdict.drainable)
}

pub async fn check(cluster: &Cluster, hypervisors: &[Hypervisor], format: Format) -> anyhow::Result<bool> {
    // After an error nothing more is started, but those under way get to delete their Evictions.
    let failed = std::cell::Cell::new(false);
    let ask = async |hypervisor| {
        dry_run(cluster, hypervisor).await.inspect_err(|_| failed.set(true)).map(|answer| Verdict::of(&answer))
    };
    let unasked = stream::iter(hypervisors).take_while(|_| std::future::ready(!failed.get()));
    let verdicts: Vec<_> = unasked.map(ask).buffered(CHECKS_AT_ONCE).collect().await;
    let verdicts = verdicts.into_iter().collect::<anyhow::Result<Vec<_>>>()?;

    format.print(&verdicts, || {
        let row = |verdict: &Verdict| {
            let answer = match verdict.blockers.len() {
                _ if verdict.drainable => "yes".into(),
                0 => format!("no: {}", verdict.message),
                blocked => format!("no: {blocked} blocked"),
            };
            [
                verdict.hypervisor.clone(),
                verdict.instances.to_string(),
                or_dash(verdict.predicted_duration.as_ref()),
                answer,
            ]
        };
        output::table(["HOST", "GUESTS", "TIME", "DRAINABLE"], verdicts.iter().map(row));
        let on_host = |verdict: &Verdict| {
            let qualified = |blocker: &Blocker| Blocker {
                instance: format!("{}/{}", verdict.hypervisor, blocker.instance),
                ..blocker.clone()
            };
            verdict.blockers.iter().map(qualified).collect::<Vec<_>>()
        };
        output::blockers(&verdicts.iter().flat_map(on_host).collect::<Vec<_>>());
    })?;
    Ok(verdicts.iter().all(|verdict| verdict.drainable))
}
