//! `[image]`, which the lock repeats with its variables filled in.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Folder, ImageName, Port, Signal, Timeout, Variable};
use crate::oci::image::Platform;
use crate::text::is_default;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ImageSettings {
    pub name: Option<ImageName>,
    pub rules: Option<Rules>,
    pub platform: Option<Platform>,
    pub max_layers: Option<usize>,
    pub compression: Option<Codec>,
    pub workdir: Option<Folder>,
    pub user: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    pub stop_signal: Option<Signal>,
    pub volumes: Option<BTreeSet<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub on_build: Vec<String>,
    /// The base's `ONBUILD` lines, which the first steps carry out.
    #[serde(skip_serializing_if = "is_default")]
    pub triggered: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub ports: BTreeSet<Port>,
    pub healthcheck: Option<Healthcheck>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<Variable, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Rules {
    Docker,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    Gzip,
    Zstd,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Healthcheck {
    pub command: Probe,
    pub interval: Option<Timeout>,
    pub timeout: Option<Timeout>,
    pub start_period: Option<Timeout>,
    pub start_interval: Option<Timeout>,
    pub retries: Option<u32>,
}

/// No words turn the base's check off.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a list of words, or a line for the shell")]
pub enum Probe {
    Words(Vec<String>),
    Line(String),
}

impl ImageSettings {
    pub fn is_like_docker(&self) -> bool {
        self.rules.is_some()
    }

    /// The keys that an empty list sets, for the fingerprint, which takes such a list for none.
    pub(super) fn stated(&self) -> Vec<&'static str> {
        let all = [("healthcheck", self.healthcheck.is_some()), ("volumes", self.volumes.is_some())];
        all.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.shell.as_ref().is_none_or(|shell| !shell.is_empty()), "`shell` in [image] names no program");
        if !self.is_like_docker() {
            for path in self.volumes.iter().flatten().map(String::as_str).chain(self.workdir.iter().map(Folder::as_str))
            {
                ensure!(path.starts_with('/'), "`{path}` in [image] is not an absolute path");
            }
            ensure!(self.triggered.is_empty(), "`triggered` goes with `rules = \"docker\"`");
        }
        Ok(())
    }
}
