//! What differs between two sets of named values.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub struct Change {
    #[serde(skip_serializing_if = "str::is_empty")]
    pub kind: &'static str,
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Change {
    /// In the order of the keys. `describe` gives a key's kind, which may be empty, and its name.
    pub fn between<K: Ord>(
        from: &BTreeMap<K, String>,
        to: &BTreeMap<K, String>,
        describe: fn(&K) -> (&'static str, String),
    ) -> Vec<Self> {
        let keys: BTreeSet<_> = from.keys().chain(to.keys()).filter(|key| from.get(key) != to.get(key)).collect();
        let change = |(key, (kind, name))| Self { kind, name, from: from.get(key).cloned(), to: to.get(key).cloned() };
        keys.into_iter().map(|key| (key, describe(key))).map(change).collect()
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{} {}", self.kind, self.name);
        match (&self.from, &self.to, name.trim_start()) {
            (Some(from), Some(to), name) => write!(formatter, "~ {name} {from} -> {to}"),
            (Some(from), None, name) => write!(formatter, "- {name} {from}"),
            (None, to, name) => write!(formatter, "+ {name} {}", to.as_deref().unwrap_or_default()),
        }
    }
}
