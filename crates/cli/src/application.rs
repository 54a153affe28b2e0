//! `validate`, `apply` and `delete`, for Kraken manifests.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use drover_api::machines::application::ApplicationSpec;
use drover_api::machines::kraken::Problem;
use drover_api::machines::{Application, READY, Reference};
use futures::TryStreamExt;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cluster::{Cluster, follow};
use crate::manifest::{self, Variables};
use crate::output::{Format, say};

/// Kubernetes stores no more in one object.
const MAX_FILE_BYTES: usize = 1 << 20;
/// The reasons of `Ready` that pass without anybody's help.
const PASSING: [&str; 2] = ["Downloading", "Progressing"];

#[derive(clap::Args)]
pub struct ManifestFlags {
    /// A Kraken manifest, or - for standard input.
    #[arg(short, long = "filename", value_name = "FILE")]
    file: PathBuf,
    /// A variable's value. Can be repeated, and overrides --values.
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// A YAML file of variables and their values. Can be repeated.
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct ChangeFlags {
    #[command(flatten)]
    manifest: ManifestFlags,
    /// [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Return at once.
    #[arg(long)]
    no_wait: bool,
    /// Stop waiting after this long, such as 10m. The change goes on.
    #[arg(long, value_name = "TIME")]
    timeout: Option<SignedDuration>,
}

#[derive(clap::Args)]
pub struct ApplyFlags {
    #[command(flatten)]
    change: ChangeFlags,
    /// The MachineProvider. [default: the one called default, or the only one]
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    provider: Option<String>,
    /// Start new Machines from the disks that were set aside when they were deleted.
    #[arg(long)]
    restore: bool,
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let (path, mut text) = (if path == "-" { Path::new("/dev/stdin") } else { path }, String::new());
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_string(&mut text));
    ensure!(read.with_context(|| path.display().to_string())? <= MAX_FILE_BYTES, "{} is over 1 MiB", path.display());
    Ok(text)
}

impl ManifestFlags {
    /// The manifest's text and its variables. Without a cluster, the two that are built in get stand-ins.
    async fn load(&self, cluster: Option<&Cluster>) -> anyhow::Result<(String, Variables)> {
        let (text, mut variables) = (read_text(&self.file)?, Variables::new());
        for file in &self.values {
            let values: Option<Variables> =
                serde_saphyr::from_str(&read_text(file)?).with_context(|| file.display().to_string())?;
            variables.extend(values.unwrap_or_default());
        }
        for setting in &self.set {
            let (name, value) =
                setting.split_once('=').with_context(|| format!("--set {setting} is not NAME=VALUE"))?;
            variables.insert(name.trim().into(), value.into());
        }
        if let Some(name) = cluster.map_or(Some("cluster".into()), |cluster| cluster.name.clone()) {
            variables.entry("clusterName".into()).or_insert(name);
        }
        if text.contains("clusterId") && !variables.contains_key("clusterId") {
            let id = match cluster {
                Some(cluster) => Api::<Namespace>::all(cluster.client.clone()).get("kube-system").await?.uid(),
                None => None,
            };
            variables.insert("clusterId".into(), id.unwrap_or("00000000-0000-4000-8000-000000000000".into()));
        }
        Ok((text, variables))
    }

    async fn read(
        &self,
        cluster: Option<&Cluster>,
        format: Format,
    ) -> anyhow::Result<Option<(String, ApplicationSpec)>> {
        let (text, variables) = self.load(cluster).await?;
        let report = |problems: Vec<Problem>| {
            let lines = || problems.iter().for_each(|problem| say(format!("{}: {problem}", self.file.display())));
            format.print(&json!({"problems": problems}), lines).map(|()| None)
        };
        manifest::read(&text, &variables).map_or_else(report, |read| Ok(Some(read)))
    }
}

impl ChangeFlags {
    fn api(&self, cluster: &Cluster) -> Api<Application> {
        Api::namespaced(cluster.client.clone(), self.namespace.as_deref().unwrap_or(cluster.client.default_namespace()))
    }

    /// Returns whether `until` finished in time.
    async fn wait(&self, until: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<bool> {
        let patience = self.timeout.map_or(Duration::MAX, SignedDuration::unsigned_abs);
        Ok(!self.no_wait && tokio::time::timeout(patience, until).await.ok().transpose()?.is_some())
    }
}

pub async fn validate(flags: &ManifestFlags, format: Format) -> anyhow::Result<bool> {
    let Some((name, spec)) = flags.read(None, format).await? else { return Ok(false) };
    let summary = format!("{name} is valid: {} assets, {} resources.", spec.assets.len(), spec.resources.len());
    format.print(&Application::new(&name, spec), || say(summary)).map(|()| true)
}

pub async fn apply(cluster: &Cluster, flags: ApplyFlags, format: Format) -> anyhow::Result<bool> {
    let Some((name, spec)) = flags.change.manifest.read(Some(cluster), format).await? else { return Ok(false) };
    let api = flags.change.api(cluster);
    let provider_ref =
        match flags.provider.as_deref().map(|it| it.split_once('/').map_or((None, it), |it| (Some(it.0), it.1))) {
            Some((namespace, name)) => Some(Reference { name: name.into(), namespace: namespace.map(str::to_owned) }),
            None => api.get_opt(&name).await?.and_then(|existing| existing.spec.provider_ref),
        };
    let wanted = Application::new(&name, ApplicationSpec { provider_ref, restore: flags.restore, ..spec });
    let mut application =
        api.patch(&name, &PatchParams::apply("kubectl-drover").force(), &Patch::Apply(&wanted)).await?;
    ensure!(
        application.metadata.deletion_timestamp.is_none(),
        "{name} is still being deleted; apply it again afterwards"
    );

    let ready = |it: &Application| it.status.as_ref()?.conditions.current(READY, it.metadata.generation).cloned();
    let (mut versions, mut said) = (follow(&api, &name), String::new());
    let settled = async {
        loop {
            if let Some(ready) = ready(&application) {
                if format == Format::Text && said != ready.message {
                    say(format!("{name}: {}", ready.message));
                    said = ready.message;
                }
                if !PASSING.contains(&&*ready.reason) {
                    return Ok(());
                }
            }
            application = versions.try_next().await?.flatten().context("the Application was deleted")?;
        }
    };
    let is_settled = flags.change.wait(settled).await?;
    format.print(&application, || {
        if !is_settled {
            say(format!("{name} is applied, and not ready yet."));
        }
    })?;
    Ok(flags.change.no_wait || ready(&application).is_some_and(|ready| ready.status == "True"))
}

/// Only the name is read, so a manifest with faults can still be deleted.
pub async fn delete(cluster: &Cluster, flags: ChangeFlags, format: Format) -> anyhow::Result<bool> {
    let (text, variables) = flags.manifest.load(Some(cluster)).await?;
    let (value, _) = manifest::expand(&text, &variables).map_err(|problem| anyhow::anyhow!("{problem}"))?;
    let is_name = |name: &&str| {
        name.starts_with(|it: char| it.is_ascii_alphanumeric())
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
    };
    let Some(name) = value["metadata"]["name"].as_str().filter(is_name) else {
        bail!("metadata.name is {}, which is not a name", value["metadata"]["name"]);
    };
    let api = flags.api(cluster);
    let existed = api.delete_opt(name, &DeleteParams::foreground()).await?.is_some();
    let mut versions = follow(&api, name);
    let gone = async {
        while versions.try_next().await?.flatten().is_some() {}
        Ok(())
    };
    let is_gone = flags.wait(gone).await?;
    format.print(&json!({"application": name, "deleted": is_gone}), || {
        say(match (existed, is_gone) {
            (false, _) => format!("There is no Application {name} in the namespace {}.", api.namespace().unwrap_or_default()),
            (_, true) => format!(
                "{name} is deleted. Any disks that it had are set aside; `kubectl drover apply --restore` brings them back."
            ),
            _ => format!("{name} is being deleted."),
        });
    })?;
    Ok(is_gone || flags.no_wait)
}
