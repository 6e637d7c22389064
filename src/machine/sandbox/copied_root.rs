//! The sandbox's files where no overlay can be mounted: a copy of the layers.
//!
//! The copy is kept for the next job, which then costs a look at each file, and a copy of those that differ. After a job,
//! this makes the two folders that an overlay would have given, so that its changes are collected in the same way.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use super::deletions::{is_deleted, is_opaque};
use super::system::fresh_folder;
use crate::oci::layer::{REAL_OWNER, is_portable_xattr};
use crate::platform::store::Digest;

/// A file's time of change comes from a clock that moves in steps of at most this.
const TICK: Duration = Duration::from_millis(11);

pub struct CopiedRoot {
    pub files: PathBuf,
    /// The uppermost first.
    layers: Vec<PathBuf>,
    /// Of each path as it was copied.
    stamps: HashSet<Digest>,
}

/// What a stack of layers shows at one path.
struct Shown {
    source: PathBuf,
    status: Metadata,
    /// For a folder, those that it is merged from.
    folders: Vec<PathBuf>,
}

fn shown_in(folders: &[PathBuf]) -> Result<BTreeMap<OsString, Shown>> {
    let mut shown = BTreeMap::<OsString, Shown>::new();
    // Nothing further down counts for these names.
    let mut closed = BTreeSet::new();
    for folder in folders {
        for entry in fs_err::read_dir(folder)? {
            let entry = entry?;
            let (name, source) = (entry.file_name(), entry.path());
            if closed.contains(&name) {
                continue;
            }
            let status = entry.metadata()?;
            let is_folder = status.is_dir();
            if !is_folder || is_opaque(&source) {
                closed.insert(name.clone());
            }
            if is_deleted(&source, &status) || (!is_folder && shown.contains_key(&name)) {
                continue;
            }
            let own =
                shown.entry(name).or_insert_with(|| Shown { source: source.clone(), status, folders: Vec::new() });
            own.folders.extend(is_folder.then_some(source));
        }
    }
    Ok(shown)
}

/// It changes with anything that is done to the copy at `path`, which has this `status`.
fn stamp(path: &Path, shown: &Shown, status: &Metadata) -> Digest {
    let facts =
        (status.ino(), status.mode(), status.size(), status.ctime(), status.ctime_nsec(), status.modified().ok());
    Digest::of(format!("{:?}", (path, &shown.source, facts)))
}

impl CopiedRoot {
    /// `home` has the copy that an earlier job has left, or is empty. `layers` start with the uppermost.
    pub fn bring_up_to_date(home: &Path, layers: Vec<PathBuf>) -> Result<Self> {
        let (files, notes) = (home.join("files"), home.join("stamps"));
        let earlier =
            std::fs::read(&notes).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        if !files.exists() {
            fresh_folder(&files)?;
        }
        lchown(&files, Some(0), Some(0))?;
        fs_err::set_permissions(&files, std::fs::Permissions::from_mode(0o755))?;
        let mut root = Self { files: files.clone(), layers: layers.clone(), stamps: HashSet::new() };
        root.update(&files, &layers, &earlier).context("cannot copy the image's files")?;
        fs_err::write(notes, serde_json::to_vec(&root.stamps)?)?;
        std::thread::sleep(TICK);
        Ok(root)
    }

    /// Returns whether it has added or removed a name in `folder` itself.
    fn update(&mut self, folder: &Path, sources: &[PathBuf], earlier: &HashSet<Digest>) -> Result<bool> {
        let wanted = shown_in(sources)?;
        let mut present = BTreeMap::new();
        let mut has_changed = false;
        for entry in fs_err::read_dir(folder)? {
            let entry = entry?;
            let (path, status) = (entry.path(), entry.metadata()?);
            let shown = wanted.get(&entry.file_name());
            let is_same = shown.is_some_and(|shown| earlier.contains(&stamp(&path, shown, &status)));
            if is_same || (status.is_dir() && shown.is_some_and(|shown| shown.status.is_dir())) {
                present.insert(entry.file_name(), (status, is_same));
                continue;
            }
            if status.is_dir() { fs_err::remove_dir_all(path) } else { fs_err::remove_file(path) }?;
            has_changed = true;
        }
        for (name, shown) in &wanted {
            let path = folder.join(name);
            let present = present.remove(name);
            if present.is_none() {
                copy_content(shown, &path)?;
                has_changed = true;
            }
            let has_other_names = shown.status.is_dir() && self.update(&path, &shown.folders, earlier)?;
            let status = match present {
                Some((status, true)) if !has_other_names => status,
                _ => copy_status(shown, &path).and_then(|()| Ok(fs_err::symlink_metadata(&path)?))?,
            };
            self.stamps.insert(stamp(&path, shown, &status));
        }
        Ok(has_changed)
    }

    /// Links each file that the job has touched into `upper`. Of the folders in that, `before` gets all the earlier
    /// names, but only the touched ones have their earlier contents there.
    pub fn compare(&self, upper: &Path, before: &Path) -> Result<Touched> {
        let mut comparison = Comparison { root: self, upper, before, touched: Touched(Vec::new()) };
        comparison.folder(Path::new(""), &self.layers, true)?;
        Ok(comparison.touched)
    }
}

/// The files of the copy that now have a second name, under which they may become part of a layer.
pub struct Touched(Vec<PathBuf>);

impl Touched {
    /// Removing them later would change their status in that layer, which would pass for damage.
    pub fn remove(self) -> Result<()> {
        Ok(self.0.iter().try_for_each(fs_err::remove_file)?)
    }
}

struct Comparison<'c> {
    root: &'c CopiedRoot,
    upper: &'c Path,
    before: &'c Path,
    touched: Touched,
}

impl Comparison<'_> {
    /// Returns whether `folder` is touched, or anything below it.
    fn folder(&mut self, folder: &Path, sources: &[PathBuf], is_touched: bool) -> Result<bool> {
        let earlier = shown_in(sources)?;
        let mut touched = BTreeMap::new();
        for entry in fs_err::read_dir(self.root.files.join(folder))? {
            let entry = entry?;
            let (name, status) = (entry.file_name(), entry.metadata()?);
            let old = earlier.get(&name);
            let mut differs = old.is_none_or(|old| !self.root.stamps.contains(&stamp(&entry.path(), old, &status)));
            if status.is_dir() {
                differs = self.folder(&folder.join(&name), old.map_or(&[], |old| &old.folders), differs)?;
            }
            touched.extend(differs.then_some((name, status.is_dir())));
        }
        if !is_touched && touched.is_empty() {
            return Ok(false);
        }

        fs_err::create_dir_all(self.upper.join(folder))?;
        for (name, _) in touched.iter().filter(|(_, is_folder)| !**is_folder) {
            let path = self.root.files.join(folder).join(name);
            fs_err::hard_link(&path, self.upper.join(folder).join(name))?;
            self.touched.0.push(path);
        }
        if !sources.is_empty() {
            fs_err::create_dir_all(self.before.join(folder))?;
        }
        for (name, old) in &earlier {
            let path = self.before.join(folder).join(name);
            match touched.get(name) {
                None => drop(fs_err::File::create(path)?),
                Some(true) if old.status.is_dir() => copy_status(old, &path)?,
                Some(_) => copy_content(old, &path).and_then(|()| copy_status(old, &path))?,
            }
        }
        Ok(true)
    }
}

/// Each name of a hard link gets a file of its own, as a change to one leaves the others alone in an overlay too.
fn copy_content(shown: &Shown, path: &Path) -> Result<()> {
    match shown.status.file_type() {
        kind if kind.is_dir() => fs_err::create_dir(path)?,
        kind if kind.is_symlink() => symlink(fs_err::read_link(&shown.source)?, path)?,
        kind if kind.is_file() => drop(std::io::copy(&mut File::open(&shown.source)?, &mut File::create_new(path)?)?),
        _ => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
    }
    Ok(())
}

fn copy_status(Shown { source, status, .. }: &Shown, path: &Path) -> Result<()> {
    lchown(path, Some(status.uid()), Some(status.gid()))?;
    if !status.is_symlink() {
        fs_err::set_permissions(path, status.permissions())?;
    }
    // A folder may still have those of an earlier job.
    for name in attributes_of(path).iter().filter(|_| status.is_dir()) {
        rustix::fs::lremovexattr(path, name)?;
    }
    let mut value = [0; 4096];
    for name in attributes_of(source) {
        let length = rustix::fs::lgetxattr(source, &name, &mut value)?;
        rustix::fs::lsetxattr(path, name, &value[..length], XattrFlags::empty())?;
    }
    let time = Timespec { tv_sec: status.mtime(), tv_nsec: status.mtime_nsec() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn attributes_of(path: &Path) -> Vec<String> {
    let mut buffer = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut buffer).unwrap_or(0);
    let names = String::from_utf8_lossy(&buffer[..length]);
    names.split('\0').filter(|name| is_portable_xattr(name) || *name == REAL_OWNER).map(str::to_owned).collect()
}
