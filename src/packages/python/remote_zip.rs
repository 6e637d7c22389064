//! Reading parts of a wheel without downloading it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use rawzip::{ReaderAt, ZipLocator};
use reqwest::header::CONTENT_RANGE;

use super::Wheel;
use crate::platform::WebUrl;
use crate::platform::http::{self, Http};

const WINDOW: u64 = 128 << 10;
const MOST_IN_MEMORY: u64 = 64 << 20;

/// Returns the wheel and its size. It fails for a small file, which is sooner downloaded.
pub fn open<'a>(http: &'a Http, url: &'a WebUrl, size: Option<u64>) -> Result<(Wheel<Ranges<'a>>, u64)> {
    let ask_size = || {
        let response = http.get(url, &http::range_header(0, 1)?)?;
        let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
        let size = range.and_then(|range| range.rsplit('/').next()?.parse().ok());
        // Only a connection whose reply was read is used again.
        size.inspect(|_| drop(io::copy(&mut response.take(2), &mut io::sink())))
            .context("the server does not serve ranges")
    };
    let size = size.map_or_else(ask_size, Ok)?;
    ensure!(size > 2 * WINDOW, "it is small");
    let reader = Ranges { http, url, size, fetched: RefCell::default() };
    // The list of files is at the end, and mostly the files that describe the wheel too.
    reader.read_at(&mut [0], size - WINDOW)?;
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipLocator::new().locate_in_reader(reader, &mut buffer, size).map_err(|(_, error)| error)?;
    Ok((Wheel::checked(archive)?, size))
}

pub struct Ranges<'a> {
    http: &'a Http,
    url: &'a WebUrl,
    size: u64,
    /// By their offsets.
    fetched: RefCell<BTreeMap<u64, Vec<u8>>>,
}

impl Ranges<'_> {
    fn fetch(&self, start: u64, end: u64) -> Result<Vec<u8>> {
        let held: usize = self.fetched.borrow().values().map(Vec::len).sum();
        ensure!(held as u64 + (end - start) <= MOST_IN_MEMORY, "too much of it is needed");
        let (response, mut bytes) = (self.http.get(self.url, &http::range_header(start, end)?)?, Vec::new());
        ensure!(http::starts_at(&response, start), "the server does not serve ranges");
        response.take(end - start + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == end - start, "the server sent another range");
        Ok(bytes)
    }
}

impl ReaderAt for Ranges<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let before =
            self.fetched.borrow().range(..=offset).next_back().map(|(start, bytes)| (*start, bytes.len() as u64));
        let start = match before.unwrap_or_default() {
            _ if offset >= self.size => return Ok(0),
            (start, length) if offset < start + length => start,
            (start, length) => {
                // A reader that goes on where it was is likely to go on further.
                let wanted = if offset == start + length { WINDOW.max(4 * length).min(8 << 20) } else { WINDOW };
                let next = self.fetched.borrow().range(offset..).next().map_or(self.size, |(start, _)| *start);
                let bytes = self.fetch(offset, next.min(offset.saturating_add(wanted))).map_err(io::Error::other)?;
                self.fetched.borrow_mut().insert(offset, bytes);
                offset
            }
        };
        (&self.fetched.borrow()[&start][(offset - start) as usize..]).read(buffer)
    }
}
