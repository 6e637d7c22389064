//! The part of a package's core metadata that resolving needs.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{ExtraName, FileName, Requirement, Version};
pub use crate::text::fields;
use crate::text::licence;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    /// As they were written, since a base's may not parse.
    pub requires: Vec<String>,
    pub extras: Vec<String>,
    #[serde(default)]
    pub requires_python: Option<String>,
    #[serde(default)]
    pub licences: Vec<String>,
}

impl Metadata {
    pub fn parse(text: &str) -> Self {
        Self {
            requires: fields(text, "Requires-Dist"),
            extras: fields(text, "Provides-Extra"),
            requires_python: fields(text, "Requires-Python").pop(),
            licences: licence::of_python(text),
        }
    }

    /// Fails if the wheel is not the one that its file's name says.
    pub fn of_wheel(text: &str, file: &FileName) -> Result<Self> {
        let [name, version] = ["Name", "Version"].map(|field| fields(text, field).pop().unwrap_or_default());
        // Some indexes add a local version to the file's name alone.
        let is_version = version
            .parse::<Version>()
            .is_ok_and(|version| version.without_local() == file.version.clone().without_local());
        ensure!(is_version && name.parse().as_ref() == Ok(&file.name), "its METADATA is that of {name} {version}");
        Ok(Self::parse(text))
    }

    pub fn requirements(&self) -> impl Iterator<Item = Requirement> {
        self.requires.iter().filter_map(|text| Requirement::declared(text))
    }

    /// A requirement that cannot be understood, unless only an extra has it.
    pub fn invalid_requirement(&self) -> Option<&String> {
        self.requires.iter().find(|text| Requirement::declared(text).is_none() && !text.contains("extra"))
    }

    pub fn extra_names(&self) -> impl Iterator<Item = ExtraName> {
        self.extras.iter().filter_map(|extra| extra.replace(' ', "-").parse().ok())
    }
}
