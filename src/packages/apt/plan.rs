//! What is asked of apt, and what the lock records of its answer.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::platform::WebUrl;
use crate::platform::store::{Blob, Digest, bare_digest};
use crate::text::{is_default, serde_as_text};

/// `name` or `name=version`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wanted {
    pub name: String,
    pub version: Option<String>,
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.:".contains(c))
}

impl FromStr for Wanted {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, version) = text.split_once('=').map_or((text, None), |(name, version)| (name, Some(version.trim())));
        let is_version = |version: &str| {
            !version.is_empty() && version.chars().all(|c| c.is_ascii_alphanumeric() || "+-.:~*".contains(c))
        };
        let name = name.trim().to_ascii_lowercase();
        ensure!(
            is_name(&name) && version.is_none_or(is_version),
            "`{text}` is not an apt package: write NAME or NAME=VERSION"
        );
        Ok(Self { name, version: version.map(str::to_owned) })
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)?;
        self.version.iter().try_for_each(|version| write!(formatter, "={version}"))
    }
}

serde_as_text!(Wanted);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Plan {
    /// A hash of the question. While it is the same, so is the answer.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Option<Digest>,
    /// When the archive had all these versions, in the snapshot services' notation.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: Option<String>,
    /// apt's order, which satisfies pre-dependencies and conflicts.
    #[serde(skip_serializing_if = "is_default")]
    pub order: Vec<Step>,
    /// The base's packages that go, with their versions.
    #[serde(skip_serializing_if = "is_default")]
    pub removed: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub keys: BTreeMap<WebUrl, Digest>,
    #[serde(rename = "package", skip_serializing_if = "is_default")]
    pub packages: Vec<Deb>,
}

impl Plan {
    pub fn changes_nothing(&self) -> bool {
        self.packages.is_empty() && self.removed.is_empty()
    }

    /// All that the layer's bytes depend on.
    pub fn key(&self) -> PlanKey<'_> {
        PlanKey(self.packages.iter().map(|deb| (deb.name.as_str(), deb.sha256)).collect(), &self.order)
    }
}

/// The packages' names and hashes, and their order.
#[derive(Serialize)]
pub struct PlanKey<'a>(Vec<(&'a str, Digest)>, &'a [Step]);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Deb {
    pub name: String,
    pub version: String,
    pub from: Archive,
    /// The path below the archive's root.
    pub file: String,
    #[serde(serialize_with = "bare_digest")]
    pub sha256: Digest,
    pub size: u64,
    /// The base's version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub required_by: Vec<String>,
}

impl Deb {
    pub fn blob(&self) -> Blob {
        Blob { digest: self.sha256, size: self.size }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Archive {
    /// One of the distribution's own, wherever a machine finds it.
    Role(Role),
    Url(WebUrl),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "kebab-case")]
#[display(rename_all = "kebab-case")]
pub enum Role {
    Debian,
    DebianSecurity,
    Ubuntu,
    UbuntuPorts,
}

/// As the snapshot services spell a time.
pub fn now_as_snapshot() -> String {
    jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string()
}

impl Role {
    /// By the `Origin` and `Label` of an archive's release file.
    pub fn claimed_by(origin: &str, label: Option<&str>) -> Option<Self> {
        match origin {
            "Debian" if label == Some("Debian-Security") => Some(Self::DebianSecurity),
            "Debian" | "Debian Backports" => Some(Self::Debian),
            "Ubuntu" => Some(Self::Ubuntu),
            _ => None,
        }
    }
    /// Itself, and then any other that may have its packages. Which of Ubuntu's two has Arm differs by release.
    pub(super) fn or_else(self) -> Vec<Self> {
        match self {
            Self::Ubuntu => vec![self, Self::UbuntuPorts],
            Self::UbuntuPorts => vec![self, Self::Ubuntu],
            _ => vec![self],
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Action {
    Remove,
    Unpack,
    Configure,
}

#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
#[display("{action} {package}")]
pub struct Step {
    pub action: Action,
    pub package: String,
}

impl FromStr for Step {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (action, package) = match text.split_once(' ') {
            Some(("remove", package)) if is_name(package) => (Action::Remove, package),
            Some(("unpack", package)) if is_name(package) => (Action::Unpack, package),
            Some(("configure", package)) if is_name(package) => (Action::Configure, package),
            _ => bail!("`{text}` is not `remove`, `unpack` or `configure` and a package"),
        };
        Ok(Self { action, package: package.to_owned() })
    }
}

serde_as_text!(Step);
