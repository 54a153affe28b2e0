//! Application credentials.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{Ref, kind, sparse};
use crate::units::Interval;

/// Each new value of this annotation rotates a generated credential.
pub const ROTATE_ANNOTATION: &str = "c5c3.io/rotate";

kind!(
    "ApplicationCredential", ApplicationCredentialSpec, "ApplicationCredentialStatus" = ApplicationCredentialStatus(CredentialResource, CredentialFilter, CredentialObserved),
    "An application credential. Of its `resource`, only `rotation` can be changed.",
    fixed: ["name", "description", "userRef", "projectRef", "unrestricted", "roles", "roleRefs", "accessRules", "expiresAt"]
);

sparse! {
    CredentialResource {
        /// Its name in Keystone. Defaults to this object's.
        #[schemars(length(min = 1, max = 255))]
        #[schemars(regex(pattern = "^[^,]+$"))]
        name: String,
        /// Free text.
        #[schemars(length(min = 1, max = 255))]
        description: String,
        /// The Project object that it is for. Defaults to the User's default project, or else the login's project.
        project_ref: Ref,
        /// Whether it may create other credentials.
        unrestricted: bool,
        /// Roles by their names in Keystone. With neither this nor `roleRefs`, it has all of the user's.
        #[schemars(length(max = 256))]
        roles: Vec<Ref>,
        /// Role objects.
        #[schemars(length(max = 256))]
        role_refs: Vec<Ref>,
        /// If given, the only calls that it may make.
        #[schemars(length(max = 256))]
        access_rules: Vec<AccessRule>,
        /// When it stops working.
        expires_at: Time,
        /// Only for a generated credential.
        rotation: Rotation,
    } required {
        /// A User object that is the login itself, or has a password.
        user_ref: Ref,
        /// A name reads the secret from the key `value` of that Secret. `{name: NAME}` generates it, and writes `value`,
        /// `id` and `clouds.yaml` there.
        #[schemars(schema_with = "text_or_object")]
        secret_ref: serde_json::Value,
    }
}

/// A structural schema cannot say that, so the controller checks it.
fn text_or_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum HttpMethod {
    Connect,
    Delete,
    Get,
    Head,
    Options,
    Patch,
    Post,
    Put,
    Trace,
}

sparse! {
    AccessRule {
        /// The path, which may have wildcards.
        #[schemars(length(min = 1, max = 1024))]
        path: String,
        /// The method.
        method: HttpMethod,
        /// A Service object.
        service_ref: Ref,
    }
}

sparse! {
    Rotation {
        /// Rotate this often, such as `720h`. Unset, only the annotation `c5c3.io/rotate` does.
        period: Interval,
        /// How long the old credential keeps working. Defaults to `1h`.
        overlap: Interval,
    }
}

sparse! {
    #[x_kube(validation = Rule::new("has(self.name) || has(self.description)")
        .message("give name or description"))]
    CredentialFilter {
        /// Its name in Keystone.
        #[schemars(length(min = 1, max = 255))]
        name: String,
        /// Its description.
        #[schemars(length(min = 1, max = 255))]
        description: String,
    } required {
        /// A User object.
        user_ref: Ref,
    }
}

sparse! {
    CredentialObserved {
        /// Its name.
        name: String,
        /// Its description.
        description: String,
        /// Whether it may create other credentials.
        unrestricted: bool,
        /// The project's ID.
        #[serde(rename = "projectID", alias = "project_id")]
        project_id: String,
        /// Its roles.
        roles: Vec<CredentialRole>,
        /// When it stops working.
        #[serde(alias = "expires_at")]
        expires_at: String,
        /// The only calls that it may make.
        #[serde(alias = "access_rules")]
        access_rules: Vec<ObservedRule>,
        /// The credential that this one replaced, while that still works.
        #[serde(rename = "retiringID")]
        retiring_id: String,
        /// When that one is deleted.
        retiring_at: Time,
    }
}

sparse! {
    CredentialRole {
        /// Its ID.
        id: String,
        /// Its name.
        name: String,
        /// The domain's ID.
        #[serde(rename = "domainID", alias = "domain_id")]
        domain_id: String,
    }
}

sparse! {
    ObservedRule {
        /// Its ID.
        id: String,
        /// The path.
        path: String,
        /// The method.
        method: String,
        /// The service's type.
        service: String,
    }
}
