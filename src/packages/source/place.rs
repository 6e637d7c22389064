//! How a manifest names sources, steps and the files in them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};

use super::files::name_of;
use crate::text;
use crate::text::{checked_text, serde_as_text};

checked_text!(Name, "a name: use letters, digits and `_-.`", |text| {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
});

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Local(PathBuf),
    /// `source:NAME[/PATH]`
    Source(Name, String),
    /// `step:NAME[/PATH]`
    Step(Name, String),
}

impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((kind @ ("source" | "step"), rest)) = text.split_once(':') else {
            ensure!(!text.contains("://"), "`{}` is no local file; make it a [source.NAME]", text::redact(text));
            ensure!(!text.is_empty(), "the path is empty");
            return Ok(Self::Local(text.replace('\\', "/").into()));
        };
        let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, path) = (name.parse()?, name_of(Path::new(path))?);
        Ok(if kind == "source" { Self::Source(name, path) } else { Self::Step(name, path) })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name, path) = match self {
            Self::Local(path) => return path.display().fmt(formatter),
            Self::Source(name, path) => ("source", name, path),
            Self::Step(name, path) => ("step", name, path),
        };
        write!(formatter, "{kind}:{name}{}{path}", if path.is_empty() { "" } else { "/" })
    }
}

serde_as_text!(Place);
