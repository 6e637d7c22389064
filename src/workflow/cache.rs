//! Checking the store, and what pruning it keeps.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::image::{blobs_of, names::NAMING};
use crate::lockfile::Lock;
use crate::machine::Machine;

use crate::store::{Digest, PARTS, Store, folders};
use crate::util::parallel;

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

/// Removes second copies, and keeps the store to its limit.
pub fn tidy(machine: &Machine) -> Result<()> {
    machine.store.tidy(|| irreplaceable(machine.store))?.map_or(Ok(()), |aside| machine.sandbox.remove(aside))
}

/// The kinds of memo, and the blobs' hashes, that no build may be able to make again.
fn irreplaceable(store: &Store) -> BTreeSet<String> {
    let locks = store.recall_all::<OsString>("needed").into_iter().flat_map(|path| Lock::read(path.as_ref()));
    let responses = locks.flat_map(|lock| lock.recorded_blobs()).map(|blob| blob.digest.hex());
    responses.chain(NAMING.into_iter().chain(["needed"]).map(str::to_owned)).collect()
}

/// The kinds of memo, and the blobs' hashes, that could take hours to make again.
fn costly_to_remake(store: &Store) -> BTreeSet<String> {
    let named = |kinds: &[&str]| {
        kinds
            .iter()
            .flat_map(|kind| store.recall_all(kind))
            .flat_map(|value| store.named_in(&value))
            .collect::<Vec<_>>()
    };
    let manifests = named(&NAMING);
    let of_images =
        manifests.iter().filter_map(|manifest| blobs_of(&store.read(&manifest.digest).ok()?).ok()).flatten().collect();

    let blobs = [of_images, manifests, named(&["step", "backend"])].concat();
    blobs
        .iter()
        .map(|blob| blob.digest.hex())
        .chain(["image", "verdict", "seen", "step", "backend"].map(str::to_owned))
        .chain(irreplaceable(store))
        .collect()
}
