//! The `kvm.c5c3.io` group: hosts, drains and moves.

pub mod eviction;
pub mod hypervisor;
pub mod migration;
pub mod recovery;
pub mod update;

pub use eviction::{Eviction, EvictionSpec, EvictionStatus};
pub use hypervisor::{Hypervisor, HypervisorSpec, HypervisorStatus};
pub use migration::{Migration, MigrationSpec, MigrationStatus};
