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
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, ValidationRule,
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
            roots.filter_map(|root| root.properties.as_mut()?.get_mut("spec")).for_each(bound_values);
            crd
        })
        .collect()
}

/// Keeps the API server from storing a number or a time that our types cannot hold.
fn bound_values(schema: &mut JSONSchemaProps) {
    match schema.format.as_deref() {
        Some("uint32") => _ = schema.maximum.get_or_insert(u32::MAX.into()),
        Some("date-time") => schema.x_kubernetes_validations.get_or_insert_default().push(ValidationRule {
            rule: "self < timestamp('9999-12-30T00:00:00Z')".into(),
            message: Some("is too late; leave it out for never".into()),
            ..ValidationRule::default()
        }),
        _ => {}
    }
    schema.properties.iter_mut().flat_map(|fields| fields.values_mut()).for_each(bound_values);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        bound_values(item);
    }
}
