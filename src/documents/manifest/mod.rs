//! The manifest: what the user wishes for. Reading one needs no network.

mod conda;
mod copy;
#[cfg(test)]
mod documents;
mod extends;
mod image;
mod named;
mod parts;
mod pip;
mod sections;
mod source;
mod stages;
mod step;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::format::Format;
use crate::packages::accounts::Wish;

use crate::packages::model;
use crate::packages::python::Link;
use crate::packages::source::{self as trees, Name, Place};
use crate::platform::files;
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;
pub use copy::Copy;
pub use image::{Codec, Healthcheck, ImageSettings, Probe, Rules};
use parts::Parts;
pub use parts::RequirementPart;
pub use pip::{BuildSettings, ExtraIndex, Pip, PipInputs};
pub use sections::{Apt, Base, GpuChecks, Repository, Run, Verify};
use stages::Reader;
pub use step::{Network, Proof, Provided, Step, Tool};
pub use values::{BASE_VALUE, ImageName, Port, PythonGlob, Timeout, Variable};

/// A test keeps it in step with these types, and sees that every key has a description.
pub const SCHEMA: &str = include_str!("../../../docs/manifest.schema.json");

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sections {
    #[serde(skip_serializing)]
    #[expect(dead_code, reason = "it is merged before this is read, and is here for the schema")]
    extends: Option<PathBuf>,
    #[serde(default)]
    pub image: ImageSettings,
    #[serde(default)]
    pub base: Base,
    #[serde(default)]
    pub apt: Apt,
    #[serde(default)]
    pub conda: conda::Conda,
    #[serde(default)]
    pub pip: Pip,
    #[serde(default, skip_serializing)]
    source: BTreeMap<Name, source::Source>,
    #[serde(default, rename = "copy")]
    pub copies: Vec<Copy>,
    #[serde(default, rename = "step")]
    pub steps: Vec<Step>,
    #[serde(default, rename = "model")]
    pub models: BTreeMap<Name, model::Wish>,
    pub user: Option<Wish>,
    #[serde(default)]
    pub run: Run,
    #[serde(default)]
    pub verify: Verify,
}

impl Sections {
    /// Models with no base make an image of weights alone. Its users mount `/models`, so no link may lead out of that.
    fn complete_models(&mut self) -> Result<()> {
        if matches!(self.base, Base::Unstated) {
            let has_more = !self.steps.is_empty() || !self.apt.packages.is_empty();
            ensure!(!self.models.is_empty() && !has_more, "missing key `base`: add [base] with an `image`");
            let is_alone = self.models.len() == 1;
            for (name, wish) in &mut self.models {
                wish.to.get_or_insert(if is_alone { "/models".into() } else { format!("/models/{name}") }.parse()?);
            }
            self.base = Base::Scratch;
        }
        self.models.iter().try_for_each(|(name, wish)| wish.check().with_context(|| format!("[model.{name}]")))
    }

    /// Checks the names that sections use of each other, and hashes local files.
    fn complete(&mut self, folder: &Path, format: Format) -> Result<BTreeMap<Name, trees::Pin>> {
        self.complete_models()?;
        let has_source = |name: &Name| self.source.get(name).with_context(|| format!("there is no [source.{name}]"));
        self.image.check()?;

        ensure!(
            self.image.user.is_none() || self.user.is_none(),
            "[user] and `user` in [image] both say who runs the image"
        );
        let mut names = BTreeSet::new();
        for step in &mut self.steps {
            let name = step.name.clone();
            ensure!(names.insert(name.clone()), "two steps are named {name}");
            step.check(self.image.rules).map_err(|error| anyhow!("the step {name} {error}"))?;
            let mut complete = || {
                step.sources.iter().try_for_each(|name| has_source(name).map(drop))?;
                step.transfers().try_for_each(|transfer| {
                    transfer.source.iter().try_for_each(|name| has_source(name).map(drop))?;
                    transfer.complete(folder, format)
                })
            };
            complete().with_context(|| format!("the step {name}"))?;
        }
        let project = self.pip.project.as_ref().filter(|_| format.follows_project_files).map(|path| folder.join(path));
        for copy in &mut self.copies {
            if project.as_ref().is_some_and(|project| copy.is_of(project, folder)) {
                copy.use_ignore_files.get_or_insert(true);
            }
            let mut complete = || {
                match &copy.from {
                    Some(Place::Source(name, _)) => drop(has_source(name)?),
                    Some(Place::Step(name, path)) => {
                        let step = self
                            .steps
                            .iter()
                            .find(|step| step.name == *name)
                            .with_context(|| format!("there is no step {name}"))?;
                        ensure!(step.may_output(path), "`{path}` is not among the `outputs` of the step {name}");
                    }
                    _ => {}
                }
                copy.complete(folder, self.user.as_ref().map(|user| user.name.as_str()), format)
            };
            complete().with_context(|| format!("the copy to {}", copy.to))?;
        }
        let read = |(name, source): (&Name, &source::Source)| {
            Ok((name.clone(), source.read(folder, format).with_context(|| format!("[source.{name}]"))?))
        };
        self.source.iter().filter(|(_, source)| !source.is_stage()).map(read).collect()
    }
}

pub struct Manifest {
    pub path: PathBuf,
    pub sections: Sections,
    /// As yet unpinned, with paths relative to the manifest.
    pub sources: BTreeMap<Name, trees::Pin>,
    /// A hash of what the manifest and its files mean, not of how they are spelled.
    pub fingerprint: Digest,
    pub parts: Parts,
    pub format: Format,
    /// The sources that are images.
    pub stages: BTreeMap<Name, Manifest>,
    /// That of `[base] manifest`.
    pub base: Option<Box<Manifest>>,
}

impl Manifest {
    /// The `format` says which local files an `exclude` leaves out of the fingerprint.
    pub fn read(path: &Path, format: Format) -> Result<Self> {
        Self::read_with(path, &mut Reader::new(format))
    }

    fn read_with(path: &Path, reader: &mut Reader) -> Result<Self> {
        reader.enter(path)?;
        let manifest = Self::of(path, extends::read(path)?, reader);
        reader.leave();
        manifest
    }

    fn of(path: &Path, mut sections: Sections, reader: &mut Reader) -> Result<Self> {
        let origin = path.to_string_lossy();
        let format = reader.format;
        let folder = files::folder_of(path);
        let sources =
            sections.complete(&folder, format).map_err(|error| Problem::usage(format!("{origin}: {error:#}")))?;
        let mut stages = BTreeMap::new();
        for (name, source) in &sections.source {
            if let Some(other) = source.manifest() {
                stages.insert(name.clone(), Self::read_with(&folder.join(other), reader)?);
            } else if let Some(image) = source.image() {
                let text = format!("base.image = {}\nimage.name = 'image'", toml::Value::from(image.to_string()));
                stages.insert(name.clone(), Self::of(path, text::parse_toml(&origin, &text)?, reader)?);
            }
        }
        let base = match &sections.base {
            Base::Manifest(other) => Some(Box::new(Self::read_with(&folder.join(other), reader)?)),
            _ => None,
        };
        // What sources hold is settled by their pins, and is read when those are made.
        let mut pip = PipInputs::read(&sections.pip, path, &|name, _| {
            if stages.contains_key(name) {
                bail!(Problem::usage(format!(
                    "{origin}: [pip] cannot read {name}, which is an image; install from it in a step"
                )));
            }
            if !sources.contains_key(name) {
                bail!(Problem::usage(format!("{origin}: there is no [source.{name}]")));
            }
            Ok(None)
        })?;
        let base_keyring = if let Base::Bootstrap { keyring, .. } = &sections.base { keyring.as_ref() } else { None };
        let mut keys = Vec::new();
        for key in sections.apt.repositories.iter().filter_map(Repository::key).chain(base_keyring) {
            if let Link::Path(path) = key.within(&folder) {
                let bytes = std::fs::read(&path)
                    .map_err(|error| Problem::usage(format!("cannot read the key {}: {error}", path.display())))?;
                keys.push(Digest::of(bytes.into_iter().filter(|byte| *byte != b'\r').collect::<Vec<_>>()));
            }
        }
        let mut meaning = serde_json::to_value(&sections)?;
        meaning["source"] = serde_json::to_value(&sources)?;
        meaning["from-sources"] = serde_json::to_value(&pip.unread)?;
        meaning["conda"]["file"] = serde_json::to_value(sections.conda.meaning_of_file(&folder, &mut pip, format)?)?;
        meaning["stated"] = sections.image.stated().into();
        let of_stages =
            stages.iter().map(|(name, stage)| (name.as_str(), stage)).chain(base.as_deref().map(|base| ("", base)));
        meaning["stages"] =
            of_stages.map(|(name, stage)| Ok((name, stage.whole_fingerprint()?.to_string()))).collect::<Result<_>>()?;
        drop_unset(&mut meaning);
        meaning.sort_all_objects();
        // An empty list clears these two, which is not the same as leaving them out.
        let commands = (&sections.image.entrypoint, &sections.image.cmd);
        let mut parts = Parts::of(&meaning)?;
        if !keys.is_empty() {
            parts.add("the files of apt's keys".into(), &keys)?;
        }
        let fingerprint = Digest::of_value(&(meaning, commands, keys, pip.key(&folder, format, &mut parts)?))?;
        Ok(Self { path: path.to_owned(), sections, sources, fingerprint, format, stages, base, parts })
    }

    /// With its requirements, where those are apart.
    fn whole_fingerprint(&self) -> Result<Digest> {
        if self.parts.requirements.is_empty() {
            return Ok(self.fingerprint);
        }
        Digest::of_value(&(self.fingerprint, &self.parts.requirements))
    }

    pub fn folder(&self) -> PathBuf {
        files::folder_of(&self.path)
    }

    pub fn name(&self) -> ImageName {
        let from_file = || ImageName::nearest(&self.path.file_stem().unwrap_or_default().to_string_lossy());
        self.sections.image.name.clone().unwrap_or_else(from_file)
    }

    pub fn has_local_base(&self) -> bool {
        matches!(&self.sections.base, Base::Image(location) if location.is_local())
    }
}

/// Keys that a later version adds then leave older locks fresh.
fn drop_unset(value: &mut Value) {
    if let Value::Array(items) = value {
        items.iter_mut().for_each(drop_unset);
    }
    if let Value::Object(table) = value {
        table.values_mut().for_each(drop_unset);
        table.retain(|_, value| match value {
            Value::Null => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(table) => !table.is_empty(),
            _ => true,
        });
    }
}
