//! A tree of files as an index: names, hashes, and where the bytes are.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::oci::layer::clean_path;
use crate::platform::store::key;
use crate::platform::store::{Blob, BlobWriter, Digest, Hasher, Store};
use crate::report::Problem;
use crate::text;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Item {
    Folder,
    Link(String),
    File(File),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct File {
    pub blob: Blob,
    pub is_executable: bool,
    pub(super) at: At,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum At {
    /// At this offset in one of the store's blobs.
    Store(Digest, u64),
    /// In the pack that is still being written.
    Pending(u64),
    Host(PathBuf),
    /// The folder lasts as long as one of its files is in a tree.
    #[serde(skip)]
    Temporary {
        path: PathBuf,
        _folder: std::sync::Arc<tempfile::TempDir>,
    },
}

impl File {
    pub fn is_behind_a_link(&self) -> bool {
        matches!(&self.at, At::Host(path) if path.is_symlink())
    }

    pub(super) fn stored(blob: Blob, is_executable: bool) -> Self {
        Self { blob, is_executable, at: At::Store(blob.digest, 0) }
    }

    /// Reading to the end fails unless the bytes are the ones that were hashed.
    pub fn open(&self, store: &Store) -> Result<impl Read + use<>> {
        let (mut file, offset) = match &self.at {
            At::Store(pack, offset) => (fs_err::File::from_parts(store.open_unchecked(pack)?, pack.hex()), *offset),
            At::Host(path) | At::Temporary { path, .. } => (fs_err::File::open(path)?, 0),
            At::Pending(_) => bail!("a file was read before it was stored"),
        };
        file.seek(SeekFrom::Start(offset))?;
        Ok(Checked { inner: file.take(self.blob.size), hasher: Some(Hasher::default()), expected: self.blob.digest })
    }
}

struct Checked {
    inner: io::Take<fs_err::File>,
    hasher: Option<Hasher>,
    expected: Digest,
}

impl Read for Checked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hasher.iter_mut().for_each(|hasher| hasher.update(&buffer[..count]));
        let ended = self.hasher.take_if(|_| count == 0 && !buffer.is_empty());
        if ended.is_some_and(|hasher| hasher.finish() != self.expected) {
            return Err(io::Error::other(format!("{} changed while in use", self.inner.get_ref().path().display())));
        }
        Ok(count)
    }
}

/// By relative path. Folders that hold something need no item. One file alone has the empty path.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Files(pub BTreeMap<String, Item>);

key! {
    struct StoredTree: "files" => Files { digest: Digest }
}

impl Files {
    pub fn single(item: Item) -> Self {
        Self([(String::new(), item)].into())
    }

    /// Of the names, bytes, link targets and executable bits. This is part of the lock's format.
    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::default();
        for (path, item) in &self.0 {
            let facts = match item {
                Item::Folder => "folder".to_owned(),
                Item::Link(target) => format!("link {target}"),
                Item::File(file) => {
                    format!("{} {}", if file.is_executable { "program" } else { "file" }, file.blob.digest)
                }
            };
            hasher.update(format!("{path}\0{facts}\0").as_bytes());
        }
        hasher.finish()
    }

    pub fn regular(&self) -> impl Iterator<Item = (&String, &File)> {
        self.0.iter().filter_map(|(path, item)| if let Item::File(file) = item { Some((path, file)) } else { None })
    }

    pub fn size(&self) -> u64 {
        self.regular().map(|(_, file)| file.blob.size).sum()
    }

    pub fn file(&self, path: &str) -> Option<&File> {
        if let Item::File(file) = self.0.get(&self.follow(path))? { Some(file) } else { None }
    }

    pub fn text(&self, store: &Store, path: &str) -> Result<Option<String>> {
        let Some(file) = self.file(path) else { return Ok(None) };
        let mut bytes = Vec::new();
        file.open(store)?.take(16 << 20).read_to_end(&mut bytes)?;
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// `path` with the links followed that stay inside the tree.
    fn follow(&self, path: &str) -> String {
        let (mut todo, mut real): (Vec<_>, Vec<_>) = (path.rsplit('/').collect(), Vec::new());
        let mut links = 0;
        while let Some(part) = todo.pop() {
            match part {
                "" | "." => continue,
                ".." if real.pop().is_some() => continue,
                ".." => return path.to_owned(),
                _ => real.push(part),
            }
            if let Some(Item::Link(target)) = self.0.get(&real.join("/")).filter(|_| links < 40)
                && !target.starts_with('/')
            {
                links += 1;
                real.pop();
                todo.extend(target.rsplit('/'));
            }
        }
        real.join("/")
    }

    /// The file or folder at `path`, as a tree of its own.
    pub fn below(&self, path: &str) -> Result<Self> {
        let real = self.follow(path);
        let inside = self.0.iter().filter_map(|(full, item)| {
            Some((Path::new(full).strip_prefix(&real).ok()?.to_str()?.to_owned(), item.clone()))
        });
        let mut found = Self(inside.collect());
        if found.0.is_empty() && !real.is_empty() {
            let folders = self.0.keys().flat_map(|path| Path::new(path).ancestors().filter_map(Path::to_str));
            let problem = Problem::failed(format!("it has no `{path}`"));
            bail!(match text::closest(path, folders) {
                Some(meant) => problem.hint(format!("did you mean `{meant}`?")),
                None => problem,
            });
        }
        found.0.retain(|path, item| !(path.is_empty() && matches!(item, Item::Folder)));
        Ok(found)
    }

    pub fn retain(mut self, keep: impl Fn(&str, &Item) -> bool) -> Self {
        self.0.retain(|path, item| keep(path, item));
        self
    }

    /// Without the first `count` folders of each path, as with tar's `--strip-components`.
    pub fn stripped(self, count: usize) -> Self {
        let rest = |(path, item): (String, Item)| Some((path.splitn(count + 1, '/').nth(count)?.to_owned(), item));
        Self(self.0.into_iter().filter_map(rest).collect())
    }

    /// Refuses an item below a link, which could land anywhere, or below a file.
    pub(super) fn checked(self) -> Result<Self> {
        for path in self.0.keys() {
            for parent in Path::new(path).ancestors().skip(1).filter_map(Path::to_str) {
                let is_folder = matches!(self.0.get(parent), None | Some(Item::Folder));
                ensure!(is_folder, "the entry {path} is below {parent}, which is not a folder");
            }
        }
        Ok(self)
    }

    /// For an index that came from elsewhere: its paths stay inside, and its bytes are the store's.
    pub fn validated(self, store: &Store) -> Result<Self> {
        for path in self.0.keys() {
            ensure!(name_of(Path::new(path))? == *path, "{path} is not a plain path");
        }
        ensure!(self.is_stored(store), "some of its files are missing");
        self.checked()
    }

    /// The tree with this digest, if the store has all of it.
    pub fn recall(store: &Store, digest: &Digest) -> Option<Self> {
        store
            .recall(&StoredTree { digest: *digest })
            .filter(|files| files.digest() == *digest && files.is_stored(store))
    }

    /// The blobs that hold its bytes.
    pub fn packs(&self, store: &Store) -> Vec<Blob> {
        let packs =
            self.regular().filter_map(|(_, file)| if let At::Store(pack, _) = file.at { Some(pack) } else { None });
        packs.collect::<std::collections::BTreeSet<_>>().iter().filter_map(|pack| store.find(pack)).collect()
    }

    pub fn is_stored(&self, store: &Store) -> bool {
        let mut ends = BTreeMap::new();
        for (_, file) in self.regular() {
            let At::Store(pack, offset) = file.at else { return false };
            let end = ends.entry(pack).or_insert(0);
            *end = (offset + file.blob.size).max(*end);
        }
        ends.iter().all(|(pack, end)| store.find(pack).is_some_and(|blob| blob.size >= *end))
    }

    /// Lets `recall` find the tree, with its bytes brought into the store.
    pub fn keep(self, store: &Store) -> Result<Self> {
        let mut packer = Packer::new(store)?;
        for (path, item) in self.0 {
            match item {
                Item::File(file @ File { at: At::Host(_) | At::Temporary { .. }, .. }) => {
                    packer.file(&path, file.is_executable, file.open(store)?)?;
                }
                _ => drop(packer.files.0.insert(path, item)),
            }
        }
        let files = packer.finish()?;
        store.remember(&StoredTree { digest: files.digest() }, &files)?;
        Ok(files)
    }
}

/// Writes many files' bytes into one blob.
pub(super) struct Packer<'a> {
    writer: BlobWriter<'a>,
    length: u64,
    pub files: Files,
}

/// A path from an archive or a repository, made plain.
pub(super) fn name_of(path: &Path) -> Result<String> {
    let clean = clean_path(path)?;
    Ok(clean.to_str().with_context(|| format!("the name {} is not UTF-8", path.display()))?.to_owned())
}

impl<'a> Packer<'a> {
    pub fn new(store: &'a Store) -> Result<Self> {
        Ok(Self { writer: store.writer()?, length: 0, files: Files::default() })
    }

    pub fn file(&mut self, path: &str, is_executable: bool, mut content: impl Read) -> Result<()> {
        let (start, mut hasher, mut buffer) = (self.length, Hasher::default(), [0; 1 << 16]);
        while let count @ 1.. = content.read(&mut buffer).with_context(|| format!("cannot read {path}"))? {
            hasher.update(&buffer[..count]);
            self.writer.write_all(&buffer[..count])?;
            self.length += count as u64;
        }
        let blob = Blob { digest: hasher.finish(), size: self.length - start };
        self.files.0.insert(path.to_owned(), Item::File(File { blob, is_executable, at: At::Pending(start) }));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Files> {
        let pack = self.writer.commit()?.digest;
        for item in self.files.0.values_mut() {
            if let Item::File(file) = item
                && let At::Pending(offset) = file.at
            {
                file.at = At::Store(pack, offset);
            }
        }
        self.files.checked()
    }
}
