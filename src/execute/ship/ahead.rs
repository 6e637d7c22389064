//! Packs layers from the first run of a Dockerfile's steps, while the second proves them.
//!
//! A layer is remembered by its files, so the image takes one of these only if the proven run gave the very same.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use super::{MOST_WORKERS, grouped, layer_of};
use crate::execute::assembly::{Assembly, Listeners};
use crate::platform::parallel;

/// For as long as `work` takes, packs the large packages of `image` and announces their layers.
///
/// Other layers are left for later, as they may have index files that the lock will cut.
pub fn pack_during<T>(image: Assembly, listeners: &Listeners, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_over = &AtomicBool::new(false);
    let pack = move || {
        // A fault that matters is met again when the image is shipped.
        if let Err(error) = pack_large_packages(&image, listeners, is_over) {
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

fn pack_large_packages(image: &Assembly, listeners: &Listeners, is_over: &AtomicBool) -> Result<()> {
    let unshipped = image.unshipped.as_ref().context("the image has no loose layers")?;
    let (merged, mut groups) = grouped(image, unshipped)?;
    groups.retain(|group| group.is_one_package);
    groups.sort_by_key(|group| Reverse(group.size));
    // One core is left to the step, which is what the build waits for.
    let workers = (image.machine.workers - 1).clamp(1, MOST_WORKERS);
    parallel::map(workers, &groups, |group| {
        if !is_over.load(Ordering::Relaxed) {
            let files = merged.with_parents(&group.paths)?;
            listeners.announce(&layer_of(image, group, &files, &unshipped.wheels, HashMap::new(), 1)?);
        }
        Ok(())
    })?;
    Ok(())
}
