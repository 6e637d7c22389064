//! Which small files go beside a lock as they are.

use anyhow::Result;
use memchr::memmem;
use url::Url;

use crate::inputs::record::git::protocol::repository_of;
use crate::inputs::record::{self, Response};
use crate::machine::Machine;
use crate::platform::store::{Blob, Digest};
use crate::text;

/// Of one download, or of all the random files of one step.
pub const LARGEST: u64 = 128 << 10;
/// The same if one of them is a tool's own lock, which has a hash for each file of each package.
pub const LARGEST_WITH_A_LOCK: u64 = 3 * LARGEST;
/// Of all the downloads of one build.
const LARGEST_SUM: u64 = 1 << 20;
/// A shorter value of a build argument would be found in all kinds of file.
const SHORTEST_PRIVATE: usize = 8;
const SHORTEST_TOKEN: usize = 16;
/// Each is read to the word's end, so the time for all would grow with the square of its length.
const MOST_ADDRESSES_OF_A_WORD: usize = 100;

const KEY_MARKS: [&str; 4] = ["PRIVATE KEY", "private-key", "PuTTY-User-Key-File", "AGE-SECRET-KEY-"];
const KEY_ENDINGS: [&str; 8] = [".key", ".der", ".p12", ".pfx", ".jks", ".keystore", "_key", "secring.gpg"];
const PASSWORD_FILES: &str = "shadow shadow- gshadow gshadow- .htpasswd .netrc _netrc .pgpass .git-credentials .pypirc \
    .my.cnf .dockercfg credentials";

/// Whether it is a file in which a package manager writes down what its indexes offer.
pub fn is_lock_of_a_tool(path: &str) -> bool {
    let names = ["poetry.lock", "uv.lock", "pdm.lock", "Pipfile.lock", "pylock.toml", "package-lock.json"];
    path.rsplit('/').next().is_some_and(|name| names.contains(&name))
}

/// Whether a file at this path or address may be committed. `private` are the values of build arguments.
pub fn is_public(path: &str, content: &[u8], private: &[String]) -> bool {
    let without_query = path.split_once('?').map_or(path, |(start, _)| start);
    let name = without_query.rsplit('/').next().unwrap_or_default();
    let has = |text: &str| memmem::find(content, text.as_bytes()).is_some();
    // Repositories publish their keys under such names too.
    let is_named_as_key = KEY_ENDINGS.iter().any(|ending| name.ends_with(ending)) && !has("PUBLIC KEY");
    let has_passwords = PASSWORD_FILES.split_whitespace().any(|known| known == name);
    let is_secret = is_named_as_key || has_passwords || KEY_MARKS.into_iter().any(has);
    let has_argument = private.iter().any(|value| value.len() >= SHORTEST_PRIVATE && has(value));
    !is_secret && !has_argument && !grants_access(&String::from_utf8_lossy(content))
}

/// Whether it has an address with a password, a token or a signature.
fn grants_access(text: &str) -> bool {
    // A script's password may be a variable, or a place for one such as `%s`. A parsed address has `%7B` for a brace.
    let is_literal = |value: &str| !["$", "%7B", "%s", "%("].iter().any(|start| value.starts_with(start));
    let words = text.split(|letter: char| letter.is_whitespace() || "\"'<>".contains(letter));
    words.flat_map(addresses_in).any(|address| {
        let query = address.split_once('?').map_or("", |(_, query)| query);
        let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        pairs.any(|(name, value)| record::is_signature(name) && value.len() >= SHORTEST_TOKEN && !value.contains('$'))
            || Url::parse(&address).is_ok_and(|url| url.password().is_some_and(is_literal))
            || text::token_in_path(&address).is_some()
    })
}

/// Each from its scheme on, which may be any, as a database's is.
fn addresses_in(word: &str) -> impl Iterator<Item = String> {
    word.match_indices("://").take(MOST_ADDRESSES_OF_A_WORD).map(move |(position, _)| {
        let (before, rest) = word.split_at(position);
        let scheme = before.rsplit(|letter: char| !letter.is_ascii_alphanumeric()).next().unwrap_or_default();
        format!("{scheme}{}", rest.replace("&amp;", "&"))
    })
}

/// A response, and whether its step has secrets.
pub struct Answer<'a> {
    pub response: &'a Response,
    pub may_have_needed_a_secret: bool,
}

/// The bodies among `answers` that are small, may change on their servers, and are anyone's to read.
pub fn choose(machine: &Machine, answers: &[Answer], private: &[String]) -> Result<Vec<Digest>> {
    let store = machine.store;
    let mut found: Vec<Blob> = Vec::new();
    for Answer { response, may_have_needed_a_secret } in answers {
        let url = &response.request.url;
        // A pack is had again by the request for it.
        let blob =
            if response.is_pack() { response.request.body.and_then(|body| store.find(&body)) } else { response.blob() };
        let Some(blob) = blob.filter(|blob| blob.size <= LARGEST && store.has(blob)) else { continue };
        if repository_of(url).is_some() {
            // It has only the commits that names stood for.
            found.extend(response.is_success().then_some(blob));
            continue;
        }
        let had_a_login = *may_have_needed_a_secret || response.request.login || response.request.has_hidden_parts();
        if response.is_success()
            && !response.lasts()
            && !had_a_login
            && !record::is_lent_a_login(machine, url)?
            && is_public(url, &store.read(&blob.digest)?, private)
        {
            found.push(blob);
        }
    }
    found.sort_by_key(|blob| (blob.size, blob.digest));
    found.dedup();
    let mut sum = 0;
    found.retain(|blob| {
        sum += blob.size;
        sum <= LARGEST_SUM
    });
    Ok(found.into_iter().map(|blob| blob.digest).collect())
}
