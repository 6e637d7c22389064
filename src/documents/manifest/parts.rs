//! A short hash for each key and file of a manifest, by which a stale lock can say what has changed.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use crate::packages::python::PackageName;
use crate::platform::store::Digest;

#[derive(Default)]
pub struct Parts {
    /// By what a message calls each.
    pub hashes: BTreeMap<String, String>,
    /// Those that are kept out of the fingerprint.
    pub requirements: BTreeMap<PackageName, RequirementPart>,
}

#[derive(Serialize)]
pub struct RequirementPart {
    /// Of all the lines that ask for the package.
    pub lines: Digest,
    /// Where one of them is.
    #[serde(skip)]
    pub origin: String,
}

impl Parts {
    /// `meaning` is the manifest's keys, with the hashes of the local files that they name.
    pub fn of(meaning: &Value) -> Result<Self> {
        let mut parts = Self::default();
        for (section, content) in meaning.as_object().into_iter().flatten() {
            match (section.as_str(), content) {
                ("copy" | "step", Value::Array(items)) => {
                    for item in items {
                        let name = if section == "copy" { "the copy to" } else { "the step" };
                        let own = item.get("name").or(item.get("to")).and_then(Value::as_str).unwrap_or_default();
                        parts.add_with_files(&format!("{name} {own}"), item.clone())?;
                    }
                }
                ("source", Value::Object(sources)) => {
                    for (name, source) in sources {
                        parts.add_with_files(&format!("source.{name}"), source.clone())?;
                    }
                }
                ("stages", Value::Object(stages)) => {
                    for (name, stage) in stages {
                        parts.add(
                            if name.is_empty() { "the base's manifest".into() } else { format!("the stage {name}") },
                            stage,
                        )?;
                    }
                }
                (_, Value::Object(keys)) if section != "base" => {
                    keys.iter().try_for_each(|(key, value)| parts.add(format!("{section}.{key}"), value))?;
                }
                ("from-sources", _) => parts.add("what [pip] takes from sources".into(), content)?,
                ("stated", _) => {}
                _ => parts.add(format!("[{section}]"), content)?,
            }
        }
        Ok(parts)
    }

    /// What is added under a name that is there counts together with that.
    pub fn add(&mut self, name: String, value: &impl Serialize) -> Result<()> {
        let hash = self.hashes.entry(name).or_default();
        *hash = Digest::of_value(&(&hash, value))?.hex()[..8].to_owned();
        Ok(())
    }

    /// The hashes of local files are parts of their own, named after their paths.
    fn add_with_files(&mut self, name: &str, mut table: Value) -> Result<()> {
        let mut todo = vec![&mut table];
        while let Some(value) = todo.pop() {
            match value {
                Value::Array(items) => todo.extend(items),
                Value::Object(keys) => {
                    for (hash_key, path_key) in [("tree", "from"), ("pack", "context"), ("sha256", "path")] {
                        if let Some(path) = keys.get(path_key).and_then(Value::as_str).map(str::to_owned)
                            && let Some(hash) = keys.remove(hash_key)
                        {
                            self.add(format!("what {name} takes from {path}"), &hash)?;
                        }
                    }
                    todo.extend(keys.values_mut());
                }
                _ => {}
            }
        }
        self.add(name.to_owned(), &table)
    }

    /// The names of those that are not as in `earlier`.
    pub fn changed_since(&self, earlier: &BTreeMap<String, String>) -> Vec<String> {
        let gone = earlier.keys().filter(|name| !self.hashes.contains_key(*name));
        self.hashes.keys().filter(|name| self.hashes.get(*name) != earlier.get(*name)).chain(gone).cloned().collect()
    }
}
