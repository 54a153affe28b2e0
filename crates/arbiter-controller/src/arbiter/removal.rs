//! Takes an arbiter away without costing Ceph its quorum.
//!
//! The ID is unlisted while the monitor runs, Rook takes it out of the monmap, and only then does the pod go.

use std::time::Duration;

use drover_api::ceph::arbiter::{CEPH_CLUSTER_CONFIGURED, SITE_LOST_ANNOTATION};
use drover_api::ceph::{RemoteCluster, State};
use drover_api::condition::Finding;
use drover_runtime::{Next, key};
use jiff::Timestamp;
use kube::ResourceExt;

use super::Pass;
use super::health::Health;
use super::summary::{self, reason};
use crate::context::FINALIZER;
use crate::error::Error;
use crate::ids::{self, Standing};
use crate::manifests;
use crate::quorum::Quorum;
use crate::site::Site;

/// Ceph sends no events.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, Eq)]
enum Step {
    /// Ceph needs its vote.
    Stay,
    Unlist,
    /// Ceph is between quorums.
    AwaitQuorum,
    /// It may be in the monmap, and there is no way to ask.
    AwaitAnswer,
    TearDown,
}

struct Seen<'a> {
    quorum: Option<&'a Quorum>,
    is_running: bool,
    /// It has just started, and may enter the monmap at any moment.
    is_joining: bool,
    was_in_monmap: bool,
    /// The other monitors that are unlisted. `None` if the CephCluster is gone.
    leaving: Option<Vec<&'a str>>,
}

fn decide(id: &str, seen: &Seen) -> Step {
    let step = match seen.quorum {
        Some(quorum) if quorum.stands() => match quorum.address_of(id) {
            None => Step::TearDown,
            Some(_) => match &seen.leaving {
                Some(leaving) if quorum.survives_removal_of(id, leaving) => Step::Unlist,
                None if quorum.survives_restart_of(id, &[]) => Step::TearDown,
                _ => return Step::Stay,
            },
        },
        Some(quorum) if seen.was_in_monmap || seen.is_joining || !quorum.is_blank() => Step::AwaitQuorum,
        None if seen.was_in_monmap || seen.is_running => Step::AwaitAnswer,
        _ => Step::TearDown,
    };
    // With no CephCluster, nobody is left to edit the monmap.
    if seen.leaving.is_some() { step } else { Step::TearDown }
}

async fn tear_down(site: &Site, name: &str) -> Result<(), Error> {
    site.delete(&site.deployments, name).await?;
    site.delete(&site.secrets, name).await?;
    site.delete(&site.config_maps, name).await?;
    site.delete(&site.config_maps, &manifests::leaving_name(name)).await?;
    site.delete(&site.services, name).await
}

impl Pass<'_> {
    pub async fn remove(&mut self, cluster: Option<&RemoteCluster>, site: Option<&Site>) -> Result<Next, Error> {
        self.status.state = State::Deleting;
        let ending = match self.status.mon_id.clone().zip(self.status.remote_name.clone()) {
            Some((id, name)) => {
                // Its kubeconfig may be corrected even now.
                if cluster.is_some() {
                    self.keep_inline_cluster(cluster).await?;
                }
                let site = self.report_site(cluster, site);
                self.leave(site, &id, &name).await?
            }
            None => Ok(Standing::Released),
        };
        let standing = match ending {
            Ok(standing) => standing,
            Err(obstacle) => {
                summary::announce(self.status, State::Deleting, obstacle);
                return Ok(Next::After(POLL_INTERVAL));
            }
        };
        if let Some(ceph) = self.context.rook.cluster_of(self.arbiter)
            && let Some(id) = self.status.mon_id.as_deref().or(ids::claimed_by(&ceph, &key(self.arbiter)))
        {
            self.set_standing(&ceph, id, standing).await?;
        }
        self.context.arbiters.set_finalizer(self.arbiter, FINALIZER, false).await?;
        *self.status = self.stored();
        Ok(Next::OnChange)
    }

    /// Takes one step. Returns what becomes of the ID once the site is done with, or else what is awaited.
    async fn leave(&mut self, site: Option<&Site>, id: &str, name: &str) -> Result<Result<Standing, Finding>, Error> {
        let ceph = self.context.rook.cluster_of(self.arbiter);
        let health = self.observe(site).await;
        let lost = self.arbiter.annotations().get(SITE_LOST_ANNOTATION);
        // The annotation may be left from an outage that is over, so at a site that answers one silence is not enough.
        let is_silent = site.is_none() || (health.is_long_absent && !health.quorum().is_some_and(Quorum::stands));
        if is_silent && lost.is_some_and(|value| value.trim().eq_ignore_ascii_case("true")) {
            match site {
                // It may be voting.
                Some(site) if health.quorum().is_none() && health.knock == Some(Ok(())) => {
                    site.ensure(&site.config_maps, &manifests::leaving(name)).await?;
                }
                Some(site) => tear_down(site, name).await?,
                None => {}
            }
            return Ok(Ok(Standing::Lost));
        }
        let way_out =
            format!("If the site is gone for good, annotate this RemoteArbiter with {SITE_LOST_ANNOTATION}=true");
        let Some(site) = site else {
            let message = format!("The monitor cannot be removed until its RemoteCluster is ready. {way_out}");
            return Ok(Err(Finding::unknown("SiteUnreachable", message)));
        };

        let restarting = ceph.as_deref().and_then(ids::restarting).filter(|other| *other != id);
        let quorum = health.quorum().map(|quorum| quorum.clone().without_vote_of(restarting.unwrap_or_default()));
        let seen = Seen {
            quorum: quorum.as_ref(),
            is_running: health.is_running(),
            is_joining: health.has_just_started(Timestamp::now()),
            was_in_monmap: self.status.in_monmap,
            leaving: ceph.as_deref().map(ids::unlisted),
        };
        let step = decide(id, &seen);
        Ok(Err(match (step, &ceph) {
            // Once the pod has gone, only the stored status can tell that this was safe.
            (Step::TearDown, Some(_)) if self.stored().in_monmap => {
                Finding::no(reason::LEAVING, format!("{id} has left the monmap"))
            }
            (Step::TearDown, _) => {
                tear_down(site, name).await?;
                if site.pods_of(name).is_empty() {
                    return Ok(Ok(Standing::Released));
                }
                Finding::no(reason::LEAVING, format!("Waiting for the monitor's pod to stop. {way_out}"))
            }
            (Step::Unlist, Some(ceph)) => {
                site.ensure(&site.config_maps, &manifests::leaving(name)).await?;
                self.set_standing(ceph, id, Standing::Unlisted).await?;
                self.status
                    .conditions
                    .set(CEPH_CLUSTER_CONFIGURED, Finding::no(reason::LEAVING, format!("{id} is unlisted")));
                let count = ceph.spec.mon.count;
                let message = format!(
                    "Waiting for Rook to take {id} out of the monmap, for which it wants its own {count} monitors in quorum"
                );
                Finding::no(reason::LEAVING, message)
            }
            (Step::Stay | Step::Unlist, _) => {
                if let Some(ceph) = &ceph {
                    self.set_standing(ceph, id, Standing::Listed).await?;
                    self.status.conditions.set(CEPH_CLUSTER_CONFIGURED, super::listed(id));
                }
                site.delete(&site.config_maps, &manifests::leaving_name(name)).await?;
                self.keep_running(site, &health).await?;
                let absent = seen.quorum.map_or_default(Quorum::absentees).join(", ");
                Finding::no(
                    "NeededForQuorum",
                    format!("Ceph would lose quorum without {id}. Waiting for these monitors to return: {absent}"),
                )
            }
            (step @ (Step::AwaitQuorum | Step::AwaitAnswer), _) => {
                site.ensure(&site.config_maps, &manifests::leaving(name)).await?;
                self.keep_running(site, &health).await?;
                if step == Step::AwaitQuorum {
                    Finding::no(reason::LEAVING, format!("Waiting for {id} to see a quorum. {way_out}"))
                } else {
                    Finding::unknown(
                        "CephSilent",
                        format!("Ceph cannot be asked whether {id} is in the monmap. {way_out}"),
                    )
                }
            }
        }))
    }

    /// A deletion can wait for days, and just while the monitor matters most.
    async fn keep_running(&mut self, site: &Site, health: &Health) -> Result<(), Error> {
        if let Some(source) = self.read_rook().await? {
            self.deploy(site, &source, health).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quorum::tests::quorum;

    fn step(letters: Option<&str>, was_in_monmap: bool, leaving: Option<&[&str]>) -> Step {
        let (quorum, leaving) = (letters.map(quorum), leaving.map(Vec::from));
        decide(
            "x",
            &Seen { quorum: quorum.as_ref(), is_running: quorum.is_some(), is_joining: false, was_in_monmap, leaving },
        )
    }

    #[test]
    fn the_pod_goes_only_once_it_is_out_of_the_monmap() {
        for (letters, wanted) in [
            (Some("ABCDX"), Step::Unlist),
            (Some("ABCDx"), Step::Unlist),
            (Some("abCDX"), Step::Stay),
            (Some("abcdx"), Step::AwaitQuorum),
            (Some("abcd"), Step::AwaitQuorum),
            (Some(""), Step::AwaitQuorum),
            (None, Step::AwaitAnswer),
            (Some("ABCD"), Step::TearDown),
        ] {
            assert_eq!(step(letters, true, Some(&[])), wanted, "{letters:?}");
        }
    }

    #[test]
    fn two_arbiters_do_not_each_count_on_the_other() {
        assert_eq!(step(Some("AbXY"), true, Some(&[])), Step::Unlist);
        assert_eq!(step(Some("AbXY"), true, Some(&["y"])), Step::Stay);
    }

    #[test]
    fn nothing_is_awaited_for_a_monitor_that_never_joined_or_a_cluster_that_is_gone() {
        assert_eq!(step(None, false, Some(&[])), Step::TearDown);
        assert_eq!(step(Some(""), false, Some(&[])), Step::TearDown);
        assert_eq!(step(Some("abx"), true, None), Step::TearDown);
        assert_eq!(step(Some("ABX"), true, None), Step::TearDown);
        assert_eq!(step(Some("ABCdXy"), true, None), Step::Stay);
    }

    #[test]
    fn a_monitor_that_is_copying_the_store_is_waited_for() {
        let blank = quorum("");
        let seen = Seen {
            quorum: Some(&blank),
            is_running: true,
            is_joining: true,
            was_in_monmap: false,
            leaving: Some(vec![]),
        };
        assert_eq!(decide("x", &seen), Step::AwaitQuorum);
    }
}
