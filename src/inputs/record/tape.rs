//! Answers one run's requests: from the known responses, or by recording new ones.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Cursor, Seek, SeekFrom};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Scope;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use url::Url;

use super::arrival::{Arrival, End, Start};
use super::bodies::Fetcher;
use super::headers;
use super::patience::{Abandoned, Patience};
use super::recorder::Recorder;
use super::repeats::{Occasion, Repeats, Source};
use super::response::{Asked, Made, Response, ZSTD, mask_of};
use super::secrets::{STAND_IN_START, Secrets};
use super::tokens::Service;
use super::upstream::{Outgoing, is_loopback};
use super::wire::{Head, Request};
use crate::format::Format;
use crate::machine::Machine;
use crate::machine::sandbox::HostPorts;
use crate::platform::held;
use crate::platform::http::{self, server::Responder};
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;

/// In a replay nothing changes, so a step that waits for that would never end.
const MOST_REPEATS: u32 = 1000;

/// Without it, conda's clients ask for the channel's whole list, which mlimg can cut.
const INDEX_OF_SHARDS: &str = "/repodata_shards.msgpack.zst";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// For a build that has no lock.
    Relaying,
    Recording,
    /// The same, for a lock that will have its indexes cut.
    Discovering,
    Replaying,
}

pub struct Tape<'a> {
    recorder: Recorder<'a>,
    fetcher: Fetcher<'a>,
    pub mode: Mode,
    format: Format,
    known: BTreeMap<Asked, &'a Response>,
    asked: Mutex<BTreeMap<Asked, Repeats>>,
    /// Whether a known response was used, and none was found to have changed on its server.
    may_be_outdated: AtomicBool,
    /// The first thing that fails the step, however its program takes it.
    refusal: Mutex<Option<anyhow::Error>>,
    /// In a replay, the first request that has no response.
    unknown: OnceLock<Asked>,
}

impl<'a> Tape<'a> {
    pub fn new(fetcher: Fetcher<'a>, mode: Mode, format: Format, known: &'a [Response], secrets: Secrets) -> Self {
        let usable = known.iter().filter(|response| mode == Mode::Replaying || !response.is_outage());
        let recorder = Recorder {
            machine: fetcher.machine,
            secrets: Mutex::new(secrets),
            realms: Mutex::default(),
            patience: Patience::default(),
            is_for_cutting: mode == Mode::Discovering,
        };
        Self {
            recorder,
            fetcher,
            mode,
            format,
            known: usable.map(|response| (response.request.without_tokens(), response)).collect(),
            asked: Mutex::default(),
            may_be_outdated: false.into(),
            refusal: Mutex::default(),
            unknown: OnceLock::new(),
        }
    }

    pub(super) fn machine(&self) -> &Machine<'a> {
        self.recorder.machine
    }

    /// The ports on which the step's 127.0.0.1 is this machine's.
    pub(super) fn host_ports(&self) -> HostPorts {
        if self.mode != Mode::Replaying && self.machine().grants.host_network {
            return HostPorts::All;
        }
        let urls = self.known.keys().filter_map(|asked| asked.url.parse::<Url>().ok());
        HostPorts::Only(urls.filter(is_loopback).filter_map(|url| url.port_or_known_default()).collect::<BTreeSet<_>>())
    }

    /// The hashes of the apt release files that were cut from signed ones.
    pub(super) fn cut_releases(&self) -> Vec<Digest> {
        let signed = |response: &&Response| match response.made {
            Some(Made::Page { signed, .. }) => signed,
            _ => None,
        };
        self.known.values().filter_map(signed).collect()
    }

    pub(super) fn step_has_ended(&self, has_succeeded: bool) {
        self.recorder.patience.step_has_ended(has_succeeded);
    }

    /// Sorted by request. Of one that was made again, the last answer counts.
    pub fn responses(&self) -> Vec<Response> {
        self.responses_to(|_| true)
    }

    pub fn responses_to(&self, is_wanted: impl Fn(&Asked) -> bool) -> Vec<Response> {
        let response = |repeats: &Repeats| match &repeats.source {
            Source::Known(response) => Some(Response::clone(response)),
            Source::Server(arrival) => match arrival.end()? {
                End::Recorded(response) | End::RecordedWithout(response, _) => Some(response),
                End::Failed(..) => None,
            },
        };
        let wanted = |(asked, repeats)| is_wanted(asked).then(|| response(repeats))?;
        let mut all: Vec<_> = held(&self.asked).iter().filter_map(wanted).collect();
        // A made response may have answered several.
        all.sort_by(|one, other| one.request.cmp(&other.request));
        all.dedup();
        all
    }

    /// Whether the step may do better if none of the known responses is used.
    pub fn may_be_outdated(&self) -> bool {
        self.may_be_outdated.load(Ordering::Relaxed)
    }

    pub fn first_unknown(&self) -> Option<&Asked> {
        self.unknown.get()
    }

    pub(super) fn refuse(&self, error: anyhow::Error) {
        held(&self.refusal).get_or_insert(error);
    }

    pub(super) fn has_refused(&self) -> bool {
        held(&self.refusal).is_some()
    }

    /// What fails the step in place of its own `result`.
    pub fn verdict<T>(&self, result: &Result<T>) -> Option<anyhow::Error> {
        held(&self.refusal).take().or_else(|| {
            let problem = self.outage(result.is_ok()).or_else(|| self.ambiguity())?;
            self.may_be_outdated.store(false, Ordering::Relaxed);
            Some(problem.into())
        })
    }

    fn ambiguity(&self) -> Option<Problem> {
        let all = held(&self.asked);
        let (asked, _) = all.iter().find(|(_, repeats)| self.mode != Mode::Relaying && repeats.is_ambiguous())?;
        let problem = Problem::failed(format!("it got different answers to {asked}, and a lock can hold only one"));
        Some(problem.hint("make each of those requests in a step of its own, or add a query that tells them apart"))
    }

    /// A request whose last try got no whole answer. What the step made of that would be in the image for good.
    fn outage(&self, has_succeeded: bool) -> Option<Problem> {
        held(&self.asked).iter().find_map(|(asked, repeats)| {
            let Source::Server(arrival) = &repeats.source else { return None };
            let End::Failed(cause, _) = arrival.end()? else { return None };
            // A step that fails takes its requests with it.
            if !has_succeeded && cause == Abandoned.to_string() {
                return None;
            }
            let hint = "an outage is never pinned, so try again when that server answers. If it is gone for good, \
                        take it out of the step, or name another for it under [mirrors] in mlimg's settings";
            Some(Problem::failed(format!("cannot record {asked}: {cause}")).hint(hint))
        })
    }

    /// After an error the connection is of no more use.
    pub(super) fn answer<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        request: &Request,
        url: &Url,
        client: Responder,
    ) -> Result<()> {
        if let Some(token) = text::token_in_path(url.as_str()) {
            held(&self.recorder.secrets).add_token_of_path(token, mask_of(token));
        }
        let asked = Asked::of(request, url, &held(&self.recorder.secrets), self.format);
        let source = self.source(scope, request, url, asked).and_then(|source| self.with_body(source, request, url));
        let arrival = match source {
            Ok(Source::Server(arrival)) => arrival,
            Ok(Source::Known(response)) => return self.send_stored(request, &response, client),
            Err(error) => {
                self.refuse(error);
                // Not a 5xx, which the program would retry.
                return self.head(424, &BTreeMap::new(), Some(0)).send(request, client, |_| Ok(std::io::empty()));
            }
        };
        // A range of a body cannot be told without its length.
        match arrival.start(|head| head.size.is_some() || request.header("range").is_none()) {
            Start::Growing(head, mut body) => self.head_of(&head, head.size).send(request, client, |start| {
                body.position = start;
                Ok(body)
            }),
            Start::Ended(End::Recorded(response) | End::Failed(_, Some(response))) => {
                self.send_stored(request, &response, client)
            }
            Start::Ended(End::RecordedWithout(response, real)) => {
                let rest = |start: u64| Ok(Cursor::new(&real[start as usize..]));
                self.head_of(&response, Some(real.len() as u64)).send(request, client, rest)
            }
            Start::Ended(End::Failed(cause, None)) => bail!(cause),
        }
    }

    fn source<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        request: &Request,
        url: &Url,
        asked: Asked,
    ) -> Result<Source> {
        let occasion = Occasion {
            credentials: headers::credentials(&request.headers),
            only_reads: http::only_reads(request.method.as_str(), url.path()),
            is_for_a_range: request.header("range").is_some(),
        };
        let anew = || {
            if self.mode == Mode::Discovering && url.path().ends_with(INDEX_OF_SHARDS) {
                return Ok(Source::Known(Response::empty(asked.clone(), 404).into()));
            }
            self.record(scope, request, url, asked.clone()).map(Source::Server)
        };
        let mut all = held(&self.asked);
        let Some(repeats) = all.get_mut(&asked) else {
            let source = self.known(&asked).map_or_else(anew, |response| Ok(Source::Known(response.into())))?;
            all.insert(asked, Repeats::first(source.clone(), occasion));
            return Ok(source);
        };
        repeats.count += 1;
        if self.mode == Mode::Replaying {
            if repeats.count > MOST_REPEATS {
                let problem =
                    Problem::failed(format!("it asked {MOST_REPEATS} times for {asked}, which cannot change"));
                bail!(problem.hint("record it anew with `mlimg lock --upgrade`"));
            }
        } else if repeats.is_worth_asking_again(occasion, self.mode != Mode::Relaying) {
            repeats.answer_from(anew()?, occasion);
        }
        Ok(repeats.source.clone())
    }

    fn known(&self, asked: &Asked) -> Option<Response> {
        // Whether uv sends a HEAD before a GET depends on which of its other requests was answered first.
        let is_head = asked.is_head();
        let whole = || self.known.get(&asked.as_get()).filter(|_| is_head);
        let made = || asked.loosely().iter().filter_map(|loose| self.known.get(loose)).find(|it| it.made.is_some());
        let known = self.known.get(asked).or_else(whole).or_else(made)?;
        self.may_be_outdated.store(true, Ordering::Relaxed);
        self.recorder.note_realm(known);
        if known.made.is_some() {
            return Some((*known).clone());
        }
        Some(Response { request: asked.clone(), sha256: known.sha256.filter(|_| !is_head), ..(*known).clone() })
    }

    /// The step's own URL has what the lock hides, such as a token in its path.
    fn with_body(&self, source: Source, request: &Request, url: &Url) -> Result<Source> {
        if let Source::Known(response) = &source {
            if response.is_pack() {
                self.machine().store.put(request.body.as_slice())?;
            }
            let has_secret = held(&self.recorder.secrets).any_is_in(url.as_str());
            let url = if has_secret { &response.request.url } else { url.as_str() };
            // Recording anew would move every pin of the step, which only `--upgrade` may.
            self.fetcher.one(response, url).inspect_err(|_| self.may_be_outdated.store(false, Ordering::Relaxed))?;
        }
        Ok(source)
    }

    fn record<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        request: &Request,
        url: &Url,
        asked: Asked,
    ) -> Result<Arc<Arrival>> {
        if self.mode == Mode::Replaying {
            self.unknown.get_or_init(|| asked.clone());
            let hint = "a step must ask the same on every run, whatever the time, the CPU or a random number says; \
                        if this is a program's telemetry or its check for updates, turn that off";
            bail!(Problem::failed(format!("it asked for {asked}, which was not recorded")).hint(hint));
        }
        if is_loopback(url) && !self.machine().grants.host_network {
            let problem = Problem::failed(format!("it asked for {asked}, which is on this machine"));
            bail!(problem.hint("pass --network host, or give that server a name under [mirrors] in mlimg's settings"));
        }
        if request.header("authorization").is_some_and(|login| login.contains(STAND_IN_START)) {
            bail!("{asked} needs a token that was not kept");
        }
        let outgoing = Outgoing::of(request, url);
        let service = Service::asked_by(request, url, &held(&self.recorder.realms));
        let arrival = Arc::new(Arrival::default());
        let shared = arrival.clone();
        scope.spawn(move || {
            let end = self.recorder.record(&outgoing, asked.clone(), service, &shared).unwrap_or_else(|error| {
                let cause = held(&self.recorder.secrets).hide(&format!("{error:#}"));
                // Such as a link-local address, or --offline. No second try does better.
                if error.is::<Problem>() {
                    self.may_be_outdated.store(false, Ordering::Relaxed);
                    self.refuse(
                        Problem { message: format!("cannot record {asked}: {cause}"), ..Problem::of(&error) }.into(),
                    );
                }
                End::Failed(cause, None)
            });
            shared.finish(end);
        });
        Ok(arrival)
    }

    fn head(&self, status: u16, headers: &BTreeMap<String, String>, length: Option<u64>) -> Head {
        let secrets = held(&self.recorder.secrets);
        // A client that may store a response must still ask each time, or its requests would depend on the clock.
        let caching = if self.format.records_unnoticed { "no-cache" } else { "no-store" };
        let headers = headers.iter().map(|(name, value)| (name.clone(), secrets.reveal(value))).collect();
        Head { status, caching, headers, length }
    }

    fn head_of(&self, response: &Response, length: Option<u64>) -> Head {
        self.head(response.status, &response.headers, length)
    }

    fn send_stored(&self, request: &Request, response: &Response, client: Responder) -> Result<()> {
        if let Some(text) = response.page() {
            let is_compressed = response.headers.get("content-type").is_some_and(|kind| kind == ZSTD);
            let bytes = if is_compressed { zstd::encode_all(text.as_bytes(), 1)? } else { text.into() };
            let rest = |start: u64| Ok(&bytes[start as usize..]);
            return self.head_of(response, Some(bytes.len() as u64)).send(request, client, rest);
        }
        let store = self.machine().store;
        let Some(blob) = response.blob().filter(|blob| response.is_success() || store.has(blob)) else {
            let length = if request.method == Method::HEAD { response.size } else { Some(0) };
            return self.head_of(response, length).send(request, client, |_| Ok(std::io::empty()));
        };
        // The step might take a broken connection for an answer.
        let mut body = store.open_blob(&blob.digest).map_err(|error| self.refuse(error)).ok().context("no body")?;
        self.head_of(response, Some(blob.size)).send(request, client, |start| {
            body.seek(SeekFrom::Start(start))?;
            Ok(body)
        })
    }
}
