//! High availability. Nothing is restarted elsewhere until its host is known to be off.
//!
//! ```text
//! agent and Node silent -> suspicion -> redfish, or the operator's taint -> Fenced -> evacuate -> cleared
//! ```

mod evacuate;
mod redfish;
mod sharing;
mod suspicion;

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::Maintenance;
use drover_api::kvm::recovery::{
    BMC_REACHABLE, Casualty, FENCED, Fence, FenceMethod, GUESTS_RECOVERED, OUT_OF_SERVICE_TAINT, RETURNED,
};
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_fleet::{Contact, HostView};
use drover_runtime::{Next, Reconciler};
use futures::StreamExt;
use futures::stream::select_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use self::redfish::Redfish;
use self::sharing::Proof;
pub use self::suspicion::NODE_HEARTBEAT;
use self::suspicion::{Silences, Verdict};
use crate::Context;
use crate::error::{Error, Result};
use crate::memo::{KEEP_A_NO, Memo};

const FENCING: &str = "Fencing";
const FENCE_FAILED: &str = "FenceFailed";
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const EVACUATION_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(context: &Context) {
    let nodes = context.nodes.changes().map(|node| node.name_any()).boxed();
    let wake = select_all([context.news(), nodes, context.reconfigured()]);
    let guard = Guard { context, silences: Silences::new(context), probes: Memo::default(), proofs: Memo::default() };
    context.runtime.reconcile(&guard, &context.hypervisors, wake).await;
}

struct Guard<'a> {
    context: &'a Context,
    silences: Silences<'a>,
    probes: Memo<(), String>,
    /// A failure may hold an answer that is good for now.
    proofs: Memo<Vec<Proof>, Option<Vec<Proof>>>,
}

impl Reconciler for Guard<'_> {
    type Object = Hypervisor;
    type Error = Error;

    const HEADLINE: &'static str = FENCED;
    const ROUTINE: &'static [&'static str] = &[];

    /// Whether the host is off does not depend on whether Nova is up.
    fn report_failure(status: &mut HypervisorStatus, reason: &str, message: &str) {
        if status.fence.is_some() {
            status.conditions.set(GUESTS_RECOVERED, Finding::unknown(reason, message));
        }
    }

    async fn reconcile(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> Result<Next> {
        let view = self.context.fleet.view(&hypervisor.name_any());
        let Some(view) = view.filter(|view| view.contact != Contact::Pending) else { return Ok(Next::OnChange) };
        let is_live = view.contact == Contact::Live;
        let is_tainted = self.is_tainted(hypervisor);
        let verdict = self.silences.judge(hypervisor, is_live, is_tainted && !status.stale_taint).await?;
        let has_returned = is_live && hypervisor.fence().is_some_and(|fence| fence.boot_id != view.system.boot_id);
        let is_belied = self.silences.belies_taint(&view.name, is_tainted, matches!(verdict, Verdict::Alive));
        status.stale_taint = is_tainted && (status.stale_taint || has_returned || is_belied);
        match hypervisor.fence() {
            Some(fence) if is_live => self.await_clearance(hypervisor, fence, &view, status).await,
            Some(fence) if status.boot_id.as_ref().is_none_or(|boot| *boot == fence.boot_id) => {
                self.recover(hypervisor, fence, &verdict, status).await
            }
            _ => self.watch(hypervisor, &view, verdict, status).await,
        }
    }
}

impl Guard<'_> {
    fn is_tainted(&self, hypervisor: &Hypervisor) -> bool {
        let node = self.context.nodes.get(&hypervisor.name_any());
        let mut taints = node.iter().flat_map(|node| &node.spec).flat_map(|spec| spec.taints.iter().flatten());
        taints.any(|taint| taint.key == OUT_OF_SERVICE_TAINT)
    }

    async fn watch(
        &self,
        hypervisor: &Hypervisor,
        view: &HostView,
        verdict: Verdict,
        status: &mut HypervisorStatus,
    ) -> Result<Next> {
        // One request is one fence. A host that has returned may be running guests again.
        let (spec, is_asked) =
            (&hypervisor.spec, hypervisor.spec.maintenance == Some(Maintenance::Ha) && status.fence.is_none());
        let finding = match verdict {
            _ if !is_asked && !spec.high_availability => None,
            Verdict::DeclaredOff => Some(confirm(FenceMethod::Taint, status)),
            _ if is_asked => Some(self.fence(hypervisor, status).await),
            Verdict::Suspect if self.revives(hypervisor).await? => None,
            Verdict::Suspect => Some(self.fence(hypervisor, status).await),
            Verdict::OneOfMany(why) => Some(Finding::no("MassOutage", why)),
            Verdict::Silent(left) => return Ok(Next::After(left.min(POLL_INTERVAL))),
            Verdict::Alive | Verdict::Excused => None,
        };
        if let Some(finding) = finding {
            status.conditions.set(FENCED, finding);
            return Ok(Next::After(POLL_INTERVAL));
        }
        if status.fence.is_none() {
            status.conditions.remove(FENCED);
        }
        if view.contact != Contact::Live || (self.is_tainted(hypervisor) && !status.stale_taint) {
            return Ok(Next::After(POLL_INTERVAL));
        }
        match tokio::join!(self.probe(hypervisor), self.prove_sharing(hypervisor, view, status)).0 {
            Some(finding) => status.conditions.set(BMC_REACHABLE, finding),
            None => status.conditions.remove(BMC_REACHABLE),
        }
        Ok(if spec.bmc.is_some() || view.instances.iter().any(sharing::can_be_restarted) {
            Next::After(KEEP_A_NO)
        } else {
            Next::OnChange
        })
    }

    /// So that a wrong password is found before it is needed.
    async fn probe(&self, hypervisor: &Hypervisor) -> Option<Finding> {
        let secret = self.context.secrets.get(&hypervisor.spec.bmc.as_ref()?.secret);
        let uuid = hypervisor.status.as_ref()?.system_uuid.as_ref();
        let question = (hypervisor.metadata.generation, secret.map(|secret| secret.resource_version()), uuid);
        let ask = async { Redfish::of(self.context, hypervisor)?.is_off().await.map(drop) };
        Some(match self.probes.get(&hypervisor.name_any(), question, ask).await {
            Ok(()) => Finding::yes("Reachable", "The BMC answers, and is this host's"),
            Err(error) => Finding::no("Unusable", error),
        })
    }

    /// A BMC that answers again may mean that a switch is back, and the host about to be heard too.
    async fn revives(&self, hypervisor: &Hypervisor) -> Result<bool> {
        let is_retry = hypervisor.condition(FENCED).is_some_and(|fenced| fenced.reason == FENCE_FAILED);
        if !is_retry || async { Redfish::of(self.context, hypervisor)?.is_off().await }.await != Ok(false) {
            return Ok(false);
        }
        tokio::time::sleep(NODE_HEARTBEAT).await;
        let is_live = self.context.fleet.agent(&hypervisor.name_any()).is_ok();
        Ok(matches!(self.silences.judge(hypervisor, is_live, false).await?, Verdict::Alive))
    }

    async fn fence(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> Finding {
        let anew = if status.stale_taint { " anew" } else { "" };
        let by_hand = format!(
            "Nothing is restarted. Once the host is surely off, taint its Node{anew} with {OUT_OF_SERVICE_TAINT}:NoExecute"
        );
        if hypervisor.spec.bmc.is_none() {
            return Finding::no("NoWayToFence", format!("There is no spec.bmc. {by_hand}"));
        } else if !matches!(status.conditions.reason(FENCED), Some(FENCING | FENCE_FAILED)) {
            return Finding::no(FENCING, "Cutting the host's power");
        }
        match async { Redfish::of(self.context, hypervisor)?.power_off().await }.await {
            Ok(()) => confirm(FenceMethod::Redfish, status),
            Err(error) => Finding::no(FENCE_FAILED, format!("{error}. {by_hand}")),
        }
    }

    /// The host may be switched on again at any time, so each pass asks afresh.
    async fn recover(
        &self,
        hypervisor: &Hypervisor,
        fence: &Fence,
        verdict: &Verdict,
        status: &mut HypervisorStatus,
    ) -> Result<Next> {
        let is_fresh = Timestamp::now().duration_since(fence.time.0).as_secs() < 2;
        let is_declared = matches!(verdict, Verdict::DeclaredOff);
        let power = async { Redfish::of(self.context, hypervisor)?.is_off().await };
        let finding = match fence.method {
            FenceMethod::Taint if is_declared => known_off(fence.method),
            // A successor of ours needs a while to see that the Node is silent.
            FenceMethod::Taint => {
                Finding::unknown("Unconfirmed", "The Node is not both tainted and silent, so nothing more is restarted")
            }
            FenceMethod::Redfish => match if is_fresh { Ok(true) } else { power.await } {
                Ok(true) => known_off(fence.method),
                Ok(false) => {
                    Finding::no("PoweredOn", "The host is on again, so nothing more is restarted. It stays closed")
                }
                Err(_) if is_declared => known_off(FenceMethod::Taint),
                Err(error) => Finding::unknown("Unconfirmed", format!("Nothing more is restarted: {error}")),
            },
        };
        let is_off = finding.holds == Some(true);
        status.conditions.set(FENCED, finding);
        let is_done = evacuate::run(self.context, hypervisor, is_off, status).await?;
        Ok(Next::After(if is_done { POLL_INTERVAL } else { EVACUATION_POLL_INTERVAL }))
    }

    async fn await_clearance(
        &self,
        hypervisor: &Hypervisor,
        fence: &Fence,
        view: &HostView,
        status: &mut HypervisorStatus,
    ) -> Result<Next> {
        let cure = format!("It stays closed until: kubectl drover unfence {}", view.name);
        let finding = if view.system.boot_id == fence.boot_id {
            // For a few seconds after a running host loses its power, too.
            Finding::no(
                "StillAnswering",
                format!("The boot that was fenced still answers, so nothing is restarted. {cure}"),
            )
        } else {
            Finding::no(RETURNED, format!("The host is back. {cure}"))
        };
        status.conditions.set(FENCED, finding);
        let is_done = evacuate::run(self.context, hypervisor, false, status).await?;

        let spec = &hypervisor.spec;
        if spec.clear_fence.as_ref() != Some(&fence.id) || !is_done {
            return Ok(if is_done { Next::OnChange } else { Next::After(EVACUATION_POLL_INTERVAL) });
        } else if spec.maintenance == Some(Maintenance::Ha) || self.is_tainted(hypervisor) {
            let message = if self.is_tainted(hypervisor) {
                format!("The host is back. Remove its Node's taint {OUT_OF_SERVICE_TAINT}")
            } else {
                "The host is back. Remove maintenance: ha".into()
            };
            status.conditions.set(FENCED, Finding::no("NotCleared", message));
            return Ok(Next::OnChange);
        }
        if let Some((cloud, service)) = self.context.cloud.as_ref().zip(status.service_id.as_ref()) {
            cloud.login.nova().await?.set_forced_down(service, false).await?;
        }
        (status.fence, status.maintenance) = (None, None);
        status.conditions.remove(FENCED);
        status.conditions.remove(GUESTS_RECOVERED);
        Ok(Next::OnChange)
    }
}

fn known_off(method: FenceMethod) -> Finding {
    match method {
        FenceMethod::Redfish => Finding::yes("PoweredOff", "The BMC says that the power is off"),
        FenceMethod::Taint => Finding::yes("OutOfService", "The Node's taint says that the host is off"),
    }
}

fn confirm(method: FenceMethod, status: &mut HypervisorStatus) -> Finding {
    let left = |guest: &drover_api::kvm::hypervisor::Instance| Casualty {
        id: guest.id.clone(),
        name: guest.name.clone(),
        message: guest.machine.as_ref().map_or_else(
            || "Only its host has its definition, so Drover cannot rebuild it".into(),
            |machine| format!("See the Machine {machine}"),
        ),
        ..Casualty::default()
    };
    let (now, guests) = (Timestamp::now(), status.instances.iter().map(left).collect());
    let boot_id = status.boot_id.clone().unwrap_or_default();
    status.fence =
        Some(Fence { id: now.strftime("%Y%m%dT%H%M%SZ").to_string(), boot_id, time: Time(now), method, guests });
    status.maintenance = Some("ha".into());
    known_off(method)
}
