//! What to do about a guest that dirties memory as fast as it is sent.
//!
//! The rungs: it gets the link alone ([`super::pace`]); QEMU throttles it; its pause is raised to the ceiling; it
//! switches to post-copy if that was opted into; and otherwise the move is aborted, which leaves the guest unharmed.

use drover_rpc::v1::{AbortCause, Departure, MigrationOptions, MovePolicy, Tuning};

const THROTTLE_STEP: u32 = 20;
/// QEMU never takes more.
const FULL_THROTTLE: u32 = 99;
/// How many times its memory may be sent before throttling counts as having failed. QEMU needs up to two for a step.
const LAPS_WITH_THROTTLE: f64 = 14.0;
const LAPS_WITHOUT_THROTTLE: f64 = 4.0;
/// Passes at the highest pause before giving up. The first of them began under the lower one.
const LAST_PASSES: u64 = 3;
const STALL_LIMIT_MS: u64 = 120_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rules {
    /// The pause that a move aims for.
    pub pause_ms: u64,
    pub max_pause_ms: u64,
    pub max_throttle_percent: u32,
    pub post_copy: bool,
}

#[derive(Debug, PartialEq)]
pub enum Order {
    Tune(Tuning),
    Abort(AbortCause),
}

impl Rules {
    /// A guest's own policy overrides the fleet's.
    #[must_use]
    pub fn with(self, policy: Option<&MovePolicy>) -> Self {
        let Some(policy) = policy else { return self };
        let max_pause_ms = policy.max_pause_ms.unwrap_or(self.max_pause_ms);
        Self {
            pause_ms: self.pause_ms.min(max_pause_ms),
            max_pause_ms,
            max_throttle_percent: policy.max_throttle_percent.unwrap_or(self.max_throttle_percent),
            post_copy: policy.post_copy.unwrap_or(self.post_copy),
        }
    }

    pub fn options(&self, connections: u32) -> MigrationOptions {
        MigrationOptions {
            throttle_step_percent: THROTTLE_STEP.min(self.max_throttle_percent),
            allow_post_copy: self.post_copy,
            connections,
        }
    }

    pub fn first_tuning(&self, bandwidth_mib: u64) -> Tuning {
        Tuning { bandwidth_mib, max_pause_ms: self.pause_ms, post_copy: false }
    }

    /// The move's next order, or `None` if it should carry on as it is.
    pub fn order(&self, departure: &Departure, bandwidth_mib: u64) -> Option<Order> {
        let (stats, now, options) =
            (departure.stats.unwrap_or_default(), departure.tuning?, departure.options.unwrap_or_default());
        let abort = |reason: &str, message| Some(Order::Abort(AbortCause { reason: reason.into(), message }));
        if departure.ended || departure.completed || departure.abort.is_some() || now.post_copy {
            return None;
        }
        if departure.stalled_ms > STALL_LIMIT_MS {
            return abort("Stalled", format!("nothing was sent for {} s", STALL_LIMIT_MS / 1000));
        }

        let laps = stats.memory_processed as f64 / stats.memory_total.max(1) as f64;
        let next_throttle = (stats.throttle_percent + options.throttle_step_percent).min(FULL_THROTTLE);
        let is_at_last_step = stats.throttle_percent >= FULL_THROTTLE
            || (stats.throttle_percent > 0 && next_throttle > self.max_throttle_percent);
        let allowed_laps = if options.throttle_step_percent == 0 { LAPS_WITHOUT_THROTTLE } else { LAPS_WITH_THROTTLE };
        let throttling_is_spent = is_at_last_step || laps > allowed_laps;
        let passes_since_raise = stats.iteration.saturating_sub(departure.pause_set_in_iteration);
        let pause_is_spent =
            throttling_is_spent && now.max_pause_ms >= self.max_pause_ms && passes_since_raise > LAST_PASSES;

        let mut wanted = Tuning { bandwidth_mib, ..now };
        // QEMU has no cap of its own to set, so a step over the guest's is answered at once.
        if pause_is_spent || stats.throttle_percent > self.max_throttle_percent {
            if !options.allow_post_copy {
                let (dirty, sent, throttle) = (stats.dirty_rate >> 20, stats.memory_rate >> 20, stats.throttle_percent);
                let limits =
                    format!("even when throttled by {throttle}% and allowed a pause of {} ms", now.max_pause_ms);
                return abort(
                    "DidNotConverge",
                    format!("it dirties {dirty} MiB/s and {sent} MiB/s are sent, {limits}"),
                );
            }
            wanted = Tuning { bandwidth_mib: 0, post_copy: true, ..now };
        } else if throttling_is_spent {
            wanted.max_pause_ms = self.max_pause_ms;
        }
        (wanted != now).then_some(Order::Tune(wanted))
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use drover_rpc::v1::JobStats;

    use super::*;

    const RULES: Rules = Rules { pause_ms: 300, max_pause_ms: 2000, max_throttle_percent: 99, post_copy: false };

    /// The order for a move in its tenth pass, whose pause was last set in the pass `raised_in`.
    fn order(rules: Rules, throttle_percent: u32, max_pause_ms: u64, raised_in: u64) -> Option<Order> {
        let departure = Departure {
            stats: Some(JobStats {
                iteration: 10,
                memory_total: 10,
                memory_processed: 30,
                throttle_percent,
                ..JobStats::default()
            }),
            tuning: Some(Tuning { max_pause_ms, ..Tuning::default() }),
            options: Some(rules.options(1)),
            pause_set_in_iteration: raised_in,
            ..Departure::default()
        };
        rules.order(&departure, 0)
    }

    #[test]
    fn each_rung_is_tried_before_the_next() {
        assert_eq!(order(RULES, 80, 300, 0), None);
        assert_eq!(order(RULES, 99, 300, 0), Some(Order::Tune(Tuning { max_pause_ms: 2000, ..Tuning::default() })));
        assert_eq!(order(RULES, 99, 2000, 9), None);
        assert_matches!(order(RULES, 99, 2000, 5), Some(Order::Abort(cause)) if cause.reason == "DidNotConverge");
        assert_matches!(
            order(Rules { post_copy: true, ..RULES }, 99, 2000, 5),
            Some(Order::Tune(Tuning { post_copy: true, .. }))
        );
    }

    #[test]
    fn a_guests_own_caps_hold() {
        let rules = RULES.with(Some(&MovePolicy {
            max_throttle_percent: Some(30),
            max_pause_ms: Some(100),
            ..MovePolicy::default()
        }));
        assert_eq!(rules.first_tuning(0).max_pause_ms, 100);
        assert_matches!(order(rules, 40, 100, 10), Some(Order::Abort(_)));
        assert_eq!(Rules { max_throttle_percent: 0, ..RULES }.options(1).throttle_step_percent, 0);
    }
}
