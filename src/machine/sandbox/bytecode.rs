//! Python checks bytecode by its source's time, which a layer changes. This keeps valid what is valid, and no more.

use std::fs::Metadata;
use std::hash::Hasher;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use siphasher::sip::{SipHasher13, SipHasher24};

use super::marshal;
use crate::format::EPOCH;

pub const BY_TIME: [u8; 4] = [0; 4];
const BY_CHECKED_HASH: [u8; 4] = [3, 0, 0, 0];

/// The times of the files of a step's layer.
pub struct Dates<'a> {
    /// That of the files which the step has changed. Every real time of this run is later.
    pub step: u64,
    /// The time that the layer gives a file, if it has that file.
    pub of: &'a dyn Fn(&Path) -> Option<u64>,
    /// Whether bytecode that is checked by a hash is to be checked by its time.
    pub replaces_hashes: bool,
}

pub fn source_of(bytecode: &Path) -> Option<PathBuf> {
    let (stem, _) = bytecode.file_name()?.to_str()?.split_once('.')?;
    Some(bytecode.parent()?.with_file_name(format!("{stem}.py")))
}

/// The low half, as the header has it.
pub fn stamp(number: u64) -> [u8; 4] {
    (number as u32).to_le_bytes()
}

fn exact_time(status: &Metadata) -> (i64, i64) {
    (status.mtime(), status.mtime_nsec())
}

/// For format 2, in which every file has one time.
pub fn date_at_epoch(path: &Path, bytes: &mut [u8]) -> Option<()> {
    let time = source_of(path)?.symlink_metadata().ok()?.mtime();
    let (flags, stated) = bytes.get_mut(4..12)?.split_at_mut(4);
    let is_valid = flags == BY_TIME && *stated == stamp(time.cast_unsigned());
    is_valid.then(|| stated.copy_from_slice(&stamp(EPOCH)))
}

/// `None` if the file stays as it is.
pub fn date(path: &Path, bytes: &mut [u8], dates: &Dates) -> Option<()> {
    let ([magic, flags, time, size], _) = bytes.as_chunks_mut::<4>().0.split_first_chunk_mut()?;
    let own = path.metadata().ok()?;
    let is_new = |status: &Metadata| status.mtime() >= dates.step.cast_signed();
    let source = source_of(path).and_then(|source| Some((source.symlink_metadata().ok()?, source)));
    let valid = source.filter(|(status, source)| match *flags {
        _ if !status.is_file() => false,
        // Python would miss an edit of equal length within the same second.
        BY_TIME if is_new(status) && exact_time(status) > exact_time(&own) => false,
        BY_TIME => [*time, *size] == [stamp(status.mtime().cast_unsigned()), stamp(status.len())],
        BY_CHECKED_HASH if dates.replaces_hashes && is_new(&own) => has_hash(source, *magic, &[*time, *size].concat()),
        _ => false,
    });
    if let Some((status, source)) = valid {
        let time_of_source = (dates.of)(&source).unwrap_or(status.mtime().cast_unsigned());
        [*flags, *time, *size] = [BY_TIME, stamp(time_of_source), stamp(status.len())];
        if is_new(&own) {
            // One that is not understood stays as it is.
            marshal::even_out(bytes);
        }
        return Some(());
    }
    // Stale bytecode stays stale, without the time of this run in it.
    let has_real_time = *flags == BY_TIME && u64::from(u32::from_le_bytes(*time)) >= dates.step;
    has_real_time.then(|| *time = [0; 4])
}

/// The key is the magic number. Python 3.11 went from SipHash-2-4 to SipHash-1-3.
fn has_hash(source: &Path, magic: [u8; 4], stated: &[u8]) -> bool {
    let Ok(text) = std::fs::read(source) else { return false };
    let key = u32::from_le_bytes(magic).into();
    let matches = |hasher: &mut dyn Hasher| {
        hasher.write(&text);
        hasher.finish().to_le_bytes() == stated
    };
    matches(&mut SipHasher13::new_with_keys(key, 0)) || matches(&mut SipHasher24::new_with_keys(key, 0))
}
