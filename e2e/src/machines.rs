//! Machines, and what the hosts have of them.

use serde_json::{Value, json};

use crate::lab::{HOSTS, Lab};
use crate::nova::text;
use crate::shell::becomes;
use crate::{attempt, sh};

pub const IMAGES: &str = "http://10.77.0.62:8000";
pub const PROVIDER: &str = "--namespace drover-system machineprovider/default";

pub struct Machines {
    pub lab: Lab,
}

/// `name` may be `namespace/name`.
pub fn object(kind: &str, name: &str, spec: &Value) -> Value {
    let group = if kind == "XKvm" { "nourspeed.io" } else { "vitistack.io" };
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// For kubectl.
pub fn machine(name: &str) -> String {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    format!("--namespace {namespace} machine/{name}")
}

/// A spec that works, with `extra` over it.
pub fn tiny(extra: &Value) -> Value {
    let mut spec = json!({"memory": 32, "os": {"distribution": "tiny"}});
    spec.as_object_mut().unwrap().extend(extra.as_object().cloned().unwrap_or_default());
    spec
}

impl Machines {
    pub fn clean() -> Self {
        sh!("for name in hv1 hv2 hv3 hv{{1,2,3}}/agent machine-controller images proxmox; do lab signal CONT $name || lab start $name; done
             kubectl delete --all-namespaces --all applications,xkvms,machines --timeout 2m
             kubectl delete --all-namespaces --all netconf,netns,machineclasses,machineproviders,pxc,kvc --timeout 1m
             kubectl patch hypervisor hv1 hv2 hv3 --type merge --patch '{{\"spec\": {{\"allowedProjects\": []}}}}'
             for name in red blue; do kubectl get namespace $name || kubectl create namespace $name; done
             # So that they forget the images, which are about to be removed.
             for host in hv1 hv2 hv3; do lab kill $host/agent; done");
        let lab = Lab::clean();
        sh!("kubectl apply -f $DROVER_LAB/provider.yaml");
        becomes("Healthy", || lab.get(PROVIDER)["status"]["health"]["status"].clone());
        Self { lab }
    }

    pub fn apply(&self, kind: &str, name: &str, spec: &Value) {
        self.lab.apply(&object(kind, name, spec));
    }

    pub fn create(&self, name: &str, extra: &Value) {
        self.apply("Machine", name, &tiny(extra));
    }

    pub fn edit(&self, name: &str, spec: &Value) {
        self.lab.patch(&machine(name), &json!({"spec": spec}));
    }

    pub fn status(&self, name: &str) -> Value {
        self.lab.get(&machine(name))["status"].take()
    }

    /// Waits for a condition of the present spec to have this reason, and returns its message.
    #[track_caller]
    pub fn await_reason(&self, name: &str, type_: &str, reason: &str) -> String {
        let mut condition = Value::Null;
        becomes(reason, || {
            let object = self.lab.get(&machine(name));
            condition = crate::lab::condition(&object, type_);
            let is_awaited =
                condition["reason"] == reason && condition["observedGeneration"] == object["metadata"]["generation"];
            if is_awaited { reason.into() } else { condition.to_string() }
        });
        text(&condition["message"])
    }

    /// Returns its host.
    #[track_caller]
    pub fn await_ready(&self, name: &str) -> String {
        self.await_reason(name, "Ready", "ResourceReady");
        text(&self.status(name)["host"])
    }

    /// What each host's libvirt says of its guest, such as `hv1 running`.
    pub fn copies(&self, name: &str) -> Vec<String> {
        let id = text(&self.status(name)["machineID"]);
        let states = HOSTS.map(|host| (host, attempt!("virsh -c {host} domstate {id}").stdout));
        states.iter().filter(|(_, state)| !state.is_empty()).map(|(host, state)| format!("{host} {state}")).collect()
    }

    /// Runs `virsh COMMAND GUEST REST` on its host.
    pub fn virsh(&self, name: &str, command: &str, rest: &str) -> String {
        let status = self.status(name);
        sh!("virsh -c {} {command} {} {rest}", text(&status["host"]), text(&status["machineID"]))
    }
}
