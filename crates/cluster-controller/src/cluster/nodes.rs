//! Adds and removes a cluster's nodes.

use drover_api::machines::machine::{Disk, Interface, Network, Os, SecretKey};
use drover_api::machines::{Machine, MachineSpec, Reference};
use drover_runtime::Problem;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::access::keep_secret;
use super::kubeadm::Role;
use super::marks::{
    CLUSTER_LABEL, CONTROL_PLANE, FIRST_ANNOTATION, JOINED_ANNOTATION, LEAVING_ANNOTATION, POOL_LABEL,
    TEMPLATE_ANNOTATION, awaited, has_joined, is_leaving, pool_of,
};
use super::plan::{self, Member, Pool, Step};
use super::sight::{Sight, is_at};
use super::workload::OURS_LABEL;
use super::{Pass, digest, pki};
use crate::context::{Result, Values, invalid};
use crate::etcd;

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
