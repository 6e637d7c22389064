//! What a lock has of one exchange.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use super::secrets::{STAND_IN_START, Secrets};
use super::wire::Request;
use super::{git, headers};
use crate::format::Format;
use crate::packages::apt::InSnapshot;
use crate::packages::source;
use crate::platform::http;
use crate::platform::store::{Blob, Digest};
use crate::text;
use crate::text::is_default;

/// The headers that programs act on. The others hold times, request IDs and cookies.
pub const KEPT_HEADERS: &str = "content-disposition content-encoding content-type docker-content-digest link location \
    www-authenticate x-error-code x-error-message x-linked-etag x-linked-size x-repo-commit";

/// The parameters of a query that grant access.
const SIGNATURES: &str = "access_token api_key apikey auth jwt key password private_token sig signature token \
    x-amz-credential x-amz-security-token x-amz-signature x-goog-credential x-goog-signature";

/// Starts what a URL has in the place of a signature or a token.
const HIDDEN: &str = "hidden-";

/// The Hub sends this header, and mlimg gives it to a pack of git's.
pub const COMMIT: &str = "x-repo-commit";

/// A made page of this type is compressed as it is sent.
pub const ZSTD: &str = "application/zstd";

/// All of a request that decides its answer.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Asked {
    pub url: String,
    pub method: String,
    pub accept: Option<String>,
    pub git_protocol: Option<String>,
    /// git asks without its login first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub login: bool,
    pub body: Option<Digest>,
    /// Of the [headers that the step has chosen](headers::chosen).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<Digest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Response {
    pub status: u16,
    /// Of the body, if it has one.
    #[serde(default, serialize_with = "crate::platform::store::bare_digest_if_any")]
    pub sha256: Option<Digest>,
    pub size: Option<u64>,
    pub request: Asked,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
    /// If it was not recorded as it is, but made from a lock's packages. It then answers any client of its URL.
    #[serde(default, skip_serializing_if = "is_default")]
    pub made: Option<Made>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Made {
    /// A part of an index. For an apt release file, `signed` is the hash of the text that its signature stands for.
    Page { text: String, signed: Option<Digest> },
    /// A package, and whether its server can be expected to keep that.
    File { lasts: bool, snapshot: Option<InSnapshot> },
}

impl Asked {
    pub fn get(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            method: "GET".into(),
            accept: None,
            git_protocol: None,
            login: false,
            body: None,
            headers: None,
        }
    }

    /// The request of a page's form in JSON, where it has two.
    pub fn get_json(url: &str) -> Self {
        Self { accept: Some("json".into()), ..Self::get(url) }
    }

    /// The requests of the [made](Made) responses that would answer it, the best first.
    pub fn loosely(&self) -> Vec<Self> {
        let takes_json = self.accept.as_ref().is_some_and(|accept| accept.contains("json"));
        match self.method.as_str() {
            "GET" | "HEAD" if takes_json => vec![Self::get_json(&self.url), Self::get(&self.url)],
            "GET" | "HEAD" => vec![Self::get(&self.url)],
            _ => Vec::new(),
        }
    }

    pub fn of(request: &Request, url: &Url, secrets: &Secrets, format: Format) -> Self {
        let body = match str::from_utf8(&request.body) {
            Ok(text) if format.records_unnoticed && url.path().ends_with("/objects/batch") => {
                Digest::of(secrets.hide(&in_order(text).unwrap_or(text.to_owned())))
            }
            Ok(text) => Digest::of(secrets.hide(text)),
            Err(_) => Digest::of(&request.body),
        };
        let header = |name| request.header(name).filter(|value| *value != "*/*").map(str::to_owned);
        Self {
            url: without_signatures(&secrets.hide(url.as_str())),
            method: request.method.to_string(),
            accept: header("accept"),
            git_protocol: header("git-protocol"),
            login: request.header("authorization").is_some(),
            body: (!request.body.is_empty()).then_some(body),
            headers: headers::chosen(&request.headers, secrets).filter(|_| format.records_unnoticed),
        }
    }

    /// A lock of version 2 has them as they were asked.
    pub fn without_tokens(&self) -> Self {
        Self { url: without_token_in_path(&self.url), ..self.clone() }
    }

    /// If not, its answer may depend on who asks, or on how often it was asked before.
    pub fn has_one_answer_for_all(&self) -> bool {
        http::only_reads(&self.method, &self.url) && !self.login && self.headers.is_none()
    }

    pub fn is_head(&self) -> bool {
        self.method == "HEAD"
    }

    pub fn as_get(&self) -> Self {
        Self { method: "GET".into(), ..self.clone() }
    }

    pub fn as_head(&self) -> Self {
        Self { method: "HEAD".into(), ..self.clone() }
    }

    /// Whether only the step can tell the whole URL.
    pub fn has_hidden_parts(&self) -> bool {
        [&format!("={HIDDEN}"), &format!("/t/{HIDDEN}"), STAND_IN_START].iter().any(|sign| self.url.contains(sign))
    }
}

/// git-lfs lists its ways to transfer, and the files that it wants, in another order on each run.
fn in_order(batch: &str) -> Option<String> {
    let mut batch: serde_json::Value = serde_json::from_str(batch).ok()?;
    let lists = batch.as_object_mut()?.values_mut().filter_map(serde_json::Value::as_array_mut);
    lists.for_each(|list| list.sort_by_cached_key(ToString::to_string));
    Some(batch.to_string())
}

impl fmt::Display for Asked {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.method, self.url)
    }
}

/// Whether a parameter of a query with this name grants access.
pub fn is_signature(name: &str) -> bool {
    SIGNATURES.split_whitespace().any(|known| known.eq_ignore_ascii_case(name))
}

/// A hash takes the place of each, so that two requests stay apart.
fn without_signatures(url: &str) -> String {
    let Some((start, query)) = url.split_once('?') else { return url.to_owned() };

    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        Some((name, value)) if is_signature(name) && !value.contains(STAND_IN_START) => {
            format!("{name}={}", mask_of(value))
        }
        _ => pair.to_owned(),
    });
    format!("{start}?{}", text::join(pairs, "&"))
}

pub fn mask_of(token: &str) -> String {
    format!("{HIDDEN}{}", Digest::of(token).short())
}

fn without_token_in_path(url: &str) -> String {
    match text::token_in_path(url) {
        Some(token) => url.replace(token, &mask_of(token)),
        None => url.to_owned(),
    }
}

impl Response {
    pub fn empty(request: Asked, status: u16) -> Self {
        Self { status, sha256: None, size: None, request, headers: BTreeMap::new(), made: None }
    }

    /// The file of a source that is a download, as a step would have got it.
    pub fn of_source(pin: &source::Pin) -> Option<Self> {
        let request = Asked::get(pin.url.as_ref()?.url().as_str());
        Some(Self { sha256: Some(pin.sha256?), size: Some(pin.size?), ..Self::empty(request, 200) })
    }

    /// The text of a page that was made from a lock.
    pub fn page(&self) -> Option<&str> {
        if let Some(Made::Page { text, .. }) = &self.made { Some(text) } else { None }
    }

    pub fn commit(&self) -> Option<&str> {
        self.headers.get(COMMIT).map(String::as_str)
    }

    /// Whether its body has a pack that mlimg has rewritten.
    pub fn is_pack(&self) -> bool {
        self.commit().is_some() && git::protocol::repository_of(&self.request.url).is_some()
    }

    /// For a file of the Hub's at `url`, the address that stays when its branch moves.
    pub fn address_by_commit(&self, url: &str) -> Option<String> {
        let (repository, rest) = url.split_once("/resolve/")?;
        let (_, path) = rest.split_once('/')?;
        Some(format!("{repository}/resolve/{}/{path}", self.commit()?))
    }

    /// Whether a machine with only the lock can expect to get its body, years from now.
    pub fn lasts(&self) -> bool {
        let url = &self.request.url;
        match &self.made {
            Some(Made::Page { .. }) => true,
            Some(Made::File { lasts, .. }) => *lasts,
            None if self.request.login || self.request.has_hidden_parts() => false,
            None => self.is_pack() || self.address_by_commit(url).is_some() || url.ends_with(".whl.metadata"),
        }
    }

    pub fn blob(&self) -> Option<Blob> {
        Some(Blob { digest: self.sha256?, size: self.size? })
    }

    pub fn set_body(&mut self, blob: Blob) {
        self.sha256 = Some(blob.digest).filter(|_| blob.size > 0);
        self.size = Some(blob.size);
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Whether the server gave no real answer, so that asking again may do better.
    pub fn is_outage(&self) -> bool {
        // A server that lacks a method or a version of HTTP always will.
        (self.status >= 500 && ![501, 505].contains(&self.status)) || [408, 429].contains(&self.status)
    }
}
