//! The values that buildx writes as `type=registry,ref=…`, or as an object with the same keys.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Entry(pub BTreeMap<String, String>);

/// Each has a short form of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Attestation,
    Cache,
    Output,
    Secret,
    Ssh,
}

/// As Go reads one.
pub fn boolean(text: &str) -> Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => bail!("`{text}` is neither true nor false"),
    }
}

/// HCL and YAML take a number or a truth value where a text is wanted.
pub fn text_of(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        Value::Null => bail!("a text is wanted, and not null"),
        Value::Array(_) => bail!("a text is wanted, and not a list"),
        Value::Object(_) => bail!("a text is wanted, and not an object"),
    }
}

/// What `--sbom=VALUE` or `--provenance=VALUE` stands for.
pub fn attestation_of_flag(kind: &str, value: &str) -> String {
    match boolean(value) {
        Ok(is_on) => format!("type={kind},disabled={}", !is_on),
        Err(_) => format!("type={kind},{value}"),
    }
}

pub fn fields_of(text: &str) -> Result<Vec<String>> {
    let reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes());
    let record = reader.into_records().next().context("it is empty")??;
    Ok(record.iter().map(str::to_owned).collect())
}

impl Entry {
    pub fn of<const N: usize>(pairs: [(&str, &str); N]) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn kind(&self) -> &str {
        self.get("type").unwrap_or_default()
    }

    pub fn switch(&self, key: &str) -> Result<Option<bool>> {
        self.get(key).map(boolean).transpose().with_context(|| format!("`{key}`"))
    }

    /// Messages never quote a value, as that of a cache may be a password.
    pub fn all(kind: Kind, values: &[Value]) -> Result<Vec<Self>> {
        let mut entries = Vec::new();
        for value in values.iter().filter(|value| *value != "" && !value.is_null()) {
            match value {
                Value::Object(object) => {
                    let text = |value: &Value| match value {
                        Value::Array(paths) => Ok(paths.iter().map(text_of).collect::<Result<Vec<_>>>()?.join(",")),
                        other => text_of(other),
                    };
                    let pairs = object.iter().map(|(key, value)| Ok((key.clone(), text(value)?)));
                    entries.push(Self(pairs.collect::<Result<_>>()?));
                }
                other => entries.extend(Self::parse(kind, &text_of(other)?)?),
            }
        }
        entries.into_iter().map(|entry| entry.completed(kind)).collect()
    }

    fn parse(kind: Kind, text: &str) -> Result<Vec<Self>> {
        if kind == Kind::Ssh {
            let (id, paths) = text.split_once('=').unwrap_or((text, ""));
            return Ok(vec![Self::of([("id", id), ("paths", paths)])]);
        }
        let fields = fields_of(text)?;
        if kind == Kind::Cache && !text.contains('=') {
            return Ok(fields.iter().map(|image| Self::of([("type", "registry"), ("ref", image)])).collect());
        }
        if kind == Kind::Output && fields == [text] && !text.starts_with("type=") {
            return Ok(vec![Self::of([("type", if text == "-" { "tar" } else { "local" }), ("dest", text)])]);
        }
        let pair = |field: &String| {
            let (key, value) = field.split_once('=').context("write it as KEY=VALUE,KEY=VALUE")?;
            Ok((key.trim().to_lowercase(), value.to_owned()))
        };
        Ok(vec![Self(fields.iter().map(pair).collect::<Result<_>>()?)])
    }

    fn completed(mut self, kind: Kind) -> Result<Self> {
        match kind {
            Kind::Secret => return self.as_secret(),
            Kind::Ssh => self.0.retain(|_, value| !value.is_empty()),
            Kind::Attestation | Kind::Cache | Kind::Output => ensure!(!self.kind().is_empty(), "it has no `type`"),
        }
        if kind == Kind::Attestation {
            let is_disabled = self.switch("disabled")? == Some(true);
            self.0.remove("disabled");
            self.0.extend(is_disabled.then(|| ("disabled".into(), "true".into())));
        }
        Ok(self)
    }

    fn as_secret(&self) -> Result<Self> {
        if let Some(other) = self.0.keys().find(|key| !["id", "type", "src", "source", "env"].contains(&key.as_str())) {
            bail!("a secret has no `{other}`");
        }
        let mut file = self.get("src").or(self.get("source"));
        let mut variable = self.get("env");
        match self.kind() {
            "env" if variable.is_none() => variable = file.take(),
            "" | "env" | "file" => {}
            other => bail!("a secret is a `file` or an `env`, and not `{other}`"),
        }
        let id = self.get("id").context("a secret needs an `id`")?;
        let mut secret =
            Self::of([("id", id), ("src", file.unwrap_or_default()), ("env", variable.unwrap_or_default())]);
        secret.0.retain(|_, value| !value.is_empty());
        Ok(secret)
    }
}
