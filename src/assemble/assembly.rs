//! An image in the making: what the operations read and add to.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::clock::Clock;
use super::tool_layers::ToolLayers;
use crate::accounts::{self, Accounts, User, Wish};
use crate::format::Format;
use crate::image::{Image, Platform};
use crate::layer::{Layer, Tree, list};
use crate::lockfile::Lock;
use crate::machine::Machine;
use crate::python::{self, Fetcher, Pin};
use crate::source::{Files, Name, Sources};
use crate::store::Digest;

pub struct Assembly<'a> {
    pub machine: &'a Machine<'a>,
    pub format: Format,
    pub platform: Platform,
    /// The lock's.
    pub folder: &'a Path,
    pub sources: &'a Sources,
    pub fetcher: Fetcher<'a>,
    /// The sources that are images, each with its layers once something has needed them.
    pub stages: BTreeMap<Name, (Lock, OnceLock<Vec<Layer>>)>,
    pub image: Image,
    pub tree: Tree,
    /// `None` in a format whose files all have one time.
    pub clock: Option<Clock>,
    /// How many layers there are up to and including that of `[apt]`.
    pub apt_top: usize,
    /// How many there are up to the last one that may change the interpreter, as wheels and weights do not.
    pub interpreter_top: usize,
    pub state: State,
}

/// What one operation leaves for later ones.
#[derive(Default)]
pub struct State {
    /// How many of the operations have been carried out.
    pub done: usize,
    /// Whether the base or `[apt]` has the image's working folder, which then keeps its owner.
    pub has_workdir: bool,
    pub user: Option<User>,
    /// The lock's `[pip]`, with a wheel for each pin.
    pub packages: Option<python::Plan>,
    /// Whether the first wheels took a layer to delete files of the base.
    pub deletes: bool,
    pub tools: BTreeMap<Name, ToolLayers>,
    pub results: BTreeMap<Name, StepResult>,
    /// Stands for the image's files in a step's key, however wheels are shared among layers. Blobs' digests are
    /// checked, where a base can claim any diff IDs.
    pub content: Vec<Digest>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct StepResult {
    pub layer: Option<Layer>,
    pub wheels: Vec<Pin>,
    pub outputs: Files,
}

impl StepResult {
    /// As a lock pins it.
    pub fn digest(&self) -> Result<Digest> {
        let wheels: Vec<_> = self.wheels.iter().map(|pin| pin.sha256).collect();
        Digest::of_value(&(self.layer.map(|layer| layer.blob.digest), wheels, self.outputs.digest()))
    }
}

impl Assembly<'_> {
    pub fn push(&mut self, layer: Layer, label: &str) -> Result<()> {
        self.machine.announce(&layer);
        self.image.push(layer, label);
        self.interpreter_top = self.image.layers.len();
        self.state.content.push(layer.blob.digest);
        if let Some(clock) = &mut self.clock {
            clock.pass(list(self.machine.store, &layer)?.iter().map(|listed| listed.mtime));
        }
        self.tree.add_layers(self.machine.store, &[layer], 1)
    }

    /// Like `push`, with the layers read at the same time.
    pub fn push_all(&mut self, layers: Vec<(Layer, String)>) -> Result<()> {
        let first = self.image.layers.len();
        for (layer, label) in layers {
            self.image.push(layer, &label);
            self.state.content.push(layer.blob.digest);
        }
        self.interpreter_top = self.image.layers.len();
        self.tree.add_layers(self.machine.store, &self.image.layers[first..], self.machine.workers)
    }

    /// The account that `wish` comes to among the image's present ones.
    pub fn fit_user(&self, wish: &Wish) -> Result<User> {
        accounts::plan(&Accounts::read(self.machine.store, &self.tree)?, &self.tree, wish)
    }
}

/// The layer of this kind that was made from the same `inputs` in this format, else a new one.
pub fn cached_layer(
    machine: &Machine,
    format: Format,
    kind: &str,
    inputs: &impl Serialize,
    make: impl FnOnce() -> Result<Layer>,
) -> Result<Layer> {
    let is_usable = |layer: &Layer| machine.reuses_results && machine.store.has(&layer.blob);
    machine.store.memoize(kind, &(format.key(), inputs), is_usable, make)
}
