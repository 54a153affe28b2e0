//! A monitor's objects at the remote site, as pure functions.

use std::net::SocketAddrV4;

use drover_api::ceph::RemoteArbiter;
use drover_api::ceph::arbiter::{ServiceOptions, ServiceType};
use drover_api::naming::{MANAGED_BY, MANAGED_BY_LABEL};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::ceph_files;
use crate::rook::Source;

/// On every remote object, with the monitor's name there.
pub const MONITOR_LABEL: &str = "ceph.c5c3.io/monitor";
/// On the Deployment and its pods: a digest of all that needs a restart.
pub const REVISION_ANNOTATION: &str = "ceph.c5c3.io/revision";
pub const MONITOR_CONTAINER: &str = "mon";
/// It stays up while the monitor does not, so Ceph can still be asked.
pub const CLIENT_CONTAINER: &str = "client";
const PORT: u16 = 3300;
/// The user `ceph` in Ceph's images.
const USER: u32 = 167;

pub fn digest(value: &Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..16])
}

/// Several Ceph clusters may share a remote namespace.
pub fn remote_name(id: &str, source: &Source) -> String {
    format!("ceph-mon-{id}-{}", source.fsid.split('-').next().unwrap_or_default())
}

pub fn leaving_name(monitor: &str) -> String {
    format!("{monitor}-leaving")
}

fn labels(monitor: &str) -> Value {
    json!({MONITOR_LABEL: monitor, MANAGED_BY_LABEL: MANAGED_BY})
}

/// While this exists, a new pod stays out of a cluster that can do without it.
pub fn leaving(monitor: &str) -> Value {
    let metadata = json!({"name": leaving_name(monitor), "labels": labels(monitor)});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"leaving": ""}})
}

/// With `address`, a Service that was deleted comes back there.
pub fn service(
    monitor: &str,
    options: &ServiceOptions,
    address: Option<SocketAddrV4>,
    found: Option<&Service>,
) -> Value {
    let mut spec = json!({
        "type": options.type_,
        "ipFamilies": ["IPv4"],
        "selector": {MONITOR_LABEL: monitor},
        "ports": [{"name": "tcp-msgr2", "port": PORT}],
    });
    // Some clouds take back an address of their own choosing if it is asked for by name.
    let may_ask = found.and_then(|found| found.spec.as_ref()).is_none_or(|spec| spec.load_balancer_ip.is_some());
    match (address, options.type_) {
        (Some(address), ServiceType::ClusterIp) => spec["clusterIP"] = json!(address.ip()),
        (Some(address), ServiceType::NodePort) => spec["ports"][0]["nodePort"] = json!(address.port()),
        (Some(address), ServiceType::LoadBalancer) if may_ask => spec["loadBalancerIP"] = json!(address.ip()),
        _ => {}
    }
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": monitor, "labels": labels(monitor)}, "spec": spec})
}

/// The addresses that `service` has been given.
pub fn addresses(service: &Service, options: &ServiceOptions) -> Vec<SocketAddrV4> {
    let on_port = |ip: &String| Some(SocketAddrV4::new(ip.parse().ok()?, PORT));
    let spec = service.spec.iter();
    match options.type_ {
        ServiceType::ClusterIp => spec.filter_map(|spec| on_port(spec.cluster_ip.as_ref()?)).collect(),
        ServiceType::NodePort => (spec.flat_map(|spec| spec.ports.iter().flatten()))
            .filter_map(|port| Some(SocketAddrV4::new(options.node_ip?, port.node_port?.try_into().ok()?)))
            .collect(),
        ServiceType::LoadBalancer => (service.status.iter())
            .filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref())
            .flatten()
            .filter_map(|ingress| on_port(ingress.ip.as_ref()?))
            .collect(),
    }
}

pub struct Monitor<'a> {
    pub arbiter: &'a RemoteArbiter,
    pub source: &'a Source,
    pub id: &'a str,
    pub name: &'a str,
    pub address: SocketAddrV4,
    pub rejoins: u32,
}

impl Monitor<'_> {
    fn metadata(&self) -> Value {
        json!({"name": self.name, "labels": labels(self.name)})
    }

    fn options(&self) -> String {
        ceph_files::monitor_options(&self.source.overrides, self.id)
    }

    pub fn secret(&self) -> Value {
        let keyring = ByteString(self.source.keyring.clone().into());
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": self.metadata(), "data": {"keyring": keyring}})
    }

    pub fn config_map(&self) -> Value {
        let Source { fsid, mon_host, .. } = self.source;
        let file = format!("[global]\nfsid = {fsid}\nmon_host = {mon_host}\n[mon.{}]\n{}", self.id, self.options());
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": self.metadata(), "data": {"ceph.conf": file}})
    }

    pub fn deployment(&self) -> Value {
        let (pod, mut metadata) = (self.pod(), self.metadata());
        // The other monitors' addresses are left out. They matter only to a new store.
        let annotations = json!({REVISION_ANNOTATION: digest(&json!([pod, self.source.keyring, self.options()]))});
        metadata["annotations"] = annotations.clone();
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {
                "replicas": 1,
                "revisionHistoryLimit": 1,
                "strategy": {"type": "Recreate"},
                "selector": {"matchLabels": {MONITOR_LABEL: self.name}},
                "template": {"metadata": {"labels": labels(self.name), "annotations": annotations}, "spec": pod},
            },
        })
    }

    fn container(&self, name: &str, command: &[&str]) -> Value {
        json!({
            "name": name,
            "image": self.source.image,
            "command": command,
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/ceph", "readOnly": true},
                {"name": "store", "mountPath": "/var/lib/ceph"},
                {"name": "run", "mountPath": "/run/ceph"},
                {"name": "run", "mountPath": "/tmp"},
            ],
        })
    }

    fn pod(&self) -> Value {
        let options = &self.arbiter.spec.deployment;
        // A store that has been removed from the monmap cannot join again, so each membership has its own.
        let store = format!("/var/lib/ceph/{}.{}-{}", self.name, self.arbiter.uid().unwrap_or_default(), self.rejoins);
        let mut monitor = self.container(MONITOR_CONTAINER, &["bash", "-c", include_str!("monitor.sh"), "monitor"]);
        monitor["args"] = json!([
            format!("--id={}", self.id),
            format!("--public-addr=v2:{}", self.address),
            format!("--public-bind-addr=v2:$(POD_IP):{PORT}"),
            "--run-dir=/run/ceph",
            "--admin-socket=/run/ceph/mon.asok",
            "--mon-cluster-log-to-file=false",
        ]);
        monitor["env"] = json!([
            {"name": "STORE", "value": store},
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ]);
        monitor["resources"] = json!(options.resources);
        // There is no readiness probe, because the others must reach the monitor before it is in quorum.
        monitor["livenessProbe"] = json!({
            "exec": {"command": ["ceph", "--admin-daemon", "/run/ceph/mon.asok", "version"]},
            "initialDelaySeconds": 60, "periodSeconds": 30, "timeoutSeconds": 10, "failureThreshold": 4,
        });
        let mut client = self.container(CLIENT_CONTAINER, &["bash", "-c", "trap exit TERM; sleep infinity & wait"]);
        client["resources"] = json!({"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}});

        let files = json!([
            {"secret": {"name": self.name}},
            {"configMap": {"name": self.name}},
            {"configMap": {"name": leaving_name(self.name), "optional": true}},
        ]);
        let store = match &options.volume_claim_name {
            Some(claim) => json!({"name": "store", "persistentVolumeClaim": {"claimName": claim}}),
            None => json!({"name": "store", "emptyDir": {}}),
        };
        json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "nodeSelector": options.node_selector,
            "affinity": options.affinity,
            "tolerations": options.tolerations,
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [monitor, client],
            "volumes": [{"name": "config", "projected": {"sources": files}}, store, {"name": "run", "emptyDir": {}}],
        })
    }
}
