//! What it takes to read manifests that name each other, or that stand for a Dockerfile's stages.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::format::Format;
use crate::image::Platform;
use crate::source::Name;
use crate::util::{Problem, is_default};

/// A stage is read, and locked, once for each use.
const MOST_USES: usize = 500;
const DEEPEST: usize = 20;

/// The manifest of one stage of a Dockerfile.
pub struct Imported {
    pub dockerfile: PathBuf,
    pub text: String,
    /// Of each step.
    pub lines: BTreeMap<Name, usize>,
    /// See [`super::Manifest::inherited`].
    pub inherited: BTreeSet<String>,
}

/// What a Dockerfile's meaning depends on, beside its text. Its lock keeps these.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DockerFlags {
    pub context: PathBuf,
    pub platform: Option<Platform>,
    pub target: Option<String>,
    pub base: Option<String>,
    /// The IDs of the secrets that are mounted.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeSet<String>,
    /// Only a lock of version 2 has these.
    #[serde(skip_serializing_if = "is_default")]
    pub arguments: BTreeMap<String, String>,
    /// What a later lock has in their place.
    #[serde(rename = "argument-names", skip_serializing_if = "is_default")]
    pub argument_names: BTreeSet<String>,
    /// For the hashes that stand for arguments in URLs.
    pub salt: Option<String>,
    /// What `--build-context` puts in the place of a stage or an image, by that one's name.
    #[serde(skip_serializing_if = "is_default")]
    pub images: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub folders: BTreeMap<String, PathBuf>,
    /// The `ONBUILD` lines of each base that has any.
    #[serde(skip_serializing_if = "is_default")]
    pub triggers: BTreeMap<String, Vec<String>>,
    /// The variables of each base that win over an inherited build argument.
    #[serde(skip_serializing_if = "is_default")]
    pub shadowed: BTreeMap<String, BTreeSet<String>>,
}

pub struct Reader<'a> {
    pub format: Format,
    pub imported: &'a BTreeMap<PathBuf, Imported>,
    chain: Vec<PathBuf>,
    uses: usize,
}

impl<'a> Reader<'a> {
    pub fn new(format: Format, imported: &'a BTreeMap<PathBuf, Imported>) -> Self {
        Self { format, imported, chain: Vec::new(), uses: 0 }
    }

    pub fn enter(&mut self, path: &Path) -> Result<()> {
        let real = path.canonicalize().unwrap_or(path.to_owned());
        if self.chain.contains(&real) {
            bail!(Problem::usage(format!("{} is a stage of itself", path.display())));
        }
        self.chain.push(real);
        self.uses += 1;
        if self.uses > MOST_USES || self.chain.len() > DEEPEST {
            bail!(Problem::usage(format!("stages are used more than {MOST_USES} times, or more than {DEEPEST} deep")));
        }
        Ok(())
    }

    pub fn leave(&mut self) {
        self.chain.pop();
    }
}
