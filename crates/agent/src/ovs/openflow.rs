//! Just enough OpenFlow to count a bridge's flows, in whichever of 1.0 to 1.5 the bridge allows.

use std::io;
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

const V1_0: u8 = 1;
const V1_5: u8 = 6;
const HELLO: u8 = 0;
const ERROR: u8 = 1;
const AGGREGATE: u8 = 2;
const ALL_TABLES: u8 = 0xff;
const HEADER_BYTES: usize = 8;
/// The header of a statistic in 1.5's lists: the basic class, the flow count, four bytes.
const FLOW_COUNT_FIELD: [u8; 4] = [0x80, 0x02, 3 << 1, 4];

/// The type of a statistics request, which the reply's follows.
fn request_type(version: u8) -> u8 {
    if version == V1_0 { 16 } else { 18 }
}

fn message(version: u8, kind: u8, body: &[u8]) -> Vec<u8> {
    let [high, low] = ((HEADER_BYTES + body.len()) as u16).to_be_bytes();
    [&[version, kind, high, low, 0, 0, 0, 1], body].concat()
}

/// Asks for the totals of all flows in all tables.
fn aggregate_request(version: u8) -> Vec<u8> {
    let body = match version {
        // A match with every wildcard set, and any output port.
        V1_0 => [&[0, AGGREGATE, 0, 0][..], &[0, 0x3f, 0xff, 0xff], &[0; 36], &[ALL_TABLES, 0, 0xff, 0xff]].concat(),
        // Any output port and group, no cookie, and an empty extensible match.
        _ => [
            &[0, AGGREGATE, 0, 0, 0, 0, 0, 0][..],
            &[ALL_TABLES, 0, 0, 0],
            &[0xff; 8],
            &[0; 20],
            &[0, 1, 0, 4, 0, 0, 0, 0],
        ]
        .concat(),
    };
    message(version, request_type(version), &body)
}

fn flow_count(version: u8, reply: &[u8]) -> Option<u32> {
    let at = match version {
        V1_0 => 4 + 16,
        V1_5 => {
            let mut at = 8 + 4;
            while reply.get(at..at + 4)? != FLOW_COUNT_FIELD {
                at += 4 + usize::from(reply[at + 3]);
            }
            at + 4
        }
        _ => 8 + 16,
    };
    Some(u32::from_be_bytes(*reply.get(at..)?.first_chunk()?))
}

/// Returns a message's version, type and body.
async fn receive(stream: &mut UnixStream) -> io::Result<(u8, u8, Vec<u8>)> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let mut body = vec![0; usize::from(u16::from_be_bytes([header[2], header[3]])).saturating_sub(HEADER_BYTES)];
    stream.read_exact(&mut body).await?;
    Ok((header[0], header[1], body))
}

pub async fn count_flows(socket: &Path) -> io::Result<u32> {
    let mut stream = UnixStream::connect(socket).await?;
    // The switch greets with the newest version that the bridge allows.
    let version = receive(&mut stream).await?.0.min(V1_5);
    stream.write_all(&[message(version, HELLO, &[]), aggregate_request(version)].concat()).await?;
    loop {
        match receive(&mut stream).await? {
            (_, ERROR, _) => return Err(io::Error::other("the switch refused the request")),
            (_, kind, body) if kind == request_type(version) + 1 => {
                return flow_count(version, &body).ok_or_else(|| io::Error::other("the reply has no flow count"));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_count_is_found_after_other_statistics_and_never_in_a_cut_reply(count: u32, packets: u64, cut in 0_usize..32) {
            let reply = [&[0; 12][..], &[0x80, 0x02, 4 << 1, 8], &packets.to_be_bytes(), &FLOW_COUNT_FIELD, &count.to_be_bytes()].concat();
            prop_assert_eq!(flow_count(V1_5, &reply), Some(count));
            prop_assert_eq!(flow_count(V1_5, &reply[..cut]), None);
        }
    }
}
