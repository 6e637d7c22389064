//! What a lock has of its manifest, to tell whether it still fits.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Lock;
use super::v2::DockerFlags;
use crate::documents::manifest::Manifest;
use crate::packages::python::PackageName;
use crate::platform::store::Digest;
use crate::text::is_default;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ManifestStamp {
    /// Relative to the lock.
    pub path: PathBuf,
    pub fingerprint: Digest,
    /// If that is a Dockerfile, in version 2.
    pub flags: Option<DockerFlags>,
    /// A hash of each of its keys and files. They only say what has changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parts: BTreeMap<String, String>,
    /// These are not in the fingerprint, so that two branches can change different ones.
    #[serde(default, rename = "requirement", skip_serializing_if = "is_default")]
    requirements: Vec<RequirementStamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RequirementStamp {
    name: PackageName,
    /// Of its lines, and of what they were resolved against. A line that git has merged in from a branch with another
    /// base or other settings then does not fit.
    hash: String,
}

impl Lock {
    /// Again whenever its base or its Python packages have changed. `path` is the manifest's, relative to the lock.
    pub fn stamp(&mut self, manifest: &Manifest, path: PathBuf) {
        self.manifest = Some(ManifestStamp {
            path,
            fingerprint: manifest.fingerprint,
            flags: None,
            parts: manifest.parts.hashes.clone(),
            requirements: self.stamps_of_requirements(manifest, manifest.fingerprint),
        });
    }

    fn stamps_of_requirements(&self, manifest: &Manifest, fingerprint: Digest) -> Vec<RequirementStamp> {
        let pins = self.pip.iter().flat_map(|plan| &plan.packages);
        let replaced: Vec<_> = pins.filter(|pin| pin.replaces.is_some()).map(|pin| &pin.name).collect();
        let stamp = |(name, wish): (&PackageName, &crate::documents::manifest::RequirementPart)| {
            let hash = Digest::of_value(&(wish.lines, fingerprint, self.base.digest, &replaced));
            RequirementStamp { name: name.clone(), hash: hash.map(|hash| hash.short()).unwrap_or_default() }
        };
        manifest.parts.requirements.iter().map(stamp).collect()
    }

    /// As a message names them.
    pub(super) fn changed_requirements(&self, manifest: &Manifest) -> Vec<String> {
        let Some(stamp) = &self.manifest else { return Vec::new() };
        let now = self.stamps_of_requirements(manifest, stamp.fingerprint);
        let other = now.iter().filter(|one| !stamp.requirements.contains(one));
        let other = other
            .map(|one| format!("the requirements in {} ({})", manifest.parts.requirements[&one.name].origin, one.name));
        let gone = stamp.requirements.iter().filter(|one| !manifest.parts.requirements.contains_key(&one.name));
        other.chain(gone.map(|one| format!("the requirement of {}", one.name))).collect()
    }
}
