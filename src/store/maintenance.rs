//! Looking after the store: damaged blobs, its size, and what can go.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use serde_json::Value;

use super::{Digest, Store};
use crate::util::{files, held, parallel, progress::Task, text};

/// What `prune` looks into, and what each holds.
pub const PARTS: [(&str, &str); 6] = [
    ("blobs", "downloads and layers"),
    ("unpacked", "unpacked layers and sources"),
    ("memo", "remembered results"),
    ("caches", "the caches of steps"),
    ("logs", "logs"),
    ("partial", "unfinished downloads"),
];

impl Store {
    pub(super) fn note_use(&self, digest: &Digest) {
        held(&self.used).insert(*digest);
    }

    /// Runs `attempt` again for as long as it fails and the blobs that it read turn out to be damaged.
    pub fn retry_if_damaged<T>(&self, workers: usize, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let mut removed = Vec::new();
        loop {
            let result = attempt();
            let used = std::mem::take(&mut *held(&self.used));
            let damaged = result.is_err().then(|| self.remove_damaged(&used, workers, &Task::silent()).ok()).flatten();
            let Some(damaged) = damaged.filter(|damaged| damaged.iter().any(|digest| !removed.contains(digest))) else {
                return result;
            };
            tracing::warn!("starting again, as the store had damaged copies of {}", text::some_of(&damaged, 2));
            removed.extend(damaged);
        }
    }

    /// Removes the damaged blobs, and returns them.
    pub fn check(&self, workers: usize) -> Result<Vec<Digest>> {
        let all: BTreeSet<_> = files::list(&self.folder("blobs"))
            .iter()
            .filter_map(|path| path.file_name()?.to_str()?.parse().ok())
            .collect();
        let size = all.iter().filter_map(|digest| self.find(digest)).map(|blob| blob.size).sum();
        self.remove_damaged(&all, workers, &Task::start("Checking the store", Some(size)))
    }

    fn remove_damaged(&self, digests: &BTreeSet<Digest>, workers: usize, task: &Task) -> Result<Vec<Digest>> {
        let blobs: Vec<_> = digests.iter().filter_map(|digest| self.find(digest)).collect();
        let damaged = parallel::map(workers, &blobs, |blob| {
            let is_whole = Digest::of_file(&self.path(&blob.digest)).is_ok_and(|found| found == blob.digest);
            task.advance(blob.size);
            Ok((!is_whole && std::fs::remove_file(self.path(&blob.digest)).is_ok()).then_some(blob.digest))
        })?;
        Ok(damaged.into_iter().flatten().collect())
    }

    /// The bytes on disk of one of [`PARTS`], as far as this user can read it.
    pub fn size_of(&self, part: &str) -> u64 {
        let mut seen = HashSet::new();
        let statuses = walkdir::WalkDir::new(self.folder(part))
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.path().symlink_metadata().ok());
        statuses
            .filter(|status| status.nlink() == 1 || seen.insert(status.ino()))
            .map(|status| status.blocks() * 512)
            .sum()
    }

    /// The values remembered under every key of this kind.
    pub fn recall_all(&self, kind: &str) -> Vec<Value> {
        let is_of_kind = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{kind}-")))
        };
        let paths = files::list(&self.folder("memo")).into_iter().filter(is_of_kind);
        paths.filter_map(|path| serde_json::from_slice(&std::fs::read(path).ok()?).ok()).collect()
    }

    /// Waits until no other process uses the store, and keeps them out from then on.
    pub fn take_over(&self) -> Result<()> {
        self.in_use.unlock()?;
        if self.in_use.try_lock().is_err() {
            tracing::info!("Waiting for other mlimg processes to end");
            self.in_use.lock()?;
        }
        Ok(())
    }

    /// Moves into this process's temporary folder what was made before `cutoff`, unless its name
    /// starts with one of `kept`. A move cannot be left half done.
    pub fn set_aside(&self, cutoff: SystemTime, kept: &BTreeSet<String>) -> Result<PathBuf> {
        let aside = self.temporary_folder()?.keep();
        for (part, _) in PARTS {
            for path in files::list(&self.folder(part)) {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                // Unpacked files have the times of their layer, but cannot hide when they were put there.
                let changed = SystemTime::UNIX_EPOCH
                    + std::time::Duration::from_secs(path.symlink_metadata()?.ctime().try_into()?);
                if changed <= cutoff && !kept.contains(name.split('-').next().unwrap_or_default()) {
                    fs_err::rename(&path, aside.join(format!("{part}-{name}")))?;
                }
            }
        }
        Ok(aside)
    }
}

/// Held by every process for as long as it has the store open.
pub(super) fn share(folder: PathBuf) -> Result<File> {
    let file = File::open(folder)?;
    file.lock_shared()?;
    Ok(file)
}
