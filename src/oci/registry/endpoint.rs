//! One repository on one host, and requests to it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use backon::{BlockingRetryable, ConstantBuilder};
use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode};

use super::auth::{Authenticator, Request, is_refusal};
use crate::platform::WebUrl;
use crate::platform::http::{self, Download, Http};
use crate::platform::store::{Blob, Digest, Store, Supplier};
use crate::report::Problem;

pub const ATTEMPTS: u32 = 6;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// The registry will not take this content, however often it is sent.
#[derive(Debug, derive_more::Display)]
pub struct Rejected(String);

impl std::error::Error for Rejected {}

pub struct Endpoint {
    http: Arc<Http>,
    scheme: OnceLock<&'static str>,
    pub host: String,
    pub repository: String,
    authenticator: Authenticator,
}

impl Endpoint {
    /// `place` is `[http[s]://]host/repository`, and `actions` are `pull` or `pull,push`.
    pub fn new(http: &Arc<Http>, place: &str, actions: &str) -> Self {
        let (stated, rest) = place.split_once("://").unwrap_or(("", place));
        let (host, repository) = rest.split_once('/').unwrap_or((rest, ""));
        let scheme = match stated {
            "http" => "http".into(),
            "" if is_loopback(host) => OnceLock::new(),
            _ => "https".into(),
        };
        let authenticator = Authenticator::new(http, host, repository, actions, None);
        Self { http: http.clone(), scheme, host: host.to_owned(), repository: repository.to_owned(), authenticator }
    }

    /// The same, with a token that may also pull from the repository `other`.
    pub fn also_reading(&self, other: &str) -> Self {
        let authenticator = Authenticator::new(&self.http, &self.host, &self.repository, "pull,push", Some(other));
        Self { scheme: self.scheme.clone(), authenticator, ..Self::new(&self.http, &self.place(), "pull") }
    }

    /// In the form that `new` takes.
    pub fn place(&self) -> String {
        let scheme = if self.scheme.get() == Some(&"http") && !is_loopback(&self.host) { "http://" } else { "" };
        format!("{scheme}{}/{}", self.host, self.repository)
    }

    pub fn url(&self, path: &str) -> Result<WebUrl> {
        if self.scheme.get().is_none() {
            let plain: WebUrl = format!("http://{}/v2/", self.host).parse()?;
            // This is how a TLS server answers plain HTTP.
            let is_tls =
                self.http.send(&plain, |client| client.get(plain.url().clone()))?.status() == StatusCode::BAD_REQUEST;
            self.scheme.get_or_init(|| if is_tls { "https" } else { "http" });
        }
        let scheme = self.scheme.get().unwrap_or(&"https");
        WebUrl::foreign(&format!("{scheme}://{}/v2/{}/{path}", self.host, self.repository))
    }

    /// The login goes only to this host. An upload may be sent on to another.
    pub fn send_once(&self, url: &WebUrl, request: Request) -> Result<Response> {
        if url.url().origin() == self.url("")?.url().origin() {
            self.authenticator.send(url, request)
        } else {
            request.send_without_login(&self.http, url)
        }
    }

    /// For a request that does no harm twice. Any status is returned.
    pub fn send(&self, method: &Method, path: &str, headers: &HeaderMap, body: &[u8]) -> Result<Response> {
        let url = self.url(path)?;
        // A token can run out between being issued and being shown.
        let is_late =
            |result: &Result<Response>| result.as_ref().is_ok_and(|reply| reply.status() == StatusCode::UNAUTHORIZED);
        let make = |client: &Client| {
            let request = client.request(method.clone(), url.url().clone()).headers(headers.clone());
            let has_body = ![Method::GET, Method::HEAD].contains(method);
            Ok(if has_body { request.header("content-length", body.len()).body(body.to_vec()) } else { request })
        };
        let is_worth_repeating = |result: &_, attempt| http::is_transient(result) || (attempt < 3 && is_late(result));
        http::retry(ATTEMPTS, is_worth_repeating, || self.send_once(&url, Request::new(&make)))
    }

    /// Turns a status that is no success into an error, with the registry's own reasons.
    pub fn accepted(&self, response: Response, what: &str) -> Result<Response> {
        let (host, status) = (&self.host, response.status());
        if status.is_success() {
            return Ok(response);
        }
        if is_refusal(status) {
            bail!(self.authenticator.refusal(response));
        }
        let message = format!("{host} answered {status} to {what} in {}{}", self.repository, http::reasons(response));
        if matches!(status.as_u16(), 400 | 415 | 422) { bail!(Rejected(message)) } else { bail!(message) }
    }

    /// `None` if the repository does not have it.
    pub fn look_up(&self, method: &Method, path: &str, headers: &HeaderMap) -> Result<Option<Response>> {
        let mut headers = headers.clone();
        if path.starts_with("manifests/") {
            headers.insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
        }
        let response = self.send(method, path, &headers, &[])?;
        (response.status() != StatusCode::NOT_FOUND).then(|| self.accepted(response, path)).transpose()
    }

    pub fn has(&self, path: &str) -> Result<bool> {
        Ok(self.look_up(&Method::HEAD, path, &HeaderMap::new())?.is_some())
    }

    /// By its tag or its digest.
    pub fn manifest(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let read =
            || self.look_up(&Method::GET, &format!("manifests/{name}"), &HeaderMap::new())?.map(http::body).transpose();
        let broke_off = |error: &anyhow::Error| error.is::<std::io::Error>();
        read.retry(ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(5)).when(broke_off).call()
    }

    pub fn put_manifest(&self, name: &str, content: &[u8]) -> Result<Response> {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, crate::oci::image::media_type_of(content)?.try_into()?)]);
        let put = || {
            self.accepted(
                self.send(&Method::PUT, &format!("manifests/{name}"), &headers, content)?,
                &format!("the manifest {name}"),
            )
        };
        // While another client uploads the same blob, a registry may for a moment not know that it has it.
        let is_passing = |error: &anyhow::Error| error.is::<Rejected>() && error.to_string().contains("blob unknown");
        let mut response = put();
        for attempt in 0..3 {
            if response.as_ref().is_err_and(is_passing) {
                http::pause(attempt, None);
                response = put();
            }
        }
        let response = response?;
        let stored = response
            .headers()
            .get("docker-content-digest")
            .and_then(|value| value.to_str().ok()?.parse::<Digest>().ok());
        if let Some(other) = stored.filter(|stored| *stored != Digest::of(content)) {
            bail!("{} changed the manifest {} into {other}", self.host, Digest::of(content));
        }
        Ok(response)
    }

    pub fn missing(&self, path: &str) -> Problem {
        Problem::failed(format!("{} has no {path} in {}", self.host, self.repository))
            .hint("check the image's name and tag")
    }
}

impl Supplier for Endpoint {
    fn supply(&self, store: &Store, blob: &Blob) -> Result<()> {
        let (label, path) = (format!("blob {}", blob.digest.short()), format!("blobs/{}", blob.digest));
        // Each attempt starts at the registry, because the signed URL it redirects to expires.
        let request =
            |headers: &HeaderMap| Ok(self.look_up(&Method::GET, &path, headers)?.ok_or_else(|| self.missing(&path))?);
        Download { label: &label, digest: Some(blob.digest), size: Some(blob.size) }.run(store, request).map(drop)
    }
}

fn is_loopback(host: &str) -> bool {
    url::Url::parse(&format!("http://{host}")).is_ok_and(|url| match url.host() {
        Some(url::Host::Domain(name)) => name == "localhost",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    })
}
