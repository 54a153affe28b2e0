//! Domains, projects, users, groups and roles.

use drover_api::keystone::{
    Domain, DomainFilter, DomainResource, Group, GroupResource, NameFilter, Project, ProjectFilter, ProjectResource,
    Role, RoleResource, Tag, User, UserResource,
};
use serde_json::json;

use super::{Creation, Extra, Kind, Plan, Shape, description};
use crate::password::Password;
use crate::references::Resolver;

const fn in_a_domain(kind: &'static str, collection: &'static str) -> Shape {
    Shape { kind, collection, identity: &["name", "domain_id"], creation: Creation::Unique, contents: &[] }
}

fn by_name(filter: &NameFilter, refs: &mut Resolver) -> Plan {
    json!({"name": filter.name, "domain_id": refs.domain(filter.domain_ref.as_ref())}).into()
}

impl Kind for Domain {
    const SHAPE: &'static Shape = &Shape {
        identity: &["name"],
        contents: &[
            (Project::SHAPE, "domain_id"),
            (User::SHAPE, "domain_id"),
            (Group::SHAPE, "domain_id"),
            (Role::SHAPE, "domain_id"),
        ],
        ..in_a_domain("Domain", "domains")
    };

    fn wanted(domain: &DomainResource, refs: &mut Resolver) -> Plan {
        json!({
            "name": refs.name(domain.name.as_ref()),
            "description": description(domain.description.as_ref()),
            "enabled": domain.enabled != Some(false),
        })
        .into()
    }

    fn filter(filter: &DomainFilter, _: &mut Resolver) -> Plan {
        json!({"name": filter.name, "enabled": filter.enabled}).into()
    }
}

impl Kind for Project {
    const SHAPE: &'static Shape = &in_a_domain("Project", "projects");

    fn wanted(project: &ProjectResource, refs: &mut Resolver) -> Plan {
        let mut tags: Vec<_> = project.tags.iter().flatten().map(|tag| tag.0.as_str()).collect();
        tags.sort_by_key(|tag| tag.to_lowercase());
        tags.dedup();
        if let Some([one, other]) = tags.windows(2).find(|pair| pair[0].to_lowercase() == pair[1].to_lowercase()) {
            refs.fault(format!("the tags {one:?} and {other:?} differ only by case, which Keystone cannot store"));
        }
        json!({
            "name": refs.name(project.name.as_ref()),
            "description": description(project.description.as_ref()),
            "domain_id": refs.domain(project.domain_ref.as_ref()),
            "enabled": project.enabled != Some(false),
            "tags": tags,
        })
        .into()
    }

    fn filter(filter: &ProjectFilter, refs: &mut Resolver) -> Plan {
        let joined = |tags: &Option<Vec<Tag>>| {
            Some(tags.iter().flatten().map(|tag| tag.0.as_str()).collect::<Vec<_>>().join(","))
                .filter(|all| !all.is_empty())
        };
        json!({
            "name": filter.name,
            "domain_id": refs.domain(filter.domain_ref.as_ref()),
            "tags": joined(&filter.tags),
            "tags-any": joined(&filter.tags_any),
            "not-tags": joined(&filter.not_tags),
            "not-tags-any": joined(&filter.not_tags_any),
        })
        .into()
    }
}

impl Kind for User {
    const SHAPE: &'static Shape = &in_a_domain("User", "users");

    fn wanted(user: &UserResource, refs: &mut Resolver) -> Plan {
        let fields = json!({
            "name": refs.name(user.name.as_ref()),
            "description": description(user.description.as_ref()),
            "domain_id": refs.domain(user.domain_ref.as_ref()),
            "default_project_id": refs.id::<Project>(user.default_project_ref.as_ref()),
            "enabled": user.enabled != Some(false),
        });
        let password = Password::of(user).inspect(|password| refs.secret(&password.secret));
        Plan { extra: password.map_or(Extra::None, Extra::Password), ..fields.into() }
    }

    fn filter(filter: &NameFilter, refs: &mut Resolver) -> Plan {
        by_name(filter, refs)
    }
}

impl Kind for Group {
    const SHAPE: &'static Shape = &in_a_domain("Group", "groups");

    fn wanted(group: &GroupResource, refs: &mut Resolver) -> Plan {
        let fields = json!({
            "name": refs.name(group.name.as_ref()),
            "description": description(group.description.as_ref()),
            "domain_id": refs.domain(group.domain_ref.as_ref()),
        });
        let members = group
            .member_refs
            .as_ref()
            .map(|users| users.iter().filter_map(|user| refs.if_there::<User>(user)).collect());
        Plan { extra: members.map_or(Extra::None, Extra::Members), ..fields.into() }
    }

    fn filter(filter: &NameFilter, refs: &mut Resolver) -> Plan {
        by_name(filter, refs)
    }
}

impl Kind for Role {
    const SHAPE: &'static Shape = &in_a_domain("Role", "roles");

    fn wanted(role: &RoleResource, refs: &mut Resolver) -> Plan {
        let mut plan = Plan::from(
            json!({"name": refs.name(role.name.as_ref()), "description": description(role.description.as_ref())}),
        );
        // Without the field, and not merely with null, it stays out of the login's domain.
        plan.fields.extend(refs.domain(role.domain_ref.as_ref()).map(|id| ("domain_id".into(), id.into())));
        plan
    }

    fn filter(filter: &NameFilter, refs: &mut Resolver) -> Plan {
        by_name(filter, refs)
    }
}
