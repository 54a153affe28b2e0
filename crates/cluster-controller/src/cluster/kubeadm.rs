//! kubeadm's configuration, and the user data that carries it to a node. Pure functions.

use std::collections::BTreeMap;

use drover_api::clusters::provider::ClusterSettings;
use serde_json::{Value, json};

use super::pki;
use crate::context::{Result, Values};
use crate::provider::Version;

pub const API_PORT: u16 = 6443;
const CONFIG: &str = "/etc/kubernetes/drover/kubeadm.yaml";
const RESOLV_CONF: &str = "/etc/kubernetes/drover/resolv.conf";
/// The first with the `v1beta4` configuration.
const LISTED_ARGUMENTS: u32 = 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It begins the cluster.
    First,
    ControlPlane,
    Worker,
}

pub struct Kubeadm<'a> {
    pub name: &'a str,
    pub version: Version,
    pub address: &'a str,
    pub pod_cidr: &'a str,
    pub service_cidr: &'a str,
    pub settings: &'a ClusterSettings,
}

impl Kubeadm<'_> {
    fn document(&self, kind: &str, mut fields: Value) -> Value {
        let api = if self.version.minor >= LISTED_ARGUMENTS { "v1beta4" } else { "v1beta3" };
        (fields["apiVersion"], fields["kind"]) = (format!("kubeadm.k8s.io/{api}").into(), kind.into());
        fields
    }

    fn arguments(&self, arguments: &BTreeMap<&str, String>) -> Value {
        let listed = || arguments.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        if self.version.minor >= LISTED_ARGUMENTS { listed() } else { json!(arguments) }
    }

    pub fn cluster_configuration(&self) -> Value {
        let mut plugins = self.settings.api_server.admission_plugins.clone();
        // The flag replaces kubeadm's own, and a cluster without this one lets any node change any other.
        plugins.retain(|plugin| plugin != "NodeRestriction");
        plugins.insert(0, "NodeRestriction".into());
        let mut fields = json!({
            "clusterName": self.name,
            "kubernetesVersion": format!("v{}", self.version),
            "controlPlaneEndpoint": format!("{}:{API_PORT}", self.address),
            "networking": {"podSubnet": self.pod_cidr, "serviceSubnet": self.service_cidr},
            "apiServer": {"extraArgs": self.arguments(&[("enable-admission-plugins", plugins.join(","))].into())},
        });
        // Later versions have these on. Without the second, a new kubelet would talk to older API servers.
        for (gate, minors) in [("EtcdLearnerMode", 27..=28), ("ControlPlaneKubeletLocalMode", 31..=32)] {
            if minors.contains(&self.version.minor) {
                fields["featureGates"][gate] = true.into();
            }
        }
        if let Some(repository) = &self.settings.image_repository {
            fields["imageRepository"] = repository.as_str().into();
        }
        self.document("ClusterConfiguration", fields)
    }

    pub fn configuration(&self, pki: &Values, node: &str, role: Role) -> Result<String> {
        // CoreDNS forwards to the servers in the file that its kubelet gives it.
        let upstream = (!self.settings.dns.upstream_servers.is_empty()).then(|| ("resolv-conf", RESOLV_CONF.into()));
        let mut fields = json!({"nodeRegistration": {"name": node, "kubeletExtraArgs": self.arguments(&upstream.into_iter().collect())}});
        if role == Role::First {
            // Otherwise kubeadm leaves a token that is good for a day, and prints it.
            fields["bootstrapTokens"] = json!([{"ttl": "1m"}]);
            return Ok(format!(
                "{}\n---\n{}\n",
                self.document("InitConfiguration", fields),
                self.cluster_configuration()
            ));
        }
        let ((id, secret), endpoint) = (pki::token(pki, node)?, format!("{}:{API_PORT}", self.address));
        let token = json!({"token": format!("{id}.{secret}"), "apiServerEndpoint": endpoint, "caCertHashes": [pki::fingerprint(pki)?]});
        fields["discovery"] = json!({"bootstrapToken": token});
        if role == Role::ControlPlane {
            fields["controlPlane"] = json!({});
        }
        Ok(format!("{}\n", self.document("JoinConfiguration", fields)))
    }

    pub fn user_data(&self, pki: &Values, node: &str, role: Role) -> Result<String> {
        let file = |path: &str, content: String| json!({"path": path, "permissions": "0600", "content": content});
        let servers: Vec<_> =
            self.settings.dns.upstream_servers.iter().map(|server| format!("nameserver {server}\n")).collect();
        let mut files = vec![file(CONFIG, self.configuration(pki, node, role)?), file(RESOLV_CONF, servers.concat())];
        for (key, path) in pki::FILES.iter().filter(|_| role != Role::Worker) {
            files.push(file(&format!("/etc/kubernetes/pki/{path}"), pki.get(key)? + "\n"));
        }
        let command = if role == Role::First { &["init", "--skip-token-print"][..] } else { &["join"] };
        let command = [&["kubeadm"], command, &["--config", CONFIG]].concat();
        Ok(format!("#cloud-config\n{}\n", json!({"write_files": files, "runcmd": [command]})))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn kubeadm_accepts_each_configuration_and_a_worker_gets_no_key() {
        let data = pki::generate()
            .unwrap()
            .into_iter()
            .map(|(key, text)| (key, k8s_openapi::ByteString(text.into())))
            .collect();
        let pki = Values(k8s_openapi::api::core::v1::Secret { data: Some(data), ..Default::default() }.into());
        let full = json!({"imageRepository": "example.com/k8s", "apiServer": {"admissionPlugins": ["AlwaysPullImages"]}, "dns": {"upstreamServers": ["192.0.2.1"]}});
        let (file, kubeadm) =
            (tempfile::NamedTempFile::new().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../.tools/bin/kubeadm"));
        for settings in &[ClusterSettings::default(), serde_json::from_value(full).unwrap()] {
            for (minor, role) in [30, 31, 34]
                .into_iter()
                .flat_map(|minor| [Role::First, Role::ControlPlane, Role::Worker].map(|role| (minor, role)))
            {
                let version = Version { minor, patch: 0 };
                let ours = Kubeadm {
                    name: "a",
                    version,
                    address: "192.0.2.9",
                    pod_cidr: "10.244.0.0/16",
                    service_cidr: "10.96.0.0/12",
                    settings,
                };
                // This kubeadm reads the older format too, but refuses a cluster that old.
                std::fs::write(
                    &file,
                    ours.configuration(&pki, "a-1", role).unwrap().replace(&version.to_string(), "1.34.0"),
                )
                .unwrap();
                let verdict =
                    Command::new(kubeadm).args(["config", "validate", "--config"]).arg(file.path()).output().unwrap();
                assert!(verdict.status.success(), "{minor} {role:?}: {}", String::from_utf8_lossy(&verdict.stderr));
                assert_eq!(ours.user_data(&pki, "a-1", role).unwrap().contains("PRIVATE KEY"), role != Role::Worker);
            }
        }
    }
}
