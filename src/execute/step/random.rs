//! The files that a step writes otherwise on each run. A lock has them as one run wrote them, in a small layer that
//! takes their place in every other.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use super::differences::{Files, parent_of};
use crate::inputs::cut::carry;
use crate::oci::layer::{Entry, Fingerprint, Item, Kind, Layer, Loose, Place, Streams};
use crate::platform::store::Store;

/// One entry of such a layer. No file can have this name.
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
pub fn collect(store: &Store, layer: &Layer, runs: &[&Files], differing: &BTreeSet<String>) -> Result<Loose> {
    let own = &runs[0].0;
    let children = |folder: String| {
        let paths = own.keys().filter(|path| parent_of(path) == folder).cloned().collect();
        (folder, paths)
    };
    let names: Names = folders_with_varying_names(runs, differing).into_iter().map(children).collect();
    let names = serde_json::to_vec(&names)?;

    let mut random = Loose::read(store, layer)?;
    let differs = |item: &Item| differing.contains(&*item.entry.path.to_string_lossy());
    let inodes = BTreeSet::from_iter(random.items.values().filter(|item| differs(item)).filter_map(|item| item.inode));
    random.items.retain(|_, item| differs(item) || item.inode.is_some_and(|inode| inodes.contains(&inode)));
    let content = Fingerprint::of(names.as_slice(), |_| Ok(()))?;
    random.places.insert(content, Place::whole(store.put(names.as_slice())?));
    let entry = Entry::new(NAMES, Kind::File { size: content.size }, 0o644);
    random.add(Item { entry, content: Some(content), inode: None });
    Ok(random)
}

/// `layer`, with the files of `random` in the place of its own.
pub fn apply(store: &Store, layer: &Layer, mut random: Loose) -> Result<Layer> {
    let names = random.items.remove(Path::new(NAMES)).context("it is no layer of random files")?;
    let names: Names = serde_json::from_reader(random.open(store, &names)?)?;
    let is_stray = |path: &str| {
        let mut upwards =
            std::iter::successors(Some(path), |path| Some(parent_of(path))).take_while(|path| !path.is_empty());
        upwards.any(|path| names.get(parent_of(path)).is_some_and(|names| !names.contains(path)))
    };
    let mut all = Loose::read(store, layer)?;
    all.items.retain(|path, _| !is_stray(&path.to_string_lossy()));
    for mut item in random.items.into_values() {
        // Both may come from one layer.
        item.inode = item.inode.map(|(_, number)| (0, number));
        all.add(item);
    }
    all.places.extend(random.places);
    all.save(store)
}

/// As the file beside a lock, if that has at most `largest` bytes, no key and none of the `private` texts.
pub fn for_carrying(store: &Store, random: &Loose, largest: u64, private: &[String]) -> Result<Option<Layer>> {
    // Deflate shrinks nothing by more than this.
    if random.items.values().map(|item| item.entry.size()).sum::<u64>() > largest * 1032 {
        return Ok(None);
    }
    let layer = random.compress(store, &Streams::default(), 1)?;
    if layer.blob.size > largest {
        return Ok(None);
    }
    for item in random.items.values() {
        let mut bytes = item.entry.header();
        random.open(store, item)?.read_to_end(&mut bytes)?;
        if !carry::is_public(&item.entry.path.to_string_lossy(), &bytes, private) {
            return Ok(None);
        }
    }
    Ok(Some(layer))
}
