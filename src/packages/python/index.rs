//! The files that indexes and find-links pages offer.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use jiff::Timestamp;
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::{FileName, Link, PackageName, configured};
use crate::machine::Machine;
use crate::packages::source::Place;
use crate::platform::http::{self, Download};
use crate::platform::store::{Blob, Digest};
use crate::platform::{WebUrl, files, held};
use crate::report::Problem;

/// Somewhere that files are listed.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
pub enum Listing {
    /// The index that this machine is set up to use.
    #[display("the default index")]
    Default,
    Index(WebUrl),
    /// An index that is laid out in a folder.
    #[display("{}", _0.display())]
    Folder(PathBuf),
    /// The one file that a project's lock names.
    File(Link),
    /// A page or a folder with any packages' files.
    Links(Link),
    /// Not a list: the file was named directly.
    #[display("the named file")]
    Direct,
    /// Not a file either: a project in a source.
    Project(Place),
}

impl Listing {
    pub fn index(link: Link) -> Self {
        match link {
            Link::Url(url) => Self::Index(url),
            Link::Path(folder) => Self::Folder(folder),
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Index(one), Self::Index(other)) if one.as_folder() == other.as_folder())
    }
}

#[derive(Debug, Clone)]
pub struct PackageFile {
    pub file_name: String,
    pub parsed: FileName,
    pub link: Link,
    pub listing: Listing,
    pub sha256: Option<Digest>,
    pub size: Option<u64>,
    pub requires_python: Option<String>,
    pub uploaded: Option<Timestamp>,
    pub is_yanked: bool,
    /// The index serves the wheel's METADATA beside it.
    pub has_sidecar: bool,
    /// Shared among clones, so that a file with no stated hash is still fetched only once.
    stored: Arc<OnceLock<Blob>>,
}

impl PackageFile {
    /// `None` unless the link leads to a wheel or a source archive.
    pub fn new(link: Link, listing: Listing) -> Option<Self> {
        let (link, sha256) = match link {
            Link::Url(url) => {
                let (address, fragment) = url.url().as_str().split_once('#').unwrap_or((url.url().as_str(), ""));
                (Link::Url(address.parse().ok()?), fragment.strip_prefix("sha256=").and_then(|hex| hex.parse().ok()))
            }
            path @ Link::Path(_) => (path, None),
        };
        Some(Self { sha256, ..Self::bare(FileName::parse(&link.file_name())?, link, listing) })
    }

    /// `tree` has the digest of the source's files.
    pub fn of_project(parsed: FileName, place: &Place, tree: Blob) -> Self {
        let offer = Self::bare(parsed, Link::Path(place.to_string().into()), Listing::Project(place.clone()));
        Self {
            file_name: place.to_string(),
            sha256: Some(tree.digest),
            size: Some(tree.size),
            stored: Arc::new(tree.into()),
            ..offer
        }
    }

    fn bare(parsed: FileName, link: Link, listing: Listing) -> Self {
        let (sha256, size, requires_python, uploaded, is_yanked, has_sidecar, stored) = Default::default();
        Self {
            file_name: link.file_name(),
            parsed,
            link,
            listing,
            sha256,
            size,
            requires_python,
            uploaded,
            is_yanked,
            has_sidecar,
            stored,
        }
    }

    pub fn fetch(&self, machine: &Machine) -> Result<Blob> {
        if let Some(blob) = self.stored.get() {
            return Ok(*blob);
        }
        let download = Download { label: &self.file_name, digest: self.sha256, size: self.size };
        let blob = match &self.link {
            Link::Url(url) => download.get(&machine.http, machine.store, url)?,
            Link::Path(path) => match (Blob { digest: Digest::of_file(path)?, size: fs_err::metadata(path)?.len() }) {
                blob if machine.store.has(&blob) => blob,
                _ => machine.store.put(fs_err::File::open(path)?)?,
            },
        };
        Ok(*self.stored.get_or_init(|| blob))
    }
}

pub struct Indexes<'a> {
    pub machine: &'a Machine<'a>,
    default: Mutex<Option<WebUrl>>,
    link_pages: Mutex<Vec<(WebUrl, Vec<PackageFile>)>>,
}

impl<'a> Indexes<'a> {
    pub fn new(machine: &'a Machine<'a>) -> Self {
        configured::remember_logins();
        Self { machine, default: Mutex::new(machine.settings.index.clone()), link_pages: Mutex::default() }
    }

    pub fn files(&self, listing: &Listing, name: &PackageName) -> Result<Vec<PackageFile>> {
        let mut offers = match listing {
            Listing::Default => self.page(&self.default()?.below(&format!("{name}/"))?, listing)?,
            Listing::Index(index) => self.page(&index.below(&format!("{name}/"))?, listing)?,
            Listing::Links(Link::Url(url)) => {
                let mut pages = held(&self.link_pages);
                if !pages.iter().any(|(known, _)| known == url) {
                    pages.push((url.clone(), self.page(url, listing)?));
                }
                let offers = pages.iter().filter(|(known, _)| known == url).flat_map(|(_, offers)| offers);
                offers.filter(|offer| offer.parsed.name == *name).cloned().collect()
            }
            Listing::Links(Link::Path(place)) | Listing::Folder(place) if !place.exists() => {
                anyhow::bail!(Problem::usage(format!("the folder of packages {} does not exist", place.display())))
            }
            Listing::Links(Link::Path(place)) => local_files(place, listing)?,
            Listing::Folder(root) => {
                let (folder, page) = (root.join(name.as_ref()), root.join(name.as_ref()).join("index.html"));
                local_files(if page.exists() { &page } else { &folder }, listing)?
            }
            Listing::File(link) => Vec::from_iter(PackageFile::new(link.clone(), listing.clone())),
            Listing::Direct | Listing::Project(_) => Vec::new(),
        };
        offers.retain(|offer| offer.parsed.name == *name);
        Ok(offers)
    }

    fn default(&self) -> Result<WebUrl> {
        let mut known = held(&self.default);
        if let Some(url) = &*known {
            return Ok(url.clone());
        }
        Ok(known.insert(configured::default_index(self.machine.store)?).clone())
    }

    /// A storage bucket answers 403 for a name that it lacks, but so does any index for a wrong login. Taking that
    /// for "no such package" would let in a namesake from another index.
    fn forbids_what_it_lacks(&self, listing: &Listing, reply: &Response) -> Result<bool> {
        let index = match listing {
            Listing::Index(index) => index.clone(),
            Listing::Default => self.default()?,
            _ => return Ok(false),
        };
        let is_bucket = ["x-amz-request-id", "x-amz-cf-id"].iter().any(|name| reply.headers().contains_key(*name));
        let is_declared =
            self.machine.settings.bucket_indexes.iter().any(|other| other.as_folder() == index.as_folder());
        Ok(is_declared
            || (is_bucket && self.machine.http.get(&index.below("")?, &HeaderMap::new())?.status().is_success()))
    }

    fn page(&self, url: &WebUrl, listing: &Listing) -> Result<Vec<PackageFile>> {
        let accept = HeaderValue::from_static("application/vnd.pypi.simple.v1+json, text/html;q=0.1");
        let response = self.machine.http.get(url, &HeaderMap::from_iter([(ACCEPT, accept)]))?;
        let is_absent = match response.status() {
            StatusCode::NOT_FOUND => !matches!(listing, Listing::Links(_)),
            StatusCode::FORBIDDEN if self.forbids_what_it_lacks(listing, &response)? => true,
            StatusCode::FORBIDDEN => {
                let problem =
                    Problem::failed(format!("{url} answered {}{}", response.status(), http::reasons(response)));
                anyhow::bail!(problem.hint(
                    "put a login for this host in ~/.netrc, or in the URL as https://USER:${TOKEN}@HOST. If the index answers so \
                     for every name that it lacks, add it to `bucket-indexes` in mlimg's settings"
                ));
            }
            _ => false,
        };
        if is_absent {
            return Ok(Vec::new());
        }
        let base = response.url().clone();
        let body = http::body(http::successful(response, url)?)?;
        on_page(&body, base, listing).with_context(|| format!("{url} is not a Python index page"))
    }
}

/// Of a folder, or of a page on this machine.
fn local_files(place: &Path, listing: &Listing) -> Result<Vec<PackageFile>> {
    if place.is_file() && FileName::parse(&Link::Path(place.into()).file_name()).is_none() {
        let base = Url::from_file_path(fs_err::canonicalize(place)?).ok().context("a path is no URL")?;
        return on_page(&fs_err::read(place)?, base, listing);
    }
    let paths = if place.is_file() { vec![place.to_owned()] } else { files::list(place) };
    Ok(paths.into_iter().filter_map(|path| PackageFile::new(Link::Path(path), listing.clone())).collect())
}

fn on_page(body: &[u8], page: Url, listing: &Listing) -> Result<Vec<PackageFile>> {
    let body = String::from_utf8_lossy(body);
    let (rows, base) = rows_on(&body, &page)?;
    let offer = |row: Row| {
        let url = base.join(&row.url).ok()?;
        let is_local = page.scheme() == "file" && url.scheme() == "file";
        let link = if is_local {
            Link::Path(url.to_file_path().ok()?)
        } else {
            Link::Url(WebUrl::foreign(url.as_str()).ok()?)
        };
        // A build could not ask a local page where a file is.
        let offer = PackageFile::new(link, if page.scheme() == "file" { Listing::Direct } else { listing.clone() })?;
        let (is_yanked, has_sidecar) = (row.is_yanked(), row.has_sidecar());
        Some(PackageFile {
            sha256: row.hashes["sha256"].as_str().and_then(|hex| hex.parse().ok()).or(offer.sha256),
            size: row.size,
            requires_python: row.requires_python,
            uploaded: row.upload_time.and_then(|time| time.parse().ok()),
            is_yanked,
            has_sidecar,
            ..offer
        })
    };
    Ok(rows.into_iter().filter_map(offer).collect())
}

/// Those of the page at `url`, in JSON or HTML, and the address at which their links start.
pub fn rows_on(body: &str, url: &Url) -> Result<(Vec<Row>, Url)> {
    let (rows, base) = if body.trim_start().starts_with('{') { (json_rows(body)?, None) } else { html_rows(body)? };
    Ok((rows, base.and_then(|base| url.join(&base).ok()).unwrap_or(url.clone())))
}

/// A file's entry in the JSON form of the simple API.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Row {
    pub url: String,
    hashes: Value,
    size: Option<u64>,
    pub requires_python: Option<String>,
    pub upload_time: Option<String>,
    yanked: Value,
    core_metadata: Value,
    dist_info_metadata: Value,
}

fn is_set(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

impl Row {
    pub fn is_yanked(&self) -> bool {
        is_set(&self.yanked)
    }

    fn has_sidecar(&self) -> bool {
        is_set(&self.core_metadata) || is_set(&self.dist_info_metadata)
    }
}

fn json_rows(body: &str) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Page {
        files: Vec<Row>,
    }
    Ok(serde_json::from_str::<Page>(body)?.files)
}

/// With the page's `<base href>`.
fn html_rows(body: &str) -> Result<(Vec<Row>, Option<String>)> {
    let page = tl::parse(body, tl::ParserOptions::default())?;
    let tags = |name: &'static [u8]| {
        page.nodes()
            .iter()
            .filter_map(tl::Node::as_tag)
            .filter(move |tag| tag.name().as_bytes().eq_ignore_ascii_case(name))
    };
    let row = |anchor: &tl::HTMLTag| {
        let attribute = |name: &str| {
            let value = anchor.attributes().get(name)?.map(tl::Bytes::as_utf8_str).unwrap_or_default();
            Some(html_escape::decode_html_entities(&value).into_owned())
        };
        Some(Row {
            url: attribute("href")?,
            requires_python: attribute("data-requires-python"),
            upload_time: attribute("data-upload-time"),
            yanked: attribute("data-yanked").into(),
            core_metadata: attribute("data-core-metadata").or_else(|| attribute("data-dist-info-metadata")).into(),
            ..Row::default()
        })
    };
    Ok((tags(b"a").filter_map(row).collect(), tags(b"base").find_map(row).map(|base| base.url)))
}

#[cfg(test)]
pub fn parse_any(page: &str) {
    drop((html_rows(page), json_rows(page)));
}
