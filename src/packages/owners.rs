//! Which package each file of a layer belongs to, by the lists that dpkg, conda and pip have left in that layer.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::python::{PackageName, Version, rows_of_record};
use crate::oci::layer::{Item, Kind, Layer, Loose};
use crate::platform::files;
use crate::platform::store::{Digest, Store, key};

const DPKG_INFO: &str = "var/lib/dpkg/info";
const LARGEST_LIST: u64 = 64 << 20;

key! {
    struct OwnersOf: "owners" => Owners { layer: Digest }
}

/// In the order in which their packages tend to change, the rarest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
pub enum Ecosystem {
    #[display("apt")]
    Apt,
    #[display("conda")]
    Conda,
    #[display("pip")]
    Pip,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub ecosystem: Ecosystem,
    pub name: String,
    /// Empty for a deb, whose list does not say.
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub struct Owners {
    packages: Vec<Owner>,
    /// For each item of the layer, in order, the position of its package.
    of_items: Vec<Option<usize>>,
}

impl Owner {
    pub fn of_wheel(name: &PackageName, version: &Version) -> Self {
        Self { ecosystem: Ecosystem::Pip, name: name.to_string(), version: version.to_string() }
    }

    /// The package whose files `list` names, if it is such a list.
    fn of_list(list: &Path) -> Option<Self> {
        let folder = list.parent()?;
        let name = list.file_name()?.to_str()?;
        if folder == Path::new(DPKG_INFO) {
            let name = name.strip_suffix(".list")?.to_owned();
            return Some(Self { ecosystem: Ecosystem::Apt, name, version: String::new() });
        }
        if folder.ends_with("conda-meta") {
            let (name, version) = name.strip_suffix(".json")?.rsplit_once('-')?.0.rsplit_once('-')?;
            return Some(Self { ecosystem: Ecosystem::Conda, name: name.into(), version: version.into() });
        }
        let info = folder.file_name()?.to_str()?.strip_suffix(".dist-info").filter(|_| name == "RECORD")?;
        let (name, version) = info.split_once('-')?;
        Some(Self::of_wheel(&name.parse().ok()?, &version.parse().ok()?))
    }
}

impl std::fmt::Display for Owner {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sign = if self.version.is_empty() { "" } else { "==" };
        write!(formatter, "{}{sign}{}", self.name, self.version)
    }
}

impl Owners {
    /// `loose` has the files of `layer`.
    pub fn of(store: &Store, layer: &Layer, loose: &Loose) -> Result<Self> {
        let fits = |owners: &Self| owners.of_items.len() == loose.items.len();
        store.memoize(&OwnersOf { layer: layer.blob.digest }, fits, || Self::find(store, loose))
    }

    /// For each item, in order.
    pub fn each(&self) -> impl Iterator<Item = Option<&Owner>> {
        self.of_items.iter().map(|position| self.packages.get((*position)?))
    }

    fn find(store: &Store, loose: &Loose) -> Result<Self> {
        let mut lists =
            Vec::from_iter(loose.items.values().filter_map(|it| Some((Owner::of_list(&it.entry.path)?, it))));
        lists.retain(|(_, list)| (1..LARGEST_LIST).contains(&list.entry.size()));
        // A deb or a conda package may have a RECORD too, and a wheel may have another inside it.
        lists.sort_by_key(|(owner, list)| (owner.ecosystem, list.entry.path.iter().count()));
        let mut claims = HashMap::new();
        for (position, (owner, list)) in lists.iter().enumerate() {
            for path in listed_in(store, loose, owner.ecosystem, list)?.into_iter().chain([list.entry.path.clone()]) {
                if let Some((path, _)) = loose.items.get_key_value(&path) {
                    claims.entry(path.as_path()).or_insert(position);
                }
            }
        }
        let owner = |item: &Item| {
            let path = item.entry.path.as_path();
            let claim = claims.get(path).or_else(|| claims.get(made_from(path)?.as_path()));
            claim.copied().filter(|_| item.entry.kind != Kind::Folder)
        };
        let of_items = loose.items.values().map(owner).collect();
        Ok(Self { packages: lists.into_iter().map(|(owner, _)| owner).collect(), of_items })
    }
}

/// For a file that is in no list, the one whose package it goes with.
fn made_from(path: &Path) -> Option<PathBuf> {
    let folder = path.parent()?;
    if folder == Path::new(DPKG_INFO) {
        return Some(path.with_extension("list"));
    }
    let (module, _) = path.file_name()?.to_str()?.split_once('.')?;
    folder.ends_with("__pycache__").then(|| folder.with_file_name(format!("{module}.py")))
}

fn listed_in(store: &Store, loose: &Loose, ecosystem: Ecosystem, list: &Item) -> Result<Vec<PathBuf>> {
    #[derive(Default, Deserialize)]
    struct CondaRecord {
        files: Vec<String>,
    }
    let mut bytes = Vec::new();
    loose.open(store, list)?.read_to_end(&mut bytes)?;
    let top = list.entry.path.ancestors().nth(2).unwrap_or(Path::new(""));
    let in_top = |path: String| files::plain(&top.join(path));
    Ok(match ecosystem {
        // A deb may have /lib where the image has a link into /usr.
        Ecosystem::Apt => {
            let both = |line: &str| [files::plain(Path::new(line)), PathBuf::from(format!("usr{line}"))];
            String::from_utf8_lossy(&bytes).lines().flat_map(both).collect()
        }
        Ecosystem::Conda => {
            serde_json::from_slice::<CondaRecord>(&bytes).unwrap_or_default().files.into_iter().map(in_top).collect()
        }
        Ecosystem::Pip => rows_of_record(&bytes).map(|(path, _)| in_top(path)).collect(),
    })
}
