//! Several shared caches as one: some that are read, and some that are written.

use std::sync::Arc;

use anyhow::Result;
use oci_spec::distribution::Reference;
use serde_json::Value;

use super::cache::Cache;
use super::destination::Destination;
use crate::platform::http::Http;
use crate::platform::settings::Settings;
use crate::platform::store::{Digest, SharedResults, Store};

pub struct Caches {
    read: Vec<Arc<Cache>>,
    written: Vec<Arc<Cache>>,
}

impl Caches {
    /// `None` if there are none.
    pub fn open(
        http: &Arc<Http>,
        settings: &Settings,
        read: &[Reference],
        written: &[Reference],
    ) -> Option<Arc<dyn SharedResults>> {
        let open =
            |reference: &Reference| Arc::new(Cache::new(Destination::new(http, settings, reference), reference.tag()));
        let sources = Vec::from_iter(read.iter().map(open));
        // One that finds an entry damaged must be the one to write it anew.
        let also_read =
            |reference: &Reference| Some(sources[read.iter().position(|other| other == reference)?].clone());
        let written =
            Vec::from_iter(written.iter().map(|reference| also_read(reference).unwrap_or_else(|| open(reference))));
        (!sources.is_empty() || !written.is_empty()).then(|| Arc::new(Self { read: sources, written }) as _)
    }
}

impl SharedResults for Caches {
    fn recall(&self, store: &Store, kind: &str, key: &Digest) -> Option<Vec<u8>> {
        let (source, found) = self.read.iter().find_map(|cache| Some((cache, cache.recall(store, kind, key)?)))?;
        // A branch's own cache is to have what came from that of the main branch.
        for cache in self.written.iter().filter(|cache| !Arc::ptr_eq(cache, source)) {
            cache.offer(store, kind, key, &|| Ok(serde_json::from_slice(&found)?));
        }
        Some(found)
    }

    fn offer(&self, store: &Store, kind: &str, key: &Digest, value: &dyn Fn() -> Result<Value>) {
        self.written.iter().for_each(|cache| cache.offer(store, kind, key, value));
    }

    fn replace(&self, store: &Store, kind: &str, key: &Digest, value: &dyn Fn() -> Result<Value>) {
        self.written.iter().for_each(|cache| cache.replace(store, kind, key, value));
    }
}
