//! What a login tells us: who we are, and where the services are.

use jiff::Timestamp;
use reqwest::Url;
use serde::Deserialize;

use crate::Cloud;
use crate::cloud::http_url;

#[derive(Debug, Deserialize)]
pub struct Token {
    pub user: Named,
    pub project: Option<Named>,
    pub domain: Option<Named>,
    #[serde(default)]
    pub roles: Vec<Named>,
    pub application_credential: Option<Named>,
    #[serde(default)]
    catalog: Vec<CatalogEntry>,
    issued_at: Timestamp,
    expires_at: Timestamp,
}

#[derive(Debug, Deserialize)]
pub struct Named {
    pub id: String,
    pub domain: Option<Box<Named>>,
}

#[derive(Debug, Deserialize)]
struct CatalogEntry {
    id: String,
    #[serde(rename = "type")]
    type_: String,
    #[serde(default)]
    endpoints: Vec<Endpoint>,
}

#[derive(Debug, Deserialize)]
struct Endpoint {
    id: String,
    interface: String,
    region_id: Option<String>,
    url: String,
}

impl Token {
    /// By the server's clock at both ends, so that ours does not matter.
    pub(crate) fn lifetime(&self) -> std::time::Duration {
        self.expires_at.duration_since(self.issued_at).unsigned_abs()
    }

    fn entries(&self, type_: &str) -> impl Iterator<Item = &CatalogEntry> {
        self.catalog.iter().filter(move |entry| entry.type_ == type_)
    }

    fn endpoint(&self, type_: &str, cloud: &Cloud) -> Option<&Endpoint> {
        let is_in_region = |endpoint: &Endpoint| match (&cloud.region, &endpoint.region_id) {
            (Some(wanted), Some(region)) => wanted.eq_ignore_ascii_case(region),
            (wanted, _) => wanted.is_none(),
        };
        let mut endpoints = self.entries(type_).flat_map(|entry| &entry.endpoints);
        let interface = if type_ == "identity" { &cloud.identity_interface } else { &cloud.interface };
        endpoints.find(|endpoint| endpoint.interface == *interface && is_in_region(endpoint))
    }

    pub(crate) fn url(&self, type_: &str, cloud: &Cloud) -> Option<Url> {
        http_url(&self.endpoint(type_, cloud)?.url)
    }

    /// Tells clouds apart, by whichever address they are reached.
    pub fn cloud_id(&self) -> Option<&str> {
        self.entries("identity").map(|entry| entry.id.as_str()).min()
    }

    /// The IDs of all that this login would fail without.
    pub fn foundations(&self, cloud: &Cloud) -> Vec<&str> {
        let named = [&self.project, &self.domain, &self.application_credential].into_iter().flatten();
        let named = named.chain([&self.user]).chain(&self.roles);
        let ids = named.flat_map(|named| [Some(&named.id), named.domain.as_ref().map(|domain| &domain.id)]);
        let route = [self.cloud_id(), self.endpoint("identity", cloud).map(|endpoint| endpoint.id.as_str())];
        ids.map(|id| id.map(String::as_str)).chain(route).flatten().collect()
    }
}
