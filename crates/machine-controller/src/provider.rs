//! The MachineProvider reconciler.

use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::machines::provider::{Health, MachineProviderStatus};
use drover_api::machines::{Machine, MachineProvider, READY, RESOURCE_READY};
use drover_runtime::{Next, Problem, Reconciler, key, wake};
use futures::StreamExt;
use jiff::Timestamp;

use crate::backend::Backends;
use crate::context::{Context, FINALIZER, Result};

const HEALTH_INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(context: &Context, backends: &Backends<'_>, keep_set_aside: Duration) {
    // The count is for people, so a burst of Machines need not write it each time.
    let ticks = context.machines.changes().ready_chunks(4096).then(|_| tokio::time::sleep(Duration::from_secs(1)));
    context
        .runtime
        .reconcile(
            &Providers { context, backends, keep_set_aside },
            &context.providers,
            wake(ticks, &context.providers, |_| true),
        )
        .await;
}

pub fn is_used_by(provider: &str, machine: &Machine) -> bool {
    machine.status.as_ref().is_some_and(|status| status.provider.as_deref() == Some(provider))
}

struct Providers<'a> {
    context: &'a Context,
    backends: &'a Backends<'a>,
    keep_set_aside: Duration,
}

impl Reconciler for Providers<'_> {
    type Object = MachineProvider;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY];

    async fn reconcile(&self, provider: &MachineProvider, status: &mut MachineProviderStatus) -> Result<Next> {
        let (name, spec, backend) = (key(provider), &provider.spec, self.backends.of(provider));
        status.active_machines = self.context.machines.filter(|it| is_used_by(&name, it)).len() as u32;
        let is_needed = provider.metadata.deletion_timestamp.is_none() || status.active_machines > 0;
        if self.context.providers.set_finalizer(provider, FINALIZER, is_needed).await? {
            return Ok(Next::OnChange);
        }

        status.features = backend.features().iter().map(|&it| it.into()).collect();
        let lacking = spec.capabilities.features.iter().filter(|it| !status.features.contains(&it.to_lowercase()));
        let mut remarks: Vec<_> = lacking.map(|feature| format!("The feature {feature} is not offered")).collect();
        remarks.extend(
            backend.idle_fields(spec).iter().map(|field| format!("{field} has no effect on this type of provider")),
        );
        status.conditions.set_unsupported(&remarks);

        let health = async {
            self.context.require_trusted(provider)?;
            let trouble = backend.health(provider).await?;
            let purged =
                backend.purge(provider, Timestamp::now().saturating_sub(self.keep_set_aside).unwrap_or_default());
            Ok::<_, Problem>(
                trouble.or(purged.await.err().map(|problem| format!("Cannot purge a deleted VM: {problem}"))),
            )
        }
        .await;
        let (word, message) = match &health {
            Ok(None) => ("Healthy", "Machines can be made there".into()),
            Ok(Some(trouble)) => ("Degraded", trouble.clone()),
            Err(problem) => ("Unhealthy", problem.message.clone()),
        };
        status.health = Some(Health { status: word.into(), message: message.clone() });
        let ready = match health {
            _ if provider.metadata.deletion_timestamp.is_some() => {
                Finding::no("InUse", "It goes once its Machines are deleted")
            }
            Ok(_) => Finding::yes(RESOURCE_READY, message),
            Err(problem) => problem.into(),
        };
        status.conditions.set(READY, ready);
        Ok(Next::After(HEALTH_INTERVAL))
    }
}
