//! Results kept in a registry, each under a tag made from its inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Artifact, Destination, note_repository};
use crate::oci::image::blobs_of;
use crate::platform::held;
use crate::platform::store::{Digest, SharedResults, Store, Supplier};

/// Results whose blobs are downloaded only when they are read. A layer may go into the pushed image without that.
const LAZY: &[&str] = &[
    "apt",
    "bootstrap",
    "conda",
    "contents",
    "copy",
    "kept",
    "model",
    "responses",
    "shards",
    "shipped",
    "wheels",
    "zstd",
];
const OTHERS: &[&str] = &["backend", "interpreter", "listing", "mount", "outline", "owners", "python", "step"];

/// A tag has at most 128 characters, and the kind and the key take the rest.
const LONGEST_PREFIX: usize = 50;

pub struct Cache {
    repository: Destination,
    /// Keeps apart the entries of caches that share a repository.
    prefix: String,
    damaged: Mutex<BTreeSet<String>>,
    can_read: AtomicBool,
    can_write: AtomicBool,
}

impl Cache {
    /// `tag` is that of the cache's reference.
    pub fn new(repository: Destination, tag: Option<&str>) -> Self {
        let prefix = match tag {
            None | Some("latest") => "cache".to_owned(),
            Some(tag) if tag.len() > LONGEST_PREFIX => Digest::of(tag).short(),
            Some(tag) => tag.to_owned(),
        };
        Self { repository, prefix, damaged: Mutex::default(), can_read: true.into(), can_write: true.into() }
    }

    fn tag(&self, kind: &str, key: &Digest) -> Option<String> {
        (LAZY.contains(&kind) || OTHERS.contains(&kind)).then(|| format!("{}-{kind}-{}", self.prefix, key.hex()))
    }

    fn read(&self, store: &Store, kind: &str, tag: &str) -> Result<Option<Vec<u8>>> {
        let endpoint = &self.repository.endpoint;
        let Some(manifest) = endpoint.manifest(tag)? else { return Ok(None) };
        let open = || {
            let blobs = blobs_of(&manifest)?;
            let [_config, value, named @ ..] = blobs.as_slice() else { bail!("it holds no result") };
            for blob in named {
                if LAZY.contains(&kind) && endpoint.has(&format!("blobs/{}", blob.digest))? {
                    store.defer(*blob, endpoint.clone())
                } else {
                    endpoint.supply(store, blob)?
                }
                note_repository(store, blob, endpoint)?;
            }
            endpoint.supply(store, value)?;
            Ok(zstd::decode_all(store.open_blob(&value.digest)?)?)
        };
        Ok(open()
            .inspect_err(|error| {
                tracing::warn!("the cache's entry {tag} is damaged, and will be made again: {error:#}");
                self.damaged().insert(tag.to_owned());
            })
            .ok())
    }

    fn damaged(&self) -> MutexGuard<'_, BTreeSet<String>> {
        held(&self.damaged)
    }

    fn write(&self, store: &Store, tag: &str, value: &dyn Fn() -> Result<Value>) -> Result<()> {
        let is_damaged = self.damaged().remove(tag);
        if !is_damaged && self.repository.endpoint.has(&format!("manifests/{tag}"))? {
            return Ok(());
        }
        self.overwrite(store, tag, value)
    }

    fn overwrite(&self, store: &Store, tag: &str, value: &dyn Fn() -> Result<Value>) -> Result<()> {
        let value = value()?;
        let packed = store.put(zstd::encode_all(serde_json::to_vec(&value)?.as_slice(), 3)?.as_slice())?;
        let named = store.named_in(&value).into_iter().map(|blob| ("application/octet-stream", blob));
        let parts = [("application/vnd.mlimg.result.v1+zstd", packed)].into_iter().chain(named).collect();
        let artifact = Artifact { kind: "application/vnd.mlimg.cache.v1", parts, annotations: BTreeMap::new() };
        self.repository.send_manifest(tag, &self.repository.prepare(store, &artifact, None)?)
    }
}

/// Runs `work` unless such work has failed before, and warns of the first failure.
fn while_able<T>(is_able: &AtomicBool, verb: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
    let warn = |error: &anyhow::Error| {
        if is_able.swap(false, Ordering::Relaxed) {
            tracing::warn!("going on without {verb} the cache: {error:#}");
        }
    };
    is_able.load(Ordering::Relaxed).then(work)?.inspect_err(warn).ok()
}

impl SharedResults for Cache {
    fn recall(&self, store: &Store, kind: &str, key: &Digest) -> Option<Vec<u8>> {
        let tag = self.tag(kind, key)?;
        while_able(&self.can_read, "reading", || self.read(store, kind, &tag))?
    }

    fn offer(&self, store: &Store, kind: &str, key: &Digest, value: &dyn Fn() -> Result<Value>) {
        if let Some(tag) = self.tag(kind, key) {
            while_able(&self.can_write, "writing to", || self.write(store, &tag, value));
        }
    }

    fn replace(&self, store: &Store, kind: &str, key: &Digest, value: &dyn Fn() -> Result<Value>) {
        if let Some(tag) = self.tag(kind, key) {
            while_able(&self.can_write, "writing to", || self.overwrite(store, &tag, value));
        }
    }
}
