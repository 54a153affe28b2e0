//! Reads the host's facts from libvirt.

use std::collections::HashMap;
use std::path::PathBuf;

use drover_rpc::v1::{Capabilities, DomainCapabilities, Host};
use roxmltree::{Document, Node};
use virt::connect::Connect;

use super::xml::{Element, kib};
use crate::error::Result;
use crate::os;

#[derive(Clone, clap::Args)]
pub struct HostFlags {
    /// Memory that is kept for the host itself, and never promised to a guest.
    #[arg(long, default_value = "2Gi", value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    reserved_memory: u64,
    /// Where other hosts reach this libvirt over TLS. libvirt's and QEMU's certificates must be for that name.
    /// [default: libvirt's host name]
    #[arg(long, value_name = "HOST[:PORT]")]
    libvirt_address: Option<String>,
    /// The host's os-release file.
    #[arg(long, default_value = "/etc/os-release", value_name = "FILE")]
    os_release: PathBuf,
}

pub fn read(connection: &Connect, flags: &HostFlags) -> Result<Host> {
    let xml = connection.get_capabilities()?;
    let document = Document::parse(&xml)?;
    let cells = || cells(document.root_element());
    let capabilities = Capabilities {
        cpu_arch: document.root_element().text_at("host/cpu/arch").into(),
        memory_bytes: cells().map(|cell| kib(Some(cell.text_at("memory")))).sum(),
        cpus: ids(cells().flat_map(|cell| cell.all("cpus")).flat_map(|cpus| cpus.all("cpu"))),
    };
    let mut huge_page_bytes = HashMap::<u64, u64>::new();
    // Each cell lists its ordinary pages first.
    for pages in cells().flat_map(|cell| cell.all("pages").skip(1)) {
        let (size, count) =
            (kib(pages.attribute("size")), pages.text().and_then(|count| count.parse().ok()).unwrap_or(0_u64));
        *huge_page_bytes.entry(size).or_default() += size * count;
    }
    let withheld = flags.reserved_memory + huge_page_bytes.values().sum::<u64>();

    // Some drivers have none, and the rest of the report is still worth having.
    let domain_capabilities = connection.get_domain_capabilities(None, None, None, None, 0).ok();
    let version = connection.get_lib_version()?;
    Ok(Host {
        libvirt_error: String::new(),
        libvirt_version: format!("{}.{}.{}", version / 1_000_000, version / 1000 % 1000, version % 1000),
        operating_system: Some(os::facts::read(&flags.os_release, os::facts::DMI.as_ref())),
        allocatable_memory_bytes: capabilities.memory_bytes.saturating_sub(withheld),
        capabilities: Some(capabilities),
        domain_capabilities: domain_capabilities.as_deref().map(parse_domain_capabilities).transpose()?,
        huge_page_bytes,
        uuid: document.root_element().text_at("host/uuid").into(),
        qemu_gid: qemu_gid(document.root_element()).unwrap_or(0),
        libvirt_address: flags.libvirt_address.clone().map_or_else(|| connection.get_hostname(), Ok)?,
    })
}

/// From a label such as `+64055:+64055`.
fn qemu_gid(capabilities: Node) -> Option<u32> {
    let owner = capabilities.at("host")?.all("secmodel").find(|model| model.text_at("model") == "dac")?;
    owner.text_at("baselabel").split_once(':')?.1.parse().ok()
}

/// The NUMA nodes in the capabilities XML.
pub fn cells<'a>(capabilities: Node<'a, 'a>) -> impl Iterator<Item = Node<'a, 'a>> {
    capabilities.at("host/topology/cells").into_iter().flat_map(|cells| cells.all("cell"))
}

pub fn ids<'a>(nodes: impl Iterator<Item = Node<'a, 'a>>) -> Vec<u32> {
    nodes.filter_map(|node| node.attribute("id")?.parse().ok()).collect()
}

pub fn parse_domain_capabilities(xml: &str) -> Result<DomainCapabilities> {
    let document = Document::parse(xml)?;
    let root = document.root_element();
    let supported = |section| {
        root.all(section).flat_map(|all| all.children()).filter(|one| one.attribute("supported") == Some("yes"))
    };
    let mut devices = Vec::new();
    for device in supported("devices") {
        let name = device.tag_name().name();
        let values = device.all("enum").flat_map(|values| values.all("value")).filter_map(|value| value.text());
        devices.extend([name.to_owned()].into_iter().chain(values.map(|value| format!("{name}/{value}"))));
    }
    devices.sort();
    devices.dedup();
    Ok(DomainCapabilities {
        arch: root.text_at("arch").into(),
        hypervisor_type: root.text_at("domain").into(),
        devices,
        cpu_modes: supported("cpu").filter_map(|mode| mode.attribute("name")).map(str::to_owned).collect(),
        features: supported("features").map(|feature| feature.tag_name().name().into()).collect(),
    })
}
