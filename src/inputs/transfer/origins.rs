//! Packs from a local folder, a source, an image and a text.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::keys::Transfer;
use super::pack::append;
use super::select::{FILE, Origin, select};
use crate::format::Format;
use crate::oci::layer::{self, Entry, Kind, Layer, Loose, Shape, Tree, clean_path, entry_of, list};
use crate::packages::source::{Dockerignore, Files, Item, Tracked, is_lock, is_lock_of_manifest};
use crate::platform::store::{Digest, Hasher, Store};
use crate::report::Problem;

struct Local {
    root: PathBuf,
    has_locks_of_manifests: bool,
}

impl Origin for Local {
    /// mlimg's locks and its store are not seen, as they would hold their own hash.
    fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        let real = self.root.join(path);
        let is_store = ["CACHEDIR.TAG", "blobs", "memo"].iter().all(|name| real.join(name).exists());
        let is_own = is_store || (is_lock(&real) && !(self.has_locks_of_manifests && is_lock_of_manifest(&real)));
        let Some(status) = real.symlink_metadata().ok().filter(|_| !is_own) else { return Ok(None) };
        let Some(kind) = Kind::on_disk(&real, &status)? else { return Ok(None) };
        Ok(Some(Entry::new(path, kind, status.mode() & 0o7777)))
    }

    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let names = fs_err::read_dir(self.root.join(folder))?.map(|entry| Ok(entry?.file_name()));
        Ok(names.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
    }
}

/// Returns the pack's hash. `folder` is where the transfer's paths start.
pub fn pack_context(transfer: &Transfer, folder: &Path, format: Format, output: &mut dyn Write) -> Result<Digest> {
    let context = folder.join(transfer.context.as_ref().context("this lock does not name its local files")?);
    let Some(context) = context.canonicalize().ok().filter(|real| real.is_dir()) else {
        bail!(Problem::usage(format!("the context {} is not a folder", context.display())));
    };
    let ignored = match &transfer.ignore {
        Some(file) => Dockerignore::read(&folder.join(file))?,
        None => Dockerignore::of_folder(&context)?,
    };
    let tracked = if format.takes_modes_from_git { Tracked::below(&context)? } else { Tracked::default() };
    let origin = Local { root: context, has_locks_of_manifests: transfer.has_locks_of_manifests };
    let mut pack = Hashed(output, Hasher::default());
    for (path, mut entry) in select(&origin, &ignored, transfer)? {
        if path == Path::new(".git/index") {
            static SAID: std::sync::Once = std::sync::Once::new();
            let advice = "add it to .dockerignore unless the build needs it";
            SAID.call_once(|| {
                tracing::warn!(".git is taken in, and an image that has it differs with each clone; {advice}")
            });
        }
        entry.mode = match entry.kind {
            // The context's own mode does not reach the image.
            _ if path == Path::new("") => 0o755,
            Kind::File { .. } | Kind::Folder => tracked.mode_of(&path, entry.mode),
            _ => entry.mode,
        };
        match entry.kind {
            Kind::File { .. } => append(&mut pack, &entry, fs_err::File::open(origin.root.join(path))?)?,
            _ => append(&mut pack, &entry, io::empty())?,
        }
    }
    Ok(pack.1.finish())
}

impl Transfer {
    /// Checks what the manifest says, and hashes the local files.
    pub fn complete(&mut self, folder: &Path, format: Format) -> Result<()> {
        self.check()?;
        self.pack = self.context.is_some().then(|| pack_context(self, folder, format, &mut io::sink())).transpose()?;
        Ok(())
    }
}

struct Hashed<'a>(&'a mut dyn Write, Hasher);

impl Write for Hashed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.update(bytes);
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Origin for Files {
    fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        let name = path.to_string_lossy();
        let holds =
            |folder: String| self.0.range(folder.clone()..).next().is_some_and(|(it, _)| it.starts_with(&folder));
        Ok(Some(match self.0.get(&*name) {
            Some(Item::File(file)) => {
                Entry::new(path, Kind::File { size: file.blob.size }, if file.is_executable { 0o755 } else { 0o644 })
            }
            Some(Item::Link(target)) => Entry::new(path, Kind::Symlink(target.into()), 0o777),
            None if !name.is_empty() && !holds(format!("{name}/")) => return Ok(None),
            _ => Entry::new(path, Kind::Folder, 0o755),
        }))
    }

    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let start = folder.join("").to_string_lossy().into_owned();
        let inside = self.0.range(start.clone()..).map_while(|(path, _)| path.strip_prefix(&start)?.split('/').next());
        Ok(inside.collect::<BTreeSet<_>>().into_iter().map(OsString::from).collect())
    }
}

pub fn pack_files(transfer: &Transfer, store: &Store, files: &Files, pack: &mut dyn Write) -> Result<()> {
    for (path, entry) in select(files, &Dockerignore::default(), transfer)? {
        match files.0.get(&*path.to_string_lossy()) {
            Some(Item::File(file)) => append(pack, &entry, file.open(store)?)?,
            _ => append(pack, &entry, io::empty())?,
        }
    }
    Ok(())
}

impl Origin for Tree {
    fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        let Some(node) = self.get(&path.to_string_lossy()) else { return Ok(None) };
        let kind = match &node.shape {
            Shape::Folder => Kind::Folder,
            Shape::File { size, .. } => Kind::File { size: *size },
            Shape::Symlink(target) => Kind::Symlink(target.into()),
            Shape::Fifo => Kind::Fifo,
            // A runtime brings its own.
            Shape::Other if path.starts_with("dev") => return Ok(None),
            Shape::Other => bail!(cannot_leave(path, "is a device")),
        };
        Ok(Some(Entry { mtime: node.mtime, ..Entry::new(path, kind, node.mode).owned_by(node.uid, node.gid) }))
    }

    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let folder = self.get(&folder.to_string_lossy());
        Ok(folder.iter().flat_map(|folder| folder.children.keys()).map(|name| OsString::from(&**name)).collect())
    }
}

fn cannot_leave(path: &Path, reason: &str) -> Problem {
    Problem::failed(format!("/{} {reason}, and cannot be copied out of its image", path.display()))
        .hint("rename it in that stage, or leave it out with --exclude")
}

/// Reads only those of `layers` that hold a chosen file. `tree` is theirs.
///
/// The files of a loose layer need not be read. They are returned, with their paths in the pack, and are not in that.
pub fn pack_image(
    transfer: &Transfer,
    store: &Store,
    layers: &[Layer],
    tree: &Tree,
    pack: &mut dyn Write,
) -> Result<Loose> {
    let mut held = Loose::default();
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    for (path, entry) in select(tree, &Dockerignore::default(), transfer)? {
        // A tree has that sign in the place of any byte that is not UTF-8, so two names may have become one.
        let target = if let Kind::Symlink(target) = &entry.kind { target } else { &path };
        if [&path, target].iter().any(|name| name.to_string_lossy().contains(char::REPLACEMENT_CHARACTER)) {
            bail!(cannot_leave(&path, "has a name that is not UTF-8"));
        }
        match entry.kind {
            Kind::File { .. } => wanted.entry(path.to_string_lossy().into_owned()).or_default().push(entry),
            _ => append(pack, &entry, io::empty())?,
        }
    }
    for (index, layer) in layers.iter().enumerate().rev() {
        if wanted.is_empty() {
            break;
        }
        if layer.is_loose() {
            let loose = Loose::read(store, layer)?;
            for (path, item) in &loose.items {
                for entry in wanted.remove(&*path.to_string_lossy()).into_iter().flatten() {
                    held.add(layer::Item {
                        entry: Entry { xattrs: item.entry.xattrs.clone(), ..entry },
                        ..item.clone()
                    });
                }
            }
            held.places.extend(loose.places);
            continue;
        }
        let mut here = BTreeMap::<_, Vec<_>>::new();
        for (position, listed) in (0..).zip(list(store, layer)?) {
            let real = behind_link(tree, &listed.path, (index as u32, position));
            if let Some(entries) = wanted.remove(real.as_ref().unwrap_or(&listed.path)) {
                here.entry(listed.hard_link.unwrap_or(listed.path)).or_default().extend(entries);
            }
        }
        if here.is_empty() {
            continue;
        }
        layer.each_entry(store.open_blob(&layer.blob.digest)?, |inner| {
            let Some(names) = here.remove(&*clean_path(&inner.path()?)?.to_string_lossy()) else { return Ok(()) };
            let first =
                Entry { xattrs: entry_of(inner)?.map(|entry| entry.xattrs).unwrap_or_default(), ..names[0].clone() };
            append(pack, &first, inner)?;
            let link = |name: &Entry| Entry { kind: Kind::HardLink(first.path.clone()), ..name.clone() };
            names[1..].iter().try_for_each(|name| append(pack, &link(name), io::empty()))
        })?;
        if let Some(path) = here.keys().next() {
            bail!("a hard link leads to /{path}, which is not in its layer");
        }
    }
    if let Some(path) = wanted.keys().next() {
        bail!(cannot_leave(path.as_ref(), "is in its layer under another name"));
    }
    Ok(held)
}

/// Where `tree` has the entry with this `origin`, if its `path` leads through a link.
fn behind_link(tree: &Tree, path: &str, origin: (u32, u32)) -> Option<String> {
    if tree.get(path).is_some() {
        return None;
    }
    tree.place(path).ok().filter(|real| tree.get(real).is_some_and(|node| node.origin == origin))
}

/// One file, which `from` may name.
pub fn pack_text(transfer: &Transfer, text: &str, pack: &mut dyn Write) -> Result<()> {
    let name = transfer.from.first().and_then(|name| Path::new(name).file_name()).unwrap_or("text".as_ref());
    let entry = Entry::new(Path::new("0").join(FILE).join(name), Kind::File { size: text.len() as u64 }, 0o644);
    append(pack, &entry, text.as_bytes())
}
