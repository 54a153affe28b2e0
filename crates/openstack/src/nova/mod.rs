//! The calls to Nova.

mod hosts;
mod moves;
mod servers;

use std::sync::Arc;

use reqwest::Url;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::hosts::{Aggregate, ComputeService};
pub use self::moves::{Move, Stage};
pub use self::servers::{NewServer, Server};
use crate::session::field;
use crate::{Error, Method, Result, Service, Session};

/// Nova's default page holds a thousand.
const MAX_PAGES: usize = 1000;

pub struct Nova(pub(crate) Arc<Session>);

impl Nova {
    fn api(&self) -> Service<'_> {
        // Ussuri's, the first that gives the reason for a failed action.
        self.0.service("compute", Some("compute 2.84"))
    }

    /// The field `name` of the answer at `path`.
    async fn read<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)], name: &str) -> Result<T> {
        field(&self.api().call(Method::GET, path, query, None).await?, name)
    }

    async fn post(&self, path: &[&str], body: &Value) -> Result<Value> {
        self.api().call(Method::POST, path, &[], Some(body)).await
    }

    /// Pages through the list `name` until it ends or has `enough`.
    async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        name: &str,
        enough: usize,
    ) -> Result<Vec<T>> {
        let (mut all, mut marker) = (Vec::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let query: Vec<_> = query.iter().copied().chain(marker.as_deref().map(|last| ("marker", last))).collect();
            let page = self.api().call(Method::GET, path, &query, None).await?;
            all.extend(field::<Vec<T>>(&page, name)?);
            marker = next_marker(&page[format!("{name}_links")]);
            if marker.is_none() || all.len() >= enough {
                return Ok(all);
            }
        }
        Err(Error::Unreachable(format!("the list of {name} has over {MAX_PAGES} pages")))
    }

    /// The project that the login is for.
    pub async fn own_project(&self) -> Result<String> {
        let project = self.0.token().await?.project.as_ref().map(|project| project.id.clone());
        project.ok_or(Error::Configuration("clouds.yaml: the login must be for a project".into()))
    }
}

/// Only the marker is taken from the link, whose host is often wrong behind a proxy and would be sent the token.
fn next_marker(links: &Value) -> Option<String> {
    let next = links.as_array()?.iter().find(|link| link["rel"] == "next")?;
    let url: Url = next["href"].as_str()?.parse().ok()?;
    url.query_pairs().find_map(|(key, value)| (key == "marker").then(|| value.into()))
}
