//! Where one EtcdBackup's snapshots are. Every login comes from the tenant's Secret, and never from our own environment.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use drover_api::clusters::EtcdBackup;
use drover_api::clusters::backup::{StorageLocation, StorageType};
use drover_runtime::{Egress, Problem, innermost};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::ResourceExt;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::Certificate;

use crate::context::{Context, Result, Values, invalid};

const PART_TIMEOUT: Duration = Duration::from_mins(2);
/// A page of a listing is the longest.
const MAX_ANSWER_BYTES: usize = 8 << 20;
/// Above the largest retention.
const MAX_LISTED: usize = 110_000;
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ.db";

pub struct Shelf {
    pub store: Arc<dyn ObjectStore>,
    /// It has the object's UID in it, so nothing else that is stored can be taken for ours.
    folder: Path,
}

#[allow(clippy::needless_pass_by_value, reason = "for map_err")]
pub fn failed(error: object_store::Error) -> Problem {
    let mut message = innermost(&error);
    message.truncate(message.floor_char_boundary(500));
    Problem::new("StorageFailed", message)
}

/// Says where to look, which the storage's own words do not.
pub fn locate(mut problem: Problem, location: &StorageLocation) -> Problem {
    if let (Some("StorageFailed"), Some(bucket), Some(secret)) =
        (problem.reason, &location.bucket, &location.secret_ref)
    {
        problem.message = format!("The bucket {bucket}, reached as the Secret {secret} says: {}", problem.message);
    }
    problem
}

#[derive(Clone, Debug)]
struct Guarded(reqwest::Client, Egress);

/// The rest of an error's body may quote the login, or be from a service that the tenant cannot reach itself.
fn error_code(body: &str) -> &str {
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    code.map(|(code, _)| code).filter(|code| code.len() <= 64).unwrap_or_default()
}

#[async_trait]
impl HttpService for Guarded {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let url = request.uri().to_string().parse().map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        self.1.check(&url).map_err(|objection| HttpError::new(HttpErrorKind::Unknown, invalid(objection)))?;
        let (head, body) = self.0.call(request).await?.into_parts();
        let (mut chunks, mut bytes) = (body.bytes_stream(), Vec::new());
        while let Some(chunk) = chunks.try_next().await? {
            bytes.extend(chunk);
            if bytes.len() > MAX_ANSWER_BYTES {
                return Err(HttpError::new(HttpErrorKind::Decode, invalid("The storage's answer is too long")));
            }
        }
        let body = if head.status.is_success() { bytes } else { error_code(&String::from_utf8_lossy(&bytes)).into() };
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

impl HttpConnector for Guarded {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

fn remote(kind: StorageType, bucket: &str, secret: &Values, egress: Egress) -> Result<Box<dyn ObjectStore>> {
    let mut client = egress.client().timeout(PART_TIMEOUT).connect_timeout(Duration::from_secs(10)).http1_only();
    if let Some(pem) = secret.optional("ca.crt") {
        client = client
            .tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes()).map_err(|_| invalid("ca.crt is not PEM"))?);
    }
    let http = Guarded(client.build().map_err(|error| invalid(innermost(&error)))?, egress);
    let retry = RetryConfig { max_retries: 4, retry_timeout: PART_TIMEOUT, ..RetryConfig::default() };
    // The library panics on what cannot be part of a request.
    let plain = |key: &str| match secret.optional(key) {
        Some(text) if !text.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(invalid(format!("{key} holds a blank or an odd character")))
        }
        text => Ok(text),
    };
    let required = |key: &str| plain(key).and_then(|_| secret.get(key));
    let url = |key: &str| {
        let parse = |text: String| {
            text.parse::<reqwest::Url>()
                .ok()
                .filter(|it| it.has_host() && it.as_str().parse::<tonic::transport::Uri>().is_ok())
        };
        plain(key)?
            .map(|text| parse(text).map(String::from).ok_or_else(|| invalid(format!("{key} is not a URL"))))
            .transpose()
    };
    let word = |key: &str, text: String| {
        let is_word = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_word.then_some(text).ok_or_else(|| invalid(format!("{key} must be letters, digits and hyphens")))
    };
    Ok(match kind {
        StorageType::S3 => {
            let mut s3 = AmazonS3Builder::new()
                .with_access_key_id(required("AWS_ACCESS_KEY_ID")?)
                .with_secret_access_key(required("AWS_SECRET_ACCESS_KEY")?)
                .with_region(word("AWS_REGION", plain("AWS_REGION")?.unwrap_or("us-east-1".into()))?);
            s3 = url("AWS_ENDPOINT_URL")?.into_iter().fold(s3, AmazonS3Builder::with_endpoint);
            s3 = plain("AWS_SESSION_TOKEN")?.into_iter().fold(s3, AmazonS3Builder::with_token);
            Box::new(s3.with_bucket_name(bucket).with_retry(retry).with_http_connector(http).build().map_err(failed)?)
        }
        StorageType::Gcs => {
            let gcs = GoogleCloudStorageBuilder::new().with_service_account_key(secret.get("serviceAccount.json")?);
            let gcs =
                url("GCS_ENDPOINT_URL")?.into_iter().fold(gcs, |gcs, url| gcs.with_base_url(url.trim_end_matches('/')));
            // Its own message may quote the key.
            let built = gcs.with_bucket_name(bucket).with_retry(retry).with_http_connector(http).build();
            Box::new(built.map_err(|_| invalid("serviceAccount.json is not a service account's key"))?)
        }
        _ => {
            let account = word("AZURE_STORAGE_ACCOUNT", required("AZURE_STORAGE_ACCOUNT")?)?;
            let azure =
                MicrosoftAzureBuilder::new().with_account(account).with_access_key(required("AZURE_STORAGE_KEY")?);
            let azure = url("AZURE_STORAGE_ENDPOINT")?.into_iter().fold(azure, MicrosoftAzureBuilder::with_endpoint);
            Box::new(
                azure
                    .with_container_name(bucket)
                    .with_retry(retry)
                    .with_http_connector(http)
                    .build()
                    .map_err(failed)?,
            )
        }
    })
}

impl Shelf {
    /// Each `source` has a folder of its own, so that a new and empty etcd never rotates out an older one's backups.
    pub async fn open(context: &Context, backup: &EtcdBackup, source: &str) -> Result<Self> {
        let (place, namespace) = (&backup.spec.storage_location, backup.namespace().unwrap_or_default());
        let prefix = place.path.as_deref().unwrap_or_default().trim().trim_matches('/');
        let own = format!("{}-{}", drover_api::naming::stem(&backup.name_any()), backup.uid().unwrap_or_default());
        let folder = Path::parse(format!("{prefix}/{own}/{source}"))
            .map_err(|_| invalid("path must have no empty part, no . and no .."))?;
        if place.type_ != StorageType::Local {
            let secret = context.secret(&namespace, place.secret_ref.as_deref().unwrap_or_default()).await?;
            let store =
                remote(place.type_, place.bucket.as_deref().unwrap_or_default(), &secret, context.limits.egress)?;
            return Ok(Self { store: store.into(), folder });
        }
        let root = context
            .limits
            .backup_root
            .as_ref()
            .ok_or_else(|| invalid("Local backups need the controller's --backup-root"))?
            .join(namespace);
        let unusable = |error: std::io::Error| Problem::new("StorageFailed", error.to_string());
        let mut own = tokio::fs::DirBuilder::new();
        own.recursive(true).mode(0o700).create(root.join(folder.as_ref())).await.map_err(unusable)?;
        // What an upload leaves when it is killed.
        let mut files = tokio::fs::read_dir(root.join(folder.as_ref())).await.map_err(unusable)?;
        while let Some(file) = files.next_entry().await.map_err(unusable)? {
            if file.file_name().to_string_lossy().contains("Z.db#") {
                tokio::fs::remove_file(file.path()).await.map_err(unusable)?;
            }
        }
        Ok(Self { store: Arc::new(LocalFileSystem::new_with_prefix(root).map_err(failed)?.with_fsync(true)), folder })
    }

    pub fn name(&self, began: Timestamp) -> Path {
        self.folder.clone().join(began.strftime(TIME_FORMAT).to_string())
    }

    /// Ours, oldest first.
    pub async fn list(&self) -> Result<Vec<ObjectMeta>> {
        let mut all: Vec<_> =
            self.store.list(Some(&self.folder)).take(MAX_LISTED).try_collect().await.map_err(failed)?;
        let time = |it: &ObjectMeta| jiff::civil::DateTime::strptime(TIME_FORMAT, it.location.filename()?).ok();
        all.retain(|it| time(it).is_some() && it.location.parts().count() == self.folder.parts().count() + 1);
        all.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(all)
    }

    pub async fn delete(&self, old: &ObjectMeta) -> Result<()> {
        self.store.delete(&old.location).await.map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_code_of_an_error_is_kept() {
        let expired = "<Error><Code>ExpiredToken</Code><Token-0>secret</Token-0></Error>";
        assert_eq!([expired, "secret"].map(error_code), ["ExpiredToken", ""]);
    }
}
