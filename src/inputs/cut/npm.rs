//! The document in which an npm registry lists all the versions of a package.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::downloads::{Cutting, Depth, Download};
use super::page::page;
use super::recorded::{Index, Kind, Package, unescaped};
use crate::inputs::record::{Asked, Response};

/// The keys of a version that npm acts on, or copies into its own lock.
const OF_VERSION: &str = "dependencies optionalDependencies peerDependencies peerDependenciesMeta bundleDependencies \
    bundledDependencies acceptDependencies bin engines os cpu libc license funding deprecated hasInstallScript \
    _hasShrinkwrap";
const INSTALL_SCRIPTS: [&str; 3] = ["preinstall", "install", "postinstall"];

pub fn cut(cutting: &mut Cutting) -> Result<()> {
    let own = cutting.own;
    let mut documents = Vec::new();
    for download in own.values().filter(|download| download.has_type("json") && !download.has_type("pypi")) {
        let document: Value = serde_json::from_str(&download.text(cutting.store)?).unwrap_or_default();
        if document["versions"].is_object() && document["dist-tags"].is_object() && document["name"].is_string() {
            documents.push((download, reduced(&document)));
        }
    }
    let is_fetched = |package: &&Package| own.contains_key(&unescaped(&package.url));
    // npm reads the versions for other platforms too, to list them in its own lock.
    let fetched = documents.iter().flat_map(|(_, (versions, _))| versions).filter(is_fetched);
    let optional: BTreeSet<_> = fetched.flat_map(optional_dependencies).collect();
    for (download, (versions, tags)) in &documents {
        let has_file = versions.iter().any(|package| is_fetched(&package));
        let is_named = |package: &&Package| optional.contains(&(package.name.clone(), package.version.clone()));
        let has_named = versions.iter().any(|package| is_named(&package));
        let is_fallback = |package: &&Package| {
            let is_latest = tags.get("latest").is_some_and(|latest| *latest == package.version);
            !has_file && (cutting.depth > Depth::Taken || (is_latest && !has_named))
        };
        let kept: Vec<_> = versions.iter().filter(|it| is_fetched(it) || is_named(it) || is_fallback(it)).collect();
        add_document(cutting, download, &kept, tags);
    }
    Ok(())
}

fn add_document(cutting: &mut Cutting, download: &Download, kept: &[&Package], tags: &Map<String, Value>) {
    let own = cutting.own;
    for package in kept {
        let package = Package { index: Some(download.url().to_owned()), ..Package::clone(package) };
        let file = own.get(&unescaped(&package.url));
        // Only an address that the step has asked for has had its tokens hidden.
        if file.is_some() || has_usual_address(&package, download.url()) {
            cutting.add(package, file);
        }
    }
    // With no `latest`, npm takes the highest version that fits.
    let is_needed = |(tag, version): &(&String, &Value)| {
        kept.iter().any(|package| **version == package.version) && (*tag != "latest" || kept.len() > 1)
    };
    let tags: Map<_, _> = tags.iter().filter(is_needed).map(|(tag, version)| (tag.clone(), version.clone())).collect();
    let frame = if tags.is_empty() { String::new() } else { Value::Object(tags).to_string() };
    cutting.found.indexes.push(Index { kind: Kind::Npm, url: download.url().to_owned(), frame });
    cutting.replace(download);
    cutting.replace_all(|other| other == download.url());
}

fn has_usual_address(package: &Package, document: &str) -> bool {
    let Package { name, version, url, .. } = package;
    let unscoped = name.rsplit('/').next().unwrap_or_default();
    unescaped(url) == format!("{}/-/{unscoped}-{version}.tgz", unescaped(document))
}

/// Its versions and its tags.
fn reduced(document: &Value) -> (Vec<Package>, Map<String, Value>) {
    let name = document["name"].as_str().unwrap_or_default();
    let package = |(version, keys): (&String, &Value)| {
        let kept = OF_VERSION.split_whitespace().filter_map(|key| Some((key, keys.get(key)?.clone())));
        let mut entry: Value = kept.collect();
        if INSTALL_SCRIPTS.iter().any(|script| keys["scripts"].get(script).is_some()) {
            entry["hasInstallScript"] = true.into();
        }
        let hashes = ["integrity", "shasum"].into_iter().find_map(|key| Some((key, keys["dist"].get(key)?.clone())));
        entry["dist"] = hashes.into_iter().collect();
        let url = keys["dist"]["tarball"].as_str()?;
        Some(Package { entry: entry.to_string(), ..Package::new(Kind::Npm, name, version, url) })
    };
    let versions = document["versions"].as_object().into_iter().flatten().filter_map(package).collect();
    (versions, document["dist-tags"].as_object().cloned().unwrap_or_default())
}

fn optional_dependencies(package: &Package) -> Vec<(String, String)> {
    let entry: Value = serde_json::from_str(&package.entry).unwrap_or_default();
    let all = entry["optionalDependencies"].as_object().into_iter().flatten();
    all.filter_map(|(name, range)| Some((name.clone(), range.as_str()?.trim_start_matches(['^', '~']).into())))
        .collect()
}

pub fn pages(index: &Index, packages: &[&Package]) -> Vec<Response> {
    let mut tags: Map<_, _> = serde_json::from_str(&index.frame).unwrap_or_default();
    if let [only] = packages {
        tags.insert("latest".into(), only.version.clone().into());
    }
    let version = |package: &&Package| {
        let mut keys: Map<_, _> = serde_json::from_str(&package.entry).unwrap_or_default();
        let mut dist = keys.get("dist").and_then(Value::as_object).cloned().unwrap_or_default();
        dist.insert("tarball".into(), package.url.clone().into());
        keys.insert("dist".into(), dist.into());
        keys.insert("name".into(), package.name.clone().into());
        keys.insert("version".into(), package.version.clone().into());
        (package.version.clone(), Value::Object(keys))
    };
    let name = packages.first().map_or("", |package| &package.name);
    let document = json!({"name": name, "dist-tags": tags, "versions": Value::from_iter(packages.iter().map(version))});
    vec![page(Asked::get(&index.url), "application/json", document.to_string())]
}
