//! Decides how a move ended by asking both hosts where the guest is. libvirt's own result is not enough: it reports
//! failure also when only its last message was lost.

use drover_api::kvm::Migration;
use drover_fleet::AgentError;
use drover_rpc::v1::{Departure, InstanceState, Outcome};
use kube::ResourceExt;

use crate::context::Context;

pub struct Move {
    pub id: String,
    pub instance_id: String,
    pub origin: String,
    pub destination: String,
}

#[derive(Debug, PartialEq)]
pub enum Conclusion {
    Settled(Outcome),
    NotYet,
    NeedsAPerson(String),
}

/// What one host has of the guest.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sighting {
    Present(InstanceState),
    Absent,
    /// Its Hypervisor was deleted, which is how an operator says that a host will not be back.
    HostRemoved,
}

impl Move {
    /// `None` until the Migration has been resolved.
    pub fn of(migration: &Migration) -> Option<Self> {
        let status = migration.status.as_ref()?;
        let (origin, destination) = (status.origin.clone()?, status.destination.clone()?);
        Some(Self { id: migration.uid()?, instance_id: status.instance_id.clone()?, origin, destination })
    }

    /// Asks the source now.
    pub async fn departure(&self, context: &Context) -> Result<Option<Departure>, AgentError> {
        if context.hypervisors.get(&self.origin).is_none() {
            return Ok(None);
        }
        Ok(context
            .fleet
            .agent(&self.origin)?
            .migrations()
            .await?
            .departures
            .into_iter()
            .find(|departure| departure.id == self.id))
    }

    async fn look(&self, context: &Context, host: &str) -> Result<Sighting, AgentError> {
        if context.hypervisors.get(host).is_none() {
            return Ok(Sighting::HostRemoved);
        }
        let found = context.fleet.agent(host)?.instances(vec![self.instance_id.clone()]).await?;
        Ok(found.first().map_or(Sighting::Absent, |guest| Sighting::Present(guest.state())))
    }

    async fn settle(&self, context: &Context, host: &str, outcome: Outcome) -> Result<(), AgentError> {
        if context.hypervisors.get(host).is_none() {
            return Ok(());
        }
        context.fleet.agent(host)?.settle(&self.id, outcome).await
    }

    /// Call it only once the source has no job for the move.
    pub async fn conclude(&self, context: &Context, departure: Option<&Departure>) -> Result<Conclusion, AgentError> {
        let (source, destination) =
            tokio::try_join!(self.look(context, &self.origin), self.look(context, &self.destination))?;
        let is_frozen =
            departure.is_some_and(|departure| departure.frozen) && source == Sighting::Present(InstanceState::Paused);
        let source = if is_frozen { Sighting::Present(InstanceState::InTransit) } else { source };
        let conclusion = match self.judge(source, destination) {
            Conclusion::Settled(Outcome::Gone) if departure.is_some_and(|departure| departure.completed) => {
                Conclusion::Settled(Outcome::GoneAfterArriving)
            }
            conclusion => conclusion,
        };
        if let Conclusion::Settled(outcome) = conclusion {
            // The host that keeps the guest confirms that first. Only then does the other give up its copy.
            let hosts = if matches!(outcome, Outcome::Moved | Outcome::GoneAfterArriving) {
                [&self.destination, &self.origin]
            } else {
                [&self.origin, &self.destination]
            };
            for host in hosts {
                self.settle(context, host, outcome).await?;
            }
        }
        Ok(conclusion)
    }

    /// Ends a move that never began. Settling at the source makes sure that it never will.
    pub async fn abandon(&self, context: &Context) -> Result<Conclusion, AgentError> {
        self.settle(context, &self.origin, Outcome::Stayed).await?;
        // A reservation on a host that is silent now is released with the other orphans.
        _ = self.settle(context, &self.destination, Outcome::Stayed).await;
        Ok(Conclusion::Settled(Outcome::Stayed))
    }

    fn judge(&self, source: Sighting, destination: Sighting) -> Conclusion {
        use InstanceState::{InTransit, Paused, Running, Stopped};
        use Sighting::{Absent, HostRemoved, Present};
        let Self { origin, destination: target, .. } = self;
        match (source, destination) {
            (_, Present(InTransit)) => Conclusion::NotYet,
            (Absent | HostRemoved, Absent | HostRemoved) => Conclusion::Settled(Outcome::Gone),
            (Present(InTransit), HostRemoved) => Conclusion::NeedsAPerson(format!(
                "The guest is frozen on {origin} and may be running on {target}; if {target} is off, resume it"
            )),
            (Present(_), Absent | HostRemoved) => Conclusion::Settled(Outcome::Stayed),
            (Absent | HostRemoved | Present(Stopped), Present(_)) | (Present(InTransit), Present(Running | Paused)) => {
                Conclusion::Settled(Outcome::Moved)
            }
            (Present(here), Present(there)) => Conclusion::NeedsAPerson(format!(
                "The guest is {here:?} on {origin} and {there:?} on {target}; destroy and undefine the copy that you do not want"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use InstanceState::{InTransit, Paused, Running, Stopped};
    use Sighting::{Absent, HostRemoved, Present};

    use super::*;

    fn judge(source: Sighting, destination: Sighting) -> Conclusion {
        Move { id: String::new(), instance_id: String::new(), origin: "a".into(), destination: "b".into() }
            .judge(source, destination)
    }

    #[test]
    fn a_live_copy_is_never_given_up_and_a_frozen_one_never_woken_beside_another() {
        let all = [Absent, HostRemoved, Present(Running), Present(Paused), Present(Stopped), Present(InTransit)];
        for (source, destination) in all.iter().flat_map(|source| all.map(|destination| (*source, destination))) {
            match judge(source, destination) {
                Conclusion::Settled(Outcome::Moved) => {
                    assert!(
                        matches!(destination, Present(_)) && ![Present(Running), Present(Paused)].contains(&source)
                    );
                }
                Conclusion::Settled(Outcome::Stayed) => {
                    assert!(destination == Absent || (destination == HostRemoved && source != Present(InTransit)));
                }
                Conclusion::Settled(_) => assert!(!matches!(source, Present(_)) && !matches!(destination, Present(_))),
                _ => assert!(matches!(source, Present(_)) || destination == Present(InTransit)),
            }
        }
    }

    #[test]
    fn a_source_that_missed_the_last_message_follows_the_destination() {
        assert_eq!(judge(Present(InTransit), Present(Running)), Conclusion::Settled(Outcome::Moved));
        assert_eq!(judge(Present(InTransit), Absent), Conclusion::Settled(Outcome::Stayed));
    }
}
