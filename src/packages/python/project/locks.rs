//! The packages in a `uv.lock`, a `pylock.toml` and a `poetry.lock`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;

use super::Locked;
use super::poetry::python_marker;
use crate::packages::python::index::Listing;
use crate::packages::python::{ExtraName, Link, PackageName, Version};
use crate::platform::{WebUrl, files};
use crate::text;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Pylock {
    lock_version: String,
    requires_python: Option<VersionSpecifiers>,
    #[serde(default)]
    environments: Vec<String>,
    #[serde(default)]
    default_groups: Vec<ExtraName>,
    #[serde(default)]
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: Option<Version>,
    marker: Option<String>,
    index: Option<String>,
    vcs: Option<Origin>,
    directory: Option<Origin>,
    archive: Option<Origin>,
    sdist: Option<Origin>,
    #[serde(default)]
    wheels: Vec<Origin>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Origin {
    name: Option<String>,
    url: Option<String>,
    path: Option<String>,
    commit_id: Option<String>,
    requested_revision: Option<String>,
    subdirectory: Option<String>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

impl Origin {
    fn place(&self) -> &str {
        self.path.as_deref().or(self.url.as_deref()).unwrap_or_default()
    }
}

/// Turns each `'x' in extras`, and the same for groups, into a marker that pip knows.
fn with_extras(marker: &str) -> String {
    let mut words: Vec<String> = Vec::new();
    for word in marker.replace('(', "( ").replace(')', " )").split_whitespace() {
        if matches!(word, "extras" | "dependency_groups") && words.pop_if(|last| last == "in").is_some() {
            let operator = if words.pop_if(|last| last == "not").is_some() { "!=" } else { "==" };
            words.extend([operator.to_owned(), "extra".to_owned()]);
        } else {
            words.push(word.to_owned());
        }
    }
    words.join(" ")
}

/// The Pythons that a pylock.toml is for, and the markers of its machines, if it names any.
pub fn limits_of_pylock(origin: &str, content: &str) -> Result<(Option<VersionSpecifiers>, Vec<String>)> {
    let lock: Pylock = text::parse_toml(origin, content)?;
    Ok((lock.requires_python, lock.environments))
}

/// `chosen` has the extras and groups. Paths start at `folder`.
pub fn of_pylock(origin: &str, content: &str, folder: &Path, chosen: &[ExtraName]) -> Result<Vec<Locked>> {
    let lock: Pylock = text::parse_toml(origin, content)?;
    ensure!(lock.lock_version.starts_with("1."), "{origin} has version {}, and mlimg knows 1", lock.lock_version);
    let chosen = [chosen, &lock.default_groups].concat();
    let read = |package: &Package| {
        let name = &package.name;
        let mut locked = match (&package.vcs, package.directory.as_ref().or(package.archive.as_ref())) {
            (Some(git), _) => Locked::in_git(name, git.place(), git.commit_id.as_ref(), git.subdirectory.as_ref())?,
            (_, Some(own)) => {
                Locked::at(name, &format!("{}{}", own.place(), Locked::fragment(own.subdirectory.as_ref())), folder)?
            }
            _ => Locked { version: package.version.clone(), ..Locked::named(name)? },
        };
        locked.requested = package.vcs.as_ref().and_then(|git| git.requested_revision.clone());
        locked.fallbacks.extend(package.index.iter().flat_map(|url| WebUrl::foreign(url)).map(Listing::Index));
        for file in package.wheels.iter().chain(&package.sdist).chain(&package.archive) {
            let link = WebUrl::foreign(file.place()).map(Link::Url).or_else(|_| file.place().parse())?.within(folder);
            let hash = file.hashes.iter().find(|(kind, _)| kind.eq_ignore_ascii_case("sha256"));
            let hash = hash.map(|(_, hash)| hash.parse()).transpose()?;
            ensure!(
                hash.is_some() || file.hashes.is_empty(),
                "{} has no sha256, which is the hash that mlimg checks; write the lock with one",
                link.file_name()
            );
            locked.files.insert(file.name.clone().unwrap_or(link.file_name()), hash);
            let listing = match link {
                Link::Path(path) => Listing::Links(Link::Path(files::folder_of(&path))),
                Link::Url(_) if package.index.is_some() => continue,
                url => Listing::File(url),
            };
            locked.fallbacks.extend((!locked.fallbacks.contains(&listing)).then_some(listing));
        }
        locked = locked.only_if(package.marker.as_deref().map(with_extras).as_ref())?;
        locked.requirement.assume(&chosen);
        Ok(locked)
    };
    lock.packages.iter().map(read).collect()
}

#[derive(Deserialize)]
struct UvLock {
    #[serde(default)]
    package: Vec<UvPackage>,
}

#[derive(Deserialize)]
struct UvPackage {
    name: PackageName,
    version: Option<Version>,
    source: BTreeMap<String, String>,
    sdist: Option<UvFile>,
    #[serde(default)]
    wheels: Vec<UvFile>,
}

#[derive(Deserialize)]
struct UvFile {
    #[serde(alias = "path", alias = "filename")]
    url: Option<String>,
    hash: Option<String>,
}

/// uv has `exported` the lines that apply, since only it knows how the lock forks. The lock has their files.
pub fn of_uv(path: &Path, exported: &str) -> Result<Vec<Locked>> {
    let lock: UvLock = text::parse_toml(&path.to_string_lossy(), &text::read(path)?)?;
    let mut all = Vec::new();
    // Local packages are found through the project's own sources.
    for line in exported
        .lines()
        .filter(|line| line.starts_with(|c: char| c.is_ascii_alphanumeric()) && !line.starts_with("file:"))
    {
        let mut locked = Locked::of(line.parse()?);
        let wanted = locked.requirement.clone();
        locked.version = wanted.versions.first().map(|exact| exact.version().clone());
        let is_it = |package: &&UvPackage| {
            package.name == wanted.name && (locked.version.is_none() || package.version == locked.version)
        };
        for package in lock.package.iter().filter(is_it).collect::<Vec<_>>() {
            if let Some(url) = package.source.get("git").and_then(|text| url::Url::parse(text).ok()) {
                let rev = url.query_pairs().find(|(key, _)| ["rev", "tag", "branch"].contains(&key.as_ref()));
                locked.requested = Some(rev.map_or("HEAD".into(), |(_, rev)| rev.into_owned()));
            }
            if let Some(index) = package.source.get("registry") {
                let folder = || Listing::Links(Link::Path(files::folder_of(path).join(index)));
                locked.fallbacks.push(WebUrl::foreign(index).map_or_else(|_| folder(), Listing::Index));
            }
            for file in package.wheels.iter().chain(&package.sdist) {
                let link = file
                    .url
                    .as_ref()
                    .map(|place| WebUrl::foreign(place).map(Link::Url).or_else(|_| place.parse()))
                    .transpose()?;
                let name = link.or(wanted.link.clone()).map(|link| link.file_name());
                locked.files.extend(name.map(|name| (name, file.hash.as_ref().and_then(|hash| hash.parse().ok()))));
            }
        }
        all.push(locked);
    }
    Ok(all)
}

#[derive(Deserialize)]
struct PoetryLock {
    #[serde(default)]
    package: Vec<PoetryPackage>,
    metadata: PoetryMetadata,
}

#[derive(Deserialize)]
struct PoetryMetadata {
    /// Where locks had them before version 2.
    #[serde(default)]
    files: BTreeMap<String, Vec<PoetryFile>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct PoetryPackage {
    name: String,
    version: Version,
    python_versions: Option<String>,
    groups: Option<Vec<ExtraName>>,
    markers: Option<Markers>,
    #[serde(default)]
    files: Vec<PoetryFile>,
    source: Option<PoetrySource>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Markers {
    Shared(String),
    ByGroup(BTreeMap<ExtraName, String>),
}

#[derive(Deserialize)]
struct PoetryFile {
    file: String,
    hash: String,
}

#[derive(Deserialize)]
struct PoetrySource {
    #[serde(rename = "type")]
    kind: String,
    url: String,
    reference: Option<String>,
    resolved_reference: Option<String>,
    subdirectory: Option<String>,
}

pub fn of_poetry(path: &Path, extras: &[ExtraName], groups: &[ExtraName]) -> Result<Vec<Locked>> {
    let lock: PoetryLock = text::parse_toml(&path.to_string_lossy(), &text::read(path)?)?;
    let (is_chosen, mut all) = (|group: &&ExtraName| group.as_ref() == "main" || groups.contains(group), Vec::new());
    for package in &lock.package {
        let (name, groups) =
            (&package.name, package.groups.as_ref().map(|all| Vec::from_iter(all.iter().filter(is_chosen))));
        let marker = match (&package.markers, groups) {
            (_, Some(groups)) if groups.is_empty() => continue,
            (Some(Markers::Shared(marker)), _) => Some(marker.clone()),
            (Some(Markers::ByGroup(markers)), Some(groups)) => {
                let each = groups.iter().map(|group| markers.get(*group).map(|marker| format!("({marker})")));
                each.collect::<Option<Vec<_>>>().map(|each| each.join(" or "))
            }
            // An old lock tells its versions of one package apart by nothing else.
            (None, None) => package.python_versions.as_deref().and_then(|text| python_marker(text).ok()?),
            _ => None,
        };
        let from_index =
            |index| anyhow::Ok(Locked { version: Some(package.version.clone()), index, ..Locked::named(name)? });
        let mut locked = match &package.source {
            None => from_index(None)?,
            Some(PoetrySource { kind, url, reference, resolved_reference, subdirectory }) => match kind.as_str() {
                "legacy" => from_index(Some(Listing::Index(WebUrl::foreign(url)?)))?,
                "git" => Locked {
                    requested: reference.clone(),
                    ..Locked::in_git(name, url, resolved_reference.as_ref(), subdirectory.as_ref())?
                },
                "url" | "file" | "directory" => Locked::at(
                    name,
                    &format!("{url}{}", Locked::fragment(subdirectory.as_ref())),
                    &files::folder_of(path),
                )?,
                other => bail!("{name} has a source of the unknown type `{other}`"),
            },
        };
        let files = package.files.iter().chain(lock.metadata.files.get(name).into_iter().flatten());
        locked.files = files.map(|file| (file.file.clone(), file.hash.parse().ok())).collect();
        locked = locked.only_if(marker.as_ref())?;
        locked.requirement.assume(extras);
        all.push(locked);
    }
    Ok(all)
}

#[test]
fn a_pylock_names_extras_and_groups_in_its_markers() {
    let marker = with_extras("('a' in extras or \"b\" not in dependency_groups) and os_name in 'posix'");
    assert_eq!(marker, "( 'a' == extra or \"b\" != extra ) and os_name in 'posix'");
}
