//! What cloud-init is told. JSON is YAML, and needs no care over quoting.

use std::collections::BTreeMap;

use drover_api::machines::Machine;
use drover_api::machines::machine::{Blueprint, MAX_USER_DATA_BYTES};
use drover_runtime::{Problem, Secrets, secret_value};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use crate::context::Result;

/// NoCloud's files, by name.
pub type Seed = BTreeMap<String, String>;

pub async fn user_data(secrets: &Secrets, machine: &Machine) -> Result<Option<String>> {
    let Some(reference) = &machine.spec.user_data_secret_ref else { return Ok(machine.spec.user_data.clone()) };
    let (name, key) = (&reference.name, reference.key.as_deref().unwrap_or("userData"));
    let secret = secrets.get(&machine.namespace().unwrap_or_default(), name).await?;
    let bytes = secret.as_ref().and_then(|secret| secret_value(secret, key));
    let bytes =
        bytes.ok_or_else(|| Problem::new("SecretNotFound", format!("There is no Secret {name} with the key {key}")))?;
    let text = std::str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_USER_DATA_BYTES);
    text.map(|text| Some(text.into()))
        .ok_or_else(|| Problem::new("Invalid", format!("The {key} of {name} must be text of 256 KiB at most")))
}

pub fn build(machine: &Machine, id: &str, blueprint: &Blueprint, user_data: Option<&str>) -> Result<Seed> {
    let keys: Vec<_> = machine.spec.ssh_keys.iter().map(|key| key.trim()).collect();
    let mut meta_data = json!({"instance-id": id, "local-hostname": blueprint.name, "public-keys": keys});
    let given =
        serde_saphyr::from_str::<Option<Map<String, Value>>>(machine.spec.meta_data.as_deref().unwrap_or_default());
    for (key, value) in given
        .map_err(|error| Problem::new("Invalid", format!("metaData is not a YAML map: {error}")))?
        .unwrap_or_default()
    {
        meta_data[key] = value;
    }
    // cloud-init tells the kind by the first bytes, and a shell does not take a carriage return.
    let user_data = user_data.unwrap_or("#cloud-config\n{}\n").trim_start_matches('\u{feff}').trim_start();
    let user_data = if user_data.starts_with('#') { user_data.replace("\r\n", "\n") } else { user_data.into() };
    let mut seed = Seed::from([
        ("meta-data".into(), meta_data.to_string()),
        ("user-data".into(), user_data),
        // The instance ID never changes, so that user data runs once. A new address must still arrive.
        ("vendor-data".into(), "#cloud-config\nupdates: {network: {when: [boot]}}\n".into()),
    ]);
    if !blueprint.interfaces.is_empty() {
        seed.insert("network-config".into(), network_config(blueprint).to_string());
    }
    Ok(seed)
}

fn network_config(blueprint: &Blueprint) -> Value {
    let (mut ethernets, mut has_route) = (Map::new(), false);
    for interface in &blueprint.interfaces {
        let mut config = json!({"match": {"macaddress": interface.mac}, "set-name": interface.name, "dhcp4": interface.ipv4.is_none()});
        if let Some(address) = &interface.ipv4 {
            config["addresses"] = json!([address]);
        }
        if let Some(gateway) = interface.gateway.as_ref().filter(|_| !has_route) {
            (config["routes"], has_route) = (json!([{"to": "0.0.0.0/0", "via": gateway}]), true);
        }
        if let Some(dns) = &interface.dns {
            config["nameservers"] = json!({"addresses": dns.servers, "search": dns.search_domains});
        }
        ethernets.insert(interface.name.clone(), config);
    }
    json!({"version": 2, "ethernets": ethernets})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_data_from_another_editor_is_the_same_as_clean() {
        let read = |text| {
            build(
                &Machine::new("a", drover_api::machines::MachineSpec::default()),
                "",
                &Blueprint::default(),
                Some(text),
            )
            .unwrap()
        };
        assert_eq!(read("\u{feff}\r\n#!/bin/sh\r\ntrue\r\n"), read("#!/bin/sh\ntrue\n"));
    }
}
