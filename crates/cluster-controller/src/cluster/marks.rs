//! What a node is for, and how far it has come, as stored on its Machine.

use drover_api::machines::{Machine, READY};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

/// The control plane's pool. No other can have this name.
pub const CONTROL_PLANE: &str = "";
pub const CLUSTER_LABEL: &str = "vitistack.io/cluster";
pub const POOL_LABEL: &str = "vitistack.io/pool";
pub const TEMPLATE_ANNOTATION: &str = "vitistack.io/template";
pub const FIRST_ANNOTATION: &str = "vitistack.io/first";
pub const JOINED_ANNOTATION: &str = "vitistack.io/joined";
pub const LEAVING_ANNOTATION: &str = "vitistack.io/leaving";
/// A person's request for a new node in its place.
const REPLACE_ANNOTATION: &str = "vitistack.io/replace";
/// kubeadm's certificates last for a year.
const MASTER_LIFETIME: SignedDuration = SignedDuration::from_hours(270 * 24);
/// `kubeadm join` is tried once, and has given up long before.
const JOIN_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);

pub fn pool_of(machine: &Machine) -> &str {
    machine.labels().get(POOL_LABEL).map_or(CONTROL_PLANE, String::as_str)
}

pub fn template_of(machine: &Machine) -> &str {
    machine.annotations().get(TEMPLATE_ANNOTATION).map_or("", String::as_str)
}

pub fn is_leaving(machine: &Machine) -> bool {
    machine.metadata.deletion_timestamp.is_some() || machine.annotations().contains_key(LEAVING_ANNOTATION)
}

pub fn has_joined(machine: &Machine) -> bool {
    machine.annotations().contains_key(JOINED_ANNOTATION)
}

/// Whether it is to be replaced although its template is the current one.
pub fn is_worn_out(machine: &Machine, is_ready: bool, now: Timestamp) -> bool {
    let running = machine.status.as_ref().and_then(|it| it.conditions.get(READY)).filter(|it| it.status == "True");
    let is_late = running.is_some_and(|it| now.duration_since(it.last_transition_time.0) > JOIN_TIMEOUT);
    let is_old = machine.creation_timestamp().is_some_and(|made| now.duration_since(made.0) > MASTER_LIFETIME);
    machine.annotations().contains_key(REPLACE_ANNOTATION)
        || (is_late && !is_ready && !has_joined(machine))
        || (is_old && pool_of(machine) == CONTROL_PLANE)
}

pub fn address_of(machine: &Machine) -> Option<&String> {
    machine.status.as_ref()?.ip_addresses.first()
}

pub fn awaited(machine: &Machine) -> String {
    match machine.readiness().filter(|ready| ready.holds != Some(true)) {
        Some(trouble) => format!("The Machine {}: {}", machine.name_any(), trouble.message),
        None => format!(
            "Waiting for {} to be a ready node; kubeadm logs to its /var/log/cloud-init-output.log",
            machine.name_any()
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_is_worn_out_by_age_by_failing_to_join_or_on_request() {
        let made: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let after = |hours, pool: &str, annotation: &str| {
            let ready =
                json!({"type": READY, "status": "True", "reason": "", "message": "", "lastTransitionTime": made});
            let metadata =
                json!({"creationTimestamp": made, "labels": {POOL_LABEL: pool}, "annotations": {annotation: ""}});
            let machine =
                serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": {"conditions": [ready]}}));
            is_worn_out(&machine.unwrap(), false, made + SignedDuration::from_hours(hours))
        };
        assert_eq!([6000, 7000].map(|hours| after(hours, CONTROL_PLANE, JOINED_ANNOTATION)), [false, true]);
        assert_eq!([0, 1].map(|hours| after(hours, "a", "other")), [false, true]);
        assert!(after(0, "a", REPLACE_ANNOTATION) && !after(7000, "a", JOINED_ANNOTATION));
    }
}
