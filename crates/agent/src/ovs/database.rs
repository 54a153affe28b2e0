//! A copy of the few OVSDB columns that we report, kept current by a `monitor`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::time::Duration;

use drover_rpc::v1::{Bond, Bridge, OvnController, Switch};
use serde::Deserialize;
use serde::de::IgnoredAny;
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

/// `["set", [..]]`, or its only member. An optional column is a set too.
#[derive(Deserialize)]
#[serde(untagged)]
enum Set<Member> {
    Many(IgnoredAny, Vec<Member>),
    One(Member),
}

/// `["uuid", ".."]`. They are only counted.
type Uuid = (IgnoredAny, String);

impl<Member> Set<Member> {
    fn members(&self) -> &[Member] {
        match self {
            Self::Many(_, members) => members,
            Self::One(member) => std::slice::from_ref(member),
        }
    }
}

#[derive(Deserialize)]
struct RootRow {
    ovs_version: Set<String>,
    dpdk_initialized: bool,
    dpdk_version: Set<String>,
    external_ids: (IgnoredAny, Vec<(String, String)>),
}

#[derive(Deserialize)]
struct BridgeRow {
    name: String,
    ports: Set<Uuid>,
}

#[derive(Deserialize)]
struct PortRow {
    name: String,
    interfaces: Set<Uuid>,
    bond_mode: Set<String>,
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

fn text(column: &Set<String>) -> Option<String> {
    column.members().first().cloned()
}

impl Database {
    /// All but what has to be asked of the daemons.
    pub fn summary(&self) -> Switch {
        let bridge =
            |row: &BridgeRow| Bridge { name: row.name.clone(), ports: row.ports.members().len() as u32, flows: None };
        let bond = |row: &PortRow| Bond {
            name: row.name.clone(),
            mode: text(&row.bond_mode).unwrap_or_else(|| "active-backup".into()),
            members: row.interfaces.members().len() as u32,
            enabled_members: 0,
        };
        let mut switch = Switch {
            present: true,
            bridges: self.bridges.values().map(bridge).collect(),
            bonds: self.ports.values().filter(|port| port.interfaces.members().len() > 1).map(bond).collect(),
            ..Switch::default()
        };
        switch.bridges.sort_by(|a, b| a.name.cmp(&b.name));
        switch.bonds.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(root) = self.root.values().next() {
            let setting = |key: &str| root.external_ids.1.iter().find(|pair| pair.0 == key).map(|pair| pair.1.clone());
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

    fn ports(row: &Value) -> Option<usize> {
        let updates = Updates::deserialize(&json!({"Bridge": {"a": {"new": row}}})).ok()?;
        Some(updates.bridges["a"].new.as_ref()?.ports.members().len())
    }

    #[test]
    fn a_set_is_read_in_both_forms_and_a_malformed_one_is_an_error() {
        let (port, count) = (json!(["uuid", "a"]), |value| ports(&json!({"name": "br", "ports": value})));
        assert_eq!([json!(["set", []]), json!(port), json!(["set", [port, port]])].map(count), [0, 1, 2].map(Some));
        assert_eq!([json!([]), json!(["uuid"]), json!(["set", [["uuid"]]])].map(count), [None; 3]);
        assert_eq!(ports(&json!(["set", []])), None);
    }

    #[test]
    fn dpdk_has_a_version_only_where_it_is_built_in() {
        let dpdk = |is_on: bool, version: &str| {
            let row = json!({"ovs_version": "3.1.0", "dpdk_initialized": is_on, "dpdk_version": version, "external_ids": ["map", []]});
            let root = [("a".into(), serde_json::from_value(row).unwrap())].into();
            let switch = Database { root, ..Database::default() }.summary();
            (switch.dpdk_enabled, switch.dpdk_version)
        };
        assert_eq!(
            [dpdk(true, "DPDK 22.11.1"), dpdk(false, "none")],
            [(true, "22.11.1".into()), (false, String::new())]
        );
    }
}
