//! Sparse files in the pax forms that GNU tar and macOS's tar write. The tar crate knows only the older GNU form.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::archive::{FREE_EXPANSION, check_expansion};

const MOST_PIECES: u64 = 1_000_000;

/// A sparse member under its own name, which reads as the whole file.
pub struct Sparse<R> {
    pub path: PathBuf,
    pub size: u64,
    stored: R,
    /// Where each piece that is still to be read starts and ends in the file.
    pieces: VecDeque<(u64, u64)>,
    position: u64,
}

/// `None` for any other member, of which nothing has then been read.
pub fn open<'e, 'a, R: Read>(entry: &'e mut tar::Entry<'a, R>) -> Result<Option<Sparse<&'e mut tar::Entry<'a, R>>>> {
    let mut path = entry.path()?.into_owned();
    let mut size = None;
    let mut numbers = Vec::new();
    let mut has_map_in_content = false;
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        match record.key().ok().and_then(|key| key.strip_prefix("GNU.sparse.")) {
            Some("name") => path = record.value()?.into(),
            Some("size" | "realsize") => size = Some(record.value()?.parse::<u64>()?),
            Some("major") => has_map_in_content = record.value()? == "1",
            Some("map" | "offset" | "numbytes") => {
                numbers.extend(record.value()?.split(',').map(str::parse).collect::<Result<Vec<u64>, _>>()?);
            }
            _ => {}
        }
    }
    let Some(size) = size else { return Ok(None) };
    check_expansion(FREE_EXPANSION, entry.size(), size)?;
    if has_map_in_content {
        numbers = read_map(entry).context("a sparse file's map is damaged")?;
    }
    let mut pieces = VecDeque::new();
    let mut reached = 0;
    for [start, length] in numbers.as_chunks().0 {
        let end = start.saturating_add(*length);
        ensure!(reached <= *start && end <= size, "the pieces of the sparse file {} overlap", path.display());
        pieces.push_back((*start, end));
        reached = end;
    }
    Ok(Some(Sparse { path, size, stored: entry, pieces, position: 0 }))
}

/// A count, and then a start and a length for each piece: a number to a line, padded to whole blocks.
fn read_map(stored: &mut impl Read) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut digits = String::new();
    loop {
        let mut block = [0; 512];
        stored.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                ensure!(digits.len() < 20, "a number is too long");
                digits.push(byte.into());
                continue;
            }
            numbers.push(std::mem::take(&mut digits).parse::<u64>()?);
            ensure!(numbers[0] <= MOST_PIECES, "it has more than {MOST_PIECES} pieces");
            if numbers.len() as u64 > 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

impl<R: Read> Read for Sparse<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pieces.pop_front_if(|(_, end)| *end <= self.position).is_some() {}
        let (start, end) = self.pieces.front().copied().unwrap_or((self.size, self.size));
        let count = if self.position < start {
            io::repeat(0).take(start - self.position).read(buffer)?
        } else {
            self.stored.by_ref().take(end - self.position).read(buffer)?
        };
        self.position += count as u64;
        Ok(count)
    }
}
