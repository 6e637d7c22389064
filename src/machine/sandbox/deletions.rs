//! How an unpacked layer hides what the layers below it have.
//!
//! An overlay wants a device and an attribute. A store that is on an overlay itself can hold neither, and has links.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::Path;

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, XattrFlags};

const OPAQUE_ATTRIBUTE: &str = "user.overlay.opaque";
/// The target of a link that stands for a deletion. No file of an image can have this name.
const DELETED: &str = ".wh..wh.mlimg";
/// Such a link of this name makes its folder opaque.
const OPAQUE_LINK: &str = ".mlimg-opaque";

/// Whether the file system of `folder` cannot hold the upper folder of an overlay, as a container's own cannot.
pub fn forbids_overlays(folder: &Path) -> bool {
    let kinds = [libc::OVERLAYFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];
    rustix::fs::statfs(folder).is_ok_and(|status| kinds.contains(&(status.f_type as _)))
}

pub fn mark_deleted(path: &Path) -> Result<()> {
    if forbids_overlays(".".as_ref()) {
        return Ok(symlink(DELETED, path)?);
    }
    Ok(rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?)
}

pub fn mark_opaque(folder: &Path) -> Result<()> {
    if !forbids_overlays(folder) {
        return Ok(rustix::fs::setxattr(folder, OPAQUE_ATTRIBUTE, b"y", XattrFlags::empty())?);
    }
    if is_opaque(folder) { Ok(()) } else { Ok(symlink(DELETED, folder.join(OPAQUE_LINK))?) }
}

pub fn is_deleted(path: &Path, status: &Metadata) -> bool {
    let is_the_link =
        || status.len() == DELETED.len() as u64 && path.read_link().is_ok_and(|it| it == Path::new(DELETED));
    status.file_type().is_char_device() || (status.is_symlink() && is_the_link())
}

pub fn is_opaque(folder: &Path) -> bool {
    folder.join(OPAQUE_LINK).is_symlink() || rustix::fs::getxattr(folder, OPAQUE_ATTRIBUTE, &mut [0]).is_ok()
}
