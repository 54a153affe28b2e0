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

/// A size in a spec: a number in the field's own unit, or a quantity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Size {
    Number(i64),
    Text(String),
}

impl Default for Size {
    fn default() -> Self {
        Self::Number(0)
    }
}

impl Size {
    /// `None` unless it is a size above zero. A number counts in `unit`, in quotes too.
    pub fn bytes(&self, unit: u64) -> Option<u64> {
        let bytes = match self {
            Self::Number(number) => u64::try_from(*number).ok()?.checked_mul(unit),
            Self::Text(text) => match text.trim().parse::<f64>() {
                Ok(number) => Some((number * unit as f64) as u64),
                Err(_) => parse_size::parse_size(text.trim()).ok(),
            },
        };
        bytes.filter(|bytes| (1..1 << 60).contains(bytes))
    }

    pub fn exactly(bytes: u64) -> Self {
        Self::Text(format!("{bytes}B"))
    }
}

impl JsonSchema for Size {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let pattern = r"^ *[0-9]{1,18}(\.[0-9]+)? *([KkMmGgTt][Ii]?)?[Bb]? *$";
        schemars::json_schema!({"x-kubernetes-int-or-string": true, "pattern": pattern, "minimum": 1})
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
    fn a_size_is_in_its_fields_unit_unless_it_has_its_own() {
        let sizes = [Size::Number(8192), Size::Text("8192".into()), Size::Text("8Gi".into()), Size::exactly(8 << 30)];
        assert_eq!(sizes.map(|size| size.bytes(MIB)), [Some(8 << 30); 4]);
        assert_eq!(
            [Size::Number(-1), Size::Number(i64::MAX), Size::Text("0".into())].map(|size| size.bytes(MIB)),
            [None; 3]
        );
    }

    #[test]
    fn durations_read_as_in_go() {
        for (millis, text) in [(0, "0s"), (70, "70ms"), (45_000, "45s"), (65_200, "1m5.2s"), (3_600_000, "1h0m0s")] {
            assert_eq!(duration(Duration::from_millis(millis)), text);
        }
    }
}
