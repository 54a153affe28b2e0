//! Keeps the host in `spec.aggregates`, and in aggregates of its own that admit only certain projects.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use drover_api::condition::Finding;
use drover_api::kvm::hypervisor::AGGREGATES_UPDATED;
use drover_openstack::nova::Aggregate;

use super::{Difference, Pass, Result};

/// Nova's filter admits the projects that any of a host's aggregates lists under this key.
const PROJECTS_KEY: &str = "filter_tenant_id";
const ZONE_KEY: &str = "availability_zone";
const MAX_METADATA_BYTES: usize = 255;

/// Keystone writes a UUID without hyphens, and Nova compares the text.
fn project_id(text: &str) -> String {
    let digits = text.replace('-', "");
    let is_uuid = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_uuid { digits.to_lowercase() } else { text.into() }
}

/// Lists that each fit in one value of metadata.
fn project_lists(projects: &[String]) -> Vec<String> {
    let mut lists = Vec::<String>::new();
    for id in projects.iter().map(|text| project_id(text)).collect::<BTreeSet<_>>() {
        match lists.last_mut().filter(|list| list.len() + id.len() < MAX_METADATA_BYTES) {
            Some(list) => list.extend([",", &id]),
            None => lists.push(id),
        }
    }
    lists
}

fn own_name(host: &str, index: usize) -> String {
    format!("drover-projects-{index}:{host}")
}

fn own_index(host: &str, aggregate: &Aggregate) -> Option<usize> {
    aggregate.name.strip_prefix("drover-projects-")?.strip_suffix(host)?.strip_suffix(':')?.parse().ok()
}

fn has(aggregate: &Aggregate, host: &str) -> bool {
    aggregate.hosts.iter().any(|member| member == host)
}

impl Pass<'_> {
    /// The fleet's shared list if `is_fine` with it, and otherwise a new one, because a change follows.
    async fn aggregates(&self, is_fine: impl Fn(&[Aggregate]) -> bool) -> Result<Arc<Vec<Aggregate>>> {
        let read = |max_age| self.cloud.aggregates.get(max_age, self.nova.aggregates());
        let shared = read(self.settings.resync).await?;
        Ok(if is_fine(&shared) { shared } else { read(Duration::ZERO).await? })
    }

    /// Returns whether the host is in all that the spec names.
    pub async fn keep_aggregates(&mut self, host: &str) -> Result<bool> {
        let outcome = self.update_aggregates(host).await;
        let finding = match &outcome {
            Ok(finding) => finding.clone(),
            Err(error) => Finding::unknown("Failed", error.to_string()),
        };
        self.status.conditions.set(AGGREGATES_UPDATED, finding);
        Ok(outcome?.holds == Some(true))
    }

    async fn update_aggregates(&mut self, host: &str) -> Result<Finding> {
        let wanted = &self.hypervisor.spec.aggregates;
        let difference = |all: &[Aggregate]| {
            let present: Vec<_> = all.iter().filter(|it| has(it, host)).map(|it| it.name.as_str()).collect();
            Difference::between(&present, wanted, &self.status.added_aggregates)
        };
        let is_fine = |all: &[Aggregate]| {
            let Difference { add, remove, .. } = difference(all);
            add.is_empty() && remove.is_empty()
        };
        let all = self.aggregates(is_fine).await?;
        let Difference { add, remove, ours } = difference(&all);
        let id_of = |name: &String| all.iter().find(|it| it.name == *name).map(|it| it.id);
        let missing: Vec<_> = add.iter().filter(|name| id_of(name).is_none()).cloned().collect();
        if !missing.is_empty() {
            let message = format!("Nothing was changed, because Nova has no aggregate {}", missing.join(" or "));
            return Ok(Finding::no("AggregateMissing", message));
        }
        let is_kept = |it: &&Aggregate| add.contains(&it.name) || (has(it, host) && !remove.contains(&it.name));
        let zones: BTreeSet<_> =
            all.iter().filter(is_kept).filter_map(|it| it.metadata.get(ZONE_KEY)).cloned().collect();
        if zones.len() > 1 {
            let zones = Vec::from_iter(zones).join(" and ");
            let message = format!("Nothing was changed, because a host cannot be in the availability zones {zones}");
            return Ok(Finding::no("ZoneConflict", message));
        }
        self.status.added_aggregates = ours;
        if !self.stored().is_some_and(|stored| add.iter().all(|name| stored.added_aggregates.contains(name))) {
            return Ok(Finding::no("Updating", "The aggregates are about to be changed"));
        }

        // Joining comes first, so that no isolation lapses. But a host can be in only one availability zone.
        let mut conflicts = Vec::new();
        for id in add.iter().filter_map(id_of) {
            match self.nova.add_host(id, host).await {
                Err(error) if error.is(409) && !remove.is_empty() => conflicts.push(id),
                joined => joined?,
            }
        }
        for id in remove.iter().filter_map(id_of) {
            self.nova.remove_host(id, host).await?;
        }
        for id in conflicts {
            self.nova.add_host(id, host).await?;
        }
        if !(add.is_empty() && remove.is_empty()) {
            self.cloud.aggregates.forget().await;
        }
        self.status.added_aggregates.retain(|name| !remove.contains(name));
        Ok(Finding::yes("Succeeded", "The host is in every aggregate in the spec"))
    }

    /// Admits only `projects`, or all if there are none. Returns whether no other aggregate lets more in.
    pub async fn keep_projects(&mut self, host: &str, projects: &[String]) -> Result<bool> {
        let lists = project_lists(projects);
        let is_right =
            |it: &Aggregate, index: usize| has(it, host) && it.metadata.get(PROJECTS_KEY) == lists.get(index);
        let is_fine = |all: &[Aggregate]| {
            let own: Vec<_> = all.iter().filter_map(|it| Some(is_right(it, own_index(host, it)?))).collect();
            own == vec![true; lists.len()]
        };
        let all = self.aggregates(is_fine).await?;
        if !is_fine(&all) {
            let outcome = self.write_projects(host, &lists, &all).await;
            self.cloud.aggregates.forget().await;
            outcome.inspect_err(|error| {
                self.status.conditions.set(AGGREGATES_UPDATED, Finding::unknown("Failed", error.to_string()));
            })?;
        }

        let is_allowed = |id: &str| lists.iter().flat_map(|list| list.split(',')).any(|allowed| allowed == id.trim());
        let lets_more_in = |it: &&Aggregate| {
            let listed = it.metadata.get(PROJECTS_KEY).filter(|_| has(it, host) && own_index(host, it).is_none());
            !lists.is_empty() && listed.is_some_and(|listed| !listed.split(',').all(is_allowed))
        };
        let Some(wider) = all.iter().find(lets_more_in) else { return Ok(true) };
        let message =
            format!("The host is in the aggregate {}, whose {PROJECTS_KEY} admits other projects", wider.name);
        self.status.conditions.set(AGGREGATES_UPDATED, Finding::no("OtherProjectsAdmitted", message));
        Ok(false)
    }

    async fn write_projects(&self, host: &str, lists: &[String], all: &[Aggregate]) -> Result<()> {
        for (index, list) in lists.iter().enumerate() {
            let own = match all.iter().find(|it| own_index(host, it) == Some(index)) {
                Some(found) => found.clone(),
                None => self.nova.create_aggregate(&own_name(host, index)).await?,
            };
            if own.metadata.get(PROJECTS_KEY) != Some(list) {
                self.nova.set_metadata(own.id, PROJECTS_KEY, list).await?;
            }
            if !has(&own, host) {
                self.nova.add_host(own.id, host).await?;
            }
        }
        for spare in all.iter().filter(|it| own_index(host, it).is_some_and(|index| index >= lists.len())) {
            if has(spare, host) {
                self.nova.remove_host(spare.id, host).await?;
            }
            self.nova.delete_aggregate(spare.id).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn projects_are_written_as_keystone_does_and_split_to_fit() {
        let typed = ["0A1B2C3D-0000-4000-8000-00000000000F", "0a1b2c3d00004000800000000000000f", "Legacy-1"];
        assert_eq!(project_lists(&typed.map(String::from)), ["0a1b2c3d00004000800000000000000f,Legacy-1"]);
        let many: Vec<_> = (0..20).map(|number| format!("{number:032x}")).collect();
        let lists = project_lists(&many);
        assert!(lists.len() == 3 && lists.iter().all(|list| list.len() <= MAX_METADATA_BYTES));
        assert_eq!(lists.join(","), many.join(","));
    }

    #[test]
    fn one_hosts_aggregate_is_not_taken_for_anothers() {
        let own = Aggregate { name: own_name("xhv1", 2), ..Aggregate::default() };
        assert_eq!(["xhv1", "hv1"].map(|host| own_index(host, &own)), [Some(2), None]);
    }
}
