//! Trees as real folders. One in the store serves every step, as the lower part of its overlay.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::io::{self, BufWriter};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::files::{Files, Item};
use crate::format::EPOCH;
use crate::platform::store::{Digest, Store};
use crate::report::progress::Task;

impl Files {
    /// A folder that holds the tree at `place`, a relative path, and nothing else.
    pub fn checkout(&self, store: &Store, place: &str) -> Result<PathBuf> {
        store.folder_for("unpacked", &Digest::of_value(&(self.digest(), place))?, |new| {
            store.require_room(self.size(), &format!("/{place}"))?;
            let _task = Task::start(&format!("Checking out /{place}"), Some(self.size()));
            self.write(store, new, Path::new(place))
        })
    }

    /// Modes and times are fixed, whatever the umask and the day.
    pub(super) fn write(&self, store: &Store, root: &Path, place: &Path) -> Result<()> {
        let time = Timespec { tv_sec: EPOCH.cast_signed(), tv_nsec: 0 };
        let settle = |path: &Path, mode: Option<u32>| {
            lchown(path, None, Some(rustix::process::getegid().as_raw()))?;
            mode.iter().try_for_each(|mode| fs_err::set_permissions(path, Permissions::from_mode(*mode)))?;
            let times = Timestamps { last_access: time, last_modification: time };
            anyhow::Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        };
        let mut folders: BTreeSet<_> = place.ancestors().map(Path::to_owned).collect();
        for (path, item) in &self.0 {
            let path = place.join(path);
            folders.extend(path.ancestors().skip(usize::from(!matches!(item, Item::Folder))).map(Path::to_owned));
        }
        folders.iter().try_for_each(|folder| fs_err::create_dir_all(root.join(folder)))?;
        for (path, item) in &self.0 {
            let path = root.join(place).join(path);
            match item {
                Item::Folder => {}
                Item::Link(target) => {
                    fs_err::os::unix::fs::symlink(target, &path)?;
                    settle(&path, None)?;
                }
                Item::File(file) => {
                    let mut output = BufWriter::with_capacity(1 << 17, fs_err::File::create_new(&path)?);
                    io::copy(&mut file.open(store)?, &mut output)?;
                    output.into_inner()?;
                    settle(&path, Some(if file.is_executable { 0o755 } else { 0o644 }))?;
                }
            }
        }
        folders.iter().try_for_each(|folder| settle(&root.join(folder), Some(0o755)))
    }
}
