//! Folders in the store, such as unpacked layers. A file beside each has two sums, by which damage shows.
//!
//! Reading every byte before each use would cost as much as unpacking. So that is done only if a file's
//! status has changed, or the machine has restarted, which may have lost what was not yet on the disk.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::digest::crc_of;
use super::{Digest, Hasher, Store};

fn sums_of(folder: &Path) -> PathBuf {
    folder.with_added_extension("sums")
}

/// While this is held, no other process checks, removes or makes `folder`.
pub fn lock(folder: &Path) -> Result<File> {
    let file = fs_err::OpenOptions::new().append(true).create(true).open(sums_of(folder))?.into_file();
    file.lock()?;
    Ok(file)
}

/// Not so for what the first release unpacked.
pub fn has_sums(folder: &Path) -> bool {
    sums_of(folder).metadata().is_ok_and(|status| status.len() > 0)
}

/// Takes `folder` as it is now for whole.
pub fn record(folder: &Path) -> Result<()> {
    Ok(fs_err::write(sums_of(folder), format!("{} {}", sum(folder, false)?, sum(folder, true)?))?)
}

pub fn is_whole(folder: &Path, reads_all: bool) -> bool {
    let recorded = std::fs::read_to_string(sums_of(folder)).unwrap_or_default();
    let Some((status, content)) = recorded.split_once(' ') else { return false };
    let Ok(now) = sum(folder, false) else { return false };
    (!reads_all && now == status)
        || (sum(folder, true).is_ok_and(|found| found == content)
            && std::fs::write(sums_of(folder), format!("{now} {content}")).is_ok())
}

fn sum(folder: &Path, of_content: bool) -> Result<String> {
    let mut hasher = Hasher::default();
    if !of_content {
        hasher.update(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    }
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let entry = entry?;
        let (path, status) = (entry.path(), entry.path().symlink_metadata()?);
        hasher.update(path.strip_prefix(folder)?.as_os_str().as_encoded_bytes());
        if !of_content {
            hasher.update(
                format!("\0{:?}", (status.ino(), status.size(), status.ctime(), status.ctime_nsec())).as_bytes(),
            );
            continue;
        }
        let mut content = crc32fast::Hasher::new();
        if status.is_file() {
            content.update(format!("{} {} {}", crc_of(path)?, status.size(), status.mtime()).as_bytes());
        } else if status.is_symlink() {
            content.update(path.read_link()?.as_os_str().as_encoded_bytes());
        }
        let attributes = rustix::fs::llistxattr(path, &mut [0u8; 0]).unwrap_or(0);
        hasher.update(
            format!("\0{:?}", (status.mode(), status.uid(), status.gid(), attributes, content.finalize())).as_bytes(),
        );
    }
    Ok(hasher.finish().hex())
}

impl Store {
    /// The folder for `key` in one of the store's parts. `fill` makes it if it is missing or damaged.
    pub fn folder_for(&self, part: &str, key: &Digest, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let folder = self.entry(part, &format!("files-{}", key.hex()));
        let _turn = lock(&folder)?;
        if !self.keep_if_whole(&folder, false)? {
            let new = self.temporary_folder()?;
            fill(new.path())?;
            fs_err::rename(new.path(), &folder)?;
            record(&folder)?;
        }
        Ok(folder)
    }

    /// For a folder whose files are all this user's. The caller has its lock.
    pub fn keep_if_whole(&self, folder: &Path, reads_all: bool) -> Result<bool> {
        let is_whole = is_whole(folder, reads_all);
        if !is_whole && folder.exists() {
            fs_err::rename(folder, self.temporary_folder()?.path())?;
        }
        Ok(is_whole)
    }
}
