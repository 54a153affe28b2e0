//! Samples guests' memory, so that the scheduler knows what a move will cost before it starts one.

use std::collections::HashMap;
use std::time::Duration;

use drover_rpc::v1::{InstanceState, Measurement};
use virt::connect::Connect;

use super::{ffi, guest};
use crate::error::Result;
use crate::state::Shared;

const SAMPLING_SECONDS: u8 = 1;
/// For QEMU to hash the sampled pages a second time.
const SLACK: Duration = Duration::from_millis(100);
/// QEMU skips smaller blocks of memory.
const SMALLEST_SAMPLED: u64 = 128 << 20;

/// A guest that cannot be measured is left out.
pub fn sample(connection: &Connect, ids: &[String], state: &Shared) -> Result<HashMap<String, Measurement>> {
    let mut sampled = Vec::new();
    for id in ids {
        // Starting a sample would wait for a running migration to end.
        let worth_sampling = state.read(|state| {
            let instance = state.instances.get(id).filter(|instance| instance.state() == InstanceState::Running);
            instance.is_some_and(|instance| instance.memory_bytes() >= SMALLEST_SAMPLED)
                && !state.departures.values().any(|departure| departure.instance_id == *id && !departure.ended)
        });
        if worth_sampling
            && let Some(domain) = guest::lookup(connection, id)?
            && ffi::start_sampling(&domain, SAMPLING_SECONDS.into()).is_ok()
        {
            sampled.push((id, domain));
        }
    }
    if !sampled.is_empty() {
        std::thread::sleep(Duration::from_secs(SAMPLING_SECONDS.into()) + SLACK);
    }
    let measure = |(id, domain): (&String, _)| {
        let numbers = ffi::memory_stats(&domain).ok()?;
        let resident_bytes = numbers.get("balloon.rss").map(|kib| kib << 10);
        let dirty_rate = numbers.get("dirtyrate.megabytes_per_second").map(|mib| mib << 20);
        Some((id.clone(), Measurement { resident_bytes, dirty_rate }))
    };
    Ok(sampled.into_iter().filter_map(measure).collect())
}
