//! What tells one content from another, and where in the store one is.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::platform::store::{Blob, BlobHasher, Digest, Store};

const LARGEST_BUFFER: u64 = 1 << 17;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    pub sha256: Digest,
    pub size: u64,
    pub crc: u32,
}

/// A range of a blob.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub holder: Blob,
    pub offset: u64,
    pub length: u64,
    pub coding: Coding,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Coding {
    Plain,
    Deflate,
    Zstd,
}

pub type Places = HashMap<Fingerprint, Place>;

impl Fingerprint {
    /// Each piece of `content` is also given to `also`.
    pub fn of(mut content: impl BufRead, mut also: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<Self> {
        let mut hasher = BlobHasher::default();
        let mut size = 0;
        while let piece @ [_, ..] = content.fill_buf()? {
            hasher.update(piece);
            also(piece)?;
            let count = piece.len();
            size += count as u64;
            content.consume(count);
        }
        let (sha256, crc) = hasher.finish();
        Ok(Self { sha256, size, crc })
    }

    /// With no larger a buffer than `size` bytes need, as most files are small.
    pub fn buffered<R: Read>(content: R, size: u64) -> BufReader<R> {
        BufReader::with_capacity(size.clamp(1, LARGEST_BUFFER) as usize, content)
    }
}

impl Place {
    pub fn whole(holder: Blob) -> Self {
        Self { holder, offset: 0, length: holder.size, coding: Coding::Plain }
    }

    pub fn open_raw(&self, store: &Store) -> Result<impl Read + use<>> {
        let mut file = store.open_blob(&self.holder.digest)?;
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file.take(self.length))
    }

    /// Reading to the end fails unless that gives the size and the checksum of `content`.
    pub fn open(&self, store: &Store, content: Fingerprint) -> Result<Box<dyn Read>> {
        let raw = Fingerprint::buffered(self.open_raw(store)?, self.length);
        let decoded: Box<dyn Read> = match self.coding {
            Coding::Plain => Box::new(raw),
            Coding::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(raw)),
            Coding::Zstd => Box::new(zstd::Decoder::with_buffer(raw)?),
        };
        let checked = Checked { decoded: decoded.take(content.size), crc: crc32fast::Hasher::new(), content };
        Ok(Box::new(Fingerprint::buffered(checked, content.size)))
    }
}

struct Checked {
    decoded: io::Take<Box<dyn Read>>,
    crc: crc32fast::Hasher,
    content: Fingerprint,
}

impl Read for Checked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoded.read(buffer)?;
        self.crc.update(&buffer[..count]);
        let is_whole = || self.decoded.limit() == 0 && self.crc.clone().finalize() == self.content.crc;
        if count == 0 && !buffer.is_empty() && !is_whole() {
            return Err(io::Error::other(format!("the content {} is damaged", self.content.sha256)));
        }
        Ok(count)
    }
}
