//! The index of a loose layer: its tar, with each file's fingerprint in the place of its content.

use std::io::{Read, Write};

use anyhow::Result;

use super::{Fingerprint, Loose};
use crate::oci::layer::archive::each_entry_within;
use crate::oci::layer::{END_OF_ARCHIVE, Entry, Kind, entry_of, padding};
use crate::platform::store::Digest;

const RECORD: u64 = 32 + 8 + 4;

impl Loose {
    pub fn write_index(&self, output: &mut impl Write) -> Result<()> {
        for (entry, item) in self.in_tar() {
            let Some(content) = item.content.filter(|_| entry.size() > 0) else {
                output.write_all(&entry.header())?;
                continue;
            };
            output.write_all(&Entry { kind: Kind::File { size: RECORD }, ..entry }.header())?;
            output.write_all(content.sha256.bytes())?;
            output.write_all(&content.size.to_le_bytes())?;
            output.write_all(&content.crc.to_le_bytes())?;
            output.write_all(padding(RECORD))?;
        }
        Ok(output.write_all(&END_OF_ARCHIVE)?)
    }

    /// With no places yet. `name` tells its inodes from those of any other index.
    pub fn of_index(index: impl Read, name: Digest) -> Result<Self> {
        let mut loose = Self::default();
        each_entry_within(1 << 40, index, |inner| {
            let Some(mut entry) = entry_of(inner)? else { return Ok(()) };
            let content = (entry.size() > 0).then(|| read_fingerprint(inner)).transpose()?;
            entry.kind = content.map_or(entry.kind, |content| Kind::File { size: content.size });
            loose.add_from_tar(entry, content, name)
        })?;
        Ok(loose)
    }
}

fn read_fingerprint(record: &mut impl Read) -> Result<Fingerprint> {
    let (mut sha256, mut size, mut crc) = ([0; 32], [0; 8], [0; 4]);
    record.read_exact(&mut sha256)?;
    record.read_exact(&mut size)?;
    record.read_exact(&mut crc)?;
    Ok(Fingerprint { sha256: Digest::from_bytes(sha256), size: u64::from_le_bytes(size), crc: u32::from_le_bytes(crc) })
}
