//! The Keystone controller against a bare client that makes only the calls that are needed, eight at a time.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use drover_e2e::keystone::{Keystone, Tenant, managed};
use drover_e2e::lab::condition;
use drover_e2e::sh;
use drover_openstack::{Cloud, Method, Policy, Session};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::Row;
use crate::measure::{memory_mib, percentile, rounded};

/// One of each makes a set.
const KINDS: [&str; 5] = ["Project", "User", "Service", "Endpoint", "RoleAssignment"];
const ROUNDS: usize = 3;

pub async fn run() -> Vec<Row> {
    let client = Client::try_default().await.unwrap();
    let mut rows = Vec::new();
    for count in [50, 500] {
        let mut runs = Vec::new();
        for round in 0..ROUNDS {
            let prefix = format!("n{count}-{round}");
            runs.push(
                [&bare(&prefix, count / KINDS.len()).await[..], &through_objects(&client, &prefix, count).await]
                    .concat(),
            );
        }
        let [bare_create, bare_delete, create, delete, calls, writes] =
            std::array::from_fn(|column| percentile(runs.iter().map(|run| run[column]), 50));
        rows.push(vec![
            ("objects", count.into()),
            ("seconds to create", rounded(create)),
            ("create vs bare", rounded(create / bare_create)),
            ("seconds to delete", rounded(delete)),
            ("delete vs bare", rounded(delete / bare_delete)),
            ("Keystone calls each", rounded(calls)),
            ("API writes each, with guards", rounded(writes)),
            ("peak MiB", rounded(memory_mib("keystone-controller", "VmHWM"))),
        ]);
    }
    rows
}

/// The seconds to create and to delete.
async fn bare(prefix: &str, sets: usize) -> [f64; 2] {
    let [file, ca] = ["clouds.yaml", "ca.crt"].map(|name| sh!("cat $DROVER_LAB/keystone/{name}").into_bytes());
    let policy = Policy { egress: drover_egress::Egress::ANYWHERE, observer: Arc::new(|_, _, _| {}) };
    let session = Session::new(Cloud::parse(&file, "openstack", Some(ca)).unwrap(), policy).unwrap();
    let (keystone, role) =
        (session.identity(), Keystone::admin().named("roles", "reader")["id"].as_str().unwrap().to_owned());
    session.token().await.unwrap();
    let post = async |singular: &str, fields: Value| {
        let answer =
            keystone.call(Method::POST, &[&format!("{singular}s")], &[], Some(&json!({singular: fields}))).await;
        answer.unwrap()[singular]["id"].as_str().unwrap().to_owned()
    };
    let create = async |number| {
        let named = json!({"name": format!("bare-{prefix}-{number}")});
        let (project, user) = (post("project", named.clone()).await, post("user", named.clone()).await);
        let service = post("service", json!({"name": named["name"], "type": "bench"})).await;
        let endpoint = post("endpoint", json!({"service_id": service, "interface": "public", "url": "http://a"})).await;
        let grant = format!("projects/{project}/users/{user}/roles/{role}");
        keystone.call(Method::PUT, &grant.split('/').collect::<Vec<_>>(), &[], None).await.unwrap();
        [
            grant,
            format!("endpoints/{endpoint}"),
            format!("services/{service}"),
            format!("users/{user}"),
            format!("projects/{project}"),
        ]
    };
    let start = Instant::now();
    let made = join_all((0..sets).map(create)).await;
    let created = start.elapsed().as_secs_f64();
    join_all(made.iter().map(async |paths| {
        for path in paths {
            keystone.delete(&path.split('/').collect::<Vec<_>>()).await.unwrap();
        }
    }))
    .await;
    [created, start.elapsed().as_secs_f64() - created]
}

fn set(name: &str) -> [Value; 5] {
    let resources = [
        json!({}),
        json!({}),
        json!({"type": "bench"}),
        json!({"serviceRef": name, "interface": "public", "url": "http://a"}),
        json!({"roleRef": "reader", "userRef": name, "projectRef": name}),
    ];
    std::array::from_fn(|index| managed(KINDS[index], name, resources[index].clone()))
}

/// The seconds to create and to delete, and the Keystone calls and API writes for each object created.
async fn through_objects(client: &Client, namespace: &str, count: usize) -> [f64; 4] {
    let tenant = Tenant::new(namespace);
    tenant.apply(&[drover_e2e::keystone::manifest(
        "Role",
        "reader",
        json!({"import": {"filter": {"name": "reader"}}}),
    )]);
    tenant.await_success(&["role/reader"]);
    let apis = KINDS.map(|kind| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("openstack.k-orc.cloud", "v1alpha1", kind));
        Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource)
    });
    let mut events =
        pin!(stream::select_all(apis.clone().map(|api| watcher::watcher(api, watcher::Config::default()).boxed())));
    let mut until_all = async |counts: fn(Event<DynamicObject>) -> Option<DynamicObject>| {
        let mut done = std::collections::HashSet::new();
        while done.len() < count {
            done.extend(counts(events.try_next().await.unwrap().unwrap()).and_then(|object| object.uid()));
        }
    };

    let (calls, writes, start) = (Keystone::requests().len(), crate::measure::api_writes(), Instant::now());
    let objects =
        (0..count / KINDS.len()).flat_map(|number| set(&format!("{namespace}-{number}")).into_iter().zip(&apis));
    let apply = stream::iter(objects).for_each_concurrent(4, async |(object, api)| {
        api.create(&PostParams::default(), &serde_json::from_value(object).unwrap()).await.unwrap();
    });
    tokio::join!(
        apply,
        until_all(|event| match event {
            Event::Apply(object) | Event::InitApply(object)
                if condition(&object.data, "Available")["status"] == "True" =>
                Some(object),
            _ => None,
        })
    );
    let created = start.elapsed().as_secs_f64();
    let each = [(Keystone::requests().len() - calls) as f64, (crate::measure::api_writes() - writes) as f64]
        .map(|all| all / count as f64);

    let start = Instant::now();
    let delete = async {
        for api in apis.iter().rev() {
            api.delete_collection(&DeleteParams::default(), &ListParams::default()).await.unwrap();
        }
    };
    tokio::join!(delete, until_all(|event| if let Event::Delete(object) = event { Some(object) } else { None }));
    [created, start.elapsed().as_secs_f64(), each[0], each[1]]
}
