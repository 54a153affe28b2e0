//! A copy of the few OVSDB columns that we report, kept current by a `monitor`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::time::Duration;

use drover_rpc::v1::{Bond, Bridge, OvnController, Switch};
use ovsdb::protocol::{Map, Optional, UuidSet};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use super::answer;
use super::jsonrpc::Connection;

/// After this much silence the server is pinged, because a hung one keeps its socket open.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Database {
    root: HashMap<String, RootRow>,
    bridges: HashMap<String, BridgeRow>,
    ports: HashMap<String, PortRow>,
}

#[derive(Deserialize)]
struct RootRow {
    ovs_version: Optional<String>,
    dpdk_initialized: bool,
    dpdk_version: Optional<String>,
    external_ids: Map<String, String>,
}

#[derive(Deserialize)]
struct BridgeRow {
    name: String,
    ports: UuidSet,
}

#[derive(Deserialize)]
struct PortRow {
    name: String,
    interfaces: UuidSet,
    bond_mode: Optional<String>,
}

#[derive(Deserialize)]
struct RowUpdate<Row> {
    /// Every monitored column, or nothing if the row was deleted.
    new: Option<Row>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Updates {
    #[serde(rename = "Open_vSwitch")]
    root: HashMap<String, RowUpdate<RootRow>>,
    #[serde(rename = "Bridge")]
    bridges: HashMap<String, RowUpdate<BridgeRow>>,
    #[serde(rename = "Port")]
    ports: HashMap<String, RowUpdate<PortRow>>,
}

fn apply<Row>(table: &mut HashMap<String, Row>, updates: HashMap<String, RowUpdate<Row>>) {
    for (id, update) in updates {
        match update.new {
            Some(row) => table.insert(id, row),
            None => table.remove(&id),
        };
    }
}

/// The `ovsdb` crate's decoders panic on a tagged value that is cut short.
fn is_well_formed(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_well_formed),
        Value::Array(tagged) => match (tagged.first().and_then(Value::as_str), &tagged[..]) {
            (Some("uuid"), [_, Value::String(id)]) => id.parse::<uuid::Uuid>().is_ok(),
            (Some("set"), [_, Value::Array(members)]) => members.iter().all(is_well_formed),
            (Some("map"), [_, Value::Array(pairs)]) => {
                pairs.iter().all(|pair| pair.as_array().is_some_and(|pair| pair.len() == 2))
            }
            _ => false,
        },
        _ => true,
    }
}

fn text(column: &Optional<String>) -> Option<String> {
    column.clone().into()
}

impl Database {
    /// All but what has to be asked of the daemons.
    pub fn summary(&self) -> Switch {
        let bridge = |row: &BridgeRow| Bridge { name: row.name.clone(), ports: row.ports.len() as u32, flows: None };
        let bond = |row: &PortRow| Bond {
            name: row.name.clone(),
            mode: text(&row.bond_mode).unwrap_or_else(|| "active-backup".into()),
            members: row.interfaces.len() as u32,
            enabled_members: 0,
        };
        let mut switch = Switch {
            present: true,
            bridges: self.bridges.values().map(bridge).collect(),
            bonds: self.ports.values().filter(|port| port.interfaces.len() > 1).map(bond).collect(),
            ..Switch::default()
        };
        switch.bridges.sort_by(|a, b| a.name.cmp(&b.name));
        switch.bonds.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(root) = self.root.values().next() {
            let setting = |key: &str| root.external_ids.get(key).cloned();
            switch.version = text(&root.ovs_version).unwrap_or_default();
            switch.dpdk_enabled = root.dpdk_initialized;
            switch.dpdk_version =
                text(&root.dpdk_version).filter(|version| version != "none").unwrap_or_default().replace("DPDK ", "");
            switch.ovn_controller = setting("ovn-remote").map(|_| OvnController {
                connected: false,
                chassis_id: setting("system-id").unwrap_or_default(),
                bridge: setting("ovn-bridge").unwrap_or_else(|| "br-int".into()),
            });
        }
        switch
    }
}

/// Keeps `database` current until the connection fails.
pub async fn monitor(socket: &Path, database: watch::Sender<Database>) -> io::Result<Infallible> {
    let tables = json!({
        // ovs-vswitchd raises `cur_cfg` once a change has taken effect, which is when its new sockets exist.
        "Open_vSwitch": {"columns": ["ovs_version", "dpdk_initialized", "dpdk_version", "external_ids", "cur_cfg"]},
        "Bridge": {"columns": ["name", "ports"]},
        "Port": {"columns": ["name", "interfaces", "bond_mode"]},
        // Not kept, but a change to it is the moment to ask about bonds.
        "Interface": {"columns": ["link_state"], "select": {"initial": false, "insert": false, "delete": false}},
    });
    let mut connection = answer(Connection::open(socket)).await?;
    connection.request("monitor", json!(["Open_vSwitch", null, tables])).await?;
    loop {
        let mut message = if let Ok(message) = timeout(PROBE_INTERVAL, connection.receive()).await {
            message?
        } else {
            connection.request("echo", json!([])).await?;
            answer(connection.receive()).await?
        };
        let updates = message.params.get_mut(1).map_or(message.result, Value::take);
        if updates.is_object() {
            if !is_well_formed(&updates) {
                return Err(io::Error::other("the server sent a malformed value"));
            }
            let updates = Updates::deserialize(&updates)?;
            database.send_modify(|database| {
                apply(&mut database.root, updates.root);
                apply(&mut database.bridges, updates.bridges);
                apply(&mut database.ports, updates.ports);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_is_cut_short_is_caught_before_it_is_decoded() {
        assert!(is_well_formed(&json!({"a": ["set", []], "b": ["map", [["k", "v"]]], "c": "x"})));
        for value in
            [json!([]), json!(["uuid"]), json!(["uuid", "x"]), json!(["set", [["uuid"]]]), json!(["map", [["k"]]])]
        {
            assert!(!is_well_formed(&json!({"row": value})), "{value}");
        }
    }
}
