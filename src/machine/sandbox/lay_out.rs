//! Moves what a job changed into a folder that is just as its layer would be unpacked.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};

use super::deletions::mark_deleted;
use super::root::UPPER;
use super::system::fresh_folder;
use super::unpack::{set_owner, set_time};
use crate::oci::layer::{Entry, Kind, Whiteout, whiteout};

pub struct Layout<'a> {
    folder: &'a Path,
    /// Each with whether its file is still in the overlay.
    entries: Vec<(Entry, bool)>,
}

impl<'a> Layout<'a> {
    pub fn new(folder: &'a Path) -> Result<Self> {
        fresh_folder(folder).map(|()| Self { folder, entries: Vec::new() })
    }

    /// It leaves the overlay alone, as later entries are still read from there.
    pub fn add(&mut self, entry: Entry, other_content: Option<Vec<u8>>) -> Result<()> {
        let path = self.folder.join(&entry.path);
        if let Some(Whiteout::Path(deleted)) = whiteout(&path) {
            return mark_deleted(&deleted);
        }
        match (&entry.kind, &other_content) {
            (Kind::Folder, _) => fs_err::create_dir(path)?,
            (Kind::Symlink(target), _) => symlink(target, path)?,
            (Kind::Fifo, _) => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
            (Kind::File { .. }, Some(content)) => fs_err::write(path, content)?,
            (Kind::File { .. } | Kind::HardLink(_), _) => {}
        }
        let is_in_overlay = matches!(entry.kind, Kind::File { .. }) && other_content.is_none();
        self.entries.push((entry, is_in_overlay));
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        for (entry, is_in_overlay) in &self.entries {
            let path = self.folder.join(&entry.path);
            if let Kind::HardLink(first) = &entry.kind {
                fs_err::hard_link(self.folder.join(first), path)?;
            } else if *is_in_overlay {
                fs_err::rename(Path::new(UPPER).join(&entry.path), &path)?;
                remove_other_attributes(&path, entry);
            }
        }
        // Folders come after what is in them, which would change their times.
        for (entry, is_as_stated) in self.entries.iter().rev().filter(|it| !matches!(it.0.kind, Kind::HardLink(_))) {
            let path = self.folder.join(&entry.path);
            if !is_as_stated {
                set_status(&path, entry).with_context(|| format!("cannot write /{}", entry.path.display()))?;
            }
            set_time(&path, entry.mtime)?;
        }
        Ok(())
    }
}

/// Such as the overlay's own.
fn remove_other_attributes(path: &Path, entry: &Entry) {
    let mut buffer = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut buffer).unwrap_or(0);
    for name in String::from_utf8_lossy(&buffer[..length]).split_terminator('\0') {
        if !entry.xattrs.contains_key(name) {
            // A security label cannot be removed, and an unpacked file has one too.
            rustix::fs::lremovexattr(path, name).ok();
        }
    }
}

fn set_status(path: &Path, entry: &Entry) -> Result<()> {
    set_owner(path, entry.uid, entry.gid);
    if !matches!(entry.kind, Kind::Symlink(_)) {
        fs_err::set_permissions(path, Permissions::from_mode(entry.mode))?;
    }
    for (name, value) in &entry.xattrs {
        rustix::fs::lsetxattr(path, name, value, XattrFlags::empty())?;
    }
    Ok(())
}
