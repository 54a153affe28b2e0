//! Adds and removes a cluster's nodes. What a node is for, and that it is leaving, is stored on its Machine.

use drover_api::machines::machine::{Disk, Interface, Network, Os, SecretKey};
use drover_api::machines::{Machine, MachineSpec, READY, Reference};
use drover_runtime::Problem;
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::access::{etcd_url, keep_secret};
use super::kubeadm::Role;
use super::plan::{self, Member, Pool, Step};
use super::workload::{OURS_LABEL, Workload};
use super::{Pass, digest, pki, usage};
use crate::context::{Result, Values, invalid};
use crate::etcd::{self, Etcd};

/// The control plane's pool. No other can have this name.
pub const CONTROL_PLANE: &str = "";
const CLUSTER_LABEL: &str = "vitistack.io/cluster";
const POOL_LABEL: &str = "vitistack.io/pool";
const TEMPLATE_ANNOTATION: &str = "vitistack.io/template";
const FIRST_ANNOTATION: &str = "vitistack.io/first";
const JOINED_ANNOTATION: &str = "vitistack.io/joined";
const LEAVING_ANNOTATION: &str = "vitistack.io/leaving";
/// A person's request for a new node in its place.
const REPLACE_ANNOTATION: &str = "vitistack.io/replace";
/// kubeadm's certificates last for a year.
const MASTER_LIFETIME: SignedDuration = SignedDuration::from_hours(270 * 24);
/// `kubeadm join` is tried once, and has given up long before.
const JOIN_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);

pub fn pool_of(machine: &Machine) -> &str {
    machine.labels().get(POOL_LABEL).map_or(CONTROL_PLANE, String::as_str)
}

pub fn template_of(machine: &Machine) -> &str {
    machine.annotations().get(TEMPLATE_ANNOTATION).map_or("", String::as_str)
}

pub fn is_leaving(machine: &Machine) -> bool {
    machine.metadata.deletion_timestamp.is_some() || machine.annotations().contains_key(LEAVING_ANNOTATION)
}

pub fn has_joined(machine: &Machine) -> bool {
    machine.annotations().contains_key(JOINED_ANNOTATION)
}

/// Whether it is to be replaced although its template is the current one.
fn is_worn_out(machine: &Machine, is_ready: bool, now: Timestamp) -> bool {
    let running = machine.status.as_ref().and_then(|it| it.conditions.get(READY)).filter(|it| it.status == "True");
    let is_late = running.is_some_and(|it| now.duration_since(it.last_transition_time.0) > JOIN_TIMEOUT);
    let is_old = machine.creation_timestamp().is_some_and(|made| now.duration_since(made.0) > MASTER_LIFETIME);
    machine.annotations().contains_key(REPLACE_ANNOTATION)
        || (is_late && !is_ready && !has_joined(machine))
        || (is_old && pool_of(machine) == CONTROL_PLANE)
}

pub fn address_of(machine: &Machine) -> Option<&String> {
    machine.status.as_ref()?.ip_addresses.first()
}

pub fn awaited(machine: &Machine) -> String {
    match machine.readiness().filter(|ready| ready.holds != Some(true)) {
        Some(trouble) => format!("The Machine {}: {}", machine.name_any(), trouble.message),
        None => format!(
            "Waiting for {} to be a ready node; kubeadm logs to its /var/log/cloud-init-output.log",
            machine.name_any()
        ),
    }
}

/// The cluster as its own API and its etcd describe it.
pub struct Sight {
    workload: Workload,
    nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub members: Vec<Member>,
    pub newest_node: Timestamp,
    /// A connection to each etcd member that has a leader, by its Machine's name.
    etcds: Vec<(String, Etcd)>,
    etcd_members: Vec<etcd::Member>,
}

fn is_at(member: &etcd::Member, machine: &Machine) -> bool {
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
    async fn dismiss(&mut self, member: &etcd::Member) -> Result<()> {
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

impl Pass<'_> {
    fn network(&self) -> Result<Reference> {
        let own = self.context.networks.filter(|network| network.metadata.namespace == self.cluster.metadata.namespace);
        let only =
            || <&[_; 1]>::try_from(&own[..]).ok().map(|[only]| Reference { name: only.name_any(), namespace: None });
        self.cluster
            .spec
            .network_ref
            .clone()
            .or_else(only)
            .ok_or_else(|| invalid("Give networkRef, since the namespace has not exactly one NetworkConfiguration"))
    }

    pub(super) async fn add(&self, pool: &str, role: Role) -> Result<()> {
        let (provider, cluster, is_master) = (&self.provider.spec, self.kubeadm.name, pool == CONTROL_PLANE);
        // Two first nodes would be two clusters behind one address, so that one has a name that can exist only once.
        let suffix =
            if role == Role::First { "first".into() } else { digest(&json!(Timestamp::now()))[..6].to_owned() };
        let name = format!("{cluster}-{}-{suffix}", if is_master { "control" } else { pool });
        let distribution = provider.node_distribution.clone().or(Some("kubernetes".into()));
        let spec = MachineSpec {
            provider_ref: provider.machine_provider_ref.clone(),
            instance_type: self.class(pool).cloned(),
            disks: vec![Disk { name: "root".into(), size: provider.node_disk_size.clone(), ..Disk::default() }],
            network: Some(Network {
                interfaces: vec![Interface {
                    name: "eth0".into(),
                    network_ref: Some(self.network()?),
                    ..Interface::default()
                }],
            }),
            os: Some(Os { type_: None, distribution, version: Some(self.kubeadm.version.to_string()) }),
            ssh_keys: self.cluster.spec.ssh_keys.clone(),
            user_data_secret_ref: Some(SecretKey { name: format!("{name}-bootstrap"), key: None }),
            tags: self.cluster.spec.data.environment.iter().map(|it| ("environment".into(), it.clone())).collect(),
            anti_affinity_group: is_master.then(|| format!("{cluster}-control")),
            ..MachineSpec::default()
        };
        let mut machine = Machine::new("", spec);
        machine.labels_mut().extend([(CLUSTER_LABEL.into(), cluster.into()), (POOL_LABEL.into(), pool.into())]);
        machine.annotations_mut().insert(TEMPLATE_ANNOTATION.into(), self.template(pool));
        machine.annotations_mut().extend((role == Role::First).then(|| (FIRST_ANNOTATION.into(), String::new())));
        let added =
            self.context.runtime.keep_child(&self.context.machines, self.cluster, &[name], machine, true).await?;
        added.map(drop).ok_or_else(|| Problem::new("NameTaken", "Another Machine has the name of its first node"))
    }

    /// A Machine waits for its user data, which is written once and goes with it.
    pub(super) async fn keep_bootstrap(&self, machine: &Machine) -> Result<()> {
        let (name, namespace) = (format!("{}-bootstrap", machine.name_any()), machine.namespace().unwrap_or_default());
        let role = match pool_of(machine) {
            _ if machine.annotations().contains_key(FIRST_ANNOTATION) => Role::First,
            CONTROL_PLANE => Role::ControlPlane,
            _ => Role::Worker,
        };
        let is_due = !is_leaving(machine) && !has_joined(machine);
        if is_due && self.context.secrets.get(&namespace, &name).await?.is_none() {
            let data = |_: Option<&Values>| {
                Ok([("userData".into(), self.kubeadm.user_data(&self.pki, &machine.name_any(), role)?)].into())
            };
            keep_secret(self.context, machine, name, data).await?;
        }
        Ok(())
    }

    /// Returns what it waits for, if anything.
    pub(super) async fn tend_nodes(&self, mut sight: Sight, pools: &[Pool]) -> Result<Option<String>> {
        let mut waiting = None;
        for (machine, member) in self.machines.iter().zip(sight.members.clone()) {
            let step = if member.is_leaving {
                self.retire(&mut sight, machine).await
            } else {
                self.welcome(&sight, machine, &member).await
            };
            // One node's trouble must not hold up the others.
            waiting = step.map_or_else(|problem| Some(format!("{}: {problem}", member.name)), |it| waiting.or(it));
        }
        // What is left of Machines that have gone, also of one that a person deleted.
        let is_known = |name: &String| self.machines.iter().any(|machine| machine.name_any() == *name);
        for node in
            sight.nodes.iter().filter(|node| node.labels().contains_key(OURS_LABEL) && !is_known(&node.name_any()))
        {
            sight.workload.delete_node(&node.name_any()).await?;
        }
        let was_ours = |it: &etcd::Member| {
            it.name.starts_with(&format!("{}-control-", self.kubeadm.name)) || (it.name.is_empty() && it.is_learner)
        };
        let is_stray = |it: &&etcd::Member| was_ours(it) && !self.machines.iter().any(|machine| is_at(it, machine));
        if let Some(stray) = sight.etcd_members.iter().find(is_stray).cloned() {
            return sight.dismiss(&stray).await.map(|()| Some(format!("Removing {} from etcd", stray.name)));
        }

        let steps = plan::plan(pools, &sight.members);
        if steps.iter().any(|step| matches!(step, Step::Add(_))) {
            sight.workload.configure(&self.kubeadm.cluster_configuration()).await?;
        }
        for step in steps {
            waiting.get_or_insert_with(|| "Changing its nodes".into());
            match step {
                Step::Add(pool) if pool == CONTROL_PLANE => {
                    self.make_room(&sight).await?;
                    self.add(&pool, Role::ControlPlane).await?;
                }
                Step::Add(pool) => self.add(&pool, Role::Worker).await?,
                Step::Remove(name) => {
                    for machine in self.machines.iter().filter(|machine| machine.name_any() == name) {
                        self.annotate(machine, LEAVING_ANNOTATION).await?;
                    }
                }
            }
        }
        Ok(waiting)
    }

    /// Lets a new control plane node share a host with one that it replaces, so that it needs no spare host.
    async fn make_room(&self, sight: &Sight) -> Result<()> {
        let current = self.template(CONTROL_PLANE);
        for (machine, member) in self.machines.iter().zip(&sight.members) {
            if machine.spec.anti_affinity_group.is_some() && member.template != current {
                self.context.machines.patch(machine, json!({"spec": {"antiAffinityGroup": null}})).await?;
            }
        }
        Ok(())
    }

    async fn annotate(&self, machine: &Machine, annotation: &str) -> Result<()> {
        Ok(self.context.machines.patch_metadata(machine, json!({"annotations": {annotation: ""}})).await.map(drop)?)
    }

    async fn welcome(&self, sight: &Sight, machine: &Machine, member: &Member) -> Result<Option<String>> {
        if !has_joined(machine) {
            sight
                .workload
                .keep_token(
                    pki::token(&self.pki, &member.name)?,
                    !member.is_ready && !machine.annotations().contains_key(FIRST_ANNOTATION),
                )
                .await?;
            if member.is_ready {
                self.annotate(machine, JOINED_ANNOTATION).await?;
            }
        }
        if let Some(node) = sight.nodes.iter().find(|node| node.name_any() == member.name) {
            let mut labels = self.labels(&member.pool);
            labels.insert(OURS_LABEL.into(), member.name.clone());
            sight.workload.label(node, &labels).await?;
        }
        Ok((!member.is_ready).then(|| awaited(machine)))
    }

    async fn retire(&self, sight: &mut Sight, machine: &Machine) -> Result<Option<String>> {
        let name = machine.name_any();
        if let Some(node) = sight.nodes.iter().find(|node| node.name_any() == name)
            && let Some(left) = sight.workload.drain(node, &sight.pods).await?
        {
            return Ok(Some(format!("Draining {name}; waiting for {left}")));
        }
        if let Some(member) = sight.etcd_members.iter().find(|member| is_at(member, machine)).cloned() {
            sight.dismiss(&member).await?;
            sight.etcd_members.retain(|it| it.id != member.id);
        }
        sight.workload.keep_token(pki::token(&self.pki, &name)?, false).await?;
        if machine.metadata.deletion_timestamp.is_none() {
            self.context.machines.delete(machine).await?;
        }
        Ok(Some(format!("Deleting {name}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_worn_out_by_age_by_failing_to_join_or_on_request() {
        let made: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let after = |hours, pool: &str, annotation: &str| {
            let ready =
                json!({"type": READY, "status": "True", "reason": "", "message": "", "lastTransitionTime": made});
            let metadata =
                json!({"creationTimestamp": made, "labels": {POOL_LABEL: pool}, "annotations": {annotation: ""}});
            let machine =
                serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": {"conditions": [ready]}}));
            is_worn_out(&machine.unwrap(), false, made + SignedDuration::from_hours(hours))
        };
        assert_eq!([6000, 7000].map(|hours| after(hours, CONTROL_PLANE, JOINED_ANNOTATION)), [false, true]);
        assert_eq!([0, 1].map(|hours| after(hours, "a", "other")), [false, true]);
        assert!(after(0, "a", REPLACE_ANNOTATION) && !after(7000, "a", JOINED_ANNOTATION));
    }
}
