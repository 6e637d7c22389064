//! Layers: writing them byte for byte the same, and reading what they hold.

mod archive;
mod ending;
mod entry;
mod gzip;
mod inflate;
mod listing;
mod loose;
mod reading;
pub mod sparse;
mod tree;
mod writer;

use std::io::{self, BufRead, BufReader, Read};

use serde::{Deserialize, Serialize};

use crate::platform::store::{Blob, Digest, Store};
pub use archive::{TarEntry, check_zip, each_entry, is_over_a_limit};
pub use ending::Ending;
pub use entry::{END_OF_ARCHIVE, Entry, Kind, padding};
pub use listing::{Listed, Shape, Whiteout, clean_path, each_listed, list, note_listing, read_files, whiteout};
pub use loose::{Coding, Fingerprint, FinishedPack, Inode, Item, Loose, Pack, Place, Places, Streams};
pub use reading::{REAL_OWNER, entry_of, is_portable_xattr};
pub use tree::{Node, Tree};
pub use writer::{Inflated, LayerWriter, to_zstd};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    /// The blob is the index of a [`Loose`] layer, which no image can have.
    Loose,
}

impl Compression {
    pub fn sniff(start: &[u8]) -> Self {
        match start {
            [0x1F, 0x8B, ..] => Self::Gzip,
            [0x28, 0xB5, 0x2F, 0xFD, ..] => Self::Zstd,
            _ => Self::None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub blob: Blob,
    /// The digest of the tar, before compression.
    pub diff_id: Digest,
    pub compression: Compression,
    /// Whether mlimg wrote it, here or by the image's history.
    #[serde(default)]
    pub is_own: bool,
}

impl Layer {
    pub fn is_loose(&self) -> bool {
        self.compression == Compression::Loose
    }

    /// Whether the store has all of it, or can get that.
    pub fn is_at_hand(&self, store: &Store) -> bool {
        store.has(&self.blob) && (!self.is_loose() || loose::has_contents(store, self))
    }
    /// Visits the entries in `content`, its blob. A copy or a step may rightly have a huge file of zeros.
    pub fn each_entry(
        &self,
        content: impl Read,
        visit: impl FnMut(&mut TarEntry) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        anyhow::ensure!(!self.is_loose(), "a loose layer has no tar");
        archive::each_entry_within(if self.is_own { 1 << 40 } else { archive::FREE_EXPANSION }, content, visit)
    }
}

/// Undoes gzip, zstd, xz or bzip2, told by the first bytes; anything else passes through.
pub fn decompress<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(1 << 17, input);
    if input.fill_buf()?.starts_with(b"\xFD7zXZ\0") {
        return Ok(Box::new(lzma_rust2::XzReader::new(input, true)));
    }
    if let [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, 0x26, 0x53, 0x59, ..] = input.fill_buf()? {
        return Ok(Box::new(bzip2::bufread::MultiBzDecoder::new(input)));
    }
    Ok(match Compression::sniff(input.fill_buf()?) {
        Compression::Gzip => Box::new(BufReader::with_capacity(1 << 17, flate2::bufread::MultiGzDecoder::new(input))),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        Compression::None | Compression::Loose => Box::new(input),
    })
}
