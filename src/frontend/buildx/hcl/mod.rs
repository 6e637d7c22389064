//! Bake files in HCL, or in its JSON form. A library parses them. What the names in them mean is bake's own.

mod declarations;
mod evaluate;
mod formats;
mod functions;
mod values;
mod variables;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;

use super::entry::text_of;
use super::target::{Table, Target, texts_of};
use declarations::Block;
pub use declarations::Declarations;
use evaluate::{Evaluator, Locals};

const MOST_OF_A_MATRIX: usize = 10_000;

#[derive(Clone, Default, Serialize)]
pub struct Group {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub targets: Vec<String>,
}

/// A name may come twice, and the later target then adds to the earlier.
type Targets = Vec<(String, Target)>;

impl Declarations {
    pub fn evaluate(&self, given: &Table) -> Result<(BTreeMap<String, Group>, Targets)> {
        let evaluator = Evaluator::new(self, given);
        evaluator.validate()?;
        let mut groups = BTreeMap::new();
        for block in &self.groups {
            let group = group_of(&evaluator, block).with_context(|| block.title("group"))?;
            groups.insert(block.name.clone(), group);
        }
        let mut targets = Targets::new();
        for block in &self.targets {
            let made = targets_of(&evaluator, block).with_context(|| block.title("target"))?;
            let names = Vec::from_iter(made.iter().map(|(name, _)| name.clone()));
            if names != [block.name.as_str()] {
                groups.entry(block.name.clone()).or_insert_with(Group::default).targets.extend(names);
            }
            targets.extend(made);
        }
        Ok((groups, targets))
    }
}

fn group_of(evaluator: &Evaluator, block: &Block) -> Result<Group> {
    let value = |key| evaluator.attribute(block, key, &Locals::new());
    let mut targets = texts_of(&value("targets")?.context("it has no `targets`")?)?;
    let mut seen = std::collections::BTreeSet::new();
    targets.retain(|name| seen.insert(name.clone()));
    Ok(Group { description: value("description")?.as_ref().map(text_of).transpose()?, targets })
}

fn targets_of(evaluator: &Evaluator, block: &Block) -> Result<Targets> {
    let matrix = evaluator.attribute(block, "matrix", &Locals::new())?;
    ensure!(matrix.is_some() || !block.attributes.contains_key("name"), "`name` goes with `matrix`");
    let mut targets = Targets::new();
    for locals in combinations(matrix.as_ref())? {
        let name =
            evaluator.attribute(block, "name", &locals)?.map_or(Ok(block.name.clone()), |name| text_of(&name))?;
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        ensure!(!name.is_empty() && name.chars().all(is_allowed), "`{name}` may have only letters, digits, _ and -");
        ensure!(targets.iter().all(|(other, _)| *other != name), "its matrix gives the name `{name}` twice");
        let mut target = Target::default();
        for key in block.attributes.keys().filter(|key| !["matrix", "name"].contains(&key.as_str())) {
            if !target.set(key, &evaluator.attribute(block, key, &locals)?.unwrap_or_default())? {
                tracing::warn!("{}: `{key}` is no key of a target, and has no effect", block.title("target"));
            }
        }
        targets.push((name, target));
    }
    Ok(targets)
}

fn combinations(matrix: Option<&Value>) -> Result<Vec<Locals>> {
    let mut all = vec![Locals::new()];
    let Some(matrix) = matrix else { return Ok(all) };
    for (name, choices) in matrix.as_object().context("`matrix` must be an object")? {
        let choices = choices.as_array().with_context(|| format!("`{name}` of its matrix must be a list"))?;
        ensure!(all.len() * choices.len() <= MOST_OF_A_MATRIX, "its matrix has more than {MOST_OF_A_MATRIX} targets");
        let mut longer = Vec::new();
        for choice in choices {
            for locals in &all {
                let mut locals = locals.clone();
                locals.insert(name.clone(), choice.clone());
                longer.push(locals);
            }
        }
        all = longer;
    }
    Ok(all)
}
