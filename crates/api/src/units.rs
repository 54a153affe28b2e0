//! Sizes and times as they appear in objects.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MIB: u64 = 1 << 20;

const SUFFIXES: [&str; 6] = ["", "Ki", "Mi", "Gi", "Ti", "Pi"];

/// A Kubernetes quantity such as `16Gi`, exact where that is short and otherwise to four digits or more.
pub fn quantity(bytes: u64) -> String {
    let (mut amount, mut unit) = (bytes, 0);
    while unit + 1 < SUFFIXES.len() && amount >= 1024 && (amount % 1024 == 0 || amount >= 1024 * 1024) {
        amount = amount.saturating_add(512) / 1024;
        unit += 1;
    }
    format!("{amount}{}", SUFFIXES[unit])
}

/// The inverse of [`quantity`].
pub fn bytes(quantity: &str) -> Option<u64> {
    let digits = quantity.trim_end_matches(char::is_alphabetic);
    let unit = SUFFIXES.iter().position(|suffix| *suffix == &quantity[digits.len()..])?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * unit))
}

/// A duration as Go writes it, to the millisecond: `45s`, `1m5.2s`, `70ms`.
pub fn duration(time: Duration) -> String {
    let millis = time.as_millis();
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, (millis % 60_000) as f64 / 1000.0);
    match millis {
        1..1000 => format!("{millis}ms"),
        ..60_000 => format!("{seconds}s"),
        60_000..3_600_000 => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}

/// A duration in a spec, as Go writes it. It is kept as text so that it is written back as it was given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Interval(
    #[schemars(length(max = 32), regex(pattern = r"^(0|([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h))+)$"))] pub String,
);

impl Interval {
    pub fn get(&self) -> Duration {
        // The schema admits nothing else.
        self.0.parse::<kube::core::Duration>().map_or(Duration::ZERO, Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short_and_close() {
        for (size, text) in [(0, "0"), (4096, "4Ki"), (100 * MIB, "100Mi"), (16 << 30, "16Gi"), (1536 * MIB, "1536Mi")]
        {
            assert_eq!(quantity(size), text);
            assert_eq!(bytes(text), Some(size));
        }
        assert_eq!(quantity(34_567_890), "33758Ki");
        assert_eq!(bytes("1.5 GiB"), None);
    }

    #[test]
    fn durations_read_as_in_go() {
        for (millis, text) in [(0, "0s"), (70, "70ms"), (45_000, "45s"), (65_200, "1m5.2s"), (3_600_000, "1h0m0s")] {
            assert_eq!(duration(Duration::from_millis(millis)), text);
        }
    }
}
