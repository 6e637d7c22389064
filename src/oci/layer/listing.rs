//! What one layer holds, read once and remembered by its digest.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::{Entry, Layer, Loose, TarEntry};
use crate::platform::store::key;
use crate::platform::store::{Digest, Store};
use crate::report::progress::Task;
use crate::text::licence;

/// The files that mlimg reads from a base. Their content is kept, so it need not be unpacked.
const KEPT: &[&str] = &[
    "etc/apt/",
    "etc/group",
    "etc/gshadow",
    "etc/os-release",
    "etc/passwd",
    "etc/pip/",
    "etc/shadow",
    "etc/skel/",
    "lib/apk/db/installed",
    "usr/lib/apk/db/installed",
    "usr/lib/os-release",
    "usr/share/mlimg/lock.toml",
    "var/lib/dpkg/status",
];

/// No licence is looked for in a larger file.
const LARGEST_DESCRIPTION: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    Folder,
    File {
        size: u64,
        crc: u32,
        /// Where the store has the content, for the few files that mlimg reads.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        kept: Option<Digest>,
        /// Those that it states, if it describes a package.
        #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
        licences: Box<[String]>,
    },
    Symlink(String),
    Fifo,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub path: String,
    pub shape: Shape,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u64,
    /// The earlier entry whose shape this one shares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hard_link: Option<String>,
}

impl Listed {
    pub fn of(entry: &Entry, shape: Shape) -> Self {
        let Entry { path, mode, uid, gid, mtime, .. } = entry;
        let path = clean_path(path).unwrap_or_default().to_string_lossy().into();
        Self { path, shape, mode: *mode, uid: *uid, gid: *gid, mtime: *mtime, hard_link: None }
    }

    /// Unless it [needs its content](Self::needs_content).
    pub fn of_file(entry: &Entry, crc: u32) -> Self {
        Self::of(entry, Shape::File { size: entry.size(), crc, kept: None, licences: Box::default() })
    }

    pub fn needs_content(entry: &Entry) -> bool {
        let path = entry.path.to_string_lossy();
        is_kept(&path) || licence::reader(&path).is_some()
    }

    pub fn of_content(store: &Store, entry: &Entry, content: impl Read) -> Result<Self> {
        let shape = file(store, &entry.path.to_string_lossy(), entry.size(), content, &mut [0; 1 << 15])?;
        Ok(Self::of(entry, shape))
    }
}

fn is_kept(path: &str) -> bool {
    KEPT.iter().any(|prefix| path.starts_with(prefix))
}

fn file(store: &Store, path: &str, size: u64, mut content: impl Read, buffer: &mut [u8]) -> Result<Shape> {
    let kept = is_kept(path).then(|| store.put(&mut content)).transpose()?.map(|blob| blob.digest);
    let mut content: Box<dyn Read> = match &kept {
        Some(digest) => Box::new(store.open_blob(digest)?),
        None => Box::new(content),
    };
    let reader = licence::reader(path).filter(|_| size <= LARGEST_DESCRIPTION);
    let (mut crc, mut description) = (crc32fast::Hasher::new(), Vec::new());
    while let count @ 1.. = content.read(buffer)? {
        crc.update(&buffer[..count]);
        description.extend_from_slice(if reader.is_some() { &buffer[..count] } else { &[] });
    }
    let licences = reader.map(|read| read(&String::from_utf8_lossy(&description))).unwrap_or_default();
    Ok(Shape::File { size, crc: crc.finalize(), kept, licences: licences.into() })
}

pub enum Whiteout {
    /// Deletes this path.
    Path(PathBuf),
    /// Hides all that the layers below have in this folder.
    Opaque(PathBuf),
}

pub fn whiteout(path: &Path) -> Option<Whiteout> {
    Some(match path.file_name()?.as_bytes().strip_prefix(b".wh.")? {
        b".wh..opq" => Whiteout::Opaque(path.parent()?.to_owned()),
        name => Whiteout::Path(path.with_file_name(OsStr::from_bytes(name))),
    })
}

/// An archive's path made relative and plain. One that climbs is refused.
pub fn clean_path(path: &Path) -> Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        bail!("the entry {} points outside its archive", path.display());
    }
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

key! {
    struct ListingOf: "listing" => Vec<Listed> {
        layer: Digest,
        kept: &'static [&'static str],
        largest_description: u64,
        edition: &'static str,
    }
}

fn key(layer: &Layer) -> ListingOf {
    ListingOf { layer: layer.blob.digest, kept: KEPT, largest_description: LARGEST_DESCRIPTION, edition: "with times" }
}

/// For whoever has written `layer`, and knows what it holds without reading it.
pub fn note_listing(store: &Store, layer: &Layer, listing: Vec<Listed>) -> Result<()> {
    store.memoize(&key(layer), |_| true, || Ok(listing)).map(drop)
}

/// Visits the entries that a listing has, in its order, each with its path.
pub fn each_listed(
    layer: &Layer,
    content: impl Read,
    mut visit: impl FnMut(String, &mut TarEntry) -> Result<()>,
) -> Result<()> {
    layer.each_entry(content, |entry| {
        let path = clean_path(&entry.path()?)?.to_string_lossy().into_owned();
        if path.is_empty() || entry.header().entry_type().is_pax_global_extensions() {
            Ok(())
        } else {
            visit(path, entry)
        }
    })
}

pub fn list(store: &Store, layer: &Layer) -> Result<Vec<Listed>> {
    let is_whole = |listing: &Vec<Listed>| {
        listing.iter().all(|listed| match listed.shape {
            Shape::File { kept: Some(digest), .. } => store.find(&digest).is_some(),
            _ => true,
        })
    };
    let digest = layer.blob.digest;
    store
        .memoize(&key(layer), is_whole, || read(store, layer))
        .with_context(|| format!("cannot read the layer {digest}"))
}

/// Visits the content that each of the real `paths` has in the topmost layer with it. Only those layers are read.
pub fn read_files(
    store: &Store,
    layers: &[Layer],
    mut paths: BTreeSet<String>,
    mut visit: impl FnMut(&str, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    for layer in layers.iter().rev() {
        if paths.is_empty() {
            break;
        }
        if layer.is_loose() {
            let loose = Loose::read(store, layer)?;
            for (path, item) in &loose.items {
                if let Some(path) = paths.take(&*path.to_string_lossy()) {
                    visit(&path, &mut loose.open(store, item)?)?;
                }
            }
            continue;
        }
        let mut here = std::collections::BTreeMap::new();
        for listed in list(store, layer)?.into_iter().filter(|listed| paths.remove(&listed.path)) {
            here.insert(listed.hard_link.unwrap_or(listed.path.clone()), listed.path);
        }
        if !here.is_empty() {
            layer.each_entry(store.open_blob(&layer.blob.digest)?, |entry| {
                here.get(&*clean_path(&entry.path()?)?.to_string_lossy()).map_or(Ok(()), |path| visit(path, entry))
            })?;
        }
    }
    Ok(())
}

fn read(store: &Store, layer: &Layer) -> Result<Vec<Listed>> {
    if layer.is_loose() {
        return Loose::read(store, layer)?.listing(store);
    }
    let task = Task::start(&format!("Reading layer {}", layer.blob.digest.short()), Some(layer.blob.size));

    let (mut listing, mut buffer) = (Vec::new(), vec![0; 1 << 17]);
    let text = |path: &Path| clean_path(path).map(|path| path.to_string_lossy().into_owned());
    each_listed(layer, task.watch(store.open_blob(&layer.blob.digest)?), |path, entry| {
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let kind = entry.header().entry_type();
        let shape = match kind {
            EntryType::Directory => Shape::Folder,
            EntryType::Symlink => Shape::Symlink(target.to_string_lossy().into_owned()),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                file(store, &path, entry.size(), &mut *entry, &mut buffer)?
            }
            EntryType::Fifo => Shape::Fifo,
            _ => Shape::Other,
        };
        let header = entry.header();
        listing.push(Listed {
            path,
            shape,
            mode: header.mode()? & 0o7777,
            uid: header.uid().unwrap_or(0).try_into()?,
            gid: header.gid().unwrap_or(0).try_into()?,
            mtime: header.mtime().unwrap_or(0),
            hard_link: kind.is_hard_link().then(|| text(&target)).transpose()?,
        });
        Ok(())
    })?;
    Ok(listing)
}
