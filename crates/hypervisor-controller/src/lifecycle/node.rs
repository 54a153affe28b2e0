//! What a host's life in Nova puts on its Node.

use drover_api::kvm::Hypervisor;
use drover_api::kvm::hypervisor::OFFBOARDED;
use k8s_openapi::api::core::v1::Taint;
use serde_json::json;

use super::offboarding::DRAINING;
use crate::Context;

/// The name of both the finalizer and the taint.
const OFFBOARDING: &str = "kvm.c5c3.io/offboarding";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    None,
    /// The Node object stays until the host has left Nova.
    InNova,
    /// Its pods are evicted too, because a nova-compute that ran on would register again.
    Leaving,
    Left,
}

impl Hold {
    pub fn of(hypervisor: &Hypervisor) -> Self {
        let Some(status) = hypervisor.status.as_ref().filter(|_| hypervisor.spec.lifecycle_enabled) else {
            return Self::None;
        };
        match status.conditions.reason(OFFBOARDED) {
            _ if status.conditions.is_true(OFFBOARDED) => Self::Left,
            None | Some(DRAINING) if status.service_id.is_some() => Self::InNova,
            None | Some(DRAINING) => Self::None,
            Some(_) => Self::Leaving,
        }
    }
}

pub async fn mark_node(context: &Context, name: &str, hold: Hold) -> kube::Result<()> {
    let Some(node) = context.nodes.get(name) else { return Ok(()) };
    let mut taints = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
    let wants_taint = matches!(hold, Hold::Leaving | Hold::Left);
    let node = if taints.iter().any(|taint| taint.key == OFFBOARDING) == wants_taint {
        node
    } else {
        taints.retain(|taint| taint.key != OFFBOARDING);
        taints.extend(wants_taint.then(|| Taint {
            key: OFFBOARDING.into(),
            effect: "NoExecute".into(),
            ..Taint::default()
        }));
        context.nodes.patch(&node, json!({"spec": {"taints": taints}})).await?.into()
    };
    context.nodes.set_finalizer(&node, OFFBOARDING, matches!(hold, Hold::InNova | Hold::Leaving)).await.map(drop)
}
