//! What each layer of an image holds, and what became of the base's packages.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::explain::{SinceBefore, Weights};
use super::waste::{Waste, WasteFinder};
use crate::documents::installed;
use crate::documents::lockfile::Lock;
use crate::machine::Machine;
use crate::oci::image::{Image, names};
use crate::oci::layer::{Listed, Shape, Tree, list};
use crate::platform::store::Digest;
use crate::report::Change;

#[derive(Serialize)]
pub struct Overview {
    pub name: String,
    pub digest: Digest,
    pub platform: String,
    pub size: u64,
    pub unpacked: u64,
    pub layers: Vec<LayerOverview>,
    /// A package that is kept has the same version in `from` and `to`.
    pub base: Vec<Change>,
    pub waste: Vec<Waste>,
    #[serde(flatten)]
    pub weights: Weights,
    pub before: Option<SinceBefore>,
}

#[derive(Serialize)]
pub struct LayerOverview {
    pub digest: Digest,
    pub size: u64,
    pub unpacked: u64,
    pub origin: String,
    pub packages: BTreeSet<String>,
    /// Bytes by Python package's folder, or by a folder near the root.
    pub parts: BTreeMap<String, u64>,
}

impl LayerOverview {
    pub fn summary(&self) -> String {
        let packages: Vec<_> = self.packages.iter().collect();
        match self.origin.strip_prefix("mlimg: ") {
            _ if !packages.is_empty() => crate::text::some_of(&packages, 3),
            own => own.unwrap_or(&self.origin).chars().map(|c| if c.is_control() { ' ' } else { c }).take(70).collect(),
        }
    }
}

impl Overview {
    /// `name` is for an image with no lock.
    pub fn of(machine: &Machine, name: &str, digest: Digest, image: &Image) -> Result<Self> {
        let (tree, mut layers) = (Tree::of(machine.store, &image.layers, machine.workers)?, Vec::new());
        let mut finder = WasteFinder::new(&tree);
        for (position, (layer, origin)) in image.layers.iter().zip(image.origins()).enumerate().rev() {
            let (listing, mut parts) = (list(machine.store, layer)?, BTreeMap::new());
            for listed in &listing {
                if let Shape::File { size: size @ 1.., .. } = listed.shape {
                    *parts.entry(part_of(&listed.path)).or_default() += size;
                }
            }
            layers.push(LayerOverview {
                digest: layer.blob.digest,
                size: layer.blob.size,
                unpacked: parts.values().sum(),
                origin: origin.to_owned(),
                packages: listing.iter().filter_map(package_of).collect(),
                parts,
            });
            finder.add_layer(position + 1, listing);
        }
        layers.reverse();
        let lock = installed::lock_in(machine.store, &tree)?.map(|embedded| embedded.lock);
        let project = names::project_of(machine.store, digest);
        Ok(Self {
            name: project.or(lock.as_ref().map(Lock::name)).unwrap_or(name.to_owned()),
            digest,
            platform: image.platform(),
            size: layers.iter().map(|layer| layer.size).sum(),
            unpacked: layers.iter().map(|layer| layer.unpacked).sum(),
            layers,
            base: lock.as_ref().map(base_changes).unwrap_or_default(),
            waste: finder.finish(),
            weights: Weights::of(machine, image),
            before: SinceBefore::of(machine, digest, image)?,
        })
    }
}

/// What became of a base's package.
pub fn fate(Change { name, from, to, .. }: &Change) -> String {
    let from = from.as_deref().unwrap_or_default();
    match to {
        Some(to) if to == from => format!("{name} {from} is kept"),
        Some(to) => format!("{name} {from} is replaced by {to}"),
        None => format!("{name} {from} is removed"),
    }
}

fn part_of(path: &str) -> String {
    let Some((_, inner)) = path.split_once("-packages/") else {
        let folders = Path::new(path).parent().into_iter().flatten().take(3);
        return Path::new("/").join(folders.collect::<std::path::PathBuf>()).display().to_string();
    };
    // NVIDIA's wheels share one folder.
    inner.split('/').take(if inner.starts_with("nvidia/") { 2 } else { 1 }).collect::<Vec<_>>().join("/")
}

/// The package that this file shows to be installed by its layer.
fn package_of(listed: &Listed) -> Option<String> {
    if let Some(name) = listed.path.strip_prefix("var/lib/dpkg/info/").and_then(|name| name.strip_suffix(".list")) {
        return name.split(':').next().filter(|name| !name.starts_with(".wh.")).map(str::to_owned);
    }
    if let Some((_, record)) = listed.path.split_once("/conda-meta/").filter(|(_, name)| !name.starts_with(".wh.")) {
        return installed::conda_package(record).map(|[name, version, _]| format!("{name} {version}"));
    }
    let (_, inner) = listed.path.split_once("-packages/")?;
    let (name, version) = installed::distribution(inner.split('/').next()?)?;
    Some(format!("{name} {version}").trim_end().to_owned())
}

fn base_changes(lock: &Lock) -> Vec<Change> {
    let mut all = Vec::new();
    let mut add = |name: String, from: &dyn ToString, to: Option<String>| {
        all.push(Change { kind: "", name, from: Some(from.to_string()), to })
    };
    if let Some(plan) = &lock.pip {
        plan.kept.iter().for_each(|(name, version)| add(format!("pip {name}"), version, Some(version.to_string())));
        plan.removed.iter().for_each(|(name, version)| add(format!("pip {name}"), version, None));
        for pin in &plan.packages {
            pin.replaces.iter().for_each(|old| add(format!("pip {}", pin.name), old, Some(pin.version.to_string())));
        }
    }
    if let Some(plan) = &lock.conda {
        for pin in &plan.packages {
            let new = format!("{}-{}", pin.version, pin.build);
            plan.removed
                .get(&pin.name)
                .into_iter()
                .for_each(|old| add(format!("conda {}", pin.name), old, Some(new.clone())));
        }
    }
    if let Some(plan) = &lock.apt {
        plan.removed.iter().for_each(|(name, version)| add(format!("apt {name}"), version, None));
        for deb in &plan.packages {
            deb.replaces.iter().for_each(|old| add(format!("apt {}", deb.name), old, Some(deb.version.clone())));
        }
    }
    all
}
