//! The `build` sections of Compose files, as targets.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::entry::{attestation_of_flag, boolean, text_of};
use super::interpolation::fill_all;
use super::target::{Table, Target};
use crate::text;

/// The keys of `build` that a target has too, with its names for them.
const AS_THEY_ARE: [(&str, &str); 13] = [
    ("args", "args"),
    ("cache_from", "cache-from"),
    ("cache_to", "cache-to"),
    ("dockerfile", "dockerfile"),
    ("dockerfile_inline", "dockerfile-inline"),
    ("extra_hosts", "extra-hosts"),
    ("labels", "labels"),
    ("network", "network"),
    ("no_cache_filter", "no-cache-filter"),
    ("platforms", "platforms"),
    ("shm_size", "shm-size"),
    ("tags", "tags"),
    ("target", "target"),
];
/// These may be written as a list of `KEY=VALUE`, or as a table.
const TABLES: [&str; 5] = ["additional_contexts", "args", "extra_hosts", "labels", "ssh"];

/// `None` if it is no Compose file.
pub fn parse(name: &str, text: &str) -> Result<Option<Value>> {
    let name_says_so = [".yml", ".yaml"].iter().any(|ending| name.to_lowercase().ends_with(ending));
    // YAML 1.1 would make a truth value of an argument such as `no`.
    let options = serde_saphyr::options! { strict_booleans: true };
    match serde_saphyr::from_str_with_options::<Value>(text, options) {
        Ok(document) if name_says_so || document["services"].is_object() => Ok(Some(document)),
        Err(error) if name_says_so => bail!("{name}: {error}"),
        _ => Ok(None),
    }
}

pub fn targets(documents: Vec<Value>, given: &Table) -> Result<BTreeMap<String, Target>> {
    let variables = with_env_file(given)?;
    let mut whole = Value::Null;
    for document in documents {
        merge(&mut whole, what_builds_need(document, &variables)?);
    }
    let mut targets = BTreeMap::new();
    for (name, service) in whole["services"].as_object().into_iter().flatten().filter(|it| it.1["build"].is_object()) {
        let target = target_of(service, &whole["secrets"], &variables);
        targets.insert(name.replace('.', "_"), target.with_context(|| format!("the service {name}"))?);
    }
    Ok(targets)
}

/// The environment wins over the `.env` of the working folder.
fn with_env_file(given: &Table) -> Result<Table> {
    let path = std::path::Path::new(".env");
    let text = if path.is_file() { text::read(path)? } else { String::new() };
    // The library's own message would quote the line, which may have a password.
    let stated = dotenvy::from_read_iter(text.as_bytes()).collect::<Result<Table, _>>().ok();
    let mut variables = stated.context(".env has a line that is not NAME=VALUE; put a value with spaces in quotes")?;
    variables.extend(given.clone());
    Ok(variables)
}

/// With its variables filled in, and one spelling for what has several.
fn what_builds_need(mut document: Value, variables: &Table) -> Result<Value> {
    let another_way = "run `docker compose build`, which gives mlimg the result";
    ensure!(document.is_object(), "a Compose file must be a table");
    ensure!(document["include"].is_null(), "mlimg cannot follow `include`; {another_way}");
    let mut services = Map::new();
    for (name, service) in document["services"].as_object().into_iter().flatten() {
        ensure!(service["extends"].is_null(), "mlimg cannot follow `extends` of {name}; {another_way}");
        let mut kept = json!({"image": service["image"], "build": service["build"]});
        fill_all(&mut kept, variables).with_context(|| format!("the service {name}"))?;
        if kept["build"].is_string() {
            kept["build"] = json!({"context": kept["build"]});
        }
        for key in TABLES {
            kept["build"].get_mut(key).map(|value| make_a_table(value, key)).transpose()?;
        }
        kept["environment"] = service["environment"].clone();
        make_a_table(&mut kept["environment"], "environment")?;
        services.insert(name.clone(), kept);
    }
    fill_all(&mut document["secrets"], variables)?;
    Ok(json!({"services": services, "secrets": document["secrets"]}))
}

fn make_a_table(value: &mut Value, key: &str) -> Result<()> {
    let Value::Array(items) = value else { return Ok(()) };
    let pair = |item: &Value| {
        let text = text_of(item).with_context(|| format!("`{key}`"))?;
        let parts = text.split_once('=').or(text.split_once(':').filter(|_| key == "extra_hosts"));
        Ok(parts.map_or((text.clone(), Value::Null), |(name, value)| (name.to_owned(), value.into())))
    };
    *value = Value::Object(items.iter().map(pair).collect::<Result<_>>()?);
    Ok(())
}

/// A later file adds to tables and lists, and replaces all else.
fn merge(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (_, Value::Null) => {}
        (Value::Object(earlier), Value::Object(later)) => {
            later.into_iter().for_each(|(key, value)| merge(earlier.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
        (earlier, later) => *earlier = later,
    }
}

fn target_of(service: &Value, secrets: &Value, variables: &Table) -> Result<Target> {
    let build = &service["build"];
    let entries = |key: &str| build[key].as_object().into_iter().flatten();
    let mut keys: Value = AS_THEY_ARE.iter().map(|(own, of_target)| (*of_target, build[own].clone())).collect();
    keys["context"] = build["context"].clone();
    for (name, _) in entries("args").filter(|(_, value)| value.is_null()) {
        let mut of_service = service["environment"][name].clone();
        fill_all(&mut of_service, variables)?;
        keys["args"][name] = if of_service.is_null() { variables.get(name).cloned().into() } else { of_service };
    }
    for (name, _) in entries("labels").filter(|(_, value)| value.is_null()) {
        keys["labels"][name] = "".into();
    }
    for (name, place) in entries("additional_contexts") {
        let place = text_of(place)?;
        let other = place.strip_prefix("service:").map(|other| format!("target:{}", other.replace('.', "_")));
        keys["contexts"][name] = other.unwrap_or(place).into();
    }
    for (own, of_target) in [("no_cache", "no-cache"), ("pull", "pull")].into_iter().filter(|it| !build[it.0].is_null())
    {
        keys[of_target] = boolean(&text_of(&build[own])?)?.then_some(true).into();
    }
    let attestations = ["sbom", "provenance"].into_iter().filter(|kind| !build[kind].is_null());
    keys["attest"] =
        attestations.map(|kind| Ok(attestation_of_flag(kind, &text_of(&build[kind])?))).collect::<Result<_>>()?;
    keys["ssh"] = entries("ssh").map(|(id, path)| format!("{id}={}", path.as_str().unwrap_or_default())).collect();
    keys["ulimits"] = entries("ulimits").map(|(name, limit)| ulimit(name, limit)).collect::<Result<_>>()?;
    keys["secret"] =
        build["secrets"].as_array().into_iter().flatten().map(|it| secret(it, secrets)).collect::<Result<_>>()?;

    let mut target = with_extension(Target::of(&keys)?, &build["x-bake"])?;
    if target.tags.as_ref().is_none_or(Vec::is_empty) {
        target.tags = service["image"].as_str().map(|image| vec![image.to_owned()]);
    }
    Ok(target)
}

fn ulimit(name: &str, limit: &Value) -> Result<String> {
    let part = |key| text_of(limit.get(key).unwrap_or(limit));
    Ok(format!("{name}={}:{}", part("soft")?, part("hard")?))
}

fn secret(wish: &Value, declared: &Value) -> Result<Value> {
    let name = text_of(wish.get("source").unwrap_or(wish))?;
    let secret = declared.get(&name).with_context(|| format!("there is no secret {name}"))?;
    let text = |key| secret[key].as_str().unwrap_or_default();
    let file = text("file").trim_start_matches("./");
    Ok(json!({"id": wish["target"].as_str().unwrap_or(&name), "src": file, "env": text("environment")}))
}

/// In `x-bake`, a text may stand for a list, and each list adds to that of `build`.
fn with_extension(own: Target, extension: &Value) -> Result<Target> {
    let mut added = Target::default();
    for (key, value) in extension.as_object().into_iter().flatten() {
        let mut value = value.clone();
        match key.as_str() {
            "contexts" => make_a_table(&mut value, key)?,
            "pull" | "no-cache" => {}
            _ if value.is_string() => value = json!([value]),
            _ => {}
        }
        ensure!(added.set(key, &value)?, "`x-bake` has no `{key}`");
    }
    fn joined<T: Clone>(own: &Option<Vec<T>>, added: &Option<Vec<T>>) -> Option<Vec<T>> {
        added.as_ref().map(|added| own.iter().flatten().chain(added).cloned().collect())
    }
    let added = Target {
        tags: joined(&own.tags, &added.tags),
        platforms: joined(&own.platforms, &added.platforms),
        cache_to: joined(&own.cache_to, &added.cache_to),
        ..added
    };
    Ok(own.merged(added))
}
