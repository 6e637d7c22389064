//! Where the bytes of a Dockerfile's image come from. Only the store that built it knows: in the image, the number of a
//! line would let a comment change the digest.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::oci::layer::Layer;
use crate::platform::store::{Digest, Store, key};

key! {
    struct SizesOf: "sizes" => Sizes { layers: Vec<Digest> }
}
key! {
    struct LinesOf: "lines" => Vec<Line> { layers: Vec<Digest> }
}

/// The unpacked bytes of the files that are left at the end.
#[derive(Default, Serialize, Deserialize)]
pub struct Sizes {
    /// By their labels.
    pub steps: BTreeMap<String, u64>,
    pub packages: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Line {
    /// The label of its step.
    pub step: String,
    pub number: usize,
    pub text: String,
}

/// Here and below, `layers` lack the last one, which has the image's lock.
fn contents(layers: &[Layer]) -> Vec<Digest> {
    layers.iter().map(|layer| layer.diff_id).collect()
}

pub fn keep_sizes(store: &Store, layers: &[Layer], sizes: &Sizes) -> Result<()> {
    store.remember(&SizesOf { layers: contents(layers) }, sizes)
}

pub fn keep_lines(store: &Store, layers: &[Layer], lines: Vec<Line>) -> Result<()> {
    store.remember(&LinesOf { layers: contents(layers) }, &lines)
}

pub fn recall(store: &Store, layers: &[Layer]) -> Option<(Sizes, Vec<Line>)> {
    store.recall(&SizesOf { layers: contents(layers) }).zip(store.recall(&LinesOf { layers: contents(layers) }))
}
