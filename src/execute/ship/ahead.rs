//! Packs layers from the first run of a Dockerfile's steps, while the second proves them.
//!
//! A layer is remembered by its files, so the image takes one of these only if the proven run gave the very same.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use super::plan::Group;
use super::{MOST_WORKERS, grouped, layer_of};
use crate::execute::assembly::{Assembly, Listeners};
use crate::execute::unshipped::Wheels;
use crate::oci::layer::Loose;
use crate::platform::{held, parallel};

/// For as long as `work` takes, packs the large packages of `image` and announces their layers.
///
/// Other layers are left for later, as they may have index files that the lock will cut.
pub fn pack_during<T>(image: Assembly, listeners: &Listeners, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_over = &AtomicBool::new(false);
    let pack = move || {
        // A fault that matters is met again when the image is shipped.
        if let Err(error) = pack_large_packages(image, listeners, is_over) {
            tracing::debug!("cannot pack a layer ahead: {error:#}");
        }
        Ok(())
    };
    parallel::beside(pack, || {
        let result = work();
        is_over.store(true, Ordering::Relaxed);
        result
    })
}

fn pack_large_packages(image: Assembly, listeners: &Listeners, is_over: &AtomicBool) -> Result<()> {
    let Assembly { machine, format, .. } = image;
    let (packages, wheels) = large_packages(image)?;
    return_free_memory();
    // Each is let go of once it is packed, as the second run is about to list all the files again.
    let packages = Mutex::new(packages);
    let next = || held(&packages).pop().filter(|_| !is_over.load(Ordering::Relaxed));
    let pack = |(group, files): (Group, Loose)| {
        listeners.announce(&layer_of(machine, format, &group, &files, &wheels, HashMap::new(), 1)?);
        Ok(())
    };
    // One core is left to the step, which is what the build waits for.
    let workers = (machine.workers - 1).clamp(1, MOST_WORKERS);
    parallel::map(workers, &vec![(); workers], |()| std::iter::from_fn(next).try_for_each(pack)).map(drop)
}

/// The largest last.
fn large_packages(image: Assembly) -> Result<(Vec<(Group, Loose)>, Wheels)> {
    let unshipped = image.unshipped.as_ref().context("the image has no loose layers")?;
    let (merged, mut groups) = grouped(&image, unshipped)?;
    groups.retain(|group| group.is_one_package);
    groups.sort_by_key(|group| group.size);
    let with_files = |mut group: Group| {
        let files = merged.with_parents(&std::mem::take(&mut group.paths))?;
        Ok((group, files))
    };
    Ok((groups.into_iter().map(with_files).collect::<Result<_>>()?, unshipped.wheels.clone()))
}

/// glibc would keep what this thread has freed from the threads that run the steps.
fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called on any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}
