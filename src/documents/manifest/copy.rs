//! `[[copy]]`, as the manifest and the lock both have it.

use std::path::Path;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Scalar, Word};
use crate::format::Format;
use crate::packages::source::{Files, Patterns, Place, follow_snapshot_links, read_local, read_unignored};
use crate::platform::store::Digest;
use crate::text::{AbsolutePath, is_default};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Copy {
    pub from: Option<Place>,
    /// The target of a symbolic link to make, in place of `from`.
    pub link: Option<String>,
    pub to: AbsolutePath,
    pub mode: Option<Mode>,
    pub owner: Option<Word>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclude: Patterns,
    #[serde(default, skip_serializing_if = "is_default")]
    pub late: bool,
    pub pin: Option<bool>,
    /// Whether to leave out what `.gitignore`, `.dockerignore` and `.containerignore` name. A copy of the folder that
    /// is `project` in `[pip]` does so by default.
    #[serde(rename = "use-ignore-files")]
    pub use_ignore_files: Option<bool>,
    /// The hash of local files, which only the lock states.
    #[schemars(skip)]
    pub tree: Option<Digest>,
}

impl Copy {
    /// The `owner` that stands for the image's user, whatever its name and IDs.
    pub const USER: &str = "user";

    pub fn link(target: &str, to: AbsolutePath) -> Self {
        let (from, mode, owner, exclude, late, pin, use_ignore_files, tree) = Default::default();
        Self { from, link: Some(target.to_owned()), to, mode, owner, exclude, late, pin, use_ignore_files, tree }
    }

    pub fn belongs_to_user(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.as_str() == Self::USER)
    }

    /// Whether it lies below the Python packages, where `lock` and every step see it.
    pub fn is_early(&self) -> bool {
        !self.late && !matches!(self.from, Some(Place::Step(..)))
    }

    /// The local files and their hash, if it takes any. `folder` is where its path starts.
    pub fn local_files(&self, folder: &Path, format: Format) -> Result<Option<(Files, Digest)>> {
        let Some(Place::Local(path)) = &self.from else { return Ok(None) };
        let (root, exclude) = (folder.join(path), self.exclude.matcher(format)?);
        let mut files = match self.use_ignore_files {
            Some(true) => read_unignored(&root, &exclude, format)?,
            _ => read_local(&root, &exclude, format)?,
        };
        if format.follows_snapshot_links {
            follow_snapshot_links(&root, &mut files)?;
        }
        let digest = Self::hash(&files, &self.file_name())?;
        Ok(Some((files, digest)))
    }

    /// A folder's own name does not count.
    pub fn hash(files: &Files, name: &str) -> Result<Digest> {
        Digest::of_value(&(files.digest(), files.0.contains_key("").then_some(name)))
    }

    /// What a single file is called when it is copied into a folder.
    pub fn file_name(&self) -> String {
        let path = match &self.from {
            Some(Place::Local(path)) => path,
            Some(Place::Source(_, path) | Place::Step(_, path)) => Path::new(path),
            None => Path::new(self.link.as_deref().unwrap_or_default()),
        };
        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(super) fn is_of(&self, project: &Path, folder: &Path) -> bool {
        let Some(Place::Local(path)) = &self.from else { return false };
        let project = if project.is_file() { crate::platform::files::folder_of(project) } else { project.to_owned() };
        folder.join(path).canonicalize().is_ok_and(|real| project.canonicalize().is_ok_and(|other| other == real))
    }

    /// Checks what the manifest says, and hashes the local files that are to be pinned.
    pub(super) fn complete(&mut self, folder: &Path, user: Option<&str>, format: Format) -> Result<()> {
        ensure!(self.from.is_some() != self.link.is_some(), "it takes either `from` or `link`");
        ensure!(
            self.link.as_ref().is_none_or(|target| !target.is_empty() && !target.contains('\0')),
            "`link` is no path"
        );
        ensure!(self.tree.is_none(), "`tree` belongs in the lock");
        self.exclude.matcher(format)?;
        if let Some(owner) = &mut self.owner
            && user.is_some_and(|user| [user, &format!("{user}:{user}")].contains(&owner.as_str()))
        {
            *owner = Self::USER.parse()?;
        }
        ensure!(!self.belongs_to_user() || user.is_some(), "it is to be the user's, but there is no [user]");
        ensure!(
            !self.belongs_to_user() || self.late,
            "what the user owns needs `late = true`, so that a new UID reruns nothing"
        );
        if self.pin == Some(false) {
            ensure!(
                self.late && matches!(self.from, Some(Place::Local(_))),
                "`pin = false` is for local files with `late = true`"
            );
        } else {
            self.tree = self.local_files(folder, format)?.map(|(_, digest)| digest);
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Scalar", into = "String")]
pub struct Mode(pub u32);

impl TryFrom<Scalar> for Mode {
    type Error = &'static str;

    fn try_from(scalar: Scalar) -> Result<Self, Self::Error> {
        let mode = match scalar {
            // These are octal modes written as decimal numbers. So are all from 512 on.
            Scalar::Number(400 | 440 | 444 | 500 | 512..) => None,
            Scalar::Number(number) => u32::try_from(number).ok(),
            Scalar::Text(text) => u32::from_str_radix(text.trim_start_matches("0o"), 8).ok(),
        };
        mode.filter(|mode| *mode <= 0o7777).map(Self).ok_or("write a mode in octal and in quotes, such as \"755\"")
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        format!("{:04o}", mode.0)
    }
}
