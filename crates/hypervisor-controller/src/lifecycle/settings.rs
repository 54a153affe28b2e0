//! What the operator can set in the ConfigMap `drover-hypervisor-config`. docs/nova.md explains each value.

use std::time::Duration;

use drover_runtime::time_setting;
use serde::{Deserialize, Deserializer};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Tunables {
    pub test_flavor: Option<String>,
    pub test_image: Option<String>,
    pub test_network_id: Option<String>,
    pub test_console_text: Option<String>,
    #[serde(deserialize_with = "a_second_or_more")]
    pub test_timeout: Duration,
    #[serde(deserialize_with = "a_second_or_more")]
    pub resync: Duration,
}

impl Default for Tunables {
    fn default() -> Self {
        Self {
            test_flavor: None,
            test_image: None,
            test_network_id: None,
            test_console_text: None,
            test_timeout: Duration::from_mins(5),
            resync: Duration::from_secs(30),
        }
    }
}

fn a_second_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let time = Some(time_setting(input)?).filter(|time| time.as_secs() > 0);
    time.ok_or_else(|| serde::de::Error::custom("the time must be a second or more"))
}
