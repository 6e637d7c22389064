//! What a lock has of one exchange.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use super::secrets::STAND_IN_START;
use super::wire::Request;
use crate::store::{Blob, Digest};
use crate::util::{is_default, text};

/// The headers that programs act on. The others hold times, request IDs and cookies.
pub const KEPT_HEADERS: &str = "content-disposition content-encoding content-type docker-content-digest link location \
    www-authenticate x-linked-etag x-linked-size x-repo-commit";

/// The parameters of a query that grant access.
const SIGNATURES: &str = "access_token api_key apikey auth jwt key password private_token sig signature token \
    x-amz-credential x-amz-security-token x-amz-signature x-goog-credential x-goog-signature";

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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Response {
    pub status: u16,
    /// Of the body, if it has one.
    #[serde(default, serialize_with = "crate::store::bare_digest_if_any")]
    pub sha256: Option<Digest>,
    pub size: Option<u64>,
    pub request: Asked,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
}

impl Asked {
    pub fn of(request: &Request, url: &Url) -> Self {
        let header = |name| request.header(name).filter(|value| *value != "*/*").map(str::to_owned);
        Self {
            url: without_signatures(url),
            method: request.method.to_string(),
            accept: header("accept"),
            git_protocol: header("git-protocol"),
            login: request.header("authorization").is_some(),
            body: (!request.body.is_empty()).then(|| Digest::of(&request.body)),
        }
    }
}

impl fmt::Display for Asked {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.method, self.url)
    }
}

/// A hash takes the place of each, so that two requests stay apart.
pub fn without_signatures(url: &Url) -> String {
    let Some(query) = url.query() else { return url.to_string() };
    let is_signature = |name: &str| SIGNATURES.split_whitespace().any(|known| known.eq_ignore_ascii_case(name));
    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        Some((name, value)) if is_signature(name) && !value.contains(STAND_IN_START) => {
            format!("{name}=hidden-{}", Digest::of(value).short())
        }
        _ => pair.to_owned(),
    });
    format!("{}?{}", &url[..url::Position::AfterPath], text::join(pairs, "&"))
}

impl Response {
    pub fn empty(request: Asked, status: u16) -> Self {
        Self { status, sha256: None, size: None, request, headers: BTreeMap::new() }
    }

    pub fn blob(&self) -> Option<Blob> {
        Some(Blob { digest: self.sha256?, size: self.size? })
    }

    /// Whether the server gave no real answer, so that asking again may do better.
    pub fn is_outage(&self) -> bool {
        self.status >= 500 || [408, 429].contains(&self.status)
    }
}
