//! From the entries of a tar to mlimg's own.

use std::io::Read;

use anyhow::Result;
use tar::EntryType;

use super::{Entry, Kind, clean_path};

/// The attribute in which an unpacked file has its owner, as `UID:GID`, if the sandbox lacks those IDs.
pub const REAL_OWNER: &str = "user.mlimg.owner";

/// Not the overlay's own attributes, nor the host's SELinux labels.
pub fn is_portable_xattr(name: &str) -> bool {
    let is_users = name.starts_with("user.") && !name.starts_with("user.overlay.") && name != REAL_OWNER;
    is_users || name == "security.capability"
}

/// `None` for a device, which has no place in a layer.
pub fn entry_of(entry: &mut tar::Entry<impl Read>) -> Result<Option<Entry>> {
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let kind = match entry.header().entry_type() {
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Link => Kind::HardLink(clean_path(&target)?),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File { size: entry.size() },
        _ => return Ok(None),
    };
    let header = entry.header();
    let (uid, gid) = (header.uid().unwrap_or(0).try_into()?, header.gid().unwrap_or(0).try_into()?);
    let mut found = Entry::new(clean_path(&entry.path()?)?, kind, header.mode()? & 0o7777).owned_by(uid, gid);
    found.mtime = entry.header().mtime().unwrap_or(0);
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if let Some(name) = record.key()?.strip_prefix("SCHILY.xattr.").filter(|name| is_portable_xattr(name)) {
            found.xattrs.insert(name.to_owned(), record.value_bytes().to_vec());
        }
    }
    Ok(Some(found))
}
