//! Takes out of a few kinds of file the times and inode numbers by which two runs of a step would differ.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sha1::{Digest, Sha1};

use crate::format::EPOCH;

/// The new content of the file at `path`, if it is of such a kind.
pub fn even_out(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let change: fn(&Path, &mut Vec<u8>) -> Option<()> = match path.file_name().and_then(|name| name.to_str()) {
        Some(name) if name.ends_with(".pyc") => |path, bytes| bytecode(path, bytes),
        Some("index") if path.iter().any(|part| part == ".git") => |_, bytes| git_index(bytes),
        Some("history") if path.ends_with("conda-meta/history") => |_, bytes| conda_history(bytes),
        Some("RECORD") => |_, bytes| without_uv_cache(bytes),
        _ => return Ok(None),
    };
    let bytes = (path.metadata()?.len() < 1 << 28).then(|| std::fs::read(path)).transpose()?;
    Ok(bytes.and_then(|mut bytes| change(path, &mut bytes).map(|()| bytes)))
}

fn conda_history(bytes: &mut [u8]) -> Option<()> {
    for line in bytes.split_mut(|byte| *byte == b'\n').filter(|line| line.starts_with(b"==> ") && line.len() == 27) {
        line[4..23].copy_from_slice(b"2000-01-01 00:00:00");
    }
    Some(())
}

/// That file has the time at which a local project last changed, and is left out with the caches.
fn without_uv_cache(bytes: &mut Vec<u8>) -> Option<()> {
    let lines = str::from_utf8(bytes).ok()?.split_inclusive('\n');
    *bytes = lines.filter(|line| !line.contains(".dist-info/uv_cache.json,")).collect::<String>().into();
    Some(())
}

/// Bytecode that is valid now gets the time that its source will have in the layer.
fn bytecode(path: &Path, bytes: &mut [u8]) -> Option<()> {
    let source = path.parent()?.with_file_name(format!("{}.py", path.file_name()?.to_str()?.split_once('.')?.0));
    let time = source.symlink_metadata().ok()?.mtime();
    let (flags, stated) = bytes.get_mut(4..12)?.split_at_mut(4);
    let is_valid = flags == [0; 4] && *stated == time.to_le_bytes()[..4];
    is_valid.then(|| stated.copy_from_slice(&EPOCH.to_le_bytes()[..4]))
}

/// git looks at a file again if its entry's times and inode do not match.
fn git_index(bytes: &mut [u8]) -> Option<()> {
    let (content, hash) = bytes.split_at_mut_checked(bytes.len().checked_sub(20)?)?;
    let [b'D', b'I', b'R', b'C', 0, 0, 0, 2 | 3, a, b, c, d, ..] = *content else { return None };
    if *hash != *Sha1::digest(&*content) {
        return None;
    }
    let (mut starts, mut at) = (Vec::new(), 12);
    for _ in 0..u32::from_be_bytes([a, b, c, d]) {
        let name = if content.get(at + 60)? & 0x40 == 0 { 62 } else { 64 };
        starts.push(at);
        at += (name + memchr::memchr(0, content.get(at + name..)?)? + 8) & !7;
    }
    for start in starts {
        content[start..start + 24].fill(0);
        // git zeroes the size of a file that is as new as the index, which is a matter of chance.
        content[start + 36..start + 40].fill(0);
    }
    hash.copy_from_slice(&Sha1::digest(content));
    Some(())
}
