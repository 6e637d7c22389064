//! Answers one run's requests: from the known responses, or by recording new ones.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderMap};
use url::Url;

use super::response::{Asked, KEPT_HEADERS, Response};
use super::secrets::Secrets;
use super::upstream::Outgoing;
use super::wire::{Request, write_chunk, write_head};
use crate::http::{Download, successful};
use crate::machine::Machine;
use crate::store::{Blob, PARALLEL_TRANSFERS};
use crate::util::{Problem, WebUrl, held, parallel};

/// A body up to this size is searched for secrets. A larger one is passed on as it comes.
const SEARCHED: u64 = 1 << 20;
/// With these the server would send a part of the body, none, or another encoding of it.
const NOT_SENT: &str = "accept-encoding connection content-length expect host if-match if-modified-since if-none-match \
    if-range keep-alive proxy-authorization proxy-connection range te transfer-encoding upgrade";

pub struct Tape<'a> {
    pub(super) machine: &'a Machine<'a>,
    known: BTreeMap<&'a Asked, &'a Response>,
    /// With none, nothing new is recorded.
    secrets: Option<Secrets>,
    asked: Mutex<BTreeMap<Asked, Arc<Mutex<Option<Response>>>>>,
    used_network: AtomicBool,
    used_known: AtomicBool,
    has_refused: AtomicBool,
    /// The first thing that fails the step, however its program takes it.
    refusal: Mutex<Option<anyhow::Error>>,
}

impl<'a> Tape<'a> {
    pub fn replaying(machine: &'a Machine<'a>, known: &'a [Response]) -> Self {
        let known = known.iter().map(|response| (&response.request, response)).collect();
        let (secrets, asked, used_network, used_known, has_refused, refusal) = Default::default();
        Self { machine, known, secrets, asked, used_network, used_known, has_refused, refusal }
    }

    pub fn recording(
        machine: &'a Machine<'a>,
        known: &'a [Response],
        secrets: BTreeMap<String, Option<String>>,
    ) -> Self {
        let mut tape = Self { secrets: Some(Secrets::new(secrets)), ..Self::replaying(machine, known) };
        tape.known.retain(|_, response| !response.is_outage());
        tape
    }

    /// Sorted by request.
    pub fn responses(&self) -> Vec<Response> {
        held(&self.asked).values().filter_map(|slot| held(slot).clone()).collect()
    }

    pub fn used_network(&self) -> bool {
        self.used_network.load(Ordering::Relaxed)
    }

    /// Whether a known response was used, and none was found to have changed on its server.
    pub fn may_be_outdated(&self) -> bool {
        self.used_known.load(Ordering::Relaxed) && !self.has_refused.load(Ordering::Relaxed)
    }

    pub fn take_refusal(&self) -> Option<anyhow::Error> {
        held(&self.refusal).take()
    }

    /// After an error the connection is of no more use.
    pub(super) fn answer(&self, request: &Request, url: &Url, client: &mut dyn Write) -> Result<()> {
        let asked = Asked::of(request, url);
        let slot = held(&self.asked).entry(asked.clone()).or_default().clone();
        let mut slot = held(&slot);
        if slot.as_ref().is_none_or(|response| response.is_outage() && self.secrets.is_some()) {
            let mut passed = None;
            match self.get(request, url, asked.clone(), &mut Tee { client, passed: &mut passed }) {
                Ok(response) => *slot = Some(response),
                // The program sees the download break, and may try again.
                Err(error) if passed.is_some() => {
                    tracing::warn!("{asked} broke off: {error:#}");
                    return Err(error);
                }
                Err(error) => {
                    held(&self.refusal).get_or_insert(error);
                    self.has_refused.store(true, Ordering::Relaxed);
                    // Not a 5xx, which the program would retry.
                    return write_head(client, 424, [].into_iter(), Some(0));
                }
            }
            if let Some(passed) = passed {
                return Ok(passed?);
            }
        }
        let response = slot.clone().context("there is no response")?;
        drop(slot);
        self.send(request, &response, client)
    }

    fn get(&self, request: &Request, url: &Url, asked: Asked, tee: &mut Tee) -> Result<Response> {
        // Whether uv sends a HEAD before a GET depends on which of its other requests was answered first.
        let is_head = request.method == Method::HEAD;
        let whole = || self.known.get(&Asked { method: Method::GET.to_string(), ..asked.clone() }).filter(|_| is_head);
        if let Some(known) = self.known.get(&asked).or_else(whole) {
            self.used_known.store(true, Ordering::Relaxed);
            let response = Response { request: asked, sha256: known.sha256.filter(|_| !is_head), ..(*known).clone() };
            return fetch(self.machine, &response).map(|()| response);
        }
        let Some(secrets) = &self.secrets else {
            let hint = "a step must ask the same on every run, whatever the time, the CPU or a random number says; \
                if this is a program's telemetry or its check for updates, turn that off";
            bail!(Problem::failed(format!("it asked for {asked}, which was not recorded")).hint(hint));
        };
        self.used_network.store(true, Ordering::Relaxed);
        self.record(secrets, request, url, asked.clone(), tee).with_context(|| format!("cannot record {asked}"))
    }

    fn record(&self, secrets: &Secrets, request: &Request, url: &Url, asked: Asked, tee: &mut Tee) -> Result<Response> {
        let mut headers = HeaderMap::new();
        for (name, value) in request.headers.iter().filter(|(name, _)| !NOT_SENT.split(' ').any(|it| it == *name)) {
            let value = secrets.reveal_in_header(&String::from_utf8_lossy(value.as_bytes()))?;
            headers.append(name, value.try_into().with_context(|| format!("its {name} is not one line of text"))?);
        }
        let body =
            str::from_utf8(&request.body).map_or(Ok(request.body.clone()), |it| secrets.reveal(it).map(Into::into))?;
        let (method, url) = (request.method.clone(), secrets.reveal(url.as_str())?.parse()?);
        let (mut reply, first) = match (Outgoing { method, url, headers, body }).send(self.machine, true) {
            Ok(both) => both,
            Err(error) if error.is::<Problem>() => return Err(error),
            // The step may do without, and then must on replay too.
            Err(error) => {
                tracing::warn!("{}", secrets.hide(&format!("{error:#}")));
                return Ok(Response::empty(asked, 502));
            }
        };
        let mut response = Response::empty(asked, reply.status().as_u16());
        // The Hub's client reads these from the redirect.
        let value = |name: &str| first.get(name).filter(|_| name.starts_with("x-")).or(reply.headers().get(name));
        let etag = value("x-repo-commit").and(Some("etag"));
        let kept = KEPT_HEADERS.split_whitespace().chain(etag);
        response.headers =
            kept.filter_map(|name| Some((name.into(), secrets.hide(value(name)?.to_str().ok()?)))).collect();
        // An error's page has the request's ID.
        if !reply.status().is_success() {
            return Ok(response);
        }
        response.size = value("content-length").and_then(|length| length.to_str().ok()?.parse().ok());
        if request.method == Method::HEAD {
            return Ok(response);
        }
        let (mut start, mut stored) = (Vec::new(), self.machine.store.writer()?);
        if reply.by_ref().take(SEARCHED).read_to_end(&mut start).is_err() {
            return Ok(Response::empty(response.request, 502));
        }
        if (start.len() as u64) < SEARCHED {
            if let Ok(text) = str::from_utf8(&start) {
                secrets.learn_from(&response.request.url, text);
                start = secrets.hide(text).into();
            }
            stored.write_all(&start)?;
        } else if request.header("range").is_some() {
            io::copy(&mut start.as_slice().chain(reply), &mut stored)?;
        } else {
            tee.copy(&response, start.as_slice().chain(reply), &mut stored)?;
        }
        let blob = stored.commit()?;
        (response.sha256, response.size) = (Some(blob.digest).filter(|_| blob.size > 0), Some(blob.size));
        Ok(response)
    }

    fn send(&self, request: &Request, response: &Response, client: &mut dyn Write) -> Result<()> {
        let Some(blob) = response.blob() else {
            let length = if request.method == Method::HEAD { response.size } else { Some(0) };
            return write_head(client, response.status, headers_of(response), length);
        };
        let mut body = self.machine.store.open_blob(&blob.digest)?;
        let (status, range, length) = match request.range(blob.size).filter(|_| response.status == 200) {
            None => (response.status, None, blob.size),
            Some((_, 0)) => (416, Some(format!("bytes */{}", blob.size)), 0),
            Some((first, length)) => {
                body.seek(SeekFrom::Start(first))?;
                (206, Some(format!("bytes {first}-{}/{}", first + length - 1, blob.size)), length)
            }
        };
        let range = range.as_deref().map(|range| ("content-range", range));
        write_head(client, status, headers_of(response).chain(range), Some(length))?;
        Ok(io::copy(&mut io::BufReader::with_capacity(1 << 17, body.take(length)), client).map(drop)?)
    }
}

fn headers_of(response: &Response) -> impl Iterator<Item = (&str, &str)> {
    response.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()))
}

/// Passes a large body on while it is stored, so that the program does not time out.
struct Tee<'a> {
    client: &'a mut dyn Write,
    /// Set once the program has been sent anything. The body is stored to its end even if the program has gone.
    passed: &'a mut Option<io::Result<()>>,
}

impl Tee<'_> {
    fn copy(&mut self, response: &Response, mut body: impl Read, stored: &mut impl Write) -> Result<()> {
        let head = write_head(self.client, response.status, headers_of(response), response.size);
        let (passed, mut buffer) = (self.passed.insert(head.map_err(io::Error::other)), vec![0; 1 << 17]);
        loop {
            let count = body.read(&mut buffer)?;
            stored.write_all(&buffer[..count])?;
            if passed.is_ok() {
                *passed = match response.size {
                    Some(_) => self.client.write_all(&buffer[..count]),
                    None => write_chunk(self.client, &buffer[..count]),
                };
            }
            if count == 0 {
                return Ok(());
            }
        }
    }
}

/// Brings the bodies into the store: from the shared cache, or from their servers if those still send the same.
pub fn fetch_all(machine: &Machine, responses: &[Response]) -> Result<Vec<Blob>> {
    let blobs: Vec<_> = responses.iter().filter_map(Response::blob).collect();
    let is_usable = |known: &Vec<Blob>| *known == blobs && blobs.iter().all(|blob| machine.store.has(blob));
    machine.store.memoize("responses", &blobs, is_usable, || {
        parallel::map(PARALLEL_TRANSFERS, responses, |response| fetch(machine, response)).map(|_| blobs.clone())
    })
}

/// No secret is sent for this, as the lock may be anyone's.
fn fetch(machine: &Machine, response: &Response) -> Result<()> {
    let Some(blob) = response.blob().filter(|blob| !machine.store.has(blob)) else { return Ok(()) };
    let Asked { url, method, accept, .. } = &response.request;
    let download = || {
        ensure!(method == "GET", "only a GET is sent again");
        let url = WebUrl::foreign(url)?;
        let download = Download { label: &url.file_name(), digest: Some(blob.digest), size: Some(blob.size) };
        download.run(machine.store, |headers| {
            let mut headers = headers.clone();
            headers.insert(ACCEPT, accept.as_deref().unwrap_or("*/*").try_into()?);
            let outgoing = Outgoing { method: Method::GET, url: url.url().clone(), headers, body: Vec::new() };
            successful(outgoing.send(machine, false)?.0, &url)
        })
    };
    download().map(drop).map_err(|error| {
        let problem =
            Problem::failed(format!("the recorded response to {} cannot be had: {error:#}", response.request));
        problem.hint("build from a bundle or with the shared cache, or record anew with `mlimg lock --upgrade`").into()
    })
}
