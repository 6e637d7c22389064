//! A manifest in the making, and its text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::Result;
use serde::Serialize;
use toml::Value;

use crate::manifest::ImageName;
use crate::python::Requirement;
use crate::util::text;

#[derive(Default)]
pub struct Draft {
    pub(super) is_from_dockerfile: bool,
    /// With none, it is bootstrapped.
    pub(super) base: Option<String>,
    pub(super) image: Image,
    pub(super) apt: Apt,
    pub(super) conda: Conda,
    pub(super) pip: Pip,
    pub(super) sources: BTreeMap<String, Source>,
    pub(super) copies: Vec<Copy>,
    pub(super) steps: Vec<Step>,
    pub(super) user: Option<User>,
    /// What was not carried over as it stood.
    pub notes: Vec<Note>,
}

#[derive(PartialEq, Serialize)]
pub struct Note {
    pub line: Option<usize>,
    pub text: String,
}

impl fmt::Display for Note {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.line.iter().try_for_each(|line| write!(formatter, "line {line}: "))?;
        formatter.write_str(&self.text)
    }
}

#[derive(Default, Serialize)]
pub struct Image {
    pub platform: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Default, Serialize)]
pub struct Apt {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pip {
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requirements: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub wheels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub find_links: Vec<String>,
    pub index: Option<String>,
    pub no_index: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extra_index: Vec<ExtraIndex>,
}

#[derive(Default, Serialize)]
pub struct Conda {
    pub file: Option<String>,
}

#[derive(Serialize)]
pub struct ExtraIndex {
    url: String,
    packages: BTreeSet<String>,
}

#[derive(Default, Serialize)]
pub struct Source {
    pub git: Option<String>,
    pub rev: Option<String>,
    pub submodules: Option<bool>,
    pub url: Option<String>,
    pub sha256: Option<String>,
    pub unpack: Option<bool>,
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Copy {
    pub from: String,
    pub to: String,
    pub mode: Option<String>,
    pub owner: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    pub late: Option<bool>,
    pub pin: Option<bool>,
    #[serde(skip)]
    pub line: usize,
}

#[derive(Default, Serialize)]
pub struct Step {
    pub name: String,
    pub workdir: Option<String>,
    pub run: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// That of its last command.
    #[serde(skip)]
    pub line: usize,
}

#[derive(Default, Serialize)]
pub struct User {
    pub name: String,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub home: Option<String>,
    pub shell: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
}

impl Pip {
    /// A later requirement replaces one of the same name and markers, as a later install would.
    pub fn add(&mut self, requirement: String) {
        let key = |text: &str| {
            Some((text.parse::<Requirement>().ok()?.name, text.split_once(';').map(|(_, marker)| marker.to_owned())))
        };
        let is_bare = !requirement.contains(['=', '<', '>', '@', '[', '/']);
        match self.packages.iter_mut().find(|other| key(other).is_some() && key(other) == key(&requirement)) {
            Some(_) if is_bare => {}
            Some(earlier) => *earlier = requirement,
            None => self.packages.push(requirement),
        }
    }

    pub fn bind(&mut self, url: &str, package: String) {
        match self.extra_index.iter_mut().find(|index| index.url == url) {
            Some(index) => drop(index.packages.insert(package)),
            None => self.extra_index.push(ExtraIndex { url: url.into(), packages: [package].into() }),
        }
    }
}

impl Draft {
    pub(super) fn note(&mut self, line: Option<usize>, text: impl AsRef<str>) {
        // One line of it, which also keeps it inside a comment.
        let note = Note { line, text: text::redact(text.as_ref()).replace(char::is_control, " ") };
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Returns it as `source:NAME`.
    pub(super) fn add_source(&mut self, like: &str, source: Source) -> String {
        let stem = ImageName::nearest(like).as_str().replace(['.', '/'], "-");
        let names = (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}-{number}") });
        let name = names.into_iter().find(|name| !self.sources.contains_key(name)).unwrap_or_default();
        self.sources.insert(name.clone(), source);
        format!("source:{name}")
    }

    pub fn to_toml(&self) -> Result<String> {
        let mut parts = Vec::new();
        if !self.notes.is_empty() {
            parts.push(format!(
                "# To look at:\n{}",
                text::join(self.notes.iter().map(|note| format!("# - {note}\n")), "")
            ));
        }
        parts.push(match &self.base {
            Some(image) => format!("[base]\nimage = {}\n", Value::from(image.as_str())),
            None => BOOTSTRAP.into(),
        });
        parts.extend([section("image", &self.image)?, section("apt", &self.apt)?, section("conda", &self.conda)?]);
        let pip = section("pip", &self.pip)?;
        parts.push(if pip.is_empty() { NO_PACKAGES.into() } else { pip });
        parts.extend([
            section("source", &self.sources)?,
            section("copy", &self.copies)?,
            section("step", &self.steps)?,
        ]);
        parts.extend([self.user.as_ref().map_or(Ok(String::new()), |user| section("user", user))?, CHECKS.into()]);
        parts.retain(|part| !part.is_empty());
        Ok(parts.join("\n"))
    }
}

const BOOTSTRAP: &str = "[base]\n# This machine's Debian or Ubuntu release. Or: image = \"nvcr.io/nvidia/pytorch:25.01-py3\"\nbootstrap = true\n";
const NO_PACKAGES: &str = "[pip]\n# Such as \"torch\" or \"transformers>=4.48\"; the lock pins them.\npackages = []\n";
const CHECKS: &str = "[verify]\n# The modules that `mlimg verify` must be able to import.\nimports = []\n";

/// Empty if it would have no keys.
fn section(name: &str, content: &impl Serialize) -> Result<String> {
    let document = BTreeMap::from([(name, content)]);
    let short = toml::to_string(&document)?;
    Ok(match short.lines().count() {
        0 | 1 => String::new(),
        _ if short.lines().all(|line| line.len() <= 100) => short,
        _ => toml::to_string_pretty(&document)?,
    })
}
