//! What the operator can set in the ConfigMap `drover-eviction-config`. docs/draining.md explains each value.

use std::num::NonZero;
use std::time::Duration;

use drover_fleet::schedule::Limits;
use drover_fleet::schedule::ladder::Rules;
use drover_runtime::time_setting;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// libvirt counts in MiB/s, and a move that waits its turn takes one.
const LEAST_BANDWIDTH_MIB: u64 = 4;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Tunables {
    max_per_source: NonZero<usize>,
    max_per_destination: NonZero<usize>,
    max_per_fleet: NonZero<usize>,
    #[serde(rename = "bandwidth", deserialize_with = "bandwidth_mib")]
    bandwidth_mib: Option<u64>,
    #[serde(deserialize_with = "positive_time")]
    pause: Duration,
    #[serde(deserialize_with = "positive_time")]
    max_pause: Duration,
    #[serde(deserialize_with = "percent")]
    max_throttle: u32,
    post_copy: bool,
    pub connections: NonZero<u8>,
    pub max_attempts: NonZero<usize>,
    #[serde(deserialize_with = "positive_time")]
    pub keep_finished: Duration,
}

impl Default for Tunables {
    fn default() -> Self {
        let count = |count| NonZero::new(count).unwrap_or(NonZero::<usize>::MIN);
        Self {
            max_per_source: count(4),
            max_per_destination: count(4),
            max_per_fleet: count(64),
            bandwidth_mib: None,
            pause: Duration::from_millis(300),
            max_pause: Duration::from_secs(2),
            max_throttle: 99,
            post_copy: false,
            connections: NonZero::<u8>::MIN,
            max_attempts: count(3),
            keep_finished: Duration::from_hours(1),
        }
    }
}

impl Tunables {
    pub fn limits(&self) -> Limits {
        Limits {
            per_source: self.max_per_source.get(),
            per_destination: self.max_per_destination.get(),
            per_fleet: self.max_per_fleet.get(),
            bandwidth_mib: self.bandwidth_mib,
        }
    }

    /// Those that differ from their defaults, and that only our own moves follow.
    pub fn ignored_by_nova(&self) -> impl Iterator<Item = &'static str> {
        let default = Self::default();
        let settings = [
            ("maxPerDestination", self.max_per_destination != default.max_per_destination),
            ("bandwidth", self.bandwidth_mib != default.bandwidth_mib),
            ("pause", self.pause != default.pause),
            ("maxPause", self.max_pause != default.max_pause),
            ("maxThrottle", self.max_throttle != default.max_throttle),
            ("postCopy", self.post_copy != default.post_copy),
            ("connections", self.connections != default.connections),
        ];
        settings.into_iter().filter_map(|(name, is_set)| is_set.then_some(name))
    }

    pub fn rules(&self) -> Rules {
        Rules {
            pause_ms: self.pause.min(self.max_pause).as_millis() as u64,
            max_pause_ms: self.max_pause.as_millis() as u64,
            max_throttle_percent: self.max_throttle,
            post_copy: self.post_copy,
        }
    }
}

fn bandwidth_mib<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let text = String::deserialize(input)?;
    // A small b could mean bits.
    let mib = parse_size::parse_size(&text)
        .ok()
        .map(|bytes| bytes >> 20)
        .filter(|mib| *mib >= LEAST_BANDWIDTH_MIB && !text.contains('b'));
    mib.map(Some).ok_or_else(|| {
        D::Error::custom(format!("{text:?} is not bytes per second of {LEAST_BANDWIDTH_MIB}Mi or more, such as 500Mi"))
    })
}

fn positive_time<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    Some(time_setting(input)?)
        .filter(|time| time.as_millis() > 0)
        .ok_or_else(|| D::Error::custom("the time must be above zero"))
}

fn percent<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let text = String::deserialize(input)?;
    let percent = text.trim_end_matches('%').parse().ok().filter(|percent| *percent < 100);
    percent.ok_or_else(|| D::Error::custom(format!("{text:?} is not a percentage from 0 to 99")))
}

#[cfg(test)]
mod tests {
    use drover_runtime::Settings;

    use super::*;

    fn parse(text: &str) -> Result<Tunables, String> {
        Settings::parse(text).map_err(|error| error.to_string())
    }

    #[test]
    fn text_as_people_save_it_reads_the_same() {
        let clean = parse("maxPerSource: 2\nbandwidth: 100Mi\npause: 1s\nmaxThrottle: 50\npostCopy: true").unwrap();
        let messy = "\u{feff}maxPerSource: \"2\"\r\n\r\nbandwidth: '100 MiB'\r\npause: 1000ms\r\nmaxThrottle: 50%\r\npostCopy: True\r\n";
        assert_eq!(parse(messy).unwrap(), clean);
        assert_eq!((clean.limits().bandwidth_mib, clean.rules().pause_ms), (Some(100), 1000));
        assert_eq!(parse("# nothing\n").unwrap(), Tunables::default());
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("maxPerSorce: 2", "maxPerSorce"),
            ("maxPerSource: 0", "nonzero"),
            ("pause: 300", "300ms"),
            ("bandwidth: 100Mb", "bytes"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(named), "{error}");
        }
    }
}
