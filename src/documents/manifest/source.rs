//! The manifest's `[source.NAME]`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::format::Format;
use crate::oci::image::Location;
use crate::packages::source::{Patch, Patterns, Pin, Remote, read_local};
use crate::platform::WebUrl;
use crate::platform::store::Digest;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    git: Option<Remote>,
    rev: Option<String>,
    lfs: Option<Patterns>,
    submodules: Option<bool>,
    url: Option<WebUrl>,
    sha256: Option<Digest>,
    unpack: Option<bool>,
    strip: Option<usize>,
    path: Option<PathBuf>,
    exclude: Option<Patterns>,
    patches: Vec<PathBuf>,
    image: Option<Location>,
    manifest: Option<PathBuf>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Keys")]
pub struct Source(Keys);

impl TryFrom<Keys> for Source {
    type Error = anyhow::Error;

    fn try_from(keys: Keys) -> Result<Self> {
        let (is_git, is_url, is_path) = (keys.git.is_some(), keys.url.is_some(), keys.path.is_some());
        let kinds = [is_git, is_url, is_path, keys.image.is_some(), keys.manifest.is_some()];
        ensure!(
            kinds.into_iter().filter(|is_set| *is_set).count() == 1,
            "a source takes one of `git`, `url`, `path`, `image` and `manifest`"
        );
        ensure!(is_git || is_url || is_path || keys.patches.is_empty(), "an image takes no `patches`");
        ensure!(
            is_git || (keys.rev.is_none() && keys.lfs.is_none() && keys.submodules.is_none()),
            "`rev`, `lfs` and `submodules` go with `git`"
        );
        ensure!(
            is_url || (keys.sha256.is_none() && keys.unpack.is_none() && keys.strip.is_none()),
            "`sha256`, `unpack` and `strip` go with `url`"
        );
        ensure!(is_path || keys.exclude.is_none(), "`exclude` goes with `path`");
        Ok(Self(keys))
    }
}

impl Source {
    pub(super) fn image(&self) -> Option<&Location> {
        self.0.image.as_ref()
    }

    pub(super) fn manifest(&self) -> Option<&PathBuf> {
        self.0.manifest.as_ref()
    }

    pub(super) fn is_stage(&self) -> bool {
        self.image().is_some() || self.manifest().is_some()
    }

    /// With its local files hashed. Paths stay relative to the manifest's `folder`.
    pub(super) fn read(&self, folder: &Path, format: Format) -> Result<Pin> {
        let keys = &self.0;
        let patch = |path: &PathBuf| {
            Ok(Patch { path: Some(path.clone()), sha256: Digest::of(Patch::read(&folder.join(path))?) })
        };
        let exclude = keys.exclude.clone().unwrap_or_default();
        keys.lfs.iter().try_for_each(|patterns| patterns.matcher(format).map(drop))?;
        let local = keys
            .path
            .as_ref()
            .map(|path| read_local(&folder.join(path), &exclude.matcher(format)?, format))
            .transpose()?;
        Ok(Pin {
            git: keys.git.clone(),
            rev: keys.rev.clone(),
            lfs: keys.lfs.clone(),
            no_submodules: keys.submodules == Some(false),
            url: keys.url.clone(),
            sha256: keys.sha256.or(local.map(|files| files.digest())),
            unpack: keys.unpack,
            strip: keys.strip.unwrap_or(0),
            path: keys.path.clone(),
            exclude,
            patches: keys.patches.iter().map(patch).collect::<Result<_>>()?,
            ..Pin::default()
        })
    }
}
