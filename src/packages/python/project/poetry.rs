//! `[tool.poetry]`, in the terms of pip.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;

use super::Locked;
use crate::packages::python::index::Listing;
use crate::packages::python::{ExtraName, PackageName, Requirement, Version};
use crate::text;

type Dependencies = BTreeMap<PackageName, Dependency>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Poetry {
    pub name: Option<PackageName>,
    pub package_mode: Option<bool>,
    dependencies: Dependencies,
    dev_dependencies: Dependencies,
    pub(super) group: BTreeMap<ExtraName, Group>,
    pub(super) extras: BTreeMap<ExtraName, Vec<String>>,
    pub(super) scripts: BTreeMap<String, toml::Value>,
    pub source: Vec<Repository>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Group {
    include_groups: Vec<ExtraName>,
    dependencies: Dependencies,
}

#[derive(Deserialize)]
pub struct Repository {
    name: String,
    /// The default index has none.
    pub url: Option<String>,
    pub priority: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected versions, a table or a list of tables")]
enum Dependency {
    Versions(String),
    Several(Vec<Details>),
    One(Box<Details>),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Details {
    version: Option<String>,
    extras: Vec<String>,
    optional: bool,
    markers: Option<String>,
    python: Option<String>,
    platform: Option<String>,
    source: Option<String>,
    path: Option<String>,
    url: Option<String>,
    git: Option<String>,
    #[serde(alias = "tag", alias = "branch")]
    rev: Option<String>,
    subdirectory: Option<String>,
}

fn each(all: &Dependencies) -> impl Iterator<Item = (&PackageName, Details)> {
    all.iter().flat_map(|(name, dependency)| {
        let all = match dependency {
            Dependency::Versions(text) => vec![Details { version: Some(text.clone()), ..Details::default() }],
            Dependency::One(one) => vec![(**one).clone()],
            Dependency::Several(all) => all.clone(),
        };
        all.into_iter().map(move |details| (name, details))
    })
}

/// One set for each alternative of a constraint such as `^1.2 || ~2.0, !=2.0.1`.
fn alternatives(constraint: &str) -> Result<Vec<VersionSpecifiers>> {
    let clause = |text: &str| {
        let Some((sign @ ("^" | "~"), rest)) = text.split_at_checked(1).filter(|_| !text.starts_with("~=")) else {
            let is_bare = !text.starts_with(['<', '>', '!', '~']);
            return Ok(if is_bare { format!("=={}", text.trim_start_matches('=')) } else { text.to_owned() });
        };
        let mut next = rest.parse::<Version>()?.release().to_vec();
        let first = if sign == "^" { next.iter().position(|part| *part != 0).unwrap_or(usize::MAX) } else { 1 };
        next.truncate(first.saturating_add(1));
        next.last_mut().into_iter().for_each(|last| *last = last.saturating_add(1));
        anyhow::Ok(format!(">={rest},<{}", Version::new(next)))
    };
    let alternative = |text: &str| {
        // A space may stand for a comma, or follow an operator.
        let gap = |word: &str| format!("{word}{}", if word.ends_with(['<', '>', '=', '^', '~']) { "" } else { "," });
        let joined: String = text.split([' ', ',']).filter(|word| !matches!(*word, "" | "*")).map(gap).collect();
        anyhow::Ok(joined.split_terminator(',').map(clause).collect::<Result<Vec<_>>>()?.join(",").parse()?)
    };
    let all = constraint.split('|').filter(|text| !text.is_empty()).map(alternative).collect::<Result<_>>();
    all.with_context(|| format!("`{constraint}` is not a constraint of Poetry's"))
}

/// A marker for the Pythons that `constraint` allows.
pub fn python_marker(constraint: &str) -> Result<Option<String>> {
    let all = alternatives(constraint)?;
    let bound = |bound: &pep440_rs::VersionSpecifier| {
        let (operator, version) = (bound.operator(), bound.version());
        let key = if version.release().len() > 2 { "python_full_version" } else { "python_version" };
        format!("{key} {operator} '{version}{}'", if operator.is_star() { ".*" } else { "" })
    };
    let marker =
        text::join(all.iter().map(|bounds| format!("({})", text::join(bounds.iter().map(bound), " and "))), " or ");
    Ok(Some(marker).filter(|_| !all.is_empty() && all.iter().all(|bounds| !bounds.is_empty())))
}

impl Details {
    fn restrict(&self, requirement: &mut Requirement) -> Result<()> {
        let platform = self.platform.as_ref().map(|platform| format!("sys_platform == '{platform}'"));
        let python = self.python.as_deref().map(python_marker).transpose()?.flatten();
        [self.markers.clone(), platform, python].iter().flatten().try_for_each(|marker| requirement.restrict(marker))
    }

    /// pip has no alternatives among versions, so such a constraint is left to the project's lock.
    fn requirement(&self, name: &PackageName) -> Result<Requirement> {
        let mut requirement: Requirement = format!("{name}[{}]", self.extras.join(",")).parse()?;
        if let [only] = &alternatives(self.version.as_deref().unwrap_or("*"))?[..] {
            requirement.versions = only.clone();
        }
        self.restrict(&mut requirement).map(|()| requirement)
    }
}

impl Poetry {
    pub fn python(&self) -> Option<VersionSpecifiers> {
        let (_, details) = each(&self.dependencies).find(|(name, _)| name.as_ref() == "python")?;
        let only = alternatives(&details.version?).ok()?.pop()?;
        // To Poetry, a bare 3.11 is all of its releases.
        text::join(
            only.iter().map(|bound| match bound.operator() {
                pep440_rs::Operator::Equal if bound.version().release().len() < 3 => format!("{bound}.*"),
                _ => bound.to_string(),
            }),
            ",",
        )
        .parse()
        .ok()
    }

    pub fn has_alternatives(&self) -> bool {
        each(&self.dependencies)
            .any(|(name, it)| name.as_ref() != "python" && it.version.is_some_and(|text| text.contains('|')))
    }

    /// Those of one extra, if it has that, or with `None` of no extra.
    pub fn requirements(&self, extra: Option<&ExtraName>) -> Result<Option<Vec<Requirement>>> {
        let Some(named) = extra.map_or(Some(&Vec::new()), |extra| self.extras.get(extra)).cloned() else {
            return Ok(None);
        };
        let named: Vec<_> = named.iter().filter_map(|line| Some(Requirement::declared(line)?.name)).collect();
        let is_wanted = |(name, details): &(&PackageName, Details)| {
            name.as_ref() != "python" && if extra.is_some() { named.contains(name) } else { !details.optional }
        };
        each(&self.dependencies)
            .filter(is_wanted)
            .map(|(name, it)| it.requirement(name))
            .collect::<Result<_>>()
            .map(Some)
    }

    pub fn group(&self, name: &ExtraName) -> Result<Option<Vec<Requirement>>> {
        let old = Some(&self.dev_dependencies).filter(|all| name.as_ref() == "dev" && !all.is_empty());
        let listed = self.group.get(name).map(|group| &group.dependencies).or(old);
        listed.map(|all| each(all).map(|(name, details)| details.requirement(name)).collect()).transpose()
    }

    pub fn included_by(&self, group: &ExtraName) -> &[ExtraName] {
        self.group.get(group).map_or(&[], |group| &group.include_groups)
    }

    /// Where it says that `name` comes from.
    pub fn sources(&self, name: &PackageName, folder: &Path) -> Result<Vec<Locked>> {
        let lists = [&self.dependencies, &self.dev_dependencies]
            .into_iter()
            .chain(self.group.values().map(|it| &it.dependencies));
        let mut all = Vec::new();
        for (_, details) in lists.flat_map(each).filter(|(other, _)| *other == name) {
            let (name, inner) = (name.as_ref(), details.subdirectory.as_ref());
            let mut locked = match (&details.git, details.path.as_ref().or(details.url.as_ref()), &details.source) {
                (Some(url), ..) => Locked::in_git(name, url, details.rev.as_ref(), inner)?,
                (_, Some(link), _) => Locked::at(name, &format!("{link}{}", Locked::fragment(inner)), folder)?,
                (.., Some(source)) => {
                    let url = self
                        .source
                        .iter()
                        .find(|it| it.name.eq_ignore_ascii_case(source))
                        .and_then(|it| it.url.as_ref());
                    let index = url.map_or(Ok(Listing::Default), |url| url.parse().map(Listing::Index))?;
                    Locked { index: Some(index), ..Locked::named(name)? }
                }
                _ => continue,
            };
            details.restrict(&mut locked.requirement)?;
            all.push(locked);
        }
        Ok(all)
    }
}

#[test]
fn constraints_mean_what_they_do_to_poetry() {
    let meant = |text| text::join(alternatives(text).unwrap().iter().map(|all| text::join(all.iter(), ",")), " | ");
    let cases = [
        ("^1.2.3", ">=1.2.3,<2"),
        ("^0.2.3", ">=0.2.3,<0.3"),
        ("^0.0", ">=0.0,<0.1"),
        ("~1.2.3", ">=1.2.3,<1.3"),
        ("~1", ">=1,<2"),
        ("1.2.*", "==1.2.*"),
        (">= 1 <2 || =3.0", ">=1,<2 | ==3.0"),
        ("*", ""),
    ];
    cases.into_iter().for_each(|(text, expected)| assert_eq!(meant(text), expected));
    assert_eq!(python_marker("^3.9.1").unwrap().unwrap(), "(python_full_version >= '3.9.1' and python_version < '4')");
}
