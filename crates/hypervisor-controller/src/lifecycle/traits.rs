//! Keeps `spec.customTraits` on the host's resource provider.

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::TRAITS_UPDATED;
use drover_openstack::Error;

use super::{Difference, Pass, Result};

/// Each boot on the host changes its provider's generation.
const ATTEMPTS: usize = 5;

impl Pass<'_> {
    /// Returns whether they are as the spec says.
    pub async fn keep_traits(&mut self) -> Result<bool> {
        let mut outcome = self.update_traits().await;
        for _ in 1..ATTEMPTS {
            if outcome.as_ref().is_err_and(|error| error.is(409)) {
                outcome = self.update_traits().await;
            }
        }
        let finding = match &outcome {
            Ok(true) => Finding::yes("Succeeded", "The resource provider has every trait in the spec"),
            Ok(false) => Finding::no("Updating", "The traits are about to be changed"),
            Err(error) => Finding::unknown(error.reason(), error.to_string()),
        };
        self.status.conditions.set(TRAITS_UPDATED, finding);
        Ok(outcome?)
    }

    async fn update_traits(&mut self) -> Result<bool, Error> {
        let (wanted, provider) =
            (&self.hypervisor.spec.custom_traits, self.status.hypervisor_id.clone().unwrap_or_default());
        if wanted.is_empty() && self.status.added_traits.is_empty() {
            return Ok(true);
        }
        let (placement, recent) = (
            self.cloud.login.placement().await?,
            self.cloud.traits.lock().entry(provider.clone()).or_default().clone(),
        );
        let mut traits = (*recent.get(self.settings.resync, placement.traits(&provider)).await?).clone();
        let present: Vec<_> = traits.names.iter().map(String::as_str).collect();
        let Difference { add, remove, ours } = Difference::between(&present, wanted, &self.status.added_traits);
        self.status.added_traits = ours;
        if add.is_empty() && remove.is_empty() {
            return Ok(true);
        }
        recent.forget().await;
        if !self.stored().is_some_and(|stored| add.iter().all(|name| stored.added_traits.contains(name))) {
            return Ok(false);
        }
        for name in &add {
            placement.create_trait(name).await?;
        }
        traits.names.retain(|name| !remove.contains(name));
        traits.names.extend(add);
        placement.set_traits(&provider, &traits).await?;
        self.status.added_traits.retain(|name| !remove.contains(name));
        Ok(true)
    }
}
