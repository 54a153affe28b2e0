//! What was done to each resource lately, which neither a list nor a status shows yet.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::collection::LISTING_LIFETIME;

#[derive(Default)]
pub struct Entry {
    /// A list that began before this cannot be trusted about the resource.
    pub touched: Option<Instant>,
    pub holder: Option<Holder>,
}

pub struct Holder {
    pub id: String,
    pub key: String,
    pub uid: String,
}

#[derive(Default)]
pub struct Ledger(parking_lot::Mutex<HashMap<String, Arc<Mutex<Entry>>>>);

impl Ledger {
    /// Objects that mean the same thing by `name` take turns.
    pub async fn lock(&self, name: String) -> OwnedMutexGuard<Entry> {
        let entry = self.0.lock().entry(name).or_default().clone();
        entry.lock_owned().await
    }

    pub fn prune(&self) {
        let is_recent = |entry: &Entry| entry.touched.is_some_and(|touched| touched.elapsed() < LISTING_LIFETIME * 2);
        self.0
            .lock()
            .retain(|_, entry| Arc::strong_count(entry) > 1 || entry.try_lock().is_ok_and(|entry| is_recent(&entry)));
    }
}
