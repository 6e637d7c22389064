//! What the command line says, as for `docker build`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::documents::lockfile::dockerfile::Build;
use crate::documents::manifest::Codec;
use crate::oci::image::Platform;
use crate::platform::files;
use crate::platform::store::Digest;
use crate::text::is_default;

/// Its folders start at the working folder.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Flags {
    pub context: Option<PathBuf>,
    pub platform: Option<Platform>,
    pub target: Option<String>,
    pub base: Option<String>,
    pub arguments: BTreeMap<String, String>,
    /// What `--build-context` puts in the place of a stage or an image, by that one's name.
    pub images: BTreeMap<String, String>,
    pub folders: BTreeMap<String, PathBuf>,
    /// Their IDs.
    pub secrets: BTreeSet<String>,
    /// It changes no pin, so a lock does not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compression: Option<Codec>,
    /// Whether that is for the base's layers too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recompresses_base: bool,
    /// For a context that came from a repository or an archive, to which Docker applies no `.dockerignore`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ignores_nothing: bool,
    /// For each `RUN` that names no network of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_no_network: bool,
}

impl Flags {
    pub fn platform(&self) -> Platform {
        self.platform.unwrap_or(Platform::HOST)
    }

    pub fn context(&self) -> &Path {
        self.context.as_deref().unwrap_or(Path::new("."))
    }

    /// As a lock in `folder` has them. `text` is the Dockerfile's.
    pub fn as_build(&self, text: &str, folder: &Path, salt: &str) -> Result<Build> {
        let folders = self.folders.iter().map(|(name, path)| Ok((name.clone(), files::relative_to(folder, path)?)));
        Ok(Build {
            id: self.id(text, salt)?,
            context: files::relative_to(folder, self.context())?,
            platform: self.platform(),
            target: self.target.clone(),
            base: self.base.clone(),
            secrets: self.secrets.clone(),
            arguments: self.arguments.keys().cloned().collect(),
            images: self.images.clone(),
            folders: folders.collect::<Result<_>>()?,
        })
    }

    /// Tells apart the builds whose pins a lock keeps side by side.
    pub fn id(&self, text: &str, salt: &str) -> Result<String> {
        let mut lasting = Self { context: None, platform: Some(self.platform()), ..self.clone() };
        lasting.secrets.clear();
        lasting.compression = None;
        lasting.recompresses_base = false;
        lasting.ignores_nothing = false;
        lasting.has_no_network = false;
        lasting.folders.values_mut().for_each(|path| *path = PathBuf::new());
        lasting.arguments.retain(|name, value| text.contains(name) && !changes_with_each_commit(value));
        Ok(Digest::of_value(&(salt, lasting))?.hex()[..8].to_owned())
    }
}

/// Whether it looks like a commit or a time. A lock that kept the pins of each such value would only ever grow.
fn changes_with_each_commit(value: &str) -> bool {
    let is_hash = value.len() >= 7 && value.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash || value.parse::<jiff::Timestamp>().is_ok()
}
