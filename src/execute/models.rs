//! The layers of a `[model]`: those of its shards, and one with its folders, links and small files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::assembly::{Assembly, Listeners, cached_layer};
use crate::format::Format;
use crate::graph::operation::Model;
use crate::oci::layer::{Entry, Kind, Layer, LayerWriter, Shape, Tree};

use crate::machine::Machine;
use crate::packages::model::{self, Pin, Shards};

use crate::platform::parallel;
use crate::platform::store::{Digest, PARALLEL_TRANSFERS, key};
use crate::report::Problem;

key! {
    struct LayerOfSmallFiles<'a>: "model" => Layer { headers_and_contents: Vec<(Digest, &'a Content)> }
}

fn shards_of(machine: &Machine, model: &Model) -> Result<Vec<Shards>> {
    model.shards.iter().map(|files| Shards::new(machine, &model.pin, &Vec::from_iter(files))).collect()
}

/// Each layer of shards that these models have.
pub fn all_shards(machine: &Machine, models: &[Model]) -> Result<Vec<Shards>> {
    Ok(models.iter().map(|model| shards_of(machine, model)).collect::<Result<Vec<_>>>()?.concat())
}

/// How many bytes of them are still to be downloaded.
pub fn missing_weights(machine: &Machine, models: &[Model]) -> Result<u64> {
    let sizes = parallel::map(PARALLEL_TRANSFERS, &all_shards(machine, models)?, |shards| Ok(shards.missing(machine)))?;
    Ok(sizes.into_iter().fold(0, u64::saturating_add))
}

/// The listeners get each layer as soon as it is whole.
pub fn fetch_weights(machine: &Machine, models: &[Model], listeners: &Listeners) -> Result<()> {
    machine.store.require_room(missing_weights(machine, models)?, "downloading the weights")?;
    models.iter().try_for_each(|model| layers(machine, model, listeners).map(drop))
}

fn layers(machine: &Machine, model: &Model, listeners: &Listeners) -> Result<Vec<Layer>> {
    let layer = |shards: &Shards| shards.layer(machine).inspect(|layer| listeners.announce(layer));
    parallel::map(PARALLEL_TRANSFERS, &shards_of(machine, model)?, layer)
        .with_context(|| format!("cannot get the model {}", model.pin.repo))
}

#[derive(serde::Serialize)]
enum Content {
    Text(String),
    Stored(Digest),
    /// In a layer below. It is here for the folders that lead to it.
    Shard,
}

pub fn add(assembly: &mut Assembly, model: &Model, label: &str) -> Result<()> {
    let pin = &model.pin;
    let Assembly { machine, format, interpreter_top, .. } = *assembly;
    let listing = (pin.cache && format.lists_model_files).then(|| listing(pin));
    let entries = entries(&assembly.tree, format, pin, listing).with_context(|| format!("cannot add the {label}"))?;
    let hashes = entries.values().map(|(entry, content)| (Digest::of(entry.header()), content));
    let rest = cached_layer(machine, format, &LayerOfSmallFiles { headers_and_contents: hashes.collect() }, || {
        model::fetch_small_files(machine, pin, format)?;
        let mut writer = LayerWriter::new(machine.store)?;
        for (entry, content) in entries.values() {
            match content {
                Content::Text(text) => writer.append(entry, text.as_bytes())?,
                Content::Stored(digest) => writer.append(entry, machine.store.open_blob(digest)?)?,
                Content::Shard => {}
            }
        }
        writer.finish()
    })?;
    for (layer, files) in layers(machine, model, &assembly.listeners)?.into_iter().zip(&model.shards) {
        let names: Vec<_> = files.iter().map(|file| &file.path).collect();
        assembly.push(layer, &format!("{label}: {}", crate::text::some_of(&names, 1)))?;
    }
    assembly.push(rest, label)?;
    assembly.interpreter_top = interpreter_top;
    if pin.cache {
        assembly.image.set_variables(model.variables.clone());
    }
    Ok(())
}

/// Given a commit, the Hub's client asks for the list of its files unless the cache has that, even when it is offline.
/// It judges by the list whether the snapshot is whole, so it has only the files that were taken.
fn listing(pin: &Pin) -> String {
    // The client names a file in the cache by its SHA-256 where it has that, so git's own hash is not needed.
    let entry = |file: &model::File| {
        let (hash, size) = (file.sha256.hex(), file.size);
        (file.path.to_string(), json!({"size": size, "blob_id": hash, "lfs_sha256": hash, "lfs_size": size}))
    };
    json!({"format_version": 1, "files": serde_json::Map::from_iter(pin.files.iter().map(entry))}).to_string()
}

fn entries(
    tree: &Tree,
    format: Format,
    pin: &Pin,
    listing: Option<String>,
) -> Result<BTreeMap<PathBuf, (Entry, Content)>> {
    let mut all = Vec::new();
    if let Some(text) = listing {
        let path = format!("{}/trees/{}.json", pin.folder(), pin.commit);
        all.push((path, Kind::File { size: text.len() as u64 }, Content::Text(text)));
    }
    for file in &pin.files {
        let (path, kind) = (pin.path_of(file), Kind::File { size: file.size });
        if !file.is_shard(format) {
            all.push((path, kind, Content::Stored(file.sha256)));
            continue;
        }
        all.push((pin.place_of(file), kind, Content::Shard));
        if pin.cache {
            let up = "../".repeat(1 + file.path.as_str().split('/').count());
            let target = format!("{up}blobs/{}", file.sha256.hex());
            all.push((path, Kind::Symlink(target.into()), Content::Text(String::new())));
        }
    }
    // Loading by name asks for `main`, whatever the revision was.
    for name in pin.rev.iter().map(|rev| rev.as_str()).filter(|rev| *rev != pin.commit.as_str()).chain(["main"]) {
        let (commit, path) = (pin.commit.to_string(), format!("{}/refs/{name}", pin.folder()));
        all.extend(pin.cache.then_some((path, Kind::File { size: commit.len() as u64 }, Content::Text(commit))));
    }
    let mut entries = BTreeMap::new();
    for (path, kind, content) in all {
        if tree.get(&path).is_some_and(|node| node.shape == Shape::Folder) {
            bail!(Problem::usage(format!("the image has a folder at {path}")).hint("choose another `to`"));
        }
        let mode = if matches!(kind, Kind::Symlink(_)) { 0o777 } else { 0o644 };
        entries.insert(PathBuf::from(&path[1..]), (Entry::new(&path[1..], kind, mode), content));
    }
    if let Some(path) = entries.keys().find(|path| path.ancestors().skip(1).any(|up: &Path| entries.contains_key(up))) {
        bail!("/{} lies inside another of its files", path.display());
    }
    tree.add_parents(&mut entries, |folder| (folder, Content::Text(String::new())))?;
    Ok(entries)
}
