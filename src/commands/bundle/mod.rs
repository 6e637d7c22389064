//! Bundles: a tar with a lock and every input that it names.
//!
//! `bundle.json` comes first, then each blob as `blobs/SHA256`.

mod gather;
mod table;

use std::io::{self, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::locked::Locked;
use crate::execute;
use crate::frontend::lower;
use crate::machine::Machine;
use crate::oci::layer::{END_OF_ARCHIVE, Entry, Kind, decompress, padding};
use crate::platform::{files, parallel};
use crate::report::{Problem, progress::Task};
pub use gather::{Extent, inputs_of};
use table::VERSION;
pub use table::{Bundled, Table};

const TABLE: &str = "bundle.json";

/// Returns how many bytes of inputs it has.
pub fn write(machine: &Machine, locked: &Locked, path: &Path) -> Result<u64> {
    let store = machine.store;
    let table = inputs_of(machine, locked, Extent::Everything)?;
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
        let mut table: Table = serde_json::from_value(table)?;
        for blob in &table.blobs {
            let entry = entries.next().and_then(Result::ok).context("it is cut short")?;
            if !store.has(blob) {
                store.put_expected(entry, &blob.digest).context("a file in it is damaged")?;
            }
        }
        let layers_of_shards = std::mem::take(&mut table.shards);
        let bundled = table.open(store, &path.to_string_lossy())?;
        let Bundled::Whole(lock) = &bundled else { return Ok(bundled) };
        for stage in lock.with_stages() {
            for shards in
                execute::all_shards(machine, &lower::models(stage))?.iter().filter(|it| it.missing(machine) > 0)
            {
                shards.adopt(store, *layers_of_shards.get(&shards.key()).context("it lacks a layer of weights")?)?;
            }
        }
        anyhow::Ok(bundled)
    };
    read().with_context(|| format!("cannot use the bundle {}", path.display()))
}
