//! The manifest's `[conda]`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::PipInputs;
use crate::format::Format;
use crate::oci::image::Platform;
use crate::packages::conda::{self, Channel, Environment, Spec};
use crate::packages::python::Version;
use crate::platform::store::Digest;
use crate::text;
use crate::text::AbsolutePath;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Conda {
    pub packages: Vec<Spec>,
    pub file: Option<PathBuf>,
    /// One of a pixi.lock's.
    #[serde(rename = "environment")]
    name: Option<String>,
    pub channels: Vec<Channel>,
    pub prefix: Option<AbsolutePath>,
    /// The newest that the machines' driver runs.
    #[schemars(with = "Option<String>")]
    pub cuda: Option<Version>,
}

impl Conda {
    /// For the fingerprint, which is the same for every platform. `pip` gains an environment.yml's lines.
    pub(super) fn meaning_of_file(&self, folder: &Path, pip: &mut PipInputs, format: Format) -> Result<Option<Digest>> {
        let Some(path) = self.file.as_ref().map(|file| folder.join(file)) else { return Ok(None) };
        if path.extension().is_some_and(|ending| ending == "lock") {
            return Ok(Some(Digest::of(text::without_empty_lines(&text::read(&path)?))));
        }
        let file = self.environment(folder, Platform::HOST)?;
        pip.add_environment(&path, &file)?;
        let meaning = Digest::of_value(&(file.channels, file.specs, file.variables))?;
        let is_closed = file.has_only_its_channels && format.follows_project_files;
        Ok(Some(if is_closed { Digest::of_value(&(meaning, "nodefaults"))? } else { meaning }))
    }

    /// What its file says; nothing if it has none. `folder` is the manifest's.
    pub fn environment(&self, folder: &Path, platform: Platform) -> Result<Environment> {
        let read =
            |file: &PathBuf| Environment::read(&folder.join(file), self.name.as_deref(), conda::subdir(platform));
        self.file.as_ref().map_or_else(|| Ok(Environment::default()), read)
    }
}
