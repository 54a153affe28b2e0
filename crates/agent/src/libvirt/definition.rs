//! What a domain's XML says that the guest depends on.

use std::collections::BTreeSet;
use std::net::IpAddr;

use drover_rpc::v1::{Blocker, Dependency, DependencyKind, FileRole, Footprint, MovePolicy, Owner, Platform};
use roxmltree::{Document, Node};

use super::policy;
use super::xml::{Element, comparable_cpu, kib, number_set};

pub const MACHINE_NAMESPACE: &str = "https://c5c3.io/xmlns/drover/machine/1";
const NOVA_NAMESPACE: &str = "http://openstack.org/xmlns/libvirt/nova/";
/// What `<hugepages/>` without a size means on x86-64, and on Arm with 4 KiB pages.
const DEFAULT_HUGE_PAGE: u64 = 2 << 20;

#[derive(Debug, Default, Hash)]
pub struct Definition {
    pub footprint: Footprint,
    pub nova: bool,
    pub policy: Option<MovePolicy>,
    pub owner: Option<Owner>,
    pub platform: Platform,
    /// The guest sees the host's own CPU.
    pub host_cpu: bool,
    pub dependencies: Vec<Dependency>,
    pub blockers: Vec<Blocker>,
    pub paths: Vec<UsedPath>,
}

#[derive(Clone, Debug, Default, Hash, PartialEq)]
pub struct UsedPath {
    /// If set, `path` is the name of a volume in this pool.
    pub pool: Option<String>,
    pub path: String,
    pub role: FileRole,
    pub target: String,
    pub format: String,
    /// The XML lists what backs it, so its own header is not followed.
    pub chain_listed: bool,
    /// The layer above it in a backing chain is the entry before it.
    pub is_backing: bool,
    pub uncopyable: Option<&'static str>,
}

impl Definition {
    pub fn parse(xml: &str) -> Result<Self, roxmltree::Error> {
        let document = Document::parse(xml)?;
        let domain = document.root_element();
        let mut definition = Self::default();
        definition.read_metadata(domain);
        definition.read_processor(domain);
        definition.read_memory(domain);
        definition.read_firmware(domain);
        domain.all("devices").flat_map(|devices| devices.children()).for_each(|device| definition.read_device(device));
        Ok(definition)
    }

    fn block(&mut self, reason: &str, message: impl Into<String>) {
        self.blockers.push(Blocker::new(reason, message));
    }

    fn need(&mut self, kind: DependencyKind, name: Option<&str>) {
        self.dependencies.extend(name.map(|name| Dependency { kind: kind.into(), name: name.into() }));
    }

    fn use_path(&mut self, role: FileRole, path: &str) {
        if !path.is_empty() {
            self.paths.push(UsedPath { path: path.into(), role, ..UsedPath::default() });
        }
    }

    fn read_metadata(&mut self, domain: Node) {
        let Some(metadata) = domain.at("metadata") else { return };
        self.nova = metadata
            .children()
            .filter_map(|child| child.tag_name().namespace())
            .any(|uri| uri.starts_with(NOVA_NAMESPACE));
        self.policy = policy::parse(metadata);
        self.owner =
            metadata.children().find(|child| child.has_tag_name((MACHINE_NAMESPACE, "machine"))).and_then(|ours| {
                // A clone has the same metadata, and is not ours.
                (ours.attribute("uuid")? == domain.text_at("uuid")).then_some(Owner {
                    namespace: ours.attribute("namespace")?.into(),
                    name: ours.attribute("name")?.into(),
                    epoch: ours.attribute("epoch")?.parse().ok()?,
                })
            });
    }

    fn read_processor(&mut self, domain: Node) {
        let pins = || domain.all("cputune").flat_map(|tune| tune.children());
        let cpus = |node: Node| number_set(node.attribute("cpuset").unwrap_or_default());
        let host_cpus: BTreeSet<_> = pins().chain(domain.all("vcpu")).flat_map(cpus).collect();
        let dedicated = pins().filter(|pin| pin.has_tag_name("vcpupin")).map(cpus).filter(|set| set.len() == 1);
        self.footprint.dedicated_cpus = dedicated.flatten().collect();

        let nodes =
            domain.all("numatune").flat_map(|tune| tune.children()).filter_map(|node| node.attribute("nodeset"));
        self.host_cpu = matches!(domain.attribute_at("cpu", "mode"), Some("host-passthrough" | "maximum"));
        self.platform = Platform {
            hypervisor_type: domain.attribute("type").unwrap_or_default().into(),
            arch: domain.attribute_at("os/type", "arch").unwrap_or_default().into(),
            machine: domain.attribute_at("os/type", "machine").unwrap_or_default().into(),
            emulator: domain.text_at("devices/emulator").into(),
            vcpus: domain.text_at("vcpu").parse().unwrap_or(1),
            cpu_xml: domain.at("cpu").map_or_default(comparable_cpu),
            host_cpus: host_cpus.into_iter().collect(),
            host_nodes: nodes.flat_map(number_set).collect(),
            host_cpu_xml: String::new(),
        };

        // libvirt checks this too, but not when it is told that a plain folder is shared.
        let mut features = domain.all("cpu").flat_map(|cpu| cpu.all("feature"));
        let mut timers = domain.all("clock").flat_map(|clock| clock.all("timer"));
        if features.any(|feature| {
            feature.attribute("name") == Some("invtsc") && feature.attribute("policy") != Some("disable")
        }) && !timers.any(|timer| timer.attribute("name") == Some("tsc") && timer.has_attribute("frequency"))
        {
            self.block("CpuModel", "its CPU has an invariant TSC, and no TSC frequency is set");
        }
    }

    fn read_memory(&mut self, domain: Node) {
        self.footprint.memory_bytes = kib(Some(domain.text_at("memory")));
        if let Some(pages) = domain.at("memoryBacking/hugepages") {
            self.footprint.huge_page_size =
                pages.at("page").map_or(DEFAULT_HUGE_PAGE, |page| kib(page.attribute("size")));
        }
        if domain.at("launchSecurity").is_some() {
            self.block("EncryptedMemory", "its memory is encrypted with a key that stays in this host");
        }
    }

    fn read_firmware(&mut self, domain: Node) {
        self.need(DependencyKind::Firmware, Some(domain.text_at("os/loader")).filter(|path| !path.is_empty()));
        self.use_path(
            FileRole::Nvram,
            domain.attribute_at("os/nvram/source", "file").unwrap_or(domain.text_at("os/nvram")),
        );
        for path in ["os/kernel", "os/initrd", "os/dtb"] {
            self.use_path(FileRole::ReadOnly, domain.text_at(path));
        }
    }

    fn read_device(&mut self, device: Node) {
        let kind = device.attribute("type").unwrap_or_default();
        match device.tag_name().name() {
            "disk" => self.read_disk(device),
            "interface" => self.read_interface(device, kind),
            "hostdev" => {
                self.block("PassedThroughDevice", format!("a {kind} device of the host is passed through to it"));
            }
            "filesystem" => self.block("PassedThroughDevice", "a folder of the host is mounted in it"),
            "shmem" => self.block("PassedThroughDevice", "it shares memory with the host"),
            "memory" if device.at("source/path").is_some() => {
                self.block("PassedThroughDevice", "it has persistent memory");
            }
            "input" if kind == "passthrough" || kind == "evdev" => {
                self.block("PassedThroughDevice", "it has a host's input device");
            }
            "serial" | "parallel" if kind == "dev" => {
                self.block("PassedThroughDevice", "it has one of the host's ports");
            }
            "tpm" if device.attribute_at("backend", "type") == Some("emulator") => {
                self.need(DependencyKind::Tpm, device.attribute("model").or(Some("tpm-tis")));
                self.need(DependencyKind::Secret, device.attribute_at("backend/encryption", "secret"));
            }
            "tpm" => self.block("PassedThroughDevice", "it uses a TPM that libvirt does not emulate"),
            _ => {}
        }
    }

    fn read_interface(&mut self, interface: Node, kind: &str) {
        let source = |attribute| interface.attribute_at("source", attribute);
        self.need(DependencyKind::Filter, interface.attribute_at("filterref", "filter"));
        match kind {
            "hostdev" | "vdpa" => {
                self.block("PassedThroughDevice", "a network card of the host is passed through to it");
            }
            // While it runs, the XML also names the network's bridge, which may differ between hosts.
            _ if source("network").is_some() => self.need(DependencyKind::Network, source("network")),
            "bridge" if interface.attribute_at("virtualport", "type") == Some("openvswitch") => {
                self.need(DependencyKind::OvsBridge, source("bridge"));
            }
            "bridge" => self.need(DependencyKind::Link, source("bridge")),
            "direct" => self.need(DependencyKind::Link, source("dev")),
            "ethernet" if interface.attribute_at("target", "managed") == Some("no") => {
                self.need(DependencyKind::Link, interface.attribute_at("target", "dev"));
            }
            "vhostuser" => {
                self.block("Network", "it has a vhost-user port, which only its creator can make at a destination");
            }
            _ => {}
        }
    }

    fn read_disk(&mut self, disk: Node) {
        for secret in disk.descendants().filter(|node| node.has_tag_name("secret")) {
            self.need(DependencyKind::Secret, secret.attribute("uuid").or(secret.attribute("usage")));
        }
        let target = disk.attribute_at("target", "dev").unwrap_or_default();
        if disk.at("mirror").is_some() {
            self.block("BlockJob", format!("a block job is running on disk {target}"));
        }
        if disk.at("transient").is_some() {
            self.block("LocalDisk", format!("disk {target} is transient, which libvirt cannot migrate"));
        }
        let uncopyable = if disk.at("shareable").is_some() {
            Some("it is marked shareable")
        } else {
            disk.descendants().any(|node| node.has_tag_name("encryption")).then_some("it is encrypted")
        };

        for (depth, layer) in std::iter::successors(Some(disk), |layer| layer.at("backingStore")).enumerate() {
            let Some(source) = layer.at("source") else { break };
            let read_only = depth > 0 || disk.at("readonly").is_some();
            let file_role = if read_only { FileRole::ReadOnly } else { FileRole::Disk };
            let (role, path) = match layer.attribute("type").unwrap_or("file") {
                "file" => (file_role, source.attribute("file")),
                "volume" => (file_role, source.attribute("volume")),
                "block" => (FileRole::BlockDevice, source.attribute("dev")),
                "network" => {
                    if source.all("host").filter_map(|host| host.attribute("name")).any(is_loopback) {
                        self.block(
                            "SharingUnproved",
                            format!("disk {target} is served from this host's loopback address"),
                        );
                    }
                    (FileRole::Socket, source.attribute_at("host", "socket"))
                }
                other => {
                    self.block(
                        "PassedThroughDevice",
                        format!("disk {target} is of type {other}, which is tied to this host"),
                    );
                    continue;
                }
            };
            self.need(DependencyKind::StoragePool, source.attribute("pool"));
            self.paths.extend(path.map(|path| {
                UsedPath {
                    pool: source.attribute("pool").map(str::to_owned),
                    path: path.into(),
                    role,
                    target: target.into(),
                    format: layer
                        .attribute_at("driver", "type")
                        .or(layer.attribute_at("format", "type"))
                        .unwrap_or("raw")
                        .into(),
                    chain_listed: layer.at("backingStore").is_some(),
                    is_backing: depth > 0,
                    uncopyable: uncopyable.or_else(|| {
                        let backing = layer.attribute_at("backingStore", "type");
                        backing.is_some_and(|kind| kind != "file").then_some("its backing store is not a file")
                    }),
                }
            }));
        }
    }
}

fn is_loopback(host: &str) -> bool {
    host.to_ascii_lowercase().starts_with("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_devices(devices: &str) -> Definition {
        Definition::parse(&format!("<domain><devices>{devices}</devices></domain>")).unwrap()
    }

    #[test]
    fn what_is_tied_to_the_host_blocks() {
        for (device, reason) in [
            ("<hostdev type='pci'/>", "PassedThroughDevice"),
            ("<interface type='hostdev'><source network='sriov'/></interface>", "PassedThroughDevice"),
            ("<tpm><backend type='passthrough'/></tpm>", "PassedThroughDevice"),
            ("<disk type='nvme'><source/></disk>", "PassedThroughDevice"),
            ("<disk type='network'><source><host name='127.0.0.2'/></source></disk>", "SharingUnproved"),
        ] {
            assert_eq!(with_devices(device).blockers[0].reason, reason, "{device}");
        }
    }

    #[test]
    fn a_ceph_disk_needs_only_its_secret() {
        let definition = with_devices(
            "<disk type='network'><auth><secret type='ceph' usage='client.vms'/></auth>
             <source protocol='rbd' name='vms/a'><host name='mon1'/></source></disk>",
        );
        assert_eq!(
            definition.dependencies,
            [Dependency { kind: DependencyKind::Secret.into(), name: "client.vms".into() }]
        );
        assert!(definition.blockers.is_empty() && definition.paths.is_empty());
    }

    #[test]
    fn every_layer_of_a_chain_is_listed() {
        let definition = with_devices(
            "<disk type='file'><driver type='qcow2'/><source file='/top'/>
             <backingStore type='file'><format type='raw'/><source file='/base'/><backingStore/></backingStore></disk>",
        );
        let layers: Vec<_> = definition.paths.iter().map(|used| (&*used.path, used.role, &*used.format)).collect();
        assert_eq!(layers, [("/top", FileRole::Disk, "qcow2"), ("/base", FileRole::ReadOnly, "raw")]);
    }

    #[test]
    fn only_a_pin_to_one_cpu_dedicates_it() {
        let xml =
            "<domain><cputune><vcpupin cpuset='3'/><vcpupin cpuset='4-5'/><emulatorpin cpuset='0'/></cputune></domain>";
        let definition = Definition::parse(xml).unwrap();
        assert_eq!((definition.footprint.dedicated_cpus, definition.platform.host_cpus), (vec![3], vec![0, 3, 4, 5]));
    }
}
