//! The lock inside an image. A newer mlimg may have written it, so what is not understood is set aside.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use serde_path_to_error::Segment;
use toml::Value;

use super::Lock;
use crate::format::Format;
use crate::text;

pub const EMBEDDED: &str = "/usr/share/mlimg/lock.toml";

pub struct Embedded {
    pub lock: Lock,
    /// The keys that were left out, such as `verify.gpu.bandwidth`.
    pub unknown: BTreeSet<String>,
}

impl Embedded {
    pub fn parse(content: &str) -> Result<Self> {
        let (mut table, mut unknown): (toml::Table, _) = (text::parse_toml(EMBEDDED, content)?, BTreeSet::new());
        super::logins::refuse(EMBEDDED, &table)?;
        if table.get("format").and_then(Value::as_integer) > Some(Format::NEWEST.number.into()) {
            table.insert("format".into(), Format::NEWEST.number.into());
            unknown.insert("format".into());
        }
        let mut document = Value::Table(table);
        loop {
            let error = match serde_path_to_error::deserialize(document.clone()) {
                Ok(lock) => return Ok(Self { lock, unknown }),
                Err(error) => error,
            };
            let path: Vec<_> = error.path().iter().collect();
            remove(&mut document, &path).ok_or_else(|| anyhow!("cannot read the image's {EMBEDDED}: {error}"))?;
            unknown.insert(text::join(path.iter().filter(|part| matches!(part, Segment::Map { .. })), "."));
        }
    }
}

fn remove(value: &mut Value, path: &[&Segment]) -> Option<Value> {
    match (value, path) {
        (Value::Table(table), [Segment::Map { key }]) => table.remove(key),
        (Value::Table(table), [Segment::Map { key }, rest @ ..]) => remove(table.get_mut(key)?, rest),
        (Value::Array(items), [Segment::Seq { index }]) => Some(items.remove(*index)),
        (Value::Array(items), [Segment::Seq { index }, rest @ ..]) => remove(items.get_mut(*index)?, rest),
        _ => None,
    }
}
