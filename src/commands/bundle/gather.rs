//! Brings the inputs of a build into the store, and lists them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};

use super::table::{BundledDockerfile, Table, VERSION};
use crate::commands::locked::{Locked, PinnedDockerfile};
use crate::documents::lockfile::dockerfile::DockerfileLock;
use crate::documents::lockfile::pins::{ImagePin, Pins};
use crate::documents::lockfile::{Lock, Masks};
use crate::execute::{self, Listeners};
use crate::format::Format;
use crate::frontend::dockerfile::{Flags, Source};
use crate::frontend::lower;
use crate::inputs::cut::served;
use crate::inputs::record::{self, Response};
use crate::machine::Machine;
use crate::oci::image::{self, Location};
use crate::oci::layer::{Layer, Tree};
use crate::packages::source::Sources;
use crate::packages::{apt, conda, model, python};
use crate::platform::files;
use crate::platform::store::{Blob, Digest};
use crate::report::Problem;

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Everything,
    /// What another machine cannot download by itself.
    OnlyHere,
}

pub fn inputs_of(machine: &Machine, locked: &Locked, extent: Extent) -> Result<Table> {
    let mut table = Table { version: VERSION, ..Table::default() };
    match locked {
        Locked::Dockerfile(pinned) => gather_dockerfile(machine, pinned, extent, &mut table)?,
        Locked::Whole(whole) => {
            let mut lock = whole.lock.clone();
            lock.pin_local_files(&whole.folder)?;
            gather(machine, &mut lock, &whole.folder, extent, &mut table)?;
            table.lock = lock.portable().to_toml()?;
        }
    }
    table.blobs = BTreeMap::from_iter(table.blobs.iter().map(|blob| (blob.digest, *blob))).into_values().collect();
    Ok(table)
}

fn gather_step(
    machine: &Machine,
    name: &str,
    responses: &[Response],
    kept: Option<Layer>,
    extent: Extent,
) -> Result<Vec<Blob>> {
    if extent == Extent::OnlyHere {
        let fleeting = responses.iter().filter(|response| !response.lasts()).filter_map(Response::blob);
        return Ok(fleeting.chain(kept.map(|layer| layer.blob)).filter(|blob| machine.store.has(blob)).collect());
    }
    if kept.is_some_and(|layer| !execute::has_kept(machine.store, &layer)) {
        let problem = Problem::failed(format!("the step {name} does not repeat, and its layer is not at hand"));
        bail!(problem.hint("make the bundle where the lock was made, or record anew with `mlimg lock --upgrade`"));
    }
    Ok(record::Fetcher { machine, layers: &[] }
        .all(responses)?
        .into_iter()
        .chain(kept.map(|layer| layer.blob))
        .collect())
}

/// `is_built` tells that `location` is the name of an image that was built on this machine.
fn gather_image(
    machine: &Machine,
    (location, is_built): (&Location, bool),
    digest: Digest,
    extent: Extent,
    table: &mut Table,
) -> Result<Vec<Layer>> {
    if let (Location::Name(_, reference), false, Extent::OnlyHere) = (location, is_built, extent) {
        table.images_elsewhere.push(reference.clone());
        return Ok(Vec::new());
    }
    let layers = machine.fetch(location, &digest)?.layers;
    table.blobs.extend(image::blobs_of(&machine.store.read(&digest)?)?.into_iter().chain(machine.store.find(&digest)));
    Ok(layers)
}

/// For a build that has no lock: one with the images and the sources that were found for it.
fn lock_of_what_is_pinned(pinned: &PinnedDockerfile) -> Result<DockerfileLock> {
    let mut pins = Pins::default();
    for stage in &pinned.evaluated.stages {
        let base = &stage.base;
        let images = base.pinned.iter();
        pins.images.extend(
            images.map(|(location, digest)| ImagePin::new(location.to_string(), base.platform, *digest, base.built)),
        );
        for source in stage.sources.values() {
            if let Source::Download(pin) = source {
                pins.sources.push((**pin).clone());
            }
        }
    }
    let mut lock = DockerfileLock::new("Dockerfile".into())?;
    lock.set(pinned.flags.as_build(&pinned.dockerfile.text, &pinned.folder, &lock.salt)?, pins, BTreeMap::new());
    Ok(lock)
}

/// Of the lock's builds, the bundle has the inputs of the one that is nearest to this command line.
fn gather_dockerfile(machine: &Machine, pinned: &PinnedDockerfile, extent: Extent, table: &mut Table) -> Result<()> {
    let PinnedDockerfile { dockerfile, flags, folder, .. } = pinned;
    let store = machine.store;
    let lock = &pinned.lock.clone().map_or_else(|| lock_of_what_is_pinned(pinned), Ok)?;
    if extent == Extent::OnlyHere {
        table.blobs.extend(lock.beside.carried.keys().filter_map(|digest| store.find(digest)));
    }
    let nearest = lock.nearest(&flags.as_build(&dockerfile.text, folder, &lock.salt)?);
    // A Job also builds what the lock has only from several other command lines.
    let pins = if extent == Extent::OnlyHere { lock.all_pins() } else { lock.pins_of(&Vec::from_iter(nearest)) };
    let pins = Masks::new(&flags.arguments, Some(&lock.salt)).reveal(pins)?;
    for step in &pins.steps {
        table.blobs.extend(gather_step(machine, &step.name, &served(&step.recorded), step.kept, extent)?);
        table.blobs.extend(step.random.map(|layer| layer.blob));
    }
    let mut evaluated = pinned.evaluated.clone();
    for stage in &evaluated.stages {
        if let Some((location, digest)) = &stage.base.pinned {
            let location = location.within(&files::folder_of(&dockerfile.path));
            gather_image(machine, (&location, stage.base.built), *digest, extent, table)?;
        }
        for source in stage.sources.values() {
            let Source::Download(pin) = source else { continue };
            let files = pin.clone().complete(machine, folder, Format::NEWEST)?;
            table.blobs.extend(files.packs(store));
            table.sources.push(files);
        }
    }
    let mut packs = Vec::new();
    for (_, transfer) in evaluated.local_transfers() {
        table.blobs.extend(execute::keep_pack(store, transfer, folder, Format::NEWEST)?);
        packs.extend(transfer.pack);
    }
    let mut flags = Flags { context: None, platform: Some(flags.platform()), ..flags.clone() };
    flags.folders.values_mut().for_each(|path| *path = ".".into());
    let name = dockerfile.path.file_name().unwrap_or_default().into();
    table.dockerfile = Some(BundledDockerfile {
        name,
        text: dockerfile.text.clone(),
        flags,
        packs,
        is_unlocked: pinned.lock.is_none(),
        proofs: lock.beside.proofs.clone(),
    });
    table.lock = lock.to_toml()?;
    Ok(())
}

/// Also for the stages of `lock`.
fn gather(machine: &Machine, lock: &mut Lock, folder: &Path, extent: Extent, table: &mut Table) -> Result<()> {
    lock.stages_mut().try_for_each(|stage| gather(machine, stage, folder, extent, table))?;
    let store = machine.store;
    let format = lock.format();
    for step in &mut lock.steps {
        table.blobs.extend(gather_step(machine, step.name.as_str(), &step.responses, step.kept, extent)?);
        for transfer in step.transfers() {
            table.blobs.extend(execute::keep_pack(store, transfer, folder, format)?);
        }
    }
    let sources = std::sync::Arc::new(Sources::fetch(machine, &lock.sources, folder, format)?);
    let mut layers = Vec::new();
    if let Some(digest) = lock.base.digest {
        let location = lock.base.image.as_ref().map_or(Location::Digest(digest), |location| location.within(folder));
        layers = gather_image(machine, (&location, lock.base.built), digest, extent, table)?;
    }
    let wheels = || lock.pins().filter(|pin| extent == Extent::Everything || pin.path.is_some());
    python::Fetcher::new(machine, sources.clone(), folder).all(wheels())?;
    table.blobs.extend(wheels().filter(|pin| !pin.file.is_empty()).map(python::Pin::blob));
    if extent == Extent::Everything {
        gather_other_downloads(machine, lock, &layers, table)?;
    }
    let mut copies = Vec::new();
    for copy in &mut lock.copies {
        let Some((files, tree)) = copy.local_files(folder, format)? else { continue };
        if *copy.tree.get_or_insert(tree) != tree {
            bail!(
                Problem::usage(format!("the files for {} are not the ones that were locked", copy.to))
                    .hint("run `mlimg lock` again")
            );
        }
        copies.push((files.keep(store)?, copy.file_name()));
    }
    let sources: Vec<_> = sources.0.values().map(|(_, files)| files.clone()).collect();
    table
        .blobs
        .extend(sources.iter().chain(copies.iter().map(|(files, _)| files)).flat_map(|files| files.packs(store)));
    table.sources.extend(sources);
    table.copies.extend(copies);
    Ok(())
}

/// `layers` are those of the base.
fn gather_other_downloads(machine: &Machine, lock: &Lock, layers: &[Layer], table: &mut Table) -> Result<()> {
    let blobs = &mut table.blobs;
    let tree = Tree::of(machine.store, layers, machine.workers)?;
    for plan in lock.base.bootstrap.iter().chain(&lock.apt).chain(lock.tools().filter_map(|(_, debs, _)| debs)) {
        apt::fetch(machine, plan, layers, &tree)?;
        blobs.extend(plan.packages.iter().map(|deb| deb.blob()));
    }
    if let Some(plan) = &lock.conda {
        conda::fetch_all(machine, &plan.packages)?;
        blobs.extend(plan.packages.iter().map(conda::Pin::blob));
    }
    let models = lower::models(lock);
    execute::fetch_weights(machine, &models, &Listeners::default())?;
    for shards in execute::all_shards(machine, &models)? {
        blobs.push(*table.shards.entry(shards.key()).or_insert(shards.layer(machine)?.blob));
    }
    for pin in lock.models.values() {
        blobs.extend(model::fetch_small_files(machine, pin, lock.format())?);
    }
    Ok(())
}
