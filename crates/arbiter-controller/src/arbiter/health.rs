//! How the monitor is doing, according to its pod, to Ceph and to its address.

use std::sync::Arc;

use drover_api::ceph::arbiter::{ADDRESS_REACHABLE, ARBITER_DEPLOYMENT_READY, IN_QUORUM, RemoteArbiterStatus};
use drover_api::condition::Finding;
use drover_runtime::Egress;
use futures::future::OptionFuture;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;

use super::summary::reason;
use crate::error::{Error, quote};
use crate::manifests::{CLIENT_CONTAINER, MONITOR_CONTAINER, REVISION_ANNOTATION};
use crate::quorum::{self, Quorum};
use crate::site::Site;

/// Copying the store and an election usually fit in this.
const JOIN_TIME: SignedDuration = SignedDuration::from_secs(60);

#[derive(Default)]
pub struct Health {
    is_site_up: bool,
    pub deployment: Option<Arc<Deployment>>,
    pod: Option<Arc<Pod>>,
    /// `None` if there is no pod to ask in.
    pub answer: Option<Result<Quorum, Error>>,
    /// `None` if it has no address yet.
    pub knock: Option<Result<(), String>>,
    /// Known for sure.
    pub is_out_of_monmap: bool,
    /// It has not been seen in quorum for longer than any election takes.
    pub is_long_absent: bool,
}

fn container<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|container| container.name == name)
}

fn running_since(pod: &Pod, name: &str) -> Option<Timestamp> {
    Some(container(pod, name)?.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)
}

/// Why the monitor's container is not running, unless it is only starting.
fn pod_trouble(pod: &Pod) -> Option<Finding> {
    let (name, conditions) = (pod.name_any(), pod.status.as_ref()?.conditions.as_deref().unwrap_or_default());
    if let Some(stuck) = conditions.iter().find(|it| it.reason.as_deref() == Some("Unschedulable")) {
        let cause = quote(stuck.message.as_deref().unwrap_or_default());
        return Some(Finding::no("Unschedulable", format!("The remote pod {name} has no node: {cause}")));
    }
    let monitor = container(pod, MONITOR_CONTAINER)?;
    if let Some(ended) =
        [&monitor.state, &monitor.last_state].into_iter().find_map(|it| it.as_ref()?.terminated.as_ref())
    {
        let message = format!("The monitor exited with {}; see the log of the remote pod {name}", ended.exit_code);
        return Some(Finding::no("MonitorExited", message));
    }
    let cause = quote(monitor.state.as_ref()?.waiting.as_ref()?.message.as_ref()?);
    Some(Finding::no("CannotStart", format!("The remote pod {name} cannot start: {cause}")))
}

/// Quotas and admission rules show only here.
fn deployment_trouble(deployment: &Deployment) -> Option<Finding> {
    let failure = deployment.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == "ReplicaFailure")?;
    Some(Finding::no("CannotStart", format!("The remote site refuses the pod: {}", quote(failure.message.as_ref()?))))
}

impl Health {
    pub async fn observe(site: Option<&Site>, status: &RemoteArbiterStatus, egress: Egress) -> Self {
        let (Some(name), Some(id)) = (&status.remote_name, &status.mon_id) else { return Self::default() };
        let pods = site.map_or_default(|site| site.pods_of(name)).into_iter();
        let pod = pods
            .filter(|pod| pod.metadata.deletion_timestamp.is_none())
            .max_by_key(|pod| (running_since(pod, CLIENT_CONTAINER), pod.creation_timestamp()));

        let askable = site.zip(pod.as_ref().filter(|pod| running_since(pod, CLIENT_CONTAINER).is_some()));
        let answer = OptionFuture::from(askable.map(async |(site, pod)| quorum::ask(site, &pod.name_any()).await));
        // A Service with nothing behind it may swallow the connection, and the pass would wait for that.
        let may_run = site.is_none() || pod.is_some();
        let knock =
            async |address| if may_run { quorum::knock(address, egress).await } else { Err("it has no pod".into()) };
        let (answer, knock) = tokio::join!(answer, OptionFuture::from(status.address.map(knock)));
        let is_out_of_monmap =
            matches!(&answer, Some(Ok(quorum)) if quorum.stands() && quorum.address_of(id).is_none());
        let deployment = site.and_then(|site| site.deployments.get(name));
        let was_absent = status.conditions.get(IN_QUORUM).is_some_and(|last| {
            last.status != "True" && Timestamp::now().duration_since(last.last_transition_time.0) > JOIN_TIME
        });
        let is_long_absent = was_absent && !matches!(&answer, Some(Ok(quorum)) if quorum.includes(id));
        Self { is_site_up: site.is_some(), deployment, pod, answer, knock, is_out_of_monmap, is_long_absent }
    }

    pub fn pod_revision(&self) -> Option<&str> {
        Some(self.pod.as_ref()?.annotations().get(REVISION_ANNOTATION)?)
    }

    pub fn quorum(&self) -> Option<&Quorum> {
        self.answer.as_ref()?.as_ref().ok()
    }

    fn started(&self) -> Option<Timestamp> {
        running_since(self.pod.as_ref()?, MONITOR_CONTAINER)
    }

    pub fn is_running(&self) -> bool {
        self.started().is_some()
    }

    pub fn has_just_started(&self, now: Timestamp) -> bool {
        self.started().is_some_and(|started| now.duration_since(started) < JOIN_TIME)
    }

    pub fn report(&self, status: &mut RemoteArbiterStatus, now: Timestamp) {
        let Some(id) = status.mon_id.clone() else { return };
        if let Some(quorum) = self.quorum().filter(|quorum| !quorum.is_blank()) {
            // Without quorum, the monmap may be old.
            status.in_monmap = quorum.address_of(&id).is_some() || (status.in_monmap && !quorum.stands());
        }
        let is_new = self.has_just_started(now) || (self.is_site_up && !self.is_running());
        let address = status.address.map_or_default(|address| address.to_string());
        status.conditions.set(ARBITER_DEPLOYMENT_READY, self.running());
        status.conditions.set(IN_QUORUM, self.voting(&id, &address, is_new));
        status.conditions.set(
            ADDRESS_REACHABLE,
            match &self.knock {
                None => Finding::unknown(reason::WAITING, "It has no address yet"),
                Some(Ok(())) => Finding::yes("OK", format!("A monitor answers at {address}")),
                Some(Err(cause)) => Finding::no(
                    if is_new { reason::JOINING } else { "AddressUnreachable" },
                    format!("The controller cannot reach the monitor at {address}: {cause}"),
                ),
            },
        );
    }

    fn running(&self) -> Finding {
        if !self.is_site_up {
            return Finding::unknown(reason::WAITING, "The remote site cannot be asked");
        }
        let trouble = match &self.pod {
            Some(pod) if self.is_running() => {
                return Finding::yes("OK", format!("It runs in the remote pod {}", pod.name_any()));
            }
            Some(pod) => pod_trouble(pod),
            None => self.deployment.as_deref().and_then(deployment_trouble),
        };
        trouble.unwrap_or_else(|| Finding::no(reason::STARTING, "Waiting for the monitor's pod to start"))
    }

    fn voting(&self, id: &str, address: &str, is_new: bool) -> Finding {
        let quorum = match &self.answer {
            Some(Ok(quorum)) => quorum,
            Some(Err(error)) => {
                return Finding::unknown(
                    if is_new { reason::JOINING.into() } else { error.finding().reason },
                    error.to_string(),
                );
            }
            None => {
                return Finding::unknown(reason::WAITING, "Ceph can be asked only while the remote pod can be reached");
            }
        };
        match quorum.address_of(id).filter(|listed| *listed != address && !quorum.is_blank()) {
            Some(other) => {
                let message = format!(
                    "The monmap has {id} at {other}, and not at {address}. If that monitor is gone, run: ceph mon remove {id}"
                );
                Finding::no("AddressConflict", message)
            }
            None if quorum.includes(id) => Finding::yes(
                "OK",
                match &*quorum.absentees() {
                    [] => "All monitors are in quorum".into(),
                    absent => format!("It is in quorum, and these are not: {}", absent.join(", ")),
                },
            ),
            None if is_new => Finding::no(reason::JOINING, format!("Waiting for {id} to join quorum")),
            None if quorum.is_blank() => Finding::no(
                "CannotJoin",
                format!(
                    "{id} has no monmap yet. Unless its log shows it copying the store, it cannot reach the other monitors"
                ),
            ),
            None => Finding::no(
                "OutOfQuorum",
                format!("{id} is not in quorum: it is cut off, or too few monitors are left"),
            ),
        }
    }
}
