//! A project with its workspace, its local dependencies and its lock, for a choice of extras and groups.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pep440_rs::VersionSpecifiers;

use super::pyproject::{
    BuildTool, Change, Index, Membership, Pyproject, Source, Uv, meaning_of_file, meaning_of_folder,
};
use super::scoped::ScopedChanges;
use super::{Locked, locks};
use crate::packages::python::index::Listing;
use crate::packages::python::{ExtraName, Link, PackageName, Project, Requirement, Version, uv};
use crate::platform::files;
use crate::platform::store::{Digest, Store};
use crate::report::Problem;
use crate::text;

#[derive(Debug, Clone, Default)]
pub struct Followed {
    pub wanted: Vec<Requirement>,
    pub overrides: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    pub excluded: Vec<PackageName>,
    pub scoped: ScopedChanges,
    /// From its sources, and after `read_lock` from its lock.
    pub locked: Vec<Locked>,
    /// The first of these that has a name supplies it, before the default index is asked.
    pub first_indexes: Vec<Listing>,
    /// These are searched with the default index.
    pub other_indexes: Vec<Listing>,
    pub default_index: Option<Link>,
    pub no_index: bool,
    pub build_tools: BTreeMap<PackageName, Vec<Requirement>>,
    pub build_variables: BTreeMap<PackageName, BTreeMap<String, String>>,
    pub python: Option<VersionSpecifiers>,
    /// The request in `.python-version`.
    pub python_request: Option<String>,
    /// The markers of the machines that its lock is for. With none, it is for all.
    pub environments: Vec<String>,
    pub lock: Option<PathBuf>,
    /// Of all the files that were read.
    pub meaning: Vec<Digest>,
    declared_indexes: Vec<Listing>,
    /// `None` for a lock alone.
    folder: Option<PathBuf>,
    extras: Vec<ExtraName>,
    groups: Vec<ExtraName>,
    /// With those that they include.
    all_groups: Vec<ExtraName>,
}

impl Followed {
    /// `path` is a folder, or one of its files. The project itself is left out if it `is_excluded`.
    pub fn read(
        path: &Path,
        extras: &[ExtraName],
        groups: &[ExtraName],
        is_excluded: impl Fn(&PackageName) -> bool,
    ) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let folder = if path.is_file() { files::folder_of(path) } else { path.to_owned() };
        let mut all = Self { extras: extras.to_vec(), groups: groups.to_vec(), ..Self::default() };
        let is_pylock = name.starts_with("pylock.") && path.is_file();
        if is_pylock || (folder.join("pylock.toml").exists() && !folder.join("pyproject.toml").exists()) {
            all.lock = Some(if is_pylock { path.to_owned() } else { folder.join("pylock.toml") });
        } else {
            let named = Some(path.to_owned()).filter(|_| name.ends_with(".lock"));
            all.read_folder(&folder, named, is_excluded).map_err(|error| {
                let problem = Problem::of(&error.context(format!("the project in {}", folder.display())));
                Problem { exit_code: 2, ..problem }
            })?;
        }
        all.meaning.extend(all.lock.as_deref().map(meaning_of_file).transpose()?);
        Ok(all)
    }

    fn read_folder(
        &mut self,
        folder: &Path,
        lock: Option<PathBuf>,
        is_excluded: impl Fn(&PackageName) -> bool,
    ) -> Result<()> {
        let project = Pyproject::read(folder)?;
        let outer = project.workspace_root()?;
        let root = outer.as_ref().unwrap_or(&project);
        let locks = [root.folder.join("uv.lock"), folder.join("pylock.toml"), folder.join("poetry.lock")];
        self.lock = lock.or(locks.into_iter().find(|path| path.is_file()));
        let hint = [folder, &root.folder].iter().find_map(|folder| text::read(&folder.join(".python-version")).ok());
        let requests = || hint.iter().flat_map(|text| text.lines()).map(str::trim);
        self.python_request = requests().find(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned);
        let version: Option<Version> = requests().find_map(|line| line.parse().ok());
        (self.folder, self.python) = (Some(folder.to_owned()), project.python());
        self.meaning.extend([meaning_of_folder(&root.folder)?, Digest::of_value(&version)?]);
        self.read_settings(root)?;

        let members = root.members().iter().map(|member| Pyproject::read(member)).collect::<Result<Vec<_>>>()?;
        let by_name = members.iter().chain([root]).filter_map(|member| Some((member.name()?.clone(), &member.folder)));
        let mut walk = Walk { root, members: by_name.collect(), groups: self.groups.clone(), seen: BTreeSet::new() };
        let (mut more, all_groups) = project.in_groups(&self.groups)?;
        self.all_groups = all_groups;
        if project.project.is_none() && project.tool.uv.workspace.is_some() {
            // A workspace with no project of its own stands for all its members.
            for (name, folder) in &walk.members {
                more.push(Requirement::of_folder(Some(name), folder)?);
            }
        }
        let (needs, extras) = project.requirements(&self.extras, &more)?;
        if project.is_package() && !project.name().is_some_and(is_excluded) {
            let mut own = Requirement::of_folder(project.name(), folder)?;
            own.extras.clone_from(&self.extras);
            self.wanted.extend(more.into_iter().chain([own]));
        } else if project.is_dynamic() {
            bail!("only building it tells what it requires, so it cannot be left out");
        } else if self.lock.is_none() && project.tool.poetry.as_ref().is_some_and(|poetry| poetry.has_alternatives()) {
            bail!(
                Problem::usage("it has versions with `||`, which only Poetry can choose among")
                    .hint("run `poetry lock`")
            );
        } else {
            self.wanted.extend(needs.iter().cloned());
            // Nothing that requires it may get a namesake from an index.
            self.excluded.extend(project.name().cloned());
        }
        let needs = [needs, self.overrides.clone()].concat();
        walk.visit(self, &project, &needs, &extras)
    }

    fn read_settings(&mut self, root: &Pyproject) -> Result<()> {
        let (uv, folder) = (&root.tool.uv, &root.folder);
        self.constraints = uv.constraint_dependencies.iter().map(|requirement| requirement.within(folder)).collect();
        for change in &uv.override_dependencies {
            match change {
                Change::Everywhere(requirement) => self.overrides.push(requirement.within(folder)),
                Change::Scoped(scoped) => self.scoped.overrides.push(scoped.clone()),
            }
        }
        for change in &uv.exclude_dependencies {
            match change {
                Change::Everywhere(name) => self.excluded.push(name.clone()),
                Change::Scoped(scoped) => self.scoped.exclusions.push(scoped.clone()),
            }
        }
        let path = folder.join("uv.toml");
        let own =
            path.is_file().then(|| anyhow::Ok(text::parse_toml::<Uv>(&path.to_string_lossy(), &text::read(&path)?)?));
        let own = own.transpose()?;
        self.meaning.extend(own.as_ref().map(|_| meaning_of_file(&path)).transpose()?);
        let uv = own.as_ref().unwrap_or(uv);
        let tool =
            |(BuildTool::Plain(requirement) | BuildTool::Described { requirement }): &BuildTool| requirement.clone();
        let tools =
            uv.extra_build_dependencies.iter().map(|(name, tools)| (name.clone(), tools.iter().map(tool).collect()));
        (self.build_tools, self.build_variables) = (tools.collect(), uv.extra_build_variables.clone());
        self.no_index = uv.no_index;
        let link = |text: &String| anyhow::Ok(text.parse::<Link>()?.within(folder));
        let plain = |url: &String, default| Index { url: url.clone(), default, ..Index::default() };
        let mut indexes: Vec<_> = uv.extra_index_url.iter().map(|url| plain(url, false)).collect();
        indexes.extend(uv.index_url.iter().map(|url| plain(url, true)));
        for repository in root.tool.poetry.iter().flat_map(|poetry| &poetry.source) {
            let Some(url) = &repository.url else { continue };
            match repository.priority.as_deref() {
                Some("supplemental" | "secondary") => self.other_indexes.push(Listing::index(link(url)?)),
                priority => indexes.push(Index { explicit: priority == Some("explicit"), ..plain(url, false) }),
            }
        }
        for index in uv.index.iter().chain(&indexes) {
            let listing = listing(index, folder)?;
            self.declared_indexes.push(listing.clone());
            if index.default && index.explicit {
                self.no_index = true;
            } else if index.default && index.format != "flat" {
                self.default_index.get_or_insert(link(&index.url)?);
            } else if uv.index_strategy.as_deref().is_some_and(|strategy| strategy.starts_with("unsafe"))
                && !index.explicit
            {
                self.other_indexes.push(listing);
            } else if !index.explicit {
                self.first_indexes.push(listing);
            }
        }
        for page in &uv.find_links {
            self.other_indexes.push(Listing::Links(link(page)?));
        }
        Ok(())
    }

    /// Advice on bringing its lock up to date; with a `package`, on moving that to its newest version.
    pub fn how_to_lock(&self, package: &str) -> String {
        let file = self.lock.as_ref().and_then(|path| path.file_name()).unwrap_or_default().to_string_lossy();
        match (&*file, package) {
            ("uv.lock", "") => "run `uv lock`".into(),
            ("uv.lock", _) => format!("run `uv lock --upgrade-package {package}`"),
            ("poetry.lock", "") => "run `poetry lock`".into(),
            ("poetry.lock", _) => format!("run `poetry update --lock {package}`"),
            _ => format!("write {file} anew with the tool that made it"),
        }
    }

    /// Only `lock` needs this, which for a uv.lock runs uv.
    pub fn read_lock(&mut self, store: &Store) -> Result<()> {
        let Some(path) = &self.lock else { return Ok(()) };
        let (origin, root, chosen) =
            (path.to_string_lossy(), files::folder_of(path), [&self.extras[..], &self.groups].concat());
        let read = match (&self.folder, path.file_name().and_then(|name| name.to_str())) {
            (Some(folder), Some("uv.lock")) => {
                locks::of_uv(path, &uv::export(store, folder, &self.extras, &self.groups)?)
            }
            (_, Some("poetry.lock")) => locks::of_poetry(path, &self.extras, &self.all_groups),
            _ => {
                let content = text::read(path)?;
                locks::limits_of_pylock(&origin, &content).and_then(|(python, environments)| {
                    let bounds = self.python.iter().chain(&python).flat_map(|bounds| bounds.iter().cloned());
                    self.python = Some(bounds.collect::<VersionSpecifiers>()).filter(|bounds| !bounds.is_empty());
                    self.environments = environments;
                    locks::of_pylock(&origin, &content, &root, &chosen)
                })
            }
        };
        let mut found = read.map_err(|error| Problem {
            exit_code: 2,
            ..Problem::of(&error.context(format!("cannot follow {origin}")))
        })?;
        // Local files are where the project says now, and all else is as its lock says.
        let is_local = |locked: &Locked| locked.requirement.local_path().is_some();
        let is_in =
            |all: &[Locked], locked: &Locked| all.iter().any(|other| other.requirement.name == locked.requirement.name);
        for entry in found.iter().filter(|entry| !is_local(entry)) {
            let name = &entry.requirement.name;
            let declared: Vec<_> = self.locked.iter().filter(|it| it.requirement.name == *name).collect();
            let mut entries = found.iter().filter(|it| it.requirement.name == *name);
            // A source with a marker leaves the package to the index on other machines.
            let binds = |it: &&Locked| !is_local(it) && it.requirement.is_for_all_machines();
            if declared.iter().any(binds) && !entries.any(|entry| declared.iter().any(|it| entry.fits(it))) {
                let problem = Problem::usage(format!("{origin} takes {name} from another place than the project says"));
                bail!(problem.hint(self.how_to_lock("")));
            }
        }
        self.locked.retain(|locked| is_local(locked) || !is_in(&found, locked));
        found.retain(|locked| !is_in(&self.locked, locked) && !self.excluded.contains(&locked.requirement.name));
        for locked in &mut found {
            let declared =
                locked.fallbacks.iter().find(|listing| self.declared_indexes.iter().any(|it| it.is_same(listing)));
            locked.index = locked.index.take().or(declared.cloned());
        }
        if self.folder.is_none() {
            self.wanted.extend(found.iter().map(|locked| locked.requirement.clone()));
        }
        self.locked.append(&mut found);
        Ok(())
    }
}

fn listing(index: &Index, folder: &Path) -> Result<Listing> {
    let link = index.url.parse::<Link>()?.within(folder);
    Ok(if index.format == "flat" { Listing::Links(link) } else { Listing::index(link) })
}

/// Finds where each requirement comes from, through all the local projects that they lead to.
struct Walk<'a> {
    root: &'a Pyproject,
    members: BTreeMap<PackageName, &'a PathBuf>,
    groups: Vec<ExtraName>,
    seen: BTreeSet<(PathBuf, Vec<ExtraName>)>,
}

impl Walk<'_> {
    fn visit(
        &mut self,
        all: &mut Followed,
        project: &Pyproject,
        needs: &[Requirement],
        extras: &[ExtraName],
    ) -> Result<()> {
        all.meaning.push(meaning_of_folder(&project.folder)?);
        let unknown =
            project.tool.uv.sources.keys().chain(self.root.tool.uv.sources.keys()).filter(|_| project.is_dynamic());
        let unknown = unknown.map(|name| name.as_ref().parse()).collect::<Result<Vec<Requirement>>>()?;
        for need in needs.iter().chain(&unknown) {
            for (mut locked, is_package) in
                self.sources(project, need, extras).with_context(|| format!("the source of {}", need.name))?
            {
                locked.requirement = locked.requirement.only_with(need);
                locked.requirement.assume(extras);
                let Some(Project::Folder(folder)) = locked.requirement.project.clone() else {
                    all.locked.push(locked);
                    continue;
                };
                let inner = Pyproject::read(&folder)?;
                let (needs, extras) = inner.requirements(&need.extras, &[])?;
                if is_package.or(inner.tool.uv.package).unwrap_or(true) {
                    all.locked.push(locked);
                } else {
                    all.wanted.extend(needs.iter().map(|inner| inner.clone().only_with(need)));
                    all.excluded.push(need.name.clone());
                }
                if self.seen.insert((fs_err::canonicalize(&folder)?, extras.clone())) {
                    self.visit(all, &inner, &needs, &extras)?;
                }
            }
        }
        Ok(())
    }

    /// Each with whether it is a package, if the source says.
    fn sources(
        &self,
        project: &Pyproject,
        need: &Requirement,
        extras: &[ExtraName],
    ) -> Result<Vec<(Locked, Option<bool>)>> {
        let name = need.name.as_ref();
        let Some((owner, sources)) =
            [project, self.root].into_iter().find_map(|it| Some((it, it.tool.uv.sources.get(&need.name)?)))
        else {
            let own = match self.members.get(&need.name) {
                _ if need.link.is_some() || need.project.is_some() => Some(need.clone()),
                member => member.map(|folder| Requirement::of_folder(Some(&need.name), folder)).transpose()?,
            };
            let of_poetry =
                project.tool.poetry.as_ref().map(|poetry| poetry.sources(&need.name, &project.folder)).transpose()?;
            let own = own.map(Locked::of);
            return Ok(own.into_iter().chain(of_poetry.into_iter().flatten()).map(|locked| (locked, None)).collect());
        };
        let is_chosen = |source: &&Source| {
            source.extra.iter().all(|extra| extras.contains(extra))
                && source.group.iter().all(|group| self.groups.contains(group))
        };
        let read = |source: &Source| {
            let inner = source.subdirectory.as_ref();
            let locked = match (&source.git, source.path.as_ref().or(source.url.as_ref()), &source.index) {
                _ if let Some(Membership::At(path)) = &source.workspace => {
                    let root = Pyproject::read(&owner.folder.join(path))?;
                    let mut folders = root.members().into_iter().chain([root.folder.clone()]);
                    let is_it =
                        |folder: &PathBuf| Pyproject::read(folder).is_ok_and(|it| it.name() == Some(&need.name));
                    let folder =
                        folders.find(is_it).with_context(|| format!("the workspace in {path} has no such member"))?;
                    Locked::of(Requirement::of_folder(Some(&need.name), &folder)?)
                }
                (Some(_), ..) if source.path.is_some() => bail!(
                    "it is a file in a git repository; make the repository a [source], and name that file in `override`"
                ),
                _ if matches!(source.workspace, Some(Membership::Own(true))) => {
                    let folder = self.members.get(&need.name).context("the workspace has no such member")?;
                    Locked::of(Requirement::of_folder(Some(&need.name), folder)?)
                }
                (Some(url), ..) => Locked::in_git(name, url, source.rev.as_ref(), inner)?,
                (_, Some(link), _) => Locked::at(name, &format!("{link}{}", Locked::fragment(inner)), &owner.folder)?,
                (.., Some(index)) => {
                    let named = |it: &Pyproject| {
                        it.tool
                            .uv
                            .index
                            .iter()
                            .find(|other| other.name == *index)
                            .map(|found| listing(found, &it.folder))
                    };
                    let found = named(owner)
                        .or_else(|| named(self.root))
                        .with_context(|| format!("there is no index `{index}`"))?;
                    Locked { index: Some(found?), ..Locked::named(name)? }
                }
                _ => bail!("it is of a kind that mlimg does not know"),
            };
            Ok((locked.only_if(source.marker.as_ref())?, source.package))
        };
        sources.all().iter().filter(is_chosen).map(read).collect()
    }
}
