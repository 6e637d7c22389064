//! `bake --set PATTERN.KEY=VALUE`, and the flags that stand for one.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::entry::{Entry, boolean};
use super::target::Target;

/// For each of these, all that `--set` gives makes one list.
const LISTS: &str = "annotations attest cache-from cache-to entitlements no-cache-filter output platform secrets ssh \
                     tags ulimits";
/// These lists are added to even without a `+`.
const ALWAYS_ADDED: [&str; 3] = ["annotations", "attest", "entitlements"];
const TABLES: [&str; 4] = ["args", "contexts", "extra-hosts", "labels"];
const SINGLE: &str = "call context dockerfile network no-cache pull shm-size target";

#[derive(Clone)]
pub struct Override {
    pub pattern: String,
    key: String,
    /// `None` for a build argument that is to come from the environment, and is not there.
    value: Option<String>,
    adds: bool,
}

impl std::str::FromStr for Override {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (place, value) = text.split_once('=').map_or((text, None), |(place, value)| (place, Some(value)));
        let (pattern, key) = place.trim_end_matches('+').split_once('.').context("write TARGET.KEY=VALUE")?;
        let value = match (value, key.strip_prefix("args.")) {
            (Some(value), _) => Some(value.to_owned()),
            (None, Some(name)) => std::env::var(name).ok(),
            (None, None) => bail!("write TARGET.KEY=VALUE"),
        };
        Ok(Self { pattern: pattern.into(), key: key.into(), value, adds: place.ends_with('+') })
    }
}

pub fn apply<'o>(mut target: Target, overrides: impl Iterator<Item = &'o Override>) -> Result<Target> {
    let mut by_key = BTreeMap::<&str, (Vec<&str>, bool)>::new();
    for one in overrides {
        let Some(value) = &one.value else { continue };
        let (values, adds) = by_key.entry(&one.key).or_default();
        values.push(value);
        *adds = one.adds;
    }
    let last_of = |values: &[&str]| values.last().copied().unwrap_or_default().to_owned();
    let [push, load] = ["push", "load"].map(|key| by_key.remove(key).map(|(values, _)| boolean(&last_of(&values))));
    for (key, (values, adds)) in by_key {
        if LISTS.split_whitespace().any(|list| list == key) {
            set_list(&mut target, key, &values, adds || ALWAYS_ADDED.contains(&key))?;
        } else if let Some((table, name)) = key.split_once('.').filter(|(table, _)| TABLES.contains(table)) {
            target = target.merged(Target::of(&json!({table: {name: last_of(&values)}}))?);
        } else {
            ensure!(SINGLE.split(' ').any(|single| single == key), "--set cannot change `{key}`");
            target.set(key, &last_of(&values).into())?;
        }
    }
    if let Some(pushes) = push.transpose()? {
        set_push(target.output.get_or_insert_default(), pushes);
    }
    if load.transpose()? == Some(true) {
        add_load(target.output.get_or_insert_default());
    }
    Ok(target)
}

fn set_list(target: &mut Target, key: &str, values: &[&str], adds: bool) -> Result<()> {
    let key = match key {
        "platform" => "platforms",
        "secrets" => "secret",
        other => other,
    };
    let mut all = Vec::new();
    if adds && let Value::Array(earlier) = serde_json::to_value(&*target)?[key].take() {
        all = earlier;
    }
    all.extend(values.iter().map(|value| Value::from(*value)));
    target.set(key, &all.into()).map(drop)
}

/// A target whose outputs are only files, or only the cache, is not pushed.
fn set_push(outputs: &mut Vec<Entry>, pushes: bool) {
    outputs.retain(|output| pushes || output.kind() != "registry");
    for output in outputs.iter_mut().filter(|output| output.kind() == "image") {
        output.0.insert("push".into(), pushes.to_string());
    }
    if pushes && outputs.iter().all(|output| output.kind() == "docker") {
        outputs.push(Entry::of([("type", "image"), ("push", "true")]));
    }
}

fn add_load(outputs: &mut Vec<Entry>) {
    let is_another_image = |output: &Entry| match output.kind() {
        "docker" => output.get("dest").is_some(),
        kind => ["image", "registry", "oci"].contains(&kind),
    };
    if outputs.iter().all(is_another_image) {
        outputs.push(Entry::of([("type", "docker")]));
    }
}
