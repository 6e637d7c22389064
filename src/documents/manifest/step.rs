//! The keys of a `[[step]]`, as files have them: the manifest with the tools that are wished for, the lock with their pins.
//! A build turns them into one of two operations, which have only the fields that they need.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::image::Rules;
use super::values::{Amount, Timeout, Variable};
use crate::inputs::record::Response;
use crate::inputs::transfer::Transfer;
use crate::oci::layer::Layer;
use crate::packages::apt::Wanted;
use crate::packages::python::{Link, PackageName, Requirement, Version};
use crate::packages::source::Name;
use crate::platform::store::Digest;
use crate::text::{is_default, serde_as_text};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step<Apt: Default + PartialEq = BTreeSet<Wanted>, Pip: Default + PartialEq = Vec<Tool>> {
    pub name: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Vec<Name>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub shell: Option<Vec<String>>,
    pub run: Option<String>,
    pub command: Option<Vec<String>>,
    pub network: Option<Network>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeSet<Variable>,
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
    pub copy: Option<Transfer>,
    #[serde(default, rename = "mount", skip_serializing_if = "is_default")]
    pub mounts: Vec<Transfer>,
    /// Only the lock states this: the layer of a recorded step whose two runs differed.
    #[schemars(skip)]
    pub kept: Option<Layer>,
    /// Only the lock states this. It is left out of keys and fingerprints while it is unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub proof: Option<Proof>,
    /// Only the lock states these.
    #[serde(default, rename = "response", skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub responses: Vec<Response>,
}

/// What a step gave when `lock` replayed it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Proof {
    /// Of all that the step read, its responses too. With other inputs, neither this nor `kept` counts.
    pub inputs: Digest,
    /// Of its layer, wheels and outputs, together with `inputs`. Two proofs then have no line in common, so git does
    /// not take the file of one for that of the other under a new name.
    pub files: Digest,
    /// Whether stand-ins for its secrets gave other files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_secrets: bool,
}

impl Proof {
    pub fn inputs_of(key: &Digest, responses: &[Response]) -> Result<Digest> {
        Digest::of_value(&(key, responses))
    }

    pub fn files_of(inputs: &Digest, result: &Digest) -> Result<Digest> {
        Digest::of_value(&(inputs, result))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    Record,
}

impl<Apt: Default + PartialEq + Clone, Pip: Default + PartialEq + Clone> Step<Apt, Pip> {
    /// One that does nothing yet.
    pub fn empty(name: Name) -> Self {
        Self {
            name,
            sources: Vec::new(),
            workdir: None,
            user: None,
            shell: None,
            run: None,
            command: None,
            network: None,
            secrets: BTreeSet::new(),
            timeout: None,
            disk: None,
            cache: false,
            wheels: Vec::new(),
            provides: Vec::new(),
            outputs: Vec::new(),
            env: BTreeMap::new(),
            apt: Apt::default(),
            pip: Pip::default(),
            copy: None,
            mounts: Vec::new(),
            kept: None,
            proof: None,
            responses: Vec::new(),
        }
    }

    pub fn makes_a_layer(&self) -> bool {
        self.wheels.is_empty() && self.outputs.is_empty()
    }

    pub fn is_recorded(&self) -> bool {
        self.network.is_some()
    }

    /// Whether `lock` runs it, and pins its result.
    pub fn is_proven(&self) -> bool {
        self.is_recorded() || !self.secrets.is_empty()
    }

    /// Whether bash runs its commands, through mlimg's own script.
    pub fn uses_bash(&self, rules: Option<Rules>) -> bool {
        self.run.is_some() && self.shell.is_none() && rules.is_none()
    }

    /// Whether it copies or mounts files of this source.
    pub fn takes(&self, source: &Name) -> bool {
        self.copy.iter().chain(&self.mounts).any(|transfer| transfer.source.as_ref() == Some(source))
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer> {
        self.copy.iter_mut().chain(&mut self.mounts)
    }

    pub fn with_tools<A: Default + PartialEq, P: Default + PartialEq>(&self, apt: A, pip: P) -> Step<A, P> {
        let Self {
            name,
            sources,
            workdir,
            user,
            shell,
            run,
            command,
            network,
            secrets,
            timeout,
            disk,
            cache,
            wheels,
            provides,
            outputs,
            env,
            apt: _,
            pip: _,
            copy,
            mounts,
            kept,
            proof,
            responses,
        } = self.clone();
        Step {
            name,
            sources,
            workdir,
            user,
            shell,
            run,
            command,
            network,
            secrets,
            timeout,
            disk,
            cache,
            wheels,
            provides,
            outputs,
            env,
            apt,
            pip,
            copy,
            mounts,
            kept,
            proof,
            responses,
        }
    }
}

impl Step {
    pub(super) fn check(&self, rules: Option<Rules>) -> Result<()> {
        let works = [self.run.is_some(), self.command.is_some(), self.copy.is_some()];
        ensure!(works.into_iter().filter(|is_set| *is_set).count() == 1, "takes one of `run`, `command` and `copy`");
        let only_copies = Self { copy: self.copy.clone(), ..Self::empty(self.name.clone()) };
        ensure!(self.copy.is_none() || *self == only_copies, "has `copy`, which takes no other key beside `name`");
        ensure!(self.shell.is_none() || self.run.is_some(), "has `shell` but no `run`");
        ensure!([&self.shell, &self.command].into_iter().flatten().all(|words| !words.is_empty()), "names no program");
        ensure!(
            self.uses_bash(rules) || self.makes_a_layer(),
            "has `wheels` or `outputs`, which need `run` with mlimg's own shell"
        );
        ensure!(
            !self.cache || !self.is_recorded(),
            "is recorded, and with `cache` would not ask the same on every run"
        );
        let has_pins = !self.responses.is_empty() || self.kept.is_some() || self.proof.is_some();
        ensure!(!has_pins, "has `response`, `kept` or `proof`, which belong in the lock");
        ensure!(self.provides.is_empty() || !self.wheels.is_empty(), "has `provides` but no `wheels`");
        let climbs = |output: &String| output.split('/').any(|part| part == "..");
        ensure!(!self.outputs.iter().any(climbs), "has `..` in `outputs`; write that path from the root");
        Ok(())
    }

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
