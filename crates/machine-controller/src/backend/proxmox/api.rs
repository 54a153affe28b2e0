//! Proxmox's HTTP API: the login, its errors, and its tasks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_api::machines::MachineProvider;
use drover_runtime::metrics::Metrics;
use drover_runtime::{Egress, Problem, innermost, secret_value};
use k8s_openapi::api::core::v1::Secret;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::multipart::{Form, Part};
use reqwest::{Certificate, Client, Method, RequestBuilder, Url};
use serde_json::Value;

use crate::blueprint::invalid;
use crate::context::Result;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CALLS_AT_ONCE: usize = 8;
/// Some 50,000 VMs.
const MAX_ANSWER_BYTES: usize = 32 << 20;
/// Proxmox's own figures in it are as old as this.
const LIST_KEPT: Duration = Duration::from_secs(10);

pub type Params = Vec<(String, String)>;

pub fn params<const N: usize>(pairs: [(&str, &dyn ToString); N]) -> Params {
    pairs.iter().map(|(name, value)| ((*name).into(), value.to_string())).collect()
}

pub struct Api {
    client: Client,
    base: Url,
    metrics: Arc<Metrics>,
    slots: tokio::sync::Semaphore,
    resources: tokio::sync::Mutex<Option<(Instant, Arc<Vec<Value>>)>>,
}

fn unavailable(error: &reqwest::Error) -> Problem {
    Problem::new("ProviderUnavailable", format!("Cannot reach Proxmox: {}", innermost(error)))
}

impl Api {
    pub fn new(provider: &MachineProvider, secret: &Secret, egress: Egress, metrics: Arc<Metrics>) -> Result<Self> {
        let endpoint = provider.spec.endpoint.as_ref().ok_or_else(|| invalid("The provider needs an endpoint"))?;
        let base = endpoint
            .url
            .trim_end_matches('/')
            .trim_end_matches("/api2/json")
            .parse()
            .map_err(|_| invalid("endpoint.url is not a URL"))?;
        egress.check(&base).map_err(invalid)?;
        let text = |key| secret_value(secret, key).map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned());
        let token = text("tokenID")
            .zip(text("secret"))
            .and_then(|(id, secret)| HeaderValue::try_from(format!("PVEAPIToken={id}={secret}")).ok());
        let mut token =
            token.ok_or_else(|| invalid("The provider's Secret needs tokenID, as USER@REALM!NAME, and secret"))?;
        token.set_sensitive(true);

        let mut client =
            egress.client().timeout(CALL_TIMEOUT).default_headers([(AUTHORIZATION, token)].into_iter().collect());
        if let Some(pem) = &endpoint.ca_bundle {
            let roots = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|roots| !roots.is_empty());
            client = client.tls_certs_only(roots.ok_or_else(|| invalid("endpoint.caBundle holds no PEM certificate"))?);
        }
        let client = client
            .tls_danger_accept_invalid_certs(endpoint.insecure_skip_verify)
            .build()
            .map_err(|it| invalid(innermost(&it)))?;
        Ok(Self {
            client,
            base,
            metrics,
            slots: tokio::sync::Semaphore::new(CALLS_AT_ONCE),
            resources: tokio::sync::Mutex::default(),
        })
    }

    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.base.clone();
        _ = url
            .path_segments_mut()
            .map(|mut segments| _ = segments.pop_if_empty().extend(["api2", "json"]).extend(path));
        url
    }

    async fn send(&self, method: &Method, request: RequestBuilder) -> Result<Value> {
        let (_slot, start) = (self.slots.acquire().await, Instant::now());
        let response = request.send().await;
        let result = response.as_ref().map_or("unreachable".into(), |response| response.status().as_str().to_owned());
        self.metrics.record_call("proxmox", method.as_str(), &result, start.elapsed());
        let (mut response, mut bytes) = (response.map_err(|error| unavailable(&error))?, Vec::new());
        while let Some(chunk) =
            response.chunk().await.map_err(|error| unavailable(&error))?.filter(|_| bytes.len() < MAX_ANSWER_BYTES)
        {
            bytes.extend(chunk);
        }
        let (status, mut body) = (response.status(), serde_json::from_slice::<Value>(&bytes).unwrap_or_default());
        if status.is_success() && body.get("data").is_some() {
            return Ok(body["data"].take());
        }
        // Proxmox puts its words in the status line, and only newer ones repeat them in the body.
        let phrase = response
            .extensions()
            .get::<hyper::ext::ReasonPhrase>()
            .map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
        let mut words = body["message"]
            .as_str()
            .map(str::to_owned)
            .or(phrase)
            .unwrap_or_else(|| status.to_string())
            .trim()
            .to_owned();
        for (name, complaint) in body["errors"].as_object().into_iter().flatten() {
            words = format!("{words} {name}: {}", complaint.as_str().unwrap_or_default().trim());
        }
        words.truncate(words.floor_char_boundary(500));
        Err(Problem::new(
            if matches!(status.as_u16(), 400..=501) { "ProviderRefused" } else { "ProviderUnavailable" },
            format!("Proxmox: {words}"),
        ))
    }

    pub async fn call(&self, method: Method, path: &[&str], params: &Params) -> Result<Value> {
        let mut url = self.url(path);
        let has_body = [Method::POST, Method::PUT].contains(&method);
        if !has_body && !params.is_empty() {
            url.query_pairs_mut().extend_pairs(params);
        }
        let request = self.client.request(method.clone(), url);
        self.send(&method, if has_body { request.form(params) } else { request }).await
    }

    pub async fn get(&self, path: &[&str]) -> Result<Value> {
        self.call(Method::GET, path, &Params::new()).await
    }

    /// Proxmox reads the parts in this order.
    pub async fn upload(&self, node: &str, storage: &str, name: &str, bytes: Vec<u8>) -> Result<Value> {
        let file = Part::bytes(bytes)
            .file_name(name.to_owned())
            .mime_str("application/octet-stream")
            .map_err(|it| unavailable(&it))?;
        let request = self.client.post(self.url(&["nodes", node, "storage", storage, "upload"]));
        self.send(&Method::POST, request.multipart(Form::new().text("content", "import").part("filename", file))).await
    }

    /// Every node and guest. All of a provider's Machines share one answer, unless they need a `fresh` one.
    pub async fn resources(&self, fresh: bool) -> Result<Arc<Vec<Value>>> {
        let (called, mut last) = (Instant::now(), self.resources.lock().await);
        if let Some((_, all)) =
            last.as_ref().filter(|(asked, _)| *asked >= called || (!fresh && asked.elapsed() < LIST_KEPT))
        {
            return Ok(all.clone());
        }
        let asked = Instant::now();
        let Value::Array(all) = self.get(&["cluster", "resources"]).await? else {
            return Err(Problem::new("ProviderUnavailable", "Proxmox's list of resources is not a list"));
        };
        Ok(last.insert((asked, all.into())).1.clone())
    }

    /// The list has only what the token may see, but this knows every ID.
    pub async fn is_free(&self, id: &str) -> Result<bool> {
        match self.call(Method::GET, &["cluster", "nextid"], &params([("vmid", &id)])).await {
            Err(problem) if problem.message.contains("already exists") => Ok(false),
            free => free.map(|_| true),
        }
    }

    /// `None` while it runs, and then whether it went well. A task's ID has its node in it.
    pub async fn outcome(&self, task: &str) -> Result<Option<Result<()>>> {
        let status = self.get(&["nodes", task.split(':').nth(1).unwrap_or_default(), "tasks", task, "status"]).await?;
        Ok(status["exitstatus"].as_str().map(|end| match end {
            _ if end == "OK" || end.starts_with("WARNINGS") => Ok(()),
            _ => Err(Problem::new(
                "TaskFailed",
                format!("Proxmox's task {} failed: {end}", status["type"].as_str().unwrap_or_default()),
            )),
        }))
    }
}
