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

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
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
        .collect()
}
