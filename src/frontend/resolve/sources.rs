//! Pins `[source.*]`, and reads what the rest of the manifest takes from them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Locker;
use crate::documents::lockfile::Lock;
use crate::documents::manifest::{Copy, PipInputs};
use crate::oci::image::Platform;
use crate::packages::python::project::Pyproject;
use crate::packages::python::{FileName, Project};
use crate::packages::source::{Files, Item, Name, Pin, Place, Sources};
use crate::platform::files;
use crate::platform::store::Store;
use crate::report::Problem;
use crate::text;

impl Locker<'_> {
    /// The sources, with those that requirements on repositories, archives and folders stand for, and the requirements in terms of them.
    pub(super) fn sources(&self, previous: Option<&Lock>, platform: Platform) -> Result<(Sources, PipInputs)> {
        let (mut sources, from) = (Sources::default(), self.manifest.folder());
        let add = |sources: &mut Sources, name: &Name, pin: Pin, is_freed: bool| {
            let mut pin = pin.moved(&from, self.folder)?;
            if let Some(earlier) = previous
                .and_then(|lock| lock.sources.get(name))
                .filter(|_| !is_freed && !self.upgrade.frees(name.as_str()))
            {
                pin.inherit(earlier);
            }
            sources.add(self.machine, name, pin, self.folder, self.manifest.format)
        };
        self.manifest.sources.iter().try_for_each(|(name, pin)| add(&mut sources, name, pin.clone(), false))?;
        let locate = |name: &Name, path: &str| view(self.machine.store, &sources, name, path).map(Some);
        let mut inputs = PipInputs::read(&self.manifest.sections.pip, &self.manifest.path, &locate)?;
        inputs.project.read_lock(self.machine.store)?;
        let conda = &self.manifest.sections.conda;
        if let Some(file) = &conda.file {
            inputs.add_environment(&from.join(file), &conda.environment(&from, platform)?)?;
        }
        inputs.requirements.fetch_remote(&self.machine.http)?;
        inputs.follow();
        let mut made = Vec::<(Pin, Name)>::new();
        for requirement in inputs.lines_mut().map(|line| &mut line.requirement) {
            let (kind, pin, subfolder) = match requirement.project.clone() {
                Some(Project::Git(link)) => {
                    ("git", Pin { git: Some(link.remote), rev: link.rev, ..Pin::default() }, link.subfolder)
                }
                Some(Project::Archive(url, inner)) => {
                    ("archive", Pin { url: Some(url), unpack: Some(true), ..Pin::default() }, inner)
                }
                Some(Project::Folder(folder)) => {
                    if let Some(name) = Pyproject::read(&folder)?.name().filter(|_| requirement.is_guessed) {
                        (requirement.name, requirement.is_guessed) = (name.clone(), false);
                    }
                    (
                        "own",
                        Pin { path: Some(files::relative_to(&from, &folder)?), own_code: true, ..Pin::default() },
                        String::new(),
                    )
                }
                Some(Project::Place(_)) | None => continue,
            };
            let stem = format!("{kind}-{}", requirement.name);
            let known =
                made.iter().find(|(other, name)| *other == pin && (kind == "own" || name.as_str().starts_with(&stem)));
            let name = match known {
                Some((_, name)) => name.clone(),
                None => {
                    let names = (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}-{number}") });
                    let name = names
                        .flat_map(|name| name.parse())
                        .find(|name| !sources.0.contains_key(name))
                        .context("no name is free")?;
                    add(&mut sources, &name, pin.clone(), self.upgrade.frees(requirement.name.as_ref()))?;
                    made.push((pin, name.clone()));
                    name
                }
            };
            let top = if kind == "archive" { only_folder(&sources.get(&name)?.1) } else { "" };
            let subfolder = files::plain(&Path::new(top).join(subfolder)).display().to_string();
            requirement.project = Some(Project::Place(Place::Source(name, subfolder)));
        }
        Ok((sources, inputs))
    }

    /// With local paths that start at the lock.
    pub(super) fn copies(&self) -> Result<Vec<Copy>> {
        let mut copies = self.manifest.sections.copies.clone();
        for copy in &mut copies {
            if let Some(Place::Local(path)) = &mut copy.from {
                let full = self.manifest.folder().join(&path);
                // A link keeps its own name, which may be that of the copy.
                let name = full.file_name().filter(|_| full.is_symlink());
                *path = match name {
                    Some(name) => files::relative_to(self.folder, &files::folder_of(&full))?.join(name),
                    None => files::relative_to(self.folder, &full)?,
                };
            }
        }
        Ok(copies)
    }
}

/// The folder that holds all of an archive's files; empty if there is none.
fn only_folder(files: &Files) -> &str {
    let mut tops = files.regular().map(|(path, _)| path.split_once('/').map_or("", |(top, _)| top));
    tops.next().filter(|first| tops.all(|top| top == *first)).unwrap_or_default()
}

/// Replaces each `${source.NAME.commit}`.
pub fn with_commits(value: &str, sources: &Sources) -> Result<String> {
    let mut unknown = None;
    let value = text::expand(value, |variable| {
        let name = variable.strip_prefix("source.")?.strip_suffix(".commit").and_then(|name| name.parse::<Name>().ok());
        let commit = name.and_then(|name| sources.0.get(&name)?.0.commit.clone());
        unknown = unknown.take().or(commit.is_none().then(|| variable.to_owned()));
        commit
    });
    match unknown {
        Some(variable) => bail!(Problem::usage(format!("`${{{variable}}}` is not the commit of a git source"))),
        None => Ok(value),
    }
}

/// A real folder with those files of a source that pip could read, and `path` in it. The whole
/// source may be gigabytes.
fn view(store: &Store, sources: &Sources, name: &Name, path: &str) -> Result<(PathBuf, String)> {
    let (pin, files) = sources.get(name)?;
    let path =
        files.0.keys().next().filter(|_| path.is_empty() && pin.unpack == Some(false)).map_or(path, String::as_str);
    if !path.contains(['*', '?', '[']) {
        sources.below(name, path)?;
    }
    let is_wanted = |(full, _): &(&String, &Item)| {
        let file = full.rsplit('/').next().unwrap_or_default();
        let is_list = [".txt", ".in", ".pip"].iter().any(|end| file.ends_with(end))
            || file.contains("require")
            || file.contains("constraint");
        *full == path || (is_list && file != "CMakeLists.txt") || FileName::parse(file).is_some()
    };
    // Links become the files that they lead to, if those are in the source.
    let found = files
        .0
        .iter()
        .filter(is_wanted)
        .filter_map(|(full, _)| Some((full.clone(), Item::File(files.file(full)?.clone()))));
    let place = format!("source:{name}");
    Ok((Files(found.collect()).checkout(store, &place)?.join(place), path.to_owned()))
}

/// The file of a source that `path` is, if it lies in one of the folders from [`view`].
pub fn place_of(store: &Store, path: &Path) -> Option<Place> {
    let inner = path.strip_prefix(store.folder("unpacked")).ok()?.components().skip(1);
    files::plain(&inner.collect::<PathBuf>()).to_str()?.parse().ok().filter(|place| matches!(place, Place::Source(..)))
}
