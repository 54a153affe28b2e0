//! Nova's migrations, live and cold.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Nova;
use crate::Result;

/// Nova's record of one migration.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Move {
    /// Rises with each migration in a cell.
    pub id: u64,
    #[serde(rename = "instance_uuid")]
    pub server: String,
    pub status: String,
    /// `live-migration`, `migration` (a cold one), `resize` or `evacuation`.
    pub migration_type: Option<String>,
    #[serde(rename = "source_compute")]
    pub source: Option<String>,
    /// Unset until the scheduler has chosen.
    #[serde(rename = "dest_compute")]
    pub destination: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    UnderWay,
    /// A cold migration is done, and holds room at its source until it is confirmed.
    Unconfirmed,
    /// Only the server's host tells how it went.
    Over,
}

impl Move {
    pub fn stage(&self) -> Stage {
        match &*self.status {
            "finished" => Stage::Unconfirmed,
            "completed" | "confirmed" | "reverted" | "done" | "cancelled" | "error" | "failed" => Stage::Over,
            _ => Stage::UnderWay,
        }
    }
}

impl Nova {
    async fn moves(&self, filter: (&str, &str), count: usize) -> Result<Vec<Move>> {
        self.list(&["os-migrations"], &[filter, ("limit", &count.to_string())], "migrations", count).await
    }

    /// The newest `count` from or to `host`.
    pub async fn moves_at(&self, host: &str, count: usize) -> Result<Vec<Move>> {
        self.moves(("host", host), count).await
    }

    /// The newest `count` of one server.
    pub async fn moves_of(&self, server: &str, count: usize) -> Result<Vec<Move>> {
        self.moves(("instance_uuid", server), count).await
    }

    /// Nova schedules it afterwards, and checks `host` then too.
    pub async fn migrate(&self, server: &str, is_live: bool, host: Option<&str>) -> Result<()> {
        let action = if is_live {
            json!({"os-migrateLive": {"host": host, "block_migration": "auto"}})
        } else {
            json!({"migrate": {"host": host}})
        };
        self.act(server, &action).await.map(drop)
    }

    pub async fn confirm(&self, finished: &Move) -> Result<()> {
        self.act(&finished.server, &json!({"confirmResize": null})).await.map(drop)
    }

    /// Only for a live migration that is queued, preparing or running.
    pub async fn abort(&self, live: &Move) -> Result<()> {
        self.api().delete(&["servers", &live.server, "migrations", &live.id.to_string()]).await
    }

    /// Why the server's last migration failed. The migration does not say, but the events of its action may.
    pub async fn last_failure(&self, server: &str) -> Result<Option<String>> {
        let path = ["servers", server, "os-instance-actions"];
        let actions: Vec<Value> = self.read(&path, &[("limit", "10")], "instanceActions").await?;
        let last = actions.iter().find(|it| it["action"] == "live-migration" || it["action"] == "migrate");
        let Some(request) = last.and_then(|action| action["request_id"].as_str()) else { return Ok(None) };
        let action: Value = self.read(&[&path[..], &[request]].concat(), &[], "instanceAction").await?;
        let mut events = action["events"].as_array().into_iter().flatten();
        Ok(events.find_map(|event| event["details"].as_str().filter(|text| !text.is_empty())).map(str::to_owned))
    }
}
