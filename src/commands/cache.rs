//! Checking the store, and what pruning it keeps.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::documents::lockfile::Stored;
use crate::machine::Machine;
use crate::oci::image::{blobs_of, names::NAMING};
use crate::oci::layer::Loose;
use crate::platform::store::{Key, key};

use crate::platform::parallel;
use crate::platform::store::{Blob, Digest, PARTS, Store, folders};

key! {
    /// For the list of all the locks that have recordings.
    struct LockAt<'a>: "needed" => OsString { path: &'a OsString }
}
key! {
    struct RecordedBlobs<'a>: "recorded" => Vec<Blob> { blobs: &'a [Blob] }
}

/// Removes all that is damaged. Returns the blobs, and the other paths.
pub fn check(machine: &Machine) -> Result<(Vec<Digest>, Vec<PathBuf>)> {
    let (store, sandbox) = (machine.store, &machine.sandbox);
    let mut all = [store.own("unpacked"), store.own("tools")].concat();
    // Any other is not used as it is.
    all.retain(|(name, path)| folders::has_sums(path) && (name.starts_with("files-") || sandbox.has_ids_of(name)));
    let folders = parallel::map(machine.workers, &all, |(name, path)| {
        let _turn = folders::lock(path)?;
        let is_whole = if name.starts_with("files-") {
            store.keep_if_whole(path, true)?
        } else {
            sandbox.keep_if_whole(path, true)?
        };
        Ok((!is_whole).then(|| path.clone()))
    })?;
    Ok((store.check_blobs(machine.workers)?, folders.into_iter().flatten().chain(store.check_memos()?).collect()))
}

#[derive(Clone, Copy)]
pub enum Pruning {
    /// What is older than so many days, and can be had again.
    Routine(u16),
    /// Also the recordings of locks that can no longer be read where they were used.
    WithRecordings(u16),
    Everything,
}

/// Returns how many bytes it removed.
pub fn prune(machine: &Machine, pruning: Pruning) -> Result<u64> {
    let store = machine.store;
    store.take_over()?;
    let size = || PARTS.iter().map(|(part, _)| store.size_of(part)).sum::<u64>();
    let before = size();
    let (keep_days, kept) = match pruning {
        Pruning::Routine(days) => (days, costly_to_remake(store)),
        Pruning::WithRecordings(days) => {
            store.forget_all::<RecordedBlobs>()?;
            for path in store.recall_all::<LockAt>() {
                if let Ok(stored) = Stored::read(path.as_ref()) {
                    let mut blobs = stored.lock.recorded_blobs();
                    blobs.retain(|blob| store.has(blob));
                    keep_recordings(store, path.as_ref(), blobs)?;
                }
            }
            (days, costly_to_remake(store))
        }
        Pruning::Everything => (0, BTreeSet::new()),
    };
    let cutoff = SystemTime::now() - Duration::from_hours(24 * u64::from(keep_days));
    machine.sandbox.remove(store.set_aside(cutoff, &kept)?)?;
    Ok(before.saturating_sub(size()))
}

/// Removes second copies, and keeps the store to its limit.
pub fn tidy(machine: &Machine) -> Result<()> {
    machine.store.tidy(|| irreplaceable(machine.store))?.map_or(Ok(()), |aside| machine.sandbox.remove(aside))
}

/// A lock's responses may be had nowhere else. This gets them onto the disk, and keeps them from any routine
/// removal, also once the lock has moved or is on another branch.
pub fn keep_recordings(store: &Store, path: &Path, blobs: Vec<Blob>) -> Result<()> {
    if blobs.is_empty() {
        return Ok(());
    }
    let path: OsString = std::path::absolute(path)?.into();
    store.remember(&LockAt { path: &path }, &path)?;
    let key = RecordedBlobs { blobs: &blobs };
    if store.recall(&key).is_none() {
        store.sync(&blobs)?;
        store.remember_durably(&key, &blobs)?;
    }
    Ok(())
}

/// The kinds of memo, and the blobs' hashes, that no build may be able to make again.
fn irreplaceable(store: &Store) -> BTreeSet<String> {
    let locks = store.recall_all::<LockAt>().into_iter().flat_map(|path| Stored::read(path.as_ref()));
    let lists = locks.map(|stored| stored.lock.recorded_blobs()).chain(store.recall_all::<RecordedBlobs>());
    // The store may have a body only as a part of a layer.
    let blobs = lists.flatten().flat_map(|blob| store.parts_of(blob)).map(|blob| blob.digest.hex());
    blobs.chain(NAMING.into_iter().chain([LockAt::KIND, RecordedBlobs::KIND, "overlap"]).map(str::to_owned)).collect()
}

/// The kinds of memo, and the blobs' hashes, that could take hours to make again.
fn costly_to_remake(store: &Store) -> BTreeSet<String> {
    let named = |kinds: &[&str]| {
        kinds
            .iter()
            .flat_map(|kind| store.untyped_values(kind))
            .flat_map(|value| store.named_in(&value))
            .collect::<Vec<_>>()
    };
    let manifests = named(&NAMING);
    let of_images =
        manifests.iter().filter_map(|manifest| blobs_of(&store.read(&manifest.digest).ok()?).ok()).flatten().collect();

    let blobs = [of_images, manifests, named(&["step", "backend"]), contents_of_steps(store)].concat();
    blobs
        .iter()
        .map(|blob| blob.digest.hex())
        .chain(["image", "verdict", "seen", "step", "contents", "backend"].map(str::to_owned))
        .chain(irreplaceable(store))
        .collect()
}

/// What the loose layers of steps have their files in.
fn contents_of_steps(store: &Store) -> Vec<Blob> {
    let blobs = store.untyped_values("step").into_iter().flat_map(|value| store.named_in(&value));
    blobs.flat_map(|index| Loose::parts_of(store, index.digest)).collect()
}
