//! A first manifest for a Python project or a conda environment, and its text.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use toml::Value;

use crate::text;

#[derive(Default)]
pub struct Draft {
    /// With none, it is bootstrapped.
    pub(super) base: Option<String>,
    pub(super) image: Image,
    pub(super) conda: Conda,
    pub(super) pip: Pip,
    pub(super) copies: Vec<Copy>,
    /// What the user should look at.
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Image {
    pub workdir: Option<String>,
    pub cmd: Option<Vec<String>>,
}

#[derive(Default, Serialize)]
pub struct Pip {
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requirements: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Conda {
    pub file: Option<String>,
}

#[derive(Serialize)]
pub struct Copy {
    pub from: String,
    pub to: String,
    pub exclude: Vec<String>,
    pub late: bool,
    pub pin: bool,
}

impl Draft {
    pub fn to_toml(&self) -> Result<String> {
        let notes = text::join(self.notes.iter().map(|note| format!("# - {note}\n")), "");
        let pip = section("pip", &self.pip)?;
        let parts = [
            if notes.is_empty() { notes } else { format!("# To look at:\n{notes}") },
            self.base
                .as_ref()
                .map_or(BOOTSTRAP.into(), |image| format!("[base]\nimage = {}\n", Value::from(image.as_str()))),
            section("image", &self.image)?,
            if self.base.is_none() && self.conda.file.is_none() { PYTHON } else { "" }.into(),
            section("conda", &self.conda)?,
            if pip.is_empty() { NO_PACKAGES.into() } else { pip },
            section("copy", &self.copies)?,
            USER.into(),
            CHECKS.into(),
        ];
        Ok(text::join(parts.iter().filter(|part| !part.is_empty()), "\n"))
    }
}

const PYTHON: &str = "[apt]\npackages = [\"python3\", \"ca-certificates\"]\n";
const USER: &str = "[user]\nname = \"ml\"\nuid = 1000\n";
const BOOTSTRAP: &str = "[base]\n# This machine's Debian or Ubuntu release. Or: image = \"nvcr.io/nvidia/pytorch:25.01-py3\"\nbootstrap = true\n";
const NO_PACKAGES: &str = "[pip]\n# Such as \"torch\" or \"transformers>=4.48\"; the lock pins them.\npackages = []\n";
const CHECKS: &str = "[verify]\n# The modules that `mlimg verify` must be able to import.\nimports = []\n";

/// Empty if it would have no keys.
fn section(name: &str, content: &impl Serialize) -> Result<String> {
    let document = BTreeMap::from([(name, content)]);
    let short = toml::to_string(&document)?;
    Ok(match short.lines().count() {
        0 | 1 => String::new(),
        _ if short.lines().all(|line| line.len() <= 100) => short,
        _ => toml::to_string_pretty(&document)?,
    })
}
