//! Reads guests from libvirt.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use drover_rpc::v1::{Blocker, Instance, InstanceState};
use virt::connect::Connect;
use virt::domain::Domain;
use virt_sys as sys;

use super::definition::Definition;
use super::{c_safe, found};
use crate::error::{Error, Result};

pub struct Guest {
    pub domain: Domain,
    pub instance: Instance,
    pub definition: Definition,
    /// Part of its memory is on another host.
    pub in_post_copy: bool,
}

pub fn lookup(connection: &Connect, id: &str) -> Result<Option<Domain>> {
    let uuid = id.parse().map_err(|_| Error::Invalid(format!("{id:?} is not a UUID")))?;
    found(Domain::lookup_by_uuid(connection, uuid))
}

pub fn read(connection: &Connect, id: &str) -> Result<Option<Guest>> {
    lookup(connection, id)?.map_or(Ok(None), |domain| found(inspect(domain)))
}

/// Those of `ids` that exist, or every guest if there are none.
pub fn read_all(connection: &Connect, ids: &[String]) -> Result<Vec<Guest>> {
    if ids.is_empty() {
        connection.list_all_domains(0)?.into_iter().filter_map(|domain| found(inspect(domain)).transpose()).collect()
    } else {
        ids.iter().filter_map(|id| read(connection, id).transpose()).collect()
    }
}

/// Those with the UUID or the name of `instance`. The observer may not have heard yet of one that is new.
pub fn namesakes(connection: &Connect, instance: &Instance) -> Result<Vec<Instance>> {
    let by_name = found(Domain::lookup_by_name(connection, c_safe(&instance.name)?))?;
    let ids = [instance.id.clone()].into_iter().chain(by_name.and_then(|domain| domain.get_uuid_string().ok()));
    Ok(read_all(connection, &ids.collect::<Vec<_>>())?.into_iter().map(|guest| guest.instance).collect())
}

fn inspect(domain: Domain) -> Result<Guest, virt::error::Error> {
    let (state, reason) = domain.get_state()?;
    let in_post_copy = matches!(
        (state, reason as u32),
        (sys::VIR_DOMAIN_RUNNING, sys::VIR_DOMAIN_RUNNING_POSTCOPY | sys::VIR_DOMAIN_RUNNING_POSTCOPY_FAILED)
            | (sys::VIR_DOMAIN_PAUSED, sys::VIR_DOMAIN_PAUSED_POSTCOPY | sys::VIR_DOMAIN_PAUSED_POSTCOPY_FAILED)
    );
    let state = match (state, reason as u32) {
        _ if in_post_copy => InstanceState::InTransit,
        (sys::VIR_DOMAIN_PAUSED, sys::VIR_DOMAIN_PAUSED_MIGRATION | sys::VIR_DOMAIN_PAUSED_STARTING_UP) => {
            InstanceState::InTransit
        }
        (sys::VIR_DOMAIN_PAUSED | sys::VIR_DOMAIN_PMSUSPENDED | sys::VIR_DOMAIN_CRASHED, _) => InstanceState::Paused,
        (sys::VIR_DOMAIN_SHUTOFF, _) => InstanceState::Stopped,
        _ => InstanceState::Running,
    };
    // A guest that cannot be understood is still there, and must not hide the others.
    let definition = Definition::parse(&domain.get_xml_desc(0)?).unwrap_or_else(|error| Definition {
        blockers: vec![Blocker::new("Unreadable", Error::from(error).to_string())],
        ..Definition::default()
    });
    let instance = Instance {
        id: domain.get_uuid_string()?,
        name: domain.get_name()?,
        state: state.into(),
        persistent: domain.is_persistent()?,
        autostart: domain.get_autostart()?,
        footprint: Some(definition.footprint.clone()),
        nova: definition.nova,
        policy: definition.policy.clone().map(Box::new),
        owner: definition.owner.clone().map(Box::new),
        revision: BuildHasherDefault::<DefaultHasher>::new().hash_one(&definition),
    };
    Ok(Guest { domain, instance, definition, in_post_copy })
}
