//! What happens beside the reconcilers: Secrets change, guards are placed and lifted, and resyncs fall due.

use std::time::{Duration, Instant};

use drover_runtime::{Failure, key_in};
use futures::StreamExt;
use kube::api::ObjectMeta;
use serde_json::json;
use tracing::warn;

use crate::context::{Context, finalizer};
use crate::graph::{Node, Reference, SECRET};

use crate::shelf::Shelf;

const TICK: Duration = Duration::from_millis(500);

pub fn wake(context: &Context, node: Node) {
    match context.shelves.of(node.kind) {
        Some(shelf) => shelf.wake(node.key),
        None => _ = context.loose_secrets.lock().insert(node.key),
    }
}

pub async fn follow_secrets(context: &Context) {
    let notice = |secret: ObjectMeta| {
        let [namespace, name] = [&secret.namespace, &secret.name].map(|text| text.as_deref().unwrap_or_default());
        let node = Node { kind: SECRET, key: key_in(namespace, name) };
        context.graph.users(&node).into_iter().for_each(|user| wake(context, user));
        if secret.finalizers.is_some() && kept_guards(context, &node, &secret).is_some() {
            wake(context, node);
        }
        std::future::ready(())
    };
    context.secrets.changes().for_each(notice).await;
}

pub async fn keep_time(context: &Context) {
    let (start, mut before) = (Instant::now(), Duration::ZERO);
    loop {
        tokio::time::sleep(TICK).await;
        // Periods count from one instant, so that objects fall due together and share a list.
        let between = [std::mem::replace(&mut before, start.elapsed()), before];
        context.shelves.all().iter().for_each(|shelf| shelf.wake_due(context, between));

        let loose: Vec<_> =
            context.loose_secrets.lock().extract_if(|key| context.namespaces.manages(split(key).0)).collect();
        for key in loose {
            if let Err(error) = lift_guards(context, &key).await {
                error.reason().inspect(|_| warn!(secret = key, %error, "cannot lift a guard; will retry"));
                context.loose_secrets.lock().insert(key);
            }
        }
        let is_used = |key: &str| context.graph.is_used(&Node { kind: SECRET, key: key.into() });
        context.secrets.retain(is_used);
        context.sites.retain(is_used);
        context.ledger.prune();
    }
}

fn split(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or_default()
}

/// The finalizers that an object or a Secret must keep, if it has guards of ours that nothing needs any more.
pub fn kept_guards(context: &Context, node: &Node, metadata: &ObjectMeta) -> Option<Vec<String>> {
    let mut finalizers = metadata.finalizers.clone()?;
    let count = finalizers.len();
    for kind in context.shelves.all().map(Shelf::kind).into_iter().filter(|kind| *kind != node.kind) {
        let guard = if node.kind == SECRET { context.secret_guard(kind) } else { finalizer(kind) };
        finalizers.retain(|other| *other != guard || context.graph.is_guarded_by(node, kind));
    }
    (finalizers.len() < count).then_some(finalizers)
}

async fn lift_guards(context: &Context, key: &str) -> kube::Result<()> {
    let (node, (namespace, name)) = (Node { kind: SECRET, key: key.into() }, split(key));
    if let Some(secret) = context.secrets.get(namespace, name).await?
        && let Some(kept) = kept_guards(context, &node, &secret.metadata)
    {
        context.secrets.patch(&secret.metadata, json!({"metadata": {"finalizers": kept}})).await?;
    }
    Ok(())
}

/// For an object that has made nothing yet. Otherwise it and a Secret that is being deleted would wait for each other.
pub fn let_go_of_secrets(context: &Context, node: &Node, references: &[Reference]) {
    let loosen = |it: &Reference| Reference { to: it.to.clone(), is_guarded: it.is_guarded && it.to.kind != SECRET };
    context.graph.link(node, &references.iter().map(loosen).collect::<Vec<_>>());
    references.iter().filter(|it| it.to.kind == SECRET).for_each(|it| wake(context, it.to.clone()));
}

/// Keeps what an object of `kind` depends on from being deleted before it.
pub async fn place_guards(context: &Context, kind: &str, references: &[Reference]) -> kube::Result<()> {
    for Reference { to, .. } in references.iter().filter(|reference| reference.is_guarded) {
        // The first of many new objects writes, and the rest find it done.
        let _turn = context.ledger.lock(format!("{} {}", to.kind, to.key)).await;
        let (guard, (namespace, name)) = (context.secret_guard(kind), split(&to.key));
        if let Some(shelf) = context.shelves.of(to.kind) {
            shelf.guard(&to.key, &finalizer(kind)).await?;
        } else {
            context.secrets.set_finalizer(namespace, name, &guard, true).await?;
        }
    }
    Ok(())
}
