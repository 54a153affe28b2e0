//! `drain` and `undrain`.

use std::time::Duration;

use anyhow::{Context, bail};
use drover_api::kvm::eviction::{EVICTING, reason};
use drover_api::kvm::{Eviction, EvictionSpec, Hypervisor};
use drover_api::units;
use futures::{StreamExt, TryStreamExt};
use jiff::SignedDuration;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout};

use crate::cluster::{Cluster, FIRST_ANSWER, NO_ANSWER, follow, instance_labels, patiently};
use crate::output::{self, Format, say};
use crate::plan;
use crate::progress::Progress;

/// A restart of an agent or of libvirt passes sooner than this.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(30);
/// Lets the last moves' results arrive, which come on another watch.
const STRAGGLER_WAIT: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct DrainFlags {
    host: String,
    /// Why, for whoever finds the host closed.
    #[arg(long, default_value = "kubectl drover drain")]
    reason: String,
    /// Show the plan, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// Stop waiting after this long, such as 30m. The drain goes on.
    #[arg(long, value_name = "TIME")]
    timeout: Option<SignedDuration>,
}

/// The same for every run, so that a second `drain` joins the first and `undrain` finds it.
fn eviction_name(host: &str) -> String {
    format!("drain-{host}")
}

pub async fn drain(cluster: &Cluster, flags: DrainFlags, format: Format) -> anyhow::Result<bool> {
    let (host, hypervisor) = (&flags.host, cluster.hypervisor(&flags.host).await?);
    if flags.dry_run {
        return plan::show(cluster, &hypervisor, format).await;
    }
    let start = Instant::now();
    let mut eviction = begin(cluster, &hypervisor, flags.reason).await?;
    let mut progress = Progress::new(format);
    progress.note(&format!("Draining {host}. Ctrl-C only stops watching; `kubectl drover undrain {host}` cancels."));

    let watching = watch(cluster, &mut eviction, &mut progress);
    let timed_out = timeout(flags.timeout.map_or(Duration::MAX, jiff::SignedDuration::unsigned_abs), watching)
        .await
        .ok()
        .transpose()?
        .is_none();
    let moved = progress.completed;
    drop(progress);

    let (is_empty, status) = (eviction.state() == Some(reason::SUCCEEDED), eviction.status.clone().unwrap_or_default());
    format.print(&eviction, || {
        let took = units::duration(Duration::from_millis(start.elapsed().as_millis() as u64 / 100 * 100));
        if is_empty {
            return say(format!(
                "{host} is empty: {moved} moved in {took}. It stays closed until `kubectl drover undrain {host}`."
            ));
        }
        output::blockers(&status.blockers);
        let why = match status.conditions.get(EVICTING) {
            Some(condition) if condition.reason != reason::BLOCKED => condition.message.clone(),
            _ => format!("{} left", status.outstanding_instances.len()),
        };
        let when = if timed_out { " yet" } else { "" };
        say(format!("\n{host} is not empty{when}: {why}. It stays closed, and the drain keeps trying."));
    })?;
    Ok(is_empty)
}

async fn begin(cluster: &Cluster, hypervisor: &Hypervisor, reason: String) -> anyhow::Result<Eviction> {
    let (host, name) = (hypervisor.name_any(), eviction_name(&hypervisor.name_any()));
    let mut eviction = Eviction::new(&name, EvictionSpec { hypervisor: host.clone(), reason, dry_run: false });
    *eviction.labels_mut() = instance_labels(hypervisor);
    match cluster.evictions.create(&PostParams::default(), &eviction).await {
        Err(kube::Error::Api(status)) if status.code == 409 => {
            let existing = cluster.evictions.get(&name).await?;
            if !existing.drains(&host) {
                bail!("Eviction {name} exists, but is being deleted or is not a drain of {host}");
            }
            Ok(existing)
        }
        created => Ok(created?),
    }
}

/// Keeps `eviction` current until the host is empty or nothing more can be done.
async fn watch(cluster: &Cluster, eviction: &mut Eviction, progress: &mut Progress) -> anyhow::Result<()> {
    let from_host = watcher::Config::default().fields(&format!("status.origin={}", eviction.spec.hypervisor));
    let mut migrations = patiently(watcher(cluster.migrations.clone(), from_host).default_backoff().applied_objects());
    let mut versions = follow(&cluster.evictions, &eviction.name_any());
    let mut deadline = Some(Instant::now() + FIRST_ANSWER);
    let mut state = None;
    loop {
        tokio::select! {
            biased;
            Some(migration) = migrations.next() => {
                let migration = migration?;
                if migration.is_active() || migration.eviction() == eviction.metadata.uid.as_deref() {
                    progress.update(&migration);
                }
            }
            version = versions.try_next() => {
                let version = version?.flatten().filter(|version| version.metadata.deletion_timestamp.is_none());
                *eviction = version.context("the drain was cancelled")?;
                if state.as_deref() != eviction.state() {
                    state = eviction.state().map(str::to_owned);
                    deadline = match eviction.state() {
                        Some(reason::RUNNING) => None,
                        Some(reason::SUCCEEDED | reason::BLOCKED | reason::UNKNOWN_HYPERVISOR) => Some(Instant::now() + STRAGGLER_WAIT),
                        _ => Some(Instant::now() + OUTAGE_PATIENCE),
                    };
                }
            }
            Some(()) = futures::future::OptionFuture::from(deadline.map(sleep_until)) => return state.map(drop).context(NO_ANSWER),
        }
    }
}

pub async fn undrain(cluster: &Cluster, host: &str, format: Format) -> anyhow::Result<bool> {
    let (hypervisor, name) = (cluster.hypervisor(host).await?, eviction_name(host));
    if cluster.evictions.get_opt(&name).await?.is_some_and(|ours| ours.closes(host)) {
        cluster.evictions.delete(&name, &DeleteParams::default()).await?;
        let mut versions = follow(&cluster.evictions, &name);
        let gone = async {
            while versions.try_next().await?.flatten().is_some() {}
            anyhow::Ok(())
        };
        timeout(FIRST_ANSWER, gone)
            .await
            .with_context(|| format!("the moves have not ended yet; see `kubectl drover status {host}`"))??;
    }

    let mut others =
        cluster.evictions.list(&ListParams::default().fields(&format!("spec.hypervisor={host}"))).await?.items;
    others.retain(|other| other.closes(host));
    let names: Vec<_> = others.iter().map(ResourceExt::name_any).collect();
    format.print(&json!({"hypervisor": host, "open": others.is_empty(), "closedBy": names}), || {
        if others.is_empty() {
            return say(format!("{host} is open."));
        }
        say(format!("{host} stays closed by Evictions that `kubectl drover drain` did not create:"));
        output::table(["EVICTION", "REASON"], others.iter().map(|other| [other.name_any(), other.spec.reason.clone()]));
        if hypervisor.spec.draining_mode().is_some() {
            say(format!(r#"To end its maintenance: kubectl patch hypervisor {host} --type merge -p '{{"spec":{{"maintenance":""}}}}'"#));
        }
    })?;
    Ok(others.is_empty())
}
