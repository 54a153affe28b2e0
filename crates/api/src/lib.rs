//! Drover's custom resources, one module per API group. Nothing here does I/O.
//!
//! Doc comments on these types become the CRDs' descriptions and the reference under `docs/reference`,
//! so they are written for operators. Run `just generate` after changing one.

// Clippy takes the repeated `printcolumn` attributes for mistakes.
#![allow(clippy::duplicated_attributes)]

pub mod ceph;
pub mod clusters;
pub mod condition;
pub mod keystone;
pub mod kvm;
pub mod machines;
pub mod naming;
pub mod ovs;
pub mod units;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;

/// Every CRD that Drover installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let hosts = [kvm::Hypervisor::crd(), kvm::Eviction::crd(), kvm::Migration::crd(), ovs::OvsNode::crd()];
    hosts
        .into_iter()
        .chain(keystone::crds())
        .chain([ceph::RemoteCluster::crd(), ceph::RemoteArbiter::crd()])
        .chain(machines::crds())
        .chain(clusters::crds())
        .map(|mut crd| {
            let roots = crd.spec.versions.iter_mut().filter_map(|it| it.schema.as_mut()?.open_api_v3_schema.as_mut());
            roots.filter_map(|root| root.properties.as_mut()?.get_mut("spec")).for_each(bound_numbers);
            crd
        })
        .collect()
}

/// The API server does not know the format `uint32`, and would store an object that no controller can read.
fn bound_numbers(schema: &mut JSONSchemaProps) {
    if schema.format.as_deref() == Some("uint32") {
        schema.maximum.get_or_insert(u32::MAX.into());
    }
    schema.properties.iter_mut().flat_map(|fields| fields.values_mut()).for_each(bound_numbers);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        bound_numbers(item);
    }
}
