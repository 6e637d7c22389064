//! What a project has decided about one package.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::python::index::{Listing, PackageFile};
use crate::python::{Requirement, Version};
use crate::store::Digest;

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
        Self { requirement, version: None, files: BTreeMap::new(), index: None, fallbacks: Vec::new() }
    }

    pub fn only_if(mut self, marker: Option<&String>) -> Result<Self> {
        marker.iter().try_for_each(|marker| self.requirement.restrict(marker))?;
        Ok(self)
    }

    pub fn is_from_an_index(&self) -> bool {
        self.requirement.link.is_none() && self.requirement.project.is_none()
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
