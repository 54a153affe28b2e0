//! Role assignments. Keystone gives them no ID, so their path serves as one.

use drover_api::keystone::{Grant, GrantFilter, Group, Project, Role, RoleAssignment, User};
use serde_json::{Value, json};

use super::{Creation, Kind, Plan, Shape};
use crate::collection::{Fields, object, text};
use crate::references::Resolver;

pub const COLLECTION: &str = "role_assignments";

impl Kind for RoleAssignment {
    const SHAPE: &'static Shape = &Shape {
        kind: "RoleAssignment",
        collection: COLLECTION,
        identity: &["role_id", "user_id", "group_id", "project_id", "domain_id"],
        creation: Creation::Sealed,
        contents: &[],
    };

    fn wanted(grant: &Grant, refs: &mut Resolver) -> Plan {
        let Grant { role_ref, user_ref, group_ref, project_ref, domain_ref } = grant.clone();
        let plan =
            Self::filter(&GrantFilter { role_ref: Some(role_ref), user_ref, group_ref, project_ref, domain_ref }, refs);
        Plan { fields: with_id(plan.fields).unwrap_or_default(), ..Plan::default() }
    }

    fn filter(filter: &GrantFilter, refs: &mut Resolver) -> Plan {
        json!({
            "role_id": refs.id::<Role>(filter.role_ref.as_ref()),
            "user_id": refs.id::<User>(filter.user_ref.as_ref()),
            "group_id": refs.id::<Group>(filter.group_ref.as_ref()),
            "project_id": refs.id::<Project>(filter.project_ref.as_ref()),
            "domain_id": refs.domain(filter.domain_ref.as_ref()),
        })
        .into()
    }
}

fn with_id(mut fields: Fields) -> Option<Fields> {
    let part = |choices: &[&str]| {
        choices.iter().find_map(|what| {
            Some(text(&fields, &format!("{what}_id"))).filter(|id| !id.is_empty()).map(|id| format!("{what}s/{id}"))
        })
    };
    let id = [part(&["project", "domain"])?, part(&["user", "group"])?, part(&["role"])?].join("/");
    fields.retain(|_, value| !value.is_null());
    fields.insert("id".into(), id.into());
    Some(fields)
}

pub fn from_id(id: &str) -> Option<Fields> {
    let parts: Vec<_> = id.split('/').collect();
    let fields =
        parts.as_chunks().0.iter().map(|&[kind, id]| (format!("{}_id", kind.trim_end_matches('s')), id.into()));
    with_id(fields.collect()).filter(|fields| text(fields, "id") == id)
}

/// `None` for a grant on the system or an inherited one, which are other things.
pub fn from_entry(entry: &Value) -> Option<Fields> {
    let scope = Some(&entry["scope"]).filter(|scope| scope.get("OS-INHERIT:inherited_to").is_none())?;
    with_id(object(json!({
        "role_id": entry["role"]["id"],
        "user_id": entry["user"]["id"],
        "group_id": entry["group"]["id"],
        "project_id": scope["project"]["id"],
        "domain_id": scope["domain"]["id"],
    })))
}

pub fn filter_name(field: &str) -> &str {
    match field {
        "role_id" => "role.id",
        "user_id" => "user.id",
        "group_id" => "group.id",
        "project_id" => "scope.project.id",
        "domain_id" => "scope.domain.id",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_grants_path_and_nothing_else() {
        let entry = json!({"role": {"id": "r"}, "group": {"id": "g"}, "scope": {"domain": {"id": "d"}}});
        assert_eq!(from_id("domains/d/groups/g/roles/r").unwrap(), from_entry(&entry).unwrap());
        assert!(
            ["users/u", "projects/p/users/u/roles/r/x", "roles/r/users/u/projects/p"]
                .iter()
                .all(|id| from_id(id).is_none())
        );
    }
}
