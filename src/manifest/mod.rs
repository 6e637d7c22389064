//! The manifest: what the user wishes for. Reading one needs no network.

mod conda;
mod copy;
#[cfg(test)]
mod documents;
mod extends;
mod pip;
mod sections;
mod source;
mod step;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::accounts::Wish;
use crate::format::Format;
use crate::image::Location;
use crate::python::Link;
use crate::source::{self as trees, Name, Place};
use crate::store::Digest;
use crate::util::{Problem, files};
pub use copy::Copy;
pub use pip::{BuildSettings, ExtraIndex, Pip, PipInputs};
pub use sections::{Apt, Base, Codec, GpuChecks, ImageSettings, Repository, Run, Verify};
pub use step::{Provided, Step, Tool};
pub use values::{ImageName, PythonGlob, Timeout, Variable};

/// A test keeps it in step with these types, and sees that every key has a description.
pub const SCHEMA: &str = include_str!("../../docs/manifest.schema.json");

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sections {
    #[serde(skip_serializing)]
    #[expect(dead_code, reason = "it is merged before this is read, and is here for the schema")]
    extends: Option<PathBuf>,
    #[serde(default)]
    pub image: ImageSettings,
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
    pub user: Option<Wish>,
    #[serde(default)]
    pub run: Run,
    #[serde(default)]
    pub verify: Verify,
}

impl Sections {
    /// Checks the names that sections use of each other, and hashes local files.
    fn complete(&mut self, folder: &Path, format: Format) -> Result<BTreeMap<Name, trees::Pin>> {
        let has_source = |name: &Name| self.source.get(name).with_context(|| format!("there is no [source.{name}]"));
        for (position, step) in self.steps.iter().enumerate() {
            let name = &step.name;
            ensure!(self.steps[..position].iter().all(|other| other.name != *name), "two steps are named {name}");
            ensure!(
                step.provides.is_empty() || !step.wheels.is_empty(),
                "the step {name} has `provides` but no `wheels`"
            );
            let climbs = |output: &String| output.split('/').any(|part| part == "..");
            ensure!(
                !step.outputs.iter().any(climbs),
                "the step {name} has `..` in `outputs`; write that path from the root"
            );
            step.sources
                .iter()
                .try_for_each(|name| has_source(name).map(drop))
                .with_context(|| format!("the step {name}"))?;
        }
        for copy in &mut self.copies {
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
        self.source.iter().map(read).collect()
    }
}

pub struct Manifest {
    pub path: PathBuf,
    pub sections: Sections,
    /// As yet unpinned, with paths relative to the manifest.
    pub sources: BTreeMap<Name, trees::Pin>,
    /// A hash of what the manifest and its files mean, not of how they are spelled.
    pub fingerprint: Digest,
    pub format: Format,
}

impl Manifest {
    /// The `format` says which local files an `exclude` leaves out of the fingerprint.
    pub fn read(path: &Path, format: Format) -> Result<Self> {
        let (origin, mut sections) = (path.to_string_lossy(), extends::read::<Sections>(path)?);
        let folder = files::folder_of(path);
        let sources =
            sections.complete(&folder, format).map_err(|error| Problem::usage(format!("{origin}: {error:#}")))?;
        // What sources hold is settled by their pins, and is read when those are made.
        let mut pip = PipInputs::read(&sections.pip, path, &|name, _| {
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
        meaning["conda"]["file"] = serde_json::to_value(sections.conda.meaning_of_file(&folder, &mut pip)?)?;
        drop_unset(&mut meaning);
        meaning.sort_all_objects();
        // An empty list clears these two, which is not the same as leaving them out.
        let commands = (&sections.image.entrypoint, &sections.image.cmd);
        let fingerprint = Digest::of_value(&(meaning, commands, keys, pip.key(&folder)?))?;
        Ok(Self { path: path.to_owned(), sections, sources, fingerprint, format })
    }

    pub fn folder(&self) -> PathBuf {
        files::folder_of(&self.path)
    }

    pub fn name(&self) -> ImageName {
        let from_file = || ImageName::nearest(&self.path.file_stem().unwrap_or_default().to_string_lossy());
        self.sections.image.name.clone().unwrap_or_else(from_file)
    }

    pub fn has_local_base(&self) -> bool {
        matches!(self.sections.base, Base::Image(Location::File(_) | Location::Daemon(_)))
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
