//! All that differs between the kinds: how a spec reads in Keystone's terms, and how Keystone treats the resource.

mod catalog;
pub mod grant;
mod identity;

use drover_api::keystone::{Enveloped, Status};
use drover_runtime::Reported;
use kube::Resource;
use kube::core::NamespaceResourceScope;
use kube::core::object::HasStatus;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::collection::{Fields, object};
use crate::credential::Credential;
use crate::password::Password;
use crate::references::Resolver;

pub struct Shape {
    pub kind: &'static str,
    pub collection: &'static str,
    /// The fields that make two resources the same one. One that is wanted as null matches anything.
    pub identity: &'static [&'static str],
    pub creation: Creation,
    /// What Keystone would delete along with it: each shape, and its field that points here.
    pub contents: &'static [(&'static Shape, &'static str)],
}

/// How a resource is created without making a twin, and known to be ours after a crash.
#[derive(Clone, Copy, PartialEq)]
pub enum Creation {
    /// Keystone refuses a twin and keeps our mark, so we just try.
    Unique,
    /// Keystone keeps our mark but accepts a twin, so we look first.
    Repeatable,
    /// Keystone keeps no mark and allows no change. We look first, and note on the object that there was none.
    Sealed,
}

/// A spec in Keystone's terms: the fields that are wanted or, for an import, filtered on.
#[derive(Default)]
pub struct Plan {
    pub fields: Fields,
    pub user_id: Option<String>,
    pub extra: Extra,
}

/// What cannot be said in fields.
#[derive(Debug, Default)]
pub enum Extra {
    #[default]
    None,
    Password(Password),
    /// User IDs.
    Members(Vec<String>),
    Credential(Box<Credential>),
}

impl From<Value> for Plan {
    fn from(fields: Value) -> Self {
        Self { fields: object(fields), ..Self::default() }
    }
}

pub trait Kind:
    Enveloped<Observed: Serialize + DeserializeOwned>
    + Reported
    + HasStatus<Status = Status<<Self as Enveloped>::Observed>>
    + Resource<Scope = NamespaceResourceScope>
{
    const SHAPE: &'static Shape;

    fn wanted(resource: &Self::Resource, refs: &mut Resolver) -> Plan;
    fn filter(filter: &Self::Filter, refs: &mut Resolver) -> Plan;
}

/// Keystone stores an empty description, and refuses null for some kinds.
fn description(text: Option<&String>) -> &str {
    text.map_or("", String::as_str)
}
