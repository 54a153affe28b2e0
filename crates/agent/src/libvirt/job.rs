//! Migration jobs, as libvirt reports them.

use drover_rpc::v1::JobStats;
use virt::domain::Domain;
use virt::error::ErrorNumber;
use virt_sys as sys;

use super::ffi::{self, Numbers};
use crate::error::Result;

/// The statistics of the guest's outgoing migration, if it has one.
pub fn outgoing(domain: &Domain) -> Result<Option<JobStats>> {
    match ffi::job_stats(domain) {
        // It has stopped or left.
        Err(error) if matches!(error.code(), ErrorNumber::NoDomain | ErrorNumber::OperationInvalid) => Ok(None),
        result => Ok(result?.as_ref().and_then(migration_stats)),
    }
}

/// `None` for other jobs, such as saves and backups.
pub fn migration_stats(numbers: &Numbers) -> Option<JobStats> {
    let get = |name: &str| numbers.get(name).copied().unwrap_or(0);
    (get("operation") == u64::from(sys::VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT)).then(|| JobStats {
        elapsed_ms: get("time_elapsed"),
        setup_ms: get("setup_time"),
        downtime_ms: get("downtime"),
        memory_total: get("memory_total"),
        memory_processed: get("memory_processed"),
        memory_remaining: get("memory_remaining"),
        memory_rate: get("memory_bps"),
        // libvirt counts this one in pages.
        dirty_rate: get("memory_dirty_rate") * get("memory_page_size"),
        iteration: get("memory_iteration"),
        page_size: get("memory_page_size"),
        normal_pages: get("memory_normal"),
        constant_pages: get("memory_constant"),
        post_copy_requests: get("memory_postcopy_requests"),
        disk_total: get("disk_total"),
        disk_processed: get("disk_processed"),
        disk_remaining: get("disk_remaining"),
        disk_rate: get("disk_bps"),
        throttle_percent: get("auto_converge_throttle") as u32,
    })
}
