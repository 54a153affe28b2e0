//! The `openstack.k-orc.cloud` group: Keystone's resources, in the shapes that K-ORC gave them.
//!
//! All kinds share one envelope. Each supplies three types: what is wanted, a filter for imports, and what was observed.

// The fields' names are the API's.
#![allow(clippy::struct_field_names)]

mod catalog;
mod credential;
mod identity;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResourceExt, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::catalog::*;
pub use self::credential::*;
pub use self::identity::*;
use crate::condition::{Conditions, HasConditions};
use crate::units::Interval;

pub const GROUP: &str = "openstack.k-orc.cloud";
pub const AVAILABLE: &str = "Available";
pub const PROGRESSING: &str = "Progressing";

pub(crate) fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        Domain::crd(),
        Project::crd(),
        User::crd(),
        Group::crd(),
        Role::crd(),
        RoleAssignment::crd(),
        Region::crd(),
        Service::crd(),
        Endpoint::crd(),
        ApplicationCredential::crd(),
    ]
}

/// What every kind here has.
pub trait Enveloped {
    type Resource;
    type Filter;
    type Observed;

    fn envelope(&self) -> &Envelope;
    fn resource(&self) -> Option<&Self::Resource>;
    fn import(&self) -> Option<&Import<Self::Filter>>;
    fn record(&self) -> Option<&Record>;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Envelope {
    /// The login to use.
    pub cloud_credentials_ref: CloudCredentialsRef,
    /// `managed` creates and maintains `resource`. `unmanaged` only reads what `import` names. Immutable.
    #[serde(default)]
    pub management_policy: ManagementPolicy,
    /// Only when managed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_options: Option<ManagedOptions>,
    /// How often drift is repaired, such as `10m`. `0s` is never. Defaults to the controller's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resync_period: Option<Interval>,
}

impl Envelope {
    /// Whether deleting the object deletes a resource of this origin.
    pub fn may_delete(&self, origin: Option<Origin>) -> bool {
        match self.managed_options.as_ref().and_then(|options| options.on_delete) {
            Some(choice) => choice == OnDelete::Delete,
            None => origin == Some(Origin::Created),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudCredentialsRef {
    /// A Secret in this namespace with the key `clouds.yaml`, and `cacert` for a private CA.
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: String,
    /// The entry in that file.
    #[schemars(length(min = 1, max = 256))]
    pub cloud_name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ManagementPolicy {
    #[default]
    Managed,
    Unmanaged,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedOptions {
    /// What deleting this object does to the resource. Unset, it is deleted only if Drover created it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_delete: Option<OnDelete>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnDelete {
    Delete,
    Detach,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("minProperties" = 1, "maxProperties" = 1))]
pub struct Import<Filter> {
    /// The resource's ID in Keystone.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub id: Option<String>,
    /// Must match exactly one resource. Until one exists, the object waits.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minProperties" = 1))]
    pub filter: Option<Filter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status<Observed> {
    #[serde(flatten)]
    pub record: Record,
    /// What Keystone last returned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<Observed>,
}

/// The part of a status that is the same for every kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The resource's ID in Keystone. For a RoleAssignment, the path of the grant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The ID of the cloud's identity service, which tells clouds apart.
    #[serde(rename = "cloudID", skip_serializing_if = "Option::is_none")]
    pub cloud_id: Option<String>,
    /// Whether Drover created the resource, found it there, or only reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// The last clean pass that changed something. With `spec.resyncPeriod`, the last clean pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_sync_time: Option<Time>,
    /// `Available` (the resource can be used) and `Progressing` (False once there is nothing more to try).
    #[serde(default)]
    pub conditions: Conditions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Origin {
    Created,
    Adopted,
    Imported,
}

impl<Observed> Default for Status<Observed> {
    fn default() -> Self {
        Self { record: Record::default(), resource: None }
    }
}

impl<Observed> HasConditions for Status<Observed> {
    fn conditions(&self) -> &Conditions {
        &self.record.conditions
    }

    fn conditions_mut(&mut self) -> &mut Conditions {
        &mut self.record.conditions
    }
}

/// The name of an object in the same namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ref(#[schemars(length(min = 1, max = 253))] pub String);

/// A key of a Secret in the same namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct SecretKeyRef {
    /// The Secret.
    pub name: Ref,
    /// Defaults to `password`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// Declares a kind. Each of `fixed` is a field of its resource that cannot be changed, set or unset later.
macro_rules! kind {
    ($kind:literal, $spec:ident, $status:literal = $alias:ident($resource:ty, $filter:ty, $observed:ty), $doc:literal, fixed: [$($fixed:literal),*]) => {
        pub type $alias = super::Status<$observed>;

        #[derive(kube::CustomResource, kube::KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[kube(group = "openstack.k-orc.cloud", version = "v1alpha1", kind = $kind, namespaced, category = "openstack")]
        #[kube(status = $status, doc = $doc)]
        #[kube(printcolumn(name = "ID", type_ = "string", json_path = ".status.id"))]
        #[kube(printcolumn(name = "Available", type_ = "string", json_path = ".status.conditions[?(@.type=='Available')].status"))]
        #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type=='Progressing')].message"))]
        #[kube(printcolumn(name = "Origin", type_ = "string", json_path = ".status.origin", priority = 1))]
        #[x_kube(validation = Rule::new("self.managementPolicy == oldSelf.managementPolicy").message("managementPolicy is immutable"))]
        #[x_kube(validation = Rule::new("has(self.resource) == (self.managementPolicy == 'managed')").message("resource must be specified when, and only when, policy is managed"))]
        #[x_kube(validation = Rule::new("has(self.__import__) == (self.managementPolicy == 'unmanaged')").message("import must be specified when, and only when, policy is unmanaged"))]
        #[x_kube(validation = Rule::new("!has(self.managedOptions) || self.managementPolicy == 'managed'").message("managedOptions may only be provided when policy is managed"))]
        $(#[x_kube(validation = super::fixed($fixed))])*
        pub struct $spec {
            #[serde(flatten)]
            pub envelope: super::Envelope,
            /// What is wanted.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub resource: Option<$resource>,
            /// What to read: one of `id` and `filter`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub import: Option<super::Import<$filter>>,
        }
    };
}
use kind;

fn fixed(field: &str) -> kube::core::Rule {
    // The API server cannot estimate the cost of comparing optionals, and refuses that shorter rule.
    let (new, old) = (format!("self.resource.{field}"), format!("oldSelf.resource.{field}"));
    let rule = format!("!has(self.resource) || (has({new}) ? has({old}) && {new} == {old} : !has({old}))");
    kube::core::Rule::new(rule).message(format!("{field} is immutable").as_str())
}

/// Declares a struct whose fields are all left out of the JSON while unset.
macro_rules! sparse {
    ($(#[$outer:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* } $(required { $($(#[$needed_meta:meta])* $needed:ident: $needed_type:ty,)* })?) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, kube::KubeSchema)]
        #[serde(rename_all = "camelCase")]
        $(#[$outer])*
        pub struct $name {
            $($($(#[$needed_meta])* pub $needed: $needed_type,)*)?
            $($(#[$meta])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }
    };
}
use sparse;

macro_rules! enveloped {
    ($($kind:ty: $resource:ty, $filter:ty, $observed:ty;)*) => {$(
        impl Enveloped for $kind {
            type Resource = $resource;
            type Filter = $filter;
            type Observed = $observed;

            fn envelope(&self) -> &Envelope {
                &self.spec.envelope
            }

            fn resource(&self) -> Option<&$resource> {
                self.spec.resource.as_ref()
            }

            fn import(&self) -> Option<&Import<$filter>> {
                self.spec.import.as_ref()
            }

            fn record(&self) -> Option<&Record> {
                self.status.as_ref().map(|status| &status.record)
            }
        }
    )*};
}

enveloped! {
    Domain: DomainResource, DomainFilter, DomainObserved;
    Project: ProjectResource, ProjectFilter, ProjectObserved;
    User: UserResource, NameFilter, UserObserved;
    Group: GroupResource, NameFilter, GroupObserved;
    Role: RoleResource, NameFilter, RoleObserved;
    RoleAssignment: Grant, GrantFilter, GrantObserved;
    Region: RegionResource, RegionResource, RegionObserved;
    Service: ServiceResource, ServiceFilter, ServiceObserved;
    Endpoint: EndpointResource, EndpointFilter, EndpointObserved;
    ApplicationCredential: CredentialResource, CredentialFilter, CredentialObserved;
}
