//! The targets and groups of some bake files, and those of them that a command asks for.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::compose;
use super::entry::Entry;
use super::hcl::{self, Group};
use super::overrides::{self, Override};
use super::target::{Table, Target};
use crate::report::Problem;
use crate::text;

/// In the order in which they are read.
pub const USUAL_FILES: [&str; 8] = [
    "compose.yaml",
    "compose.yml",
    "docker-compose.yml",
    "docker-compose.yaml",
    "docker-bake.json",
    "docker-bake.hcl",
    "docker-bake.override.json",
    "docker-bake.override.hcl",
];
const DEFAULT: &str = "default";
const DEEPEST: usize = 64;

pub struct BakeFile {
    pub name: String,
    pub text: String,
}

#[derive(Default)]
pub struct Definition {
    groups: BTreeMap<String, Group>,
    targets: BTreeMap<String, Target>,
}

#[derive(Default)]
pub struct Selection {
    groups: BTreeMap<String, Group>,
    /// Each comes after those whose images it needs.
    pub targets: Vec<(String, Target)>,
}

fn as_usage(error: &anyhow::Error) -> Problem {
    Problem { exit_code: 2, ..Problem::of(error) }
}

impl Definition {
    /// `variables` has those of the environment, and of `--var`.
    pub fn read(files: &[BakeFile], variables: &Table) -> Result<Self> {
        Ok(Self::of_files(files, variables).map_err(|error| as_usage(&error))?)
    }

    fn of_files(files: &[BakeFile], variables: &Table) -> Result<Self> {
        let mut of_compose = Vec::new();
        let mut of_bake = hcl::Declarations::default();
        for BakeFile { name, text } in files {
            match compose::parse(name, text)? {
                Some(document) => of_compose.push(document),
                None => of_bake.add(name, text).with_context(|| name.clone())?,
            }
        }
        let mut definition = Self::default();
        if !of_compose.is_empty() {
            definition.targets = compose::targets(of_compose, variables)?;
            let targets = definition.targets.keys().cloned().collect();
            definition.groups.insert(DEFAULT.into(), Group { description: None, targets });
        }
        let (groups, targets) = of_bake.evaluate(variables)?;
        definition.groups.extend(groups);
        for (name, target) in targets {
            let earlier = definition.targets.remove(&name).unwrap_or_default();
            definition.targets.insert(name, earlier.merged(target));
        }
        Ok(definition)
    }

    /// `asked` has names and patterns of targets and groups.
    pub fn select(&self, asked: &[String], overrides: &[Override]) -> Result<Selection> {
        Ok(Selector { definition: self, overrides }.select(asked).map_err(|error| as_usage(&error))?)
    }
}

struct Selector<'a> {
    definition: &'a Definition,
    overrides: &'a [Override],
}

fn matches(pattern: &str, name: &str) -> bool {
    glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}

impl Selector<'_> {
    fn select(&self, asked: &[String]) -> Result<Selection> {
        let Definition { groups, targets } = self.definition;
        for Override { pattern, .. } in self.overrides {
            ensure!(targets.keys().any(|name| matches(pattern, name)), "no target matches `{pattern}` of --set");
        }
        let mut names = Vec::new();
        for pattern in asked.iter().map(|name| name.replace('.', "_")).chain(asked.is_empty().then(|| DEFAULT.into())) {
            let found = Vec::from_iter(groups.keys().chain(targets.keys()).filter(|name| matches(&pattern, name)));
            if found.is_empty() {
                bail!(self.unknown(&pattern));
            }
            names.extend(found.into_iter().cloned());
        }
        let mut selection = Selection::default();
        let mut wanted = Vec::new();
        names.iter().for_each(|name| self.expand(name, &mut selection.groups, &mut wanted));
        names.retain(|name| name != DEFAULT || !selection.groups.contains_key(DEFAULT));
        let default = &mut selection.groups.entry(DEFAULT.into()).or_default().targets;
        default.extend(names);
        default.sort();
        default.dedup();
        wanted.iter().try_for_each(|name| self.add(name, &wanted, &mut selection.targets, 0))?;
        Ok(selection)
    }

    fn unknown(&self, name: &str) -> Problem {
        let known = Vec::from_iter(self.definition.groups.keys().chain(self.definition.targets.keys()));
        Problem::usage(format!("there is no target or group `{name}`"))
            .hint(format!("there are: {}", text::some_of(&known, 30)))
    }

    fn expand(&self, name: &str, groups: &mut BTreeMap<String, Group>, wanted: &mut Vec<String>) {
        match self.definition.groups.get(name) {
            // A group may hold a target of its own name.
            Some(group) if !groups.contains_key(name) => {
                groups.insert(name.to_owned(), group.clone());
                group.targets.iter().for_each(|member| self.expand(member, groups, wanted));
            }
            Some(_) if !self.definition.targets.contains_key(name) => {}
            _ => wanted.push(name.to_owned()),
        }
    }

    /// After the targets that it links to.
    fn add(&self, name: &str, wanted: &[String], done: &mut Vec<(String, Target)>, depth: usize) -> Result<()> {
        if done.iter().any(|(other, _)| other == name) {
            return Ok(());
        }
        ensure!(depth < DEEPEST, "the target {name} needs its own image as a context");
        let mut target = self.inherited(name, &mut BTreeMap::new())?;
        target.context.get_or_insert(".".into());
        target.dockerfile = target.dockerfile.filter(|name| !name.is_empty()).or(Some("Dockerfile".into()));
        if wanted.iter().all(|other| other != name) {
            target.output = Some(vec![Entry::of([("type", "cacheonly")])]);
        }
        for link in Vec::from_iter(target.links().map(str::to_owned)) {
            self.add(&link, wanted, done, depth + 1)?;
            let linked = done.iter().filter(|(other, _)| *other == link);
            target.entitlements.extend(linked.flat_map(|(_, linked)| linked.entitlements.clone()));
        }
        target.tidy();
        done.push((name.to_owned(), target));
        Ok(())
    }

    /// As in buildx, a target that is its own ancestor gives itself nothing, and `--set` reaches the ancestors too.
    fn inherited(&self, name: &str, seen: &mut BTreeMap<String, Target>) -> Result<Target> {
        if let Some(target) = seen.get(name) {
            return Ok(target.clone());
        }
        seen.insert(name.to_owned(), Target::default());
        let own = self.definition.targets.get(name).ok_or_else(|| self.unknown(name))?;
        let mut target = Target::default();
        for parent in &own.inherits {
            target = target.merged(self.inherited(parent, seen)?);
        }
        let overrides = self.overrides.iter().filter(|one| matches(&one.pattern, name));
        let mut target = overrides::apply(target.merged(own.clone()), overrides)?;
        target.inherits.clear();
        target.tidy();
        seen.insert(name.to_owned(), target.clone());
        Ok(target)
    }
}

impl Selection {
    /// For `bake --print`.
    pub fn printed(&self) -> Result<Value> {
        let targets = self.targets.iter().map(|(name, target)| Ok((name, target.printed()?)));
        Ok(json!({"group": self.groups, "target": targets.collect::<Result<BTreeMap<_, _>>>()?}))
    }
}
