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
    let make = || assemble::image(machine, &lock, folder, user)?.save(machine.store);
    // Such an image may not be the lock's.
    if !machine.reuses_results || machine.grants.allows_other_digest {
        return make();
    }
    // An earlier release may have made the image without a kept layer, and a secret may be another by now.
    let mut steps = lock.with_stages().into_iter().flat_map(|stage| &stage.steps);
    let varies = steps.any(|step| step.kept.is_some() || step.proof.is_some_and(|proof| proof.needs_secrets));
    let is_usable = |digest: &Digest| !is_shared && !varies && Image::find(machine.store, digest).is_some();
    machine.store.memoize("image", &(lock.portable(), user), is_usable, make)
}
