//! Tells each host which images to have: those of every Machine that a drain could bring to it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use drover_api::machines::application::Asset;
use drover_api::machines::{Application, Image, MachineProvider, READY};
use drover_fleet::HostView;
use drover_rpc::v1::{self, Download};
use drover_runtime::{Problem, key};
use futures::future::join_all;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use tracing::warn;

use super::{Libvirt, guest};
use crate::backend::Backend;
use crate::blueprint::default_storage;
use crate::context::Result;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// Each round looks at every Machine, so it rests for this many times as long as that took.
const REST_FACTOR: u32 = 10;

/// `None` once the host has it, and otherwise how far it has come.
pub fn progress(view: &HostView, image: &v1::Image) -> Result<Option<String>> {
    // The rest of a URL may be a signature.
    let what = format!(
        "{} to {}",
        image.url.split('?').next().and_then(|it| it.rsplit('/').next()).unwrap_or_default(),
        view.name
    );
    match view.downloads.get(&image.path()) {
        Some(Download { ready: true, .. }) => Ok(None),
        Some(Download { error, .. }) if !error.is_empty() => {
            Err(Problem::new("DownloadFailed", format!("Cannot download {what}: {error}")))
        }
        Some(Download { received_bytes, total_bytes: total @ 1.., .. }) => Ok(Some(format!(
            "Downloading {what}: {}% of {} MiB",
            received_bytes.saturating_mul(100) / total,
            total >> 20
        ))),
        Some(Download { received_bytes: received @ 1.., .. }) => {
            Ok(Some(format!("Downloading {what}: {} MiB", received >> 20)))
        }
        _ => Ok(Some(format!("Downloading {what}"))),
    }
}

fn is_invalid(application: &Application) -> bool {
    application
        .status
        .as_ref()
        .is_none_or(|status| status.conditions.reason(READY) == Some("Invalid") && status.ready_machines == 0)
}

impl Libvirt<'_> {
    fn assets(&self, application: &Application, provider: &MachineProvider) -> Result<Vec<v1::Image>> {
        let folder = default_storage(&self.complete(provider))?;
        let image =
            |it: &Asset| Image { url: it.url.trim().into(), sha256: it.sha256.as_ref().map(|it| it.to_lowercase()) };
        Ok(application.spec.assets.iter().map(|asset| guest::image(&folder, &image(asset))).collect())
    }

    /// `None` once each asset is on some host.
    pub fn assets_progress(&self, application: &Application, provider: &MachineProvider) -> Result<Option<String>> {
        let views: Vec<_> =
            self.hosts_of(provider).iter().filter_map(|host| self.fleet.live_view(&host.name_any()).ok()).collect();
        for image in self.assets(application, provider)? {
            let best = views.iter().map(|view| progress(view, &image)).min_by_key(|it| (it.is_err(), it != &Ok(None)));
            if let Some(news) = best.unwrap_or(Ok(Some("Waiting for one of the provider's hosts".into())))? {
                return Ok(Some(news));
            }
        }
        Ok(None)
    }

    /// By host, and then by path.
    fn wanted_images(&self) -> HashMap<String, BTreeMap<String, v1::Image>> {
        let mut by_provider = HashMap::<String, Vec<v1::Image>>::new();
        let mut add = |provider: &String, image: v1::Image| {
            let images = by_provider.entry(provider.clone()).or_default();
            images.extend((!images.contains(&image)).then_some(image));
        };
        for status in self.context.machines.all().iter().filter_map(|machine| machine.status.as_ref()) {
            for (provider, disk) in status
                .provider
                .iter()
                .flat_map(|it| status.resolved.iter().flat_map(|it| &it.disks).map(move |disk| (it, disk)))
            {
                disk.image.iter().for_each(|image| add(provider, guest::image(&disk.storage, image)));
            }
        }
        for application in self.context.applications.all().into_iter().filter(|it| !is_invalid(it)) {
            if let Ok(provider) = self
                .context
                .find_provider(&application.namespace().unwrap_or_default(), application.spec.provider_ref.as_ref())
            {
                self.assets(&application, &provider)
                    .into_iter()
                    .flatten()
                    .for_each(|image| add(&key(&*provider), image));
            }
        }
        let mut by_host = HashMap::<_, BTreeMap<_, _>>::new();
        for (provider, images) in by_provider {
            let images: Vec<_> = images.into_iter().map(|image| (image.path(), image)).collect();
            for host in self
                .context
                .providers
                .get(&provider)
                .filter(|it| self.is_ours(it))
                .iter()
                .flat_map(|it| self.reach_of(it))
            {
                by_host.entry(host.name_any()).or_default().extend(images.clone());
            }
        }
        by_host
    }

    pub(super) async fn keep_images(&self) {
        let changes = stream::select_all([
            self.context.machines.changes().map(drop).boxed(),
            self.context.applications.changes().map(drop).boxed(),
            self.context.providers.changes().map(drop).boxed(),
            self.fleet.changes().filter_map(async |change| change.is_structural.then_some(())).boxed(),
            stream::repeat(()).then(|()| tokio::time::sleep(CALL_TIMEOUT)).boxed(),
        ]);
        let round = async |_| {
            let (start, mut wanted) = (std::time::Instant::now(), self.wanted_images());
            let rest = start.elapsed() * REST_FACTOR;
            let calls = self.fleet.views().into_iter().filter_map(|view| {
                let images = wanted.remove(&view.name).unwrap_or_default();
                let agent = self.fleet.agent(&view.name).ok().filter(|_| !images.keys().eq(view.downloads.keys()))?;
                Some(async move {
                    if let Ok(Err(error)) =
                        tokio::time::timeout(CALL_TIMEOUT, agent.keep_images(images.into_values().collect())).await
                    {
                        warn!(%error, "cannot tell a host its images; will retry");
                    }
                })
            });
            join_all(calls).await;
            tokio::time::sleep(rest).await;
        };
        changes.ready_chunks(4096).for_each(round).await;
    }
}
