//! Writes a layer into the store.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;

use anyhow::{Result, ensure};

use super::gzip::GzipWriter;
use super::{Compression, END_OF_ARCHIVE, Ending, Entry, Layer, padding};
use crate::platform::store::{BlobWriter, Store};
use crate::report::progress::Task;

/// The same tar in zstd. One thread and a fixed level make its bytes the same everywhere.
pub fn to_zstd(store: &Store, layer: &Layer, level: i32) -> Result<Layer> {
    let task = Task::start(&format!("Compressing layer {}", layer.diff_id.short()), Some(layer.blob.size));
    let mut encoder = zstd::Encoder::new(store.writer()?, level)?;
    io::copy(&mut super::decompress(task.watch(store.open_blob(&layer.blob.digest)?))?, &mut encoder)?;
    Ok(Layer { blob: encoder.finish()?.commit()?, compression: Compression::Zstd, ..*layer })
}

/// What inflating a stream would give.
pub struct Inflated {
    pub ending: Ending,
    pub file: File,
}

/// The caller gives entries in path order, parents first.
pub struct LayerWriter<'a>(GzipWriter<BlobWriter<'a>>);

impl<'a> LayerWriter<'a> {
    pub fn new(store: &'a Store) -> Result<Self> {
        Self::on_cores(store, 1)
    }

    /// Its bytes are the same for any number of `workers`.
    pub fn on_cores(store: &'a Store, workers: usize) -> Result<Self> {
        Ok(Self(GzipWriter::new(store.writer()?, workers)?))
    }

    pub fn append(&mut self, entry: &Entry, mut content: impl Read) -> Result<()> {
        self.0.write_all(&entry.header())?;
        let size = io::copy(&mut content, &mut self.0)?;
        ensure!(size == entry.size(), "{} has {size} bytes, not {}", entry.path.display(), entry.size());
        Ok(self.0.write_all(padding(size))?)
    }

    /// Appends a file whose content is already a raw deflate stream, without recompressing it.
    /// Returns where the layer has the start of that stream unchanged.
    pub fn append_deflated(&mut self, entry: &Entry, stream: impl Read, crc: u32) -> Result<Range<u64>> {
        self.0.write_all(&entry.header())?;
        let start = self.0.output()?.size();
        let same = self.0.splice(stream, entry.size(), crc)?;
        self.0.write_all(padding(entry.size()))?;
        Ok(start..start + same)
    }

    /// The same for a stream that need not be inflated.
    pub fn append_inflated(&mut self, entry: &Entry, stream: impl Read, inflated: &Inflated, crc: u32) -> Result<()> {
        let mut content = &inflated.file;
        content.rewind()?;
        self.0.write_all(&entry.header())?;
        self.0.splice_with(stream, inflated.ending, content, (entry.size(), crc))?;
        Ok(self.0.write_all(padding(entry.size()))?)
    }

    /// A layer of entries that are already in tar form.
    pub fn of_tar(store: &'a Store, mut entries: impl Read, workers: usize) -> Result<Layer> {
        let mut writer = Self::on_cores(store, workers)?;
        io::copy(&mut entries, &mut writer.0)?;
        writer.finish()
    }

    pub fn finish(mut self) -> Result<Layer> {
        self.0.write_all(&END_OF_ARCHIVE)?;
        let (blob, diff_id) = self.0.finish()?;
        Ok(Layer { blob: blob.commit()?, diff_id, compression: Compression::Gzip, is_own: true })
    }
}
