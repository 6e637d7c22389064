//! The manifest's `[pip]`, and the files that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::parts::{Parts, RequirementPart};
use super::step::Tool;
use super::values::{PythonGlob, Variable};
use crate::format::Format;
use crate::packages::apt::Wanted;
use crate::packages::conda::Environment;
use crate::packages::python::project::{Followed, meaning_of_folder};
use crate::packages::python::requirements_file::{Line, Requirements};
use crate::packages::python::{ExtraName, FileName, Link, PackageName, Project, Requirement, Version};
use crate::packages::source::{Name, Place};
use crate::platform::store::Digest;
use crate::platform::{WebUrl, files};
use crate::report::Problem;

/// What is not serialised here reaches the fingerprint through [`PipInputs::key`].
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Pip {
    #[serde(skip_serializing)]
    packages: Vec<Requirement>,
    #[serde(skip_serializing)]
    late: Vec<Requirement>,
    #[serde(skip_serializing)]
    requirements: Vec<Place>,
    /// Requirements, or files of them.
    #[serde(skip_serializing)]
    constraints: Vec<String>,
    #[serde(skip_serializing)]
    wheels: Vec<Place>,
    #[serde(skip_serializing, rename = "override")]
    overrides: Vec<Requirement>,
    pub(super) project: Option<PathBuf>,
    #[schemars(with = "Vec<String>")]
    extras: Vec<ExtraName>,
    #[schemars(with = "Vec<String>")]
    groups: Vec<ExtraName>,
    pub exclude: BTreeSet<PythonGlob>,
    pub protect: BTreeSet<PythonGlob>,
    pub replace: BTreeSet<PythonGlob>,
    pub remove: BTreeSet<PythonGlob>,
    pub allow_broken: BTreeSet<PythonGlob>,
    #[schemars(with = "Vec<String>")]
    pub prefer: Vec<PackageName>,
    #[schemars(with = "Option<String>")]
    pub exclude_newer: Option<Cutoff>,
    pub bytecode: Option<bool>,
    pub python: Option<String>,
    index: Option<Link>,
    find_links: Vec<Link>,
    no_index: bool,
    pub extra_index: Vec<ExtraIndex>,
    #[schemars(with = "BTreeMap<String, BuildSettings>")]
    pub build: BTreeMap<PackageName, BuildSettings>,
}

impl Pip {
    /// `python`, if that is a version and not a program.
    pub fn python_version(&self) -> Option<Version> {
        self.python.as_ref().filter(|text| text.starts_with(|c: char| c.is_ascii_digit()))?.parse().ok()
    }

    pub fn interpreter(&self) -> &str {
        self.python.as_deref().filter(|_| self.python_version().is_none()).unwrap_or("python3")
    }
}

/// `[pip.build.NAME]`: how a package that comes as source is built.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct BuildSettings {
    pub requires: Vec<Tool>,
    pub constraints: Vec<Tool>,
    /// To build against the versions that the image will have.
    #[schemars(with = "Vec<String>")]
    pub from_image: BTreeSet<PackageName>,
    pub apt: BTreeSet<Wanted>,
    pub env: BTreeMap<Variable, String>,
    pub config_settings: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtraIndex {
    pub url: WebUrl,
    pub packages: BTreeSet<PythonGlob>,
}

/// The last moment of upload that counts. A date means all of that day, in UTC.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct Cutoff(pub Timestamp);

impl TryFrom<toml::Value> for Cutoff {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = match value {
            toml::Value::String(text) => text,
            toml::Value::Datetime(time) => time.to_string(),
            other => other.to_string(),
        };
        let moment = ["", "Z", "T23:59:59.999999999Z"].iter().find_map(|rest| format!("{text}{rest}").parse().ok());
        moment.map(Self).ok_or_else(|| format!("`{text}` is not a date, such as 2025-02-19"))
    }
}

impl From<Cutoff> for String {
    fn from(cutoff: Cutoff) -> Self {
        cutoff.0.to_string()
    }
}

#[derive(Debug, Clone, Default)]
pub struct PipInputs {
    pub requirements: Requirements,
    pub late: Vec<Line>,
    pub overrides: Vec<Line>,
    /// Its requirements are among the others only after `follow`.
    pub project: Followed,
    /// What was named in sources that are not at hand, with the key that names it.
    pub(super) unread: BTreeSet<(&'static str, String)>,
}

/// Gives a real folder with a source's file, and the path or glob in it; `None` if it is not at hand.
type Locate<'a> = &'a dyn Fn(&Name, &str) -> Result<Option<(PathBuf, String)>>;

impl PipInputs {
    pub fn read(pip: &Pip, manifest: &Path, locate: Locate) -> Result<Self> {
        let (folder, mut unread) = (files::folder_of(manifest), BTreeSet::new());
        let mut find = |key: &'static str, place: &Place| match place {
            Place::Local(path) => Ok(Some((folder.clone(), path.to_string_lossy().into_owned()))),
            Place::Source(name, path) => {
                unread.insert((key, place.to_string()));
                locate(name, path)
            }
            Place::Step(..) => bail!(
                Problem::usage(format!("{}: `{key}` cannot take {place}", manifest.display()))
                    .hint("name a step's wheels in its own `wheels`")
            ),
        };
        let line = |requirement| Line::new(requirement, Line::MANIFEST);
        let mut lines = |requirements: &[Requirement]| {
            let located = |requirement: &Requirement| {
                let mut requirement = requirement.within(&folder);
                if let Some(Project::Place(place)) = &requirement.project
                    && let Some((root, path)) = find("packages", place)?
                    && FileName::parse(path.rsplit('/').next().unwrap_or_default()).is_some()
                {
                    (requirement.link, requirement.project) = (Some(Link::Path(root.join(path))), None);
                }
                anyhow::Ok(line(requirement))
            };
            requirements.iter().map(located).collect::<Result<Vec<_>>>()
        };
        let (wanted, late, overrides) = (lines(&pip.packages)?, lines(&pip.late)?, lines(&pip.overrides)?);
        let mut all = Requirements { wanted, no_index: pip.no_index, ..Requirements::default() };
        all.find_links = pip.find_links.iter().map(|link| link.within(&folder)).collect();
        for file in &pip.requirements {
            find("requirements", file)?.iter().try_for_each(|(root, path)| all.read(&root.join(path), false))?;
        }
        for entry in &pip.constraints {
            match entry.parse::<Requirement>() {
                Ok(constraint) if !constraint.versions.is_empty() || constraint.link.is_some() => {
                    all.constraints.push(line(constraint.within(&folder)))
                }
                _ => {
                    let file =
                        entry.parse().map_err(|error| Problem::usage(format!("{}: {error}", manifest.display())))?;
                    find("constraints", &file)?.iter().try_for_each(|(root, path)| all.read(&root.join(path), true))?;
                }
            }
        }
        for pattern in &pip.wheels {
            let Some((root, glob)) = find("wheels", pattern)? else { continue };
            let full = Path::new(&glob::Pattern::escape(&root.to_string_lossy())).join(glob);
            let found: Vec<_> = glob::glob(&full.to_string_lossy()).into_iter().flatten().flatten().collect();
            if found.is_empty() {
                bail!(Problem::usage(format!("{}: no file matches `{pattern}` in `wheels`", manifest.display())));
            }
            for link in found.into_iter().map(Link::Path) {
                let mut wheel: Requirement =
                    link.file_name().parse().map_err(|error| Problem::usage(format!("{link}: {error}")))?;
                wheel.link = Some(link);
                all.wanted.push(line(wheel));
            }
        }
        all.index = pip.index.as_ref().map(|index| index.within(&folder)).or(all.index);
        let is_excluded = |name: &PackageName| pip.exclude.iter().any(|glob| glob.matches(name.as_ref()));
        let project = match &pip.project {
            Some(path) => Followed::read(&folder.join(path), &pip.extras, &pip.groups, is_excluded)?,
            None if pip.extras.is_empty() && pip.groups.is_empty() => Followed::default(),
            None => bail!(Problem::usage(format!("{}: `extras` and `groups` need a `project`", manifest.display()))),
        };
        Ok(Self { requirements: all, late, overrides, project, unread })
    }

    /// Takes the Python packages of the conda file at `path`.
    pub fn add_environment(&mut self, path: &Path, file: &Environment) -> Result<()> {
        if !file.locked_pip.is_empty() {
            self.project.lock.get_or_insert(path.to_owned());
            self.project.wanted.extend(file.locked_pip.iter().map(|locked| locked.requirement.clone()));
            self.project.locked.extend(file.locked_pip.clone());
        }
        self.requirements.read_text(path, &file.pip.join("\n"))
    }

    /// Adds the project's requirements, of which those that name a file or a folder count only if they are needed.
    pub fn follow(&mut self) {
        let (project, all) = (&mut self.project, &mut self.requirements);
        let line = |requirement| Line::new(requirement, "the project");
        let is_overridden = |name: &PackageName| self.overrides.iter().any(|line| line.requirement.name == *name);
        project.overrides.retain(|requirement| !is_overridden(&requirement.name));
        project.locked.retain(|locked| !is_overridden(&locked.requirement.name));
        for locked in project.locked.extract_if(.., |locked| !locked.is_from_an_index()) {
            // The lock has the commit, where the requirement may have a branch.
            for wanted in
                project.wanted.iter_mut().chain(&mut project.overrides).filter(|it| it.name == locked.requirement.name)
            {
                (wanted.link, wanted.project) = (None, None);
            }
            let hashes =
                locked.files.values().flatten().filter(|_| locked.requirement.link.is_some()).copied().collect();
            all.constraints.push(Line { hashes, ..line(locked.requirement) });
        }
        all.wanted.extend(project.wanted.drain(..).map(line));
        all.constraints.extend(project.constraints.drain(..).map(line));
        self.overrides.extend(project.overrides.drain(..).map(line));
        all.index = all.index.take().or(project.default_index.take());
        all.no_index |= project.no_index;
    }

    pub fn wants_nothing(&self) -> bool {
        self.requirements.wanted.is_empty() && self.late.is_empty()
    }

    pub fn lines_mut(&mut self) -> impl Iterator<Item = &mut Line> {
        let Requirements { wanted, constraints, .. } = &mut self.requirements;
        wanted.iter_mut().chain(constraints).chain(&mut self.late).chain(&mut self.overrides)
    }

    /// The same for the same requirements in any order, spelling or folder.
    pub(super) fn key(&self, folder: &Path, format: Format, parts: &mut Parts) -> Result<impl Serialize + use<>> {
        const WANTED: usize = 0;
        const LATE: usize = 2;
        let line = |line: &Line| {
            let content = match (line.requirement.local_path(), &line.requirement.project) {
                (Some(path), None) => Some(Digest::of_file(path).map_err(|error| Problem::usage(error.to_string()))?),
                (Some(path), _) => {
                    Some(Digest::of_value(&(meaning_of_folder(path)?, files::relative_to(folder, path)?))?)
                }
                _ => None,
            };
            anyhow::Ok((line.requirement.key(), line.hashes.iter().copied().collect::<BTreeSet<_>>(), content))
        };
        let all = &self.requirements;
        let mut lines = [&all.wanted, &all.constraints, &self.late, &self.overrides];
        let origin_of = |line: &Line| if line.origin == Line::MANIFEST { "[pip]".into() } else { line.origin.clone() };
        let none = Vec::new();
        if format.stamps_each_requirement {
            let mut by_name = BTreeMap::<_, (String, BTreeSet<_>)>::new();
            // A constraint or an override may bear on a package that another branch adds.
            for kind in [WANTED, LATE] {
                for one in std::mem::replace(&mut lines[kind], &none) {
                    let (_, own) = by_name.entry(&one.requirement.name).or_insert((origin_of(one), BTreeSet::new()));
                    own.insert((kind, line(one)?));
                }
            }
            for (name, (origin, lines)) in by_name {
                parts.requirements.insert(name.clone(), RequirementPart { lines: Digest::of_value(&lines)?, origin });
            }
        }
        let mut by_origin = BTreeMap::<_, BTreeSet<_>>::new();
        for (kind, lines) in lines.iter().enumerate() {
            for one in *lines {
                by_origin.entry(origin_of(one)).or_default().insert((kind, line(one)?));
            }
        }
        for (origin, lines) in by_origin {
            parts.add(format!("the requirements in {origin}"), &lines)?;
        }
        let lines = lines.iter().map(|lines| lines.iter().map(line).collect::<Result<BTreeSet<_>>>());
        let place = |link: &Link| match link {
            Link::Path(path) => files::relative_to(folder, path).map(Link::Path),
            Link::Url(_) => Ok(link.clone()),
        };
        let places = |links: &[Link]| links.iter().map(place).collect::<Result<Vec<_>>>();
        let index = all.index.as_ref().map(place).transpose()?;
        let options =
            (index, places(&all.extra_indexes)?, places(&all.find_links)?, all.no_index, all.prereleases, &all.binary);
        parts.add("pip's indexes and options".into(), &(&options, &all.config_settings, &all.remote))?;
        if !self.project.meaning.is_empty() {
            parts.add("the project's pyproject.toml or lock".into(), &self.project.meaning)?;
        }
        let first = Digest::of_value(&(lines.collect::<Result<Vec<_>>>()?, options))?;
        let files = self.project.locked.iter().filter(|locked| locked.requirement.link.is_some());
        let files = files.map(|locked| line(&Line::new(locked.requirement.clone(), ""))).collect::<Result<Vec<_>>>()?;
        // Without these, the key is what it was in the first release.
        if self.project.meaning.is_empty() && all.config_settings.is_empty() && all.remote.is_empty() {
            return Ok(first);
        }
        Digest::of_value(&(first, &self.project.meaning, files, &all.config_settings, &all.remote))
    }
}
