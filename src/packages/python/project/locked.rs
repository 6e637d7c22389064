//! What a project has decided about one package.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::packages::python::index::{Listing, PackageFile};
use crate::packages::python::{Link, Project, Requirement, Version};
use crate::packages::source::GitLink;
use crate::platform::store::Digest;

#[derive(Debug, Clone)]
pub struct Locked {
    /// Its name and its marker, and its file, repository or folder if it is not from an index.
    pub requirement: Requirement,
    pub version: Option<Version>,
    /// The files that will do, by name. If there are none, any will.
    pub files: BTreeMap<String, Option<Digest>>,
    /// The index that the project names for it.
    pub index: Option<Listing>,
    /// Where its lock found it, which may be another machine's mirror of the default index.
    pub fallbacks: Vec<Listing>,
    /// The branch or tag that its lock's commit was taken from, where the lock says.
    pub(crate) requested: Option<String>,
}

impl Locked {
    pub fn named(name: &str) -> Result<Self> {
        Ok(Self::of(name.parse()?))
    }

    /// `link` is as in a requirement, and a path starts at `folder`.
    pub fn at(name: &str, link: &str, folder: &Path) -> Result<Self> {
        let is_bare_path = !link.contains("://") && !link.starts_with(['.', '/']);
        let requirement: Requirement = format!("{name} @ {}{link}", if is_bare_path { "./" } else { "" }).parse()?;
        Ok(Self::of(requirement.within(folder)))
    }

    pub fn in_git(name: &str, url: &str, rev: Option<&String>, subfolder: Option<&String>) -> Result<Self> {
        // git's own short form for SSH is no URL.
        let url = if url.contains("://") { url.to_owned() } else { format!("ssh://{}", url.replacen(':', "/", 1)) };
        let rev = rev.map(|rev| format!("@{rev}")).unwrap_or_default();
        Self::at(
            name,
            &format!("git+{}{rev}{}", url.trim_start_matches("git+"), Self::fragment(subfolder)),
            Path::new(""),
        )
    }

    pub fn fragment(subfolder: Option<&String>) -> String {
        subfolder.map(|inner| format!("#subdirectory={inner}")).unwrap_or_default()
    }

    pub(super) fn of(requirement: Requirement) -> Self {
        Self { requirement, version: None, files: BTreeMap::new(), index: None, fallbacks: Vec::new(), requested: None }
    }

    pub fn only_if(mut self, marker: Option<&String>) -> Result<Self> {
        marker.iter().try_for_each(|marker| self.requirement.restrict(marker))?;
        Ok(self)
    }

    pub fn is_from_an_index(&self) -> bool {
        self.requirement.link.is_none() && self.requirement.project.is_none()
    }

    /// Whether this entry of a lock comes from where the project has `declared`.
    pub(super) fn fits(&self, declared: &Self) -> bool {
        match (&declared.requirement.project, &self.requirement.project) {
            (Some(Project::Git(declared)), Some(Project::Git(locked))) => {
                let place = |link: &GitLink| {
                    link.remote.to_string().trim_end_matches('/').trim_end_matches(".git").to_lowercase()
                };
                let rev = declared.rev.as_deref().unwrap_or("HEAD");
                let is_that_commit = locked.rev.as_ref().is_some_and(|commit| commit.starts_with(rev));
                place(declared) == place(locked) && (is_that_commit || self.requested.iter().all(|it| it == rev))
            }
            (Some(Project::Archive(declared, _)), Some(Project::Archive(locked, _))) => declared == locked,
            (None, None) if declared.is_from_an_index() => {
                let stated = self.index.iter().chain(&self.fallbacks).filter(|it| matches!(it, Listing::Index(_)));
                let stated: Vec<_> = stated.collect();
                let named = declared.index.as_ref().filter(|it| matches!(it, Listing::Index(_)) && !stated.is_empty());
                self.is_from_an_index() && named.is_none_or(|named| stated.iter().any(|it| it.is_same(named)))
            }
            (None, None) => {
                let name = |it: &Self| it.requirement.link.as_ref().map(Link::file_name);
                name(declared) == name(self)
            }
            _ => false,
        }
    }

    /// `offer` with the hash that the lock has for it; `None` if it is not one of the locked files.
    pub fn accept(&self, offer: &PackageFile) -> Option<PackageFile> {
        let hash = if self.files.is_empty() { None } else { *self.files.get(&offer.file_name)? };
        let is_same = hash.zip(offer.sha256).is_none_or(|(locked, offered)| locked == offered);
        // A lock may leave out a local version that the index has in the file's name.
        let is_version = |version: &Version| *version == offer.parsed.version || !self.files.is_empty();
        let mut offer = Some(offer.clone()).filter(|_| is_same && self.version.as_ref().is_none_or(is_version))?;
        offer.sha256 = offer.sha256.or(hash);
        offer.is_yanked &= self.version.is_none();
        Some(offer)
    }
}
