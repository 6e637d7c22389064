//! One `pyproject.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;
use toml::Value;

use super::poetry::Poetry;
use super::scoped::Scoped;
use crate::packages::python::{ExtraName, PackageName, Requirement};
use crate::platform::files;
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Pyproject {
    #[serde(skip)]
    pub(super) folder: PathBuf,
    pub(super) project: Option<Table>,
    build_system: Option<Value>,
    dependency_groups: BTreeMap<ExtraName, Vec<GroupEntry>>,
    pub(super) tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Table {
    name: Option<PackageName>,
    requires_python: Option<VersionSpecifiers>,
    dependencies: Option<Vec<String>>,
    optional_dependencies: BTreeMap<ExtraName, Vec<String>>,
    dynamic: Vec<String>,
    scripts: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a requirement or an `include-group`")]
enum GroupEntry {
    Plain(String),
    Included {
        #[serde(rename = "include-group")]
        name: ExtraName,
    },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Tools {
    pub uv: Uv,
    pub poetry: Option<Poetry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Uv {
    pub package: Option<bool>,
    pub workspace: Option<Workspace>,
    pub sources: BTreeMap<PackageName, OneOrMore<Source>>,
    dev_dependencies: Vec<String>,
    pub override_dependencies: Vec<Change<Requirement>>,
    pub constraint_dependencies: Vec<Requirement>,
    pub exclude_dependencies: Vec<Change<PackageName>>,
    pub extra_build_dependencies: BTreeMap<PackageName, Vec<BuildTool>>,
    pub extra_build_variables: BTreeMap<PackageName, BTreeMap<String, String>>,
    pub index: Vec<Index>,
    pub index_url: Option<String>,
    pub extra_index_url: Vec<String>,
    pub index_strategy: Option<String>,
    pub find_links: Vec<String>,
    pub no_index: bool,
}

/// An override or an exclusion.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a requirement, or a table with `package` and `dependencies`")]
pub(super) enum Change<T> {
    Everywhere(T),
    Scoped(Scoped<T>),
}

/// `workspace` in a source.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Membership {
    Own(bool),
    /// The root of another workspace.
    At(String),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum BuildTool {
    Plain(Requirement),
    Described { requirement: Requirement },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Workspace {
    members: Vec<String>,
    exclude: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum OneOrMore<T> {
    More(Vec<T>),
    One(T),
}

impl<T> OneOrMore<T> {
    pub fn all(&self) -> &[T] {
        match self {
            Self::More(all) => all,
            Self::One(one) => std::slice::from_ref(one),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Source {
    pub workspace: Option<Membership>,
    pub path: Option<String>,
    pub package: Option<bool>,
    pub url: Option<String>,
    pub git: Option<String>,
    #[serde(alias = "tag", alias = "branch")]
    pub rev: Option<String>,
    pub subdirectory: Option<String>,
    pub index: Option<String>,
    pub marker: Option<String>,
    pub extra: Option<ExtraName>,
    pub group: Option<ExtraName>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Index {
    pub name: String,
    pub url: String,
    pub default: bool,
    pub explicit: bool,
    pub format: String,
}

impl Pyproject {
    /// A folder with only a setup.py has an empty one.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("pyproject.toml");
        if !path.exists() && !folder.join("setup.py").exists() {
            let problem = Problem::usage(format!("{} has no pyproject.toml or setup.py", folder.display()));
            bail!(problem.hint("name a Python project's folder, a wheel or a source archive"));
        }
        let content = if path.exists() { text::read(&path)? } else { String::new() };
        Ok(Self { folder: folder.to_owned(), ..text::parse_toml(&path.to_string_lossy(), &content)? })
    }

    pub fn name(&self) -> Option<&PackageName> {
        self.project.as_ref().and_then(|table| table.name.as_ref()).or(self
            .tool
            .poetry
            .as_ref()
            .and_then(|it| it.name.as_ref()))
    }

    /// Whether its own tool would build and install it, and not only what it requires.
    pub fn is_package(&self) -> bool {
        let stated = self.tool.uv.package.or(self.tool.poetry.as_ref().and_then(|poetry| poetry.package_mode));
        stated.unwrap_or_else(|| {
            self.build_system.is_some()
                || self.tool.poetry.is_some()
                || self.is_dynamic()
                || self.folder.join("setup.py").exists()
        })
    }

    /// The programs that it installs. One that has the project's own name comes first.
    pub fn scripts(&self) -> Vec<&str> {
        let of_poetry = self.tool.poetry.iter().map(|poetry| &poetry.scripts);
        let tables = self.project.iter().map(|table| &table.scripts).chain(of_poetry);
        let mut scripts = Vec::from_iter(tables.flat_map(BTreeMap::keys).map(String::as_str));
        scripts.sort_by_key(|script| !self.is_called(script));
        scripts
    }

    pub fn is_called(&self, name: &str) -> bool {
        let own =
            self.project.iter().map(|table| &table.name).chain(self.tool.poetry.iter().map(|poetry| &poetry.name));
        own.flatten().any(|own| name.parse().is_ok_and(|name: PackageName| name == *own))
    }

    /// Its extras, and its groups of dependencies.
    pub fn optional_parts(&self) -> [BTreeSet<&ExtraName>; 2] {
        let of_poetry = self.tool.poetry.iter();
        let extras = self.project.iter().flat_map(|table| table.optional_dependencies.keys());
        let extras = extras.chain(of_poetry.clone().flat_map(|poetry| poetry.extras.keys()));
        [
            extras.collect(),
            self.dependency_groups.keys().chain(of_poetry.flat_map(|poetry| poetry.group.keys())).collect(),
        ]
    }

    /// Whether only its build backend can tell what it requires.
    pub(super) fn is_dynamic(&self) -> bool {
        let has_dynamic = |table: &Table| table.dynamic.iter().any(|key| key.ends_with("dependencies"));
        self.tool.poetry.is_none() && self.project.as_ref().map_or(self.tool.uv.workspace.is_none(), has_dynamic)
    }

    pub(super) fn python(&self) -> Option<VersionSpecifiers> {
        let stated = self.project.as_ref().and_then(|table| table.requires_python.clone());
        let all = stated.into_iter().chain(self.tool.poetry.as_ref().and_then(Poetry::python));
        all.reduce(|one, other| one.iter().chain(other.iter()).cloned().collect())
    }

    fn parsed(&self, line: &str) -> Result<Requirement> {
        // uv's and PDM's way to write a relative path.
        let line = line.replace("file:///${PROJECT_ROOT}", ".");
        let requirement = line.parse::<Requirement>().or_else(|error| Requirement::declared(&line).ok_or(error))?;
        Ok(requirement.within(&self.folder))
    }

    /// Those of one extra, or with `None` of no extra.
    fn listed(&self, extra: Option<&ExtraName>) -> Result<Option<Vec<Requirement>>> {
        let table = self.project.as_ref();
        let lines =
            table.and_then(|table| extra.map_or(table.dependencies.as_ref(), |it| table.optional_dependencies.get(it)));
        match (lines, &self.tool.poetry) {
            (Some(lines), _) => lines.iter().map(|line| self.parsed(line)).collect::<Result<_>>().map(Some),
            (None, Some(poetry)) => poetry.requirements(extra),
            (None, None) => Ok((extra.is_none() || self.is_dynamic()).then(Vec::new)),
        }
    }

    fn group(&self, name: &ExtraName, seen: &mut BTreeSet<ExtraName>) -> Result<Vec<Requirement>> {
        if !seen.insert(name.clone()) {
            return Ok(Vec::new());
        }
        let old = self.tool.uv.dev_dependencies.iter().filter(|_| name.as_ref() == "dev");
        let mut all = old.map(|line| self.parsed(line)).collect::<Result<Vec<_>>>()?;
        let of_poetry = self.tool.poetry.as_ref().map(|poetry| poetry.group(name)).transpose()?.flatten();
        if all.is_empty() && of_poetry.is_none() && !self.dependency_groups.contains_key(name) {
            bail!("it has no group `{name}`");
        }
        all.extend(of_poetry.into_iter().flatten());
        for included in self.tool.poetry.iter().flat_map(|poetry| poetry.included_by(name)) {
            all.extend(self.group(included, seen)?);
        }
        for entry in self.dependency_groups.get(name).into_iter().flatten() {
            match entry {
                GroupEntry::Plain(line) => all.push(self.parsed(line)?),
                GroupEntry::Included { name } => all.extend(self.group(name, seen)?),
            }
        }
        Ok(all)
    }

    /// What they require, and their names with those of the groups that they include.
    pub(super) fn in_groups(&self, groups: &[ExtraName]) -> Result<(Vec<Requirement>, Vec<ExtraName>)> {
        let mut seen = BTreeSet::new();
        let all = groups.iter().map(|name| self.group(name, &mut seen)).collect::<Result<Vec<_>>>()?;
        Ok((all.concat(), Vec::from_iter(seen)))
    }

    /// What it requires with `extras` and `more`, where its own name stands for its extras; and all the extras that that takes.
    pub(super) fn requirements(
        &self,
        extras: &[ExtraName],
        more: &[Requirement],
    ) -> Result<(Vec<Requirement>, Vec<ExtraName>)> {
        let listed = |extra: Option<&ExtraName>| {
            self.listed(extra)?.with_context(|| format!("it has no extra `{}`", text::join(extra, "")))
        };
        let own = [None].into_iter().chain(extras.iter().map(Some)).map(listed).collect::<Result<Vec<_>>>()?;
        let (mut todo, mut all, mut seen) = ([&own.concat(), more].concat(), Vec::new(), extras.to_vec());
        while let Some(requirement) = todo.pop() {
            if Some(&requirement.name) != self.name() {
                all.push(requirement);
                continue;
            }
            for extra in &requirement.extras {
                if !seen.contains(extra) {
                    seen.push(extra.clone());
                    todo.extend(
                        listed(Some(extra)).unwrap_or_default().into_iter().map(|inner| inner.only_with(&requirement)),
                    );
                }
            }
        }
        Ok((all, seen))
    }

    /// The folders of its workspace's members.
    pub(super) fn members(&self) -> Vec<PathBuf> {
        let Some(workspace) = &self.tool.uv.workspace else { return Vec::new() };
        let root = PathBuf::from(glob::Pattern::escape(&self.folder.to_string_lossy()));
        let found = |globs: &[String]| -> BTreeSet<_> {
            let paths =
                globs.iter().flat_map(|glob| glob::glob(&root.join(glob).to_string_lossy())).flatten().flatten();
            paths.filter(|path| path.join("pyproject.toml").is_file()).flat_map(|path| path.canonicalize()).collect()
        };
        found(&workspace.members).difference(&found(&workspace.exclude)).cloned().collect()
    }

    /// The root of the workspace that it is a member of.
    pub(super) fn workspace_root(&self) -> Result<Option<Self>> {
        let real = fs_err::canonicalize(&self.folder)?;
        let nearest = real.ancestors().skip(1).find(|folder| folder.join("pyproject.toml").is_file());
        let root = nearest.filter(|_| self.tool.uv.workspace.is_none()).map(Self::read).transpose()?;
        Ok(root.filter(|root| root.members().contains(&real)))
    }
}

/// Of a TOML file, whatever its comments, order and line ends.
pub(super) fn meaning_of_file(path: &Path) -> Result<Digest> {
    let table: toml::Table = text::parse_toml(&path.to_string_lossy(), &text::read(path)?)?;
    Digest::of_value(&table)
}

/// Of the files in which a project says what it requires, but not of its code.
pub fn meaning_of_folder(folder: &Path) -> Result<Digest> {
    Pyproject::read(folder)?;
    let path = folder.join("pyproject.toml");
    let mut table: toml::Table = if path.exists() { text::read(&path)?.parse()? } else { toml::Table::new() };
    let (mut named, mut todo) = (BTreeSet::new(), Vec::new());
    // The settings of linters and the like do not count.
    if let Some(Value::Table(tools)) = table.get_mut("tool") {
        tools.retain(|name, _| ["uv", "poetry", "setuptools", "hatch", "pdm", "flit"].contains(&name));
        todo.extend(
            tools
                .get("setuptools")
                .and_then(|it| it.get("dynamic"))
                .into_iter()
                .flat_map(Value::as_table)
                .flatten()
                .filter(|(key, _)| key.ends_with("dependencies"))
                .map(|(_, value)| value),
        );
    }
    while let Some(value) = todo.pop() {
        todo.extend(
            value.as_table().into_iter().flat_map(|inner| inner.values()).chain(value.as_array().into_iter().flatten()),
        );
        named.extend(value.as_str().map(|file| folder.join(file)));
    }
    let is_list = |path: &PathBuf| {
        path.file_name().and_then(|name| name.to_str()).is_some_and(|name| name.starts_with("requirements"))
    };
    if folder.join("setup.py").exists() {
        named.extend(files::list(folder).into_iter().filter(is_list).chain(files::list(&folder.join("requirements"))));
    }
    named.extend(["setup.py", "setup.cfg"].map(|name| folder.join(name)));
    let lines = |path: &PathBuf| text::read(path).ok().map(|content| text::without_empty_lines(&content));
    Digest::of_value(&(table, Vec::from_iter(named.iter().filter_map(lines))))
}
