//! A `[[step]]` of a Dockerfile's lock. Each download has a line, with an empty one after it, as git merges two changes
//! only if an unchanged line is between them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use toml::Value;
use toml_writer::{ToTomlKey, ToTomlValue, TomlKeyBuilder, TomlStringBuilder};

use crate::inputs::cut::{Index, Package, Recorded};
use crate::inputs::record::{Asked, Response};
use crate::platform::store::Digest;
use crate::text::{self, is_default};

/// What a reader looks for comes first.
const FIRST_KEYS: [&str; 7] = ["name", "version", "kind", "method", "url", "status", "sha256"];

/// All the runs of a command that got the same downloads.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Keys")]
pub struct StepEntry {
    /// The IDs of the builds that it is for.
    pub builds: BTreeSet<String>,
    pub stage: String,
    pub name: String,
    pub run: String,
    pub recorded: Recorded,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    #[serde(rename = "for")]
    builds: BTreeSet<String>,
    stage: String,
    name: String,
    run: String,
    #[serde(default)]
    packages: Vec<Package>,
    #[serde(default)]
    indexes: Vec<Index>,
    #[serde(default)]
    responses: Vec<ResponseLine>,
}

/// A response with its request, less what is usual: a GET, and the status 200.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct ResponseLine {
    url: String,
    method: Option<String>,
    accept: Option<String>,
    git_protocol: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    login: bool,
    request_body: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    request_headers: Option<Digest>,
    status: Option<u16>,
    #[serde(default, serialize_with = "crate::platform::store::bare_digest_if_any")]
    sha256: Option<Digest>,
    size: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    headers: BTreeMap<String, String>,
}

impl From<&Response> for ResponseLine {
    fn from(response: &Response) -> Self {
        let Asked { url, method, accept, git_protocol, login, body, headers } = response.request.clone();
        Self {
            url,
            method: Some(method).filter(|method| method != "GET"),
            accept,
            git_protocol,
            login,
            request_body: body,
            request_headers: headers,
            status: Some(response.status).filter(|status| *status != 200),
            sha256: response.sha256,
            size: response.size,
            headers: response.headers.clone(),
        }
    }
}

impl From<ResponseLine> for Response {
    fn from(line: ResponseLine) -> Self {
        let request = Asked {
            url: line.url,
            method: line.method.unwrap_or("GET".into()),
            accept: line.accept,
            git_protocol: line.git_protocol,
            login: line.login,
            body: line.request_body,
            headers: line.request_headers,
        };
        let ResponseLine { status, sha256, size, headers, .. } = line;
        Self { sha256, size, headers, ..Self::empty(request, status.unwrap_or(200)) }
    }
}

impl From<Keys> for StepEntry {
    fn from(Keys { builds, stage, name, run, packages, indexes, responses }: Keys) -> Self {
        let mut recorded =
            Recorded { indexes, packages, responses: responses.into_iter().map(Response::from).collect() };
        recorded.put_in_order();
        Self { builds, stage, name, run, recorded }
    }
}

impl StepEntry {
    /// Stands for its command and its downloads, in the names of its proofs' files.
    pub fn id(&self) -> String {
        Digest::of_value(&(&self.run, &self.recorded)).map(|hash| hash.hex()[..8].to_owned()).unwrap_or_default()
    }

    pub fn to_toml(&self) -> Result<String> {
        let Self { builds, stage, name, run, recorded } = self;
        let builds = on_one_line(&Value::try_from(builds)?);
        let [stage, name, run] =
            [stage, name, run].map(|text| TomlStringBuilder::new(text).as_default().to_toml_value());
        let mut text = format!("\n[[step]]\nfor = {builds}\nstage = {stage}\nname = {name}\nrun = {run}\n");
        text += &list("packages", &recorded.packages)?;
        text += &list("indexes", &recorded.indexes)?;
        text += &list("responses", &Vec::from_iter(recorded.responses.iter().map(ResponseLine::from)))?;
        Ok(text)
    }
}

fn list(key: &str, items: &[impl Serialize]) -> Result<String> {
    if items.is_empty() {
        return Ok(String::new());
    }
    let lines = items.iter().map(|item| Ok(format!("  {},\n", on_one_line(&Value::try_from(item)?))));
    Ok(format!("{key} = [\n{}]\n", lines.collect::<Result<Vec<_>>>()?.join("\n")))
}

fn on_one_line(value: &Value) -> String {
    match value {
        Value::String(text) => {
            let forms = TomlStringBuilder::new(text);
            forms.as_basic_pretty().or(forms.as_literal()).unwrap_or(forms.as_basic()).to_toml_value()
        }
        Value::Array(items) => format!("[{}]", text::join(items.iter().map(on_one_line), ", ")),
        Value::Table(table) => {
            let mut pairs = Vec::from_iter(table);
            pairs.sort_by_key(|(key, _)| {
                (FIRST_KEYS.iter().position(|first| first == key).unwrap_or(FIRST_KEYS.len()), *key == "entry")
            });
            let pair = |(key, value): (&String, &Value)| {
                format!("{} = {}", TomlKeyBuilder::new(key).as_default().to_toml_key(), on_one_line(value))
            };
            format!("{{ {} }}", text::join(pairs.into_iter().map(pair), ", "))
        }
        other => other.to_string(),
    }
}
