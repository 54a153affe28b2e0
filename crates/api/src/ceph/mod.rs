//! The `ceph.c5c3.io` group: a Ceph monitor at a third site.

pub mod arbiter;
pub mod cluster;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::arbiter::RemoteArbiter;
pub use self::cluster::RemoteCluster;
use crate::units::Interval;

pub const READY: &str = "Ready";

const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
const DNS_NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum State {
    #[default]
    Init,
    Progressing,
    Error,
    Ready,
    Deleting,
}

fn one_minute() -> Interval {
    Interval("1m".into())
}
