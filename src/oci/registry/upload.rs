//! Sends one blob, in whichever way the registry takes.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::blocking::{Body, Client, Response};
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderMap, LOCATION, RANGE};
use reqwest::{Method, StatusCode};

use super::auth::Request;
use super::endpoint::{ATTEMPTS, Endpoint};
use crate::platform::WebUrl;
use crate::platform::http::{self, Content, LARGE_BODY};
use crate::platform::store::{Blob, Store};
use crate::report::{Problem, progress::Task};

/// Under the 100 MB that proxies commonly allow.
const FIRST_CHUNK: u64 = 64 << 20;
const SMALLEST_CHUNK: u64 = 1 << 20;
/// As a chunk size: one PUT, which the most registries take.
pub const WHOLE: u64 = 0;

pub struct Upload<'a> {
    pub store: &'a Store,
    pub endpoint: &'a Endpoint,
    pub blob: &'a Blob,
    /// What last worked with this registry.
    pub chunk: &'a AtomicU64,
}

/// How one session ended, if not well.
struct Setback {
    reply: Result<Response>,
    /// How many bytes the request had.
    length: u64,
}

impl Upload<'_> {
    pub fn run(&self) -> Result<()> {
        let Blob { digest, size } = *self.blob;
        self.store.open_blob(&digest)?;
        let task = Arc::new(Task::start(&format!("Uploading blob {}", digest.short()), Some(size)));
        let (mut chunk, mut failures, mut tried) = (self.chunk.load(Ordering::Relaxed), 0, Vec::new());
        loop {
            let Err(Setback { reply, length }) = self.session(chunk, &task)? else {
                if size > SMALLEST_CHUNK || chunk != WHOLE {
                    self.chunk.store(chunk, Ordering::Relaxed);
                }
                return Ok(());
            };
            let status = reply.as_ref().ok().map(|reply| reply.status().as_u16());
            let smaller =
                [FIRST_CHUNK, 16 << 20, 4 << 20, SMALLEST_CHUNK].into_iter().find(|smaller| *smaller < length);
            let is_transient = http::is_transient(&reply) || status == Some(401);
            failures += u32::from(is_transient);
            // A server that refuses a body for its size often hangs up without saying so.
            let next = match status {
                Some(413 | 416) => smaller,
                None if failures % 2 == 0 => smaller,
                _ if is_transient || status == Some(403) => None,
                _ => Some(if chunk == WHOLE { FIRST_CHUNK } else { WHOLE }),
            };
            tried.push(chunk);
            match next.filter(|next| !tried.contains(next) || (*next == WHOLE && failures > 0 && tried.len() < 12)) {
                Some(next) => chunk = next,
                None if is_transient && failures < 2 * ATTEMPTS => {
                    http::pause(failures.min(ATTEMPTS), reply.as_ref().ok())
                }
                None => {
                    let refusal = reply
                        .and_then(|reply| self.endpoint.accepted(reply, "the upload"))
                        .err()
                        .context("the upload did not end")?;
                    let hint = Problem::of(&refusal).hint;
                    let problem = Problem::failed(format!(
                        "cannot upload the {} blob {digest}: {refusal:#}",
                        indicatif::HumanBytes(size)
                    ));
                    bail!(problem.hint(
                        hint.unwrap_or("no tag has moved, and the next push sends only what is still missing".into())
                    ));
                }
            }
        }
    }

    fn session(&self, chunk: u64, task: &Arc<Task>) -> Result<Result<(), Setback>> {
        let Blob { digest, size } = *self.blob;
        let opened = self
            .endpoint
            .accepted(self.endpoint.send(&Method::POST, "blobs/uploads/", &HeaderMap::new(), &[])?, "a new upload")?;
        let least = opened.headers().get("oci-chunk-min-length").and_then(|value| value.to_str().ok()?.parse().ok());
        let (mut place, mut offset, mut failures) =
            (next_place(&opened).context("the registry named no place to upload to")?, 0, 0);
        while chunk != WHOLE && offset < size {
            let end = size.min(offset + chunk.max(least.unwrap_or(0)));
            let reply = self.send(Method::PATCH, &place, offset..end, task);
            // ECR's `Range` stops advancing, so a chunk that is accepted counts as stored.
            if let Some(accepted) = reply.as_ref().ok().filter(|reply| reply.status().is_success()) {
                (place, offset, failures) = (next_place(accepted).unwrap_or(place), end, 0);
                continue;
            }
            failures += 1;
            let may_resume = offset > 0 && failures < ATTEMPTS && http::is_transient(&reply);
            if may_resume {
                http::pause(failures, reply.as_ref().ok());
            }
            match may_resume.then(|| self.progress(&place)).flatten() {
                Some((again, stored)) if (offset..=end).contains(&stored) => (place, offset) = (again, stored),
                _ => return Ok(Err(Setback { reply, length: end - offset })),
            }
        }
        let mut closing = place.url().clone();
        // Not through `query_pairs_mut`, which would spell a signed query anew.
        closing.set_query(Some(&format!(
            "{}digest={digest}",
            closing.query().map(|query| format!("{query}&")).unwrap_or_default()
        )));
        let reply = self.send(Method::PUT, &WebUrl::foreign(closing.as_str())?, offset..size, task);
        // The reply may have been lost after the blob was stored.
        let is_stored = reply.as_ref().is_ok_and(|reply| reply.status().is_success())
            || (http::is_transient(&reply) && self.endpoint.has(&format!("blobs/{digest}"))?);
        Ok(if is_stored { Ok(()) } else { Err(Setback { reply, length: size - offset }) })
    }

    /// Where an interrupted upload goes on, and how many bytes it has.
    fn progress(&self, place: &WebUrl) -> Option<(WebUrl, u64)> {
        let reply = self
            .endpoint
            .send_once(place, Request::new(&|client| Ok(client.get(place.url().clone()))))
            .ok()
            .filter(|reply| reply.status() == StatusCode::NO_CONTENT)?;
        let last: u64 = reply.headers().get(RANGE)?.to_str().ok()?.rsplit('-').next()?.parse().ok()?;
        Some((next_place(&reply).unwrap_or(place.clone()), last.checked_add(1)?))
    }

    fn send(&self, method: Method, place: &WebUrl, part: Range<u64>, task: &Arc<Task>) -> Result<Response> {
        let length = part.end - part.start;
        let open = || -> Result<Content> {
            let mut file = self.store.open_blob(&self.blob.digest)?;
            file.seek(SeekFrom::Start(part.start))?;
            task.reset_to(part.start);
            Ok(Box::new(Task::watch_shared(task.clone(), file.take(length))))
        };
        let is_large = length >= LARGE_BODY;
        let make = |client: &Client| {
            // This limit is for the whole request, so it allows for a link of one megabit.
            let request =
                client.request(method.clone(), place.url().clone()).timeout(Duration::from_secs(300 + (length >> 17)));
            let request = if method == Method::PATCH {
                request.header(CONTENT_RANGE, format!("{}-{}", part.start, part.end - 1))
            } else {
                request
            };
            let request = request.header(CONTENT_TYPE, "application/octet-stream").header(CONTENT_LENGTH, length);
            Ok(if is_large { request } else { request.body(Body::sized(open()?, length)) })
        };
        self.endpoint.send_once(place, Request { make: &make, large_body: is_large.then_some(&open) })
    }
}

/// It may be relative, or on another host.
fn next_place(reply: &Response) -> Option<WebUrl> {
    WebUrl::foreign(reply.url().join(reply.headers().get(LOCATION)?.to_str().ok()?).ok()?.as_str()).ok()
}
