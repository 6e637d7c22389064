//! Gives chosen files their places in an image, and writes their layer. Every copy and every mount comes through here.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::chmod::Chmod;
use super::chosen::{Chosen, Content};
use crate::format::EPOCH;
use crate::oci::layer::{Entry, Item, Kind, Layer, LayerWriter, Loose, Pack, Shape, Tree};
use crate::platform::store::{Digest, Store};
use crate::report::progress::Task;

pub struct Destination<'a> {
    pub tree: &'a Tree,
    pub to: &'a str,
    /// With none, each file keeps its own.
    pub owner: Option<(u32, u32)>,
    pub mode_of_new_folders: Option<&'a Chmod>,
    pub times: Times,
    pub manner: Manner<'a>,
}

/// How the files meet what the image has there.
#[derive(Clone, Copy)]
pub enum Manner<'a> {
    /// As with `COPY`: they merge, and a copied folder's mode and owner win.
    Over,
    /// As with a mount: nothing of the image shows through.
    Hiding,
    /// As with `[[copy]]`: the image's folders stay as they are, and a link at the destination is replaced. Of the new
    /// folders above the destination, only those in `home` get the owner.
    Beside { home: Option<&'a str>, is_link: bool },
}

/// Which files get the present time, and so outdate what was made from earlier ones.
#[derive(Clone, Copy)]
pub enum Times {
    /// None does.
    Fixed,
    All(u64),
    /// A file of an image keeps its time, which its bytecode states, unless it replaces another text.
    KeptUnlessChanged(u64),
    /// Only a file that replaces another. The layer of any others then fits every base.
    WhereReplacing(u64),
}

#[derive(Default)]
pub struct Placed<'a>(BTreeMap<PathBuf, (Entry, Content<'a>)>);

impl Destination<'_> {
    pub fn place<'c>(&self, chosen: Chosen<'c>) -> Result<Placed<'c>> {
        let top = PathBuf::from(self.tree.resolve(self.to)?);
        let is_renamed = chosen.is_single && self.names_the_file();
        let is_mount = matches!(self.manner, Manner::Hiding);
        let mut entries = BTreeMap::new();
        if !is_renamed && (is_mount || !self.is_folder(self.to)) {
            entries.insert(top.clone(), (self.top_folder(&top, &chosen)?, Content::Nothing));
        }
        for (mut entry, content) in chosen.files {
            if entry.path == Path::new("") && !is_renamed {
                continue;
            }
            let path = match self.manner {
                Manner::Beside { .. } if is_renamed => PathBuf::from(self.to),
                _ if is_renamed => top.clone(),
                _ => top.join(&entry.path),
            };
            let is_deletion = path.iter().any(|name| name.as_encoded_bytes().starts_with(b".wh."));
            ensure!(!is_deletion, "{} would mean a deletion in a layer; leave it out with `exclude`", path.display());
            let Some(path) = self.real_place(path, &entry.kind)? else { continue };
            entry.mtime = self.time_of(&path, &entry, &content)?;
            entry.path = path.clone();
            entries.insert(path, (self.owned(entry), content));
        }
        for path in entries.keys() {
            let parent = path.parent().and_then(|parent| entries.get(parent));
            ensure!(parent.is_none_or(|(it, _)| it.kind == Kind::Folder), "/{} would be below a file", path.display());
        }
        self.tree.add_parents(&mut entries, |folder| (self.on_the_way(folder, &top), Content::Nothing))?;
        if is_mount && !is_renamed {
            let opaque = Entry::whiteout(&top.join(".wh..opq"));
            entries.insert(opaque.path.clone(), (opaque, Content::Nothing));
        }
        Ok(Placed(entries))
    }

    fn is_folder(&self, path: &str) -> bool {
        self.tree.find(path).is_some_and(|node| node.shape == Shape::Folder)
    }

    /// Whether a single file becomes the destination, and does not go inside it.
    fn names_the_file(&self) -> bool {
        match self.manner {
            Manner::Hiding => true,
            _ if self.to.ends_with('/') => false,
            // A link replaces one that leads to a folder, as with `ln -sfn`.
            Manner::Beside { is_link: true, .. } => true,
            _ => !self.is_folder(self.to),
        }
    }

    fn top_folder(&self, top: &Path, chosen: &Chosen) -> Result<Entry> {
        let is_mount = matches!(self.manner, Manner::Hiding);
        ensure!(is_mount || self.tree.find(self.to).is_none(), "the image has a file at {}", self.to);
        let mounted = chosen.files.first().map(|(entry, _)| entry).filter(|it| is_mount && it.path == Path::new(""));
        let entry = mounted.cloned().unwrap_or_else(|| self.with_new_mode(Entry::new("", Kind::Folder, 0o755)));
        let mtime = match self.times {
            Times::All(now) | Times::KeptUnlessChanged(now) => now,
            Times::Fixed | Times::WhereReplacing(_) => EPOCH,
        };
        Ok(Entry { path: top.to_owned(), mtime, ..self.owned(entry) })
    }

    /// Where an entry lands once links are followed. `None` for a folder that is not to be written.
    fn real_place(&self, path: PathBuf, kind: &Kind) -> Result<Option<PathBuf>> {
        let is_new_folder = *kind == Kind::Folder;
        let text = path.to_string_lossy();
        let real = match self.manner {
            Manner::Hiding => return Ok(Some(path)),
            Manner::Beside { .. } if is_new_folder && self.is_folder(&text) => return Ok(None),
            Manner::Beside { .. } if is_new_folder => PathBuf::from(self.tree.resolve(&text)?),
            // The name may not be UTF-8, which the tree cannot hold.
            _ => {
                let folder = self.tree.resolve(&path.parent().unwrap_or(Path::new("")).to_string_lossy())?;
                Path::new(&folder).join(path.file_name().unwrap_or_default())
            }
        };
        let text = real.to_string_lossy();
        if let Some(is_present_folder) = self.tree.get(&text).map(|node| node.shape == Shape::Folder) {
            // Such as /bin, where that is a link into /usr.
            if is_new_folder && !is_present_folder && self.is_folder(&text) {
                return Ok(None);
            }
            let present = if is_present_folder { "folder" } else { "file" };
            ensure!(is_present_folder == is_new_folder, "the image has a {present} at /{text}");
        }
        Ok(Some(real))
    }

    fn time_of(&self, path: &Path, entry: &Entry, content: &Content) -> Result<u64> {
        let present = self.tree.get(&path.to_string_lossy()).map(|node| &node.shape);
        Ok(match (self.times, present, content) {
            (Times::Fixed, ..) | (Times::WhereReplacing(_), None, _) => EPOCH,
            (Times::KeptUnlessChanged(_), None, _) => entry.mtime,
            (Times::KeptUnlessChanged(_), Some(Shape::File { size, crc, .. }), Content::Packed(packed))
                if *size == entry.size() && *crc == crc_of(packed.open()?)? =>
            {
                entry.mtime
            }
            (Times::KeptUnlessChanged(_), Some(Shape::File { size, crc, .. }), Content::Held(held, _))
                if *size == entry.size() && *crc == held.map_or(0, |(content, _)| content.crc) =>
            {
                entry.mtime
            }
            (Times::All(now) | Times::KeptUnlessChanged(now) | Times::WhereReplacing(now), ..) => now,
        })
    }

    /// A folder that leads to the files, and that they do not bring.
    fn on_the_way(&self, folder: Entry, top: &Path) -> Entry {
        let is_the_copys = match self.manner {
            Manner::Over => true,
            Manner::Hiding => false,
            Manner::Beside { home, .. } => {
                let is_in_home = home.is_some_and(|home| Path::new("/").join(&folder.path).starts_with(home));
                is_in_home || folder.path.starts_with(top)
            }
        };
        let is_new = self.tree.get(&folder.path.to_string_lossy()).is_none();
        if is_new && is_the_copys { self.owned(self.with_new_mode(folder)) } else { folder }
    }

    fn owned(&self, entry: Entry) -> Entry {
        let (uid, gid) = self.owner.unwrap_or((entry.uid, entry.gid));
        entry.owned_by(uid, gid)
    }

    fn with_new_mode(&self, folder: Entry) -> Entry {
        Entry {
            mode: self.mode_of_new_folders.map_or(folder.mode, |mode| mode.applied_to(folder.mode, true)),
            ..folder
        }
    }
}

impl Placed<'_> {
    /// Of each entry's header, and of its content where that is known without reading it.
    pub fn hashes(&self) -> Vec<(Digest, Option<Digest>)> {
        let hash = |content: &Content| if let Content::Listed(file) = content { Some(file.blob.digest) } else { None };
        self.0.values().map(|(entry, content)| (Digest::of(entry.header()), hash(content))).collect()
    }

    /// `name` is for the progress bar.
    pub fn write(&self, store: &Store, name: &str) -> Result<Layer> {
        let size = self.0.values().map(|(entry, _)| entry.size()).sum();
        let task = Task::start(&format!("Writing {name}"), Some(size));
        let mut writer = LayerWriter::new(store)?;
        let mut first_names = HashMap::new();
        for (entry, content) in self.0.values() {
            let first_name =
                content.inode().map_or(&entry.path, |inode| *first_names.entry(inode).or_insert(&entry.path));
            match entry.kind {
                Kind::File { .. } if *first_name == entry.path => {
                    writer.append(entry, task.watch(content.open(store)?))?;
                }
                Kind::File { .. } => {
                    let link = Entry { kind: Kind::HardLink(first_name.clone()), ..entry.clone() };
                    writer.append(&link, std::io::empty())?;
                }
                _ => writer.append(entry, std::io::empty())?,
            }
        }
        writer.finish()
    }

    /// The same as a loose layer, for which the files of other loose layers are not read.
    pub fn write_loose(&self, store: &Store, name: &str) -> Result<Layer> {
        let new = self.0.values().filter(|(_, content)| !matches!(content, Content::Held(..)));
        let task = Task::start(&format!("Writing {name}"), Some(new.map(|(entry, _)| entry.size()).sum()));
        let file = store.temporary_file()?;
        let mut pack = Pack::create(file.path())?;
        let mut loose = Loose::default();
        for (entry, source) in self.0.values() {
            let content = match source {
                Content::Held(held, _) => {
                    loose.places.extend(*held);
                    held.map(|(content, _)| content)
                }
                _ if entry.size() > 0 => Some(pack.add(task.watch(source.open(store)?), entry.size())?),
                _ => None,
            };
            let inode = source.inode().filter(|_| matches!(entry.kind, Kind::File { .. }));
            loose.add(Item { entry: entry.clone(), content, inode });
        }
        loose.places.extend(pack.finish()?.adopt(store)?);
        loose.save(store)
    }
}

fn crc_of(content: impl Read) -> Result<u32> {
    let mut content = flate2::CrcReader::new(content);
    std::io::copy(&mut content, &mut std::io::sink())?;
    Ok(content.crc().sum())
}
