//! Blobs and results that the store can get from somewhere else when they are needed.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use serde_json::Value;

use super::{Blob, Digest, Store};
use crate::platform::{held, parallel};

/// Transfers wait on the network, so their number does not follow the CPU count.
pub const PARALLEL_TRANSFERS: usize = 6;

pub trait Supplier: Send + Sync {
    /// Puts the blob into the store, checked.
    fn supply(&self, store: &Store, blob: &Blob) -> Result<()>;
}

/// Results that several machines share. It is only a saving, so it reports no errors.
pub trait SharedResults: Send + Sync {
    /// The result as JSON. The blobs that it names are stored or deferred.
    fn recall(&self, store: &Store, kind: &str, key: &Digest) -> Option<Vec<u8>>;
    /// Shares the result, unless it is shared already.
    fn offer(&self, store: &Store, kind: &str, key: &Digest, value: &dyn Fn() -> Result<Value>);
    /// Shares it in the place of any earlier one.
    fn replace(&self, store: &Store, kind: &str, key: &Digest, value: &dyn Fn() -> Result<Value>);
}

type Deferred = HashMap<Digest, (Blob, Arc<dyn Supplier>)>;

#[derive(Default)]
pub(super) struct Remote {
    deferred: Mutex<Deferred>,
    results: Mutex<Option<Arc<dyn SharedResults>>>,
}

impl Store {
    fn deferred(&self) -> MutexGuard<'_, Deferred> {
        held(&self.remote.deferred)
    }

    /// For the rest of this process the blob counts as stored. It is fetched when it is first read.
    pub fn defer(&self, blob: Blob, supplier: Arc<dyn Supplier>) {
        self.deferred().insert(blob.digest, (blob, supplier));
    }

    pub(super) fn is_deferred(&self, blob: &Blob) -> bool {
        self.deferred().get(&blob.digest).is_some_and(|(known, _)| known == blob)
    }

    pub(super) fn fetch_if_deferred(&self, digest: &Digest) -> Result<()> {
        let (deferred, stored) = (self.deferred().get(digest).cloned(), self.find(digest));
        match deferred {
            Some((blob, supplier)) if stored != Some(blob) => supplier.supply(self, &blob),
            None if stored.is_none() => self.overlap(digest).map_or(Ok(()), |overlap| self.put_together(&overlap)),
            _ => Ok(()),
        }
    }

    /// Fetches those of `blobs` that are only deferred.
    pub fn gather(&self, blobs: impl Iterator<Item = Blob>) -> Result<()> {
        parallel::map(PARALLEL_TRANSFERS, &blobs.collect::<Vec<_>>(), |blob| self.fetch_if_deferred(&blob.digest))
            .map(drop)
    }

    /// In the place of any that were shared so far.
    pub fn share_results(&self, results: Option<Arc<dyn SharedResults>>) {
        *held(&self.remote.results) = results;
    }

    pub(super) fn shared_results(&self) -> Option<Arc<dyn SharedResults>> {
        held(&self.remote.results).clone()
    }

    pub fn shares_results(&self) -> bool {
        self.shared_results().is_some()
    }

    /// The blobs whose digests are somewhere in `value`.
    pub fn named_in(&self, value: &Value) -> Vec<Blob> {
        let (mut todo, mut digests) = (vec![value], BTreeSet::new());
        while let Some(value) = todo.pop() {
            match value {
                Value::String(text) if text.len() >= 64 => digests.extend(text.parse::<Digest>()),
                Value::Array(items) => todo.extend(items),
                Value::Object(table) => todo.extend(table.values()),
                _ => {}
            }
        }
        digests.iter().filter_map(|digest| self.find(digest).or_else(|| Some(self.deferred().get(digest)?.0))).collect()
    }
}
