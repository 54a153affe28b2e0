//! Reads a Kraken manifest as people write it, and finds every fault in one go.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;
use serde_json::Value;

use super::application::{ApplicationSpec, Asset, CloudInitData, NetworkDevice, Resource, StorageDevice, VirDomain};
use super::machine::{Firmware, MAX_USER_DATA_BYTES};

const MEMORY: RangeInclusive<u64> = 100_000_000..=16 << 40;
const CAPACITY: RangeInclusive<u64> = 1 << 20..=16 << 40;
pub const CDROM: &str = "ide_cdrom";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    /// Such as `spec.resources[1].spec.cpu`.
    pub place: String,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.place, self.message)
    }
}

/// A value, and where it is. What is absent is null.
#[derive(Clone)]
struct Node<'a> {
    value: &'a Value,
    place: String,
}

impl Node<'_> {
    fn get(&self, key: &str) -> Self {
        Self { value: &self.value[key], place: format!("{}.{key}", self.place).trim_start_matches('.').into() }
    }

    fn given(&self, key: &str) -> Option<Self> {
        Some(self.get(key)).filter(|node| !node.value.is_null())
    }
}

#[derive(Default)]
struct Reader(Vec<Problem>);

/// Returns the application's name and spec.
pub fn read(manifest: &Value) -> Result<(String, ApplicationSpec), Vec<Problem>> {
    let (mut reader, root) = (Reader::default(), Node { value: manifest, place: String::new() });
    reader.fields(&root, &["type", "version", "metadata", "spec"]);
    reader.word(&root.get("type"), &["application"]);
    let version = root.get("version");
    if !["1", "1.0", "1.0.0"].contains(&version.value.to_string().trim_matches('"')) {
        reader.wrong(&version, "must be \"1.0.0\"");
    }
    let metadata = root.get("metadata");
    reader.fields(&metadata, &["name", "labels"]);
    let name = reader.label(&metadata.get("name"));
    let labels = reader.list(&metadata.get("labels"), 64, |reader, label| reader.text(label, 255));
    let spec = reader.spec(&root.get("spec"));
    if reader.0.is_empty() { Ok((name, ApplicationSpec { labels, ..spec })) } else { Err(reader.0) }
}

/// For an object that may not have come through [`read`]. Returns it in its usual form.
pub fn check(spec: &ApplicationSpec) -> Result<ApplicationSpec, Vec<Problem>> {
    let (mut reader, value) =
        (Reader::default(), serde_json::json!({"assets": spec.assets, "resources": spec.resources}));
    let ApplicationSpec { assets, resources, .. } = reader.spec(&Node { value: &value, place: "spec".into() });
    if reader.0.is_empty() { Ok(ApplicationSpec { assets, resources, ..spec.clone() }) } else { Err(reader.0) }
}

impl Reader {
    /// Only the first fault of a place is kept, since the others follow from it.
    fn wrong(&mut self, node: &Node, message: impl Into<String>) {
        let message = if node.value.is_null() { "is required".into() } else { message.into() };
        if self.0.last().is_none_or(|last| last.place != node.place) {
            self.0.push(Problem { place: node.place.clone(), message });
        }
    }

    fn fields(&mut self, node: &Node, known: &[&str]) {
        let Some(map) = node.value.as_object() else { return self.wrong(node, "must be a map") };
        for key in map.keys().filter(|key| !known.contains(&key.as_str()) && !key.starts_with("x-")) {
            let message = format!("is not a field; there are {}", known.join(", "));
            self.0.push(Problem { place: node.get(key).place, message });
        }
    }

    fn list<T>(&mut self, node: &Node, limit: usize, mut read: impl FnMut(&mut Self, &Node) -> T) -> Vec<T> {
        let items = node.value.as_array().filter(|items| items.len() <= limit);
        if items.is_none() && !node.value.is_null() {
            self.wrong(node, format!("must be a list of {limit} at most"));
        }
        let items = items.into_iter().flatten().enumerate();
        items.map(|(index, value)| read(self, &Node { value, place: format!("{}[{index}]", node.place) })).collect()
    }

    fn text(&mut self, node: &Node, limit: usize) -> String {
        match node.value.as_str() {
            Some(text) if text.len() <= limit => return text.into(),
            Some(_) => self.wrong(node, format!("is longer than {limit} bytes")),
            None => self.wrong(node, "must be text; put it in quotes"),
        }
        String::new()
    }

    fn word(&mut self, node: &Node, choices: &[&str]) -> String {
        let word = node.value.as_str().unwrap_or_default().trim().to_ascii_lowercase();
        if !choices.contains(&&*word) {
            self.wrong(node, format!("is {}, and must be {}", node.value, choices.join(" or ")));
        }
        word
    }

    fn word_or_first(&mut self, node: Option<Node>, choices: &[&str]) -> String {
        node.map_or_else(|| choices[0].into(), |node| self.word(&node, choices))
    }

    fn name(&mut self, node: &Node, limit: usize, rule: &str, is_allowed: fn(u8) -> bool) -> String {
        let name = self.text(node, limit);
        let is_bounded =
            [name.bytes().next(), name.bytes().last()].iter().all(|it| it.is_some_and(|it| it.is_ascii_alphanumeric()));
        if !is_bounded || !name.bytes().all(is_allowed) {
            self.wrong(node, format!("is {name:?}, and must be {rule}, with a letter or digit at each end"));
        }
        name
    }

    fn label(&mut self, node: &Node) -> String {
        self.name(
            node,
            63,
            "lower-case letters, digits and hyphens",
            |it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'),
        )
    }

    fn plain_name(&mut self, node: &Node, limit: usize) -> String {
        self.name(node, limit, "letters, digits, dots, hyphens and underscores", |it| {
            it.is_ascii_alphanumeric() || b"._-".contains(&it)
        })
    }

    fn unique(&mut self, node: &Node, seen: &mut HashSet<String>) {
        if !seen.insert(node.value.to_string()) {
            self.wrong(node, format!("{} is used twice", node.value));
        }
    }

    fn number(&mut self, node: &Node, range: RangeInclusive<u16>) -> u16 {
        let number = node.value.to_string().trim_matches(['"', ' ']).parse().ok().filter(|it| range.contains(it));
        number.unwrap_or_else(|| {
            self.wrong(
                node,
                format!("is {}, and must be a whole number from {} to {}", node.value, range.start(), range.end()),
            );
            0
        })
    }

    fn bytes(&mut self, node: &Node, range: RangeInclusive<u64>) -> u64 {
        let bytes = parse_size::parse_size(node.value.to_string().trim_matches(['"', ' '])).ok();
        bytes.filter(|bytes| range.contains(bytes)).unwrap_or_else(|| {
            let (least, most) = (range.start(), range.end() >> 40);
            self.wrong(node, format!("is {}, and must be {least} bytes to {most} TiB, as in \"4 GiB\"", node.value));
            0
        })
    }

    fn spec(&mut self, node: &Node) -> ApplicationSpec {
        self.fields(node, &["assets", "resources"]);
        let (mut asset_names, mut names) = Default::default();
        let assets = self.list(&node.get("assets"), 256, |reader, asset| reader.asset(asset, &mut asset_names));
        let resources = self.list(&node.get("resources"), 1024, |reader, resource| {
            reader.fields(resource, &["type", "name", "spec"]);
            let (type_, name) =
                (reader.word(&resource.get("type"), &["virdomain"]), reader.label(&resource.get("name")));
            reader.unique(&resource.get("name"), &mut names);
            let is_other = resource.given("type").is_some() && type_ != "virdomain";
            Resource {
                spec: if is_other { VirDomain::default() } else { reader.domain(&resource.get("spec"), &assets) },
                type_,
                name,
            }
        });
        if assets.is_empty() && resources.is_empty() {
            self.wrong(node, "needs a resource or an asset");
        }
        ApplicationSpec { assets, resources, ..ApplicationSpec::default() }
    }

    fn asset(&mut self, node: &Node, names: &mut HashSet<String>) -> Asset {
        self.fields(node, &["name", "type", "format", "url", "sha256"]);
        let name = self.plain_name(&node.get("name"), 63);
        self.unique(&node.get("name"), names);
        let url = self.text(&node.get("url"), 2048).trim().to_owned();
        if !["http://", "https://"].iter().any(|scheme| url.starts_with(scheme)) || url.contains(char::is_whitespace) {
            self.wrong(&node.get("url"), "must be an http:// or https:// URL");
        }
        let sha256 = node.given("sha256").map(|node| {
            let digest = self.text(&node, 64);
            if !hex::decode(&digest).is_ok_and(|bytes| bytes.len() == 32) {
                self.wrong(&node, "must be 64 hex digits");
            }
            digest.to_ascii_lowercase()
        });
        let type_ = self.word(&node.get("type"), &["virtual_disk"]);
        Asset { name, type_, format: self.word(&node.get("format"), &["raw", "qcow2", "iso"]), url, sha256 }
    }

    fn domain(&mut self, node: &Node, assets: &[Asset]) -> VirDomain {
        let fields = ["description", "cpu", "memory", "machine_type", "state", "os", "tags"];
        self.fields(node, &[&fields[..], &["storage_devices", "network_devices", "cloud_init_data"]].concat());
        if !node.value.is_object() {
            return VirDomain::default();
        }
        let (mut disks, mut orders, mut nics) = (HashSet::new(), HashSet::new(), HashSet::new());
        let domain = VirDomain {
            description: node.given("description").map(|node| self.text(&node, 255)),
            cpu: node.given("cpu").map_or(1, |node| self.number(&node, 0..=128).into()),
            memory: node.given("memory").map_or(1 << 30, |node| self.bytes(&node, MEMORY)),
            machine_type: match &*self.word_or_first(node.given("machine_type"), &["bios", "uefi", "tpm"]) {
                "uefi" => Firmware::Uefi,
                "tpm" => Firmware::Tpm,
                _ => Firmware::Bios,
            },
            state: self.word_or_first(node.given("state"), &["running", "shutoff"]),
            os: node.given("os").map(|node| self.word(&node, &["windows", "other"])),
            tags: self.list(&node.get("tags"), 64, |reader, tag| reader.text(tag, 255)),
            storage_devices: self.list(&node.get("storage_devices"), 23, |reader, device| {
                let read = reader.storage(device, assets);
                reader.unique(&device.get("name"), &mut disks);
                if read.boot.is_some_and(|order| !orders.insert(order)) {
                    reader.wrong(&device.get("boot"), "another device has the same place in the boot order");
                }
                read
            }),
            network_devices: self.list(&node.get("network_devices"), 16, |reader, device| {
                reader.fields(device, &["name", "type", "vlan"]);
                let name = reader.plain_name(&device.get("name"), 15);
                reader.unique(&device.get("name"), &mut nics);
                let type_ = reader.word_or_first(device.given("type"), &["virtio", "intel_e1000", "rtl8139"]);
                NetworkDevice {
                    name,
                    type_,
                    vlan: device.given("vlan").map_or(0, |node| reader.number(&node, 0..=4094)),
                }
            }),
            cloud_init_data: node.given("cloud_init_data").map(|data| {
                self.fields(&data, &["user_data", "meta_data"]);
                let user_data = data.given("user_data").map(|node| self.text(&node, MAX_USER_DATA_BYTES));
                CloudInitData { user_data, meta_data: data.given("meta_data").map(|node| self.text(&node, 1 << 16)) }
            }),
        };
        if node.value["cpu"].to_string().trim_matches('"') == "0" && domain.state == "running" {
            self.wrong(&node.get("cpu"), "is 0, which makes a template, so state must be shutoff");
        }
        domain
    }

    fn storage(&mut self, node: &Node, assets: &[Asset]) -> StorageDevice {
        self.fields(node, &["name", "type", "source", "capacity", "boot"]);
        let type_ = self.word_or_first(node.given("type"), &["virtio_disk", CDROM]);
        let source = node.given("source").map(|source| {
            let name = self.text(&source, 63);
            match assets.iter().find(|asset| asset.name == name) {
                None => self.wrong(&source, format!("there is no asset {name:?}")),
                Some(asset) if (asset.format == "iso") != (type_ == CDROM) => {
                    self.wrong(&source, format!("the asset {name} is {}, which does not suit {type_}", asset.format));
                }
                Some(_) => {}
            }
            name
        });
        let needs_capacity = source.is_none() && type_ != CDROM;
        let capacity =
            (needs_capacity || node.given("capacity").is_some()).then(|| self.bytes(&node.get("capacity"), CAPACITY));
        let boot = node.given("boot").map(|node| self.number(&node, 1..=255).into());
        StorageDevice { name: self.plain_name(&node.get("name"), 63), type_, source, capacity, boot }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn manifest(resources: &Value) -> Value {
        json!({"type": "Application", "version": 1, "metadata": {"name": "a"}, "spec": {"resources": resources}})
    }

    fn places(resources: &Value) -> Vec<String> {
        let problems = read(&manifest(resources)).err().unwrap_or_default();
        problems.iter().map(|problem| problem.place.replace("spec.resources", "")).collect()
    }

    #[test]
    fn every_kind_of_fault_is_reported_at_once_with_its_place() {
        let resources = json!([
            {"type": "container", "name": "a", "spec": {}},
            {"type": "virdomain", "name": "a", "spec": {"cpu": 129, "memroy": 1}},
            {"type": "virdomain", "spec": {"storage_devices": [{"name": "a", "source": "none"}, {"name": "b"}]}},
        ]);
        let disks = ["[2].spec.storage_devices[0].source", "[2].spec.storage_devices[1].capacity"];
        assert_eq!(
            places(&resources),
            [&["[0].type", "[1].name", "[1].spec.memroy", "[1].spec.cpu", "[2].name"][..], &disks].concat()
        );
    }

    #[test]
    fn a_name_is_a_dns_label() {
        let is_good = |name: &str| places(&json!([{"type": "virdomain", "name": name, "spec": {}}])).is_empty();
        assert!(["web-server", "database-01", "app-tier", "load-balancer", &"a".repeat(63)].into_iter().all(is_good));
        assert!(
            !["Web_Server", "database.01", "-web-server", "web-server-", "", &"a".repeat(64)].into_iter().any(is_good)
        );
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for (memory, bytes) in [(json!("4 GiB"), 4_u64 << 30), (json!("4GB"), 4_000_000_000), (json!(1 << 30), 1 << 30)]
        {
            let spec = json!({"cpu": "2", "memory": memory, "machine_type": "UEFI"});
            let read = read(&manifest(&json!([{"type": "virdomain", "name": "a", "spec": spec}])))
                .unwrap()
                .1
                .resources
                .remove(0)
                .spec;
            assert_eq!((read.cpu, read.memory, read.machine_type), (2, bytes, Firmware::Uefi));
        }
    }

    fn anything() -> impl Strategy<Value = Value> {
        let key =
            "cpu|memory|state|tags|storage_devices|network_devices|cloud_init_data|name|capacity|boot|vlan|user_data";
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<u32>().prop_map(Value::from),
            "[12a]|2 GiB|shutoff".prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 12, 3, move |inner| {
            let map = prop::collection::btree_map(key, inner.clone(), 0..3).prop_map(|map| json!(map));
            prop_oneof![3 => map, 1 => prop::collection::vec(inner, 0..3).prop_map(Value::from)]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn what_is_accepted_reads_the_same_again(spec in anything()) {
            match read(&manifest(&json!([{"type": "virdomain", "name": "a", "spec": spec}]))) {
                Ok((_, read)) => prop_assert_eq!(check(&read), Ok(read)),
                Err(problems) => prop_assert!(problems.iter().all(|it| it.place.starts_with("spec.resources[0].spec"))),
            }
        }
    }
}
