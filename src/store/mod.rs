//! Bytes by hash, and remembered results by key. Safe for several processes: everything is
//! written to a temporary file, checked, then renamed.

mod digest;
mod maintenance;
mod remote;

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};

use crate::util::{Problem, files};
pub use digest::{Digest, Hasher, bare_digest};
pub use maintenance::PARTS;
pub use remote::{PARALLEL_TRANSFERS, SharedResults, Supplier};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
}

pub struct Store {
    root: PathBuf,
    /// This process's temporary files. It holds a lock on the folder for as long as it lives.
    scratch: TempDir,
    _scratch_lock: File,
    in_use: File,
    /// The blobs that this process has read.
    used: Mutex<BTreeSet<Digest>>,
    remote: remote::Remote,
}

impl Store {
    pub fn open(root: &Path) -> Result<Self> {
        Self::create(root).map_err(|error| {
            let problem = Problem::machine(format!("cannot use {} as the store: {error:#}", root.display()));
            problem.hint("set MLIMG_CACHE_DIR to a folder that you can write to").into()
        })
    }

    fn create(root: &Path) -> Result<Self> {
        fs_err::create_dir_all(root)?;
        let root = fs_err::canonicalize(root)?;
        for folder in ["blobs", "partial", "memo", "unpacked", "tools", "logs", "caches", "tmp"] {
            // Private: unpacked layers hold set-user-ID programs, and blobs may be licensed.
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(root.join(folder))?;
        }
        // Backups skip a folder that is so marked, and so does a `[[copy]]` of a project that holds the store.
        if !root.join("CACHEDIR.TAG").exists() {
            fs_err::write(root.join("CACHEDIR.TAG"), "Signature: 8a477f597d28d172789f06886806bc55\n")?;
        }
        let in_use = maintenance::share(root.join("blobs"))?;
        // Keeps `abandoned` from seeing the new folder before it is locked.
        let all = File::open(root.join("tmp"))?;
        all.lock_shared()?;
        let scratch = tempfile::tempdir_in(root.join("tmp"))?;
        let lock = File::open(scratch.path())?;
        lock.lock()?;
        Ok(Self { root, scratch, _scratch_lock: lock, in_use, used: Mutex::default(), remote: Default::default() })
    }

    /// The temporary folders of processes that were killed.
    pub fn abandoned(&self) -> Result<Vec<PathBuf>> {
        let all = File::open(self.folder("tmp"))?;
        all.lock()?;
        let is_free = |path: &PathBuf| File::open(path).is_ok_and(|folder| folder.try_lock().is_ok());
        Ok(files::list(&self.folder("tmp")).into_iter().filter(is_free).collect())
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn free_space(&self) -> Result<u64> {
        let status = rustix::fs::statvfs(&self.root)?;
        Ok(status.f_bavail.saturating_mul(status.f_frsize))
    }

    pub fn require_room(&self, bytes: u64, what: &str) -> Result<()> {
        let free = self.free_space()?;
        if free < bytes {
            let (bytes, free, root) = (HumanBytes(bytes), HumanBytes(free), self.root.display());
            let problem = Problem::machine(format!("{what} needs {bytes} of disk, and {root} has {free} free"));
            bail!(problem.hint("free some space, or set MLIMG_CACHE_DIR to a folder on a larger disk"));
        }
        Ok(())
    }

    pub fn temporary_folder(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.scratch.path())?)
    }

    pub fn temporary_file(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::new_in(self.scratch.path())?)
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.folder("blobs").join(digest.hex())
    }

    pub fn find(&self, digest: &Digest) -> Option<Blob> {
        Some(Blob { digest: *digest, size: self.path(digest).metadata().ok()?.len() })
    }

    /// Also notices a blob that a power cut left short.
    pub fn has(&self, blob: &Blob) -> bool {
        self.find(&blob.digest) == Some(*blob) || self.is_deferred(blob)
    }

    pub fn open_blob(&self, digest: &Digest) -> Result<File> {
        self.fetch_if_deferred(digest)?;
        self.note_use(digest);
        Ok(fs_err::File::open(self.path(digest))?.into_file())
    }

    pub fn read(&self, digest: &Digest) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_blob(digest)?.read_to_end(&mut bytes)?;
        ensure!(Digest::of(&bytes) == *digest, "{digest} is damaged in the store");
        Ok(bytes)
    }

    /// Makes the blob appear at `path` too.
    pub fn link(&self, digest: &Digest, path: &Path) -> Result<()> {
        self.note_use(digest);
        files::link_or_copy(&self.path(digest), path)
    }

    pub fn writer(&self) -> Result<BlobWriter<'_>> {
        let file = BufWriter::with_capacity(1 << 18, self.temporary_file()?);
        Ok(BlobWriter { store: self, file, hasher: Hasher::default(), size: 0 })
    }

    pub fn put(&self, mut content: impl Read) -> Result<Blob> {
        let mut writer = self.writer()?;
        io::copy(&mut content, &mut writer)?;
        writer.commit()
    }

    /// Like `put`, for bytes that must be the ones named.
    pub fn put_expected(&self, content: impl Read, expected: &Digest) -> Result<Blob> {
        let blob = self.put(content)?;
        if blob.digest != *expected {
            bail!("its digest is {}, not {expected}", blob.digest);
        }
        Ok(blob)
    }

    /// Moves in a file whose digest the caller has computed.
    pub fn adopt(&self, file: &Path, digest: &Digest) -> Result<()> {
        // Read-only, because OCI layouts hard-link to blobs.
        fs_err::set_permissions(file, Permissions::from_mode(0o444))?;
        Ok(fs_err::rename(file, self.path(digest))?)
    }

    fn memo_path(&self, kind: &str, key: &impl Serialize) -> Result<PathBuf> {
        Ok(self.folder("memo").join(format!("{kind}-{}", Digest::of_value(key)?.hex())))
    }

    /// What was remembered under `key`. Anything unreadable counts as forgotten.
    pub fn recall<T: DeserializeOwned>(&self, kind: &str, key: &impl Serialize) -> Option<T> {
        let file = File::open(self.memo_path(kind, key).ok()?).ok()?;
        serde_json::from_reader(BufReader::new(file)).ok()
    }

    pub fn remember(&self, kind: &str, key: &impl Serialize, value: &impl Serialize) -> Result<()> {
        let mut file = BufWriter::new(self.temporary_file()?);
        serde_json::to_writer(&mut file, value)?;
        file.into_inner()?.persist(self.memo_path(kind, key)?)?;
        Ok(())
    }

    /// The remembered or shared value if `is_usable` takes it, else a new one from `make`.
    pub fn memoize<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        key: &impl Serialize,
        is_usable: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let shared = self.remote.results.get().zip(Digest::of_value(key).ok());
        let value = match self.recall(kind, key).filter(&is_usable) {
            Some(value) => value,
            None => {
                let theirs =
                    shared.and_then(|(results, key)| serde_json::from_slice(&results.recall(self, kind, &key)?).ok());
                let value = theirs.filter(is_usable).map_or_else(make, Ok)?;
                self.remember(kind, key, &value)?;
                value
            }
        };
        if let Some((results, key)) = shared {
            results.offer(self, kind, &key, &|| Ok(serde_json::to_value(&value)?));
        }
        Ok(value)
    }
}

pub struct BlobWriter<'a> {
    store: &'a Store,
    file: BufWriter<NamedTempFile>,
    hasher: Hasher,
    size: u64,
}

impl BlobWriter<'_> {
    pub fn commit(self) -> Result<Blob> {
        let blob = Blob { digest: self.hasher.finish(), size: self.size };
        let file = self.file.into_inner().context("cannot write to the store")?;
        self.store.adopt(file.path(), &blob.digest)?;
        Ok(blob)
    }
}

impl Write for BlobWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.size += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
