//! `build`: turns a lock into an image, and makes no choice on the way.

mod second_build;

use std::path::Path;

use anyhow::Result;

use crate::accounts::Replacement;
use crate::assemble;
use crate::image::Image;
use crate::lockfile::Lock;
use crate::machine::Machine;
use crate::store::Digest;

pub use second_build::under_other_conditions;

/// Returns the digest of the image's manifest. `folder` is the lock's.
pub fn build(machine: &Machine, lock: &Lock, folder: &Path, user: Option<&Replacement>) -> Result<Digest> {
    let mut lock = lock.clone();
    lock.pin_local_files(folder)?;
    // With a shared cache each result is gone through, so that the cache gets it.
    let is_shared = machine.store.shares_results();
    // The earlier image may have been made without the layer that the lock keeps for a step.
    let varies = lock.with_stages().into_iter().flat_map(|stage| &stage.steps).any(|step| step.kept.is_some());
    let is_usable = |digest: &Digest| {
        machine.reuses_results && !is_shared && !varies && Image::find(machine.store, digest).is_some()
    };
    let make = || assemble::image(machine, &lock, folder, user)?.save(machine.store);
    machine.store.memoize("image", &(lock.for_embedding(), user), is_usable, make)
}
