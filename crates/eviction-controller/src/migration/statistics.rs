//! libvirt's job statistics, in a status's units.

use std::time::Duration;

use drover_api::kvm::MigrationStatus;
use drover_api::kvm::migration::Statistics;
use drover_api::units;
use drover_rpc::v1::Departure;

fn time(millis: u64) -> String {
    units::duration(Duration::from_millis(millis))
}

/// Copies a running job's figures once for each second of it. Every write wakes the reconciler again.
pub fn copy_now_and_then(departure: &Departure, status: &mut MigrationStatus) {
    let elapsed = departure.stats.map(|stats| time(stats.elapsed_ms / 1000 * 1000));
    if elapsed != status.statistics.time_elapsed {
        copy(departure, status);
        status.statistics.time_elapsed = elapsed;
    }
}

pub fn copy(departure: &Departure, status: &mut MigrationStatus) {
    let Some(stats) = departure.stats else { return };
    let size = |bytes| Some(units::quantity(bytes));
    let remaining = stats.memory_remaining + stats.disk_remaining;
    let headway = (stats.memory_rate + stats.disk_rate).saturating_sub(stats.dirty_rate);
    status.statistics = Statistics {
        time_elapsed: Some(time(stats.elapsed_ms)),
        time_remaining: remaining.checked_div(headway).map(|seconds| time(seconds * 1000)),
        setup_time: Some(time(stats.setup_ms)),
        downtime: Some(time(stats.downtime_ms)),
        data_total: size(stats.memory_total + stats.disk_total),
        data_processed: size(stats.memory_processed + stats.disk_processed),
        data_remaining: size(remaining),
        mem_total: size(stats.memory_total),
        mem_processed: size(stats.memory_processed),
        mem_remaining: size(stats.memory_remaining),
        mem_bps: size(stats.memory_rate),
        mem_dirty_rate: size(stats.dirty_rate),
        mem_iteration: Some(stats.iteration),
        mem_page_size: size(stats.page_size),
        mem_normal: Some(stats.normal_pages),
        mem_constant: Some(stats.constant_pages),
        mem_postcopy_requests: Some(stats.post_copy_requests),
        disk_total: size(stats.disk_total),
        disk_processed: size(stats.disk_processed),
        disk_remaining: size(stats.disk_remaining),
        disk_bps: size(stats.disk_rate),
        auto_converge_throttle: Some(stats.throttle_percent.to_string()),
        time_throttled: Some(time(departure.throttled_ms)),
    };
}

#[cfg(test)]
mod tests {
    use drover_rpc::v1::JobStats;

    use super::*;

    #[test]
    fn the_time_that_remains_allows_for_dirtying() {
        let figures = |dirty_rate| {
            let stats = JobStats {
                memory_remaining: 4096,
                disk_remaining: 2048,
                memory_rate: 2048,
                disk_rate: 1024,
                dirty_rate,
                ..Default::default()
            };
            let mut status = MigrationStatus::default();
            copy(&Departure { stats: Some(stats), ..Departure::default() }, &mut status);
            status.statistics
        };
        assert_eq!([1024, 4096].map(|rate| figures(rate).time_remaining), [Some("3s".into()), None]);
        let Statistics { data_remaining, mem_remaining, disk_remaining, mem_dirty_rate, .. } = figures(1024);
        assert_eq!(
            [data_remaining, mem_remaining, disk_remaining, mem_dirty_rate].map(Option::unwrap),
            ["6Ki", "4Ki", "2Ki", "1Ki"]
        );
    }
}
