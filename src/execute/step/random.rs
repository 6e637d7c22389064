//! The files that a step writes otherwise on each run. A lock has them as one run wrote them, in a small layer that
//! takes their place in every other.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::Result;

use super::differences::{Files, parent_of};
use crate::inputs::cut::carry;
use crate::inputs::transfer::entry_of;
use crate::oci::layer::{Entry, Kind, Layer, LayerWriter};
use crate::platform::store::Store;

/// The first entry of such a layer. No file can have this name.
const NAMES: &str = ".wh..wh.names";

/// For each folder in which runs make files of different names, the names that stay.
type Names = BTreeMap<String, BTreeSet<String>>;

/// The folders that all `runs` have, and in which they differ by names.
pub fn folders_with_varying_names(runs: &[&Files], differing: &BTreeSet<String>) -> BTreeSet<String> {
    let is_in_all = |path: &str| path.is_empty() || runs.iter().all(|run| run.has(path));
    let highest = |path: &String| {
        std::iter::successors(Some(path.as_str()), |path| Some(parent_of(path)))
            .find(|path| is_in_all(path))
            .map(str::to_owned)
    };
    differing.iter().filter(|path| !is_in_all(path)).filter_map(highest).collect()
}

/// The entries of `layer` at the `differing` paths. `runs` starts with its own files.
pub fn collect(store: &Store, layer: &Layer, runs: &[&Files], differing: &BTreeSet<String>) -> Result<Layer> {
    let own = &runs[0].0;
    let children = |folder: String| {
        let paths = own.keys().filter(|path| parent_of(path) == folder).cloned().collect();
        (folder, paths)
    };
    let names: Names = folders_with_varying_names(runs, differing).into_iter().map(children).collect();
    let names = serde_json::to_vec(&names)?;
    let mut writer = LayerWriter::new(store)?;
    writer.append(&Entry::new(NAMES, Kind::File { size: names.len() as u64 }, 0o644), names.as_slice())?;
    each_entry(store, layer, |path, entry, content| {
        // A link must come after its file.
        let target = own.get(path).and_then(|listed| listed.hard_link.as_ref());
        if differing.contains(path) || target.is_some_and(|target| differing.contains(target)) {
            writer.append(entry, content)?;
        }
        Ok(())
    })?;
    writer.finish()
}

/// `layer`, with the files of `random` in the place of its own.
pub fn apply(store: &Store, layer: &Layer, random: &Layer) -> Result<Layer> {
    let mut names = Names::new();
    let mut replaced = BTreeSet::new();
    each_entry(store, random, |path, _, content| {
        if path == NAMES {
            names = serde_json::from_reader(content)?;
        }
        replaced.insert(path.to_owned());
        Ok(())
    })?;
    let is_stray = |path: &str| {
        let mut upwards =
            std::iter::successors(Some(path), |path| Some(parent_of(path))).take_while(|path| !path.is_empty());
        upwards.any(|path| names.get(parent_of(path)).is_some_and(|names| !names.contains(path)))
    };
    let mut writer = LayerWriter::new(store)?;
    each_entry(store, layer, |path, entry, content| match replaced.contains(path) || is_stray(path) {
        true => Ok(()),
        false => writer.append(entry, content),
    })?;
    each_entry(
        store,
        random,
        |path, entry, content| if path == NAMES { Ok(()) } else { writer.append(entry, content) },
    )?;
    writer.finish()
}

/// Whether it is small, and has no key and none of the `private` texts.
pub fn may_be_carried(store: &Store, random: &Layer, private: &[String]) -> Result<bool> {
    let mut is_public = random.blob.size <= carry::LARGEST;
    if is_public {
        each_entry(store, random, |path, entry, content| {
            let mut bytes = entry.header();
            content.read_to_end(&mut bytes)?;
            is_public &= carry::is_public(path, &bytes, private);
            Ok(())
        })?;
    }
    Ok(is_public)
}

fn each_entry(
    store: &Store,
    layer: &Layer,
    mut visit: impl FnMut(&str, &Entry, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    layer.each_entry(store.open_blob(&layer.blob.digest)?, |content| match entry_of(content)? {
        Some(entry) => visit(&entry.path.to_string_lossy(), &entry, content),
        None => Ok(()),
    })
}
