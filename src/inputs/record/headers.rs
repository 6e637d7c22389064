//! Which of a request's headers may decide its answer.

use reqwest::header::HeaderMap;

use super::secrets::Secrets;
use crate::platform::store::Digest;

/// These say how a body is sent, who asks, or what `Asked` has in a field of its own.
const USUAL: &str = "accept accept-encoding authorization cache-control connection content-length content-type expect \
    git-protocol host http2-settings keep-alive pragma proxy-authorization proxy-connection range referer te \
    transfer-encoding upgrade";
/// Those of conditional requests, and the families in which clients describe themselves.
const USUAL_STARTS: &str = "if- amz- npm- pacote- sec- x-amzn- x-stainless-";
/// A name with such a word has another value on each run, or on each machine.
const FLEETING_WORDS: &str =
    "agent baggage client correlation date nonce request session time timestamp trace traceparent tracestate";
const WORDS_OF_CREDENTIALS: &str =
    "apikey auth authorization cookie credential jwt key password secret signature token";

fn has_any(name: &str, words: &str) -> bool {
    name.split(['-', '_']).any(|part| words.split_whitespace().any(|word| word == part))
}

fn lines_of(headers: &HeaderMap, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let wanted = headers.iter().filter(|(name, _)| is_wanted(name.as_str()));
    let mut lines: Vec<_> =
        wanted.map(|(name, value)| format!("{name}: {}", String::from_utf8_lossy(value.as_bytes()))).collect();
    lines.sort();
    lines
}

/// Stands in a lock for the headers that a step has chosen itself. Of a credential it has only the header's name.
pub fn chosen(headers: &HeaderMap, secrets: &Secrets) -> Option<Digest> {
    let is_chosen = |name: &str| {
        !USUAL.split_whitespace().any(|usual| usual == name)
            && !USUAL_STARTS.split_whitespace().any(|start| name.starts_with(start))
            && !has_any(name, FLEETING_WORDS)
    };
    let mut lines = lines_of(headers, is_chosen);
    for line in &mut lines {
        if let Some((name, _)) = line.split_once(':').filter(|(name, _)| has_any(name, WORDS_OF_CREDENTIALS)) {
            *line = name.to_owned();
        }
    }
    (!lines.is_empty()).then(|| Digest::of(secrets.hide(&lines.join("\n"))))
}

/// Only to compare the requests of one run.
pub fn credentials(headers: &HeaderMap) -> Digest {
    Digest::of(lines_of(headers, |name| has_any(name, WORDS_OF_CREDENTIALS)).join("\n"))
}
