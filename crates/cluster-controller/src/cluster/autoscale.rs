//! How large an autoscaled pool should be. Pure functions.

use std::time::Duration;

use drover_api::clusters::cluster::Autoscaling;
use drover_runtime::time_setting;
use serde::Deserialize;

/// What can be set in the ConfigMap `drover-cluster-config`. docs/clusters.md explains each value.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Thresholds {
    #[serde(deserialize_with = "time_setting")]
    pub grow_after: Duration,
    #[serde(deserialize_with = "time_setting")]
    pub shrink_after: Duration,
    pub idle_percent: u8,
    pub scale_to_zero: bool,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            grow_after: Duration::from_secs(30),
            shrink_after: Duration::from_mins(10),
            idle_percent: 30,
            scale_to_zero: false,
        }
    }
}

pub struct Pressure {
    /// It has its size, and no node is still joining.
    pub is_settled: bool,
    /// For how long the oldest pod that would fit has been unschedulable.
    pub wanted_for: Option<Duration>,
    /// For how long it could have done with a node less.
    pub idle_for: Option<Duration>,
}

/// `loads` are the percentages of its nodes that pods request, not counting DaemonSets.
pub fn is_idle(loads: &[u32], thresholds: &Thresholds) -> bool {
    // The others must have room for its pods, or the pool would only grow again.
    let fits = loads.iter().sum::<u32>() <= loads.len().saturating_sub(1) as u32 * 80;
    fits && loads.iter().any(|load| *load < thresholds.idle_percent.into())
}

pub fn size(now: u32, bounds: &Autoscaling, pressure: &Pressure, thresholds: &Thresholds) -> u32 {
    let wanted = match (pressure.wanted_for, pressure.idle_for) {
        _ if !pressure.is_settled => now,
        (Some(waited), _) => now + u32::from(waited >= thresholds.grow_after),
        (None, Some(idle)) if idle >= thresholds.shrink_after => now.saturating_sub(1),
        _ => now,
    };
    wanted.max(bounds.min_replicas).max((!thresholds.scale_to_zero).into()).min(bounds.max_replicas)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_last_node_is_idle_only_with_no_pod_on_it() {
        let idle = |loads: &[u32]| is_idle(loads, &Thresholds::default());
        assert_eq!([&[0][..], &[1], &[10, 60], &[10, 90], &[]].map(idle), [true, false, true, false, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_moves_by_one_within_its_bounds_and_never_shrinks_while_a_pod_waits(
            (min_replicas, more, now) in (0_u32..4, 1_u32..4, 0_u32..9),
            (is_settled, scale_to_zero) in any::<(bool, bool)>(),
            waits in prop::array::uniform2(prop::option::of(0_u64..1000)),
        ) {
            let (bounds, [wanted_for, idle_for]) = (Autoscaling { enabled: true, min_replicas, max_replicas: min_replicas + more }, waits.map(|it| it.map(Duration::from_secs)));
            let next = size(now, &bounds, &Pressure { is_settled, wanted_for, idle_for }, &Thresholds { scale_to_zero, ..Thresholds::default() });
            let allowed = min_replicas.max((!scale_to_zero).into())..=bounds.max_replicas;
            prop_assert!(allowed.contains(&next));
            if allowed.contains(&now) {
                prop_assert!(next.abs_diff(now) <= u32::from(is_settled) && (next >= now || wanted_for.is_none()));
                prop_assert_eq!(next > now, is_settled && wanted_for.is_some_and(|it| it.as_secs() >= 30) && now < bounds.max_replicas);
            }
        }
    }
}
