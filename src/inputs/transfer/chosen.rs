//! The files that a copy takes, whatever holds them, before they have a place in an image.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::keys::Transfer;
use super::pack::{self, Packed};
use super::select::FILE;
use crate::oci::layer::{Entry, Kind};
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
}

impl Content<'_> {
    pub(super) fn open(&self, store: &Store) -> Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Nothing => Box::new(std::io::empty()),
            Self::Packed(packed) => Box::new(packed.open()?),
            Self::Listed(file) => Box::new(file.open(store)?),
        })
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

    /// Those of its entries that `is_wanted`.
    pub fn of_pack(store: &Store, pack: File, transfer: &Transfer, is_wanted: impl Fn(&Entry) -> bool) -> Result<Self> {
        let mut all = pack::read(pack)?;
        all.retain(|_, packed| is_wanted(&packed.entry));
        let mut chosen = Self { files: Vec::new(), is_single: all.len() == 1 };
        for (path, mut packed) in all {
            let is_file = path.iter().nth(1) == Some(FILE.as_ref());
            let inner: PathBuf = path.iter().skip(2).collect();
            let members = (is_file && transfer.unpack).then(|| packed.unpacked(store)).transpose();
            let members = members.with_context(|| format!("cannot unpack {}", inner.display()))?.flatten();
            chosen.is_single &= is_file && members.is_none();
            // As in Docker, an archive's members keep their modes.
            if let Some(mode) = transfer.mode.as_ref().filter(|_| !matches!(packed.entry.kind, Kind::Symlink(_))) {
                packed.entry.mode = mode.applied_to(packed.entry.mode, packed.entry.kind == Kind::Folder);
            }
            for (path, packed) in members.unwrap_or_else(|| [(inner, packed)].into()) {
                chosen.files.push((Entry { path, ..packed.entry.clone() }, Content::Packed(packed)));
            }
        }
        Ok(chosen)
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }
}
