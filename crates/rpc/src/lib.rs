//! The gRPC API generated from `proto/`, its TLS set-up, and the arithmetic that both ends must agree on.

pub mod credentials;
mod dial;
mod messages;
pub mod room;
pub mod seed;
pub mod tls;

#[allow(clippy::pedantic, clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("drover.v1");
}

use std::error::Error;
use std::time::Duration;

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// The header in which a controller says which leader it is.
pub const TERM_HEADER: &str = "drover-term";
/// The header that says which controller the term is of.
pub const CALLER_HEADER: &str = "drover-caller";
/// The longest that a `Watch` stays silent.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// The bandwidth of a move that waits for its turn, in MiB/s. Zero would mean no limit.
pub const TRICKLE: u64 = 1;
/// Room for the description of ten thousand guests.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Why a gRPC call failed. The layers above the cause say only "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    match (error.source(), error.downcast_ref::<tonic::Status>()) {
        (Some(source), _) => root_cause(source),
        (None, Some(status)) => status.message().to_owned(),
        // rustls explains this with a link to its manual.
        (None, None) if error.to_string().contains("close_notify") => "the connection was cut".into(),
        (None, None) => error.to_string(),
    }
}

/// `HOST[:PORT]` without its port, and without the brackets of an IPv6 address.
pub fn host_of(address: &str) -> &str {
    let split = address.rsplit_once(':').filter(|_| !address.ends_with(']'));
    split.map_or(address, |(host, _port)| host).trim_matches(['[', ']'])
}
