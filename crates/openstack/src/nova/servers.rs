//! Servers.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Nova;
use crate::session::field;
use crate::{Error, Method, Result};

/// A filtered list silently leaves out the servers of a cell that is down.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Server {
    pub id: String,
    pub name: String,
    pub status: String,
    pub created: Timestamp,
    #[serde(rename = "OS-EXT-SRV-ATTR:host")]
    pub host: Option<String>,
    /// Set while Nova is doing something to it.
    #[serde(rename = "OS-EXT-STS:task_state")]
    pub task: Option<String>,
    /// `status` without regard to the task.
    #[serde(rename = "OS-EXT-STS:vm_state")]
    pub state: String,
    /// Nova gives these for one server, and not in a list.
    pub server_groups: Vec<String>,
    pub metadata: BTreeMap<String, String>,
    /// Empty text if it boots from a volume.
    image: Value,
    flavor: Flavor,
    fault: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Flavor {
    ram: u64,
    ephemeral: u64,
}

impl Server {
    pub fn memory_bytes(&self) -> u64 {
        self.flavor.ram << 20
    }

    /// Whether all its data is in Cinder.
    pub fn has_only_volumes(&self) -> bool {
        self.image == "" && self.flavor.ephemeral == 0
    }

    pub fn is_in_a_move(&self) -> bool {
        matches!(&*self.status, "MIGRATING" | "RESIZE" | "VERIFY_RESIZE" | "REVERT_RESIZE")
    }

    pub fn fault(&self) -> &str {
        self.fault["message"].as_str().unwrap_or("Nova gives no reason")
    }
}

/// A server in the login's own project.
pub struct NewServer<'a> {
    pub name: &'a str,
    pub tag: &'a str,
    pub host: &'a str,
    /// A name or an ID.
    pub flavor: &'a str,
    /// A name or an ID.
    pub image: &'a str,
    pub network_id: Option<&'a str>,
}

/// The ID of the only one of `found` that `wanted` names.
fn only(found: &[Value], kind: &str, wanted: &str) -> Result<Value> {
    match found.iter().filter(|it| it["id"] == wanted || it["name"] == wanted).collect::<Vec<_>>()[..] {
        [one] => Ok(one["id"].clone()),
        ref all => Err(Error::Refused { status: 400, message: format!("{} {kind} are called {wanted}", all.len()) }),
    }
}

impl Nova {
    async fn servers(&self, query: &[(&str, &str)]) -> Result<Vec<Server>> {
        self.list(&["servers", "detail"], query, "servers", usize::MAX).await
    }

    /// Of all projects.
    pub async fn servers_on(&self, host: &str) -> Result<Vec<Server>> {
        self.servers(&[("all_tenants", "1"), ("host", host)]).await
    }

    /// Of all projects.
    pub async fn servers_named(&self, name: &str) -> Result<Vec<Server>> {
        // The database reads this as a regular expression, and each one escapes in its own way.
        let pattern = format!("^{}$", name.replace(|letter: char| letter.is_ascii_punctuation(), "."));
        let mut found = self.servers(&[("all_tenants", "1"), ("name", &pattern)]).await?;
        found.retain(|server| server.name == name);
        Ok(found)
    }

    /// Of the login's own project.
    pub async fn servers_tagged(&self, tag: &str) -> Result<Vec<Server>> {
        self.servers(&[("tags", tag)]).await
    }

    pub async fn server(&self, id: &str) -> Result<Option<Server>> {
        self.api().get(&["servers", id]).await?.map(|answer| field(&answer, "server")).transpose()
    }

    pub async fn boot(&self, server: &NewServer<'_>) -> Result<()> {
        let flavors: Vec<Value> = self.list(&["flavors"], &[("is_public", "None")], "flavors", usize::MAX).await?;
        let glance = self.0.service("image", None);
        let mut images: Vec<Value> =
            field(&glance.call(Method::GET, &["v2", "images"], &[("name", server.image)], None).await?, "images")?;
        if images.is_empty() && !server.image.contains('/') {
            images.extend(glance.get(&["v2", "images", server.image]).await?);
        }
        let body = json!({"server": {
            "name": server.name,
            "tags": [server.tag],
            "host": server.host,
            "flavorRef": only(&flavors, "flavors", server.flavor)?,
            "imageRef": only(&images, "images", server.image)?,
            "networks": server.network_id.map_or(json!("none"), |id| json!([{"uuid": id}])),
        }});
        self.post(&["servers"], &body).await.map(drop)
    }

    /// Also in a cloud that would only soft-delete it.
    pub async fn delete_server(&self, id: &str) -> Result<()> {
        match self.act(id, &json!({"forceDelete": null})).await {
            Err(error) if !error.is(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Rebuilds it on another host. A disk that is not found there is made anew from the image.
    pub async fn evacuate(&self, id: &str, host: Option<&str>) -> Result<()> {
        self.act(id, &json!({"evacuate": host.map_or(json!({}), |host| json!({"host": host}))})).await.map(drop)
    }

    pub(super) async fn act(&self, id: &str, action: &Value) -> Result<Value> {
        self.post(&["servers", id, "action"], action).await
    }

    pub async fn console_log(&self, id: &str) -> Result<String> {
        field(&self.act(id, &json!({"os-getConsoleOutput": {}})).await?, "output")
    }
}
