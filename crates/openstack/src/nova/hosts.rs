//! Compute services, hypervisors and aggregates.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Nova;
use crate::session::field;
use crate::{Error, Method, Result};

/// A cell that is down lists its services with a host and nothing else.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ComputeService {
    pub id: Option<String>,
    pub host: String,
    pub status: String,
    pub state: String,
    pub disabled_reason: Option<String>,
    pub forced_down: bool,
    /// In UTC, though it does not say so.
    pub updated_at: Option<String>,
}

impl ComputeService {
    /// The reason with which Nova registers a host under `enable_new_services = false`.
    pub const NEW: &str = "New compute service disabled due to config option.";

    pub fn require_cell(&self) -> Result<&Self> {
        self.id.as_ref().map(|_| self).ok_or_else(|| Error::Unreachable(format!("the cell of {} is down", self.host)))
    }

    pub fn is_enabled(&self) -> bool {
        self.status == "enabled"
    }

    pub fn last_heard(&self) -> Option<jiff::Timestamp> {
        format!("{}Z", self.updated_at.as_ref()?).parse().ok()
    }

    pub fn is_down(&self) -> bool {
        self.state == "down"
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Aggregate {
    pub id: u64,
    pub name: String,
    #[serde(default)]
    pub hosts: Vec<String>,
    #[serde(default)]
    pub metadata: BTreeMap<String, String>,
}

impl Nova {
    /// All of them, or those of exactly this `host`.
    pub async fn compute_services(&self, host: Option<&str>) -> Result<Vec<ComputeService>> {
        let query: Vec<_> = host.map(|host| ("host", host)).into_iter().chain([("binary", "nova-compute")]).collect();
        self.read(&["os-services"], &query, "services").await
    }

    /// Disables it for a reason, or enables it.
    pub async fn set_disabled(&self, service: &str, reason: Option<&str>) -> Result<ComputeService> {
        let disabled = |reason| json!({"status": "disabled", "disabled_reason": reason});
        let body = reason.map_or(json!({"status": "enabled"}), disabled);
        field(&self.api().call(Method::PUT, &["os-services", service], &[], Some(&body)).await?, "service")
    }

    /// Nova evacuates only from a service that is down, and takes a minute to notice by itself.
    pub async fn set_forced_down(&self, service: &str, is_down: bool) -> Result<()> {
        let body = json!({"forced_down": is_down});
        self.api().call(Method::PUT, &["os-services", service], &[], Some(&body)).await.map(drop)
    }

    /// Refused with 409 while the host has servers. It also leaves its aggregates.
    pub async fn delete_service(&self, service: &str) -> Result<()> {
        self.api().delete(&["os-services", service]).await
    }

    /// The ID of the service's hypervisor, once it has reported one.
    pub async fn hypervisor_of(&self, service: &ComputeService) -> Result<Option<String>> {
        // The pattern matches substrings, so it only narrows the list.
        let query = [("hypervisor_hostname_pattern", service.host.split('.').next().unwrap_or_default())];
        let found: Vec<Value> = match self.read(&["os-hypervisors", "detail"], &query, "hypervisors").await {
            Err(error) if error.is(404) => Vec::new(),
            found => found?,
        };
        let ours = found.iter().find(|hypervisor| hypervisor["service"]["id"].as_str() == service.id.as_deref());
        ours.map(|hypervisor| field(hypervisor, "id")).transpose()
    }

    pub async fn aggregates(&self) -> Result<Vec<Aggregate>> {
        self.read(&["os-aggregates"], &[], "aggregates").await
    }

    pub async fn create_aggregate(&self, name: &str) -> Result<Aggregate> {
        field(&self.post(&["os-aggregates"], &json!({"aggregate": {"name": name}})).await?, "aggregate")
    }

    pub async fn delete_aggregate(&self, aggregate: u64) -> Result<()> {
        self.api().delete(&["os-aggregates", &aggregate.to_string()]).await
    }

    async fn edit_aggregate(&self, aggregate: u64, action: &Value) -> Result<()> {
        self.post(&["os-aggregates", &aggregate.to_string(), "action"], action).await.map(drop)
    }

    pub async fn set_metadata(&self, aggregate: u64, key: &str, value: &str) -> Result<()> {
        self.edit_aggregate(aggregate, &json!({"set_metadata": {"metadata": {key: value}}})).await
    }

    /// Refused with 409 if the host is in another availability zone.
    pub async fn add_host(&self, aggregate: u64, host: &str) -> Result<()> {
        self.edit_aggregate(aggregate, &json!({"add_host": {"host": host}})).await
    }

    pub async fn remove_host(&self, aggregate: u64, host: &str) -> Result<()> {
        self.edit_aggregate(aggregate, &json!({"remove_host": {"host": host}})).await
    }
}
