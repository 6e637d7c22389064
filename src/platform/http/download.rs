//! Downloads into the store that are checked, and that resume: after a cut, and in a later run.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_RANGE, HeaderMap, RANGE};

use super::{ATTEMPTS, Http, back_off, successful};
use crate::platform::WebUrl;
use crate::platform::store::{Blob, BlobHasher, Digest, Store};
use crate::report::{Problem, progress::Task};

pub struct Download<'a> {
    pub label: &'a str,
    pub digest: Option<Digest>,
    pub size: Option<u64>,
}

impl Download<'_> {
    pub fn get(&self, http: &Http, store: &Store, url: &WebUrl) -> Result<Blob> {
        self.run(store, |headers| successful(http.get(url, headers)?, url))
    }

    /// `request` sends a GET with the given headers, and fails on a status that is no success.
    pub fn run(&self, store: &Store, request: impl Fn(&HeaderMap) -> Result<Response>) -> Result<Blob> {
        let download = || {
            let stored = || store.find(&self.digest?).filter(|blob| self.size.is_none_or(|size| size == blob.size));
            if let Some(blob) = stored() {
                return Ok(blob);
            }
            let (file, path) = match self.digest {
                Some(digest) => partial(store, &digest)?,
                None => store.temporary_file()?.keep()?,
            };
            // Another process may have been at it.
            if let Some(blob) = stored() {
                return Ok(fs_err::remove_file(path).map(|()| blob)?);
            }
            let (blob, crc) = self.fill(&mut Part::new(&file, 0, None), &path, &request)?;
            store.adopt(&path, &blob.digest, crc).map(|()| blob)
        };
        download().with_context(|| format!("cannot download {}", self.label))
    }

    /// Returns what `part` then holds, with its CRC-32.
    fn fill(
        &self,
        part: &mut Part,
        path: &Path,
        request: &impl Fn(&HeaderMap) -> Result<Response>,
    ) -> Result<(Blob, u32)> {
        part.take_in_left_over(self.size)?;
        let mut was_left_over = part.length > 0;
        let mut task = None;
        loop {
            self.complete(part, &mut task, request)?;
            let (digest, crc) = std::mem::take(&mut part.hasher).finish();
            match self.digest {
                Some(expected) if expected != digest && !was_left_over => {
                    fs_err::remove_file(path)?;
                    let problem = Problem::failed(format!("the server sent {digest}, not {expected}"));
                    bail!(problem.hint("the file was changed or the mirror is faulty; nothing was stored"));
                }
                Some(expected) if expected != digest => part.restart()?,
                _ => return Ok((Blob { digest, size: part.length }, crc)),
            }
            was_left_over = false;
        }
    }

    /// Asks for the rest until there is none, for as long as attempts get further.
    fn complete(
        &self,
        part: &mut Part,
        task: &mut Option<Task>,
        request: &impl Fn(&HeaderMap) -> Result<Response>,
    ) -> Result<()> {
        let (mut total, mut failures) = (self.size, 0);
        while total.is_none_or(|total| part.length < total) {
            // Some registries refuse a range with no end.
            let headers = match total {
                Some(total) if part.length > 0 => range_header(part.length, total)?,
                _ => HeaderMap::new(),
            };
            let response = request(&headers)?;
            if !starts_at(&response, part.length) {
                part.restart()?;
                if response.status() == StatusCode::PARTIAL_CONTENT && !headers.is_empty() {
                    continue;
                }
                total = total.or(response.content_length());
            }
            let task = task.get_or_insert_with(|| {
                // A build may fetch hundreds of small results and lists, which would fill its log.
                let is_small = total.is_some_and(|total| total < 1 << 20);
                let task =
                    if is_small { Task::silent() } else { Task::start(&format!("Downloading {}", self.label), total) };
                task.advance(part.length);
                task
            });
            let furthest = part.furthest;
            // One byte too many is enough to fail the digest.
            let limit = total.map_or(u64::MAX, |total| (total - part.length).saturating_add(1));
            let cut = match part.append(task.watch(response.take(limit)))? {
                None if headers.is_empty() || total.is_some_and(|total| part.length >= total) => break,
                None => io::ErrorKind::UnexpectedEof.into(),
                Some(cut) => cut,
            };
            failures = if part.furthest > furthest { 0 } else { failures + 1 };
            if failures == ATTEMPTS {
                return Err(cut).context("the connection keeps breaking");
            }
            tracing::debug!("resuming {} at byte {}", self.label, part.length);
            std::thread::sleep(back_off(failures));
        }
        Ok(())
    }
}

/// The file of an unfinished download, which no other process has while this one does.
fn partial(store: &Store, key: &Digest) -> Result<(File, PathBuf)> {
    let path = store.entry("partial", &key.hex());
    loop {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        file.lock()?;
        // Whoever held the lock may have moved the file into the store.
        if path.metadata().ok().map(|now| now.ino()) == Some(file.metadata()?.ino()) {
            return Ok((file, path));
        }
    }
}

/// A blob that is made of downloads and of bytes between them. A later run that does the same goes on where this one ended.
pub struct Joined<'a> {
    store: &'a Store,
    file: File,
    path: PathBuf,
    hasher: BlobHasher,
    length: u64,
}

impl<'a> Joined<'a> {
    /// `key` stands for all that will be written.
    pub fn open(store: &'a Store, key: &Digest) -> Result<Self> {
        partial(store, key).map(|(file, path)| Self { store, file, path, hasher: BlobHasher::default(), length: 0 })
    }

    /// How many bytes an earlier run has left.
    pub fn left_over(store: &Store, key: &Digest) -> u64 {
        store.entry("partial", &key.hex()).metadata().map_or(0, |status| status.len())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, self.length)?;
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// Returns the CRC-32 of what was downloaded.
    pub fn download(&mut self, download: &Download, request: impl Fn(&HeaderMap) -> Result<Response>) -> Result<u32> {
        let mut part = Part::new(&self.file, self.length, Some(self.hasher.clone()));
        let filled = download.fill(&mut part, &self.path, &request);
        let (blob, crc) = filled.with_context(|| format!("cannot download {}", download.label))?;
        (self.hasher, self.length) = (part.whole.unwrap_or_default(), self.length + blob.size);
        Ok(crc)
    }

    /// `note` runs before a process that waits for the same blob goes on.
    pub fn commit<T>(self, note: impl FnOnce(Blob) -> Result<T>) -> Result<T> {
        let (digest, crc) = self.hasher.finish();
        self.file.set_len(self.length)?;
        self.store.adopt(&self.path, &digest, crc)?;
        note(Blob { digest, size: self.length })
    }

    pub fn discard(self) -> Result<()> {
        Ok(fs_err::remove_file(&self.path)?)
    }
}

/// A download's bytes so far, which lie in `file` from `start` on.
struct Part<'a> {
    file: &'a File,
    start: u64,
    hasher: BlobHasher,
    /// Of all the file, if that has more: up to `start`, and up to now.
    before: Option<BlobHasher>,
    whole: Option<BlobHasher>,
    length: u64,
    furthest: u64,
}

impl<'a> Part<'a> {
    fn new(file: &'a File, start: u64, before: Option<BlobHasher>) -> Self {
        Self { file, start, hasher: BlobHasher::default(), whole: before.clone(), before, length: 0, furthest: 0 }
    }

    fn take_in_left_over(&mut self, size: Option<u64>) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.start))?;
        // What follows a part of a larger file is not its own.
        let most = size.filter(|_| self.whole.is_some()).unwrap_or(u64::MAX);
        let mut left = BufReader::with_capacity(1 << 18, self.file.take(most));
        while let bytes @ [_, ..] = left.fill_buf()? {
            let count = bytes.len();
            self.count(bytes);
            left.consume(count);
        }
        Ok(())
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.whole.iter_mut().for_each(|whole| whole.update(bytes));
        self.length += bytes.len() as u64;
    }

    fn restart(&mut self) -> io::Result<()> {
        (self.hasher, self.whole, self.length) = (BlobHasher::default(), self.before.clone(), 0);
        self.file.set_len(self.start)?;
        self.file.seek(SeekFrom::Start(self.start)).map(drop)
    }

    /// A failure to read is returned as a value, as it is worth retrying; one to write is not.
    fn append(&mut self, mut body: impl Read) -> io::Result<Option<io::Error>> {
        let mut buffer = vec![0; 1 << 18];
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(count) => count,
                Err(cut) => return Ok(Some(cut)),
            };
            self.file.write_all(&buffer[..count])?;
            self.count(&buffer[..count]);
            self.furthest = self.furthest.max(self.length);
        }
    }
}

/// Asks for the bytes from `start` up to, and not including, `end`.
pub fn range_header(start: u64, end: u64) -> Result<HeaderMap> {
    Ok(HeaderMap::from_iter([(RANGE, format!("bytes={start}-{}", end - 1).try_into()?)]))
}

pub fn starts_at(response: &Response, offset: u64) -> bool {
    let range = response.headers().get(CONTENT_RANGE).and_then(|value| value.to_str().ok());
    response.status() == StatusCode::PARTIAL_CONTENT
        && range.is_some_and(|range| range.starts_with(&format!("bytes {offset}-")))
}
