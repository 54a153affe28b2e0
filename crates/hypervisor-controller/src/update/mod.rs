//! Rolling updates and reboots. Hosts take turns, and each step is stored before it is taken.
//!
//! ```text
//! Queued -> Checking -> Installing -> Draining -> Rebooting -> Completed
//!              |            |            |            |
//!           Blocked       Failed      Blocked       Failed
//! ```

mod line;
mod turn;

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::LIBVIRT_CONNECTION;
use drover_api::kvm::update::{OPERATING_SYSTEM_UPDATE, step};
use drover_api::kvm::{Hypervisor, HypervisorStatus};
use drover_fleet::AgentError;
use drover_runtime::{Next, Reconciler};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;

use self::line::Line;
use self::turn::{Command, Seen};
use crate::Context;
use crate::error::{Error, Result};
use crate::evictions::{self, Purpose};

const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Other hosts wait for this one's pass.
const CALL_TIMEOUT: Duration = Duration::from_secs(25);

pub async fn run(context: &Context) {
    // Only the head of the line is woken, and whoever was the head before, so a turn costs the same in any fleet.
    let fleet_changed = stream::select_all([
        context.hypervisors.changes().map(drop).boxed(),
        context.evictions.changes().map(drop).boxed(),
        context.settings.changes().boxed(),
    ]);
    let heads = fleet_changed.ready_chunks(1024).flat_map(|_| {
        let waiting = context.hypervisors.filter(|it| it.update_step().is_some_and(|it| step::IN_LINE.contains(&it)));
        let former = waiting.iter().filter(|it| it.update_step() != Some(step::QUEUED));
        stream::iter(former.chain(line::head(&waiting)).map(|it| it.name_any()).collect::<Vec<_>>())
    });
    let drains = context.evictions.changes().map(|eviction| eviction.spec.hypervisor.clone()).boxed();
    let wake = stream::select_all([heads.boxed(), drains, context.news()]);
    context.runtime.reconcile(&Updates(context), &context.hypervisors, wake).await;
}

struct Updates<'a>(&'a Context);

impl Reconciler for Updates<'_> {
    type Object = Hypervisor;
    type Error = Error;

    const HEADLINE: &'static str = OPERATING_SYSTEM_UPDATE;
    const ROUTINE: &'static [&'static str] = &[
        step::PAUSED,
        step::QUEUED,
        step::WAITING,
        step::CHECKING,
        step::INSTALLING,
        step::DRAINING,
        step::REBOOTING,
        step::INSTALLED,
        step::COMPLETED,
    ];
    /// So that two hosts cannot take the last turn together.
    const CONCURRENCY: u16 = 1;

    /// The reason is the step, which must survive.
    fn report_failure(status: &mut HypervisorStatus, _: &str, message: &str) {
        if let Some(step) = status.conditions.reason(OPERATING_SYSTEM_UPDATE).filter(|it| step::UNDER_WAY.contains(it))
        {
            status.conditions.set(OPERATING_SYSTEM_UPDATE, Finding::unknown(step, message));
        }
    }

    async fn reconcile(&self, hypervisor: &Hypervisor, status: &mut HypervisorStatus) -> Result<Next> {
        let (context, name, stored) = (self.0, hypervisor.name_any(), hypervisor.update_step());
        let is_idle = stored.is_none() && hypervisor.missing_version().is_none() && !hypervisor.awaits_reboot();
        let check = (stored == Some(step::CHECKING)).then(|| "Can the host be drained for a reboot?".into());
        let check = evictions::keep(context, hypervisor, Purpose::Check, check).await?;
        let drain = turn::closes(hypervisor).then(|| "The host is being updated or rebooted".into());
        let drain = evictions::keep(context, hypervisor, Purpose::Update, drain).await?;
        if is_idle {
            return Ok(Next::OnChange);
        }

        let (settings, view) = (context.settings.current(), context.fleet.view(&name));
        let line = || {
            Line::of(hypervisor, &context.hypervisors.all(), &context.evictions.all(), settings.max_unavailable.get())
        };
        let seen = Seen {
            hypervisor,
            settings: &settings,
            line: &line,
            view: view.as_deref().filter(|view| view.fault().is_none()),
            check: check.as_deref(),
            drain: drain.as_deref(),
            is_down_in_nova: stored == Some(step::REBOOTING) && self.is_down_in_nova(hypervisor).await,
            now: Timestamp::now(),
        };
        let progress = status.update_status.get_or_insert_default();
        let (mut finding, command) = turn::decide(&seen, progress);
        match self.send(&name, command).await {
            Err(AgentError::Refused(why)) if stored == Some(step::INSTALLING) => {
                finding = turn::installation_failed(&seen, progress, &why);
            }
            // It may have gone down before it could answer.
            Err(error) => finding.message = format!("{}: {error}", finding.message),
            Ok(()) => {}
        }

        let until = progress.turn.as_ref().and_then(|turn| turn.until.as_ref());
        let next = match (&*finding.reason, until) {
            (step::BLOCKED, Some(until)) => Next::After(seen.now.duration_until(until.0).unsigned_abs()),
            (step, _) if step::UNDER_WAY.contains(&step) => Next::After(RECHECK_INTERVAL),
            _ => Next::OnChange,
        };
        status.conditions.set(OPERATING_SYSTEM_UPDATE, finding);
        Ok(next)
    }
}

impl Updates<'_> {
    async fn send(&self, host: &str, command: Option<Command>) -> Result<(), AgentError> {
        let call = async {
            match command {
                Some(Command::Install(request)) => self.0.fleet.agent(host)?.install_update(request).await,
                Some(Command::Reboot(request)) => self.0.fleet.agent(host)?.reboot(request).await,
                None => Ok(()),
            }
        };
        tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(|_| AgentError::Unavailable("no answer".into()))?
    }

    /// Also if Nova cannot say.
    async fn is_down_in_nova(&self, hypervisor: &Hypervisor) -> bool {
        let Some((cloud, host)) = self.0.cloud.as_ref().zip(hypervisor.nova_host()) else { return false };
        let ask = async { cloud.login.nova().await?.compute_services(Some(host)).await };
        // Nova calls a service up for a minute after its last heartbeat, and a reboot can be over by then.
        let back = hypervisor.condition(LIBVIRT_CONNECTION).map(|it| it.last_transition_time.0);
        ask.await
            .map_or(true, |services| services.iter().any(|service| service.is_down() || service.last_heard() <= back))
    }
}
