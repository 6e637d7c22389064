//! Removing things while other processes work. Each process lists what it uses, before it looks whether that is there.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::Result;
use indicatif::HumanBytes;

use super::key;
use super::maintenance::size_on_disk;
use super::{PARTS, Store};
use crate::platform::held;

const LIST: &str = "uses";

pub(super) struct Usage {
    names: Mutex<HashSet<String>>,
    list: File,
    /// Held shared to add to a list, and alone to act on all the lists.
    turn: File,
    pub limit: Option<u64>,
}

impl Usage {
    pub fn new(root: &Path, scratch: &Path) -> Result<Self> {
        let (list, turn) = (File::create_new(scratch.join(LIST))?, File::open(root.join("memo"))?);
        Ok(Self { names: Mutex::default(), list, turn, limit: None })
    }
}

/// The file whose time says when `path` was last used. An unpacked folder's own times are part of its sums.
fn dated(path: &Path) -> PathBuf {
    Some(path.with_added_extension("sums")).filter(|sums| sums.exists()).unwrap_or(path.to_owned())
}

key! {
    struct SizeOfFolder<'a>: "size" => u64 { name: &'a str }
}

impl Store {
    /// Makes `tidy` keep the store to this many bytes.
    pub fn set_limit(&mut self, limit: Option<u64>) {
        self.usage.limit = limit;
    }

    /// The path of something in one of the store's parts. No other process removes it while this one lives.
    pub fn entry(&self, part: &str, name: &str) -> PathBuf {
        let (Usage { names, list, turn, limit }, path) = (&self.usage, self.folder(part).join(name));
        let mut names = held(names);
        if names.insert(name.to_owned()) {
            // On a full disk, the work itself fails with the better message.
            turn.lock_shared().and_then(|()| { list }.write_all(format!("{name}\n").as_bytes())).ok();
            turn.unlock().ok();
            if limit.is_some() {
                File::open(dated(&path)).and_then(|file| file.set_modified(SystemTime::now())).ok();
            }
        }
        path
    }

    pub fn may_be_untidy(&self) -> bool {
        self.usage.limit.is_some() || !held(&self.seen).spare.is_empty()
    }

    /// For the end of a command. Takes out the blobs that can be put together again, and then what was used longest ago,
    /// down to the limit, unless its name starts with one of `kept`. Returns the folder that has all that.
    pub fn tidy(&self, kept: impl FnOnce() -> BTreeSet<String>) -> Result<Option<PathBuf>> {
        let (own, spare) = (held(&self.usage.names).clone(), std::mem::take(&mut held(&self.seen).spare));
        let spare = spare.into_iter().filter(|digest| self.overlap(digest).is_some());
        let spare: BTreeSet<_> = spare.map(|digest| digest.hex()).collect();
        let mut all = Vec::new();
        for (part, _) in PARTS.into_iter().filter(|_| self.usage.limit.is_some()) {
            for (name, path) in
                self.own(part).into_iter().filter(|(name, _)| !name.ends_with(".sums") && !spare.contains(name))
            {
                let Ok(used) = dated(&path).symlink_metadata().and_then(|status| status.modified()) else { continue };
                let size = match part {
                    "unpacked" => {
                        self.memoize(&SizeOfFolder { name: &name }, |_| true, || Ok(size_on_disk([path.clone()])))?
                    }
                    _ => size_on_disk([path.clone()]),
                };
                all.push((used, name, path, size));
            }
        }
        let (mut total, limit) = (all.iter().map(|(.., size)| size).sum::<u64>(), self.usage.limit.unwrap_or(u64::MAX));
        if spare.is_empty() && total <= limit {
            return Ok(None);
        }
        let (kept, aside) = (if total > limit { kept() } else { BTreeSet::new() }, self.temporary_folder()?.keep());
        let turn = File::open(self.folder("memo"))?;
        turn.lock()?;
        // An older mlimg keeps no list.
        let Some(theirs) = self.used_by_others()? else { return Ok(Some(aside)) };
        // Another process may have been quicker.
        let take = |path: &Path, number: usize| std::fs::rename(path, aside.join(number.to_string())).is_ok();
        for (number, name) in (all.len()..).zip(&spare).filter(|(_, name)| !theirs.contains(*name)) {
            take(&self.folder("blobs").join(name), number);
        }
        all.sort();
        for (number, (_, name, path, size)) in all.iter().enumerate() {
            let is_needed = own.contains(name)
                || theirs.contains(name)
                || kept.contains(name.split('-').next().unwrap_or_default());
            if total > limit && !is_needed && take(path, number) {
                std::fs::remove_file(path.with_added_extension("sums")).ok();
                total -= size;
            }
        }
        if total > limit {
            let [total, limit] = [total, limit].map(HumanBytes);
            tracing::warn!(
                "the store has {total}, above its `store-limit` of {limit}, as all that is in use or recorded"
            );
        }
        Ok(Some(aside))
    }

    fn used_by_others(&self) -> Result<Option<HashSet<String>>> {
        let (mut names, abandoned) = (HashSet::new(), self.abandoned()?);
        for (_, folder) in self.own("tmp") {
            match std::fs::read_to_string(folder.join(LIST)) {
                _ if folder == self.scratch.path() || abandoned.contains(&folder) => {}
                Ok(list) => names.extend(list.lines().map(str::to_owned)),
                Err(_) if folder.exists() => return Ok(None),
                Err(_) => {}
            }
        }
        Ok(Some(names))
    }
}
