//! The calls to Placement. A host's resource provider has the ID of Nova's hypervisor.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Error, Method, Result, Service, Session};

pub struct Placement(pub(crate) Arc<Session>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Traits {
    #[serde(rename = "traits")]
    pub names: BTreeSet<String>,
    resource_provider_generation: u64,
}

impl Placement {
    fn api(&self) -> Service<'_> {
        self.0.service("placement", Some("placement 1.36"))
    }

    pub async fn traits(&self, provider: &str) -> Result<Traits> {
        let answer = self.api().call(Method::GET, &["resource_providers", provider, "traits"], &[], None).await?;
        Traits::deserialize(answer).map_err(|error| Error::Unreachable(format!("cannot read the traits: {error}")))
    }

    /// That it exists already is no error.
    pub async fn create_trait(&self, name: &str) -> Result<()> {
        self.api().call(Method::PUT, &["traits", name], &[], None).await.map(drop)
    }

    /// Replaces them all. Refused with 409 if the provider has changed since they were read.
    pub async fn set_traits(&self, provider: &str, traits: &Traits) -> Result<()> {
        let path = ["resource_providers", provider, "traits"];
        self.api().call(Method::PUT, &path, &[], Some(&json!(traits))).await.map(drop)
    }

    /// Refused with 409 while anything is allocated on it.
    pub async fn delete_provider(&self, provider: &str) -> Result<()> {
        self.api().delete(&["resource_providers", provider]).await
    }
}
