//! A step's `copy`, or one of its `mounts`, as the manifest and the lock both have it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::chmod::Chmod;
use crate::packages::source::Name;
use crate::platform::files;
use crate::platform::store::Digest;
use crate::text::is_default;

/// With none of `context`, `source` and `text`, it is an empty folder.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub context: Option<PathBuf>,
    pub ignore: Option<PathBuf>,
    pub source: Option<Name>,
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub from: Vec<String>,
    pub to: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclude: Vec<String>,
    pub owner: Option<String>,
    pub mode: Option<Chmod>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unpack: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parents: bool,
    /// Of the pack of local files, which only the lock states.
    #[schemars(skip)]
    pub pack: Option<Digest>,
    /// To a Dockerfile, the lock of a manifest is a file like any other.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub has_locks_of_manifests: bool,
}

impl Transfer {
    pub(super) fn check(&self) -> Result<()> {
        let origins = [self.context.is_some(), self.source.is_some(), self.text.is_some()];
        let count = origins.into_iter().filter(|is_set| *is_set).count();
        ensure!(count <= 1, "it takes only one of `context`, `source` and `text`");
        ensure!(count == 1 || self.from.is_empty(), "`from` needs a `context` or a `source`");
        ensure!(self.ignore.is_none() || self.context.is_some(), "`ignore` goes with `context`");
        ensure!(self.pack.is_none(), "`pack` belongs in the lock");
        Ok(())
    }

    /// As in BuildKit, a mode that is a number also counts for the folders that lead to the files. The one that `ADD`
    /// gives each download does not.
    pub fn mode_on_the_way(&self) -> Option<&Chmod> {
        let is_download = self.source.is_some() && self.from == ["*"];
        let is_number = |mode: &&Chmod| mode.as_str().parse::<u32>().is_ok();
        self.mode.as_ref().filter(is_number).filter(|mode| !(is_download && mode.as_str() == "600"))
    }

    pub fn has_wildcard(&self) -> bool {
        self.from.iter().any(|glob| glob.contains(['*', '?', '[']))
    }

    /// Makes its local paths, which start at `from`, start at `to`.
    pub fn move_paths(&mut self, from: &Path, to: &Path) -> Result<()> {
        for path in self.context.iter_mut().chain(&mut self.ignore) {
            *path = files::relative_to(to, &from.join(&path))?;
        }
        Ok(())
    }

    pub fn without_local_paths(&self) -> Self {
        Self { context: None, ignore: None, has_locks_of_manifests: false, ..self.clone() }
    }
}
