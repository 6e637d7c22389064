//! What belongs to a machine rather than to an image. None of it changes a digest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::WebUrl;
use crate::report::Problem;
use crate::text;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The default Python index.
    pub index: Option<WebUrl>,
    /// Indexes that answer 403 for a name that they lack.
    pub bucket_indexes: Vec<WebUrl>,
    /// The uv to resolve with, in place of the version that mlimg installs.
    pub uv: Option<PathBuf>,
    /// A conda channel's name, and its address.
    pub channels: BTreeMap<String, WebUrl>,
    /// A URL prefix, and the prefix to ask instead.
    pub mirrors: BTreeMap<WebUrl, WebUrl>,
    /// A container registry's host, and the `host[/prefix]` to try before it.
    pub registries: BTreeMap<String, String>,
    /// Where the distribution's archives are, by role.
    pub archives: BTreeMap<String, WebUrl>,
    /// Where their snapshot services are, by role.
    pub snapshots: BTreeMap<String, WebUrl>,
    /// PEM files with authorities to trust beside the system's.
    pub certificates: Vec<PathBuf>,
    /// A registry's host, and the most MiB to send it in one request.
    pub upload_chunks: BTreeMap<String, std::num::NonZeroU32>,
    /// The folders with CDI specs, in place of the usual two.
    pub cdi: Option<Vec<PathBuf>>,
    /// Where the GPU driver's `dev` and libraries are, if not at the root.
    pub driver_root: Option<PathBuf>,
    /// Settings are written only for a Job, whose store ends with it.
    #[serde(skip_serializing)]
    pub store_limit: Option<Size>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(stated: String) -> Result<Self, String> {
        text::size(&stated).map(Self).ok_or_else(|| format!("`{stated}` is not a size: write \"100GiB\""))
    }
}

impl Settings {
    pub fn load() -> Result<Self> {
        let path = match (variable("MLIMG_CONFIG"), xdg("XDG_CONFIG_HOME", ".config")) {
            (Some(path), _) => path,
            (None, Some(folder)) if folder.join("config.toml").exists() => folder.join("config.toml"),
            _ => return Ok(Self::default()),
        };
        Ok(text::parse_toml(&path.to_string_lossy(), &text::read(&path)?)?)
    }
}

pub fn store_folder() -> Result<PathBuf> {
    let folder = variable("MLIMG_CACHE_DIR").or_else(|| xdg("XDG_CACHE_HOME", ".cache"));
    Ok(folder.ok_or_else(|| Problem::machine("there is no home folder for the store").hint("set MLIMG_CACHE_DIR"))?)
}

fn xdg(name: &str, below_home: &str) -> Option<PathBuf> {
    Some(variable(name).or_else(|| Some(std::env::home_dir()?.join(below_home)))?.join("mlimg"))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
