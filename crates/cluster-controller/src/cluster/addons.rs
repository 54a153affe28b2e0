//! The CNI and the add-ons, from ConfigMaps and pinned URLs.

use std::time::Duration;

use drover_api::clusters::KubernetesProvider;
use drover_api::clusters::provider::Manifest;
use drover_runtime::{Egress, Problem, innermost};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::workload::Workload;
use crate::context::{Context, Result, invalid};
use crate::provider::chosen_manifests;

const MAX_MANIFEST_BYTES: usize = 16 << 20;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(1);

/// Each chosen manifest, with its text if that is in a ConfigMap.
pub async fn gather(context: &Context, provider: &KubernetesProvider) -> Result<Vec<(Manifest, Option<String>)>> {
    let (api, mut all) = (
        Api::<ConfigMap>::namespaced(context.runtime.client.clone(), &provider.namespace().unwrap_or_default()),
        Vec::new(),
    );
    for manifest in chosen_manifests(&provider.spec)? {
        let mut text = None;
        if let Some(name) = &manifest.config_map {
            let found = api.get_opt(name).await?.ok_or_else(|| invalid(format!("There is no ConfigMap {name}")))?;
            let values = found.data.iter().flatten().map(|(_, value)| value.trim_start_matches('\u{feff}'));
            text = Some(values.collect::<Vec<_>>().join("\n---\n"));
        }
        all.push((manifest.clone(), text));
    }
    Ok(all)
}

async fn download(manifest: &Manifest, egress: Egress) -> Result<String> {
    let failed = |why: String| Problem::new("DownloadFailed", format!("The manifest {}: {why}", manifest.name));
    let url = manifest.url.as_deref().unwrap_or_default().parse().map_err(|_| failed("its URL is wrong".into()))?;
    egress.check(&url).map_err(failed)?;
    let fetch = async {
        let client = egress.client().redirect(egress.redirects()).timeout(DOWNLOAD_TIMEOUT).build()?;
        let (mut response, mut bytes) = (client.get(url).send().await?.error_for_status()?, Vec::new());
        while let Some(chunk) = response.chunk().await?.filter(|_| bytes.len() <= MAX_MANIFEST_BYTES) {
            bytes.extend(chunk);
        }
        Ok(bytes)
    };
    let bytes = fetch.await.map_err(|error: reqwest::Error| failed(innermost(&error.without_url())))?;
    if !manifest.sha256.as_ref().is_some_and(|wanted| wanted.eq_ignore_ascii_case(&hex::encode(Sha256::digest(&bytes))))
    {
        return Err(failed("it does not have its sha256, or is over 16 MiB".into()));
    }
    String::from_utf8(bytes).map_err(|_| failed("it is not text".into()))
}

pub async fn apply(
    context: &Context,
    workload: &Workload,
    manifests: Vec<(Manifest, Option<String>)>,
    pod_cidr: &str,
    default_class: Option<&String>,
) -> Result<()> {
    let mut unseen = default_class;
    for (manifest, text) in manifests {
        let text = match text {
            Some(text) => text,
            None => download(&manifest, context.limits.egress).await?,
        };
        let unreadable = |why: String| invalid(format!("The manifest {}: {why}", manifest.name));
        // As kubectl reads it, where a file's mode is written 0644.
        let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
        let documents =
            serde_saphyr::from_multiple_with_options::<Value>(&text.replace("${POD_CIDR}", pod_cidr), options);
        for document in documents.map_err(|error| unreadable(error.to_string()))?.into_iter().filter(|it| !it.is_null())
        {
            let mut object: DynamicObject =
                serde_json::from_value(document).map_err(|error| unreadable(error.to_string()))?;
            if object.types.as_ref().is_some_and(|it| it.kind == "StorageClass")
                && object.metadata.name.as_ref() == default_class
            {
                unseen = None;
                object.annotations_mut().insert("storageclass.kubernetes.io/is-default-class".into(), "true".into());
            }
            workload.apply(&object).await.map_err(|problem| Problem {
                message: format!("{} of {}: {problem}", object.name_any(), manifest.name),
                ..problem
            })?;
        }
    }
    unseen
        .map_or(Ok(()), |name| Err(invalid(format!("No manifest has the StorageClass {name} that defaultClass names"))))
}
