//! `extends`: a manifest merged onto another's keys, before either is read as a manifest.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::oci::image::Location;
use crate::packages::python::Requirement;
use crate::platform::files;
use crate::report::Problem;
use crate::text;

/// The keys with paths, or lists of them. A `*` is any name, and the others are gone through if they are lists of tables.
const PATHS: &str = "base.image base.keyring apt.repository.key conda.file pip.project pip.index pip.find-links \
    pip.requirements pip.wheels pip.constraints pip.packages pip.late pip.override source.*.path source.*.git \
    source.*.patches source.*.image source.*.manifest base.manifest copy.from step.copy.context \
    step.copy.ignore step.mount.context step.mount.ignore";

/// Appending to these, or merging them, would mean nothing.
const REPLACED: [&str; 5] = ["base", "image.entrypoint", "image.cmd", "image.shell", "image.healthcheck"];

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut chain = Vec::new();
    let table = merged(path, &mut chain)?;
    if chain.len() == 1 {
        return Ok(text::parse_toml(&path.to_string_lossy(), &text::read(path)?)?);
    }
    serde_path_to_error::deserialize(Value::Table(table)).map_err(|error| {
        let files = text::join(chain.iter().map(|path| path.display()), ", which extends ");
        let message =
            error.inner().message().replace("unknown field", "unknown key").replace("missing field", "missing key");
        Problem::usage(format!("{files}: `{}`: {message}", error.path())).into()
    })
}

fn merged(path: &Path, chain: &mut Vec<PathBuf>) -> Result<Table> {
    let mut own: Table = text::parse_toml(&path.to_string_lossy(), &text::read(path)?)?;
    if chain.iter().any(|other| other.canonicalize().ok() == path.canonicalize().ok()) {
        bail!(Problem::usage(format!("{} extends itself", path.display())));
    }
    chain.push(path.to_owned());
    let Some(Value::String(other)) = own.get("extends").cloned() else { return Ok(own) };
    own.remove("extends");
    let other = PathBuf::from(other.replace('\\', "/"));
    let mut shared = merged(&files::folder_of(path).join(&other), chain)?;
    for key in PATHS.split_whitespace() {
        let folder = other.parent().filter(|folder| *folder != Path::new(""));
        folder.into_iter().for_each(|folder| move_paths(&mut shared, key, key, folder));
    }
    merge(&mut shared, own, "");
    Ok(shared)
}

fn merge(shared: &mut Table, own: Table, parent: &str) {
    for (key, value) in own {
        let path = format!("{parent}{key}");
        match (shared.get_mut(&key).filter(|_| !REPLACED.contains(&path.as_str())), value) {
            (Some(Value::Table(old)), Value::Table(new)) => merge(old, new, &format!("{path}.")),
            (Some(Value::Array(old)), Value::Array(new)) => old.extend(new),
            (_, value) => drop(shared.insert(key, value)),
        }
    }
}

/// Makes the paths at `rest` start at `folder`.
fn move_paths(table: &mut Table, key: &str, rest: &str, folder: &Path) {
    let (first, rest) = rest.split_once('.').unwrap_or((rest, ""));
    for (_, value) in table.iter_mut().filter(|(name, _)| first == "*" || *name == first) {
        let items = if let Value::Array(items) = value { &mut items[..] } else { std::slice::from_mut(value) };
        for item in items {
            match item {
                Value::Table(inner) => move_paths(inner, key, rest, folder),
                Value::String(text) if rest.is_empty() => *text = moved(key, text, folder).unwrap_or(text.clone()),
                _ => {}
            }
        }
    }
}

/// `None` if it is no local path.
fn moved(key: &str, text: &str, folder: &Path) -> Option<String> {
    let is_requirement = |it: &Requirement| key != "pip.constraints" || !it.versions.is_empty() || it.link.is_some();
    let requirement = text.parse().ok().filter(is_requirement);
    match (key, requirement) {
        ("base.image" | "source.*.image", _) => {
            let Location::File(form) = text.parse().ok()? else { return None };
            Some(form.at(folder.join(form.path())).to_string())
        }
        ("pip.packages" | "pip.late" | "pip.override" | "pip.constraints", Some(requirement)) => {
            requirement.local_path().map(|_| requirement.within(&Path::new(".").join(folder)).to_string())
        }
        _ if text.split('/').next()?.contains(':') => None,
        _ => Some(folder.join(text.replace('\\', "/")).to_str()?.to_owned()),
    }
}
