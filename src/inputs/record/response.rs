//! What a lock has of one exchange.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use super::secrets::{STAND_IN_START, Secrets};
use super::wire::Request;
use crate::format::Format;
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
    #[serde(default, serialize_with = "crate::platform::store::bare_digest_if_any")]
    pub sha256: Option<Digest>,
    pub size: Option<u64>,
    pub request: Asked,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
}

impl Asked {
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
        }
    }

    /// A lock of version 2 has them as they were asked.
    pub fn without_tokens(&self) -> Self {
        Self { url: without_token_in_path(&self.url), ..self.clone() }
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

/// A hash takes the place of each, so that two requests stay apart.
fn without_signatures(url: &str) -> String {
    let Some((start, query)) = url.split_once('?') else { return url.to_owned() };
    let is_signature = |name: &str| SIGNATURES.split_whitespace().any(|known| known.eq_ignore_ascii_case(name));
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
        Self { status, sha256: None, size: None, request, headers: BTreeMap::new() }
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
