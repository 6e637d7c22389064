//! One requirement, as PEP 508 and pip write it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, anyhow, bail};
use pep440_rs::{Operator, Version, VersionSpecifiers};
use pep508_rs::{ExtraName, MarkerEnvironment, MarkerTree, PackageName, VersionOrUrl};
use serde::Serialize;

use super::FileName;
use crate::packages::source::{GitLink, Place};
use crate::platform::WebUrl;
use crate::text;
use crate::text::serde_as_text;

/// The name of a project until its backend tells.
const UNNAMED: &str = "project";

/// Where a file, or a list of files, is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Link {
    Url(WebUrl),
    #[display("{}", _0.display())]
    Path(PathBuf),
}

impl Link {
    /// A relative path is taken to start at `folder`.
    pub fn within(&self, folder: &Path) -> Self {
        match self {
            Self::Path(path) => Self::Path(folder.join(path)),
            Self::Url(_) => self.clone(),
        }
    }

    pub fn file_name(&self) -> String {
        match self {
            Self::Url(url) => url.file_name(),
            Self::Path(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        }
    }
}

impl FromStr for Link {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(path) = text.strip_prefix("file://").or_else(|| text.strip_prefix("file:")) {
            return Ok(Self::Path(percent_encoding::percent_decode_str(path).decode_utf8()?.as_ref().into()));
        }
        if text.starts_with("git+") || text.starts_with("source:") {
            bail!("`{}` is not a local file or a URL", text::redact(text));
        }
        Ok(if text.contains("://") { Self::Url(text.parse()?) } else { Self::Path(text.replace('\\', "/").into()) })
    }
}

serde_as_text!(Link);

/// Where a Python project is, or a package's file in a source.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
pub enum Project {
    Git(GitLink),
    Place(Place),
    /// The user's own code.
    #[display("{}", _0.display())]
    Folder(PathBuf),
    /// An archive whose name does not say what it holds, and the project's folder in it.
    #[display("{_0}{}{_1}", if _1.is_empty() { "" } else { "#subdirectory=" })]
    Archive(WebUrl, String),
}

impl Project {
    /// With the name that its package probably has.
    fn parse(text: &str) -> Result<Option<(Self, String)>> {
        Ok(if text.starts_with("git+") {
            let link: GitLink = text.parse()?;
            Some((Self::Git(link.clone()), link.likely_name))
        } else if text.starts_with("source:") {
            let last = text.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or_default();
            Some((
                Self::Place(text.parse()?),
                FileName::parse(last).map_or(last.to_owned(), |file| file.name.to_string()),
            ))
        } else {
            None
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement {
    pub name: PackageName,
    pub extras: Vec<ExtraName>,
    pub versions: VersionSpecifiers,
    /// The very file that is wanted.
    pub link: Option<Link>,
    pub project: Option<Project>,
    /// The name is taken from the project's address, until its backend tells.
    pub is_guessed: bool,
    /// The file or repository that a package's metadata names. It is never fetched.
    pub declared_link: Option<String>,
    marker: MarkerTree,
}

impl Requirement {
    /// As `>=2.0rc1` does. `!=2.0rc1` and `<2.0a0` name one only to keep it out.
    pub fn names_prerelease(&self) -> bool {
        let keeps_out = [Operator::NotEqual, Operator::LessThan];
        self.versions.iter().any(|bound| bound.any_prerelease() && !keeps_out.contains(bound.operator()))
    }

    /// From a package's metadata, where old packages have forms that are invalid today.
    pub fn declared(text: &str) -> Option<Self> {
        let (wanted, marker) = split_marker(text);
        if let Some((name, link)) = wanted.split_once('@') {
            let requirement = Self::pep508(&format!("{name} {marker}")).ok()?;
            return Some(Self { declared_link: Some(text::redact(link.trim())), ..requirement });
        }
        let mended = || {
            let clauses = wanted.trim().trim_end_matches([',', ')']).replace('(', " ");
            let clauses = clauses
                .split(',')
                .map(|clause| if clause.contains(['<', '>']) { clause.replace(".*", "") } else { clause.into() });
            Self::pep508(&format!("{} {marker}", text::join(clauses, ","))).ok()
        };
        Self::pep508(text).ok().or_else(mended)
    }

    /// One with no link.
    fn pep508(text: &str) -> Result<Self, String> {
        // The parser recurses for each of these.
        if text.matches(['(', '\'', '"']).count() > 400 {
            return Err("its marker has more than 400 brackets and quotes".into());
        }
        // It panics on both of these.
        if !text.is_ascii() {
            return Err("it has a character that is not ASCII".into());
        }
        let before_versions = text.split([';', '<', '>', '=', '!', '~', '(']).next().unwrap_or_default();
        let mut names = before_versions.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
        if let Some(name) = names.find(|name| name.ends_with(['-', '_', '.'])) {
            return Err(format!("`{name}` is not a name"));
        }
        let parsed = pep508_rs::Requirement::<url::Url>::from_str(text).map_err(|error| error.message.to_string())?;
        let versions = match parsed.version_or_url {
            Some(VersionOrUrl::VersionSpecifier(versions)) => versions,
            _ => VersionSpecifiers::empty(),
        };
        Ok(Self {
            name: parsed.name,
            extras: parsed.extras,
            versions,
            link: None,
            project: None,
            is_guessed: false,
            declared_link: None,
            marker: parsed.marker,
        })
    }

    pub fn applies(&self, environment: &MarkerEnvironment, extras: &[ExtraName]) -> bool {
        self.marker.evaluate(environment, extras)
    }

    pub fn is_for_all_machines(&self) -> bool {
        self.marker.is_true()
    }

    pub fn allows(&self, version: &Version) -> bool {
        self.versions.contains(version)
    }

    pub fn within(&self, folder: &Path) -> Self {
        let mut moved = Self { link: self.link.as_ref().map(|link| link.within(folder)), ..self.clone() };
        if let Some(Project::Folder(path)) = &mut moved.project {
            *path = folder.join(&path);
        }
        moved
    }

    pub fn of_folder(name: Option<&PackageName>, folder: &Path) -> Result<Self> {
        let named: Self = name.map_or(UNNAMED, AsRef::as_ref).parse()?;
        Ok(Self { project: Some(Project::Folder(folder.to_owned())), is_guessed: name.is_none(), ..named })
    }

    pub fn local_path(&self) -> Option<&Path> {
        match (&self.link, &self.project) {
            (Some(Link::Path(path)), _) | (_, Some(Project::Folder(path))) => Some(path),
            _ => None,
        }
    }

    /// From now on it applies only where `marker` holds too.
    pub fn restrict(&mut self, marker: &str) -> Result<()> {
        let other =
            Self::pep508(&format!("a ; {marker}")).map_err(|reason| anyhow!("`{marker}` is not a marker: {reason}"))?;
        self.marker.and(other.marker);
        Ok(())
    }

    pub fn only_with(mut self, other: &Self) -> Self {
        self.marker.and(other.marker.clone());
        self
    }

    /// Takes these extras for chosen in its marker.
    pub fn assume(&mut self, extras: &[ExtraName]) {
        self.marker = self.marker.clone().simplify_extras(extras);
    }

    /// The name, extras and versions alone.
    pub fn bare(&self) -> String {
        let extras =
            if self.extras.is_empty() { String::new() } else { format!("[{}]", text::join(&self.extras, ",")) };
        format!("{}{extras}{}", self.name, text::join(self.versions.iter(), ","))
    }

    /// All of it but the place of a local file, which differs from machine to machine.
    pub fn key(&self) -> impl Serialize + Ord + use<> {
        let link =
            self.link.as_ref().map(|link| if let Link::Url(url) = link { url.to_string() } else { link.file_name() });
        let project = self.project.as_ref().filter(|_| self.local_path().is_none());
        (self.bare(), link.or(project.map(ToString::to_string)), self.marker.try_to_string())
    }
}

/// A URL may hold a semicolon, so after one the marker needs a space beside its own.
fn split_marker(text: &str) -> (&str, &str) {
    let spaced = || text.find(" ;").or_else(|| text.find("; "));
    text.split_at(if text.contains("://") { spaced() } else { text.find(';') }.unwrap_or(text.len()))
}

impl FromStr for Requirement {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let invalid = |reason: &dyn fmt::Display| anyhow!("`{}` is not a requirement: {reason}", text::redact(text));
        let pep508 = |text: &str| Self::pep508(text).map_err(|reason| invalid(&reason));
        let (wanted, marker) = split_marker(text);
        // pip takes extras after a file's name, as in `./a-1-py3-none-any.whl[gpu]`.
        let extras_start = wanted.rfind('[').filter(|_| wanted.trim_end().ends_with(']'));
        let (wanted, extras) = wanted.split_at(extras_start.unwrap_or(wanted.len()));
        let (name, link) = match wanted.split_once('@').filter(|(name, _)| !name.contains([':', '/'])) {
            Some((name, link)) => (Some(name), link.trim()),
            None if wanted.starts_with("source:")
                || wanted.contains(['/', '\\'])
                || wanted.starts_with('.')
                || FileName::parse(wanted.trim()).is_some() =>
            {
                (None, wanted.trim())
            }
            None => return pep508(text),
        };
        if let Some((project, guess)) = Project::parse(link)? {
            let requirement = pep508(&format!("{}{extras} {marker}", name.unwrap_or(&guess)))?;
            return Ok(Self { project: Some(project), is_guessed: name.is_none(), ..requirement });
        }
        let (address, options) = link.split_once('#').unwrap_or((link, ""));
        let option = |key| options.split('&').find_map(|pair| pair.strip_prefix(key));
        let (name, subfolder) = (name.or(option("egg=")), option("subdirectory=").unwrap_or_default());
        let (place, link): (Link, Link) = (address.parse()?, link.parse()?);
        let file = FileName::parse(&place.file_name()).filter(|_| subfolder.is_empty());
        let guess = file.as_ref().map_or(UNNAMED, |file| file.name.as_ref());
        let requirement = pep508(&format!("{}{extras} {marker}", name.unwrap_or(guess)))?;
        let project = match (file, &place) {
            (Some(file), _) if file.name == requirement.name => None,
            (Some(file), _) if file.is_wheel() || matches!(place, Link::Path(_)) => {
                return Err(invalid(&format_args!("the file is one of {}", file.name)));
            }
            _ if place.file_name().ends_with(".whl") => return Err(invalid(&"that is not a wheel's name")),
            (_, Link::Url(url)) => Some(Project::Archive(url.clone(), subfolder.to_owned())),
            (_, Link::Path(path)) => Some(Project::Folder(path.join(subfolder))),
        };
        if project.is_some() {
            return Ok(Self { project, is_guessed: name.is_none(), ..requirement });
        }
        let link = if matches!(place, Link::Path(_)) { place } else { link };
        Ok(Self { link: Some(link), ..requirement })
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Project::Folder(path)) = self.project.as_ref().filter(|_| self.is_guessed) {
            let marker = self.marker.try_to_string().map(|marker| format!(" ; {marker}")).unwrap_or_default();
            return write!(
                formatter,
                "{}{}{marker}",
                Path::new(".").join(path).display(),
                &self.bare()[self.name.as_ref().len()..]
            );
        }
        formatter.write_str(&self.bare())?;
        self.link.iter().try_for_each(|link| write!(formatter, " @ {link}"))?;
        self.project.iter().try_for_each(|project| write!(formatter, " @ {project}"))?;
        self.marker.try_to_string().iter().try_for_each(|marker| write!(formatter, " ; {marker}"))
    }
}

serde_as_text!(Requirement);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_name_their_own_package_and_lose_their_login() {
        let requirement: Requirement = "https://me:secret@host.test/Some_Pkg-1.0-py3-none-any.whl".parse().unwrap();
        assert_eq!(requirement.to_string(), "some-pkg @ https://host.test/Some_Pkg-1.0-py3-none-any.whl");
        let with_extra: Requirement =
            "http://me:a;b@host.test/a-1-py3-none-any.whl[gpu] ; os_name == 'posix'".parse().unwrap();
        assert_eq!(with_extra.to_string(), "a[gpu] @ http://host.test/a-1-py3-none-any.whl ; os_name == 'posix'");
        assert!("other @ ./pkg-1.0-py3-none-any.whl".parse::<Requirement>().is_err());
    }

    #[test]
    fn old_metadata_is_mended() {
        let bare = |text| Requirement::declared(text).unwrap().bare();
        assert_eq!(bare("torch (>=1.8.*)"), "torch>=1.8");
        assert_eq!(bare("six>=1.0,"), "six>=1.0");
        assert_eq!(bare("own @ file:///build/own"), "own");
    }
}
