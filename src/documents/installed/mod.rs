//! What an image holds, read from its layers' listings and its own lock. Nothing is run.

mod apk;
mod rpm;

use std::collections::BTreeMap;

use anyhow::Result;

use crate::documents::lockfile::{EMBEDDED, Embedded, Lock};
use crate::documents::order::{self, Part};
use crate::machine::Machine;
use crate::oci::image::Image;
use crate::oci::layer::Tree;
use crate::packages::apt;
use crate::packages::python::PackageName;
use crate::platform::store::Store;

/// One of rpm's or apk's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SystemPackage {
    /// `rpm` or `apk`.
    pub kind: &'static str,
    pub name: String,
    pub version: String,
    pub epoch: String,
    pub architecture: String,
    /// The file of an RPM's source, or the name of an apk's.
    pub source: String,
    pub licence: Option<String>,
}

pub struct Contents {
    pub lock: Option<Lock>,
    /// Whether the lock names all that went into the image. A newer mlimg's may not, nor that of a base.
    pub lock_is_complete: bool,
    /// The `ID` and `VERSION_ID` of os-release.
    pub system: Option<(String, String)>,
    pub debs: BTreeMap<String, apt::Installed>,
    pub other_packages: Vec<SystemPackage>,
    /// Each Python distribution's name and version, with the folder that has it.
    pub python: BTreeMap<(PackageName, String), String>,
    /// Each conda package's name, version and build, with the prefix that has it.
    pub conda: BTreeMap<[String; 3], String>,
    /// What the packages state, by their kind (`deb`, `pypi` or `conda`), name and version.
    pub licences: BTreeMap<(&'static str, String, String), Vec<String>>,
}

impl Contents {
    pub fn of(machine: &Machine, image: &Image) -> Result<Self> {
        let (store, on_top) = (machine.store, lock_on_top(machine, image)?);
        let own = on_top.as_ref().filter(|embedded| embedded.unknown.is_empty()).map(|embedded| &embedded.lock);
        // Unless a later command may have changed them, the lock says what the layers of its wheels hold.
        let mut parts = own.map(order::parts).unwrap_or_default();
        parts.drain(..parts.iter().rposition(Part::runs_commands).unwrap_or(0));
        let tree = tree_without(machine, image, own, &parts)?;
        let mut python = distributions(&tree);
        let mut licences = licences(&tree);
        if let Some(plan) = own.and_then(|lock| lock.pip.as_ref()) {
            let pins = parts.iter().flat_map(Part::pins);
            licences.extend(
                pins.clone().map(|pin| (("pypi", pin.name.to_string(), pin.version.to_string()), pin.license.clone())),
            );
            python.extend(pins.map(|pin| ((pin.name.clone(), pin.version.to_string()), plan.python.purelib.clone())));
        }
        let release = tree.read_text(store, "etc/os-release")?.unwrap_or_default();
        let field = |key| Some(release.lines().find_map(|line| line.strip_prefix(key))?.trim_matches('"').to_owned());
        let debs = debs(store, &tree, image.platform().rsplit('/').next().unwrap_or_default())?;
        for (name, deb) in &debs {
            let name = name.split(':').next().unwrap_or_default();
            let stated = tree.licences(&format!("usr/share/doc/{name}/copyright"));
            licences.insert(("deb", name.to_owned(), deb.version.clone()), stated);
        }
        let mut other_packages = rpm::packages(store, &image.layers, &tree)?;
        other_packages.extend(apk::packages(store, &tree)?);
        other_packages.sort();
        Ok(Self {
            other_packages,
            licences,
            lock_is_complete: own.is_some(),
            system: field("ID=").map(|id| (id, field("VERSION_ID=").unwrap_or_default())),
            debs,
            python,
            conda: conda_packages(&tree),
            lock: on_top.map_or_else(|| lock_in(store, &tree), |own| Ok(Some(own)))?.map(|embedded| embedded.lock),
        })
    }
}

/// The files of `image`, which was built from `lock`, less the wheels of `parts`. Those are most of the reading.
pub fn tree_without(machine: &Machine, image: &Image, lock: Option<&Lock>, parts: &[Part]) -> Result<Tree> {
    let (base, origins) = (lock.map_or(usize::MAX, |lock| lock.base.layers), image.origins());
    let is_read = |position: &usize| {
        let label = origins[*position].strip_prefix("mlimg: ").filter(|_| *position >= base);
        label.and_then(|label| order::installer_of(parts, label)).is_none()
    };
    let layers: Vec<_> = (0..image.layers.len()).filter(is_read).map(|position| image.layers[position]).collect();
    Tree::of(machine.store, &layers, machine.workers)
}

pub fn debs(store: &Store, tree: &Tree, architecture: &str) -> Result<BTreeMap<String, apt::Installed>> {
    apt::installed(&tree.read_text(store, "var/lib/dpkg/status")?.unwrap_or_default(), architecture)
}

/// The lock that an image carries, if mlimg built it or its base.
pub fn lock_in(store: &Store, tree: &Tree) -> Result<Option<Embedded>> {
    tree.read_text(store, EMBEDDED)?.map(|text| Embedded::parse(&text)).transpose()
}

pub fn last_layer(machine: &Machine, image: &Image) -> Result<Tree> {
    Tree::of(machine.store, &image.layers[image.layers.len().saturating_sub(1)..], 1)
}

pub fn lock_on_top(machine: &Machine, image: &Image) -> Result<Option<Embedded>> {
    lock_in(machine.store, &last_layer(machine, image)?)
}

/// The name, version and build, from the name of a record in `conda-meta`.
pub fn conda_package(record: &str) -> Option<[String; 3]> {
    let mut parts = record.strip_suffix(".json")?.rsplitn(3, '-').map(str::to_owned);
    let (build, version) = (parts.next()?, parts.next()?);
    Some([parts.next()?, version, build])
}

fn conda_packages(tree: &Tree) -> BTreeMap<[String; 3], String> {
    named_in(tree, "/conda-meta", conda_package)
}

/// From the name of its metadata. The version is empty where that does not have it.
pub fn distribution(metadata: &str) -> Option<(PackageName, String)> {
    let mut parts =
        [".dist-info", ".egg-info", ".egg"].iter().find_map(|ending| metadata.strip_suffix(ending))?.split('-');
    Some((parts.next()?.parse().ok()?, parts.next().unwrap_or_default().to_owned()))
}

pub fn distributions(tree: &Tree) -> BTreeMap<(PackageName, String), String> {
    named_in(tree, "-packages", distribution)
}

fn licences(tree: &Tree) -> BTreeMap<(&'static str, String, String), Vec<String>> {
    let python = named_in(tree, "-packages", |name| Some((distribution(name)?, name.to_owned())));
    let python = python.into_iter().map(|(((name, version), metadata), site)| {
        let files = ["/METADATA", "/PKG-INFO", "/EGG-INFO/PKG-INFO", ""].into_iter();
        let stated = files.flat_map(|file| tree.licences(&format!("{site}/{metadata}{file}")));
        (("pypi", name.to_string(), version), stated.collect())
    });
    let conda = conda_packages(tree).into_iter().map(|([name, version, build], folder)| {
        let stated = tree.licences(&format!("{folder}/{name}-{version}-{build}.json"));
        (("conda", name, version), stated)
    });
    python.chain(conda).collect()
}

/// What `parse` makes of the names in the folders with this `ending`, each with its folder.
fn named_in<T: Ord>(tree: &Tree, ending: &str, parse: fn(&str) -> Option<T>) -> BTreeMap<T, String> {
    let (mut found, mut todo) = (BTreeMap::new(), Vec::from_iter(tree.get("").map(|root| (String::new(), root))));
    while let Some((folder, node)) = todo.pop() {
        for (name, child) in &node.children {
            match folder.ends_with(ending).then(|| parse(name)).flatten() {
                Some(package) => drop(found.insert(package, folder.clone())),
                None if !child.children.is_empty() => todo.push((format!("{folder}/{name}"), child)),
                None => {}
            }
        }
    }
    found
}
