//! From a `pyproject.toml`, with or without its `uv.lock`, and from a `pylock.toml`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::draft::{Draft, Source};
use crate::python::{Link, uv};
use crate::store::Store;
use crate::util::{Problem, files, text};

#[derive(Deserialize)]
struct PyLock {
    #[serde(default)]
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: Option<String>,
    marker: Option<String>,
    index: Option<String>,
    vcs: Option<Origin>,
    directory: Option<Origin>,
    archive: Option<Origin>,
    #[serde(default)]
    wheels: Vec<Origin>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Origin {
    url: Option<String>,
    path: Option<String>,
    commit_id: Option<String>,
    subdirectory: Option<String>,
}

pub fn read_project(store: &Store, path: &Path, folder: &Path, draft: &mut Draft) -> Result<()> {
    let settings: toml::Value = text::parse_toml(&path.to_string_lossy(), &text::read(path)?)?;
    let get = |keys: &[&str]| keys.iter().try_fold(&settings, |value, key| value.get(key));
    if path.with_file_name("uv.lock").exists() {
        read_lock(path, &uv::export(store, &files::folder_of(path))?, folder, draft)?;
    } else {
        let listed = get(&["project", "dependencies"]).and_then(toml::Value::as_array).ok_or_else(|| {
            Problem::usage(format!("{} lists no `dependencies` in [project]", path.display()))
                .hint("run `uv lock`, or export a requirements file with the tool that manages it")
        })?;
        draft.pip.packages.extend(listed.iter().filter_map(toml::Value::as_str).map(str::to_owned));
        if get(&["tool", "uv"]).is_some() {
            draft.note(None, "[tool.uv] is left out; run `uv lock` first to keep its indexes and sources");
        }
    }
    for keys in [&["project", "optional-dependencies"][..], &["dependency-groups"]] {
        if let Some(groups) = get(keys).and_then(toml::Value::as_table).filter(|groups| !groups.is_empty()) {
            draft.note(None, format!("[{}] is left out: {}", keys.join("."), text::join(groups.keys(), ", ")));
        }
    }
    if let Some(versions) = get(&["project", "requires-python"]).and_then(toml::Value::as_str) {
        draft.note(None, format!("the base needs Python {versions}"));
    }
    draft.note(None, "the project's own code is left out; add a [[copy]] with `late = true`");
    Ok(())
}

/// `path` is where the lock's own paths start, and `folder` the manifest's.
pub fn read_lock(path: &Path, content: &str, folder: &Path, draft: &mut Draft) -> Result<()> {
    let PyLock { packages } = text::parse_toml(&path.to_string_lossy(), content)?;
    let local = |inner: &str| {
        anyhow::Ok(files::relative_to(folder, &files::folder_of(path).join(inner))?.display().to_string())
    };
    // A lock names the default index like any other, and this machine may use a mirror of it.
    let mut counts = BTreeMap::<_, usize>::new();
    packages
        .iter()
        .filter_map(|package| package.index.as_ref().filter(|index| !index.starts_with("file:")))
        .for_each(|index| *counts.entry(index).or_default() += 1);
    let usual = counts.iter().max_by_key(|(index, count)| (**count, index.trim_end_matches('/').ends_with("/simple")));
    if let Some((_, count)) = usual {
        draft.note(
            None,
            format!("the index of {count} packages is taken for the default one; if it is not, set `index` in [pip]"),
        );
    }
    for package in &packages {
        let name = &package.name;
        let wanted = match package {
            Package { vcs: Some(Origin { url: Some(url), commit_id: Some(commit), subdirectory, .. }), .. } => {
                let inner = subdirectory.as_ref().map(|inner| format!("#subdirectory={inner}"));
                format!("{name} @ git+{url}@{commit}{}", inner.unwrap_or_default())
            }
            Package { directory: Some(Origin { path: Some(inner), .. }), .. } => {
                format!(
                    "{name} @ {}",
                    draft.add_source(name, Source { path: Some(local(inner)?), ..Source::default() })
                )
            }
            Package { archive: Some(Origin { url: Some(url), .. }), .. } => format!("{name} @ {url}"),
            Package { archive: Some(Origin { path: Some(inner), .. }), .. } => format!("{name} @ {}", local(inner)?),
            Package { version: Some(version), vcs: None, .. } => format!("{name}=={version}"),
            _ => {
                draft.note(None, format!("{name} is left out: it has no version or address"));
                continue;
            }
        };
        for address in package.wheels.iter().filter_map(|wheel| wheel.path.as_ref().or(wheel.url.as_ref())) {
            let Ok(Link::Path(wheel)) = address.parse() else { continue };
            let listing = local(&files::folder_of(&wheel).to_string_lossy())?;
            if !draft.pip.find_links.contains(&listing) {
                draft.pip.find_links.push(listing);
            }
        }
        if let Some(index) = package
            .index
            .as_ref()
            .filter(|index| counts.contains_key(index) && usual.is_some_and(|(usual, _)| usual != index))
        {
            draft.pip.bind(index, name.clone());
        }
        match &package.marker {
            Some(marker) if marker.contains("in extras") || marker.contains("in dependency_groups") => {
                draft.note(None, format!("{name} is left out: it is only for {marker}"));
            }
            Some(marker) => draft.pip.packages.push(format!("{wanted} ; {marker}")),
            None => draft.pip.packages.push(wanted),
        }
    }
    Ok(())
}
