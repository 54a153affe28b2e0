//! Each provider's own side of a test: what it has, and what can be done to it behind Drover's back.

use drover_e2e::machines::{IMAGES, Machines};
use drover_e2e::nova::text;
use drover_e2e::{HOSTS, attempt, sh};
use serde_json::{Value, json};

pub const LIVE_VMS: &str = "--namespace blue virtualmachines --selector '!vitistack.io/set-aside'";

pub trait World: Sync {
    /// Makes the provider `default` one of this type.
    fn install(&self, m: &Machines);
    /// Each VM, as `STATE MEMORY_MIB DISK_MIB...`, in order.
    fn vms(&self, m: &Machines) -> Vec<String>;
    /// How many deleted guests called `a` it still has.
    fn set_aside(&self, m: &Machines) -> usize;
    fn end_grace_period(&self) {
        sh!("lab kill machine-controller; lab start machine-controller --keep-set-aside 0s");
    }
    fn set_reachable(&self, m: &Machines, is_reachable: bool);
    /// Makes the Machine's VM somebody else's.
    fn disown(&self, m: &Machines, name: &str);
    /// Does what the system would do by itself.
    fn tick(&self, _: &Machines) {}
    /// Removes every VM.
    fn lose_all(&self) {
        self.clear();
    }
    fn clear(&self) {}
}

fn provider(m: &Machines, mut spec: Value) {
    spec["allowedNamespaces"] = json!(["*"]);
    spec["stopTimeout"] = "1s".into();
    spec["images"] = json!([{"os": {"distribution": "tiny"}, "image": {"url": format!("{IMAGES}/tiny.img")}}, {"os": {"distribution": "cloned"}, "template": "9000"}]);
    sh!("kubectl --namespace drover-system delete machineprovider default");
    m.apply("MachineProvider", "drover-system/default", &spec);
}

pub struct Libvirt;

impl World for Libvirt {
    fn install(&self, _: &Machines) {}

    fn vms(&self, _: &Machines) -> Vec<String> {
        let describe = |host: &str, id: &str| {
            attempt!("v() {{ virsh -c {host} $1 {id} ${{2:-}}; }}; v domstate | sed 's/shut off/stopped/'; v dominfo | awk '/Max mem/ {{print $3 / 1024}}'
                      v domblkinfo --all | awk '/vd[a-y]/ {{print $2 / 1048576}}'").stdout.split_whitespace().collect::<Vec<_>>().join(" ")
        };
        HOSTS
            .iter()
            .flat_map(|host| {
                sh!("virsh -c {host} list --all --uuid").lines().map(|id| describe(host, id)).collect::<Vec<_>>()
            })
            .collect()
    }

    fn set_aside(&self, _: &Machines) -> usize {
        sh!("find $DROVER_LAB/hv?/var/lib/libvirt/images -path '*/set-aside-*' -name 'default_a_*.root.qcow2'")
            .lines()
            .count()
    }

    fn end_grace_period(&self) {
        sh!("for host in hv1 hv2 hv3; do lab kill $host/agent; lab start $host/agent --keep-set-aside 1s; done");
    }

    fn lose_all(&self) {
        for host in HOSTS {
            sh!(
                "for id in $(virsh -c {host} list --all --uuid); do virsh -c {host} \"destroy $id; undefine $id\"; done"
            );
        }
    }

    fn clear(&self) {
        sh!("for host in hv1 hv2 hv3; do lab kill $host/agent; lab start $host/agent; done");
    }

    fn set_reachable(&self, _: &Machines, is_reachable: bool) {
        sh!("for host in hv1 hv2 hv3; do lab {} $host/agent; done", if is_reachable { "start" } else { "kill" });
    }

    fn disown(&self, m: &Machines, name: &str) {
        m.virsh(name, "metadata", "https://c5c3.io/xmlns/drover/machine/1 --remove --live --config");
    }
}

pub struct Proxmox;

impl Proxmox {
    pub fn state() -> Value {
        serde_json::from_str(&attempt!("cat $DROVER_LAB/proxmox/state.json").stdout).unwrap_or_default()
    }

    pub fn edit(filter: &str) {
        sh!("cd $DROVER_LAB/proxmox; jq '{filter}' state.json >edited; mv edited state.json");
    }
}

impl World for Proxmox {
    fn install(&self, m: &Machines) {
        self.clear();
        sh!("kubectl --namespace drover-system create secret generic proxmox --dry-run=client -o json \
                 --from-literal 'tokenID=drover@pve!lab' --from-literal secret=$'secret\\n' | kubectl apply -f -");
        m.apply(
            "ProxmoxConfig",
            "drover-system/defaults",
            &json!({"defaultNode": "pve1", "defaultStorage": "local-lvm", "defaultBridge": "vmbr0"}),
        );
        let endpoint = json!({"url": "https://10.77.0.62:8006", "caBundle": sh!("cat $DROVER_LAB/proxmox/ca.crt")});
        provider(
            m,
            json!({"type": "proxmox", "endpoint": endpoint, "authentication": {"type": "token", "credentialsRef": {"name": "proxmox"}}}),
        );
    }

    fn vms(&self, _: &Machines) -> Vec<String> {
        let disks = r#"(.config | to_entries[] | select(.key | test("^(scsi|virtio)[0-9]$")) | .value | capture("size=(?<it>[0-9]+)M").it)"#;
        let filter = format!(
            r#".vms[] | select(.config.name // "" | startswith("set-aside") | not) | [.status, .config.memory, {disks}] | join(" ")"#
        );
        sh!("jq -r '{filter}' $DROVER_LAB/proxmox/state.json").lines().map(str::to_owned).collect()
    }

    fn set_aside(&self, _: &Machines) -> usize {
        Self::state().to_string().matches("Set aside at").count()
    }

    fn set_reachable(&self, _: &Machines, is_reachable: bool) {
        sh!("lab {} proxmox", if is_reachable { "start" } else { "kill" });
    }

    fn disown(&self, m: &Machines, name: &str) {
        Self::edit(&format!(r#".vms["{}"].config.description = "Mine now""#, text(&m.status(name)["providerID"])));
    }

    fn clear(&self) {
        sh!(r#"echo '{{"vms": {{}}}}' >$DROVER_LAB/proxmox/state.json"#);
    }
}

/// The lab's own API server, through a kubeconfig if it is `remote`.
pub struct KubeVirt {
    pub is_remote: bool,
}

impl KubeVirt {
    fn store_kubeconfig(port: u16) {
        sh!(
            "sed s/:6443/:{port}/ $DROVER_LAB/machine-controller.conf | kubectl --namespace drover-system create secret generic remote \
                 --dry-run=client -o json --from-file kubeconfig=/dev/stdin | kubectl apply -f -"
        );
    }
}

impl World for KubeVirt {
    fn install(&self, m: &Machines) {
        self.clear();
        Self::store_kubeconfig(6443);
        m.apply(
            "KubevirtConfig",
            "drover-system/defaults",
            &json!({"defaultNamespace": "blue", "defaultStorageClass": "fast"}),
        );
        let authentication =
            self.is_remote.then(|| json!({"type": "kubeconfig", "credentialsRef": {"name": "remote"}}));
        provider(m, json!({"type": "kubevirt", "bridges": [{"name": "pod"}], "authentication": authentication}));
    }

    fn vms(&self, m: &Machines) -> Vec<String> {
        let describe = |vm: &Value| {
            let size = |disk: &Value| {
                let claim = m.lab.get(&format!("--namespace blue pvc/{}", text(&disk["metadata"]["name"])));
                let size = text(&claim["spec"]["resources"]["requests"]["storage"]);
                (drover_api::units::bytes(&size).unwrap_or(0) >> 20).to_string()
            };
            let memory = text(&vm["spec"]["template"]["spec"]["domain"]["memory"]["guest"]).replace("Mi", "");
            let disks = vm["spec"]["dataVolumeTemplates"].as_array().unwrap().iter().map(size);
            [text(&vm["status"]["printableStatus"]).to_lowercase(), memory]
                .into_iter()
                .chain(disks)
                .collect::<Vec<_>>()
                .join(" ")
        };
        m.lab.list(LIVE_VMS).iter().map(describe).collect()
    }

    fn set_aside(&self, m: &Machines) -> usize {
        m.lab.list(&LIVE_VMS.replace('!', "")).len()
    }

    fn set_reachable(&self, _: &Machines, is_reachable: bool) {
        Self::store_kubeconfig(if is_reachable { 6443 } else { 6444 });
    }

    fn disown(&self, _: &Machines, _: &str) {
        sh!("kubectl --namespace blue label virtualmachines --all vitistack.io/machine-id-");
    }

    /// Binds a claim for each disk, and reports each VM as its run strategy says.
    fn tick(&self, m: &Machines) {
        for vm in m
            .lab
            .list("--namespace blue virtualmachines")
            .iter()
            .filter(|vm| vm["metadata"]["deletionTimestamp"].is_null())
        {
            for disk in vm["spec"]["dataVolumeTemplates"].as_array().unwrap() {
                let claim = format!("--namespace blue pvc/{}", text(&disk["metadata"]["name"]));
                if m.lab.get(&claim).is_null() {
                    let mut spec = disk["spec"]["storage"].clone();
                    spec["accessModes"] = json!(["ReadWriteOnce"]);
                    m.lab.apply(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "fast"}, "provisioner": "none", "allowVolumeExpansion": true}));
                    m.lab.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": "blue", "name": disk["metadata"]["name"]}, "spec": spec}));
                    m.lab.patch(&claim, &json!({"metadata": {"finalizers": null}}));
                    m.lab.patch(&format!("{claim} --subresource status"), &json!({"status": {"phase": "Bound"}}));
                }
            }
            let state = if vm["spec"]["runStrategy"] == "Always" { "Running" } else { "Stopped" };
            if vm["status"]["printableStatus"] != state {
                let patch = json!({"status": {"printableStatus": state}});
                attempt!(
                    "kubectl --namespace blue patch virtualmachine {} --subresource status --type merge -p '{patch}'",
                    text(&vm["metadata"]["name"])
                );
            }
        }
    }

    fn clear(&self) {
        sh!("kubectl --namespace blue delete virtualmachines,pvc --all");
    }
}
