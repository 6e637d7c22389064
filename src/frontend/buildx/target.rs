//! One build, with the keys and the rules of inheritance of a bake file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::Value;

use super::entry::{Entry, Kind, boolean, text_of};

pub type Table = BTreeMap<String, String>;

/// A list that is an `Option` takes the place of an inherited one. Any other adds to it.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Target {
    pub description: Option<String>,
    #[serde(skip)]
    pub inherits: Vec<String>,
    pub annotations: Vec<String>,
    pub attest: Vec<Entry>,
    pub context: Option<String>,
    pub contexts: Table,
    pub dockerfile: Option<String>,
    pub dockerfile_inline: Option<String>,
    pub args: Table,
    pub labels: Table,
    pub tags: Option<Vec<String>>,
    pub cache_from: Vec<Entry>,
    pub cache_to: Option<Vec<Entry>>,
    pub target: Option<String>,
    pub secret: Vec<Entry>,
    pub ssh: Vec<Entry>,
    pub platforms: Option<Vec<String>>,
    pub output: Option<Vec<Entry>>,
    pub pull: Option<bool>,
    pub no_cache: Option<bool>,
    pub network: Option<String>,
    pub no_cache_filter: Vec<String>,
    pub shm_size: Option<String>,
    pub ulimits: Vec<String>,
    pub resources: Option<Value>,
    pub call: Option<String>,
    pub entitlements: Vec<String>,
    pub extra_hosts: Table,
    pub policy: Option<Value>,
}

fn list_of(value: &Value) -> Result<&[Value]> {
    value.as_array().map(Vec::as_slice).context("a list is wanted")
}

pub fn texts_of(value: &Value) -> Result<Vec<String>> {
    list_of(value)?.iter().filter(|item| !item.is_null()).map(text_of).collect()
}

/// A key whose value is null counts as not stated.
fn table_of(value: &Value) -> Result<Table> {
    let pairs = value.as_object().context("an object is wanted")?.iter().filter(|(_, value)| !value.is_null());
    pairs.map(|(key, value)| Ok((key.clone(), text_of(value).with_context(|| format!("`{key}`"))?))).collect()
}

fn without_repeats<T: PartialEq>(items: &mut Vec<T>) {
    for item in std::mem::take(items) {
        if !items.contains(&item) {
            items.push(item);
        }
    }
}

/// Of the entries with one value under `key`, the last takes the place of the first.
fn one_for_each(entries: &mut Vec<Entry>, key: &str) {
    for entry in std::mem::take(entries) {
        match entries.iter().position(|earlier| earlier.get(key) == entry.get(key)) {
            Some(position) => entries[position] = entry,
            None => entries.push(entry),
        }
    }
}

impl Target {
    /// Returns whether a target has such a key.
    pub fn set(&mut self, key: &str, value: &Value) -> Result<bool> {
        if value.is_null() {
            return Ok(true);
        }
        self.set_stated(key, value).with_context(|| format!("`{key}`"))
    }

    fn set_stated(&mut self, key: &str, value: &Value) -> Result<bool> {
        let text = || text_of(value).map(Some);
        let switch = || boolean(&text_of(value)?).map(Some);
        let entries = |kind| Entry::all(kind, list_of(value)?);
        match key {
            "description" => self.description = text()?.filter(|text| !text.is_empty()),
            "inherits" => self.inherits = texts_of(value)?,
            "annotations" => self.annotations = texts_of(value)?,
            "attest" => self.attest = entries(Kind::Attestation)?,
            "context" => self.context = text()?,
            "contexts" => self.contexts = table_of(value)?,
            "dockerfile" => self.dockerfile = text()?,
            "dockerfile-inline" => self.dockerfile_inline = text()?,
            "args" => self.args = table_of(value)?,
            "labels" => self.labels = table_of(value)?,
            "tags" => self.tags = Some(texts_of(value)?),
            "cache-from" => self.cache_from = entries(Kind::Cache)?,
            "cache-to" => self.cache_to = Some(entries(Kind::Cache)?),
            "target" => self.target = text()?,
            "secret" => self.secret = entries(Kind::Secret)?,
            "ssh" => self.ssh = entries(Kind::Ssh)?,
            "platforms" => self.platforms = Some(texts_of(value)?),
            "output" => self.output = Some(entries(Kind::Output)?),
            "pull" => self.pull = switch()?,
            "no-cache" => self.no_cache = switch()?,
            "network" => self.network = text()?,
            "no-cache-filter" => self.no_cache_filter = texts_of(value)?,
            "shm-size" => self.shm_size = text()?,
            "ulimits" => self.ulimits = texts_of(value)?,
            "resources" => self.resources = Some(value.clone()),
            "call" => self.call = text()?,
            "entitlements" => self.entitlements = texts_of(value)?,
            "extra-hosts" => self.extra_hosts = table_of(value)?,
            "policy" => self.policy = Some(value.clone()),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// For the keys of an object that mlimg has made itself.
    pub fn of(object: &Value) -> Result<Self> {
        let mut target = Self::default();
        for (key, value) in object.as_object().into_iter().flatten() {
            if !target.set(key, value)? {
                bail!("a target has no `{key}`");
            }
        }
        Ok(target)
    }

    /// What `later` states wins.
    pub fn merged(self, later: Self) -> Self {
        let table = |mut own: Table, later: Table| {
            own.extend(later);
            own
        };
        Self {
            description: later.description.or(self.description),
            inherits: [self.inherits, later.inherits].concat(),
            annotations: [self.annotations, later.annotations].concat(),
            attest: [self.attest, later.attest].concat(),
            context: later.context.or(self.context),
            contexts: table(self.contexts, later.contexts),
            dockerfile: later.dockerfile.or(self.dockerfile),
            dockerfile_inline: later.dockerfile_inline.or(self.dockerfile_inline),
            args: table(self.args, later.args),
            labels: table(self.labels, later.labels),
            tags: later.tags.or(self.tags),
            cache_from: [self.cache_from, later.cache_from].concat(),
            cache_to: later.cache_to.or(self.cache_to),
            target: later.target.or(self.target),
            secret: [self.secret, later.secret].concat(),
            ssh: [self.ssh, later.ssh].concat(),
            platforms: later.platforms.or(self.platforms),
            output: later.output.or(self.output),
            pull: later.pull.or(self.pull),
            no_cache: later.no_cache.or(self.no_cache),
            network: later.network.or(self.network),
            no_cache_filter: [self.no_cache_filter, later.no_cache_filter].concat(),
            shm_size: later.shm_size.or(self.shm_size),
            ulimits: [self.ulimits, later.ulimits].concat(),
            resources: later.resources.or(self.resources),
            call: later.call.or(self.call),
            entitlements: [self.entitlements, later.entitlements].concat(),
            extra_hosts: table(self.extra_hosts, later.extra_hosts),
            policy: later.policy.or(self.policy),
        }
    }

    /// Drops what is empty or repeated.
    pub fn tidy(&mut self) {
        if self.network.as_deref() == Some("host") {
            self.entitlements.push("network.host".into());
        }
        let always = [&mut self.annotations, &mut self.no_cache_filter, &mut self.ulimits, &mut self.entitlements];
        for texts in always.into_iter().chain(&mut self.tags).chain(&mut self.platforms) {
            texts.retain(|text| !text.is_empty());
            without_repeats(texts);
        }
        [&mut self.cache_from].into_iter().chain(&mut self.cache_to).chain(&mut self.output).for_each(without_repeats);
        one_for_each(&mut self.attest, "type");
        one_for_each(&mut self.secret, "id");
        one_for_each(&mut self.ssh, "id");
        self.contexts.retain(|_, value| !value.is_empty());
        self.cache_to.take_if(|entries| entries.is_empty());
        self.output.take_if(|entries| entries.is_empty());
    }

    /// For `--push` and `--load` of `build`.
    pub fn add_outputs(&mut self, pushes: bool, loads: bool) {
        let outputs = self.output.get_or_insert_default();
        for output in outputs.iter_mut().filter(|output| pushes && output.kind() == "image") {
            output.0.insert("push".into(), "true".into());
        }
        if pushes && outputs.iter().all(|output| !["image", "registry"].contains(&output.kind())) {
            outputs.push(Entry::of([("type", "registry")]));
        }
        if loads && outputs.iter().all(|output| output.kind() != "docker" || output.get("dest").is_some()) {
            outputs.push(Entry::of([("type", "docker")]));
        }
    }

    /// The other targets whose images it takes as contexts.
    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.contexts.values().filter_map(|value| value.strip_prefix("target:"))
    }

    /// As `bake --print` has it, which can be read as a bake file again.
    pub fn printed(&self) -> Result<Value> {
        let mut escaped = self.clone();
        let tables = [&mut escaped.args, &mut escaped.labels, &mut escaped.extra_hosts];
        let values = tables.into_iter().flat_map(Table::values_mut);
        for text in values.chain(&mut escaped.annotations).chain(&mut escaped.dockerfile_inline) {
            *text = text.replace("${", "$${").replace("%{", "%%{");
        }
        let mut printed = serde_json::to_value(escaped)?;
        for attestation in printed["attest"].as_array_mut().into_iter().flatten() {
            attestation.get_mut("disabled").into_iter().for_each(|disabled| *disabled = true.into());
        }
        for paths in printed["ssh"].as_array_mut().into_iter().flatten().filter_map(|key| key.get_mut("paths")) {
            *paths = paths.as_str().unwrap_or_default().split(',').collect();
        }
        let is_stated = |value: &Value| match value {
            Value::Null => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(table) => !table.is_empty(),
            _ => true,
        };
        printed.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| is_stated(value)));
        Ok(printed)
    }
}
