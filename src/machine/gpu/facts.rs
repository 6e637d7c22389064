//! What is known of an image and of the GPUs that it sees.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text;
use crate::text::serde_as_text;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, JsonSchema, derive_more::Display,
)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[display("FP8")]
    Fp8,
    #[display("INT8")]
    Int8,
}

impl Precision {
    pub fn runs_on(self, architecture: Architecture) -> bool {
        architecture.0 >= if self == Self::Fp8 { 89 } else { 75 }
    }
}

/// A compute capability, such as 90 for 9.0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[display("{}.{}", _0 / 10, _0 % 10)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct Architecture(pub u32);

impl TryFrom<toml::Value> for Architecture {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let digits =
            text.trim_start_matches("sm_").trim_end_matches("-real").trim_end_matches(['a', 'f']).replace('.', "");
        digits
            .parse()
            .ok()
            .filter(|number| (10..1000).contains(number))
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a GPU architecture, such as \"90\""))
    }
}

impl From<Architecture> for String {
    fn from(architecture: Architecture) -> Self {
        architecture.0.to_string()
    }
}

/// A driver's or CUDA's version. It is ordered by its numbers, and keeps its spelling.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
#[display("{text}")]
pub struct Release {
    pub numbers: Vec<u32>,
    text: String,
}

impl FromStr for Release {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>();
        Ok(Self {
            numbers: numbers.with_context(|| format!("`{text}` is not a version, such as \"570.26\""))?,
            text: text.to_owned(),
        })
    }
}

serde_as_text!(Release);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Facts {
    /// By module, the versions of those that decide the recipe.
    pub packages: BTreeMap<String, String>,
    pub builds_engines: bool,
    /// `None` for a package in which no kernels were found.
    pub code: BTreeMap<String, Option<Code>>,
    /// The image's.
    pub cuda: Option<Release>,
    /// `None` is no limit, here and below.
    pub memlock: Option<u64>,
    pub shared_memory: Option<u64>,
    pub hardware: Hardware,
}

impl Facts {
    pub fn has(&self, module: &str) -> bool {
        self.packages.contains_key(module)
    }
}

/// What a library's kernels were compiled for.
#[derive(Debug, Clone, Deserialize)]
pub struct Code {
    pub machine: Vec<Target>,
    pub ptx: Vec<Target>,
}

/// An architecture as nvcc names it, with `a` for that one alone or `f` for its family.
#[derive(Debug, Clone, Deserialize, derive_more::Display)]
#[display("{architecture}{suffix}")]
#[serde(try_from = "toml::Value")]
pub struct Target {
    architecture: Architecture,
    suffix: String,
}

impl TryFrom<toml::Value> for Target {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let suffix = ["a", "f"].into_iter().find(|suffix| value.as_str().is_some_and(|text| text.ends_with(suffix)));
        Ok(Self { architecture: Architecture::try_from(value)?, suffix: suffix.unwrap_or_default().into() })
    }
}

impl Target {
    /// Plain machine code also runs on the later GPUs of its generation, and plain PTX on any later GPU.
    pub fn runs_on(&self, gpu: Architecture, is_ptx: bool) -> bool {
        match self.suffix.as_str() {
            "a" => self.architecture == gpu,
            "" if is_ptx => self.architecture <= gpu,
            _ => self.architecture <= gpu && self.architecture.0 / 10 == gpu.0 / 10,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    pub gpus: Vec<Gpu>,
    pub driver: Option<Release>,
    /// The newest that the libcuda in use supports.
    pub cuda: Option<Release>,
    /// That libcuda's path.
    pub library: Option<String>,
    pub error: Option<String>,
    /// A folder with a libcuda that the loader did not find.
    pub unseen: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub capability: Architecture,
    pub memory: u64,
}

impl Hardware {
    /// Such as `8 x NVIDIA H200 NVL (9.0, 140 GiB)`.
    pub fn describe(&self) -> String {
        let kind = |same: &[Gpu]| {
            let Gpu { name, capability, memory } = &same[0];
            format!("{} x {name} ({capability}, {} GiB)", same.len(), memory.div_ceil(1 << 30))
        };
        text::join(self.gpus.chunk_by(|one, other| one == other).map(kind), ", ")
    }
}
