//! The kinds of value that manifest keys take, each checked where it is read.

use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::machine::sandbox::Limit;
use crate::text::{checked_text, serde_as_text};

checked_text!(ImageName, "an image name: use lower-case letters and digits, joined by one of `-_./`", |text| {
    text.split(['-', '_', '.', '/'])
        .all(|word| !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit()))
});
checked_text!(Variable, "a variable's name", |text| !text.is_empty() && !text.contains(['=', '\0']));
checked_text!(Module, "a module's name, such as `torch.nn`", |text| {
    text.split('.').all(|part| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_'))
});
checked_text!(Word, "one word", |text| !text.is_empty() && !text.contains(char::is_whitespace));

/// Under Docker's rules, only a text that starts so has a meaning in a value.
pub const BASE_VALUE: &str = "${base.";

checked_text!(Folder, "an absolute path without colons", |text| {
    text.parse::<crate::text::AbsolutePath>().is_ok() || text.starts_with(BASE_VALUE)
});
checked_text!(Signal, "a signal's name or number, such as \"SIGINT\"", |text| {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "+-".contains(c))
});

impl ImageName {
    pub fn nearest(text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        text.parse().or_else(|_| words.join("-").parse()).unwrap_or_else(|_| Self("image".into()))
    }
}

/// A number, or a string that holds one with a unit or a protocol.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number or a string")]
pub(super) enum Scalar {
    Number(i64),
    Text(String),
}

impl From<Scalar> for String {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Number(number) => number.to_string(),
            Scalar::Text(text) => text.trim().to_ascii_lowercase(),
        }
    }
}

/// Such as `8000/tcp`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Scalar")]
pub struct Port(pub String);

impl TryFrom<Scalar> for Port {
    type Error = String;

    fn try_from(scalar: Scalar) -> Result<Self, String> {
        let text = String::from(scalar);
        match text.split_once('/').unwrap_or((&text, "tcp")) {
            (number, protocol @ ("tcp" | "udp" | "sctp")) if number.parse::<u16>().is_ok() => {
                Ok(Self(format!("{number}/{protocol}")))
            }
            _ => Err(format!("`{text}` is not a port: write 8000 or \"53/udp\"")),
        }
    }
}

/// A size or a count. Units are powers of 1024, as in Docker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Scalar", into = "String")]
pub struct Amount(pub Limit);

impl TryFrom<Scalar> for Amount {
    type Error = String;

    fn try_from(scalar: Scalar) -> Result<Self, String> {
        let text = String::from(scalar);
        if text == "unlimited" || text == "-1" {
            return Ok(Self(None));
        }
        crate::text::size(&text)
            .map(|amount| Self(Some(amount)))
            .ok_or_else(|| format!("`{text}` is not a size: write 1024, \"64MiB\" or \"unlimited\""))
    }
}

impl From<Amount> for String {
    fn from(Amount(amount): Amount) -> Self {
        match amount {
            None => "unlimited".into(),
            Some(amount @ 1..) if amount % (1 << 30) == 0 => format!("{}GiB", amount >> 30),
            Some(amount @ 1..) if amount % (1 << 20) == 0 => format!("{}MiB", amount >> 20),
            Some(amount) => amount.to_string(),
        }
    }
}

/// In seconds, or with units, as in `1h 30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Scalar", into = "String")]
pub struct Timeout(pub Duration);

impl TryFrom<Scalar> for Timeout {
    type Error = String;

    fn try_from(scalar: Scalar) -> Result<Self, String> {
        let text = String::from(scalar);
        let stated = [&text, &format!("{text}s")].iter().find_map(|text| text.parse::<SignedDuration>().ok());
        let usable = stated.filter(|time| time.is_positive() && time.as_hours() < 24 * 366);
        usable
            .map(|time| Self(time.unsigned_abs()))
            .ok_or_else(|| format!("`{text}` is not a time limit: write 90, \"20m\" or \"8h\""))
    }
}

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Scalar::Text(text.into()).try_into()
    }
}

impl From<Timeout> for String {
    fn from(timeout: Timeout) -> Self {
        format!("{:#}", SignedDuration::try_from(timeout.0).unwrap_or_default())
    }
}

/// A glob for package names. In Python's, `-`, `_` and `.` are one character.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub struct Glob<const IS_PYTHON: bool>(glob::Pattern);

pub type DebGlob = Glob<false>;
pub type PythonGlob = Glob<true>;

impl<const IS_PYTHON: bool> Glob<IS_PYTHON> {
    pub fn matches(&self, name: &str) -> bool {
        self.0.matches(name)
    }
}

impl<const IS_PYTHON: bool> FromStr for Glob<IS_PYTHON> {
    type Err = glob::PatternError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if IS_PYTHON { text.replace(['_', '.'], "-") } else { text.to_owned() }.to_lowercase().parse().map(Self)
    }
}

serde_as_text!(DebGlob);
serde_as_text!(PythonGlob);
