//! Bundles: a tar with a lock and every input that it names.
//!
//! `bundle.json` comes first, then each blob as `blobs/SHA256`.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::assemble::{self, keep_copied};
use crate::layer::{END_OF_ARCHIVE, Entry, Kind, Tree, decompress, padding};
use crate::lockfile::Lock;
use crate::machine::Machine;

use crate::source::{Files, Sources};
use crate::store::{Blob, Digest};
use crate::util::{Problem, files, parallel, progress::Task};
use crate::{apt, conda, image, model, python, record};

const VERSION: u32 = 1;
const TABLE: &str = "bundle.json";

#[derive(Default, Serialize, Deserialize)]
struct Table {
    version: u32,
    /// As an image embeds it.
    lock: String,
    sources: Vec<Files>,
    /// Of local files, each with the name of a single file.
    copies: Vec<(Files, String)>,
    blobs: Vec<Blob>,
    /// The layers of models' shards, by their keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shards: BTreeMap<Digest, Blob>,
}

/// Brings the inputs of `lock` and of its stages into the store, and lists them in `table`.
fn gather(machine: &Machine, lock: &mut Lock, folder: &Path, table: &mut Table) -> Result<()> {
    lock.stages_mut().try_for_each(|stage| gather(machine, stage, folder, table))?;
    let (store, blobs) = (machine.store, &mut table.blobs);
    for step in &mut lock.steps {
        blobs.extend(record::fetch_all(machine, &step.responses)?);
        if let Some(layer) = step.kept {
            if !assemble::has_kept(store, &layer) {
                let problem =
                    Problem::failed(format!("the step {} does not repeat, and its layer is not at hand", step.name));
                bail!(
                    problem.hint("make the bundle where the lock was made, or record anew with `mlimg lock --upgrade`")
                );
            }
            blobs.push(layer.blob);
        }
        for transfer in step.transfers() {
            blobs.extend(assemble::keep_pack(store, transfer, folder)?);
        }
    }
    let sources = Sources::fetch(machine, &lock.sources, folder, lock.format())?;
    let (mut layers, mut tree) = (Vec::new(), Tree::default());
    if let Some(digest) = lock.base.digest {
        let base = assemble::start(machine, lock, folder, &sources)?;
        (layers, tree) = (base.image.layers, base.tree);
        blobs.extend(image::blobs_of(&store.read(&digest)?)?.into_iter().chain(store.find(&digest)));
    }
    for plan in lock.base.bootstrap.iter().chain(&lock.apt).chain(lock.tools().filter_map(|(_, debs, _)| debs)) {
        apt::fetch(machine, plan, &layers, &tree)?;
        blobs.extend(plan.packages.iter().map(|deb| deb.blob()));
    }
    if let Some(plan) = &lock.conda {
        conda::fetch_all(machine, &plan.packages)?;
        blobs.extend(plan.packages.iter().map(conda::Pin::blob));
    }
    python::Fetcher::new(machine, &sources, folder).all(lock.pins())?;
    blobs.extend(lock.pins().filter(|pin| !pin.file.is_empty()).map(python::Pin::blob));
    assemble::fetch_weights(machine, lock)?;
    for shards in assemble::all_shards(machine, lock)? {
        blobs.push(*table.shards.entry(shards.key()).or_insert(shards.layer(machine)?.blob));
    }
    for pin in lock.models.values() {
        blobs.extend(model::fetch_small_files(machine, pin, lock.format())?);
    }
    let (format, mut copies) = (lock.format(), Vec::new());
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
    let sources: Vec<_> = sources.0.into_values().map(|(_, files)| files).collect();
    blobs.extend(sources.iter().chain(copies.iter().map(|(files, _)| files)).flat_map(|files| files.packs(store)));
    table.sources.extend(sources);
    table.copies.extend(copies);
    Ok(())
}

/// Returns how many bytes of inputs it has. `folder` is the lock's.
pub fn write(machine: &Machine, lock: &Lock, folder: &Path, path: &Path) -> Result<u64> {
    let (store, mut lock, mut table) = (machine.store, lock.clone(), Table { version: VERSION, ..Table::default() });
    lock.pin_local_files(folder)?;
    gather(machine, &mut lock, folder, &mut table)?;
    table.lock = lock.portable().to_toml()?;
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

/// Brings a bundle's inputs into the store, each checked by its hash, and returns its lock.
pub fn import(machine: &Machine, path: &Path) -> Result<Lock> {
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
        table
            .copies
            .into_iter()
            .try_for_each(|(files, name)| keep_copied(store, files.validated(store)?, &name).map(drop))?;
        let lock = Lock::parse(&path.to_string_lossy(), &table.lock)?;
        for stage in lock.with_stages() {
            for shards in assemble::all_shards(machine, stage)?.iter().filter(|shards| shards.missing(machine) > 0) {
                shards.adopt(store, *table.shards.get(&shards.key()).context("it lacks a layer of weights")?)?;
            }
        }
        anyhow::Ok(lock)
    };
    read().with_context(|| format!("cannot use the bundle {}", path.display()))
}
