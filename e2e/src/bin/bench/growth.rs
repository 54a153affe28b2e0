//! Stopped Machines through their whole life, at the usual number and at ten times that, with each call to an agent.

use std::collections::BTreeMap;

use drover_e2e::machines::{Machines, object, tiny};
use drover_e2e::shell::run as shell;
use drover_e2e::{HOSTS, sh};
use serde_json::{Value, json};

use crate::Row;
use crate::measure::{rounded, timed};

const COUNTS: [usize; 2] = [30, 300];
/// Lets the agents finish what a step set off, so that it is counted with that step.
const SETTLING_SECONDS: u32 = 4;

type Figures = Vec<(String, f64)>;

fn agents_cpu_seconds() -> f64 {
    let ticks =
        |host: &str| sh!("awk '{{print $14 + $15}}' /proc/$(lab pid {host}/agent)/stat").parse::<f64>().unwrap();
    HOSTS.map(ticks).iter().sum::<f64>() / 100.0
}

/// The `sum` of seconds or the `count` of the controllers' calls to agents so far, by method.
fn calls(figure: &str) -> BTreeMap<String, f64> {
    let pattern = format!(r#"^drover_call_duration_seconds_{figure}.*system="agent",method="(\w+)".* "#);
    let samples = sh!(
        r"for port in 8081 8082 8085; do busybox wget -qO- http://127.0.0.1:$port/metrics; done | sed -nE 's/{pattern}/\1 /p'"
    );
    let mut totals = BTreeMap::new();
    for (method, value) in samples.lines().filter_map(|line| line.split_once(' ')) {
        *totals.entry(method.into()).or_default() += value.parse::<f64>().unwrap();
    }
    totals
}

fn step(name: &str, script: &str, input: &str) -> Figures {
    let before = agents_cpu_seconds();
    let seconds = timed(|| _ = shell(script, input).success());
    sh!("sleep {SETTLING_SECONDS}");
    vec![(format!("{name}, seconds"), seconds), (format!("{name}, agents' CPU seconds"), agents_cpu_seconds() - before)]
}

fn life(count: usize) -> Figures {
    let m = Machines::clean();
    // So that their metrics begin at zero.
    sh!("for name in {{hypervisor,eviction,machine}}-controller; do lab kill $name; lab start $name; done");
    m.create("keeper", &json!({"powerState": "Stopped"}));
    m.await_ready("keeper");
    let spec = tiny(&json!({"powerState": "Stopped", "storagePath": "/var/lib/libvirt/shared/machines"}));
    let items: Vec<Value> = (0..count).map(|number| object("Machine", &format!("m{number}"), &spec)).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    let await_count = |filter: &str, wanted: usize| {
        format!(
            "until (($(kubectl get machines --no-headers | grep -c '^m.*{filter}') == {wanted})); do sleep 0.2; done"
        )
    };

    let mut figures =
        step("create", &format!("kubectl create --validate=false -f -; {}", await_count("Stopped", count)), &list);
    figures.extend(step("drain a host", "kubectl drover drain hv1", ""));
    assert_eq!(m.lab.domains("hv1"), Vec::<String>::new());
    let delete = "kubectl delete machines --field-selector metadata.name!=keeper --wait=false";
    figures.extend(step("delete", &format!("{delete}; {}", await_count("", 0)), ""));
    let seconds = calls("sum");
    for (method, calls) in calls("count") {
        figures.push((format!("{method}, calls"), calls));
        figures.push((format!("{method}, mean ms"), seconds[&method] / calls * 1000.0));
    }
    figures
}

pub fn run() -> Vec<Row> {
    let [usual, large] = COUNTS.map(life);
    let large = BTreeMap::from_iter(large);
    let row = |(measure, usual): (String, f64)| {
        let large = *large.get(&measure)?;
        let figures = [("30 Machines", usual), ("300 Machines", large), ("ratio", large / usual)];
        Some([("measure", measure.into())].into_iter().chain(figures.map(|(name, it)| (name, rounded(it)))).collect())
    };
    usual.into_iter().filter_map(row).collect()
}
