//! A request of the step's, and the reply that it is sent.

use std::io::Read;

use anyhow::{Context, Result};
use bytes::Bytes;
use reqwest::Method;
use reqwest::header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, LAST_MODIFIED};

use crate::platform::http::server::{LONGEST_BODY, Responder};

pub struct Request {
    pub method: Method,
    pub target: String,
    pub headers: HeaderMap,
    /// Decoded.
    pub body: Vec<u8>,
}

impl Request {
    pub fn decode(request: hyper::Request<Bytes>) -> Result<Self> {
        let (head, body) = request.into_parts();
        let mut request =
            Self { method: head.method, target: head.uri.to_string(), headers: head.headers, body: Vec::new() };
        // git compresses its larger requests.
        if request.header("content-encoding") == Some("gzip") {
            request.headers.remove(CONTENT_ENCODING);
            flate2::read::GzDecoder::new(&*body).take(LONGEST_BODY as u64).read_to_end(&mut request.body)?;
        } else {
            request.body = body.into();
        }
        Ok(request)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The first byte and the length of the one range that it asks of so many bytes.
    pub fn range(&self, size: u64) -> Option<(u64, u64)> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        let (first, end) = match (first, last) {
            ("", count) => (size.saturating_sub(count.parse().ok()?), size),
            (first, "") => (first.parse().ok()?, size),
            (first, last) => (first.parse().ok()?, last.parse::<u64>().ok()?.saturating_add(1).min(size)),
        };
        Some((first, end.saturating_sub(first)))
    }
}

pub struct Head {
    pub status: u16,
    /// For `Cache-Control`.
    pub caching: &'static str,
    pub headers: Vec<(String, String)>,
    pub length: Option<u64>,
}

impl Head {
    /// Sends it with the body, or with the range of that which was asked for. `body_from` reads from a byte on.
    pub fn send<R: Read>(
        mut self,
        request: &Request,
        client: Responder,
        body_from: impl FnOnce(u64) -> Result<R>,
    ) -> Result<()> {
        if request.method == Method::HEAD {
            return client.send(self.to_response()?, std::io::empty());
        }
        let start = self.narrow_to_range(request);
        client.send(self.to_response()?, body_from(start)?.take(self.length.unwrap_or(u64::MAX)))
    }

    /// Returns the range's first byte.
    fn narrow_to_range(&mut self, request: &Request) -> u64 {
        let Some(size) = self.length.filter(|size| *size > 0 && self.status == 200) else { return 0 };
        let Some((first, length)) = request.range(size) else { return 0 };
        let range = if length == 0 { "*".to_owned() } else { format!("{first}-{}", first + length - 1) };
        self.status = if length == 0 { 416 } else { 206 };
        self.headers.push(("content-range".into(), format!("bytes {range}/{size}")));
        self.length = Some(length);
        first.min(size)
    }

    fn to_response(&self) -> Result<hyper::Response<()>> {
        // A client may give a file this time.
        let mut response = hyper::Response::builder().header(LAST_MODIFIED, "Sat, 01 Jan 2000 00:00:00 GMT");
        response = response.status(self.status).header(CACHE_CONTROL, self.caching);
        for (name, value) in &self.headers {
            response = response.header(name, value);
        }
        if let Some(length) = self.length {
            response = response.header(CONTENT_LENGTH, length);
        }
        response.body(()).context("a recorded response is not valid")
    }
}
