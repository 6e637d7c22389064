//! What a step was answered, as the files that it got.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use url::Url;

use super::recorded::{Package, Recorded, unescaped};
use crate::inputs::record::{Asked, Response};
use crate::oci::layer::decompress;
use crate::platform::store::{Digest, Store};

const MOST_REDIRECTS: usize = 20;
/// A larger body is no page, unless it is a list that is read piece by piece.
const LARGEST_PAGE: u64 = 128 << 20;

/// How much of an index a lock keeps. Each is tried only if the one before does not give the step's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The entries of what the step took.
    Taken,
    /// Also those of the candidates that it looked at.
    LookedAt,
    /// The index itself, by its hash.
    Whole,
}

/// A successful GET.
#[derive(Clone)]
pub struct Download<'a> {
    /// The number of the step that made it.
    pub run: usize,
    /// The redirects that led to `response`.
    pub way: Vec<&'a Response>,
    pub response: &'a Response,
}

impl<'a> Download<'a> {
    /// By their first addresses, unescaped.
    pub fn all_of(run: usize, responses: &'a [Response]) -> BTreeMap<String, Self> {
        let gets = || responses.iter().filter(|response| response.request.method == "GET");
        let mut by_url = BTreeMap::new();
        // A client may ask without its login first.
        for response in gets().filter(|response| response.status < 400) {
            by_url.insert(response.request.url.as_str(), response);
        }
        let target_of = |response: &Response| {
            let location = response.headers.get("location").filter(|_| !response.is_success())?;
            Some(String::from(Url::parse(&response.request.url).ok()?.join(location).ok()?))
        };
        let targets: BTreeSet<_> = gets().filter_map(target_of).collect();
        let follow = |first: &'a Response| {
            let next = |response: &&'a Response| by_url.get(target_of(response)?.as_str()).copied();
            let mut way: Vec<_> = std::iter::successors(Some(first), next).take(MOST_REDIRECTS).collect();
            let response = way.pop().filter(|last| last.status == 200)?;
            Some((unescaped(&first.request.url), Self { run, way, response }))
        };
        by_url
            .values()
            .copied()
            .filter(|response| !targets.contains(&response.request.url))
            .filter_map(follow)
            .collect()
    }

    /// As the step first asked for it.
    pub fn url(&self) -> &'a str {
        &self.way.first().unwrap_or(&self.response).request.url
    }

    pub fn digest(&self) -> Digest {
        self.response.sha256.unwrap_or_else(|| Digest::of(self.response.page().unwrap_or_default()))
    }

    /// Decompressed.
    pub fn open(&self, store: &Store) -> Result<Box<dyn BufRead + 'a>> {
        Ok(match self.response.sha256 {
            Some(digest) => Box::new(BufReader::new(decompress(store.open_blob(&digest)?)?)),
            None => Box::new(self.response.page().unwrap_or_default().as_bytes()),
        })
    }

    /// Empty if it is no page.
    pub fn text(&self, store: &Store) -> Result<String> {
        let mut text = String::new();
        let is_text = self.response.size <= Some(LARGEST_PAGE)
            && self.open(store)?.take(LARGEST_PAGE).read_to_string(&mut text).is_ok();
        Ok(if is_text { text } else { String::new() })
    }

    pub fn has_type(&self, part: &str) -> bool {
        self.response.headers.get("content-type").is_some_and(|kind| kind.contains(part))
    }
}

/// The cutting of one step's indexes.
pub struct Cutting<'a> {
    pub store: &'a Store,
    pub depth: Depth,
    pub run: usize,
    pub responses: &'a [Response],
    pub own: &'a BTreeMap<String, Download<'a>>,
    /// Those of the steps below it, the nearest first.
    pub below: Vec<&'a BTreeMap<String, Download<'a>>>,
    /// The debs that steps above it got through its lists, or through older ones.
    pub from_above: Vec<Download<'a>>,
    /// The words of commands that may name a deb without installing it.
    pub mentioned: BTreeSet<&'a str>,
    /// The paths in its layer.
    pub paths: &'a [String],
    pub found: Recorded,
    /// The responses that `found` stands for, by their steps.
    pub replaced: BTreeSet<(usize, Asked)>,
}

impl Cutting<'_> {
    pub fn replace(&mut self, download: &Download) {
        for response in download.way.iter().chain([&download.response]) {
            self.replaced.insert((download.run, response.request.clone()));
            self.replaced.insert((download.run, response.request.as_head()));
        }
    }

    /// Whatever was asked of the addresses that `is_covered`.
    pub fn replace_all(&mut self, is_covered: impl Fn(&str) -> bool) {
        let covered = self.responses.iter().filter(|response| is_covered(&response.request.url));
        self.replaced.extend(covered.map(|response| (self.run, response.request.clone())));
    }

    /// `download` is that of its file, if there was one.
    pub fn add(&mut self, mut package: Package, download: Option<&Download>) {
        if let Some(download) = download {
            download.url().clone_into(&mut package.url);
            package.sha256 = download.response.sha256;
            package.size = download.response.size;
            package.login = download.response.request.login;
            self.replace(download);
        }
        self.found.packages.push(package);
    }
}
