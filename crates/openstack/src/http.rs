//! One HTTP exchange, with deadlines, a size limit, and the operator's limits on where it may go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_egress::{Egress, innermost};
use reqwest::header::HeaderMap;
use reqwest::{Certificate, Client, Method, Url};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{Cloud, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Keystone gains nothing from more.
const CALLS_AT_ONCE: usize = 8;
/// Some 30,000 users.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
const MAX_MESSAGE_BYTES: usize = 500;

type Observer = dyn Fn(&str, &str, Duration) + Send + Sync;

/// What the program that uses a session decides for it.
#[derive(Clone)]
pub struct Policy {
    pub egress: Egress,
    /// Is told each call's method, result and duration.
    pub observer: Arc<Observer>,
}

pub(crate) struct Http {
    client: Client,
    policy: Policy,
    slots: Semaphore,
}

pub(crate) struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    /// Null unless it is JSON.
    pub body: Value,
}

impl Http {
    pub fn new(cloud: &Cloud, policy: Policy) -> Result<Self> {
        let mut builder = policy
            .egress
            .client()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(CALL_TIMEOUT)
            .tls_danger_accept_invalid_certs(!cloud.verify);
        if let Some(pem) = &cloud.ca {
            let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
            builder =
                builder.tls_certs_only(roots.ok_or(Error::Configuration("cacert holds no PEM certificate".into()))?);
        }
        let client = builder.build().map_err(|error| Error::Configuration(innermost(&error)))?;
        Ok(Self { client, policy, slots: Semaphore::new(CALLS_AT_ONCE) })
    }

    pub async fn send(&self, method: Method, url: &Url, headers: HeaderMap, body: Option<&Value>) -> Result<Answer> {
        self.policy.egress.check(url).map_err(Error::Configuration)?;
        let mut request = self.client.request(method.clone(), url.clone()).headers(headers);
        if let Some(body) = body {
            request = request.json(body);
        }
        let exchange = async {
            let mut response = request.send().await?;
            let mut bytes = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                bytes.extend(chunk);
                if bytes.len() > MAX_RESPONSE_BYTES {
                    return Ok(Answer { status: 413, headers: HeaderMap::new(), body: Value::Null });
                }
            }
            let (status, body) = (response.status().as_u16(), serde_json::from_slice(&bytes).unwrap_or_default());
            Ok::<_, reqwest::Error>(Answer { status, headers: response.headers().clone(), body })
        };

        let _slot = self.slots.acquire().await;
        let start = Instant::now();
        let answer = exchange.await;
        let result = answer.as_ref().map_or_else(|_| "unreachable".into(), |answer| answer.status.to_string());
        (self.policy.observer)(method.as_str(), &result, start.elapsed());
        let origin = url.origin().ascii_serialization();
        answer.map_err(|error| {
            let cause = innermost(&error);
            let cure = if cause.contains("UnknownIssuer") { "; put its CA under the Secret's key cacert" } else { "" };
            Error::Unreachable(format!("cannot reach {origin}: {cause}{cure}"))
        })
    }
}

impl Answer {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The service's own words, less any secret from the request that they repeat.
    pub fn complaint(&self, request: Option<&Value>) -> String {
        // Keystone puts them under "error", Nova under the fault's name, and Placement in a list.
        let mut parts = self.body.as_object().into_iter().flat_map(|body| body.values());
        let words = parts.find_map(|part| part["message"].as_str().or(part[0]["detail"].as_str()));
        let mut words = words.unwrap_or("the answer was not one of OpenStack's, or was over 16 MiB").to_owned();
        request.inspect(|request| redact(request, &mut words));
        words.truncate(words.floor_char_boundary(MAX_MESSAGE_BYTES));
        words
    }
}

fn redact(request: &Value, words: &mut String) {
    for (key, value) in request.as_object().into_iter().flatten() {
        match value.as_str() {
            Some(secret) if ["password", "secret"].contains(&key.as_str()) && !secret.is_empty() => {
                *words = words.replace(secret, "***");
            }
            _ => redact(value, words),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_complaint_never_repeats_a_secret() {
        let body = json!({"error": {"message": "'hunter2' is too weak for bob"}});
        let request = json!({"user": {"name": "bob", "password": "hunter2"}});
        let answer = Answer { status: 400, headers: HeaderMap::new(), body };
        assert_eq!(answer.complaint(Some(&request)), "'***' is too weak for bob");
    }
}
