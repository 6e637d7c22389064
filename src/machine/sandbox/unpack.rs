//! Unpacks one layer into a folder that an overlay can use.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::EntryType;

use super::deletions::{mark_deleted, mark_opaque};
use super::system::{fresh_folder, restricted};
use crate::format::EPOCH;
use crate::oci::layer::{Layer, REAL_OWNER, Whiteout, clean_path, is_portable_xattr, whiteout};

/// With no `blob`, the tar comes on standard input.
pub fn unpack(layer: &Layer, blob: Option<&Path>, folder: &Path) -> Result<()> {
    let archive: Box<dyn Read> = match blob {
        Some(blob) => Box::new(fs_err::File::open(blob)?),
        None => Box::new(io::stdin().lock().chain(CutShort)),
    };
    fresh_folder(Path::new("new"))?;
    let (outside, area) = (File::open("/")?, File::open(".")?);
    // With the folder as the root, no link in the layer can lead out of it.
    rustix::process::chroot("new").map_err(|error| restricted(&format!("cannot chroot: {error}")))?;
    std::env::set_current_dir("/")?;
    let result = extract(layer, archive);
    rustix::process::fchdir(outside)?;
    rustix::process::chroot(".")?;
    rustix::process::fchdir(area)?;
    result?;
    Ok(fs_err::rename("new", folder)?)
}

/// A tar's reader stops at its end mark. Without this, it would also take a writer that failed for the end.
struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

fn extract(layer: &Layer, archive: impl Read) -> Result<()> {
    let mut whiteouts = Vec::new();
    let mut folders = HashMap::<PathBuf, u64>::new();
    layer.each_entry(archive, |entry| {
        let path = clean_path(&entry.path()?)?;
        let Some(parent) = path.parent() else { return Ok(()) };
        fs_err::create_dir_all(parent)?;
        if !folders.contains_key(parent) {
            for implied in parent.ancestors() {
                folders.entry(implied.to_owned()).or_insert(EPOCH);
            }
        }
        if entry.header().entry_type().is_dir() {
            folders.insert(path.clone(), entry.header().mtime().unwrap_or(0));
        }
        match whiteout(&path) {
            Some(whiteout) => whiteouts.push(whiteout),
            None => extract_entry(entry, &path).with_context(|| format!("cannot write /{}", path.display()))?,
        }
        Ok(())
    })?;
    let make_opaque = |folder: &Path| mark_opaque(&Path::new("/").join(folder));
    // Last, because they only hide what the layers below have.
    for whiteout in whiteouts {
        match whiteout {
            Whiteout::Opaque(folder) => make_opaque(&folder)?,
            Whiteout::Path(path) => match path.symlink_metadata() {
                Ok(own) if own.is_dir() => make_opaque(&path)?,
                Ok(_) => {}
                Err(_) => mark_deleted(&path)?,
            },
        }
    }
    // Each name that was added has given its folder the real time, which a step would see.
    folders.retain(|path, _| path.symlink_metadata().is_ok_and(|status| status.is_dir()));
    folders.iter().try_for_each(|(path, time)| set_time(path, *time))
}

fn extract_entry(entry: &mut tar::Entry<impl Read>, path: &Path) -> Result<()> {
    let header = entry.header().clone();
    let kind = header.entry_type();
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match path.symlink_metadata() {
        Ok(earlier) if earlier.is_dir() && kind.is_dir() => {}
        Ok(earlier) if earlier.is_dir() => fs::remove_dir_all(path)?,
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    match kind {
        EntryType::Directory => fs::create_dir_all(path)?,
        EntryType::Symlink => symlink(target, path)?,
        EntryType::Link => return Ok(fs::hard_link(clean_path(&target)?, path)?),
        EntryType::Fifo => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut file = BufWriter::with_capacity(1 << 17, File::create_new(path)?);
            io::copy(entry, &mut file)?;
            file.into_inner()?;
        }
        // A user namespace cannot make devices, and the sandbox has its own.
        _ => return Ok(()),
    }
    let (uid, gid) = (header.uid().unwrap_or(0).try_into()?, header.gid().unwrap_or(0).try_into()?);
    if (uid, gid) != (0, 0) || kind.is_dir() {
        set_owner(path, uid, gid);
    }
    if !kind.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))?;
    }
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if let Some(name) = record.key()?.strip_prefix("SCHILY.xattr.").filter(|name| is_portable_xattr(name)) {
            rustix::fs::lsetxattr(path, name, record.value_bytes(), XattrFlags::empty()).ok();
        }
    }
    // A base's bytecode is only valid while its sources keep their times.
    set_time(path, header.mtime().unwrap_or(0))
}

pub fn set_owner(path: &Path, uid: u32, gid: u32) {
    if lchown(path, Some(uid), Some(gid)).is_err() {
        // An ID that is not mapped here leaves the file to root. A link takes no such attribute.
        rustix::fs::lsetxattr(path, REAL_OWNER, format!("{uid}:{gid}").as_bytes(), XattrFlags::empty()).ok();
    }
}

pub fn set_time(path: &Path, seconds: u64) -> Result<()> {
    let time = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
