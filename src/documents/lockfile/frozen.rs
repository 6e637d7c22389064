//! Writes a lock as a released version did, whatever has become of the types since.

use anyhow::Result;
use serde::{Serialize, Serializer};
use toml::Value;

use super::{v1, v2};

/// A released version of the lockfile.
#[derive(Clone, Copy)]
pub struct Released {
    keys: fn(&str) -> Option<&'static str>,
}

impl Released {
    pub fn numbered(version: u32) -> Option<Self> {
        match version {
            1 => Some(Self { keys: v1::keys }),
            2 => Some(Self { keys: v2::keys }),
            _ => None,
        }
    }

    pub fn write(self, lock: &Value) -> Result<String> {
        Ok(toml::to_string_pretty(&self.whole(lock))?)
    }

    /// Whether it has a key for all that `lock` holds.
    pub fn holds(self, lock: &Value) -> bool {
        Value::try_from(self.whole(lock)).is_ok_and(|written| written == *lock)
    }

    fn whole(self, lock: &Value) -> Part<'_> {
        Part { version: self, value: lock, table: String::new() }
    }
}

struct Part<'a> {
    version: Released,
    value: &'a Value,
    /// The path of the table that the value is, or is a list of.
    table: String,
}

impl<'a> Part<'a> {
    fn inner(&self, value: &'a Value, key: &str) -> Self {
        let table = format!("{}.{key}", self.table);
        // A stage is a whole lock of its own.
        let is_stage = [".stage.*", ".base.stage"].contains(&table.as_str());
        Self { version: self.version, value, table: if is_stage { String::new() } else { table } }
    }
}

impl Serialize for Part<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.value, (self.version.keys)(&self.table)) {
            (Value::Array(items), _) => {
                serializer.collect_seq(items.iter().map(|value| Part { value, table: self.table.clone(), ..*self }))
            }
            (Value::Table(table), Some(keys)) => {
                let present = keys.split(' ').filter_map(|key| Some((key, self.inner(table.get(key)?, key))));
                serializer.collect_map(present)
            }
            (Value::Table(table), None) => {
                serializer.collect_map(table.iter().map(|(key, value)| (key, self.inner(value, "*"))))
            }
            _ => self.value.serialize(serializer),
        }
    }
}
