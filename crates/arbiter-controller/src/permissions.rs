//! The rights that arbiters need at a remote site. deploy/arbiter-site.yaml has them as a Role.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, ResourceRule, SelfSubjectAccessReview, SelfSubjectRulesReview,
};
use kube::api::PostParams;
use kube::{Api, Client};

const MANAGE: &[&str] = &["list", "watch", "create", "patch", "delete"];
/// By API group and resource. A command over WebSocket is a `get`, and since Kubernetes 1.35 a `create` as well.
const NEEDED: [(&str, &str, &[&str]); 6] = [
    ("apps", "deployments", MANAGE),
    ("", "services", MANAGE),
    ("", "secrets", MANAGE),
    ("", "configmaps", MANAGE),
    ("", "pods", &["list", "watch"]),
    ("", "pods/exec", &["get", "create"]),
];

#[derive(Clone, Copy)]
struct Right {
    group: &'static str,
    resource: &'static str,
    verb: &'static str,
}

impl Right {
    fn is_in(self, rule: &ResourceRule) -> bool {
        let lists = |list: &[String], wanted: &str| list.iter().any(|item| item == "*" || item == wanted);
        rule.resource_names.as_ref().is_none_or(Vec::is_empty)
            && lists(rule.api_groups.as_deref().unwrap_or_default(), self.group)
            && lists(rule.resources.as_deref().unwrap_or_default(), self.resource)
            && lists(&rule.verbs, self.verb)
    }

    async fn is_granted(self, client: &Client, namespace: &str) -> kube::Result<bool> {
        let mut parts = self.resource.split('/').map(str::to_owned);
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(ResourceAttributes {
            namespace: Some(namespace.into()),
            group: Some(self.group.into()),
            resource: parts.next(),
            subresource: parts.next(),
            verb: Some(self.verb.into()),
            ..ResourceAttributes::default()
        });
        let review = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

fn not_in(rules: &[ResourceRule]) -> Vec<Right> {
    let needed = NEEDED
        .iter()
        .flat_map(|&(group, resource, verbs)| verbs.iter().map(move |verb| Right { group, resource, verb }));
    needed.filter(|right| !rules.iter().any(|rule| right.is_in(rule))).collect()
}

/// Those that are lacking, such as `patch secrets`. Under RBAC this is one request.
pub async fn missing(client: &Client, namespace: &str) -> kube::Result<Vec<String>> {
    let mut review = SelfSubjectRulesReview::default();
    review.spec.namespace = Some(namespace.into());
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?.status.unwrap_or_default();
    let mut lacking = not_in(&answer.resource_rules);
    // A webhook cannot list what it allows.
    if answer.incomplete {
        let granted = try_join_all(lacking.iter().map(|right| right.is_granted(client, namespace))).await?;
        lacking = lacking.into_iter().zip(granted).filter_map(|(right, granted)| (!granted).then_some(right)).collect();
    }
    Ok(lacking.iter().map(|right| format!("{} {}", right.verb, right.resource)).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn lacking(rule: Value) -> usize {
        not_in(&[serde_json::from_value(rule).unwrap()]).len()
    }

    #[test]
    fn a_rule_counts_only_for_what_it_covers() {
        let all = not_in(&[]).len();
        assert_eq!(lacking(json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]})), 0);
        assert_eq!(lacking(json!({"apiGroups": [""], "resources": ["pods", "deployments"], "verbs": ["*"]})), all - 2);
        assert_eq!(
            lacking(json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"], "resourceNames": ["a"]})),
            all
        );
    }
}
