//! One session for each distinct login, whichever Secrets it comes from.

use std::collections::HashMap;
use std::sync::Arc;

use drover_openstack::{Cloud, Policy, Session};
use drover_runtime::{Egress, Runtime, key, secret_value};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::collection::Listings;
use crate::pass::Stop;

/// Twice what a session sends at once, so that Keystone is kept busy while statuses are written.
const PASSES_AT_ONCE: usize = 16;

pub struct Site {
    pub session: Session,
    pub listings: Listings,
    /// Each login has its own, so that a cloud which hangs holds up no other.
    pub passes: Semaphore,
}

pub struct Sites {
    pub policy: Policy,
    default_ca: Option<Vec<u8>>,
    /// By the Secret's key and the cloud's name.
    known: Mutex<HashMap<(String, String), Known>>,
}

/// With the resource version of the Secret that it was read from.
type Known = (Option<String>, Arc<Site>);

impl Sites {
    pub fn new(runtime: &Runtime, egress: Egress, default_ca: Option<Vec<u8>>) -> Self {
        let metrics = runtime.metrics.clone();
        let policy = Policy { egress, observer: Arc::new(metrics.call_recorder("keystone")) };
        Self { policy, default_ca, known: Mutex::default() }
    }

    pub fn get(&self, secret: &Secret, cloud_name: &str) -> Result<Arc<Site>, Stop> {
        let (name, version) = ((key(secret), cloud_name.to_owned()), &secret.metadata.resource_version);
        let mut known = self.known.lock();
        if let Some((_, site)) = known.get(&name).filter(|(seen, _)| seen == version) {
            return Ok(site.clone());
        }
        let file = secret_value(secret, "clouds.yaml")
            .ok_or_else(|| Stop::Invalid(format!("Secret {} has no key clouds.yaml", name.0)))?;
        let cloud = Cloud::parse(
            file,
            cloud_name,
            secret_value(secret, "cacert").or(self.default_ca.as_deref()).map(Vec::from),
        )?;
        let site = match known.values().find(|(_, site)| site.session.cloud == cloud) {
            Some((_, same)) => same.clone(),
            None => Arc::new(Site {
                session: Session::new(cloud, self.policy.clone())?,
                listings: Listings::default(),
                passes: Semaphore::new(PASSES_AT_ONCE),
            }),
        };
        known.insert(name, (version.clone(), site.clone()));
        Ok(site)
    }

    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        let mut known = self.known.lock();
        known.retain(|(secret, _), _| is_wanted(secret));
        known.values().for_each(|(_, site)| site.listings.prune());
    }
}
