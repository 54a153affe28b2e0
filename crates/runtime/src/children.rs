//! Objects that a controller keeps for an owner, and that go when the owner does.

use std::sync::Arc;

use kube::api::ObjectMeta;
use kube::core::object::HasSpec;
use kube::{Resource, ResourceExt};

use crate::{Cache, Object, Runtime, key_in};

pub fn is_owned_by(object: &impl Resource, owner: &impl Resource) -> bool {
    object.owner_references().iter().any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
}

/// The keys of an object's owners of one kind.
pub fn owners<Owner: Resource<DynamicType = ()>>(object: &impl Resource) -> Vec<String> {
    let of_kind = object.owner_references().iter().filter(|reference| reference.kind == Owner::kind(&()));
    of_kind.map(|reference| key_in(&object.namespace().unwrap_or_default(), &reference.name)).collect()
}

impl Runtime {
    /// Creates or updates the child of `owner` that has one of `names`, or else takes the first name that is free.
    /// Returns `None` if others have them all. With `holds_owner`, a foreground deletion waits for the child.
    pub async fn keep_child<K: Object + HasSpec<Spec: PartialEq + Clone>>(
        &self,
        cache: &Cache<K>,
        owner: &impl Resource<DynamicType = ()>,
        names: &[String],
        mut wanted: K,
        holds_owner: bool,
    ) -> kube::Result<Option<Arc<K>>> {
        let namespace = owner.namespace().unwrap_or_default();
        let found: Vec<_> = names.iter().map(|name| (name, cache.get(&key_in(&namespace, name)))).collect();
        if let Some(ours) = found.iter().filter_map(|(_, it)| it.as_ref()).find(|it| is_owned_by(&***it, owner)) {
            let mut updated = K::clone(ours);
            updated.spec_mut().clone_from(wanted.spec());
            updated.labels_mut().extend(wanted.labels().clone());
            updated.annotations_mut().extend(wanted.annotations().clone());
            let is_current = (updated.spec(), updated.meta()) == (ours.spec(), ours.meta());
            return Ok(Some(if is_current { ours.clone() } else { cache.replace(&updated).await?.into() }));
        }
        let Some((name, _)) = found.into_iter().find(|(_, taken)| taken.is_none()) else { return Ok(None) };
        let (labels, given) = (wanted.labels().clone(), wanted.meta().clone());
        *wanted.meta_mut() =
            self.scope.child_of(owner, ObjectMeta { name: Some(name.clone()), namespace: Some(namespace), ..given });
        wanted.labels_mut().extend(labels);
        wanted.owner_references_mut().iter_mut().for_each(|it| it.block_owner_deletion = holds_owner.then_some(true));
        Ok(Some(cache.create(&wanted).await?.into()))
    }
}

impl<K: Object> Cache<K> {
    /// Deletes the children of `owner` that are not `kept`. Returns how many of those still exist.
    pub async fn prune(&self, owner: &(impl Resource + Sync), kept: &[Arc<K>]) -> kube::Result<usize> {
        let unwanted =
            self.filter(|it| is_owned_by(it, owner) && !kept.iter().any(|kept| kept.meta().uid == it.meta().uid));
        // `kubectl delete --cascade=orphan`. The version tells if a child was let go since it was read.
        let is_orphaning = owner.finalizers().iter().any(|it| it == "orphan");
        for child in unwanted.iter().filter(|child| !is_orphaning && child.meta().deletion_timestamp.is_none()) {
            self.delete_version(child, child.resource_version()).await?;
        }
        Ok(unwanted.len())
    }
}
