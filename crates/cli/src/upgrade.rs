//! `upgrade`. It edits the Hypervisors' specs, and follows their status.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use drover_api::kvm::Hypervisor;
use drover_api::kvm::update::{OPERATING_SYSTEM_UPDATE, step};
use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};

use crate::cluster::{Cluster, FIRST_ANSWER, patiently};
use crate::output::{self, Format, or_dash, say};
use crate::plan;

const EDITS_AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct UpgradeFlags {
    /// The hosts. [default: all]
    hosts: Vec<String>,
    /// Choose the hosts by a label selector.
    #[arg(short = 'l', long, conflicts_with = "hosts")]
    selector: Option<String>,
    /// Install this version, and reboot into it.
    #[arg(long, value_name = "VERSION", groups = ["action", "start"])]
    to: Option<String>,
    /// With --to: only install it.
    #[arg(long, requires = "to")]
    no_reboot: bool,
    /// Reboot each host once, and install nothing.
    #[arg(long, groups = ["action", "start"])]
    reboot: bool,
    /// Begin on no more hosts.
    #[arg(long, group = "action")]
    pause: bool,
    /// Go on after a pause, and try failed and skipped hosts again.
    #[arg(long, group = "action")]
    resume: bool,
    /// Drop the request, and reopen the hosts that it closed.
    #[arg(long, group = "action")]
    cancel: bool,
    /// List the blockers, and change nothing.
    #[arg(long, requires = "start")]
    dry_run: bool,
    /// Do not follow the roll.
    #[arg(long)]
    no_wait: bool,
}

impl UpgradeFlags {
    fn edit(&self, hypervisor: &Hypervisor, now: &str) -> Option<Value> {
        let mut spec = json!({"updatePaused": self.pause});
        if self.cancel {
            (spec["version"], spec["rebootRequest"], spec["reboot"]) = (Value::Null, Value::Null, false.into());
        } else if let Some(version) = &self.to {
            (spec["version"], spec["reboot"]) = (version.as_str().into(), (!self.no_reboot).into());
        } else if self.reboot {
            spec["rebootRequest"] = now.into();
        } else if self.resume && matches!(hypervisor.update_step(), Some(step::FAILED | step::BLOCKED)) {
            spec["updateRetry"] = now.into();
        } else if !self.pause && !self.resume {
            return None;
        }
        Some(spec)
    }
}

pub async fn upgrade(cluster: &Cluster, flags: UpgradeFlags, format: Format) -> anyhow::Result<bool> {
    let mut hosts = cluster.select(&flags.hosts, flags.selector.as_deref()).await?;
    ensure!(!hosts.is_empty(), "no Hypervisor matches");
    let is_text = format == Format::Text;
    let has_it = |host: &Hypervisor| running(host).is_some_and(|version| flags.to.as_ref() == Some(version));
    let reboots = flags.reboot || (flags.to.is_some() && !flags.no_reboot);
    if flags.dry_run || (is_text && reboots) {
        let due: Vec<_> = hosts.iter().filter(|host| !has_it(host)).cloned().collect();
        let (drained, abrupt): (Vec<_>, Vec<_>) = due.into_iter().partition(|host| host.spec.evacuate_on_reboot);
        let is_clear = plan::check(cluster, &drained, format).await?;
        for host in abrupt.iter().filter(|_| is_text) {
            say(format!("{} has evacuateOnReboot off, so its reboot stops its guests.", host.name_any()));
        }
        if flags.dry_run {
            return Ok(is_clear);
        }
    }

    let now = jiff::Timestamp::now().to_string();
    let edit = async |host: Hypervisor| match flags.edit(&host, &now) {
        Some(spec) => cluster.edit(&host.name_any(), &spec).await,
        None => Ok(host),
    };
    // The roll begins with the first edit, so that one goes to the host whose turn it should be.
    hosts.sort_by(|a, b| (has_it(a), a.place_in_a_roll()).cmp(&(has_it(b), b.place_in_a_roll())));
    let others = hosts.split_off(1);
    let edited = stream::iter(hosts).then(&edit).chain(stream::iter(others).map(&edit).buffer_unordered(EDITS_AT_ONCE));
    let mut hosts: BTreeMap<_, _> = edited.map_ok(|host| (host.name_any(), host)).try_collect().await?;
    if is_text && reboots {
        say("\nStarted. A host that cannot be drained is skipped. Ctrl-C only stops watching.");
    } else if is_text && (flags.pause || flags.cancel) {
        say(format!("{}. A host that is already rebooting goes on.", if flags.pause { "Paused" } else { "Cancelled" }));
    }
    if !flags.no_wait {
        follow(cluster, &mut hosts, is_text).await?;
    }
    format.print(&hosts.values().collect::<Vec<_>>(), || {
        let row = |host: &Hypervisor| {
            let detail = host.condition(OPERATING_SYSTEM_UPDATE).map(|it| &it.message);
            [host.name_any(), or_dash(running(host)), or_dash(host.update_step()), or_dash(detail)]
        };
        if !flags.no_wait {
            say("");
            output::table(["HOST", "VERSION", "UPDATE", "DETAIL"], hosts.values().map(row));
        }
    })?;
    let is_done = |host: &Hypervisor| matches!(host.update_step(), None | Some(step::COMPLETED | step::INSTALLED));
    Ok(flags.no_wait || flags.pause || hosts.values().all(is_done))
}

fn running(host: &Hypervisor) -> Option<&String> {
    host.status.as_ref()?.operating_system.as_ref().map(|os| &os.version)
}

/// Whether the controller has seen the spec as it is.
fn is_current(host: &Hypervisor) -> bool {
    match host.condition(OPERATING_SYSTEM_UPDATE) {
        Some(condition) => condition.observed_generation == host.metadata.generation,
        None => host.missing_version().is_none() && !host.awaits_reboot(),
    }
}

/// Whether nothing more happens without a person, or before a skipped host's next try.
fn is_at_rest(hosts: &BTreeMap<String, Hypervisor>, has_failure: bool) -> bool {
    let any = |steps: &[&str]| hosts.values().any(|host| host.update_step().is_some_and(|it| steps.contains(&it)));
    let is_halted = has_failure && any(&[step::HALTED]);
    hosts.values().all(is_current) && !any(&step::UNDER_WAY) && (is_halted || !any(&step::IN_LINE))
}

async fn follow(cluster: &Cluster, hosts: &mut BTreeMap<String, Hypervisor>, is_text: bool) -> anyhow::Result<()> {
    let mut events = patiently(watcher(cluster.hypervisors.clone(), watcher::Config::default()).default_backoff());
    // A failure halts the roll also if that host is not one of ours.
    let (mut said, mut failed) = (BTreeMap::new(), BTreeSet::new());
    while !is_at_rest(hosts, !failed.is_empty()) {
        let patience = if hosts.values().any(is_current) { std::time::Duration::MAX } else { FIRST_ANSWER };
        let event = tokio::time::timeout(patience, events.try_next()).await;
        let event = event.context("the hypervisor controller has not answered; is it running?")??;
        if let Some(watcher::Event::Apply(host) | watcher::Event::InitApply(host)) = &event {
            failed.remove(&host.name_any());
            failed.extend((host.update_step() == Some(step::FAILED) && is_current(host)).then(|| host.name_any()));
        }
        match event {
            Some(watcher::Event::Apply(host) | watcher::Event::InitApply(host))
                if hosts.contains_key(&host.name_any()) =>
            {
                let news = host
                    .condition(OPERATING_SYSTEM_UPDATE)
                    .filter(|it| is_text && is_current(&host) && it.reason != step::QUEUED);
                if let Some(line) = news.map(|it| format!("{}: {}: {}", host.name_any(), it.reason, it.message))
                    && said.insert(host.name_any(), line.clone()).as_ref() != Some(&line)
                {
                    say(line);
                }
                hosts.insert(host.name_any(), host);
            }
            Some(watcher::Event::Delete(host)) => _ = hosts.remove(&host.name_any()),
            _ => {}
        }
    }
    Ok(())
}
