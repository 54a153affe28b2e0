//! A guest's XML, and the parts of it that can change while the guest runs.

use std::path::Path;

use drover_rpc::v1::{DependencyKind, Guest, Hardware, Nic};
use quick_xml::escape::escape;
use roxmltree::{Document, Node};
use sha2::{Digest, Sha256};
use virt::domain::Domain;
use virt_sys as sys;

use super::disks::{Files, NVRAM, SEED};
use crate::error::{Error, Result};
use crate::libvirt::definition::MACHINE_NAMESPACE;
use crate::libvirt::xml::Element;
use crate::libvirt::{c_safe, policy};

/// The seed is `vdz`.
const MAX_DISKS: usize = 24;
/// libvirt adds only one free port by itself, and each disk that is added to a running guest takes one.
const SPARE_PORTS: usize = 4;
/// The controllers and the other devices that need a port.
const OWN_PORTS: usize = 4;

struct Drive {
    /// Empty for an empty drive.
    path: String,
    is_cdrom: bool,
    /// All of the element but its target and its end.
    start: String,
}

pub struct Xml<'a> {
    guest: &'a Guest,
    hardware: Hardware,
    is_kvm: bool,
    drives: Vec<Drive>,
    nvram: String,
    seed: Option<String>,
}

fn text(path: &Path) -> String {
    escape(path.to_string_lossy()).into_owned()
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}

fn our_attribute<'a>(domain: Node<'a, 'a>, name: &str) -> Option<&'a str> {
    domain.at("metadata")?.children().find(|child| child.has_tag_name((MACHINE_NAMESPACE, "machine")))?.attribute(name)
}

/// A link is up only while the guest is meant to have that very interface, on that bridge and VLAN.
pub fn set_links(guest: &Guest, domain: &Domain) -> Result<()> {
    let xml = domain.get_xml_desc(0)?;
    let document = Document::parse(&xml)?;
    for interface in document.root_element().all("devices").flat_map(|devices| devices.all("interface")) {
        let source = interface.attribute_at("source", "network").or(interface.attribute_at("source", "bridge"));
        let vlan = interface.attribute_at("vlan/tag", "id").unwrap_or("0");
        let is_wanted = guest.hardware.iter().flat_map(|hardware| &hardware.nics).any(|nic| {
            (Some(&*nic.mac), nic.attachment.as_ref().map(|it| &*it.name), &*nic.vlan.to_string())
                == (interface.attribute_at("mac", "address"), source, vlan)
                && !guest.unplugged.contains(&nic.mac)
        });
        let link = if is_wanted { "up" } else { "down" };
        if let Some(state) = interface.at("link").filter(|it| it.attribute("state") != Some(link)) {
            let changed = xml[interface.range()].replace(&xml[state.range()], &format!("<link state='{link}'/>"));
            domain.update_device_flags(&changed, sys::VIR_DOMAIN_AFFECT_LIVE)?;
        }
    }
    Ok(())
}

impl Drive {
    fn at(&self, letter: char) -> String {
        let (prefix, bus) = if self.is_cdrom { ("sd", "sata") } else { ("vd", "virtio") };
        format!("{}<target dev='{prefix}{letter}' bus='{bus}'/></disk>", self.start)
    }
}

impl<'a> Xml<'a> {
    pub fn new(guest: &'a Guest, files: &Files, is_kvm: bool) -> Result<Self> {
        if guest.disks.len() > MAX_DISKS {
            return Err(Error::Invalid(format!("a guest has {MAX_DISKS} disks at most")));
        }
        let drive = |disk: &drover_rpc::v1::Disk| {
            let path = files.path(disk).unwrap_or_default();
            let source = if disk.cdrom && disk.image.is_none() {
                String::new()
            } else {
                format!("<source file='{}'/>", text(&path))
            };
            let boot = if disk.boot_order > 0 { format!("<boot order='{}'/>", disk.boot_order) } else { String::new() };
            let kind = if disk.cdrom {
                "device='cdrom'><driver type='raw'/><readonly/>".into()
            } else {
                format!(
                    "device='disk'><driver type='qcow2' cache='none' discard='unmap'/><serial>{}</serial>",
                    escape(&disk.name)
                )
            };
            Drive {
                path: path.to_string_lossy().into(),
                is_cdrom: disk.cdrom,
                start: format!("<disk type='file' {kind}{source}{boot}"),
            }
        };
        Ok(Self {
            guest,
            hardware: guest.hardware.clone().unwrap_or_default(),
            is_kvm,
            drives: guest.disks.iter().map(drive).collect(),
            nvram: text(&files.own(NVRAM)),
            seed: Some(files.own(SEED)).filter(|seed| seed.exists()).map(|seed| text(&seed)),
        })
    }

    fn link(&self, mac: &str) -> &'static str {
        if self.guest.unplugged.iter().any(|it| it == mac) { "down" } else { "up" }
    }

    fn interface(&self, nic: &Nic) -> String {
        let attachment = nic.attachment.clone().unwrap_or_default();
        let (name, mac, model, link) =
            (escape(&attachment.name), escape(&nic.mac), escape(&nic.model), self.link(&nic.mac));
        let source = match attachment.kind() {
            DependencyKind::Network => format!("type='network'><source network='{name}'/>"),
            // A port with no tag would be a trunk, on which the guest could choose any VLAN.
            DependencyKind::OvsBridge => format!(
                "type='bridge'><source bridge='{name}'/><virtualport type='openvswitch'/><vlan><tag id='{}'/></vlan>",
                nic.vlan
            ),
            _ => format!("type='bridge'><source bridge='{name}'/>"),
        };
        format!("<interface {source}<mac address='{mac}'/><model type='{model}'/><link state='{link}'/></interface>")
    }

    /// Of what a running guest cannot be given.
    fn hardware_digest(&self) -> String {
        let Hardware { sockets, cores, threads, memory_bytes, uefi, tpm, nics, anti_affinity_group } = &self.hardware;
        let nics: Vec<_> = nics
            .iter()
            .map(|it| (&it.mac, &it.model, it.attachment.as_ref().map(|it| &it.name), it.vlan, &it.addressing))
            .collect();
        let boot: Vec<_> =
            self.guest.disks.iter().filter(|disk| disk.boot_order > 0).map(|it| (&it.name, it.boot_order)).collect();
        digest(
            &serde_json::json!([sockets, cores, threads, memory_bytes, uefi, tpm, nics, anti_affinity_group, boot])
                .to_string(),
        )
    }

    fn metadata(&self, revision: &str) -> String {
        let (owner, id, hardware) =
            (self.guest.owner.clone().unwrap_or_default(), &self.guest.id, self.hardware_digest());
        let tag = |(key, value): (&String, &String)| format!("<m:tag key='{}'>{}</m:tag>", escape(key), escape(value));
        let policy = match escape(&self.hardware.anti_affinity_group) {
            group if group.is_empty() => String::new(),
            group => format!("<p:policy xmlns:p='{}' antiAffinityGroup='{group}'/>", policy::NAMESPACE),
        };
        format!(
            "<m:machine xmlns:m='{MACHINE_NAMESPACE}' uuid='{id}' namespace='{}' name='{}' epoch='{}' hardware='{hardware}' \
             revision='{revision}'>{}</m:machine>{policy}",
            escape(&owner.namespace),
            escape(&owner.name),
            owner.epoch,
            self.guest.tags.iter().map(tag).collect::<String>(),
        )
    }

    fn render(&self, revision: &str) -> String {
        let Hardware { sockets, cores, threads, memory_bytes, uefi, tpm, nics, .. } = &self.hardware;
        let (kind, mode) = if self.is_kvm { ("kvm", " mode='host-model'") } else { ("qemu", "") };
        let os = if *uefi {
            format!(
                "<os firmware='efi'><firmware><feature enabled='no' name='secure-boot'/></firmware><nvram>{}</nvram>",
                self.nvram
            )
        } else {
            "<os>".into()
        };
        let (disks, cdroms): (Vec<_>, Vec<_>) = self.drives.iter().partition(|drive| !drive.is_cdrom);
        let ports = OWN_PORTS + SPARE_PORTS + disks.len() + nics.len();
        let mut devices: Vec<_> = [disks, cdroms]
            .iter()
            .flat_map(|drives| drives.iter().zip('a'..))
            .map(|(drive, letter)| drive.at(letter))
            .collect();
        devices.extend(self.seed.iter().map(|seed| {
            format!("<disk type='file'><driver type='raw'/><source file='{seed}'/><target dev='vdz' bus='virtio'/><readonly/></disk>")
        }));
        devices.extend(nics.iter().map(|nic| self.interface(nic)));
        devices.extend(tpm.then(|| "<tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm>".into()));
        format!(
            "<domain type='{kind}'><name>{name}</name><uuid>{id}</uuid><description>{description}</description>\
             <metadata>{metadata}</metadata><memory unit='b'>{memory_bytes}</memory><vcpu>{cpus}</vcpu>\
             <cpu{mode}><topology sockets='{sockets}' cores='{cores}' threads='{threads}'/></cpu>\
             {os}<type arch='x86_64' machine='q35'>hvm</type></os><features><acpi/><apic/></features>\
             <devices>{devices}<controller type='pci' model='pcie-root'/>{ports}<serial type='pty'/>\
             <graphics type='vnc'><listen type='none'/></graphics><video><model type='vga' vram='4096'/></video>\
             <input type='tablet' bus='usb'/><rng model='virtio'><backend model='builtin'/></rng>\
             <memballoon model='none'/></devices></domain>",
            name = escape(&self.guest.name),
            id = self.guest.id,
            description = escape(&self.guest.description),
            metadata = self.metadata(revision),
            cpus = sockets.saturating_mul(*cores).saturating_mul(*threads),
            devices = devices.concat(),
            ports = "<controller type='pci' model='pcie-root-port'/>".repeat(ports),
        )
    }

    pub fn definition(&self) -> String {
        self.render(&digest(&self.render("")))
    }

    /// Whether the domain's next start would be with this definition.
    pub fn is_applied(&self, domain: &Domain) -> Result<bool> {
        let xml = domain.get_xml_desc(sys::VIR_DOMAIN_XML_INACTIVE)?;
        Ok(our_attribute(Document::parse(&xml)?.root_element(), "revision") == Some(&digest(&self.render(""))))
    }

    /// Plugs in new disks. Returns whether the running guest then has all that it should.
    pub fn apply_live(&self, domain: &Domain) -> Result<bool> {
        let xml = domain.get_xml_desc(0)?;
        let document = Document::parse(&xml)?;
        let devices = |name| document.root_element().all("devices").flat_map(move |devices| devices.all(name));

        let targets: Vec<_> = devices("disk").filter_map(|disk| disk.attribute_at("target", "dev")).collect();
        let own = devices("disk").filter(|disk| disk.attribute_at("target", "dev") != Some("vdz"));
        let present: Vec<_> = own.map(|disk| disk.attribute_at("source", "file").unwrap_or_default()).collect();
        let mut free = ('a'..='y').filter(|letter| !targets.contains(&&*format!("vd{letter}")));
        let mut is_whole = present.iter().all(|path| self.drives.iter().any(|drive| drive.path == *path));
        for new in self.drives.iter().filter(|drive| !present.contains(&&*drive.path)) {
            let xml = new.at(free.next().unwrap_or('z'));
            is_whole &= !new.is_cdrom && domain.attach_device_flags(c_safe(&xml)?, sys::VIR_DOMAIN_AFFECT_LIVE).is_ok();
        }
        Ok(is_whole && our_attribute(document.root_element(), "hardware") == Some(&self.hardware_digest()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_users_text_stays_text(text in "[a<>&'\"/;\\]]{1,20}") {
            let guest = Guest { name: text.clone(), description: text.clone(), tags: [(text.clone(), text.clone())].into(), ..Guest::default() };
            let hardware = Hardware { anti_affinity_group: text.clone(), ..Hardware::default() };
            let xml = Xml { guest: &guest, hardware, is_kvm: true, drives: Vec::new(), nvram: String::new(), seed: None }.definition();
            let document = Document::parse(&xml).unwrap();
            let values = document.descendants().flat_map(|node| node.attributes().map(|it| it.value()).chain(node.text().filter(|_| node.is_text())));
            prop_assert_eq!(values.filter(|value| *value == text).count(), 5);
        }
    }
}
