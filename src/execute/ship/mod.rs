//! Makes the image's layers from the loose ones of its steps: only the files that are left, grouped by what owns them.

mod ahead;
mod merge;
mod plan;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::File;

use anyhow::{Context, Result};

use super::assembly::{Assembly, cached_layer};
use super::head_start::{self, InstalledCopies};
use super::unshipped::{LooseStep, Unshipped, Wheels};
use crate::documents::sizes::{self, Sizes};
use crate::format::Format;
use crate::inputs::record::{Fetcher, Response};
use crate::machine::Machine;
use crate::oci::layer::{Fingerprint, Layer, Loose, Places, Streams};
use crate::packages::owners::Owners;
use crate::packages::python::members_of;
use crate::platform::parallel;
use crate::platform::store::{Digest, key};
use crate::report::progress::Task;
pub use ahead::pack_during;
use merge::Merged;
use plan::Group;

/// Each layer that is being written has a few chunks in memory for each of its workers.
const MOST_WORKERS: usize = 6;

key! {
    /// Nothing else counts, so the layer outlasts a change to any other package, step or base.
    struct Shipped: "shipped" => Layer { files: Digest, wheels: Vec<Digest> }
}

pub fn run(assembly: &mut Assembly, copies: &InstalledCopies) -> Result<()> {
    let store = assembly.machine.store;
    let unshipped = assembly.unshipped.take().context("the image has no loose layers")?;
    let (merged, groups) = grouped(assembly, &unshipped)?;
    // The largest first, so that no worker is left with one at the end.
    let mut by_size = Vec::from_iter(groups.iter().enumerate());
    by_size.sort_by_key(|(_, group)| Reverse(group.size));
    let workers = assembly.machine.workers.min(MOST_WORKERS);
    let mut layers = parallel::map(workers, &by_size, |(position, group)| {
        let files = merged.with_parents(&group.paths)?;
        let layer = layer_of(
            assembly.machine,
            assembly.format,
            group,
            &files,
            &unshipped.wheels,
            copies.take(&files),
            workers,
        )?;
        assembly.listeners.announce(&layer);
        Ok((*position, layer))
    })?;
    layers.sort_by_key(|(position, _)| *position);

    assembly.image = unshipped.base.as_ref().clone();
    for ((_, layer), group) in layers.into_iter().zip(&groups) {
        assembly.image.push(layer, &group.label);
    }
    sizes::keep_sizes(store, &assembly.image.layers, &sizes_of(&merged, &unshipped.steps))
}

fn grouped(assembly: &Assembly, unshipped: &Unshipped) -> Result<(Merged, Vec<Group>)> {
    let store = assembly.machine.store;
    let mut merged = Merged::default();
    for (number, step) in unshipped.steps.iter().enumerate() {
        let loose = Loose::read(store, &step.layer)?;
        let owners = Owners::of(store, &step.layer, &loose)?;
        merged.add(number, loose, owners.each(), &unshipped.tree_of_base);
    }
    merged.add_deletions(&unshipped.tree_of_base)?;

    // The last layer is still to come.
    let room = assembly.most_layers.map_or(usize::MAX, |most| most.saturating_sub(assembly.image.layers.len() + 1));
    let groups = plan::groups(&merged, &unshipped.steps, assembly.format, room);
    Ok((merged, groups))
}

fn sizes_of(merged: &Merged, steps: &[LooseStep]) -> Sizes {
    let mut sizes = Sizes::default();
    let mut counted = HashSet::new();
    for (path, origin) in &merged.origins {
        let item = &merged.files.items[path];
        // A file with several names is there once.
        let size = if item.inode.is_none_or(|inode| counted.insert(inode)) { item.entry.size() } else { 0 };
        *sizes.steps.entry(steps[origin.step].label.clone()).or_default() += size;
        if let Some(owner) = &origin.owner {
            *sizes.packages.entry(format!("{} {owner}", owner.ecosystem)).or_default() += size;
        }
    }
    sizes
}

fn layer_of(
    machine: &Machine,
    format: Format,
    group: &Group,
    files: &Loose,
    wheels: &Wheels,
    copies: HashMap<Fingerprint, File>,
    workers: usize,
) -> Result<Layer> {
    let store = machine.store;
    let wheels = wheels.of_owners(|owner| group.owners.contains(owner));
    let key = Shipped { files: files.digest()?, wheels: wheels.0.keys().copied().collect() };
    cached_layer(machine, format, &key, || {
        let _task = if group.size < format.own_layer_from {
            Task::silent()
        } else {
            Task::start(&format!("Writing {}", group.label), None)
        };
        let lost = wheels.responses().filter(|wheel| wheel.blob().is_some_and(|blob| !store.has(&blob)));
        Fetcher { machine, layers: &[] }.ahead(&Vec::from_iter(lost.cloned()))?;
        store.gather(files.holders().into_iter())?;
        let mut places = Places::new();
        for wheel in wheels.responses().filter_map(Response::blob) {
            places.extend(members_of(store, wheel)?);
        }
        places.retain(|content, _| content.size >= format.spliced_from);
        let inflated = head_start::inflated(store, &places, copies);
        files.compress(store, &Streams { places, inflated }, workers)
    })
}
