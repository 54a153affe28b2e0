//! Whether a guest can move: the source describes what it depends on, and the destination checks each item.

pub mod check;
mod describe;
pub mod files;

use std::sync::Arc;

use crate::libvirt::Libvirt;
use crate::state::Shared;
use crate::storage::Storage;

/// Room for NVRAM and cloud-init seeds, which QEMU does not copy. A base image is the operator's to distribute.
const MAX_CARRIED_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub struct Preflight {
    pub libvirt: Libvirt,
    pub state: Shared,
    pub storage: Arc<Storage>,
}
