//! Which nodes to add and which to remove next. Pure functions.

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// Empty for the control plane.
    pub name: String,
    pub replicas: usize,
    /// A digest of all that a node cannot change.
    pub template: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub pool: String,
    pub template: String,
    /// Its Node is ready, and its etcd if it has one.
    pub is_ready: bool,
    pub is_leaving: bool,
    /// The least loaded goes first.
    pub load: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// To the pool of this name.
    Add(String),
    /// The member of this name.
    Remove(String),
}

/// The control plane goes first, because no kubelet may be newer than an API server.
pub fn plan(pools: &[Pool], members: &[Member]) -> Vec<Step> {
    let of = |pool: &str| members.iter().filter(|member| member.pool == pool).collect::<Vec<_>>();
    let Some((control_plane, workers)) = pools.split_first() else { return Vec::new() };
    let masters = of(&control_plane.name);
    let is_leaving = members.iter().any(|member| member.is_leaving);
    if masters.iter().any(|member| member.is_leaving) {
        return Vec::new();
    } else if let Some(step) = control_plane_step(control_plane, &masters) {
        return vec![step];
    } else if masters.iter().any(|member| member.template != control_plane.template) {
        return Vec::new();
    }

    let mut steps = Vec::new();
    for pool in workers {
        let staying = of(&pool.name).iter().filter(|member| !member.is_leaving).count();
        steps.extend(std::iter::repeat_n(Step::Add(pool.name.clone()), pool.replicas.saturating_sub(staying)));
    }
    if !steps.is_empty() || is_leaving {
        return steps;
    }
    let is_gone = |member: &&Member| !pools.iter().any(|pool| pool.name == member.pool);
    // A pool that replaces another must be there before that one goes.
    let is_whole = |pool: &Pool| of(&pool.name).iter().filter(|member| member.is_ready).count() >= pool.replicas;
    let orphan = members
        .iter()
        .find(is_gone)
        .filter(|_| workers.iter().all(is_whole))
        .map(|member| Step::Remove(member.name.clone()));
    let is_surging = workers.iter().any(|pool| of(&pool.name).len() > pool.replicas);
    let surge = || {
        workers.iter().find(|pool| !is_surging && of(&pool.name).iter().any(|member| member.template != pool.template))
    };
    let shrink = workers.iter().find_map(|pool| surplus(pool, &of(&pool.name)));
    shrink.or(orphan).or_else(|| surge().map(|pool| Step::Add(pool.name.clone()))).into_iter().collect()
}

/// The member that goes if there are too many. A replacement must be ready before what it replaces goes.
fn surplus(pool: &Pool, members: &[&Member]) -> Option<Step> {
    let is_current = |member: &Member| member.template == pool.template;
    let victim = members
        .iter()
        .min_by_key(|it| (is_current(it), it.is_ready, it.load, &it.name))
        .filter(|_| members.len() > pool.replicas)?;
    let ready_without = members.iter().filter(|member| member.is_ready && member.name != victim.name).count();
    (!victim.is_ready || ready_without >= pool.replicas).then(|| Step::Remove(victim.name.clone()))
}

/// One change at a time, and a sound member goes or comes only while all the others are sound.
fn control_plane_step(pool: &Pool, members: &[&Member]) -> Option<Step> {
    let (ready, is_outdated) =
        (members.iter().filter(|it| it.is_ready).count(), members.iter().any(|it| it.template != pool.template));
    let broken = members
        .iter()
        .find(|it| !it.is_ready && (it.template != pool.template || (members.len() > pool.replicas && !is_outdated)));
    match broken {
        Some(broken) if ready > members.len() / 2 || (ready == 1 && members.len() == 2) => {
            Some(Step::Remove(broken.name.clone()))
        }
        _ if ready < members.len() || members.is_empty() => None,
        _ if members.len() > pool.replicas => surplus(pool, members),
        _ => (members.len() < pool.replicas || is_outdated).then(|| Step::Add(pool.name.clone())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Edit = (usize, Vec<usize>, u8);

    fn pools((masters, workers, template): &Edit) -> Vec<Pool> {
        let sizes = [masters * 2 + 1].into_iter().chain(workers.iter().copied());
        sizes
            .zip(["", "a", "b"])
            .map(|(replicas, name)| Pool { name: name.into(), replicas, template: template.to_string() })
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

        #[test]
        fn after_any_edits_at_any_moments_it_converges_and_etcd_keeps_its_quorum(
            edits in prop::collection::vec(((0_usize..3, prop::collection::vec(0_usize..4, 0..3), 0_u8..2), 0_usize..25), 1..5),
            mut luck in any::<u64>(),
        ) {
            let new = |name: usize, pool: &Pool| Member { name: name.to_string(), pool: pool.name.clone(), template: pool.template.clone(), is_ready: false, is_leaving: false, load: 0 };
            let (mut members, mut made) = (vec![Member { is_ready: true, ..new(0, &pools(&edits[0].0)[0]) }], 0);
            let last = edits.last().unwrap().0.clone();
            for (edit, rounds) in edits.into_iter().chain([(last.clone(), 300)]) {
                let pools = pools(&edit);
                for _ in 0..rounds {
                    for step in plan(&pools, &members) {
                        match step {
                            Step::Add(pool) => {
                                prop_assert!(!pool.is_empty() || members.iter().all(|it| !it.pool.is_empty() || it.is_ready), "one joins etcd at a time");
                                prop_assert!(pool.is_empty() || members.iter().all(|it| !it.pool.is_empty() || it.template == pools[0].template));
                                made += 1;
                                members.push(new(made, pools.iter().find(|it| it.name == pool).unwrap()));
                            }
                            Step::Remove(name) => {
                                let index = members.iter().position(|it| it.name == name).unwrap();
                                members[index].is_leaving = true;
                                let (victim, rest) = (&members[index], members.iter().filter(|it| it.pool == members[index].pool && !it.is_leaving));
                                let (ready, wanted) = (rest.clone().filter(|it| it.is_ready).count(), pools.iter().find(|it| it.name == victim.pool).map_or(0, |it| it.replicas));
                                prop_assert!(!victim.is_ready || ready >= wanted, "a pool never falls below its size");
                                prop_assert!(!victim.pool.is_empty() || ready > rest.count() / 2);
                            }
                        }
                    }
                    luck = luck.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                    let busy: Vec<_> = (0..members.len()).filter(|index| members[*index].is_leaving || !members[*index].is_ready).collect();
                    if let Some(&index) = busy.get((luck >> 40) as usize % (busy.len() + 1)) {
                        if members[index].is_leaving { _ = members.remove(index) } else { members[index].is_ready = true }
                    }
                }
            }
            let mut found: Vec<_> = members.iter().map(|it| (it.pool.clone(), it.template.clone())).collect();
            found.sort();
            prop_assert_eq!(found, pools(&last).into_iter().flat_map(|it| vec![(it.name, it.template); it.replicas]).collect::<Vec<_>>());
        }
    }
}
