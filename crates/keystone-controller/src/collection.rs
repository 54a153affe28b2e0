//! One kind's resources in Keystone, each as a flat JSON object with an `id`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_openstack::{Method, Result, Service};
use serde_json::{Map, Value, json};

use crate::kinds::{Shape, grant};
use crate::sites::Site;

pub const LISTING_LIFETIME: Duration = Duration::from_secs(30);

pub type Fields = Map<String, Value>;

pub fn text<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).and_then(Value::as_str).unwrap_or_default()
}

pub fn object(value: Value) -> Fields {
    if let Value::Object(fields) = value { fields } else { Fields::new() }
}

pub struct Listing {
    pub began: Instant,
    pub entries: Vec<Fields>,
    /// If not, what is missing from it may exist all the same.
    pub is_complete: bool,
}

type Slot = Arc<tokio::sync::Mutex<Option<Arc<Listing>>>>;

/// The latest whole list of each collection, by its path.
#[derive(Default)]
pub struct Listings(parking_lot::Mutex<HashMap<String, Slot>>);

impl Listings {
    pub fn prune(&self) {
        let is_spent =
            |listing: &Option<Arc<Listing>>| listing.as_ref().is_none_or(|old| old.began.elapsed() > LISTING_LIFETIME);
        self.0
            .lock()
            .retain(|_, slot| Arc::strong_count(slot) > 1 || !slot.try_lock().is_ok_and(|slot| is_spent(&slot)));
    }
}

#[derive(Clone, Copy)]
pub struct Collection<'a> {
    pub site: &'a Site,
    pub shape: &'static Shape,
    /// The user that it is under, for application credentials.
    pub user_id: Option<&'a str>,
}

impl<'a> Collection<'a> {
    pub fn keystone(&self) -> Service<'a> {
        self.site.session.identity()
    }

    fn is_grants(&self) -> bool {
        self.shape.collection == grant::COLLECTION
    }

    pub fn path<'p>(&self, id: Option<&'p str>) -> Vec<&'p str>
    where
        'a: 'p,
    {
        match id {
            Some(id) if self.is_grants() => id.split('/').collect(),
            _ => self
                .user_id
                .into_iter()
                .flat_map(|user| ["users", user])
                .chain([self.shape.collection])
                .chain(id)
                .collect(),
        }
    }

    fn singular(&self) -> &'static str {
        self.shape.collection.trim_end_matches('s')
    }

    /// An answer without an ID is not Keystone's, and nothing may be concluded from it.
    pub fn unwrap(&self, mut answer: Value) -> Result<Fields> {
        let fields = answer
            .get_mut(self.singular())
            .map(Value::take)
            .map(object)
            .filter(|fields| !text(fields, "id").is_empty());
        fields.ok_or_else(|| nonsense(self.singular()))
    }

    pub async fn get(&self, id: &str) -> Result<Option<Fields>> {
        if self.is_grants() {
            let Some(fields) = grant::from_id(id) else { return Ok(None) };
            return Ok(self.keystone().get(&self.path(Some(id))).await?.map(|_| fields));
        }
        self.keystone().get(&self.path(Some(id))).await?.map(|answer| self.unwrap(answer)).transpose()
    }

    /// Keystone ignores the filters that it does not know, so there may be more than was asked for.
    pub async fn list(&self, filter: &Fields) -> Result<Listing> {
        let values: Vec<_> = filter
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.as_str(), value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
            .collect();
        let rename = |name| if self.is_grants() { grant::filter_name(name) } else { name };
        let query: Vec<_> = values.iter().map(|(name, value)| (rename(*name), value.as_str())).collect();
        let began = Instant::now();
        let mut answer = self.keystone().call(Method::GET, &self.path(None), &query, None).await?;
        let Some(Value::Array(entries)) = answer.get_mut(self.shape.collection).map(Value::take) else {
            return Err(nonsense(self.shape.collection));
        };
        let flatten = |entry: Value| {
            let mut fields = if self.is_grants() { grant::from_entry(&entry)? } else { object(entry) };
            fields.remove("links");
            Some(fields)
        };
        let is_complete = answer["truncated"] != true && answer["links"]["next"].is_null();
        Ok(Listing { began, entries: entries.into_iter().filter_map(flatten).collect(), is_complete })
    }

    /// A whole list that began after `since`. All who need one by then share it.
    pub async fn listing(&self, since: Instant) -> Result<Arc<Listing>> {
        let slot = self.site.listings.0.lock().entry(self.path(None).join("/")).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(listing) = slot.as_ref().filter(|listing| listing.began >= since) {
            return Ok(listing.clone());
        }
        let listing = match self.list(&Fields::new()).await {
            // It may be too long, or beyond the login's rights, while narrower questions are answered.
            Err(drover_openstack::Error::Refused { .. }) => {
                Listing { began: Instant::now(), entries: Vec::new(), is_complete: false }
            }
            listed => listed?,
        };
        Ok(slot.insert(listing.into()).clone())
    }

    pub fn wrap(&self, mut fields: Fields) -> Value {
        fields.retain(|_, value| !value.is_null());
        json!({self.singular(): fields})
    }

    pub async fn create(&self, fields: Fields) -> Result<Fields> {
        if self.is_grants() {
            self.keystone().call(Method::PUT, &self.path(Some(text(&fields, "id"))), &[], None).await?;
            return Ok(fields);
        }
        self.unwrap(self.keystone().call(Method::POST, &self.path(None), &[], Some(&self.wrap(fields))).await?)
    }

    pub async fn update(&self, id: &str, changes: Fields) -> Result<Fields> {
        self.unwrap(self.keystone().call(Method::PATCH, &self.path(Some(id)), &[], Some(&self.wrap(changes))).await?)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.keystone().delete(&self.path(Some(id))).await
    }
}

fn nonsense(key: &str) -> drover_openstack::Error {
    drover_openstack::Error::Unreachable(format!("the answer has no {key}, so it is not Keystone's"))
}
