//! Bundles: a tar with a lock and every input that it names.
//!
//! `bundle.json` comes first, then each blob as `blobs/SHA256`.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::locked::{Locked, PinnedDockerfile, WholeLock};
use crate::documents::lockfile::Lock;
use crate::documents::lockfile::dockerfile::DockerfileLock;
use crate::documents::lockfile::{AnyLock, Masks, Proven};
use crate::execute::{self, Listeners, keep_copied};
use crate::format::Format;
use crate::frontend::dockerfile::{Asking, Dockerfile, Flags, Pinner, Source};
use crate::frontend::lower;
use crate::inputs::cut::served;
use crate::inputs::record::Response;
use crate::machine::Machine;
use crate::oci::image::Location;
use crate::oci::layer::Layer;
use crate::oci::layer::{END_OF_ARCHIVE, Entry, Kind, Tree, decompress, padding};

use crate::inputs::record;
use crate::oci::image;
use crate::packages::source::{Files, Sources};
use crate::packages::{apt, conda, model, python};
use crate::platform::store::{Blob, Digest};
use crate::platform::{files, parallel};
use crate::report::{Problem, progress::Task};

const VERSION: u32 = 1;
const TABLE: &str = "bundle.json";

#[derive(Default, Serialize, Deserialize)]
struct Table {
    version: u32,
    /// With no path of the machine that it was made on.
    lock: String,
    sources: Vec<Files>,
    /// Of local files, each with the name of a single file.
    copies: Vec<(Files, String)>,
    blobs: Vec<Blob>,
    /// The layers of models' shards, by their keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shards: BTreeMap<Digest, Blob>,
    /// If the lock is a Dockerfile's.
    #[serde(skip_serializing_if = "Option::is_none")]
    dockerfile: Option<BundledDockerfile>,
}

#[derive(Serialize, Deserialize)]
pub struct BundledDockerfile {
    name: PathBuf,
    text: String,
    flags: Flags,
    /// The hashes of what it takes from its context, in order.
    packs: Vec<Digest>,
    /// By their names beside the lock.
    proofs: BTreeMap<String, Proven>,
}

/// What a bundle says to build.
pub enum Bundled {
    Whole(Box<Lock>),
    Dockerfile(Box<(BundledDockerfile, DockerfileLock)>),
}

fn gather_step(machine: &Machine, name: &str, responses: &[Response], kept: Option<Layer>) -> Result<Vec<Blob>> {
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

fn gather_image(machine: &Machine, location: &Location, digest: Digest, blobs: &mut Vec<Blob>) -> Result<Vec<Layer>> {
    let layers = machine.fetch(location, &digest)?.layers;
    blobs.extend(image::blobs_of(&machine.store.read(&digest)?)?.into_iter().chain(machine.store.find(&digest)));
    Ok(layers)
}

/// Of the lock's builds, the bundle has the inputs of the one that is nearest to this command line.
fn gather_dockerfile(machine: &Machine, pinned: &PinnedDockerfile, table: &mut Table) -> Result<()> {
    let PinnedDockerfile { dockerfile, flags, folder, .. } = pinned;
    let store = machine.store;
    let lock = pinned.lock.as_ref().context("a bundle needs a lock")?;
    let nearest = lock.nearest(&flags.as_build(&dockerfile.text, folder, &lock.salt)?);
    let pins = Masks::new(&flags.arguments, Some(&lock.salt)).reveal(lock.pins_of(&Vec::from_iter(nearest)))?;
    for step in &pins.steps {
        table.blobs.extend(gather_step(machine, &step.name, &served(&step.recorded), step.kept)?);
        table.blobs.extend(step.random.map(|layer| layer.blob));
    }
    let mut evaluated = pinned.evaluated.clone();
    for stage in &evaluated.stages {
        if let Some((location, digest)) = &stage.base.pinned {
            gather_image(machine, &location.within(&files::folder_of(&dockerfile.path)), *digest, &mut table.blobs)?;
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
        proofs: lock.beside.proofs.clone(),
    });
    table.lock = lock.to_toml()?;
    Ok(())
}

impl Bundled {
    /// `given` are the flags of the command, which cannot change what a bundle builds.
    pub fn into_locked(self, machine: &Machine, given: &Flags) -> Result<Locked> {
        if *given != (Flags { secrets: given.secrets.clone(), ..Flags::default() }) {
            bail!(
                Problem::usage("a bundle has the flags that it was made with")
                    .hint("name its Dockerfile too, or leave those out")
            );
        }
        let folder = PathBuf::from(".");
        let (BundledDockerfile { name, text, flags, packs, proofs }, mut lock) = match self {
            Self::Whole(lock) => {
                return Ok(WholeLock { lock: *lock, folder, secret_variables: Default::default() }.into());
            }
            Self::Dockerfile(both) => *both,
        };
        lock.beside.proofs = proofs;
        let dockerfile = Dockerfile { path: name, text, ignore: None };
        let known = lock.pins_for(&flags.as_build(&dockerfile.text, &folder, &lock.salt)?);
        let known = Masks::new(&flags.arguments, Some(&lock.salt)).reveal(known)?;
        let pinner = Pinner {
            machine,
            dockerfile: &dockerfile,
            folder: &folder,
            known: &known,
            asking: Asking::Never,
            format: Format::NEWEST,
        };
        let mut evaluated = pinner.pin(&flags)?.evaluated;
        let mut packs = packs.into_iter();
        for (_, transfer) in evaluated.local_transfers() {
            // With no path, it can read no file of this machine.
            *transfer = transfer.without_local_paths();
            transfer.pack = Some(packs.next().context("the bundle lacks files of the context")?);
        }
        Ok(PinnedDockerfile { dockerfile, flags, evaluated, folder, lock: Some(lock), steps: known.steps }.into())
    }
}

/// Brings the inputs of `lock` and of its stages into the store, and lists them in `table`.
fn gather(machine: &Machine, lock: &mut Lock, folder: &Path, table: &mut Table) -> Result<()> {
    lock.stages_mut().try_for_each(|stage| gather(machine, stage, folder, table))?;
    let store = machine.store;
    let format = lock.format();
    let blobs = &mut table.blobs;
    for step in &mut lock.steps {
        blobs.extend(gather_step(machine, step.name.as_str(), &step.responses, step.kept)?);
        for transfer in step.transfers() {
            blobs.extend(execute::keep_pack(store, transfer, folder, format)?);
        }
    }
    let sources = std::sync::Arc::new(Sources::fetch(machine, &lock.sources, folder, format)?);
    let mut layers = Vec::new();
    if let Some(digest) = lock.base.digest {
        let location = lock.base.image.as_ref().map_or(Location::Digest(digest), |location| location.within(folder));
        layers = gather_image(machine, &location, digest, blobs)?;
    }
    let tree = Tree::of(store, &layers, machine.workers)?;
    for plan in lock.base.bootstrap.iter().chain(&lock.apt).chain(lock.tools().filter_map(|(_, debs, _)| debs)) {
        apt::fetch(machine, plan, &layers, &tree)?;
        blobs.extend(plan.packages.iter().map(|deb| deb.blob()));
    }
    if let Some(plan) = &lock.conda {
        conda::fetch_all(machine, &plan.packages)?;
        blobs.extend(plan.packages.iter().map(conda::Pin::blob));
    }
    python::Fetcher::new(machine, sources.clone(), folder).all(lock.pins())?;
    blobs.extend(lock.pins().filter(|pin| !pin.file.is_empty()).map(python::Pin::blob));
    let models = lower::models(lock);
    execute::fetch_weights(machine, &models, &Listeners::default())?;
    for shards in execute::all_shards(machine, &models)? {
        blobs.push(*table.shards.entry(shards.key()).or_insert(shards.layer(machine)?.blob));
    }
    for pin in lock.models.values() {
        blobs.extend(model::fetch_small_files(machine, pin, lock.format())?);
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
    blobs.extend(sources.iter().chain(copies.iter().map(|(files, _)| files)).flat_map(|files| files.packs(store)));
    table.sources.extend(sources);
    table.copies.extend(copies);
    Ok(())
}

/// Returns how many bytes of inputs it has.
pub fn write(machine: &Machine, locked: &Locked, path: &Path) -> Result<u64> {
    let store = machine.store;
    let mut table = Table { version: VERSION, ..Table::default() };
    match locked {
        Locked::Dockerfile(pinned) => gather_dockerfile(machine, pinned, &mut table)?,
        Locked::Whole(whole) => {
            let mut lock = whole.lock.clone();
            lock.pin_local_files(&whole.folder)?;
            gather(machine, &mut lock, &whole.folder, &mut table)?;
            table.lock = lock.portable().to_toml()?;
        }
    }
    table.blobs = BTreeMap::from_iter(table.blobs.iter().map(|blob| (blob.digest, *blob))).into_values().collect();
    let size = table.blobs.iter().map(|blob| blob.size).sum();
    parallel::map(machine.workers, &table.blobs, |blob| store.checked_path(&blob.digest))?;
    let (json, task) = (serde_json::to_vec(&table)?, Task::start(&format!("Writing {}", path.display()), Some(size)));
    files::write_atomically(path, |file| {
        let mut add = |name: &str, size: u64, content: &mut dyn io::Read| {
            file.write_all(&Entry::new(name, Kind::File { size }, 0o644).header())?;
            io::copy(content, file)?;
            file.write_all(padding(size))
        };
        add(TABLE, json.len() as u64, &mut json.as_slice())?;
        for blob in &table.blobs {
            add(&format!("blobs/{}", blob.digest.hex()), blob.size, &mut task.watch(store.open_blob(&blob.digest)?))?;
        }
        Ok(file.write_all(&END_OF_ARCHIVE)?)
    })?;
    Ok(size)
}

/// Brings a bundle's inputs into the store, each checked by its hash.
pub fn import(machine: &Machine, path: &Path) -> Result<Bundled> {
    let store = machine.store;
    let file = fs_err::File::open(path).map_err(|error| Problem::usage(error.to_string()))?;
    let task = Task::start(&format!("Reading {}", path.display()), Some(file.metadata()?.len()));
    let read = || {
        let mut archive = tar::Archive::new(decompress(task.watch(file))?);
        let mut entries = archive.entries()?;
        let first = entries.next().and_then(Result::ok).filter(|entry| *entry.path_bytes() == *TABLE.as_bytes());
        let table: serde_json::Value = serde_json::from_reader(BufReader::new(first.context("it is not a bundle")?))?;
        if table["version"] != VERSION {
            bail!(
                Problem::usage(format!("it has version {}, and this mlimg knows {VERSION}", table["version"]))
                    .hint("use a newer mlimg")
            );
        }
        let table: Table = serde_json::from_value(table)?;
        for blob in &table.blobs {
            let entry = entries.next().and_then(Result::ok).context("it is cut short")?;
            if !store.has(blob) {
                store.put_expected(entry, &blob.digest).context("a file in it is damaged")?;
            }
        }
        table.sources.into_iter().try_for_each(|files| files.validated(store)?.keep(store).map(drop))?;
        table.copies.into_iter().try_for_each(|(files, name)| keep_copied(store, files.validated(store)?, &name))?;
        let lock = match AnyLock::parse(&path.to_string_lossy(), &table.lock)? {
            AnyLock::Whole(lock) => lock,
            AnyLock::Pins(lock) => {
                return Ok(Bundled::Dockerfile((table.dockerfile.context("it lacks its Dockerfile")?, *lock).into()));
            }
        };
        for stage in lock.with_stages() {
            for shards in
                execute::all_shards(machine, &lower::models(stage))?.iter().filter(|it| it.missing(machine) > 0)
            {
                shards.adopt(store, *table.shards.get(&shards.key()).context("it lacks a layer of weights")?)?;
            }
        }
        anyhow::Ok(Bundled::Whole(lock))
    };
    read().with_context(|| format!("cannot use the bundle {}", path.display()))
}
