//! HTTP/1.1 as the step's programs speak it.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, ensure};
use reqwest::header::{CONTENT_ENCODING, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, StatusCode};

const LONGEST_HEAD: u64 = 64 << 10;
const LONGEST_BODY: u64 = 64 << 20;

pub struct Request {
    pub method: Method,
    pub target: String,
    pub headers: HeaderMap,
    /// Decoded.
    pub body: Vec<u8>,
    pub keeps_alive: bool,
}

impl Request {
    /// `None` once the client has hung up.
    pub fn read(stream: &mut io::BufReader<impl Read + Write>) -> Result<Option<Self>> {
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            ensure!((head.len() as u64) < LONGEST_HEAD, "a request has more than 64 KiB of headers");
            if stream.by_ref().take(LONGEST_HEAD).read_until(b'\n', &mut head)? == 0 {
                return Ok(None);
            }
        }
        let mut room = [httparse::EMPTY_HEADER; 128];
        let mut parsed = httparse::Request::new(&mut room);
        ensure!(parsed.parse(&head)?.is_complete(), "a request is cut short");
        let mut headers = HeaderMap::new();
        for header in parsed.headers.iter() {
            headers.append(HeaderName::try_from(header.name)?, HeaderValue::try_from(header.value)?);
        }
        let (method, target) = (parsed.method.unwrap_or_default().parse()?, parsed.path.unwrap_or_default().into());
        let mut request = Self { method, target, headers, body: Vec::new(), keeps_alive: parsed.version == Some(1) };
        request.keeps_alive &= !request.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close"));
        if request.header("expect").is_some() {
            stream.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        request.read_body(stream)?;
        Ok(Some(request))
    }

    fn read_body(&mut self, stream: &mut impl BufRead) -> Result<()> {
        let mut body = Vec::new();
        let mut append = |stream: &mut dyn Read, length: u64| {
            ensure!(length <= LONGEST_BODY - body.len() as u64, "a request has a body of more than 64 MiB");
            Ok(stream.take(length).read_to_end(&mut body)?)
        };
        if self.header("transfer-encoding").is_none() {
            append(stream, self.header("content-length").unwrap_or("0").parse()?)?;
        } else {
            loop {
                let mut line = String::new();
                stream.by_ref().take(1024).read_line(&mut line)?;
                let length = u64::from_str_radix(line.split(';').next().unwrap_or_default().trim(), 16)?;
                append(stream, length)?;
                stream.read_exact(&mut [0; 2])?;
                if length == 0 {
                    break;
                }
            }
        }
        // git compresses its larger requests.
        if self.header("content-encoding") == Some("gzip") {
            self.headers.remove(CONTENT_ENCODING);
            flate2::read::GzDecoder::new(body.as_slice()).take(LONGEST_BODY).read_to_end(&mut self.body)?;
        } else {
            self.body = body;
        }
        Ok(())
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
        client: &mut dyn Write,
        body_from: impl FnOnce(u64) -> Result<R>,
    ) -> Result<()> {
        if request.method == Method::HEAD {
            return self.write(client, false);
        }
        let start = self.narrow_to_range(request);
        let is_chunked = self.length.is_none() && request.keeps_alive;
        self.write(client, is_chunked)?;
        let mut body = body_from(start)?.take(self.length.unwrap_or(u64::MAX));
        let mut buffer = vec![0; 1 << 17];
        loop {
            let count = body.read(&mut buffer)?;
            if is_chunked {
                client.write_all(&[format!("{count:x}\r\n").as_bytes(), &buffer[..count], b"\r\n"].concat())?;
            } else {
                client.write_all(&buffer[..count])?;
            }
            if count == 0 {
                return Ok(());
            }
        }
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

    fn write(&self, client: &mut dyn Write, is_chunked: bool) -> Result<()> {
        let Self { status, caching, .. } = self;
        let reason =
            StatusCode::from_u16(*status).context("a status is not valid")?.canonical_reason().unwrap_or("Other");
        // A client may give a file this time.
        let mut text = format!("HTTP/1.1 {status} {reason}\r\nLast-Modified: Sat, 01 Jan 2000 00:00:00 GMT\r\n");
        text += &format!("Cache-Control: {caching}\r\n");
        text.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        text.extend(self.length.map(|length| format!("Content-Length: {length}\r\n")));
        text.extend(is_chunked.then_some("Transfer-Encoding: chunked\r\n"));
        Ok(client.write_all((text + "\r\n").as_bytes())?)
    }
}
