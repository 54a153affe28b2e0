//! Metrics on drains and moves.

use std::time::Duration;

use drover_api::kvm::{Eviction, Migration};
use drover_rpc::v1::Departure;
use drover_runtime::Cache;
use drover_runtime::metrics::{Histograms, Labels, Metrics, durations};
use kube::ResourceExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

pub struct MoveMetrics {
    results: Family<Labels, Counter>,
    bytes: Counter,
    durations: Histograms,
    pauses: Histograms,
    drains: Histograms,
}

impl MoveMetrics {
    pub fn register(metrics: &Metrics, evictions: &Cache<Eviction>, migrations: &Cache<Migration>) -> Self {
        let this = Self {
            results: Family::default(),
            bytes: Counter::default(),
            durations: durations(),
            pauses: durations(),
            drains: durations(),
        };
        metrics.register("migrations", "Moves that ended, by result", &this.results);
        metrics.register("migration_sent_bytes", "Memory and disk sent by moves that ended", &this.bytes);
        metrics.register("migration_duration_seconds", "How long completed moves took", &this.durations);
        metrics.register("migration_pause_seconds", "How long completed moves paused their guests", &this.pauses);
        metrics.register("drain_duration_seconds", "From an Eviction's creation to an empty host", &this.drains);
        // So that the first failure shows as an increase.
        for result in ["completed", "failed", "cancelled"] {
            _ = this.results.get_or_create(&vec![("result", result.into())]);
        }

        let per_eviction = |name, help, count: fn(&drover_api::kvm::EvictionStatus) -> usize| {
            let evictions = evictions.clone();
            metrics.gauge(name, help, move || {
                let sample = |eviction: &Eviction| {
                    let labels =
                        vec![("eviction", eviction.name_any()), ("hypervisor", eviction.spec.hypervisor.clone())];
                    Some((labels, count(eviction.status.as_ref()?) as f64))
                };
                evictions
                    .filter(|eviction| !eviction.spec.dry_run)
                    .iter()
                    .filter_map(|eviction| sample(eviction))
                    .collect()
            });
        };
        per_eviction("eviction_outstanding_instances", "Guests still on the host", |status| {
            status.outstanding_instances.len()
        });
        per_eviction("eviction_blocked_instances", "Guests that cannot move", |status| status.blockers.len());

        let migrations = migrations.clone();
        metrics.gauge("migration_active", "One for each move under way, with the reason of its condition", move || {
            let sample = |migration: &Migration| {
                let state = migration.status.as_ref()?.conditions.reason(drover_api::kvm::migration::SUCCEEDED)?;
                Some((vec![("migration", migration.name_any()), ("state", state.into())], 1.0))
            };
            migrations.filter(Migration::is_active).iter().filter_map(|migration| sample(migration)).collect()
        });
        this
    }

    pub fn move_ended(&self, result: &str, departure: Option<&Departure>) {
        self.results.get_or_create(&vec![("result", result.into())]).inc();
        let Some(stats) = departure.and_then(|departure| departure.stats) else { return };
        self.bytes.inc_by(stats.memory_processed + stats.disk_processed);
        if departure.is_some_and(|departure| departure.completed) {
            self.durations.get_or_create(&Vec::new()).observe(stats.elapsed_ms as f64 / 1000.0);
            self.pauses.get_or_create(&Vec::new()).observe(stats.downtime_ms as f64 / 1000.0);
        }
    }

    pub fn drain_ended(&self, took: Duration) {
        self.drains.get_or_create(&Vec::new()).observe(took.as_secs_f64());
    }
}
