//! The manifest's sections, apart from the larger ones. The lock repeats some as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Amount, DebGlob, Module, Scalar, Timeout, Word};
use crate::machine::gpu::{Architecture, Precision, Release};
use crate::machine::sandbox::Resource;
use crate::oci::image::Location;
use crate::packages::apt::Wanted;
use crate::packages::python::Link;
use crate::platform::WebUrl;
use crate::text::{AbsolutePath, is_default};

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "BaseKeys", rename_all = "lowercase")]
pub enum Base {
    /// Only until the manifest is complete.
    #[default]
    #[serde(skip_serializing)]
    Unstated,
    Image(Location),
    Manifest(PathBuf),
    Scratch,
    Bootstrap {
        suite: Option<Word>,
        mirror: Option<WebUrl>,
        keyring: Option<Link>,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BaseKeys {
    image: Option<Location>,
    manifest: Option<PathBuf>,
    #[serde(default)]
    bootstrap: bool,
    suite: Option<Word>,
    mirror: Option<WebUrl>,
    keyring: Option<Link>,
}

impl TryFrom<BaseKeys> for Base {
    type Error = anyhow::Error;

    fn try_from(keys: BaseKeys) -> Result<Self> {
        Ok(match keys {
            BaseKeys { image, manifest, bootstrap: false, suite: None, mirror: None, keyring: None }
                if image.is_some() != manifest.is_some() =>
            {
                match image {
                    Some(Location::Name(name, _)) if name == "scratch" => Self::Scratch,
                    Some(image) => Self::Image(image),
                    None => Self::Manifest(manifest.unwrap_or_default()),
                }
            }
            BaseKeys { image: None, manifest: None, bootstrap: true, suite, mirror, keyring } => {
                Self::Bootstrap { suite, mirror, keyring }
            }
            _ => bail!(
                "[base] takes either `image`, `manifest`, or `bootstrap = true` with an optional `suite`, `mirror` and `keyring`"
            ),
        })
    }
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Apt {
    pub packages: BTreeSet<Wanted>,
    pub remove: BTreeSet<DebGlob>,
    pub base_sources: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub reinstall: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub upgrade: bool,
    #[serde(rename = "repository")]
    pub repositories: Vec<Repository>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "RepositoryKeys")]
pub struct Repository {
    pub url: WebUrl,
    pub suite: Word,
    pub components: Vec<Word>,
    /// `None` if it is trusted without one.
    key: Option<Link>,
}

impl Repository {
    pub fn key(&self) -> Option<&Link> {
        self.key.as_ref()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RepositoryKeys {
    url: WebUrl,
    suite: Word,
    components: Option<Vec<Word>>,
    key: Option<Link>,
    #[serde(default)]
    trusted: bool,
}

impl TryFrom<RepositoryKeys> for Repository {
    type Error = anyhow::Error;

    fn try_from(RepositoryKeys { url, suite, components, key, trusted }: RepositoryKeys) -> Result<Self> {
        ensure!(key.is_some() != trusted, "a repository needs either `key` or `trusted = true`");
        let is_flat = suite.as_str().ends_with('/');
        ensure!(!is_flat || components.is_none(), "a flat repository, whose suite ends in a slash, has no components");
        let components =
            components.unwrap_or_else(|| if is_flat { Vec::new() } else { Vec::from_iter("main".parse()) });
        Ok(Self { url, suite, components, key })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Run {
    pub shm_size: Option<Amount>,
    #[serde(skip_serializing_if = "is_default")]
    pub ulimits: BTreeMap<Resource, Amount>,
    #[serde(skip_serializing_if = "is_default")]
    pub tmpfs: Vec<AbsolutePath>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Verify {
    #[serde(skip_serializing_if = "is_default")]
    pub imports: Vec<Module>,
    #[serde(skip_serializing_if = "is_default")]
    pub commands: Vec<String>,
    pub quantization: Option<Precision>,
    /// For each check.
    pub timeout: Option<Timeout>,
    pub gpu: Option<GpuChecks>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct GpuChecks {
    pub quantization: Option<Precision>,
    #[serde(skip_serializing_if = "is_default")]
    pub engine: bool,
    pub tensor_parallel: Option<std::num::NonZeroU8>,
    pub driver: Option<Release>,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<Scalar>")]
    pub architectures: BTreeSet<Architecture>,
    #[serde(skip_serializing_if = "is_default")]
    pub imports: Vec<Module>,
    #[serde(skip_serializing_if = "is_default")]
    pub commands: Vec<String>,
}
