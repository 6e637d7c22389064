//! A layer that is not packed yet. Its blob is an index of its files, and their contents stay where they are: in a
//! wheel, in a download, or in a pack. So making one takes little more than hashing its files.

mod index;
mod pack;
mod place;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::listing::{self, Listed, Shape};
use super::{Compression, END_OF_ARCHIVE, Entry, Inflated, Kind, Layer, LayerWriter, entry_of, padding};
use crate::platform::store::{Blob, Digest, Hasher, Store, key};
pub use pack::{FinishedPack, Pack};
pub use place::{Coding, Fingerprint, Place, Places};

/// The level at which an index and its places are stored. The index's bytes are in a lock's proofs.
const ZSTD_LEVEL: i32 = 1;

key! {
    struct ContentsOf: "contents" => Contents { index: Digest }
}

/// Where one store has the contents of an index. Another may have them elsewhere.
#[derive(Serialize, Deserialize)]
struct Contents {
    /// A list of [`StoredPlace`], with one for each file that has a content.
    places: Blob,
    holders: Vec<Blob>,
}

/// The position of its holder, its offset, its length and its coding.
type StoredPlace = (usize, u64, u64, Coding);

/// The same for the names of one file, and only for those.
pub type Inode = (u64, u64);

#[derive(Clone)]
pub struct Item {
    /// It is never a hard link.
    pub entry: Entry,
    /// An empty file has none.
    pub content: Option<Fingerprint>,
    /// Only a file can have one.
    pub inode: Option<Inode>,
}

#[derive(Clone, Default)]
pub struct Loose {
    pub items: BTreeMap<PathBuf, Item>,
    pub places: Places,
}

/// The deflate streams that a layer may take over.
#[derive(Default)]
pub struct Streams {
    pub places: Places,
    /// For some of those. It saves time, and changes no byte.
    pub inflated: HashMap<Fingerprint, Inflated>,
}

impl Item {
    pub fn without_content(entry: Entry) -> Self {
        Self { entry, content: None, inode: None }
    }
}

/// Whether the store has all the contents of the loose `layer`, or can get them.
pub(super) fn has_contents(store: &Store, layer: &Layer) -> bool {
    contents_of(store, layer).is_ok()
}

fn contents_of(store: &Store, layer: &Layer) -> Result<Contents> {
    let is_whole = |contents: &Contents| contents.holders.iter().chain([&contents.places]).all(|blob| store.has(blob));
    let found = store.look_up(&ContentsOf { index: layer.blob.digest }, is_whole)?;
    found.with_context(|| format!("the store has lost the files of the layer {}", layer.blob.digest))
}

impl Loose {
    pub fn add(&mut self, item: Item) {
        self.items.insert(item.entry.path.clone(), item);
    }

    /// The blobs that the layer with this `index` needs beside that, as far as this store knows.
    pub fn parts_of(store: &Store, index: Digest) -> Vec<Blob> {
        let contents = store.recall(&ContentsOf { index });
        contents.into_iter().flat_map(|contents| contents.holders.into_iter().chain([contents.places])).collect()
    }

    /// `layer` may be packed too, and is then read whole.
    pub fn read(store: &Store, layer: &Layer) -> Result<Self> {
        if !layer.is_loose() {
            return Self::of_packed(store, layer);
        }
        let mut loose = Self::of_index(store.open_blob(&layer.blob.digest)?, layer.blob.digest)?;
        let Contents { places, holders } = contents_of(store, layer)?;
        let places: Vec<StoredPlace> = serde_json::from_slice(&zstd::decode_all(store.open_blob(&places.digest)?)?)?;
        let contents = loose.items.values().filter_map(|item| item.content);
        for (content, (holder, offset, length, coding)) in contents.zip(places) {
            let holder = *holders.get(holder).context("a file's place names no blob")?;
            loose.places.insert(content, Place { holder, offset, length, coding });
        }
        Ok(loose)
    }

    fn of_packed(store: &Store, layer: &Layer) -> Result<Self> {
        let file = store.temporary_file()?;
        let mut pack = Pack::create(file.path())?;
        let mut loose = Self::default();
        layer.each_entry(store.open_blob(&layer.blob.digest)?, |inner| {
            let Some(entry) = entry_of(inner)? else { return Ok(()) };
            let content = (entry.size() > 0).then(|| pack.add(inner, entry.size())).transpose()?;
            loose.add_from_tar(entry, content, layer.blob.digest)
        })?;
        loose.places = pack.finish()?.adopt(store)?;
        Ok(loose)
    }

    /// `source` tells its inodes from those of any other tar.
    fn add_from_tar(&mut self, entry: Entry, content: Option<Fingerprint>, source: Digest) -> Result<()> {
        let source = u64::from_le_bytes(source.bytes().as_chunks().0[0]);
        let item = match &entry.kind {
            Kind::HardLink(first) => {
                let mut item = self.items.get(first).context("a hard link leads to nothing")?.clone();
                item.entry.path = entry.path;
                item
            }
            Kind::File { .. } => Item { entry, content, inode: Some((source, self.items.len() as u64)) },
            _ => Item::without_content(entry),
        };
        self.add(item);
        Ok(())
    }

    /// The layer that it would be saved as. Only its index is in the store then.
    pub fn as_layer(&self, store: &Store) -> Result<Layer> {
        let mut encoder = zstd::Encoder::new(store.writer()?, ZSTD_LEVEL)?;
        self.write_index(&mut encoder)?;
        let blob = encoder.finish()?.commit()?;
        Ok(Layer { blob, diff_id: blob.digest, compression: Compression::Loose, is_own: true })
    }

    pub fn save(&self, store: &Store) -> Result<Layer> {
        let layer = self.as_layer(store)?;
        self.save_places(store, &layer).map(|()| layer)
    }

    /// `layer` is what [`Self::as_layer`] gave.
    pub fn save_places(&self, store: &Store, layer: &Layer) -> Result<()> {
        let holders = self.holders();
        let mut places: Vec<StoredPlace> = Vec::new();
        for content in self.items.values().filter_map(|item| item.content) {
            let Place { holder, offset, length, coding } = *self.place_of(&content)?;
            places.push((holders.partition_point(|other| other.digest < holder.digest), offset, length, coding));
        }
        let places = store.put(zstd::encode_all(serde_json::to_vec(&places)?.as_slice(), ZSTD_LEVEL)?.as_slice())?;
        store.keep(&ContentsOf { index: layer.blob.digest }, Contents { places, holders }).map(drop)
    }

    /// The blobs that have its contents, in the order of their digests.
    pub fn holders(&self) -> Vec<Blob> {
        let places = self.items.values().filter_map(|item| self.places.get(&item.content?));
        BTreeMap::from_iter(places.map(|place| (place.holder.digest, place.holder))).into_values().collect()
    }

    /// Of all that its tar would have.
    pub fn digest(&self) -> Result<Digest> {
        let mut hasher = Hasher::default();
        self.write_index(&mut hasher).map(|()| hasher.finish())
    }

    /// With only those of its items whose paths are `wanted`.
    pub fn only(&self, wanted: &BTreeSet<PathBuf>) -> Self {
        let mut part = Self::default();
        for item in wanted.iter().filter_map(|path| self.items.get(path)) {
            part.places.extend(item.content.and_then(|content| Some((content, *self.places.get(&content)?))));
            part.add(item.clone());
        }
        part
    }

    fn place_of(&self, content: &Fingerprint) -> Result<&Place> {
        self.places.get(content).with_context(|| format!("the content {} has no place", content.sha256))
    }

    pub fn open(&self, store: &Store, item: &Item) -> Result<Box<dyn Read>> {
        match &item.content {
            Some(content) => self.place_of(content)?.open(store, *content),
            None => Ok(Box::new(io::empty())),
        }
    }

    /// Each item with its entry in a tar, in which all but the first name of a file are hard links.
    fn in_tar(&self) -> impl Iterator<Item = (Entry, &Item)> {
        let mut first_names = HashMap::<Inode, &Path>::new();
        self.items.iter().map(move |(path, item)| {
            let first = item.inode.map_or(path.as_path(), |inode| *first_names.entry(inode).or_insert(path));
            let kind = if first == path { item.entry.kind.clone() } else { Kind::HardLink(first.to_owned()) };
            (Entry { kind, ..item.entry.clone() }, item)
        })
    }

    pub fn write_tar(&self, store: &Store, output: &mut impl Write) -> Result<()> {
        for (entry, item) in self.in_tar() {
            output.write_all(&entry.header())?;
            if entry.size() > 0 {
                io::copy(&mut self.open(store, item)?, output)?;
                output.write_all(padding(entry.size()))?;
            }
        }
        Ok(output.write_all(&END_OF_ARCHIVE)?)
    }

    /// As a gzip layer. A content that has a deflate stream among `streams` is not compressed again.
    pub fn compress(&self, store: &Store, streams: &Streams, workers: usize) -> Result<Layer> {
        let mut writer = LayerWriter::on_cores(store, workers)?;
        for (entry, item) in self.in_tar() {
            let Some(content) = item.content.filter(|_| entry.size() > 0) else {
                writer.append(&entry, io::empty())?;
                continue;
            };
            let Some(place) = streams.places.get(&content).filter(|place| place.coding == Coding::Deflate) else {
                writer.append(&entry, self.open(store, item)?)?;
                continue;
            };
            match streams.inflated.get(&content) {
                Some(inflated) => writer.append_inflated(&entry, place.open_raw(store)?, inflated, content.crc)?,
                None => _ = writer.append_deflated(&entry, place.open_raw(store)?, content.crc)?,
            }
        }
        let layer = writer.finish()?;
        listing::note_listing(store, &layer, self.listing(store)?).map(|()| layer)
    }

    pub(super) fn listing(&self, store: &Store) -> Result<Vec<Listed>> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let listed = |(entry, item): (Entry, &Item)| {
            Ok(match &entry.kind {
                Kind::Folder => Listed::of(&entry, Shape::Folder),
                Kind::Fifo => Listed::of(&entry, Shape::Fifo),
                Kind::Symlink(target) => Listed::of(&entry, Shape::Symlink(text(target))),
                Kind::HardLink(first) => Listed { hard_link: Some(text(first)), ..Listed::of(&entry, Shape::Other) },
                Kind::File { .. } if Listed::needs_content(&entry) => {
                    Listed::of_content(store, &entry, self.open(store, item)?)?
                }
                Kind::File { .. } => Listed::of_file(&entry, item.content.map_or(0, |content| content.crc)),
            })
        };
        self.in_tar().map(listed).collect()
    }
}
