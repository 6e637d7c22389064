//! The difference between the trees before and after a job.
//!
//! The upper folder only says where to look, because merely opening a file for writing copies it up.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use glob::Pattern;

use super::Capture;
use super::LeftOut;
use super::caches::{self, Caches, Part};
use super::root::{self, EMPTY, MERGED, UPPER};
use crate::oci::layer::{Entry, Kind, REAL_OWNER, is_portable_xattr, whiteout};
use crate::platform::store::Digest;
use crate::report::Problem;

pub struct Change {
    pub entry: Entry,
    /// Its device and inode, if it is a file with several names.
    pub inode: Option<(u64, u64)>,
}

/// What changed, in order, and the places from which something was left out.
pub fn find(layer_count: usize, capture: &Capture) -> Result<(Vec<Change>, BTreeSet<String>)> {
    let format = capture.format;
    let ignore = match capture.leaves_out {
        LeftOut::Scratch => format.not_captured.concat(),
        LeftOut::Traces => format.not_captured_of_dockerfiles.to_vec(),
    };
    let (before, guide) = if capture.everything { (EMPTY, MERGED) } else { (root::mount_before(layer_count)?, UPPER) };
    let mut trees = Trees {
        before: Path::new(before),
        guide: Path::new(guide),
        capture,
        ignore: ignore.into_iter().map(Pattern::new).collect::<Result<_, _>>()?,
        cache_globs: capture.cache_globs.iter().map(|glob| Pattern::new(glob)).collect::<Result<_, _>>()?,
        caches: capture.caches.as_ref(),
        cache_parts: Vec::new(),
        dropped: BTreeSet::new(),
    };
    let mut changes = trees.changes(Path::new(""), true)?;
    if caches::are_needed(&trees.cache_parts, changes.iter().map(|change| &change.entry)) {
        trees.caches = None;
        trees.cache_parts.clear();
        changes = trees.changes(Path::new(""), true)?;
    }
    trees.dropped.extend(trees.cache_parts.iter().map(|part| part.cache.display().to_string()));
    Ok((changes, trees.dropped))
}

struct Trees<'a> {
    before: &'a Path,
    guide: &'a Path,
    capture: &'a Capture,
    ignore: Vec<Pattern>,
    cache_globs: Vec<Pattern>,
    caches: Option<&'a Caches>,
    /// What has been left out of `caches`.
    cache_parts: Vec<Part>,
    /// The patterns that have kept a file out.
    dropped: BTreeSet<String>,
}

impl Trees<'_> {
    /// What changed below `folder`, in order.
    fn changes(&mut self, folder: &Path, was_folder: bool) -> Result<Vec<Change>> {
        let merged = Path::new(MERGED);
        let kept = |tree: &Path| {
            let mut all = names(&tree.join(folder))?;
            all.retain(|name| !self.capture.skip.contains(&folder.join(name)));
            anyhow::Ok(all)
        };
        let now = kept(merged)?;
        let earlier = if was_folder { kept(self.before)? } else { BTreeSet::new() };
        let touched = names(&self.guide.join(folder))?;
        let deletion = |name: &OsString| Change { entry: Entry::whiteout(&folder.join(name)), inode: None };
        let mut changes: Vec<_> = earlier.difference(&now).map(deletion).collect();
        for name in touched.intersection(&now) {
            let path = folder.join(name);
            if self.leaves_out_as_cache(&path) {
                continue;
            }
            let Some(new) = describe(merged, &path)? else { continue };
            if whiteout(&path).is_some() && self.capture.format.refuses_ambiguity {
                let problem = Problem::failed(format!("/{} would mean a deletion in a layer", path.display()));
                bail!(problem.hint("give it a name that does not start with .wh., or remove it in the same step"));
            }
            let old = if earlier.contains(name) { describe(self.before, &path)? } else { None };
            if new.kind == Kind::Folder {
                changes.extend(self.of_folder(new, old)?);
            } else {
                changes.extend(self.of_file(new, old)?);
            }
        }
        Ok(changes)
    }

    fn leaves_out_as_cache(&mut self, path: &Path) -> bool {
        if let Some(glob) = self.cache_globs.iter().find(|glob| glob.matches(&path.to_string_lossy())) {
            self.dropped.insert(glob.to_string());
            return true;
        }
        let is_empty_folder = || Path::new(MERGED).join(path).read_dir().is_ok_and(|mut all| all.next().is_none());
        let Some(part) = self.caches.and_then(|caches| caches.part(path)) else { return false };
        self.cache_parts.extend((!is_empty_folder()).then_some(part));
        true
    }

    fn of_folder(&mut self, mut new: Entry, old: Option<Entry>) -> Result<Vec<Change>> {
        let mut changes = self.changes(&new.path, old.as_ref().is_some_and(|old| old.kind == Kind::Folder))?;
        let is_same = old.as_ref() == Some(&new);
        if let Some((uid, gid)) = real_owner(&new.path) {
            if changes.is_empty() || !is_same {
                bail!(foreign_owner(&new.path, uid, gid));
            }
            new = new.owned_by(uid, gid);
        }
        if !changes.is_empty() || !is_same {
            new.mtime = self.capture.time.unwrap_or(new.mtime);
            changes.insert(0, Change { entry: new, inode: None });
        }
        Ok(changes)
    }

    /// For all but folders.
    fn of_file(&mut self, mut new: Entry, old: Option<Entry>) -> Result<Option<Change>> {
        if let Some((uid, gid)) = real_owner(&new.path) {
            bail!(foreign_owner(&new.path, uid, gid));
        }
        let status = |tree: &Path| fs_err::symlink_metadata(tree.join(&new.path));
        let content = |tree: &Path| Digest::of_file(&tree.join(&new.path));
        let present = status(self.guide)?;
        let has_times = self.capture.time.is_some() && present.is_file();
        // Whether only its owner, mode or attributes can have changed.
        let is_untouched = old.as_ref().is_some_and(|old| old.kind == new.kind)
            && (!has_times || status(self.before)?.modified()? == present.modified()?)
            && (new.size() == 0 || content(self.before)? == content(Path::new(MERGED))?);
        if is_untouched && old.as_ref() == Some(&new) {
            return Ok(None);
        }
        if let Some(glob) = self.ignore.iter().find(|glob| glob.matches(&new.path.to_string_lossy())) {
            self.dropped.insert(glob.to_string());
            return Ok(None);
        }
        if let Some(step) = self.capture.time.filter(|_| has_times) {
            // A time from before the step, as `mv`, `cp -p` and tar keep it, is the same on every run.
            new.mtime = if is_untouched || old.is_none() { seconds(&present).min(step) } else { step };
        }
        let inode = (present.is_file() && present.nlink() > 1).then(|| (present.dev(), present.ino()));
        Ok(Some(Change { entry: new, inode }))
    }
}

fn seconds(status: &Metadata) -> u64 {
    status.mtime().try_into().unwrap_or(0)
}

fn real_owner(path: &Path) -> Option<(u32, u32)> {
    real_owner_at(&Path::new(MERGED).join(path))
}

pub fn real_owner_at(real: &Path) -> Option<(u32, u32)> {
    let mut buffer = [0; 32];
    let length = rustix::fs::lgetxattr(real, REAL_OWNER, &mut buffer).ok()?;
    let (uid, gid) = str::from_utf8(&buffer[..length]).ok()?.split_once(':')?;
    Some((uid.parse().ok()?, gid.parse().ok()?))
}

/// The job has taken the file for root's, so what it meant for the owner cannot be told.
fn foreign_owner(path: &Path, uid: u32, gid: u32) -> Problem {
    Problem::machine(format!("/{} was changed, and belongs to {uid}:{gid}, which this user cannot be", path.display()))
        .hint("give this user that many IDs in /etc/subuid and /etc/subgid, or build as root")
}

fn names(folder: &Path) -> Result<BTreeSet<OsString>> {
    fs_err::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}

pub fn describe(tree: &Path, path: &Path) -> Result<Option<Entry>> {
    let real = tree.join(path);
    let status = fs_err::symlink_metadata(&real)?;
    let Some(kind) = Kind::on_disk(&real, &status)? else { return Ok(None) };
    let entry = Entry::new(PathBuf::from(path), kind, status.mode() & 0o7777).owned_by(status.uid(), status.gid());
    Ok(Some(Entry { xattrs: xattrs(&real)?, ..entry }))
}

fn xattrs(path: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut buffer = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut buffer).unwrap_or(0);
    let names = String::from_utf8_lossy(&buffer[..length]).into_owned();
    let mut found = BTreeMap::new();
    for name in names.split('\0').filter(|name| is_portable_xattr(name)) {
        let length = rustix::fs::lgetxattr(path, name, &mut buffer)?;
        found.insert(name.to_owned(), buffer[..length].to_vec());
    }
    Ok(found)
}
