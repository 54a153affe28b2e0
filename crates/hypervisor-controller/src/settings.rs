//! What the operator can set in the ConfigMap `drover-hypervisor-config`. docs/nova.md, updates.md,
//! certificates.md and ha.md explain each value.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use drover_runtime::time_setting;
use serde::{Deserialize, Deserializer, Serialize};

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
    pub max_unavailable: NonZeroUsize,
    pub install_attempts: NonZeroU32,
    #[serde(deserialize_with = "a_second_or_more")]
    pub reboot_timeout: Duration,
    pub certificate_issuer: String,
    pub certificate_issuer_kind: IssuerKind,
    #[serde(deserialize_with = "longer_than_a_heartbeat")]
    pub suspect_after: Duration,
    pub max_silent_percent: u8,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum IssuerKind {
    Issuer,
    ClusterIssuer,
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
            max_unavailable: NonZeroUsize::MIN,
            install_attempts: NonZeroU32::MIN.saturating_add(2),
            reboot_timeout: Duration::from_mins(20),
            certificate_issuer: "drover-libvirt".into(),
            certificate_issuer_kind: IssuerKind::Issuer,
            suspect_after: Duration::from_secs(30),
            max_silent_percent: 25,
        }
    }
}

fn a_second_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let time = Some(time_setting(input)?).filter(|time| time.as_secs() > 0);
    time.ok_or_else(|| serde::de::Error::custom("the time must be a second or more"))
}

fn longer_than_a_heartbeat<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let time = Some(time_setting(input)?).filter(|time| *time >= crate::ha::NODE_HEARTBEAT);
    time.ok_or_else(|| serde::de::Error::custom("the time must be 12s or more, since a kubelet reports every 10s"))
}
