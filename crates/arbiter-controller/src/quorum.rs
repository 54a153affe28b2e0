//! What Ceph says of its monitors, and whether an address leads to one.
//!
//! Ceph is asked in the arbiter's own pod, whose `ceph` command always matches the cluster's version and key type.

use std::net::SocketAddrV4;
use std::time::Duration;

use drover_runtime::Egress;
use kube::api::AttachParams;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::error::Error;
use crate::manifests::CLIENT_CONTAINER;
use crate::site::Site;

/// The monitor knows best and answers at once. While it is down, the others are asked.
const QUESTION: &str = "timeout 3 ceph --admin-daemon /run/ceph/mon.asok mon_status ||
    timeout 5 ceph --name mon. --keyring /etc/ceph/keyring quorum_status --format json";
const QUESTION_TIME: Duration = Duration::from_secs(8);
const MAX_ANSWER_BYTES: u64 = 1 << 20;
const BANNER: &[u8; 8] = b"ceph v2\n";
const BANNER_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Deserialize)]
pub struct Quorum {
    /// Empty during an election, and when too few monitors are left.
    #[serde(rename = "quorum")]
    ranks: Vec<i64>,
    monmap: Monmap,
}

#[derive(Clone, Debug, Deserialize)]
struct Monmap {
    epoch: u64,
    mons: Vec<Member>,
}

#[derive(Clone, Debug, Deserialize)]
struct Member {
    rank: i64,
    name: String,
    /// As `IP:PORT/NONCE`.
    #[serde(default)]
    addr: String,
}

impl Quorum {
    /// Only then is the monmap sure to be current.
    pub fn stands(&self) -> bool {
        !self.ranks.is_empty()
    }

    /// Whether the answer is from a new store, which has yet to hear from any other monitor.
    pub fn is_blank(&self) -> bool {
        self.monmap.epoch == 0
    }

    /// The address that the monmap has for `id`, if it is there.
    pub fn address_of(&self, id: &str) -> Option<&str> {
        self.monmap.mons.iter().find(|member| member.name == id)?.addr.split('/').next()
    }

    fn voters(&self) -> impl Iterator<Item = &str> {
        self.monmap.mons.iter().filter(|member| self.ranks.contains(&member.rank)).map(|member| &*member.name)
    }

    pub fn includes(&self, id: &str) -> bool {
        self.voters().any(|voter| voter == id)
    }

    /// The monitors that are in the monmap and not in quorum.
    pub fn absentees(&self) -> Vec<&str> {
        self.monmap.mons.iter().map(|member| &*member.name).filter(|name| !self.includes(name)).collect()
    }

    /// As it will be once `id` has stopped.
    pub fn without_vote_of(mut self, id: &str) -> Self {
        self.ranks.retain(|rank| !self.monmap.mons.iter().any(|member| member.rank == *rank && member.name == id));
        self
    }

    pub fn survives_restart_of(&self, id: &str, leaving: &[&str]) -> bool {
        let others: Vec<_> = leaving.iter().copied().filter(|other| *other != id).collect();
        self.clone().without_vote_of(id).survives(|name| others.contains(&name) && self.includes(name))
    }

    /// Whether it would stand without `id`, whichever of the others that are `leaving` go first.
    pub fn survives_removal_of(&self, id: &str, leaving: &[&str]) -> bool {
        // The worst order takes those that vote, and leaves those that are down in the monmap.
        self.survives(|name| name == id || (leaving.contains(&name) && self.includes(name)))
    }

    fn survives(&self, goes: impl Fn(&str) -> bool) -> bool {
        let members = self.monmap.mons.iter().filter(|member| !goes(&member.name)).count();
        self.voters().filter(|voter| !goes(voter)).count() > members / 2
    }
}

pub async fn ask(site: &Site, pod: &str) -> Result<Quorum, Error> {
    let (api, params) = (site.pods.api(None), AttachParams::default().container(CLIENT_CONTAINER).stderr(false));
    let running = api.exec(pod, ["bash", "-c", QUESTION], &params);
    let mut process = site.access.call(&format!("ask Ceph through the remote pod {pod}"), running).await?;
    let mut answer = Vec::new();
    if let Some(output) = process.stdout() {
        // An answer that is cut short does not parse.
        _ = timeout(QUESTION_TIME + site.access.timeout, output.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)).await;
    }
    let silent = |_| Error::blocked("CephSilent", format!("No monitor answers in the remote pod {pod}"));
    serde_json::from_slice(&answer).map_err(silent)
}

/// A monitor can join over its own outgoing connections, so quorum does not prove that clients can reach it.
pub async fn knock(address: SocketAddrV4, egress: Egress) -> Result<(), String> {
    if let Some(objection) = egress.objection((*address.ip()).into()) {
        return Err(objection);
    }
    let mut banner = [0; BANNER.len()];
    let read = async { TcpStream::connect(address).await?.read_exact(&mut banner).await };
    match timeout(BANNER_TIME, read).await {
        Ok(Ok(_)) if banner == *BANNER => Ok(()),
        Ok(Ok(_)) => Err("what answers is not Ceph".into()),
        Ok(Err(error)) => Err(error.kind().to_string()),
        Err(_) => Err("no answer".into()),
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A letter for each monitor, which is a capital if it is in quorum.
    pub fn quorum(letters: &str) -> Quorum {
        let ranked = || (0..).zip(letters.chars());
        let member =
            |(rank, letter): (_, char)| Member { rank, name: letter.to_lowercase().collect(), addr: String::new() };
        Quorum {
            ranks: ranked().filter_map(|(rank, letter)| letter.is_uppercase().then_some(rank)).collect(),
            monmap: Monmap { epoch: (!letters.is_empty()).into(), mons: ranked().map(member).collect() },
        }
    }

    #[test]
    fn a_restart_needs_more_slack_than_a_removal() {
        assert!(quorum("ABX").survives_restart_of("x", &[]) && !quorum("AbX").survives_restart_of("x", &[]));
        assert!(quorum("ABCdXY").survives_restart_of("x", &[]) && !quorum("ABcXY").survives_restart_of("x", &["y"]));
        assert!(quorum("ABcX").survives_removal_of("x", &[]) && !quorum("ABcX").survives_restart_of("x", &[]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_removal_is_allowed_just_when_every_order_leaves_a_majority(letters in "[aA][bB]?[cC]?[dD]?[xX][yY]?[zZ]?") {
            let stands_without = |gone: &&str| {
                let left: Vec<_> = letters.chars().filter(|letter| !gone.contains(letter.to_ascii_lowercase())).collect();
                2 * left.iter().filter(|letter| letter.is_uppercase()).count() > left.len()
            };
            let safe = ["x", "xy", "xz", "xyz"].iter().all(stands_without);
            prop_assert_eq!(quorum(&letters).survives_removal_of("x", &["y", "z"]), safe);
        }
    }
}
