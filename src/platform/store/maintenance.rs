//! Looking after the store: its size, and what can go.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;

use super::Store;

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
    /// The bytes on disk of one of [`PARTS`], as far as this user can read it.
    pub fn size_of(&self, part: &str) -> u64 {
        size_on_disk(self.own(part).into_iter().map(|(_, path)| path))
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
            for (name, path) in self.own(part) {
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

pub(super) fn size_on_disk(paths: impl IntoIterator<Item = PathBuf>) -> u64 {
    let mut seen = HashSet::new();
    let entries = paths.into_iter().flat_map(|path| walkdir::WalkDir::new(path).follow_root_links(false)).flatten();
    let statuses = entries.filter_map(|entry| entry.path().symlink_metadata().ok());
    statuses.filter(|status| status.nlink() == 1 || seen.insert(status.ino())).map(|status| status.blocks() * 512).sum()
}

/// Held by every process for as long as it has the store open.
pub(super) fn share(folder: PathBuf) -> Result<File> {
    let file = File::open(folder)?;
    file.lock_shared()?;
    Ok(file)
}
