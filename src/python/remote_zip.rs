//! Reading a wheel's metadata without downloading the wheel.

use std::cell::RefCell;
use std::io;

use anyhow::{Context, Result, ensure};
use rawzip::{ReaderAt, ZipLocator};
use reqwest::header::CONTENT_RANGE;

use super::index::PackageFile;
use super::{Link, Metadata, Wheel};
use crate::http::{self, Http};
use crate::util::WebUrl;

const WINDOW: u64 = 1 << 20;

/// From the index's sidecar file, or else by ranges. An error means: download the wheel.
pub fn remote_metadata(http: &Http, offer: &PackageFile) -> Result<Metadata> {
    let Link::Url(url) = &offer.link else { anyhow::bail!("it is a local file") };
    if offer.has_sidecar {
        let mut sidecar = url.url().clone();
        sidecar.set_path(&format!("{}.metadata", sidecar.path()));
        if let Ok(bytes) = http.bytes(&sidecar.as_str().parse()?) {
            return Ok(Metadata::parse(&String::from_utf8_lossy(&bytes)));
        }
    }
    let ask_size = || {
        let response = http.get(url, &http::range_header(0, 1)?)?;
        let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
        range.and_then(|range| range.rsplit('/').next()?.parse().ok()).context("the server does not serve ranges")
    };
    let size = offer.size.map_or_else(ask_size, Ok)?;
    ensure!(size > 2 * WINDOW, "it is small");
    let reader = Ranges { http, url, size, window: RefCell::default() };
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    Wheel::new(ZipLocator::new().locate_in_reader(reader, &mut buffer, size).map_err(|(_, error)| error)?)?
        .metadata(&offer.parsed)
}

struct Ranges<'a> {
    http: &'a Http,
    url: &'a WebUrl,
    size: u64,
    /// The bytes last fetched, and their offset.
    window: RefCell<(u64, Vec<u8>)>,
}

impl Ranges<'_> {
    fn fetch(&self, start: u64) -> Result<Vec<u8>> {
        let response = self.http.get(self.url, &http::range_header(start, start + WINDOW)?)?;
        ensure!(http::starts_at(&response, start), "the server does not serve ranges");
        http::body(response)
    }
}

impl ReaderAt for Ranges<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut window = self.window.borrow_mut();
        if offset < self.size && !(window.0..window.0 + window.1.len() as u64).contains(&offset) {
            // All that is wanted is near the end, so the first window usually has it.
            let start = offset.min(self.size - WINDOW);
            *window = (start, self.fetch(start).map_err(io::Error::other)?);
        }
        let mut rest = window.1.get(offset.saturating_sub(window.0) as usize..).unwrap_or_default();
        io::Read::read(&mut rest, buffer)
    }
}
