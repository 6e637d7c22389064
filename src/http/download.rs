//! Downloads into the store that are checked, and that resume: after a cut, and in a later run.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_RANGE, HeaderMap, RANGE};

use super::{ATTEMPTS, Http, back_off, successful};
use crate::store::{Blob, BlobHasher, Digest, Store};
use crate::util::{Problem, WebUrl, progress::Task};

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
            let Some(digest) = self.digest else {
                let file = store.temporary_file()?;
                return self.fill(store, file.as_file(), file.path(), &request);
            };
            let path = store.folder("partial").join(digest.hex());
            loop {
                if let Some(blob) = store.find(&digest).filter(|blob| self.size.is_none_or(|size| size == blob.size)) {
                    return Ok(blob);
                }
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                file.lock()?;
                // Whoever held the lock may have moved the file into the store.
                if path.metadata().ok().map(|now| now.ino()) == Some(file.metadata()?.ino()) {
                    return self.fill(store, &file, &path, &request);
                }
            }
        };
        download().with_context(|| format!("cannot download {}", self.label))
    }

    fn fill(
        &self,
        store: &Store,
        file: &File,
        path: &Path,
        request: &impl Fn(&HeaderMap) -> Result<Response>,
    ) -> Result<Blob> {
        let mut part = Part { file, hasher: BlobHasher::default(), length: 0, furthest: 0 };
        part.length = io::copy(&mut part.file, &mut part.hasher)?;
        let mut was_left_over = part.length > 0;
        let mut task = None;
        loop {
            self.complete(&mut part, &mut task, request)?;
            let (digest, crc) = std::mem::take(&mut part.hasher).finish();
            let blob = Blob { digest, size: part.length };
            match self.digest {
                Some(expected) if expected != blob.digest && !was_left_over => {
                    fs_err::remove_file(path)?;
                    let problem = Problem::failed(format!("the server sent {}, not {expected}", blob.digest));
                    bail!(problem.hint("the file was changed or the mirror is faulty; nothing was stored"));
                }
                Some(expected) if expected != blob.digest => part.restart()?,
                _ => return store.adopt(path, &digest, crc).map(|()| blob),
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
                let task = Task::start(&format!("Downloading {}", self.label), total);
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

/// The bytes so far.
struct Part<'a> {
    file: &'a File,
    hasher: BlobHasher,
    length: u64,
    furthest: u64,
}

impl Part<'_> {
    fn restart(&mut self) -> io::Result<()> {
        (self.hasher, self.length) = (BlobHasher::default(), 0);
        self.file.set_len(0)?;
        self.file.rewind()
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
            self.hasher.update(&buffer[..count]);
            self.length += count as u64;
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
