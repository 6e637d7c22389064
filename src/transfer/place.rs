//! From a pack to a layer.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::keys::Transfer;
use super::pack::{self, Packed};
use super::select::FILE;
use crate::format::{EPOCH, Format};
use crate::layer::{Entry, Kind, Layer, LayerWriter, Shape, Tree, whiteout};
use crate::store::Store;

pub struct Destination<'a> {
    pub transfer: &'a Transfer,
    pub tree: &'a Tree,
    pub format: Format,
    pub owner: Option<(u32, u32)>,
    /// Whether the files hide what the image has there, and do not merge with it.
    pub is_mount: bool,
    /// That of the files which it changes. With none, all have the time of every other file.
    pub time: Option<u64>,
    /// Whether the files come from an image, whose times are the same on every run.
    pub is_of_image: bool,
}

type Entries = BTreeMap<PathBuf, (Entry, Option<Packed>)>;

impl Destination<'_> {
    pub fn layer(&self, store: &Store, pack: File) -> Result<Layer> {
        let (mut writer, mut first_names) = (LayerWriter::new(store)?, HashMap::new());
        for (mut entry, packed) in self.entries(store, pack)?.into_values() {
            match packed.filter(|_| matches!(entry.kind, Kind::File { .. })) {
                Some(packed) => {
                    let first = first_names.entry(packed.inode()).or_insert_with(|| entry.path.clone());
                    if *first == entry.path {
                        writer.append(&entry, packed.open()?)?;
                        continue;
                    }
                    entry.kind = Kind::HardLink(first.clone());
                    writer.append(&entry, std::io::empty())?;
                }
                None => writer.append(&entry, std::io::empty())?,
            }
        }
        writer.finish()
    }

    /// The pack's files by their paths below `to`, later matches last, and whether it is one file alone.
    fn contents(&self, store: &Store, pack: File) -> Result<(Vec<(PathBuf, Packed)>, bool)> {
        let mut all = pack::read(pack)?;
        if self.is_of_image && !self.format.copies_like_buildkit {
            all.retain(|_, packed| packed.entry.kind != Kind::Fifo);
        }
        let (mut found, mut is_single) = (Vec::new(), all.len() == 1);
        for (path, mut packed) in all {
            let (is_file, inner) =
                (path.iter().nth(1) == Some(FILE.as_ref()), path.iter().skip(2).collect::<PathBuf>());
            let unpacked = (is_file && self.transfer.unpack).then(|| packed.unpacked(store)).transpose();
            let unpacked = unpacked.with_context(|| format!("cannot unpack {}", inner.display()))?.flatten();
            is_single &= is_file && unpacked.is_none();
            // As in Docker, an archive's members keep their modes.
            packed.entry = self.with_mode(packed.entry);
            found.extend(unpacked.unwrap_or_else(|| [(inner, packed)].into()));
        }
        Ok((found, is_single))
    }

    fn entries(&self, store: &Store, pack: File) -> Result<Entries> {
        let (tree, (contents, is_single)) = (self.tree, self.contents(store, pack)?);
        let is_pattern = |from: &String| from.contains(['*', '?', '[']);
        let is_optional = !self.is_mount && self.transfer.from.iter().any(is_pattern);
        if contents.is_empty() && is_optional && self.format.copies_like_buildkit {
            return Ok(Entries::new());
        }
        let is_folder = |path: &str| tree.find(path).is_some_and(|node| node.shape == Shape::Folder);
        let is_renamed =
            is_single && (self.is_mount || !(self.transfer.to.ends_with('/') || is_folder(&self.transfer.to)));
        let (top, mut entries) = (PathBuf::from(tree.resolve(&self.transfer.to)?), Entries::new());
        if !is_renamed && (self.is_mount || !is_folder(&self.transfer.to)) {
            let stated = contents.first().filter(|(inner, _)| self.is_mount && inner == Path::new(""));
            let new = Entry::new("", Kind::Folder, 0o755);
            let new = if self.is_mount { self.with_mode(new) } else { self.made_on_the_way(new) };
            let entry = self.owned(stated.map_or(new, |(_, packed)| packed.entry.clone()));
            ensure!(
                self.is_mount || tree.find(&self.transfer.to).is_none(),
                "the image has a file at {}",
                self.transfer.to
            );
            entries
                .insert(top.clone(), (Entry { path: top.clone(), mtime: self.time.unwrap_or(EPOCH), ..entry }, None));
        }
        for (inner, packed) in contents.into_iter().filter(|(inner, _)| inner != Path::new("")) {
            ensure!(whiteout(&inner).is_none(), "{} would mean a deletion in a layer", inner.display());
            let mut entry = self.owned(packed.entry.clone());
            entry.path = if is_renamed { top.clone() } else { top.join(inner) };
            if !self.is_mount {
                let name = entry.path.file_name().unwrap_or_default().to_owned();
                let folder = tree.resolve(&entry.path.parent().unwrap_or(&top).to_string_lossy())?;
                entry.path = Path::new(&folder).join(name);
                let path = entry.path.to_string_lossy();
                match (tree.get(&path).map(|node| node.shape == Shape::Folder), entry.kind == Kind::Folder) {
                    // Such as /bin, where that is a link into /usr.
                    (Some(false), true) if is_folder(&path) => continue,
                    (Some(present), new) => {
                        ensure!(
                            present == new,
                            "the image has a {} at /{path}",
                            if present { "folder" } else { "file" }
                        );
                    }
                    (None, _) => {}
                }
            }
            entry.mtime = self.time_of(&entry.path, &packed)?;
            entries.insert(entry.path.clone(), (entry, Some(packed)));
        }
        for path in entries.keys() {
            let parent = path.parent().and_then(|parent| entries.get(parent));
            ensure!(parent.is_none_or(|(it, _)| it.kind == Kind::Folder), "/{} would be below a file", path.display());
        }
        tree.add_parents(&mut entries, |folder| {
            let is_new = !self.is_mount && tree.get(&folder.path.to_string_lossy()).is_none();
            (if is_new { self.owned(self.made_on_the_way(folder)) } else { folder }, None)
        })?;
        if self.is_mount && !is_renamed {
            let opaque = Entry::whiteout(&top.join(".wh..opq"));
            entries.insert(opaque.path.clone(), (opaque, None));
        }
        Ok(entries)
    }

    /// A file of an image keeps its time, which its bytecode states, unless it replaces another text.
    fn time_of(&self, path: &Path, packed: &Packed) -> Result<u64> {
        let Some(now) = self.time else { return Ok(EPOCH) };
        if !self.is_of_image {
            return Ok(now);
        }
        let Some(present) = self.tree.get(&path.to_string_lossy()) else { return Ok(packed.entry.mtime) };
        let is_same = match present.shape {
            Shape::File { size, crc, .. } => size == packed.entry.size() && crc == crc_of(packed.open()?)?,
            _ => false,
        };
        Ok(if is_same { packed.entry.mtime } else { now })
    }

    /// As in BuildKit, a mode that is a number also counts for the folders that lead to the files.
    fn made_on_the_way(&self, folder: Entry) -> Entry {
        let is_number = self.transfer.mode.as_ref().is_some_and(|mode| mode.as_str().parse::<u32>().is_ok());
        if is_number && !self.transfer.is_plain_download() && self.format.copies_like_buildkit {
            self.with_mode(folder)
        } else {
            folder
        }
    }

    fn owned(&self, entry: Entry) -> Entry {
        let (uid, gid) = self.owner.unwrap_or((entry.uid, entry.gid));
        entry.owned_by(uid, gid)
    }

    fn with_mode(&self, mut entry: Entry) -> Entry {
        if let Some(mode) = self.transfer.mode.as_ref().filter(|_| !matches!(entry.kind, Kind::Symlink(_))) {
            entry.mode = mode.applied_to(entry.mode, entry.kind == Kind::Folder);
        }
        entry
    }
}

fn crc_of(content: impl Read) -> Result<u32> {
    let mut content = flate2::CrcReader::new(content);
    std::io::copy(&mut content, &mut std::io::sink())?;
    Ok(content.crc().sum())
}
