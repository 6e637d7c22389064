//! Reads archives that anyone may have made, within limits that real ones do not reach.

use std::cell::Cell;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};

use super::decompress;
use crate::report::progress::Watched;

pub const FREE_EXPANSION: u64 = 2 << 30;
const LARGEST_RATIO: u64 = 200;
const LARGEST_HEADER: u64 = 1 << 20;
const LONGEST_PATH: usize = 4096;
const MOST_ENTRIES: u64 = 5_000_000;

pub type TarEntry<'a, 'b> = tar::Entry<'a, &'b mut dyn Read>;

/// Refuses a decompression bomb.
pub(super) fn check_expansion(free: u64, compressed: u64, expanded: u64) -> io::Result<()> {
    if expanded > compressed.saturating_mul(LARGEST_RATIO).saturating_add(free) {
        let limit = format!("{} GiB plus {LARGEST_RATIO} times its size", free >> 30);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it expands to more than {limit}")));
    }
    Ok(())
}

/// For the entry with this number, in a tar or a zip.
fn check_entry(number: u64, path: &[u8]) -> Result<()> {
    ensure!(number < MOST_ENTRIES, "it has more than {MOST_ENTRIES} entries");
    ensure!(path.len() <= LONGEST_PATH, "it has a path of more than {LONGEST_PATH} bytes");
    Ok(())
}

/// Visits the entries of a tar, which may be compressed.
pub fn each_entry(input: impl Read, visit: impl FnMut(&mut TarEntry) -> Result<()>) -> Result<()> {
    each_entry_within(FREE_EXPANSION, input, visit)
}

pub fn is_over_a_limit(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::FileTooLarge)
}

/// It may expand by `free` bytes, beside the usual ratio.
pub fn each_entry_within(
    free: u64,
    input: impl Read,
    mut visit: impl FnMut(&mut TarEntry) -> Result<()>,
) -> Result<()> {
    let (compressed, expanded, header_limit) = (Cell::new(0), Cell::new(0), Cell::new(LARGEST_HEADER));
    let input = Watched(input, |count| {
        compressed.set(compressed.get() + count);
        Ok(())
    });
    let mut content = Watched(decompress(input)?, |count| {
        expanded.set(expanded.get() + count);
        // The tar crate keeps long names and PAX records in memory, whatever size they state.
        if expanded.get() > header_limit.get() {
            let message = format!("an entry has more than {} MiB of headers", LARGEST_HEADER >> 20);
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        check_expansion(free, compressed.get(), expanded.get())
    });
    let mut archive = tar::Archive::new(&mut content as &mut dyn Read);
    for (number, entry) in (0..).zip(archive.entries()?) {
        let mut entry = match entry {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => return Err(error.into()),
            // The reader's own error would quote the bytes of whatever this is.
            entry => entry.ok().context("it is not a whole tar archive")?,
        };
        check_entry(number, &entry.path_bytes())?;
        let (start, is_sparse) = (expanded.get(), entry.header().entry_type().is_gnu_sparse());
        if is_sparse {
            // Its holes are made up by the reader, and so are never counted.
            let holes = entry.size().saturating_sub(entry.header().entry_size()?);
            expanded.set(start.saturating_add(holes));
            check_expansion(free, compressed.get(), expanded.get())?;
        }
        header_limit.set(u64::MAX);
        visit(&mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        ensure!(expanded.get() - start >= entry.size(), "it ends in the middle of {}", entry.path()?.display());
        header_limit.set(expanded.get() + LARGEST_HEADER);
    }
    Ok(())
}

/// Checks what a zip file's directory states, before any entry is inflated.
pub fn check_zip(archive: &rawzip::ZipArchive<impl rawzip::ReaderAt>) -> Result<()> {
    let (mut ranges, mut expanded, mut buffer) = (Vec::new(), 0u64, vec![0; rawzip::RECOMMENDED_BUFFER_SIZE]);
    let mut entries = archive.entries(&mut buffer);
    while let Some(entry) = entries.next_entry()? {
        check_entry(ranges.len() as u64, entry.file_path().as_ref())?;
        // A local header has at least 30 bytes.
        let start = entry.local_header_offset();
        ranges.push((start, start.saturating_add(30).saturating_add(entry.compressed_size_hint())));
        expanded = expanded.saturating_add(entry.uncompressed_size_hint());
    }
    ranges.sort_unstable();
    ensure!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0), "two of its entries overlap");
    Ok(check_expansion(FREE_EXPANSION, archive.end_offset(), expanded)?)
}
