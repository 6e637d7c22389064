//! Lockfiles. A manifest's has every choice, and all that a build needs. A Dockerfile's is in `dockerfile.rs`.

mod arguments;
mod beside;
mod changes;
mod conflict;
pub mod dockerfile;
#[cfg(test)]
mod dockerfile_tests;
mod embedded;
mod file;
mod forms;
#[cfg(test)]
mod freshness_tests;
mod frozen;
mod known_wrong;
mod logins;
mod own_code;
pub mod pins;
pub mod place;
mod stamp;
mod step_entry;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use std::collections::BTreeMap;

use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::documents::manifest::{self, Copy, ImageName, ImageSettings, Run, Variable, Verify};
use crate::format::Format;
use crate::oci::image::{Location, Platform};
use crate::packages::accounts::User;
use crate::packages::source::{self, Name};
use crate::packages::{apt, conda, model, python};
use crate::platform::store::{Blob, Digest};
use crate::report::Problem;
use crate::text;
use crate::text::is_default;
pub use arguments::Masks;
pub use beside::{Proven, folder_of as folder_beside};
pub use changes::changes;
use dockerfile::DockerfileLock;
pub use embedded::{EMBEDDED, Embedded};
use file::damaged;
use frozen::Released;
pub use own_code::OwnCode;
use stamp::ManifestStamp;
pub use v2::DockerFlags;

/// Docker stops near 125 layers.
pub const DEFAULT_MAX_LAYERS: usize = 120;

/// What a lockfile may hold. A Dockerfile's of version 2 is as a manifest's.
#[derive(Clone)]
pub enum AnyLock {
    Whole(Box<Lock>),
    Pins(Box<DockerfileLock>),
}

/// A lock as its file has it.
pub struct Stored {
    pub lock: AnyLock,
    /// Whether git has left the markers of a conflict in it. `lock` then has the pins of both sides.
    pub has_conflict: bool,
}

impl Stored {
    pub fn read(path: &Path) -> Result<Self> {
        let (origin, content) = (path.to_string_lossy(), text::read(path)?);
        let parsed = AnyLock::parse(&origin, &content);
        let sides = conflict::sides(&content).filter(|_| parsed.is_err());
        let mut lock = match &sides {
            Some([ours, theirs]) => AnyLock::parse(&origin, ours)?.joined(AnyLock::parse(&origin, theirs)?),
            None => parsed?,
        };
        if let AnyLock::Pins(lock) = &mut lock {
            lock.beside = beside::Beside::read(path)?;
        }
        Ok(Self { lock, has_conflict: sides.is_some() })
    }
}

/// For a command that needs the lock at `path` as it is.
pub fn unmended_conflict(path: &Path) -> Problem {
    Problem::stale(format!("{} has the markers of a merge conflict", path.display()))
        .hint("run `mlimg lock` on its manifest or Dockerfile, which keeps the pins of both sides")
}

impl AnyLock {
    pub fn read(path: &Path) -> Result<Self> {
        match Stored::read(path)? {
            Stored { lock, has_conflict: false } => Ok(lock),
            Stored { has_conflict: true, .. } => bail!(unmended_conflict(path)),
        }
    }

    fn joined(mut self, theirs: Self) -> Self {
        match (&mut self, theirs) {
            (Self::Whole(ours), Self::Whole(theirs)) => ours.join(*theirs),
            (Self::Pins(ours), Self::Pins(theirs)) => ours.join(*theirs),
            // One side has moved on from version 2.
            (Self::Whole(_), newer @ Self::Pins(_)) => return newer,
            (Self::Pins(_), Self::Whole(_)) => {}
        }
        self
    }

    pub fn parse(origin: &str, content: &str) -> Result<Self> {
        if file::checked(origin, content)?.contains_key("dockerfile") {
            return Ok(Self::Pins(text::parse_toml(origin, content).map_err(damaged)?));
        }
        Ok(Self::Whole(Lock::parse_checked(origin, content)?.into()))
    }

    pub fn recorded_blobs(&self) -> Vec<Blob> {
        match self {
            Self::Whole(lock) => lock.recorded_blobs(),
            Self::Pins(lock) => lock.all_pins().recorded_blobs(),
        }
    }
}

/// The working model, which is also the layout of the newest version. A new key is left out while it is unset.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Lock {
    /// Of the file's layout. So far each format has had its own.
    version: u32,
    format: Format,
    pub manifest: Option<ManifestStamp>,

    /// With its name and platform set, and its variables expanded.
    pub image: ImageSettings,
    pub base: Base,
    pub apt: Option<apt::Plan>,
    pub conda: Option<conda::Plan>,
    #[serde(default, rename = "source", skip_serializing_if = "is_default")]
    pub sources: BTreeMap<Name, source::Pin>,
    /// The sources that are images. Their paths start at the same folder as this lock's.
    #[serde(default, rename = "stage", skip_serializing_if = "is_default")]
    pub stages: BTreeMap<Name, Lock>,
    #[serde(default, rename = "copy", skip_serializing_if = "is_default")]
    pub copies: Vec<Copy>,
    pub pip: Option<python::Plan>,
    #[serde(default, rename = "build", skip_serializing_if = "is_default")]
    pub recipes: Vec<Recipe>,
    #[serde(default, rename = "step", skip_serializing_if = "is_default")]
    pub steps: Vec<Step>,
    #[serde(default, rename = "model", skip_serializing_if = "is_default")]
    pub models: BTreeMap<Name, model::Pin>,
    pub user: Option<User>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: Run,
    #[serde(default, skip_serializing_if = "is_default")]
    pub verify: Verify,
}

/// One of `image` with `digest`, `suite` with `bootstrap`, `stage` and `scratch`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Base {
    pub image: Option<Location>,
    /// Of the manifest for the lock's platform.
    pub digest: Option<Digest>,
    pub suite: Option<String>,
    pub layers: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scratch: bool,
    /// Whether `image` is the name of one that was built on the machine, and of none in a registry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub built: bool,
    pub bootstrap: Option<apt::Plan>,
    pub stage: Option<Box<Lock>>,
}

pub type Step = manifest::Step<Option<apt::Plan>, Vec<python::Pin>>;

/// How the pin with this name and hash, which is not a wheel, becomes one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Recipe {
    pub package: python::PackageName,
    /// The user's own code has none until a build has read it, and `own_code` in its place.
    #[serde(default, serialize_with = "crate::platform::store::bare_digest_if_any")]
    pub sha256: Option<Digest>,
    pub own_code: Option<OwnCode>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<Variable, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub config_settings: BTreeMap<String, Vec<String>>,
    pub apt: Option<apt::Plan>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pip: Vec<python::Pin>,
}

impl Lock {
    pub fn new(format: Format, image: ImageSettings, base: Base) -> Self {
        Self { version: format.number, format, image, base, ..Self::default() }
    }

    #[cfg(test)]
    pub fn parse(origin: &str, content: &str) -> Result<Self> {
        file::checked(origin, content)?;
        Self::parse_checked(origin, content)
    }

    fn parse_checked(origin: &str, content: &str) -> Result<Self> {
        let lock: Self = text::parse_toml(origin, content).map_err(damaged)?;
        let version = lock.version;
        let base = &lock.base;
        let kinds = [base.digest.is_some(), base.bootstrap.is_some(), base.stage.is_some(), base.scratch];
        if lock.image.name.is_none()
            || lock.image.platform.is_none()
            || kinds.into_iter().filter(|is_set| *is_set).count() != 1
        {
            bail!(damaged(Problem::usage(format!("{origin} lacks the image's name, platform or base"))));
        }
        if !lock.fits_its_version()? {
            bail!(damaged(Problem::usage(format!("{origin} has a key that version {version} does not have"))));
        }
        Ok(lock)
    }

    pub fn is_fresh_for(&self, manifest: &manifest::Manifest) -> bool {
        // The fingerprint takes an empty list or table for none. For these two they differ, and changing how it is
        // made would leave every lock stale.
        let has_same_lfs =
            |(name, wish): (_, &source::Pin)| self.sources.get(name).is_some_and(|pin| pin.lfs == wish.lfs);
        self.manifest.as_ref().is_some_and(|stamp| stamp.fingerprint == manifest.fingerprint)
            && self.changed_requirements(manifest).is_empty()
            && self.verify.gpu.is_some() == manifest.sections.verify.gpu.is_some()
            && manifest.sources.iter().all(has_same_lfs)
            && manifest
                .stages
                .iter()
                .all(|(name, stage)| self.stages.get(name).is_some_and(|lock| lock.is_fresh_for(stage)))
            && self.base.stage.iter().zip(&manifest.base).all(|(lock, base)| lock.is_fresh_for(base))
    }

    /// The keys and files of `manifest` that are not as they were locked, as far as the lock can tell.
    pub fn what_changed(&self, manifest: &manifest::Manifest) -> Vec<String> {
        let earlier = self.manifest.as_ref().map(|stamp| &stamp.parts).filter(|parts| !parts.is_empty());
        let mut changed = earlier.map(|parts| manifest.parts.changed_since(parts)).unwrap_or_default();
        changed.extend(self.changed_requirements(manifest));
        let stages = manifest.stages.iter().filter_map(|(name, stage)| Some((self.stages.get(name)?, stage)));
        for (lock, stage) in stages.chain(self.base.stage.as_deref().zip(manifest.base.as_deref())) {
            let inner = lock.what_changed(stage);
            changed.extend(inner.iter().map(|part| format!("{part} in {}", stage.path.display())));
        }
        changed
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// Whether its version has a key for all that it holds.
    fn fits_its_version(&self) -> Result<bool> {
        let value = toml::Value::try_from(self)?;
        Ok(Released::numbered(self.version).is_none_or(|version| version.holds(&value)))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        file::write(path, "manifest", &self.to_toml()?)
    }

    pub fn to_toml(&self) -> Result<String> {
        match Released::numbered(self.version) {
            Some(version) => version.write(&toml::Value::try_from(self)?),
            None => Ok(toml::to_string_pretty(self)?),
        }
    }

    /// Those of its sources and of its base.
    pub fn stages_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        self.stages.values_mut().chain(self.base.stage.as_deref_mut())
    }

    /// Itself, and all the stages in it.
    pub fn with_stages(&self) -> Vec<&Self> {
        let stages = self.stages.values().chain(self.base.stage.as_deref());
        [self].into_iter().chain(stages.flat_map(Self::with_stages)).collect()
    }

    /// Those that its image has: its own, and its base stage's.
    pub fn all_models(&self) -> impl Iterator<Item = (&Name, &model::Pin)> {
        std::iter::successors(Some(self), |lock| lock.base.stage.as_deref()).flat_map(|lock| &lock.models)
    }

    /// The bodies and layers that recording has pinned, in its stages too. They may be had nowhere else.
    pub fn recorded_blobs(&self) -> Vec<Blob> {
        let steps = self.with_stages().into_iter().flat_map(|lock| &lock.steps);
        let bodies = steps.clone().flat_map(|step| &step.responses).filter_map(crate::inputs::record::Response::blob);
        bodies.chain(steps.filter_map(|step| Some(step.kept?.blob))).collect()
    }

    /// The image's, and all tools'.
    pub fn pins(&self) -> impl Iterator<Item = &python::Pin> {
        self.pip.iter().flat_map(|plan| &plan.packages).chain(self.tools().flat_map(|(_, _, pins)| pins))
    }

    /// The apt and pip tools of each source build and step, with the name of that.
    pub fn tools(&self) -> impl Iterator<Item = (String, Option<&apt::Plan>, &[python::Pin])> {
        let recipes = self.recipes.iter().map(|recipe| (recipe.package.to_string(), recipe.apt.as_ref(), &*recipe.pip));
        recipes.chain(self.steps.iter().map(|step| (step.name.to_string(), step.apt.as_ref(), &*step.pip)))
    }

    pub fn name(&self) -> String {
        self.image.name.as_ref().unwrap_or(&ImageName::nearest("")).as_str().to_owned()
    }

    pub fn platform(&self) -> Platform {
        self.image.platform.unwrap_or(Platform::HOST)
    }

    pub fn max_layers(&self) -> usize {
        self.image.max_layers.unwrap_or(DEFAULT_MAX_LAYERS)
    }
}
