//! Reading a package's file: a zip with a tar of its description and one of its files, or one tar of both.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Pin;
use crate::oci::layer::{TarEntry, clean_path, each_entry};
use crate::packages::python::Wheel;
use crate::platform::store::Store;
use crate::platform::store::key;

const LARGEST_DESCRIPTION: u64 = 128 << 20;
/// What `info/has_prefix` means where it names none.
const FIRST_PLACEHOLDER: &str = "/opt/anaconda1anaconda2anaconda3";

#[derive(Serialize, Deserialize)]
pub struct File {
    #[serde(rename = "_path")]
    pub path: String,
    #[serde(default)]
    pub path_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix_placeholder: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_in_bytes: Option<u64>,
}

/// What a package says of itself.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub(super) index: Value,
    pub(super) files: Vec<File>,
    /// Each `NAME = MODULE:FUNCTION`.
    pub(super) entry_points: Vec<String>,
}

/// Visits the entries of the `info` or the `pkg` part, each with its plain path.
pub(super) fn visit(
    store: &Store,
    pin: &Pin,
    part: &str,
    mut visit: impl FnMut(&str, &mut TarEntry) -> Result<()>,
) -> Result<()> {
    let named = |entry: &mut TarEntry| {
        let path = clean_path(&entry.path()?)?;
        visit(path.to_str().context("a file's name is not UTF-8")?, entry)
    };
    let file = store.open_blob(&pin.sha256)?;
    if !pin.file.ends_with(".conda") {
        return each_entry(file, named);
    }
    let zip = Wheel::open(store, &pin.sha256)?;
    let member = zip.members.iter().find(|(name, _)| name.starts_with(&format!("{part}-")));
    each_entry(zip.content(member.with_context(|| format!("it has no {part} archive"))?.1)?, named)
}

key! {
    struct ContentsOf: "contents" => Contents { package: crate::platform::store::Digest }
}

impl Contents {
    pub fn of(store: &Store, pin: &Pin) -> Result<Self> {
        store
            .memoize(&ContentsOf { package: pin.sha256 }, |_| true, || Self::read(store, pin))
            .with_context(|| format!("{} is not a valid conda package", pin.file))
    }

    fn read(store: &Store, pin: &Pin) -> Result<Self> {
        let mut texts = BTreeMap::new();
        visit(store, pin, "info", |path, entry| {
            if let Some(name @ ("index.json" | "paths.json" | "link.json" | "files" | "has_prefix")) =
                path.strip_prefix("info/")
            {
                texts.insert(name.to_owned(), std::io::read_to_string(entry.take(LARGEST_DESCRIPTION))?);
            }
            Ok(())
        })?;
        #[derive(Deserialize)]
        struct Paths {
            paths: Vec<File>,
        }
        let text = |name: &str| texts.get(name).map(String::as_str);
        let files = match text("paths.json") {
            Some(json) => serde_json::from_str::<Paths>(json)?.paths,
            None => old_list(text("files").unwrap_or_default(), text("has_prefix").unwrap_or_default()),
        };
        for file in &files {
            let is_safe = |part: &str| !matches!(part, "" | "." | "..") && !part.starts_with(".wh.");
            ensure!(file.path.split('/').all(is_safe), "its file `{}` has a path that cannot be installed", file.path);
        }
        let link: Value = serde_json::from_str(text("link.json").unwrap_or("{}"))?;
        Ok(Self {
            index: serde_json::from_str(text("index.json").context("it has no info/index.json")?)?,
            files,
            entry_points: serde_json::from_value(link["noarch"]["entry_points"].clone()).unwrap_or_default(),
        })
    }

    /// Whether it is for any Python, and so has `site-packages` at its top.
    pub(super) fn is_for_any_python(&self) -> bool {
        self.index["noarch"] == "python"
    }

    pub fn build_number(&self) -> String {
        self.index["build_number"].as_u64().unwrap_or(0).to_string()
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| file.path.as_str())
    }
}

/// From the two files that packages had before `paths.json`.
fn old_list(files: &str, has_prefix: &str) -> Vec<File> {
    let rows: Vec<_> = has_prefix.lines().filter_map(shlex::split).collect();
    let file = |path: &str| {
        let row = rows.iter().find(|row| row.last().is_some_and(|last| last == path));
        let (prefix_placeholder, file_mode) = match row.map(Vec::as_slice) {
            Some([placeholder, mode, _]) => (Some(placeholder.clone()), Some(mode.clone())),
            other => (other.map(|_| FIRST_PLACEHOLDER.to_owned()), None),
        };
        let (path, path_type) = (path.to_owned(), "hardlink".to_owned());
        File { path, path_type, prefix_placeholder, file_mode, sha256: None, size_in_bytes: None }
    };
    files.lines().filter(|line| !line.is_empty()).map(file).collect()
}
