//! The files that a copy takes, whatever holds them, before they have a place in an image.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::keys::Transfer;
use super::pack::{self, Packed};
use super::select::FILE;
use crate::oci::layer::{Entry, Fingerprint, Inode, Kind, Loose, Place};
use crate::packages::source::{self, Files, Item};
use crate::platform::store::Store;

pub struct Chosen<'a> {
    /// Their paths start at the destination. Of two with one path, the later wins.
    pub(super) files: Vec<(Entry, Content<'a>)>,
    /// Whether it is one file alone, which may take the destination's name.
    pub(super) is_single: bool,
}

pub(super) enum Content<'a> {
    Nothing,
    Packed(Packed),
    Listed(&'a source::File),
    /// A file of a loose layer. An empty one has no place.
    Held(Option<(Fingerprint, Place)>, Option<Inode>),
}

impl Content<'_> {
    pub(super) fn open(&self, store: &Store) -> Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Nothing | Self::Held(None, _) => Box::new(std::io::empty()),
            Self::Held(Some((content, place)), _) => place.open(store, *content)?,
            Self::Packed(packed) => Box::new(packed.open()?),
            Self::Listed(file) => Box::new(file.open(store)?),
        })
    }

    pub(super) fn inode(&self) -> Option<Inode> {
        match self {
            Self::Packed(packed) => Some(packed.inode()),
            Self::Held(_, inode) => *inode,
            Self::Nothing | Self::Listed(_) => None,
        }
    }
}

impl<'a> Chosen<'a> {
    /// `name` is that of a single file, and `mode` is for all regular files.
    pub fn of_files(files: &'a Files, name: &str, mode: Option<u32>) -> Self {
        let is_single = files.0.contains_key("");
        let describe = |(path, item): (&String, &'a Item)| {
            let path = if is_single { name } else { path };
            match item {
                Item::Folder => (Entry::new(path, Kind::Folder, 0o755), Content::Nothing),
                Item::Link(target) => (Entry::new(path, Kind::Symlink(target.into()), 0o777), Content::Nothing),
                Item::File(file) => {
                    let mode = mode.unwrap_or(if file.is_executable { 0o755 } else { 0o644 });
                    (Entry::new(path, Kind::File { size: file.blob.size }, mode), Content::Listed(file))
                }
            }
        };
        Self { files: files.0.iter().map(describe).collect(), is_single }
    }

    /// Those of its entries that `is_wanted`. `held` has more of its files, which are not in the tar.
    pub fn of_pack(
        store: &Store,
        pack: File,
        held: Loose,
        transfer: &Transfer,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> Result<Self> {
        let of_tar = |(path, packed): (PathBuf, Packed)| (path, (packed.entry.clone(), Content::Packed(packed)));
        let mut all = BTreeMap::from_iter(pack::read(pack)?.into_iter().map(of_tar));
        for (path, item) in held.items {
            let placed = |content| Ok((content, *held.places.get(&content).context("a file has no place")?));
            let content: Result<_> = item.content.map(placed).transpose();
            all.insert(path, (item.entry, Content::Held(content?, item.inode)));
        }
        all.retain(|_, (entry, _)| is_wanted(entry));
        let mut chosen = Self { files: Vec::new(), is_single: all.len() == 1 };
        for (path, (mut entry, content)) in all {
            let is_file = path.iter().nth(1) == Some(FILE.as_ref());
            let inner: PathBuf = path.iter().skip(2).collect();
            let members = match &content {
                Content::Packed(packed) if is_file && transfer.unpack => {
                    packed.unpacked(store).with_context(|| format!("cannot unpack {}", inner.display()))?
                }
                _ => None,
            };
            chosen.is_single &= is_file && members.is_none();
            // As in Docker, an archive's members keep their modes.
            if let Some(mode) = transfer.mode.as_ref().filter(|_| !matches!(entry.kind, Kind::Symlink(_))) {
                entry.mode = mode.applied_to(entry.mode, entry.kind == Kind::Folder);
            }
            let files = match members {
                Some(members) => members.into_iter().map(of_tar).collect(),
                None => vec![(inner, (entry, content))],
            };
            chosen.files.extend(files.into_iter().map(|(path, (entry, content))| (Entry { path, ..entry }, content)));
        }
        Ok(chosen)
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }
}
