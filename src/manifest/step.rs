//! `[[step]]`. The manifest has it with the tools that are wished for, the lock with their pins.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Amount, Timeout, Variable};
use crate::apt::Wanted;
use crate::python::{Link, PackageName, Requirement, Version};
use crate::source::Name;
use crate::util::{is_default, serde_as_text};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step<Apt: Default + PartialEq = BTreeSet<Wanted>, Pip: Default + PartialEq = Vec<Tool>> {
    pub name: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Vec<Name>,
    pub workdir: Option<String>,
    pub run: String,
    pub timeout: Option<Timeout>,
    /// Free space to insist on before any step starts.
    pub disk: Option<Amount>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wheels: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub provides: Vec<Provided>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub outputs: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<Variable, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub apt: Apt,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pip: Pip,
}

impl<Apt: Default + PartialEq + Clone, Pip: Default + PartialEq + Clone> Step<Apt, Pip> {
    pub fn makes_a_layer(&self) -> bool {
        self.wheels.is_empty() && self.outputs.is_empty()
    }

    pub fn with_tools<A: Default + PartialEq, P: Default + PartialEq>(&self, apt: A, pip: P) -> Step<A, P> {
        let Self { name, sources, workdir, run, timeout, disk, cache, wheels, provides, outputs, env, .. } =
            self.clone();
        Step { name, sources, workdir, run, timeout, disk, cache, wheels, provides, outputs, env, apt, pip }
    }
}

impl Step {
    /// Whether `path` can be among its outputs. Only running it tells, where those have globs.
    pub(super) fn may_output(&self, path: &str) -> bool {
        self.outputs.iter().map(|output| output.trim_start_matches(['.', '/'])).any(|output| {
            let (output, path) = (std::path::Path::new(output), std::path::Path::new(path.trim_start_matches('.')));
            output.to_string_lossy().contains(['*', '?', '[']) || output.starts_with(path) || path.starts_with(output)
        })
    }
}

/// `NAME==VERSION`
#[derive(Debug, Clone, PartialEq, derive_more::Display)]
#[display("{name}=={version}")]
pub struct Provided {
    pub name: PackageName,
    pub version: Version,
}

impl FromStr for Provided {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(name, version): (&str, &str)| {
            Some(Self { name: name.trim().parse().ok()?, version: version.trim().parse().ok()? })
        };
        text.split_once("==").and_then(parse).with_context(|| format!("`{text}` is not NAME==VERSION"))
    }
}

serde_as_text!(Provided);

/// A Python package that is needed only to build something.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Requirement")]
pub struct Tool(pub Requirement);

impl TryFrom<Requirement> for Tool {
    type Error = anyhow::Error;

    fn try_from(requirement: Requirement) -> Result<Self> {
        let is_local = requirement.project.is_some() || matches!(requirement.link, Some(Link::Path(_)));
        ensure!(!is_local, "a tool comes from an index, `find-links` or a URL");
        Ok(Self(requirement))
    }
}
