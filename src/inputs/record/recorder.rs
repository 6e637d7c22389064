//! Records one response: asks its server, resumes a body that is cut, and stores it.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{ETAG, HeaderMap, LAST_MODIFIED};
use reqwest::{Method, StatusCode};
use url::Url;

use super::arrival::{Arrival, End};
use super::git::{self, Tags};
use super::patience::Patience;
use super::response::{Asked, COMMIT, KEPT_HEADERS, Response};
use super::secrets::Secrets;
use super::tokens::{self, Service};
use super::upstream::{Outgoing, Redirects, Reply};
use crate::machine::Machine;
use crate::platform::held;
use crate::platform::http::{self, ATTEMPTS, starts_at};
use crate::platform::store::{Blob, BlobHasher};

const LARGEST_TOKEN_REPLY: u64 = 16 << 20;

/// What the requests of one run share.
pub struct Recorder<'a> {
    pub machine: &'a Machine<'a>,
    /// The step's own, and the tokens that services have handed out.
    pub secrets: Mutex<Secrets>,
    /// The token services that the step has been sent to.
    pub realms: Mutex<Vec<Url>>,
    pub patience: Patience,
    /// Whether the responses are for a lock that is to do without them, and so must be had again by their content.
    pub is_for_cutting: bool,
}

impl Recorder<'_> {
    pub fn note_realm(&self, response: &Response) {
        held(&self.realms).extend(response.headers.get("www-authenticate").and_then(|value| tokens::realm_in(value)));
    }

    pub fn record(
        &self,
        outgoing: &Outgoing,
        asked: Asked,
        service: Option<Service>,
        arrival: &Arrival,
    ) -> Result<End> {
        let is_git = self.is_for_cutting && git::protocol::repository_of(&asked.url).is_some();
        let commit = git::protocol::wants(&outgoing.body).next().filter(|_| is_git);
        let request = &outgoing.body;
        let mut outgoing = outgoing.clone();
        if commit.is_some() {
            outgoing.body = git::protocol::without_thin_pack(request);
        }
        let reply = outgoing.clone().send(self.machine, Redirects::KeepPlain, &self.patience)?;
        let mut response = self.head_of(&reply, asked);
        self.note_realm(&response);
        if response.is_outage() {
            let cause = format!("its server answered {}", reply.last.status());
            return Ok(End::Failed(cause, Some(Response { size: None, ..response })));
        }
        if outgoing.method == Method::HEAD {
            return Ok(End::Recorded(response));
        }
        let store = self.machine.store;
        let mut body = Body { file: store.temporary_file()?, hasher: BlobHasher::default(), length: 0, arrival };
        // A token must be known as a secret before the step can use it.
        if service.is_none() && commit.is_none() {
            arrival.begin(response.clone(), body.file.reopen()?);
        }
        self.complete(&mut body, &outgoing, reply.last)?;
        if let Some(commit) = commit.filter(|_| response.is_success())
            && let Some(pack) = git::rewrite(store, request, body.file.reopen()?, Tags::All)?
        {
            store.put(request.as_slice())?;
            response.set_body(pack.blob);
            response.headers.insert(COMMIT.into(), commit.into());
            response.headers.extend((!pack.tags.is_empty()).then(|| (git::ADDED_TAGS.into(), pack.tags)));
            return Ok(End::Recorded(response));
        }
        if let Some(service) = service.filter(|_| body.length <= LARGEST_TOKEN_REPLY) {
            let real = fs_err::read(body.file.path())?;
            if let Some((kept, tokens)) = service.without_tokens(&response.request.url, &real) {
                tokens.into_iter().for_each(|(name, token)| held(&self.secrets).add(&name, token.into()));
                response.set_body(store.put(kept.as_slice())?);
                return Ok(End::RecordedWithout(response, real.into()));
            }
        }
        let (digest, crc) = body.hasher.finish();
        store.adopt(body.file.path(), &digest, crc)?;
        response.set_body(Blob { digest, size: body.length });
        Ok(End::Recorded(response))
    }

    fn head_of(&self, reply: &Reply, asked: Asked) -> Response {
        let mut response = Response::empty(asked, reply.last.status().as_u16());
        let text = |headers: &HeaderMap, name: &str| Some(headers.get(name)?.to_str().ok()?.to_owned());
        // The Hub's client reads its own headers from the redirect.
        let value = |name: &str| {
            text(&reply.first, name).filter(|_| name.starts_with("x-")).or_else(|| text(reply.last.headers(), name))
        };
        let etag = value(COMMIT).and(Some("etag"));
        for name in KEPT_HEADERS.split_whitespace().chain(etag) {
            let kept = value(name).map(|value| held(&self.secrets).hide(&value));
            response.headers.extend(kept.map(|value| (name.to_owned(), value)));
        }
        // ollama takes a blob's address from this header, whatever the status. The signed one would expire.
        let url = &response.request.url;
        if reply.was_redirected && url.contains("/v2/") && url.contains("/blobs/") {
            response.headers.insert("location".into(), url.clone());
        }
        response.size = value("content-length").and_then(|length| length.parse().ok());
        response
    }

    /// Asks for the rest until there is none, for as long as attempts get further.
    fn complete(&self, body: &mut Body, outgoing: &Outgoing, mut reply: reqwest::blocking::Response) -> Result<()> {
        let version =
            |reply: &reqwest::blocking::Response| [ETAG, LAST_MODIFIED].map(|name| reply.headers().get(name).cloned());
        let first_version = version(&reply);
        let first_status = reply.status();
        let size = reply.content_length();
        let mut failures = 0;
        loop {
            let before = body.length;
            let mut position = if starts_at(&reply, body.length) { body.length } else { 0 };
            let cut = self.patience.read(reply, |bytes| body.take(&mut position, bytes))?;
            let is_whole = position == body.length && size.is_none_or(|size| size == position);
            if cut.is_none() && is_whole {
                return Ok(());
            }
            failures = if body.length > before { 1 } else { failures + 1 };
            if failures == ATTEMPTS || !http::only_reads(outgoing.method.as_str(), outgoing.url.path()) {
                bail!("its body broke off after {} bytes", body.length);
            }
            std::thread::sleep(http::back_off(failures));
            let mut again = outgoing.clone();
            if let Some(size) = size.filter(|_| body.length > 0 && first_status == StatusCode::OK) {
                again.headers.extend(http::range_header(body.length, size)?);
            }
            reply = again.send(self.machine, Redirects::KeepPlain, &self.patience)?.last;
            let status = reply.status();
            ensure!(
                status == first_status || starts_at(&reply, body.length),
                "its body broke off, and then came {status}"
            );
            // A body that starts again is compared, but the rest of one cannot be.
            ensure!(status == first_status || version(&reply) == first_version, "it changed while it was downloaded");
        }
    }
}

struct Body<'a> {
    file: tempfile::NamedTempFile,
    hasher: BlobHasher,
    length: u64,
    arrival: &'a Arrival,
}

impl Body<'_> {
    /// `bytes` are the body's from `position` on. The step may have read some of them already.
    fn take(&mut self, position: &mut u64, bytes: &[u8]) -> Result<()> {
        let (repeated, new) = bytes.split_at((self.length - *position).min(bytes.len() as u64) as usize);
        let mut earlier = vec![0; repeated.len()];
        self.file.as_file().read_exact_at(&mut earlier, *position)?;
        ensure!(earlier == repeated, "it changed while it was downloaded");
        self.file.write_all(new).context("cannot write to the store")?;
        self.hasher.update(new);
        self.length += new.len() as u64;
        *position += bytes.len() as u64;
        self.arrival.grow(new.len());
        Ok(())
    }
}
