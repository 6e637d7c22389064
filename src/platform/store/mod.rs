//! Bytes by hash, and remembered results by key. Safe for several processes: everything is
//! written to a temporary file, checked, then renamed.

mod damage;
mod digest;
pub mod folders;
mod key;
mod maintenance;
mod memo;
mod overlap;
mod ownership;
mod remote;
mod usage;

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};

use crate::platform::{files, held, parallel};
use crate::report::Problem;
pub use digest::{BlobHasher, Digest, Hasher, bare_digest, bare_digest_if_any};
pub(crate) use key::key;
pub use key::{Hashed, Key};
pub use maintenance::PARTS;
pub use overlap::Run;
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
    seen: Mutex<damage::Seen>,
    remote: remote::Remote,
    usage: usage::Usage,
}

impl Store {
    pub fn open(root: &Path) -> Result<Self> {
        Self::create(root).map_err(|error| {
            let problem = Problem::machine(format!("cannot use {} as the store: {error:#}", root.display()));
            problem.hint("set MLIMG_CACHE_DIR to a folder that you can write to").into()
        })
    }

    fn create(folder: &Path) -> Result<Self> {
        let root = ownership::settle_in(folder)?;
        let in_use = maintenance::share(root.join("blobs"))?;
        // Keeps `abandoned` from seeing the new folder before it is locked.
        let all = File::open(root.join("tmp"))?;
        all.lock_shared()?;
        let scratch = TempDir::with_prefix_in(ownership::SCRATCH, root.join("tmp"))?;
        // All is made in here, and would inherit these. A step's `cp -a` would then bring them into the image.
        rustix::fs::removexattr(scratch.path(), "system.posix_acl_default").ok();
        fs_err::set_permissions(scratch.path(), Permissions::from_mode(0o755))?;
        let lock = File::open(scratch.path())?;
        lock.lock()?;
        let usage = usage::Usage::new(&root, scratch.path())?;
        Ok(Self {
            root,
            scratch,
            _scratch_lock: lock,
            in_use,
            seen: Mutex::default(),
            remote: Default::default(),
            usage,
        })
    }

    /// The temporary folders of processes that were killed.
    pub fn abandoned(&self) -> Result<Vec<PathBuf>> {
        let all = File::open(self.folder("tmp"))?;
        all.lock()?;
        let is_free = |path: &PathBuf| File::open(path).is_ok_and(|folder| folder.try_lock().is_ok());
        Ok(self.own("tmp").into_iter().map(|(_, path)| path).filter(is_free).collect())
    }

    /// The names and paths in one of the store's folders that mlimg wrote.
    pub fn own(&self, folder: &str) -> Vec<(String, PathBuf)> {
        let named = |path: PathBuf| Some((path.file_name()?.to_str()?.to_owned(), path));
        let all = files::list(&self.folder(folder)).into_iter().filter_map(named);
        all.filter(|(name, _)| ownership::is_own(folder, name)).collect()
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.entry("logs", &format!("{name}.mlimg.log"))
    }

    /// The folder for one of the steps' caches, which need not exist. Unless it `lasts`, it ends with this process.
    pub fn cache_folder(&self, name: &str, lasts: bool) -> PathBuf {
        if lasts { self.entry("caches", &format!("{name}.mlimg")) } else { self.scratch.path().join(name) }
    }

    /// Moves to `folder` the cache that a release has kept for a manifest's step, if there is one.
    pub fn take_over_step_cache(&self, step: &str, folder: &Path) {
        for earlier in [self.entry("caches", &format!("{step}.mlimg")), self.folder("caches").join(step)] {
            if std::fs::rename(earlier, folder).is_ok() {
                break;
            }
        }
    }

    /// For a program that reads settings, or code, from its working folder.
    pub fn neutral_folder(&self) -> &Path {
        self.scratch.path()
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// `None` on a file system that states no size, such as a tmpfs with no limit.
    pub fn free_space(&self) -> Result<Option<u64>> {
        let status = rustix::fs::statvfs(&self.root)?;
        Ok((status.f_blocks > 0).then(|| status.f_bavail.saturating_mul(status.f_frsize)))
    }

    /// As in "3 GiB free".
    pub fn space_in_words(free: Option<u64>) -> String {
        free.map_or("no stated limit".into(), |free| format!("{} free", HumanBytes(free)))
    }

    pub fn require_room(&self, bytes: u64, what: &str) -> Result<()> {
        if let Some(free) = self.free_space()?.filter(|free| *free < bytes) {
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

    fn path(&self, digest: &Digest) -> PathBuf {
        self.entry("blobs", &digest.hex())
    }

    pub fn find(&self, digest: &Digest) -> Option<Blob> {
        Some(Blob { digest: *digest, size: self.path(digest).metadata().ok()?.len() })
    }

    /// Also notices a blob that a power cut left short.
    pub fn has(&self, blob: &Blob) -> bool {
        self.find(&blob.digest) == Some(*blob)
            || self.is_deferred(blob)
            || self.overlap(&blob.digest).is_some_and(|it| it.blob == *blob)
    }

    /// The path of a blob that has its digest. It is checked once in each process, unless that wrote it.
    pub fn checked_path(&self, digest: &Digest) -> Result<PathBuf> {
        self.fetch_if_deferred(digest)?;
        if !self.is_whole(digest, true)? {
            bail!(Problem::failed(format!("{digest} was damaged in the store")).hint("run the command again"));
        }
        Ok(self.path(digest))
    }

    pub fn open_blob(&self, digest: &Digest) -> Result<File> {
        Ok(fs_err::File::open(self.checked_path(digest)?)?.into_file())
    }

    /// For a reader that takes a small part of the blob, and checks that part itself.
    pub fn open_unchecked(&self, digest: &Digest) -> Result<File> {
        self.fetch_if_deferred(digest)?;
        held(&self.seen).unchecked.insert(*digest);
        Ok(fs_err::File::open(self.path(digest))?.into_file())
    }

    pub fn read(&self, digest: &Digest) -> Result<Vec<u8>> {
        Ok(fs_err::read(self.checked_path(digest)?)?)
    }

    pub fn writer(&self) -> Result<BlobWriter<'_>> {
        let file = BufWriter::with_capacity(1 << 18, self.temporary_file()?);
        Ok(BlobWriter { store: self, file, hasher: BlobHasher::default(), size: 0 })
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

    /// Makes those of `blobs` that are here outlast a power cut.
    pub fn sync(&self, blobs: &[Blob]) -> Result<()> {
        let present: Vec<_> = blobs.iter().filter(|blob| self.find(&blob.digest).is_some()).collect();
        parallel::map(PARALLEL_TRANSFERS, &present, |blob| {
            Ok(fs_err::File::open(self.path(&blob.digest))?.sync_all()?)
        })?;
        Ok(fs_err::File::open(self.folder("blobs"))?.sync_all()?)
    }

    /// Moves in a file whose digest the caller has computed.
    pub fn adopt(&self, file: &Path, digest: &Digest, crc: u32) -> Result<()> {
        // Where the file system has no attributes, the blob is hashed again instead.
        rustix::fs::setxattr(file, damage::CRC, &crc.to_le_bytes(), rustix::fs::XattrFlags::empty()).ok();
        fs_err::set_permissions(file, Permissions::from_mode(0o444))?;
        fs_err::rename(file, self.path(digest))?;
        held(&self.seen).whole.insert(*digest);
        Ok(())
    }
}

pub struct BlobWriter<'a> {
    store: &'a Store,
    file: BufWriter<NamedTempFile>,
    hasher: BlobHasher,
    size: u64,
}

impl BlobWriter<'_> {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn commit(self) -> Result<Blob> {
        let (digest, crc) = self.hasher.finish();
        let blob = Blob { digest, size: self.size };
        let file = self.file.into_inner().context("cannot write to the store")?;
        self.store.adopt(file.path(), &digest, crc)?;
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
