//! The lab as a whole: a clean start, and the Kubernetes objects in it.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::shell::{becomes, run, until};
use crate::{attempt, sh};

pub const HOSTS: [&str; 3] = ["hv1", "hv2", "hv3"];
pub const CONTROLLERS: [&str; 2] = ["hypervisor-controller", "eviction-controller"];

pub struct Lab {
    pub folder: PathBuf,
}

impl Lab {
    pub fn running() -> Self {
        Self { folder: std::env::var_os("DROVER_LAB").expect("this needs the lab; use hack/e2e").into() }
    }

    /// Undoes whatever the last user did, also if it failed halfway.
    pub fn clean() -> Self {
        let lab = Self::running();
        sh!("e2e/reset");
        lab.await_ready();
        lab
    }

    pub fn await_ready(&self) {
        for host in HOSTS {
            self.await_reason(&format!("hypervisor/{host}"), "Ready", "Ready");
        }
    }

    /// A path as `host` sees it under `/var/lib/libvirt/images`.
    pub fn image(&self, host: &str, name: &str) -> PathBuf {
        self.folder.join(host).join("var/lib/libvirt/images").join(name)
    }

    pub fn apply(&self, object: &Value) {
        run("kubectl apply -f -", &object.to_string()).success();
    }

    pub fn patch(&self, object: &str, patch: &Value) {
        run(&format!("kubectl patch {object} --type merge --patch-file /dev/stdin"), &patch.to_string()).success();
    }

    /// Null if there is no such object.
    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&attempt!("kubectl get {object} -o json").stdout).unwrap_or_default()
    }

    pub fn list(&self, kind: &str) -> Vec<Value> {
        self.get(kind)["items"].as_array().cloned().unwrap_or_default()
    }

    pub fn condition(&self, object: &str, type_: &str) -> Value {
        condition(&self.get(object), type_)
    }

    #[track_caller]
    pub fn await_reason(&self, object: &str, type_: &str, reason: &str) {
        becomes(reason, || self.condition(object, type_)["reason"].clone());
    }

    /// Creates the Eviction `host`, and returns its name for kubectl.
    pub fn evict(&self, host: &str) -> String {
        self.apply(&eviction(host));
        format!("eviction/{host}")
    }

    pub fn configure_drains(&self, settings: &str) {
        self.configure("eviction", settings);
    }

    pub fn configure(&self, controller: &str, settings: &str) {
        let reads = || attempt!("grep -c 'read the settings' $DROVER_LAB/{controller}-controller.log").stdout;
        let before = reads();
        let metadata = json!({"name": format!("drover-{controller}-config"), "namespace": "drover-system"});
        self.apply(
            &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"default": settings}}),
        );
        until("the settings are read", || reads() != before);
    }

    /// Limits all that `host` sends.
    pub fn cap_link(&self, host: &str, mbit: u32) {
        sh!("lab on {host} tc qdisc replace dev eth0 root tbf rate {mbit}mbit burst 512kb latency 20ms");
    }

    pub fn uncap_link(&self, host: &str) {
        sh!("lab on {host} tc qdisc delete dev eth0 root");
    }

    pub fn domains(&self, host: &str) -> Vec<String> {
        sh!("virsh -c {host} list --all --name").lines().map(str::to_owned).collect()
    }

    /// Waits until libvirt is sending some guest's memory away from `host`, and returns that guest's name.
    pub fn await_transfer(&self, host: &str) -> String {
        let is_sent = |name: &String| {
            let job = attempt!("virsh -c {host} domjobinfo {name} --rawstats").stdout;
            let sent = job.lines().find_map(|line| line.strip_prefix("memory_processed: ")?.parse::<u64>().ok());
            sent > Some(1 << 20)
        };
        let mut found = None;
        until("a transfer", || {
            found = self.domains(host).into_iter().find(is_sent);
            found.is_some()
        });
        found.unwrap()
    }

    /// In any log, Event, metric or object of Drover's.
    #[track_caller]
    pub fn assert_never_shown(&self, secret: &str) {
        let shown = sh!(
            "find {} -maxdepth 2 -name '*-controller.log' -o -name agent.log | xargs cat
             kubectl get --all-namespaces -o json events,$(kubectl get crds -o name | cut -d/ -f2 | paste -sd,)
             for port in {{8081..8086}}; do busybox wget -qO- http://127.0.0.1:$port/metrics || true; done",
            self.folder.display()
        );
        assert!(shown.contains("drover_reconcile") && !shown.contains(secret));
    }

    /// Waits until no agent holds anything for a move, and no marker or half-made copy is left.
    pub fn await_settled(&self) {
        let journals = "find $DROVER_LAB/hv?/var/lib/drover/{arrivals,departures} -name '*.json'";
        let files = "find $DROVER_LAB/{shared,hv?/var/lib/libvirt} -name '.drover-marker-*' -o -name 'incoming-*'";
        becomes("", || attempt!("{journals}; {files}").stdout);
    }
}

pub fn eviction(host: &str) -> Value {
    let spec = json!({"hypervisor": host, "reason": "test"});
    json!({"apiVersion": "kvm.c5c3.io/v1", "kind": "Eviction", "metadata": {"name": host}, "spec": spec})
}

pub fn condition(object: &Value, type_: &str) -> Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == type_).cloned().unwrap_or_default()
}
