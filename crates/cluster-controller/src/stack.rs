//! The VitiStack reconciler.

use std::sync::Arc;

use drover_api::clusters::VitiStack;
use drover_api::clusters::stack::{Component, ComponentType, VitiStackStatus};
use drover_api::condition::{Finding, HasConditions};
use drover_api::machines::{READY, RESOURCE_READY};
use drover_runtime::{Cache, Next, Object, Problem, Reconciler, Reported, owners};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::core::object::HasSpec;
use serde_json::{Value, json};

use crate::context::{Context, Result, invalid};

/// Keeps the stack until its components have gone, last made first.
const FINALIZER: &str = "vitistack.io/stack";
const PROGRESSING: &str = "Progressing";

pub async fn run(context: &Context) {
    fn parents<K: Object>(cache: &Cache<K>) -> BoxStream<'static, String> {
        cache.changes().flat_map(|child| stream::iter(owners::<VitiStack>(&*child))).boxed()
    }
    let children = [
        parents(&context.segments),
        parents(&context.networks),
        parents(&context.machines),
        parents(&context.clusters),
        parents(&context.backups),
    ];
    context.runtime.reconcile(&Stacks(context), &context.stacks, stream::select_all(children)).await;
}

/// The spec of a component's object.
fn spec(stack: &VitiStack, component: &Component) -> Value {
    let mut config = component.config.clone();
    let only = |type_| {
        <[_; 1]>::try_from(stack.spec.components.iter().filter(|it| it.type_ == type_).collect::<Vec<_>>())
            .ok()
            .map(|[it]| &it.name)
    };
    let mut defaults = Vec::new();
    match component.type_ {
        ComponentType::KubernetesCluster => {
            if !config.contains_key("topology") {
                let [version, nodes, masters, class] =
                    ["version", "nodeCount", "controlPlaneCount", "machineClass"].map(|key| config.remove(key));
                let count = |given: Option<Value>| {
                    given.map_or(1.into(), |it| {
                        it.as_str().and_then(|it| it.trim().parse::<u32>().ok()).map_or(it, Value::from)
                    })
                };
                let workers =
                    json!({"nodePools": [{"name": "workers", "replicas": count(nodes), "machineClass": class}]});
                config.insert("topology".into(), json!({"version": version, "controlPlane": {"replicas": count(masters), "machineClass": class}, "workers": workers}));
            }
            defaults = vec![
                ("data", "region", stack.spec.region.as_ref()),
                ("data", "environment", stack.spec.environment.as_ref()),
                ("networkRef", "name", only(ComponentType::Network)),
            ];
        }
        ComponentType::Machine => defaults.push(("tags", "environment", stack.spec.environment.as_ref())),
        ComponentType::EtcdBackup => {
            _ = only(ComponentType::KubernetesCluster).map(|name| config.entry("clusterName").or_insert(json!(name)));
        }
        ComponentType::Network | ComponentType::NetworkNamespace => {}
    }
    for (section, field, value) in defaults.into_iter().filter(|it| it.2.is_some()) {
        config
            .entry(section)
            .or_insert(json!({}))
            .as_object_mut()
            .map(|section| section.entry(field).or_insert(json!(value)));
    }
    config.into()
}

/// The first field of `given` that did not survive being read.
fn unknown_field(given: &Value, read: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => {
            fields.iter().find_map(|(key, value)| unknown_field(value, &read[key]).map(|rest| format!(".{key}{rest}")))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| unknown_field(item, &read[index]).map(|rest| format!("[{index}]{rest}"))),
        value => (read.is_null() && !value.is_null()).then(String::new),
    }
}

/// The components of one type.
struct Layer<'a, K: Object> {
    context: &'a Context,
    stack: &'a VitiStack,
    cache: &'a Cache<K>,
    type_: ComponentType,
}

#[async_trait::async_trait]
trait Stage: Sync {
    /// Returns how many are ready, and what is the matter with the first that is not.
    async fn build(&self) -> Result<(u32, Option<Finding>)>;
    /// Returns how many that are no longer wanted still exist.
    async fn clear(&self) -> Result<usize>;
}

impl<K: Object> Layer<'_, K> {
    fn wanted(&self) -> impl Iterator<Item = &Component> {
        self.stack
            .spec
            .components
            .iter()
            .filter(|it| it.type_ == self.type_ && self.stack.metadata.deletion_timestamp.is_none())
    }
}

#[async_trait::async_trait]
impl<K: Reported + HasSpec<Spec: PartialEq + Clone + Send + Sync>> Stage for Layer<'_, K> {
    async fn build(&self) -> Result<(u32, Option<Finding>)> {
        let (kind, mut ready, mut trouble) = (K::kind(&()), 0, None);
        for component in self.wanted().collect::<Vec<_>>() {
            let (name, given) = (&component.name, spec(self.stack, component));
            let wanted: K = serde_json::from_value(json!({"metadata": {}, "spec": given}))
                .map_err(|error| invalid(format!("The config of {name}: {error}")))?;
            if let Some(field) = unknown_field(&given, &json!(wanted)["spec"]) {
                return Err(invalid(format!(
                    "The config of {name} has {}, which a {kind} does not",
                    field.trim_start_matches('.')
                )));
            } else if self.wanted().filter(|it| it.name == *name).count() > 1 {
                return Err(invalid(format!("Two components of one type are called {name}")));
            }
            let child = self
                .context
                .runtime
                .keep_child(self.cache, self.stack, std::slice::from_ref(name), wanted, true)
                .await?;
            let child = child.ok_or_else(|| {
                Problem::new("NameTaken", format!("There is a {kind} {name} that is not this stack's"))
            })?;
            match child.status().and_then(|status| status.conditions().current(READY, child.meta().generation)) {
                // A full network still serves the Machines that are on it.
                Some(state) if state.status == "True" || state.reason == "Exhausted" => ready += 1,
                state => {
                    _ = trouble.get_or_insert(Finding::no(
                        PROGRESSING,
                        format!("{kind} {name}: {}", state.map_or("It is being made", |it| &it.message)),
                    ));
                }
            }
        }
        Ok((ready, trouble))
    }

    async fn clear(&self) -> Result<usize> {
        let kept: Vec<Arc<K>> =
            self.cache.filter(|it| self.wanted().any(|component| it.meta().name.as_ref() == Some(&component.name)));
        Ok(self.cache.prune(self.stack, &kept).await?)
    }
}

struct Stacks<'a>(&'a Context);

impl Reconciler for Stacks<'_> {
    type Object = VitiStack;
    type Error = Problem;

    const HEADLINE: &'static str = READY;
    const ROUTINE: &'static [&'static str] = &[RESOURCE_READY, PROGRESSING];

    async fn reconcile(&self, stack: &VitiStack, status: &mut VitiStackStatus) -> Result<Next> {
        let context = self.0;
        if context.stacks.set_finalizer(stack, FINALIZER, true).await? {
            return Ok(Next::OnChange);
        }
        let stages: [&dyn Stage; 5] = [
            &Layer { context, stack, cache: &context.segments, type_: ComponentType::NetworkNamespace },
            &Layer { context, stack, cache: &context.networks, type_: ComponentType::Network },
            &Layer { context, stack, cache: &context.machines, type_: ComponentType::Machine },
            &Layer { context, stack, cache: &context.clusters, type_: ComponentType::KubernetesCluster },
            &Layer { context, stack, cache: &context.backups, type_: ComponentType::EtcdBackup },
        ];
        let mut trouble = None;
        status.ready_components = 0;
        for stage in stages {
            if trouble.is_none() {
                let built = stage.build().await?;
                (status.ready_components, trouble) = (status.ready_components + built.0, built.1);
            }
        }
        let mut leaving = 0;
        for stage in stages.into_iter().rev() {
            if leaving == 0 {
                leaving = stage.clear().await?;
            }
        }
        if leaving == 0 && stack.metadata.deletion_timestamp.is_some() {
            context.stacks.set_finalizer(stack, FINALIZER, false).await?;
        }
        let removing = (leaving > 0).then(|| Finding::no(PROGRESSING, format!("Removing {leaving} components")));
        status
            .conditions
            .set(READY, trouble.or(removing).unwrap_or(Finding::yes(RESOURCE_READY, "Every component is ready")));
        Ok(Next::OnChange)
    }
}
