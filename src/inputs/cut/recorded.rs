//! What a lock has of one step's downloads.

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::inputs::record::Response;
use crate::packages::python::FileName;
use crate::platform::store::{Blob, Digest};
use crate::text::is_default;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recorded {
    /// Those that `packages` do not tell all of.
    pub indexes: Vec<Index>,
    pub packages: Vec<Package>,
    /// All else, as it was answered.
    pub responses: Vec<Response>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Apt,
    Conda,
    Npm,
    Pip,
    Rpm,
}

/// A page or a list of packages.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Index {
    pub kind: Kind,
    pub url: String,
    /// What it has beside its entries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub frame: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub kind: Kind,
    pub name: String,
    pub version: String,
    pub url: String,
    /// The one that lists it, unless it was asked for by its address.
    pub index: Option<String>,
    /// Neither is known of a package that a client only looked at.
    #[serde(default, serialize_with = "crate::platform::store::bare_digest_if_any")]
    pub sha256: Option<Digest>,
    pub size: Option<u64>,
    /// Whether the step sent a login for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub login: bool,
    /// When its archive had it, if a snapshot service keeps that.
    pub seen: Option<String>,
    /// What else its index says of it, in one line.
    #[serde(default, skip_serializing_if = "is_default")]
    pub entry: String,
}

impl Kind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Apt => "apt",
            Self::Conda => "conda",
            Self::Npm => "npm",
            Self::Pip => "pip",
            Self::Rpm => "rpm",
        }
    }

    /// Whether one index has all of a repository. A client then cannot tell a package that was cut from one that
    /// does not exist, and no request shows that it wanted more.
    pub fn has_lists(self) -> bool {
        matches!(self, Self::Apt | Self::Conda | Self::Rpm)
    }
}

/// Clients escape the same address in different ways.
pub fn unescaped(url: &str) -> String {
    percent_decode_str(url.split('#').next().unwrap_or_default()).decode_utf8_lossy().into()
}

pub fn file_name(url: &str) -> String {
    unescaped(url.split('?').next().unwrap_or_default().rsplit('/').next().unwrap_or_default())
}

/// With its last slash.
pub fn folder_of(url: &str) -> &str {
    url.rfind('/').map_or(url, |slash| &url[..=slash])
}

impl Package {
    pub fn new(kind: Kind, name: &str, version: &str, url: &str) -> Self {
        Self {
            kind,
            name: name.to_owned(),
            version: version.to_owned(),
            url: url.to_owned(),
            index: None,
            sha256: None,
            size: None,
            login: false,
            seen: None,
            entry: String::new(),
        }
    }

    /// If its file's name has the form of a package's.
    pub fn at(url: &str) -> Option<Self> {
        let file = file_name(url);
        let (stem, ending) = file.rsplit_once('.')?;
        let by_dashes = |kind, stem: &str| {
            let [last, version, name] = stem.rsplitn(3, '-').collect::<Vec<_>>()[..] else { return None };
            Some(Self::new(kind, name, &format!("{version}-{last}"), url))
        };
        let is_in_a_channel = ["/noarch/", "/linux-"].iter().any(|folder| url.contains(folder));
        match ending {
            "deb" => {
                let [name, version, _] = stem.split('_').collect::<Vec<_>>()[..] else { return None };
                Some(Self::new(Kind::Apt, name, version, url))
            }
            "rpm" => by_dashes(Kind::Rpm, stem.rsplit_once('.')?.0),
            "conda" => by_dashes(Kind::Conda, stem),
            "bz2" if is_in_a_channel => by_dashes(Kind::Conda, stem.strip_suffix(".tar")?),
            "tgz" if url.contains("/-/") => {
                let path = unescaped(url.split("/-/").next()?);
                let (before, name) = path.rsplit_once('/')?;
                let version = stem.strip_prefix(name)?.strip_prefix('-')?;
                let scope = before.rsplit('/').next().filter(|folder| folder.starts_with('@'));
                Some(Self::new(Kind::Npm, &scope.map_or(name.into(), |scope| format!("{scope}/{name}")), version, url))
            }
            // Any archive may be named as a source distribution is.
            _ if ending == "whl" || url.contains("/packages/") => {
                let FileName { name, version, .. } = FileName::parse(&file)?;
                Some(Self::new(Kind::Pip, name.as_ref(), &version.to_string(), url))
            }
            _ => None,
        }
    }

    pub fn blob(&self) -> Option<Blob> {
        Some(Blob { digest: self.sha256?, size: self.size? })
    }

    /// Whether a machine with only the lock can expect to get it, years from now.
    pub fn lasts(&self) -> bool {
        let is_kept = match self.kind {
            Kind::Apt => self.seen.is_some(),
            Kind::Rpm => false,
            Kind::Conda | Kind::Npm | Kind::Pip => !self.url.contains("nightly"),
        };
        is_kept && !self.login
    }
}

impl Recorded {
    /// One that has no cut index.
    pub fn whole(responses: Vec<Response>) -> Self {
        Self { responses, ..Self::default() }
    }

    /// Each once, whether it is stated or only named by a package.
    pub fn all_indexes(&self) -> Vec<Index> {
        let named = self.packages.iter().filter_map(|package| Some((package.kind, package.index.clone()?)));
        let mut all = self.indexes.clone();
        all.extend(named.map(|(kind, url)| Index { kind, url, frame: String::new() }));
        all.sort_by(|one, other| one.url.cmp(&other.url));
        all.dedup_by(|later, first| later.url == first.url);
        all
    }

    pub fn has_indexes(&self) -> bool {
        !self.indexes.is_empty() || self.packages.iter().any(|package| package.index.is_some())
    }

    pub fn listed_in<'a>(&'a self, index: &'a Index) -> impl Iterator<Item = &'a Package> {
        self.packages.iter().filter(|package| package.index.as_ref() == Some(&index.url))
    }

    /// Adds what it lacks.
    pub fn join(&mut self, other: &Self) {
        self.indexes.extend(other.indexes.iter().cloned());
        self.packages.extend(other.packages.iter().cloned());
        self.responses.extend(other.responses.iter().cloned());
        self.put_in_order();
    }

    /// As a lock has it. Of two for one thing, the earlier stays.
    pub fn put_in_order(&mut self) {
        let place = |it: &Package| (it.kind, it.name.clone(), it.version.clone(), it.url.clone(), it.index.clone());
        self.packages.sort_by_cached_key(place);
        self.packages.dedup_by_key(|package| place(package));
        let mut indexes = self.all_indexes();
        indexes.retain(|index| !index.frame.is_empty() || self.listed_in(index).next().is_none());
        self.indexes = indexes;
        self.responses.sort_by(|one, other| one.request.cmp(&other.request));
        self.responses.dedup_by(|later, first| later.request == first.request);
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.packages.iter().filter_map(Package::blob).chain(self.responses.iter().filter_map(Response::blob))
    }
}
