//! Who there is and what they may do.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Ref, SecretKeyRef, kind, sparse};

kind!(
    "Domain", DomainSpec, "DomainStatus" = DomainStatus(DomainResource, DomainFilter, DomainObserved),
    "A Keystone domain. It is deleted only once it is empty.",
    fixed: []
);

sparse! {
    DomainResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 64))]
        name: String,
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// Defaults to true.
        enabled: bool,
    }
}

sparse! {
    DomainFilter {
        /// Its name in Keystone.
        #[schemars(length(min = 1, max = 255))]
        name: String,
        /// Whether it is enabled.
        enabled: bool,
    }
}

sparse! {
    DomainObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// Whether it is enabled.
        enabled: bool,
    }
}

kind!(
    "Project", ProjectSpec, "ProjectStatus" = ProjectStatus(ProjectResource, ProjectFilter, ProjectObserved),
    "A Keystone project.",
    fixed: ["domainRef"]
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tag(#[schemars(length(min = 1, max = 255), regex(pattern = "^[^,/]+$"))] pub String);

sparse! {
    ProjectResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 64))]
        name: String,
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 65535))]
        description: String,
        /// The Domain object that it is in. `default` needs no object. Defaults to the login's domain scope, or else `default`. Immutable.
        domain_ref: Ref,
        /// Defaults to true.
        enabled: bool,
        /// All of its tags.
        #[schemars(length(max = 80))]
        tags: Vec<Tag>,
    }
}

sparse! {
    ProjectFilter {
        /// Its name in Keystone.
        #[schemars(length(min = 1, max = 255))]
        name: String,
        /// The Domain object that it is in.
        domain_ref: Ref,
        /// It has all of these.
        #[schemars(length(max = 80))]
        tags: Vec<Tag>,
        /// It has one of these.
        #[schemars(length(max = 80))]
        tags_any: Vec<Tag>,
        /// It lacks one of these.
        #[schemars(length(max = 80))]
        not_tags: Vec<Tag>,
        /// It has none of these.
        #[schemars(length(max = 80))]
        not_tags_any: Vec<Tag>,
    }
}

sparse! {
    ProjectObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// The domain's ID.
        #[serde(rename = "domainID", alias = "domain_id")]
        domain_id: String,
        /// Whether it is enabled.
        enabled: bool,
        /// Its tags.
        tags: Vec<String>,
    }
}

kind!(
    "User", UserSpec, "UserStatus" = UserStatus(UserResource, NameFilter, UserObserved),
    "A Keystone user.",
    fixed: ["domainRef", "defaultProjectRef"]
);

sparse! {
    #[x_kube(validation = Rule::new("!(has(self.passwordRef) && has(self.passwordSecretRef))")
        .message("give only one of passwordRef and passwordSecretRef"))]
    #[x_kube(validation = Rule::new("has(self.passwordRef) || has(self.passwordSecretRef) || !(has(oldSelf.passwordRef) || has(oldSelf.passwordSecretRef))")
        .message("passwordRef may not be removed once set"))]
    UserResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 255))]
        #[schemars(regex(pattern = "^[^,]+$"))]
        name: String,
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// The Domain object that it is in. `default` needs no object. Defaults to the login's domain scope, or else `default`. Immutable.
        domain_ref: Ref,
        /// The Project object that its logins are for by default. Immutable.
        default_project_ref: Ref,
        /// Defaults to true.
        enabled: bool,
        /// A Secret with the key `password`. Editing that changes the password.
        password_ref: Ref,
        /// The same, with a choice of key.
        password_secret_ref: SecretKeyRef,
    }
}

sparse! {
    NameFilter {
        /// Its name in Keystone.
        #[schemars(length(min = 1, max = 255))]
        name: String,
        /// The Domain object that it is in.
        domain_ref: Ref,
    }
}

sparse! {
    UserObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// The domain's ID.
        #[serde(rename = "domainID", alias = "domain_id")]
        domain_id: String,
        /// The default project's ID.
        #[serde(rename = "defaultProjectID", alias = "default_project_id")]
        default_project_id: String,
        /// Absent while it is disabled.
        enabled: bool,
        /// When its password expires.
        #[serde(alias = "password_expires_at")]
        password_expires_at: String,
        /// The Secret whose password it has.
        applied_password_ref: String,
        /// That Secret's UID, resource version and key when it was last compared.
        applied_password_version: String,
    }
}

kind!(
    "Group", GroupSpec, "GroupStatus" = GroupStatus(GroupResource, NameFilter, GroupObserved),
    "A Keystone group, and its members.",
    fixed: ["domainRef"]
);

sparse! {
    GroupResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 64))]
        name: String,
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// The Domain object that it is in. `default` needs no object. Defaults to the login's domain scope, or else `default`. Immutable.
        domain_ref: Ref,
        /// User objects. A group that Drover created has exactly these, and an adopted one keeps its others.
        #[schemars(length(max = 4096))]
        member_refs: Vec<Ref>,
    }
}

sparse! {
    GroupObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// The domain's ID.
        #[serde(rename = "domainID", alias = "domain_id")]
        domain_id: String,
        /// The members that Drover added.
        #[serde(rename = "addedMemberIDs")]
        added_member_ids: Vec<String>,
    }
}

kind!(
    "Role", RoleSpec, "RoleStatus" = RoleStatus(RoleResource, NameFilter, RoleObserved),
    "A Keystone role.",
    fixed: ["domainRef"]
);

sparse! {
    RoleResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 64))]
        name: String,
        /// Free text. Unset clears it.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// The Domain object that it belongs to. Unset, the role is global. Immutable.
        domain_ref: Ref,
    }
}

sparse! {
    RoleObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// The domain's ID.
        #[serde(rename = "domainID", alias = "domain_id")]
        domain_id: String,
    }
}

kind!(
    "RoleAssignment", RoleAssignmentSpec, "RoleAssignmentStatus" = RoleAssignmentStatus(Grant, GrantFilter, GrantObserved),
    "Grants a role to a user or group, on a project or domain.",
    fixed: ["roleRef", "userRef", "groupRef", "projectRef", "domainRef"]
);

sparse! {
    #[x_kube(validation = Rule::new("has(self.userRef) != has(self.groupRef)")
        .message("exactly one of userRef or groupRef is required"))]
    #[x_kube(validation = Rule::new("has(self.projectRef) != has(self.domainRef)")
        .message("exactly one of projectRef or domainRef is required"))]
    Grant {
        /// A User object. Immutable.
        user_ref: Ref,
        /// A Group object. Immutable.
        group_ref: Ref,
        /// A Project object. Immutable.
        project_ref: Ref,
        /// A Domain object. Immutable.
        domain_ref: Ref,
    } required {
        /// A Role object. Immutable.
        role_ref: Ref,
    }
}

sparse! {
    GrantFilter {
        /// A Role object.
        role_ref: Ref,
        /// A User object.
        user_ref: Ref,
        /// A Group object.
        group_ref: Ref,
        /// A Project object.
        project_ref: Ref,
        /// A Domain object.
        domain_ref: Ref,
    }
}

sparse! {
    GrantObserved {
        /// The role's ID.
        #[serde(rename = "roleID", alias = "role_id")]
        role_id: String,
        /// The user's ID.
        #[serde(rename = "userID", alias = "user_id")]
        user_id: String,
        /// The group's ID.
        #[serde(rename = "groupID", alias = "group_id")]
        group_id: String,
        /// The project's ID.
        #[serde(rename = "projectID", alias = "project_id")]
        project_id: String,
        /// The domain's ID.
        #[serde(rename = "domainID", alias = "domain_id")]
        domain_id: String,
    }
}
