//! One reading of a cluster's nodes, pods and etcd.

use drover_api::machines::Machine;
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::access::etcd_url;
use super::marks::{CONTROL_PLANE, address_of, is_leaving, is_worn_out, pool_of, template_of};
use super::plan::Member;
use super::workload::Workload;
use super::{Pass, usage};
use crate::context::{Result, Values};
use crate::etcd::{self, Etcd};

/// The cluster as its own API and its etcd describe it.
pub struct Sight {
    pub workload: Workload,
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub members: Vec<Member>,
    pub newest_node: Timestamp,
    /// A connection to each etcd member that has a leader, by its Machine's name.
    etcds: Vec<(String, Etcd)>,
    pub etcd_members: Vec<etcd::Member>,
}

pub fn is_at(member: &etcd::Member, machine: &Machine) -> bool {
    member.name == machine.name_any()
        || address_of(machine).is_some_and(|address| member.peer_urls.contains(&format!("https://{address}:2380")))
}

impl Sight {
    pub(super) async fn take(
        pass: &Pass<'_>,
        workload: Workload,
        login: &Values,
        nodes: Vec<Node>,
        pods: Vec<Pod>,
    ) -> Result<Self> {
        let masters = pass
            .machines
            .iter()
            .filter(|it| pool_of(it) == CONTROL_PLANE)
            .filter_map(|it| Some((it.name_any(), etcd_url(address_of(it)?))));
        let connect = async |(name, url): (String, String)| {
            (name, Etcd::connect_to(&url, login, pass.context.limits.egress).await)
        };
        let (mut etcds, mut etcd_members, mut failure) =
            (Vec::new(), None, etcd::unavailable("no member has an address"));
        for (name, connected) in join_all(masters.collect::<Vec<_>>().into_iter().map(connect)).await {
            match connected {
                // A learner has a leader, but lists nothing.
                Ok(mut etcd) => {
                    if let Ok(members) = etcd.members().await {
                        etcd_members = Some(members);
                        etcds.push((name, etcd));
                    }
                }
                Err(problem) => failure = problem,
            }
        }
        let (etcd_members, loads) = (etcd_members.ok_or(failure)?, usage::loads(&nodes, &pods));
        let member = |machine: &std::sync::Arc<Machine>| {
            let (name, pool) = (machine.name_any(), pool_of(machine));
            let votes =
                etcds.iter().any(|it| it.0 == name) && etcd_members.iter().any(|it| it.name == name && !it.is_learner);
            let is_ready = nodes.iter().any(|node| node.name_any() == name && usage::is_ready(node))
                && (pool != CONTROL_PLANE || (votes && serves(&pods, &name)));
            let load = loads.get(&name).copied().unwrap_or(0);
            Member {
                name,
                pool: pool.into(),
                template: if is_worn_out(machine, is_ready, Timestamp::now()) { "" } else { template_of(machine) }
                    .into(),
                is_ready,
                is_leaving: is_leaving(machine),
                load,
            }
        };
        let members = pass.machines.iter().map(member).collect();
        let changes = nodes.iter().flat_map(|node| &node.status).flat_map(|status| status.conditions.iter().flatten());
        let newest_node = changes
            .filter(|it| it.type_ == "Ready")
            .filter_map(|it| Some(it.last_transition_time.as_ref()?.0))
            .max()
            .unwrap_or_default();
        Ok(Self { workload, nodes, pods, members, newest_node, etcds, etcd_members })
    }

    /// Through a member that stays. It refuses unless those are a majority of what is left.
    pub async fn dismiss(&mut self, member: &etcd::Member) -> Result<()> {
        self.etcds.retain(|(name, _)| *name != member.name);
        let voters = self.etcd_members.iter().filter(|it| it.id != member.id && !it.is_learner).count();
        let is_safe = self.etcds.len() > voters / 2;
        let (_, etcd) =
            self.etcds.first_mut().filter(|_| is_safe).ok_or_else(|| {
                etcd::unavailable(format!("too few members are healthy for {} to leave", member.name))
            })?;
        etcd.remove(member).await
    }
}

/// Whether the node's API server is ready.
fn serves(pods: &[Pod], node: &str) -> bool {
    let server = pods.iter().filter(|pod| {
        pod.namespace().as_deref() == Some("kube-system") && pod.name_any() == format!("kube-apiserver-{node}")
    });
    server
        .flat_map(|pod| &pod.status)
        .flat_map(|status| status.conditions.iter().flatten())
        .any(|it| it.type_ == "Ready" && it.status == "True")
}
