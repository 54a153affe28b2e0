//! Ways to wake a reconciler for changes in other objects.

use std::collections::HashMap;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use kube::ResourceExt;

use crate::{Cache, Object, key};

/// The keys of the objects that are `concerned`, each time that something happens. A burst counts as one.
pub fn wake<'a, K: Object, T: Send + 'a>(
    on: impl Stream<Item = T> + Send + 'a,
    cache: &'a Cache<K>,
    concerned: impl Fn(&K) -> bool + Send + 'a,
) -> BoxStream<'a, String> {
    on.map(drop)
        .ready_chunks(4096)
        .flat_map(move |_| stream::iter(cache.filter(&concerned)))
        .map(|it| key(&*it))
        .boxed()
}

/// Yields when a spec changes, or an object comes or goes, but not for a status.
pub fn edits<K: Object>(cache: &Cache<K>) -> BoxStream<'_, ()> {
    let mut seen = HashMap::new();
    let is_edit = move |object: &Arc<K>| match cache.get(&key(&**object)) {
        Some(_) => seen.insert(object.uid(), object.meta().generation) != Some(object.meta().generation),
        None => seen.remove(&object.uid()).is_some(),
    };
    cache
        .changes()
        .scan(is_edit, |is_edit, object| std::future::ready(Some(is_edit(&object))))
        .filter_map(async |it| it.then_some(()))
        .boxed()
}
