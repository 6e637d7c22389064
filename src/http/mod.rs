//! HTTP with retries, mirrors and logins; resumed downloads; and a loopback server for the
//! resolvers that mlimg drives.

mod download;
pub mod loopback;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::util::settings::Settings;
use crate::util::{Login, Problem, WebUrl};
pub use download::{Download, range_header, starts_at};

const ATTEMPTS: u32 = 4;

pub struct Http {
    mirrors: BTreeMap<WebUrl, WebUrl>,
    certificates: Vec<PathBuf>,
    offline: bool,
    /// Made on first use: loading the system's certificates takes a while.
    client: OnceLock<Result<Client, String>>,
}

impl Http {
    pub fn new(settings: &Settings, offline: bool) -> Self {
        Self {
            mirrors: settings.mirrors.clone(),
            certificates: settings.certificates.clone(),
            offline,
            client: OnceLock::new(),
        }
    }

    pub fn require_network(&self) -> Result<()> {
        if self.offline {
            let problem = Problem::failed("it is not in the store, and --offline forbids the network");
            bail!(problem.hint("run the same command once without --offline"));
        }
        Ok(())
    }

    fn client(&self) -> Result<&Client> {
        self.require_network()?;
        let client = self.client.get_or_init(|| {
            let read = |path: &PathBuf| anyhow::Ok(reqwest::Certificate::from_pem_bundle(&fs_err::read(path)?)?);
            let extra =
                self.certificates.iter().map(read).collect::<Result<Vec<_>>>().map_err(|error| format!("{error:#}"))?;
            Client::builder()
                .tls_certs_merge(extra.into_iter().flatten())
                .user_agent(concat!("mlimg/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(Duration::from_secs(20))
                // The blocking client applies this to each read, not to the whole transfer.
                .timeout(Duration::from_secs(120))
                .referer(false)
                .build()
                .map_err(|error| format!("{:#}", anyhow!(error)))
        });
        client.as_ref().map_err(|error| anyhow!("cannot set up HTTPS: {error}"))
    }

    /// Sends what `request` makes, again after a lost connection, a 429 or a 5xx.
    pub fn send(&self, url: &WebUrl, request: impl Fn(&Client) -> RequestBuilder) -> Result<Response> {
        retry(ATTEMPTS, |result, _| is_transient(result), || self.send_once(url, |client| Ok(request(client))))
    }

    pub fn send_once(&self, url: &WebUrl, request: impl FnOnce(&Client) -> Result<RequestBuilder>) -> Result<Response> {
        // The query of an upload's or a redirect's URL may be a signature.
        let shown = &url.url()[..url::Position::AfterPath];
        tracing::debug!("requesting {shown}");
        request(self.client()?)?
            .send()
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {shown}"))
    }

    /// A GET through the mirrors, with the login known for the host. Any status is returned.
    pub fn get(&self, url: &WebUrl, headers: &HeaderMap) -> Result<Response> {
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
    std::thread::sleep(asked.unwrap_or(back_off(attempt)).min(Duration::from_secs(60)));
}

fn back_off(attempt: u32) -> Duration {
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
    let problem = Problem::failed(format!("{url} answered {status}"));
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        bail!(problem.hint("put a login for this host in ~/.netrc, or in the URL as https://USER:${TOKEN}@HOST"));
    }
    bail!(problem)
}
