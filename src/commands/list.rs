//! The images that have been built and named.

use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;

use super::verify;
use crate::documents::installed;
use crate::machine::Machine;
use crate::oci::image::{Image, names};
use crate::platform::store::Digest;

#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    /// Its lock's. The first release did not record that.
    pub folder: Option<String>,
    pub digest: Digest,
    pub size: u64,
    #[serde(skip)]
    pub time: SystemTime,
    built: String,
    /// Whether it passed its latest checks on this machine, if it has had any.
    pub verified: Option<bool>,
}

/// The newest first.
pub fn built(machine: &Machine) -> Result<Vec<Listed>> {
    let store = machine.store;
    let mut all: Vec<_> = names::all(store)
        .into_iter()
        .map(|named| (named.project.unwrap_or(named.name), Some(named.folder), named.digest, named.time))
        .collect();
    for digest in store.recall_all::<names::NamedByFirstRelease>() {
        let lock = Image::find(store, &digest).and_then(|image| installed::lock_on_top(machine, &image).ok()?);
        if let Some(name) =
            lock.map(|embedded| embedded.lock.name()).filter(|name| all.iter().all(|other| other.0 != *name))
        {
            all.push((name, None, digest, store.open_blob(&digest)?.metadata()?.modified()?));
        }
    }
    let listed = |(name, folder, digest, time): (String, Option<String>, Digest, SystemTime)| {
        let size = Image::read(store, &digest).ok()?.layers.iter().map(|layer| layer.blob.size).sum();
        let built = format!("{:.0}", jiff::Timestamp::try_from(time).ok()?);
        Some(Listed { name, folder, digest, size, time, built, verified: verify::has_passed(machine, &digest) })
    };
    Ok(all.into_iter().filter_map(listed).collect())
}
