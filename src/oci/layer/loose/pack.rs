//! A blob for the contents that no download has. Each is a zstd frame, at a level that keeps up with a disk.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use zstd::zstd_safe::{CCtx, CParameter};

use super::place::{Coding, Fingerprint, Place, Places};
use crate::platform::store::{Blob, BlobHasher, Store};

/// It needs no store, so the sandbox's helper can write one.
pub struct Pack {
    path: PathBuf,
    output: Output,
    compressor: CCtx<'static>,
    ranges: Vec<(Fingerprint, Range<u64>)>,
}

#[derive(Serialize, Deserialize)]
pub struct FinishedPack {
    path: PathBuf,
    blob: Blob,
    crc: u32,
    ranges: Vec<(Fingerprint, Range<u64>)>,
}

struct Output {
    file: BufWriter<File>,
    hasher: BlobHasher,
    size: u64,
}

impl Pack {
    pub fn create(path: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(1 << 18, fs_err::File::create(path)?.into_file());
        let output = Output { file, hasher: BlobHasher::default(), size: 0 };
        Ok(Self { path: path.to_owned(), output, compressor: CCtx::create(), ranges: Vec::new() })
    }

    pub fn add(&mut self, content: impl Read, size: u64) -> Result<Fingerprint> {
        let start = self.output.size;
        let mut encoder = zstd::Encoder::with_context(&mut self.output, &mut self.compressor);
        encoder.set_parameter(CParameter::CompressionLevel(1))?;
        encoder.set_pledged_src_size(Some(size))?;
        let fingerprint = Fingerprint::of(Fingerprint::buffered(content, size), |piece| encoder.write_all(piece))?;
        encoder.finish()?;
        self.ranges.push((fingerprint, start..self.output.size));
        Ok(fingerprint)
    }

    pub fn finish(mut self) -> Result<FinishedPack> {
        self.output.flush()?;
        let (digest, crc) = self.output.hasher.finish();
        Ok(FinishedPack { path: self.path, blob: Blob { digest, size: self.output.size }, crc, ranges: self.ranges })
    }
}

impl FinishedPack {
    /// Moves it into the store, unless it is empty.
    pub fn adopt(self, store: &Store) -> Result<Places> {
        if !self.ranges.is_empty() {
            store.adopt(&self.path, &self.blob.digest, self.crc)?;
        }
        let place = |range: Range<u64>| Place {
            holder: self.blob,
            offset: range.start,
            length: range.end - range.start,
            coding: Coding::Zstd,
        };
        Ok(self.ranges.into_iter().map(|(content, range)| (content, place(range))).collect())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
