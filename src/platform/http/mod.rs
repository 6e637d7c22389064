//! HTTP with retries, mirrors and logins; resumed downloads; and a loopback server for the
//! resolvers that mlimg drives.

mod download;
mod guard;
mod large_body;
pub mod loopback;
pub mod server;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::blocking::{Client, ClientBuilder, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap, RETRY_AFTER};
use reqwest::{Method, StatusCode};

use crate::platform::settings::Settings;
use crate::platform::{Login, WebUrl, held};
use crate::report::Problem;
use crate::text;
pub use download::{Download, Joined, range_header, starts_at};
pub use guard::check as require_not_link_local;
pub use large_body::{Content, LARGE_BODY};

pub const ATTEMPTS: u32 = 4;
/// The Hub counts requests in windows of five minutes.
const LONGEST_WINDOW: Duration = Duration::from_mins(5);

/// Whether a request may have this machine's login for its host.
#[derive(Clone, Copy, PartialEq)]
pub enum Logins {
    Lent,
    Withheld,
}

pub struct Http {
    mirrors: BTreeMap<WebUrl, WebUrl>,
    certificates: Vec<PathBuf>,
    offline: bool,
    /// The addresses of some names in the requests of steps.
    hosts: BTreeMap<String, IpAddr>,
    /// An address, and those to try in turn if it fails.
    fallbacks: Mutex<BTreeMap<WebUrl, Vec<WebUrl>>>,
    /// Made on first use: loading the system's certificates takes a while.
    client: OnceLock<Result<Client, String>>,
    /// For the requests of steps.
    relaying: OnceLock<Result<Client, String>>,
    for_large_bodies: OnceLock<Result<reqwest::Client, String>>,
}

impl Http {
    pub fn new(settings: &Settings, offline: bool) -> Self {
        Self {
            mirrors: settings.mirrors.clone(),
            certificates: settings.certificates.clone(),
            offline,
            hosts: BTreeMap::new(),
            fallbacks: Mutex::default(),
            client: OnceLock::new(),
            relaying: OnceLock::new(),
            for_large_bodies: OnceLock::new(),
        }
    }

    pub fn with_hosts(self: &Arc<Self>, hosts: BTreeMap<String, IpAddr>) -> Arc<Self> {
        if hosts == self.hosts {
            return self.clone();
        }
        let settings =
            Settings { mirrors: self.mirrors.clone(), certificates: self.certificates.clone(), ..Settings::default() };
        Self { hosts, ..Self::new(&settings, self.offline) }.into()
    }

    pub fn require_network(&self) -> Result<()> {
        if self.offline {
            let problem = Problem::failed("it is not in the store, and --offline forbids the network");
            bail!(problem.hint("run the same command once without --offline"));
        }
        Ok(())
    }

    /// The one in `place`, which `finish` makes from the settings that all clients share.
    fn client_in<'a, C>(
        &self,
        place: &'a OnceLock<Result<C, String>>,
        finish: impl FnOnce(reqwest::ClientBuilder) -> reqwest::Result<C>,
    ) -> Result<&'a C> {
        self.require_network()?;
        let make = || {
            let read = |path: &PathBuf| anyhow::Ok(reqwest::Certificate::from_pem_bundle(&fs_err::read(path)?)?);
            let extra = self.certificates.iter().map(read).collect::<Result<Vec<_>>>()?;
            let builder = reqwest::Client::builder()
                .tls_certs_merge(extra.into_iter().flatten())
                .user_agent(concat!("mlimg/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(Duration::from_secs(20))
                .referer(false);
            anyhow::Ok(finish(builder)?)
        };
        let client = place.get_or_init(|| make().map_err(|error| format!("{error:#}")));
        client.as_ref().map_err(|error| anyhow!("cannot set up HTTPS: {error}"))
    }

    /// Sends what `request` makes, again after a lost connection, a 429 or a 5xx.
    pub fn send(&self, url: &WebUrl, request: impl Fn(&Client) -> RequestBuilder) -> Result<Response> {
        retry(ATTEMPTS, |result, _| is_transient(result), || self.send_once(url, |client| Ok(request(client))))
    }

    pub fn send_once(&self, url: &WebUrl, request: impl FnOnce(&Client) -> Result<RequestBuilder>) -> Result<Response> {
        self.send_once_with(url, request, None)
    }

    /// `content` is a body of [`LARGE_BODY`] bytes or more, whose length the request states.
    pub fn send_once_with(
        &self,
        url: &WebUrl,
        request: impl FnOnce(&Client) -> Result<RequestBuilder>,
        content: Option<Content>,
    ) -> Result<Response> {
        // The query of an upload's or a redirect's URL may be a signature.
        let shown = &url.url()[..url::Position::AfterPath];
        tracing::debug!("requesting {shown}");
        let request = request(self.client_in(&self.client, blocking)?)?;
        let reply = match content {
            None => request.send().map_err(|error| error.without_url().into()),
            Some(content) => {
                let client = self.client_in(&self.for_large_bodies, |it| it.pool_max_idle_per_host(0).build())?;
                large_body::send(client, &request.build().map_err(reqwest::Error::without_url)?, content)
            }
        };
        reply.with_context(|| format!("cannot reach {shown}"))
    }

    /// From now on, what cannot be had below `first` is asked of `others`.
    pub fn fall_back(&self, first: &WebUrl, others: &[WebUrl]) {
        held(&self.fallbacks).insert(first.clone(), others.to_vec());
    }

    /// A GET through the mirrors, with the login known for the host. Any status is returned.
    pub fn get(&self, url: &WebUrl, headers: &HeaderMap) -> Result<Response> {
        let elsewhere = |(first, others): (&WebUrl, &Vec<WebUrl>)| {
            let rest = url.url().as_str().strip_prefix(first.as_folder())?.strip_prefix('/')?;
            Some(others.iter().flat_map(|other| other.below(rest)).collect::<Vec<_>>())
        };
        let others = held(&self.fallbacks).iter().rev().find_map(elsewhere).unwrap_or_default();
        others.iter().fold(self.get_from(url, headers), |result, other| match result {
            Ok(reply) if reply.status().is_success() => Ok(reply),
            _ => self.get_from(other, headers),
        })
    }

    /// The same, for a service that limits how often it is asked. It goes on for about five minutes.
    pub fn get_patiently(&self, url: &WebUrl, headers: &HeaderMap) -> Result<Response> {
        let is_busy = |result: &Result<Response>| match result {
            Ok(reply) => [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&reply.status()),
            Err(error) => error
                .chain()
                .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
                .any(|error| error.kind() == std::io::ErrorKind::ConnectionRefused),
        };
        let first = self.get(url, headers);
        if !is_busy(&first) {
            return first;
        }
        // Those that were turned away ask again one at a time.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = held(&TURN);
        tracing::info!("{} is busy, so mlimg will ask again for some minutes", url.url().authority());
        retry(12, |result, _| is_busy(result), || self.get(url, headers))
    }

    fn get_from(&self, url: &WebUrl, headers: &HeaderMap) -> Result<Response> {
        let url = self.mirrored(url)?;
        let login = login_for(&url);
        self.send(&url, |client| {
            let request = client.get(url.url().clone()).headers(headers.clone());
            match &login {
                Some(login) => request.basic_auth(&login.user, Some(&login.password)),
                None => request,
            }
        })
    }

    /// A step's request or one for the Hub, through the mirrors. It follows no redirect, and reaches no link-local address.
    pub fn relay(
        &self,
        method: &Method,
        asked: &WebUrl,
        headers: &HeaderMap,
        body: &[u8],
        logins: Logins,
    ) -> Result<Response> {
        let url = self.mirrored(asked)?;
        let address = url.url().host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
        address.into_iter().try_for_each(guard::check)?;
        let guarded = |builder: reqwest::ClientBuilder| {
            let builder = builder.redirect(reqwest::redirect::Policy::none());
            blocking(builder.dns_resolver(Arc::new(guard::Resolver { hosts: self.hosts.clone() })))
        };
        // This machine's logins are for reading, so a step cannot publish with them.
        let reads = only_reads(method.as_str(), url.url().path());
        let login = login_for(&url).filter(|_| logins == Logins::Lent && reads && !headers.contains_key(AUTHORIZATION));
        let request = |_: &Client| {
            let request = self.client_in(&self.relaying, guarded)?.request(method.clone(), url.url().clone());
            let request = request.headers(headers.clone());
            let request = if body.is_empty() { request } else { request.body(body.to_vec()) };
            Ok(login.iter().fold(request, |request, login| request.basic_auth(&login.user, Some(&login.password))))
        };
        let send = || self.send_once(&url, request).map_err(guard::refusal_in);
        retry(if reads { ATTEMPTS } else { 1 }, |result, _| is_transient(result), send)
    }

    /// The body of a successful GET.
    pub fn bytes(&self, url: &WebUrl) -> Result<Vec<u8>> {
        body(successful(self.get(url, &HeaderMap::new())?, url)?).with_context(|| format!("cannot read {url}"))
    }

    pub fn mirrored(&self, url: &WebUrl) -> Result<WebUrl> {
        // In reverse order the longest matching prefix comes first.
        for (prefix, mirror) in self.mirrors.iter().rev() {
            if let Some(rest) = url.url().as_str().strip_prefix(prefix.as_folder())
                && (rest.is_empty() || rest.starts_with('/'))
            {
                return format!("{}{rest}", mirror.as_folder()).parse();
            }
        }
        Ok(url.clone())
    }
}

fn blocking(builder: reqwest::ClientBuilder) -> reqwest::Result<Client> {
    // This kind of client applies it to each read, not to the whole transfer.
    ClientBuilder::from(builder).timeout(Duration::from_secs(120)).build()
}

/// Whether a request changes nothing on its server, and so may be sent again.
pub fn only_reads(method: &str, path: &str) -> bool {
    ["GET", "HEAD"].contains(&method) || path.ends_with("/git-upload-pack")
}

/// Sends until `is_worth_repeating`, which is told the attempt's number, says no.
pub fn retry(
    attempts: u32,
    is_worth_repeating: impl Fn(&Result<Response>, u32) -> bool,
    send: impl Fn() -> Result<Response>,
) -> Result<Response> {
    for attempt in 1..attempts {
        match send() {
            result if is_worth_repeating(&result, attempt) => pause(attempt, result.as_ref().ok()),
            result => return result,
        }
    }
    send()
}

/// Whether the same request may do better later.
pub fn is_transient(result: &Result<Response>) -> bool {
    result.as_ref().map_or_else(
        |error| error.downcast_ref::<reqwest::Error>().is_some_and(|error| !error.is_builder() && !error.is_redirect()),
        |reply| {
            reply.status().is_server_error()
                || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&reply.status())
        },
    )
}

/// Waits as long as `reply` asks, or else longer with each attempt.
pub fn pause(attempt: u32, reply: Option<&Response>) {
    let asked = reply.and_then(|reply| reply.headers().get(RETRY_AFTER)?.to_str().ok()).and_then(|text| {
        let until = || {
            jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(text)
                .ok()?
                .duration_since(jiff::Timestamp::now())
                .try_into()
                .ok()
        };
        text.parse().ok().map(Duration::from_secs).or_else(until)
    });
    let usual = asked.unwrap_or(back_off(attempt)).min(Duration::from_secs(60));
    let window = reply.filter(|reply| reply.status() == StatusCode::TOO_MANY_REQUESTS).and_then(rest_of_window);
    if let Some(window) = window {
        tracing::info!("A server limits how often it is asked, so mlimg waits {} s", window.as_secs());
    }
    std::thread::sleep(window.unwrap_or_default().max(usual));
}

/// From a header such as `RateLimit: "api";r=0;t=10`.
fn rest_of_window(reply: &Response) -> Option<Duration> {
    let header = reply.headers().get("ratelimit")?.to_str().ok()?;
    let seconds = header.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")?.parse().ok())?;
    Some(Duration::from_secs(seconds).min(LONGEST_WINDOW))
}

pub fn back_off(attempt: u32) -> Duration {
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(125)).with_jitter().without_max_times();
    delays.build().nth(attempt as usize).unwrap_or_default()
}

pub fn login_for(url: &WebUrl) -> Option<Login> {
    url.login().or_else(|| netrc_login(url))
}

fn netrc_login(url: &WebUrl) -> Option<Login> {
    static NETRC: OnceLock<Option<netrc::Netrc>> = OnceLock::new();
    let entry = NETRC.get_or_init(|| netrc::Netrc::new().ok()).as_ref()?.hosts.get(url.url().host_str()?)?;
    Some(Login { user: entry.login.clone(), password: entry.password.clone() })
}

/// Reads a reply that is a document rather than a download.
pub fn body(response: Response) -> Result<Vec<u8>> {
    use std::io::Read;
    const LIMIT: u64 = 128 << 20;
    let mut bytes = Vec::new();
    response.take(LIMIT + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() as u64 <= LIMIT, "the reply is over {} MiB", LIMIT >> 20);
    Ok(bytes)
}

/// Turns a status that is not a success into an error.
pub fn successful(response: Response, url: &WebUrl) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let problem = Problem::failed(format!("{url} answered {status}{}", reasons(response)));
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        bail!(problem.hint("put a login for this host in ~/.netrc, or in the URL as https://USER:${TOKEN}@HOST"));
    }
    bail!(problem)
}

/// What a server says of its refusal, each reason after a colon: a registry's errors, a bucket's message or plain text.
pub fn reasons(response: Response) -> String {
    use serde_json::Value;
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut std::io::Read::take(response, 1 << 16), &mut bytes).ok();
    let (said, plain) = (String::from_utf8_lossy(&bytes), |value: &Value| {
        value.as_str().map_or_else(|| value.to_string(), str::to_owned)
    });
    let found: Vec<_> = match serde_json::from_str::<Value>(&said) {
        Ok(reply) => {
            let errors = reply["errors"].as_array().into_iter().flatten().take(3).chain([&reply]);
            let parts =
                errors.flat_map(|error| ["message", "detail", "details", "error_description"].map(|key| &error[key]));
            parts.filter(|part| !part.is_null()).map(plain).collect()
        }
        Err(_) if said.trim_start().starts_with('<') => said
            .split_once("<Message>")
            .and_then(|(_, rest)| rest.split('<').next())
            .map(str::to_owned)
            .into_iter()
            .collect(),
        Err(_) => said.trim().lines().take(1).map(str::to_owned).collect(),
    };
    let shown =
        |reason: &String| format!(": {}", reason.replace(char::is_control, " ").chars().take(300).collect::<String>());
    text::join(found.iter().filter(|reason| !reason.is_empty()).map(shown), "")
}
