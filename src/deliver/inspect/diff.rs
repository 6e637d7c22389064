//! How two images differ.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::files::{self, FileChange};
use crate::documents::installed::Contents;
use crate::machine::Machine;
use crate::oci::image::Image;
use crate::oci::layer::Layer;
use crate::report::Change;
use crate::text;

#[derive(Serialize)]
pub struct Difference {
    pub packages: Vec<Change>,
    pub config: Vec<Change>,
    pub files: Vec<FileChange>,
}

pub(super) fn changes(from: &BTreeMap<String, String>, to: &BTreeMap<String, String>) -> Vec<Change> {
    Change::between(from, to, |name| ("", name.clone()))
}

pub fn diff(machine: &Machine, first: &Image, second: &Image) -> Result<Difference> {
    let is_in = |layer: &Layer, image: &Image| image.layers.iter().any(|other| other.diff_id == layer.diff_id);
    let own = |image: &Image, other| Vec::from_iter(image.layers.iter().filter(|layer| !is_in(layer, other)).copied());
    let files = files::compare(machine, &own(first, second), &own(second, first))?;
    // Telling the packages takes a listing of every layer.
    let is_record = |path: &str| {
        path == "/var/lib/dpkg/status" || [".dist-info", ".egg", "/conda-meta/"].iter().any(|sign| path.contains(sign))
    };
    let packages = match files.iter().any(|file| is_record(&file.path)) {
        true => changes(&packages(machine, first)?, &packages(machine, second)?),
        false => Vec::new(),
    };
    let settings = |image: &Image, other| {
        let shared = image.layers.iter().filter(|layer| is_in(layer, other)).map(|layer| layer.diff_id.short());
        image.settings().into_iter().chain([("layer order".into(), text::join(shared, " "))]).collect()
    };
    let config = changes(&settings(first, second), &settings(second, first));
    Ok(Difference { packages, config, files })
}

pub(super) fn packages(machine: &Machine, image: &Image) -> Result<BTreeMap<String, String>> {
    let contents = Contents::of(machine, image)?;
    let mut all: BTreeMap<_, _> =
        contents.debs.into_iter().map(|(name, deb)| (format!("apt {name}"), deb.version)).collect();
    all.extend(
        contents
            .conda
            .into_keys()
            .map(|[name, version, build]| (format!("conda {name}"), format!("{version}-{build}"))),
    );
    for (name, version) in contents.python.into_keys() {
        all.entry(format!("pip {name}")).and_modify(|others| *others += &format!(", {version}")).or_insert(version);
    }
    Ok(all)
}
