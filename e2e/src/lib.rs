//! Drives the lab as a person would, with kubectl, virsh and `hack/lab`. Run its users through `hack/e2e` or `just bench`.

// Everything here is a test, where a panic is the way to fail.
#![allow(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::missing_panics_doc)]

pub mod ceph;
pub mod clusters;
pub mod guest;
pub mod keystone;
pub mod lab;
pub mod machines;
pub mod nova;
pub mod shell;

pub use crate::guest::Guest;
pub use crate::lab::{HOSTS, Lab};
pub use crate::shell::{becomes, until};
