//! What a Dockerfile's lines and packages weigh, and what has changed since the image before.

use std::cmp::Reverse;

use anyhow::Result;
use serde::Serialize;

use super::diff::{changes, packages};
use crate::documents::{installed, sizes};
use crate::machine::Machine;
use crate::oci::image::{Image, names};
use crate::oci::layer::Layer;
use crate::platform::store::Digest;
use crate::report::Change;

#[derive(Default, Serialize)]
pub struct Weights {
    pub lines: Vec<LineWeight>,
    /// The largest first.
    pub packages: Vec<PackageWeight>,
}

#[derive(Serialize)]
pub struct LineWeight {
    pub line: usize,
    pub text: String,
    pub unpacked: u64,
}

#[derive(Serialize)]
pub struct PackageWeight {
    pub name: String,
    pub unpacked: u64,
}

impl Weights {
    /// Empty unless this store has built `image` from a Dockerfile.
    pub fn of(machine: &Machine, image: &Image) -> Self {
        let below_the_lock = image.layers.split_last().map_or(&[][..], |(_, below)| below);
        let Some((mut sizes, lines)) = sizes::recall(machine.store, below_the_lock) else { return Self::default() };
        let mut weights = Self::default();
        for sizes::Line { step, number, text } in lines {
            let unpacked = sizes.steps.remove(&step).unwrap_or(0);
            // An instruction with several sources has a step for each.
            match weights.lines.last_mut().filter(|last| last.line == number) {
                Some(last) => last.unpacked += unpacked,
                None => weights.lines.push(LineWeight { line: number, text, unpacked }),
            }
        }
        weights.packages.extend(sizes.packages.into_iter().map(|(name, unpacked)| PackageWeight { name, unpacked }));
        weights.packages.sort_by_key(|package| Reverse(package.unpacked));
        weights
    }
}

#[derive(Serialize)]
pub struct SinceBefore {
    pub digest: Digest,
    /// Of the layers that a node with the earlier image must pull: those from the first that differs on.
    pub layers: usize,
    pub size: u64,
    pub changes: Vec<Change>,
}

impl SinceBefore {
    /// `None` unless the build before, from the same folder, was of the same file, and its image is still there.
    pub fn of(machine: &Machine, digest: Digest, image: &Image) -> Result<Option<Self>> {
        let found = names::before(machine.store, digest)
            .and_then(|before| Some((before, Image::find(machine.store, &before)?)));
        let Some((before, earlier)) = found else { return Ok(None) };
        let name_of = |image| anyhow::Ok(installed::lock_on_top(machine, image)?.map(|embedded| embedded.lock.name()));
        if name_of(&earlier)? != name_of(image)? {
            return Ok(None);
        }
        let is_same = |(own, other): &(&Layer, &Layer)| own.diff_id == other.diff_id;
        let new = &image.layers[image.layers.iter().zip(&earlier.layers).take_while(is_same).count()..];
        let mut all = changes(&packages(machine, &earlier)?, &packages(machine, image)?);
        all.extend(changes(&earlier.settings(), &image.settings()));
        Ok(Some(Self {
            digest: before,
            layers: new.len(),
            size: new.iter().map(|layer| layer.blob.size).sum(),
            changes: all,
        }))
    }

    pub fn summary(&self) -> String {
        let (layers, size) = (self.layers, indicatif::HumanBytes(self.size));
        format!("Since the image before, {}, a node pulls {layers} of the layers, or {size}", self.digest.short())
    }
}
