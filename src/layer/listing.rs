//! What one layer holds, read once and remembered by its digest.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::Layer;
use crate::store::{Digest, Store};
use crate::util::progress::Task;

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
    "usr/lib/os-release",
    "usr/share/mlimg/lock.toml",
    "var/lib/dpkg/status",
];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    Folder,
    File {
        size: u64,
        crc: u32,
        /// Where the store has the content, for the few files that mlimg reads.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        kept: Option<Digest>,
    },
    Symlink(String),
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub path: String,
    pub shape: Shape,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The earlier entry whose shape this one shares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hard_link: Option<String>,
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

pub fn list(store: &Store, layer: &Layer) -> Result<Vec<Listed>> {
    let is_whole = |listing: &Vec<Listed>| {
        listing.iter().all(|listed| match listed.shape {
            Shape::File { kept: Some(digest), .. } => store.find(&digest).is_some(),
            _ => true,
        })
    };
    let digest = layer.blob.digest;
    store
        .memoize("listing", &(digest, KEPT), is_whole, || read(store, layer))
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
    let task = Task::start(&format!("Reading layer {}", layer.blob.digest.short()), Some(layer.blob.size));

    let (mut listing, mut buffer) = (Vec::new(), vec![0; 1 << 17]);
    let text = |path: &Path| clean_path(path).map(|path| path.to_string_lossy().into_owned());
    layer.each_entry(task.watch(store.open_blob(&layer.blob.digest)?), |entry| {
        let path = text(&entry.path()?)?;
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let kind = entry.header().entry_type();
        let shape = match kind {
            _ if path.is_empty() => return Ok(()),
            EntryType::XGlobalHeader => return Ok(()),
            EntryType::Directory => Shape::Folder,
            EntryType::Symlink => Shape::Symlink(target.to_string_lossy().into_owned()),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let (size, mut crc) = (entry.size(), crc32fast::Hasher::new());
                let kept = KEPT.iter().any(|prefix| path.starts_with(prefix)).then(|| store.put(&mut *entry));
                let kept = kept.transpose()?.map(|blob| blob.digest);
                let mut content: Box<dyn Read> = match &kept {
                    Some(digest) => Box::new(store.open_blob(digest)?),
                    None => Box::new(&mut *entry),
                };
                while let count @ 1.. = content.read(&mut buffer)? {
                    crc.update(&buffer[..count]);
                }
                Shape::File { size, crc: crc.finalize(), kept }
            }
            _ => Shape::Other,
        };
        let header = entry.header();
        listing.push(Listed {
            path,
            shape,
            mode: header.mode()? & 0o7777,
            uid: header.uid().unwrap_or(0).try_into()?,
            gid: header.gid().unwrap_or(0).try_into()?,
            hard_link: kind.is_hard_link().then(|| text(&target)).transpose()?,
        });
        Ok(())
    })?;
    Ok(listing)
}
