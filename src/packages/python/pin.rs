//! What the lock records of Python packages.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{FileName, PackageName, Scheme, Unmet, Version};
use crate::packages::source::Place;
use crate::platform::WebUrl;
use crate::platform::store::{Blob, Digest, bare_digest};
use crate::text::is_default;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Plan {
    pub bytecode: bool,
    /// Who wins a path that two packages fill differently; the earlier name, if both are here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefer: Vec<PackageName>,
    /// Requirements known to be unmet: in the base already, or by the manifest's leave.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tolerated: Vec<String>,
    /// The packages for which `override` also wins over the wheels that steps build.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overridden: Vec<PackageName>,
    /// Globs for the packages that are left out, whatever requires them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub excluded: BTreeSet<String>,
    /// Each `NAME[EXTRAS]` that is asked of a package which only the build will know.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extras: BTreeSet<String>,
    /// The packages that `exclude-newer` could not be applied to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub undated: Vec<PackageName>,
    pub python: Scheme,
    /// The base's packages that the requirements use as they are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kept: BTreeMap<PackageName, Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub removed: BTreeMap<PackageName, Version>,
    /// The winner of each path that several packages fill by accident.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stray: BTreeMap<String, PackageName>,
    #[serde(default, rename = "package", skip_serializing_if = "is_default")]
    pub packages: Vec<Pin>,
}

/// With none of `index`, `find-links`, `url`, `path` and `source`, the file is on the default index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Pin {
    pub name: PackageName,
    pub version: Version,
    /// What the requirements ask of it. Nothing reads this. It is next to the version so that git reports a conflict
    /// if one branch moves the package while another narrows what it may be.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allowed: Option<String>,
    /// Empty for a folder of a source, whose tree the hash is then of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub file: String,
    #[serde(serialize_with = "bare_digest")]
    pub sha256: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub index: Option<WebUrl>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub find_links: Option<WebUrl>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub url: Option<WebUrl>,
    /// Relative to the lock.
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: Option<PathBuf>,
    pub source: Option<Place>,
    /// The base's version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub late: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub required_by: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub license: Vec<String>,
}

impl Plan {
    pub fn tolerates(&self, unmet: &Unmet) -> bool {
        let is_excluded =
            |glob: &String| glob::Pattern::new(glob).is_ok_and(|glob| glob.matches(unmet.requirement.name.as_ref()));
        self.tolerated.contains(&unmet.key())
            || self.excluded.iter().any(is_excluded)
            || self.overridden.contains(&unmet.requirement.name)
    }
}

impl Pin {
    /// A wheel that a build made.
    pub fn built(file: &str, blob: Blob) -> Result<Self> {
        let parsed = FileName::parse(file)
            .filter(FileName::is_wheel)
            .with_context(|| format!("{file} is not a wheel's name"))?;
        Ok(Self::new(&parsed, file, blob))
    }

    pub fn new(parsed: &FileName, file: &str, blob: Blob) -> Self {
        let (index, find_links, url, path, source, replaces, late, required_by, license) = Default::default();
        let (name, version, file) = (parsed.name.clone(), parsed.version.clone(), file.to_owned());
        Self {
            name,
            version,
            allowed: None,
            file,
            sha256: blob.digest,
            size: blob.size,
            index,
            find_links,
            url,
            path,
            source,
            replaces,
            late,
            required_by,
            license,
        }
    }

    pub fn is_wheel(&self) -> bool {
        self.file.ends_with(".whl")
    }

    pub fn blob(&self) -> Blob {
        Blob { digest: self.sha256, size: self.size }
    }
}
