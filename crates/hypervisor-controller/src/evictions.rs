//! The Evictions that this controller makes. Each reason to close a host has its own, and others' are left alone.

use std::sync::Arc;

use drover_api::kvm::{Eviction, EvictionSpec, Hypervisor};
use drover_api::naming;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use crate::Context;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Maintenance,
    Shutdown,
    Update,
    /// A dry run.
    Check,
}

impl Purpose {
    fn prefix(self, hypervisor: &Hypervisor) -> String {
        let word = match self {
            Self::Maintenance => "maintenance",
            Self::Shutdown => "shutdown",
            Self::Update => "update",
            Self::Check => "check",
        };
        format!("{}-{word}-", naming::stem(&hypervisor.name_any()))
    }
}

/// Keeps one Eviction for `purpose` while there is a `reason`, and none otherwise.
pub async fn keep(
    context: &Context,
    hypervisor: &Hypervisor,
    purpose: Purpose,
    reason: Option<String>,
) -> kube::Result<Option<Arc<Eviction>>> {
    let generate_name = Some(purpose.prefix(hypervisor));
    let mut ours = context.evictions.filter(|eviction| {
        eviction.metadata.generate_name == generate_name
            && eviction.metadata.deletion_timestamp.is_none()
            && eviction.owner_references().iter().any(|owner| Some(&owner.uid) == hypervisor.metadata.uid.as_ref())
    });
    match reason {
        Some(reason) if ours.is_empty() && hypervisor.metadata.deletion_timestamp.is_none() => {
            let metadata =
                context.runtime.scope.child_of(hypervisor, ObjectMeta { generate_name, ..ObjectMeta::default() });
            let spec = EvictionSpec { hypervisor: hypervisor.name_any(), reason, dry_run: purpose == Purpose::Check };
            Ok(Some(context.evictions.create(&Eviction { metadata, spec, status: None }).await?.into()))
        }
        Some(_) => Ok(ours.pop()),
        None => {
            for eviction in ours {
                context.evictions.delete(&eviction).await?;
            }
            Ok(None)
        }
    }
}
