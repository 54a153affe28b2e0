//! A host's power, through its BMC. Only a system that reports the host's own UUID is believed or touched.

use std::sync::Arc;
use std::time::Duration;

use drover_api::kvm::Hypervisor;
use drover_runtime::metrics::Metrics;
use drover_runtime::{innermost, secret_value};
use reqwest::{Certificate, Client, Method, Url, redirect};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::Context;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const SYSTEMS: &str = "/redfish/v1/Systems";
const MAX_SYSTEMS: usize = 64;

type Result<T> = std::result::Result<T, String>;

pub struct Redfish {
    client: Client,
    address: Url,
    username: String,
    password: String,
    uuid: Uuid,
    metrics: Arc<Metrics>,
}

/// Firmware disagrees on the byte order of a UUID's first three fields.
fn is_same_system(reported: &Value, wanted: Uuid) -> bool {
    let reported = reported.as_str().and_then(|text| text.parse::<Uuid>().ok());
    reported.is_some_and(|it| it == wanted || Uuid::from_bytes_le(it.into_bytes()) == wanted)
}

impl Redfish {
    pub fn of(context: &Context, hypervisor: &Hypervisor) -> Result<Self> {
        let bmc = hypervisor.spec.bmc.as_ref().ok_or("There is no spec.bmc")?;
        let uuid =
            bmc.system_uuid.as_ref().or(hypervisor.status.as_ref().and_then(|status| status.system_uuid.as_ref()));
        let uuid =
            uuid.and_then(|uuid| uuid.parse().ok()).ok_or("The host's UUID is not known; set spec.bmc.systemUUID")?;
        let place = format!("{}/{}", context.runtime.namespace, bmc.secret);
        let secret = context.secrets.get(&bmc.secret).ok_or(format!("There is no Secret {place}"))?;
        let text = |key| {
            let bytes = secret_value(&secret, key).ok_or(format!("The Secret {place} has no {key}"))?;
            // `echo` and editors add a line ending, which no BMC's password has.
            Ok::<_, String>(String::from_utf8_lossy(bytes).trim_end_matches(['\r', '\n']).to_owned())
        };
        let mut client = Client::builder().timeout(CALL_TIMEOUT).redirect(redirect::Policy::none()).no_proxy();
        if let Some(pem) = secret_value(&secret, "ca.crt") {
            let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
            client = client.tls_certs_only(roots.ok_or(format!("The ca.crt of {place} holds no PEM certificate"))?);
        }
        Ok(Self {
            client: client
                .tls_danger_accept_invalid_certs(bmc.insecure_skip_verify)
                .build()
                .map_err(|it| innermost(&it))?,
            address: bmc.address.parse().map_err(|error| format!("spec.bmc.address: {error}"))?,
            username: text("username")?,
            password: text("password")?,
            uuid,
            metrics: context.runtime.metrics.clone(),
        })
    }

    /// Takes only a path, so that no link of the BMC's can lead the password elsewhere.
    async fn call(&self, path: &str, body: Option<Value>) -> Result<Value> {
        let (mut url, method) = (self.address.clone(), if body.is_some() { Method::POST } else { Method::GET });
        url.set_path(path);
        let mut request = self.client.request(method.clone(), url).basic_auth(&self.username, Some(&self.password));
        if let Some(body) = &body {
            request = request.json(body);
        }
        let start = Instant::now();
        let response = request.send().await;
        let result = response.as_ref().map_or("unreachable".into(), |response| response.status().as_str().to_owned());
        self.metrics.record_call("redfish", method.as_str(), &result, start.elapsed());
        let response = response.map_err(|error| format!("Cannot reach the BMC: {}", innermost(&error)))?;
        match response.status() {
            status if !status.is_success() => Err(format!("The BMC answered {method} {path} with {status}")),
            _ if body.is_some() => Ok(Value::Null),
            _ => response.json().await.map_err(|_| format!("The BMC's answer for {path} is not JSON")),
        }
    }

    /// The system's path and description.
    async fn system(&self) -> Result<(String, Value)> {
        let mut paths = vec![self.address.path().to_owned()];
        if !self.address.path().trim_end_matches('/').contains("/Systems/") {
            let all = self.call(SYSTEMS, None).await?;
            let members = all["Members"].as_array().into_iter().flatten().take(MAX_SYSTEMS);
            paths = members.filter_map(|member| member["@odata.id"].as_str()).map(str::to_owned).collect();
        }
        let mut reported = Value::Null;
        for path in paths {
            let mut system = self.call(&path, None).await?;
            if is_same_system(&system["UUID"], self.uuid) {
                return Ok((path, system));
            }
            reported = system["UUID"].take();
        }
        Err(format!("The BMC is of the system {reported}, and this host is {}; check spec.bmc", self.uuid))
    }

    pub async fn is_off(&self) -> Result<bool> {
        Ok(self.system().await?.1["PowerState"] == "Off")
    }

    /// Returns once the BMC says that it is off. That it took the order is not enough.
    pub async fn power_off(&self) -> Result<()> {
        let (path, mut system) = self.system().await?;
        if system["PowerState"] != "Off" {
            let usual = format!("{}/Actions/ComputerSystem.Reset", path.trim_end_matches('/'));
            let target = system["Actions"]["#ComputerSystem.Reset"]["target"].as_str().unwrap_or(&usual);
            self.call(target, Some(json!({"ResetType": "ForceOff"}))).await?;
        }
        let deadline = Instant::now() + POWER_OFF_TIMEOUT;
        while system["PowerState"] != "Off" {
            if Instant::now() > deadline {
                return Err(format!("The BMC took the order, but the power is still {}", system["PowerState"]));
            }
            sleep(POLL_INTERVAL).await;
            system = self.call(&path, None).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_is_known_in_either_byte_order_and_never_without_a_uuid() {
        let ours = "00112233-4455-6677-8899-aabbccddeeff".parse().unwrap();
        let reports = [
            json!("00112233-4455-6677-8899-AABBCCDDEEFF"),
            json!("33221100-5544-7766-8899-aabbccddeeff"),
            json!(Uuid::nil().to_string()),
            Value::Null,
        ];
        assert_eq!(reports.map(|reported| is_same_system(&reported, ours)), [true, true, false, false]);
    }
}
