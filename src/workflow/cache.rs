//! What pruning the store keeps.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::image::blobs_of;
use crate::machine::Machine;
use crate::store::{PARTS, Store};

/// Removes what is older than `keep_days`, or with `None` everything. Returns how many bytes that was.
pub fn prune(machine: &Machine, keep_days: Option<u16>) -> Result<u64> {
    let store = machine.store;
    store.take_over()?;
    let size = || PARTS.iter().map(|(part, _)| store.size_of(part)).sum::<u64>();
    let (before, kept) = (size(), keep_days.map(|_| costly_to_remake(store)).unwrap_or_default());
    let cutoff = SystemTime::now() - Duration::from_hours(24 * u64::from(keep_days.unwrap_or(0)));
    machine.sandbox.remove(store.set_aside(cutoff, &kept)?)?;
    Ok(before.saturating_sub(size()))
}

/// The kinds of memo, and the blobs' hashes, that could take hours to make again.
fn costly_to_remake(store: &Store) -> BTreeSet<String> {
    let named = |kinds: [&str; 2]| {
        kinds
            .iter()
            .flat_map(|kind| store.recall_all(kind))
            .flat_map(|value| store.named_in(&value))
            .collect::<Vec<_>>()
    };
    let manifests = named(["name", "last"]);
    let of_images =
        manifests.iter().filter_map(|manifest| blobs_of(&store.read(&manifest.digest).ok()?).ok()).flatten().collect();
    let blobs = [of_images, manifests, named(["step", "backend"])].concat();
    blobs
        .iter()
        .map(|blob| blob.digest.hex())
        .chain(["name", "last", "image", "seen", "step", "backend"].map(str::to_owned))
        .collect()
}
