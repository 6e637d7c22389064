//! Tar headers with nothing in them but what was asked for: ustar, with PAX records where a value
//! does not fit.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use crate::format::EPOCH;

pub const END_OF_ARCHIVE: [u8; 1024] = [0; 1024];
const USTAR_MAX_ID: u64 = 0o7_777_777;
const USTAR_MAX_SIZE: u64 = 0o77_777_777_777;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kind {
    Folder,
    File { size: u64 },
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Relative to the image's root.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// In seconds since 1970.
    pub mtime: u64,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

impl Kind {
    /// That of the file at `path`, whose own `status` this is. Sockets and devices have no place in a layer.
    pub fn on_disk(path: &Path, status: &Metadata) -> std::io::Result<Option<Self>> {
        Ok(match status.file_type() {
            kind if kind.is_dir() => Some(Self::Folder),
            kind if kind.is_file() => Some(Self::File { size: status.len() }),
            kind if kind.is_symlink() => Some(Self::Symlink(fs_err::read_link(path)?)),
            kind if kind.is_fifo() => Some(Self::Fifo),
            _ => None,
        })
    }
}

impl Entry {
    /// An entry that root owns.
    pub fn new(path: impl Into<PathBuf>, kind: Kind, mode: u32) -> Self {
        Self { path: path.into(), kind, mode, uid: 0, gid: 0, mtime: EPOCH, xattrs: BTreeMap::new() }
    }

    pub fn owned_by(self, uid: u32, gid: u32) -> Self {
        Self { uid, gid, ..self }
    }

    /// The entry that deletes `path` from the layers below.
    pub fn whiteout(path: &Path) -> Self {
        let mut name = std::ffi::OsString::from(".wh.");
        name.push(path.file_name().unwrap_or_default());
        Self::new(path.with_file_name(name), Kind::File { size: 0 }, 0o644)
    }

    pub fn size(&self) -> u64 {
        if let Kind::File { size } = self.kind { size } else { 0 }
    }

    /// All the blocks that come before the entry's content.
    pub fn header(&self) -> Vec<u8> {
        let mut name = self.path.as_os_str().as_bytes().to_vec();
        let (kind, link) = match &self.kind {
            Kind::Folder => {
                name.push(b'/');
                (EntryType::Directory, Path::new(""))
            }
            Kind::File { .. } => (EntryType::Regular, Path::new("")),
            Kind::Symlink(target) => (EntryType::Symlink, target.as_path()),
            Kind::HardLink(target) => (EntryType::Link, target.as_path()),
            Kind::Fifo => (EntryType::Fifo, Path::new("")),
        };
        let mut records = Vec::new();
        let mut header = blank_header(kind, self.mode);
        header.set_mtime(self.mtime);
        let fields = header.as_old_mut();
        for (key, value, field) in [
            ("path", name.as_slice(), &mut fields.name),
            ("linkpath", link.as_os_str().as_bytes(), &mut fields.linkname),
        ] {
            let fitting = value.len().min(field.len());
            field[..fitting].copy_from_slice(&value[..fitting]);
            if fitting < value.len() {
                push_record(&mut records, key, value);
            }
        }
        let mut number = |key, value: u64, most| {
            if value > most {
                push_record(&mut records, key, value.to_string().as_bytes());
            }
            value
        };
        // The tar crate also writes an oversized number in base 256, for readers that skip PAX.
        header.set_uid(number("uid", self.uid.into(), USTAR_MAX_ID));
        header.set_gid(number("gid", self.gid.into(), USTAR_MAX_ID));
        header.set_size(number("size", self.size(), USTAR_MAX_SIZE));
        header.set_cksum();
        for (name, value) in &self.xattrs {
            push_record(&mut records, &format!("SCHILY.xattr.{name}"), value);
        }
        if records.is_empty() {
            return header.as_bytes().to_vec();
        }
        let mut extension = blank_header(EntryType::XHeader, 0o644);
        extension.as_old_mut().name[..9].copy_from_slice(b"PaxHeader");
        extension.set_size(records.len() as u64);
        extension.set_cksum();
        [extension.as_bytes(), records.as_slice(), padding(records.len() as u64), header.as_bytes()].concat()
    }
}

fn blank_header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_mtime(EPOCH);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// A record's length counts its own digits.
fn push_record(records: &mut Vec<u8>, key: &str, value: &[u8]) {
    let rest = key.len() + value.len() + " =\n".len();
    let length = rest + (rest + rest.to_string().len()).to_string().len();
    records.extend(format!("{length} {key}=").bytes().chain(value.iter().copied()).chain([b'\n']));
}

/// What fills up the last block of `size` bytes of content.
pub fn padding(size: u64) -> &'static [u8] {
    &END_OF_ARCHIVE[..(size.wrapping_neg() % 512) as usize]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_and_large_ids_round_trip() {
        for length in (1..1100).step_by(3).chain(985..995) {
            for uid in [0, 65_536, 2_097_151, 2_097_152, 1_553_201_121] {
                let (path, target) = ("n".repeat(length), "t".repeat(length));
                let entry = Entry::new(&path, Kind::Symlink(target.clone().into()), 0o777).owned_by(uid, uid);
                let bytes = [entry.header().as_slice(), &END_OF_ARCHIVE].concat();
                let mut archive = tar::Archive::new(bytes.as_slice());
                let read = archive.entries().unwrap().next().unwrap().unwrap();
                assert_eq!(read.path().unwrap(), Path::new(&path));
                assert_eq!(read.link_name().unwrap().unwrap(), Path::new(&target));
                assert_eq!(read.header().uid().unwrap(), u64::from(uid));
            }
        }
    }
}
