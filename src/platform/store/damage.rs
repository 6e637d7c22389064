//! Noticing damaged blobs and memos, and starting again without them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

use super::digest::crc_of;
use super::memo::Memo;
use super::{Digest, Store};
use crate::platform::{held, parallel};
use crate::report::progress::Task;
use crate::text;

/// The attribute in which a blob has the CRC-32 that it had when it was hashed.
pub(super) const CRC: &str = "user.mlimg.crc32";

/// What this process knows of blobs.
#[derive(Default)]
pub(super) struct Seen {
    pub whole: BTreeSet<Digest>,
    /// Read in part, and never hashed.
    pub unchecked: BTreeSet<Digest>,
    removed: BTreeSet<Digest>,
    /// Stored, though they could be put together from others.
    pub spare: BTreeSet<Digest>,
}

impl Store {
    /// A damaged blob is removed.
    pub(super) fn is_whole(&self, digest: &Digest, trusts_crc: bool) -> Result<bool> {
        if held(&self.seen).whole.contains(digest) {
            return Ok(true);
        }
        let (path, mut crc) = (self.path(digest), [0; 4]);
        let has_crc = trusts_crc && rustix::fs::getxattr(&path, CRC, &mut crc) == Ok(4);
        let is_whole = (has_crc && crc_of(&path)? == u32::from_le_bytes(crc)) || Digest::of_file(&path)? == *digest;
        let mut seen = held(&self.seen);
        if is_whole {
            seen.whole.insert(*digest);
        } else if seen.removed.insert(*digest) {
            fs_err::remove_file(self.path(digest))?;
        }
        Ok(is_whole)
    }

    /// Runs `attempt` again for as long as it fails and more of the blobs that it read turn out to be damaged.
    pub fn retry_if_damaged<T>(&self, workers: usize, attempt: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let before = held(&self.seen).removed.clone();
            let result = attempt();
            if result.is_ok() {
                return result;
            }
            let unchecked = Vec::from_iter(std::mem::take(&mut held(&self.seen).unchecked));
            parallel::map(workers, &unchecked, |digest| Ok(self.is_whole(digest, false).is_ok()))?;
            let damaged: Vec<_> = held(&self.seen).removed.difference(&before).copied().collect();
            if damaged.is_empty() {
                return result;
            }
            tracing::warn!("starting again, as the store had damaged copies of {}", text::some_of(&damaged, 2));
        }
    }

    /// Removes the damaged blobs, and returns them.
    pub fn check_blobs(&self, workers: usize) -> Result<Vec<Digest>> {
        let blobs: Vec<_> = self.own("blobs").iter().filter_map(|(name, _)| self.find(&name.parse().ok()?)).collect();
        let task = Task::start("Checking the store", Some(blobs.iter().map(|blob| blob.size).sum()));
        parallel::map(workers, &blobs, |blob| self.is_whole(&blob.digest, false).map(|_| task.advance(blob.size)))?;
        Ok(held(&self.seen).removed.iter().copied().collect())
    }

    /// Removes the damaged memos, and returns them.
    pub fn check_memos(&self) -> Result<Vec<PathBuf>> {
        let paths = self.own("memo").into_iter().map(|(_, path)| path);
        let damaged: Vec<_> = paths.filter(|path| matches!(Memo::read(path), Some(Memo::Damaged))).collect();
        damaged.iter().try_for_each(fs_err::remove_file)?;
        Ok(damaged)
    }
}
