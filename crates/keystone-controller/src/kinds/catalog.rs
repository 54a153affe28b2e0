//! Regions, services and endpoints.

use drover_api::keystone::{
    Endpoint, EndpointFilter, EndpointResource, Region, RegionResource, Service, ServiceFilter, ServiceResource,
};
use serde_json::json;

use super::{Creation, Kind, Plan, Shape, description};
use crate::references::Resolver;

const CHILD_REGIONS: Shape =
    Shape { kind: "Region", collection: "regions", identity: &["id"], creation: Creation::Unique, contents: &[] };

impl Kind for Region {
    const SHAPE: &'static Shape =
        &Shape { contents: &[(&CHILD_REGIONS, "parent_region_id"), (Endpoint::SHAPE, "region_id")], ..CHILD_REGIONS };

    fn wanted(region: &RegionResource, refs: &mut Resolver) -> Plan {
        json!({"id": refs.name(region.name.as_ref()), "description": description(region.description.as_ref())}).into()
    }

    fn filter(filter: &RegionResource, _: &mut Resolver) -> Plan {
        json!({"id": filter.name, "description": filter.description}).into()
    }
}

impl Kind for Service {
    const SHAPE: &'static Shape = &Shape {
        kind: "Service",
        collection: "services",
        identity: &["name", "type"],
        creation: Creation::Repeatable,
        contents: &[(Endpoint::SHAPE, "service_id")],
    };

    fn wanted(service: &ServiceResource, refs: &mut Resolver) -> Plan {
        json!({
            "name": refs.name(service.name.as_ref()),
            "type": service.r#type,
            "description": description(service.description.as_ref()),
            "enabled": service.enabled != Some(false),
        })
        .into()
    }

    fn filter(filter: &ServiceFilter, _: &mut Resolver) -> Plan {
        json!({"name": filter.name, "type": filter.r#type}).into()
    }
}

impl Kind for Endpoint {
    const SHAPE: &'static Shape = &Shape {
        kind: "Endpoint",
        collection: "endpoints",
        identity: &["service_id", "interface", "url", "region"],
        creation: Creation::Repeatable,
        contents: &[],
    };

    fn wanted(endpoint: &EndpointResource, refs: &mut Resolver) -> Plan {
        json!({
            "service_id": refs.id::<Service>(Some(&endpoint.service_ref)),
            "interface": endpoint.interface,
            "url": endpoint.url,
            // Unlike `region_id`, this field creates a region that is missing.
            "region": refs.id::<Region>(endpoint.region_ref.as_ref()).or_else(|| endpoint.region.clone()),
            "description": description(endpoint.description.as_ref()),
            "enabled": endpoint.enabled,
        })
        .into()
    }

    fn filter(filter: &EndpointFilter, refs: &mut Resolver) -> Plan {
        let service_id = refs.id::<Service>(filter.service_ref.as_ref());
        json!({"service_id": service_id, "interface": filter.interface, "url": filter.url}).into()
    }
}
