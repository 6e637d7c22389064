//! An image in the making. Each operation takes a copy of the one below it, which shares most of its memory, and adds to that.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize, Serializer};

use super::clock::Clock;
use super::unshipped::{LooseStep, MadeBy, Unshipped};
use crate::documents::manifest::Codec;
use crate::format::Format;
use crate::graph::{EmptyLayer, Recording, Site};
use crate::machine::Machine;
use crate::oci::image::{Image, Platform};
use crate::oci::layer::{Layer, Loose, Tree, list};
use crate::packages::accounts::{self, Accounts, User, Wish};
use crate::packages::python::{self, Fetcher, Pin};
use crate::packages::source::{Files, Sources};
use crate::platform::store::{Blob, Digest, Key, key};
use crate::report::Problem;

key! {
    struct Loosened: "copy" => Layer { layer: Digest }
}

#[derive(Clone)]
pub struct Assembly<'a> {
    pub machine: &'a Machine<'a>,
    pub format: Format,
    pub platform: Platform,
    /// Where local paths start.
    pub folder: &'a Path,
    /// Those that its Python packages may come from.
    pub sources: Arc<Sources>,
    pub fetcher: Arc<Fetcher<'a>>,
    pub listeners: Listeners,
    pub image: Image,
    pub tree: Tree,
    /// `None` in a format whose files all have one time.
    pub clock: Option<Clock>,
    /// How many layers there are up to and including that of `[apt]`.
    pub apt_top: usize,
    /// How many there are up to the last one that may change the interpreter, as wheels and weights do not.
    pub interpreter_top: usize,
    pub most_layers: Option<usize>,
    /// For as long as the layers of its steps are loose.
    pub unshipped: Option<Unshipped>,
    pub state: State,
}

/// Those who publish each of the image's layers as soon as it is finished.
#[derive(Clone, Default)]
pub struct Listeners(pub Vec<Sender<Blob>>);

impl Listeners {
    /// Nobody, if the layers will not be shipped as they are made. zstd layers are made last, from the others.
    pub fn for_gzip(&self, compression: Option<Codec>) -> Self {
        if compression == Some(Codec::Zstd) { Self::default() } else { self.clone() }
    }

    pub fn announce(&self, layer: &Layer) {
        for listener in &self.0 {
            // One that has given up learns of the layer from the manifest.
            listener.send(layer.blob).ok();
        }
    }
}

/// What an image passes on to the operations above it, beside its layers and its config.
#[derive(Clone, Default)]
pub struct State {
    /// The working folder, if neither the base nor `[apt]` has it.
    pub new_workdir: Option<String>,
    pub user: Option<User>,
    /// The lock's `[pip]`, with a wheel for each pin.
    pub packages: Option<Arc<python::Plan>>,
    /// Whether the first wheels took a layer to delete files of the base.
    pub deletes: bool,
    /// Whether the tree lacks layers that nothing above needed.
    pub tree_is_behind: bool,
    /// The steps that have run commands, in order.
    pub steps: Vec<Arc<StepReport>>,
    /// Stands for the image's files in a key, however wheels are shared among layers. Blobs' digests are checked,
    /// where a base can claim any diff IDs.
    pub files: Vec<Digest>,
}

pub struct StepReport {
    pub step: String,
    pub key: Digest,
    pub result: StepResult,
    /// It has a proof only if that is for this very run.
    pub recording: Arc<Recording>,
    /// Whether a server was asked for something that the step's pins lack.
    pub has_new_responses: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StepResult {
    pub layer: Option<Layer>,
    pub wheels: Vec<Pin>,
    pub outputs: Files,
}

impl StepResult {
    pub fn only(layer: Layer) -> Self {
        Self { layer: Some(layer), ..Self::default() }
    }

    /// As a lock pins it.
    pub fn digest(&self) -> Result<Digest> {
        let wheels: Vec<_> = self.wheels.iter().map(|pin| pin.sha256).collect();
        Digest::of_value(&(self.layer.map(|layer| layer.blob.digest), wheels, self.outputs.digest()))
    }

    /// Whether a build may take it in place of running the step.
    pub fn is_usable(&self, machine: &Machine) -> bool {
        let store = machine.store;
        machine.reuses_results
            && self.outputs.is_stored(store)
            && self.wheels.iter().all(|pin| store.has(&pin.blob()))
            && self.layer.is_none_or(|layer| layer.is_at_hand(store))
    }
}

impl Assembly<'_> {
    /// A hash of all that a command in it can see.
    pub fn content(&self) -> Result<Digest> {
        #[derive(Serialize)]
        struct Content<'c> {
            format: Format,
            platform: Platform,
            files: &'c [Digest],
            time: Option<u64>,
            variables: std::collections::BTreeMap<String, String>,
            user: String,
            workdir: String,
            shell: Vec<String>,
            /// What is made on it has then another form. Without that, the keys are those of the releases.
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            is_loose: bool,
        }
        Digest::of_value(&Content {
            format: self.format,
            platform: self.platform,
            files: &self.state.files,
            time: self.clock.map(Clock::time),
            variables: self.image.environment(),
            user: self.image.setting("User"),
            workdir: self.image.setting("WorkingDir"),
            shell: self.image.shell(),
            is_loose: self.unshipped.is_some(),
        })
    }

    pub fn whole_tree(&self) -> Result<Tree> {
        if self.state.tree_is_behind {
            Tree::of(self.machine.store, &self.image.layers, self.machine.workers)
        } else {
            Ok(self.tree.clone())
        }
    }

    pub fn push(&mut self, layer: Layer, label: &str) -> Result<()> {
        // The last layer is still to come.
        if let Some(most) = self.most_layers.filter(|most| self.image.layers.len() + 1 >= *most) {
            let problem = Problem::failed(format!("the image would have more than {most} layers"));
            bail!(problem.hint("Docker stops near 125; join some steps, or use a base with fewer layers"));
        }
        if !layer.is_loose() {
            self.listeners.announce(&layer);
        }
        self.image.push(layer, label);
        self.interpreter_top = self.image.layers.len();
        self.state.files.push(layer.blob.digest);
        if let Some(clock) = &mut self.clock {
            clock.pass(list(self.machine.store, &layer)?.iter().map(|listed| listed.mtime));
        }
        self.tree.add_layers(self.machine.store, &[layer], 1)
    }

    /// For a layer that may change any file.
    pub fn push_of_step(
        &mut self,
        mut layer: Layer,
        site: &Site,
        empty_layer: EmptyLayer,
        made_by: MadeBy,
    ) -> Result<()> {
        let store = self.machine.store;
        if empty_layer == EmptyLayer::Dropped && list(store, &layer)?.is_empty() {
            return Ok(());
        }
        if let Some(unshipped) = &mut self.unshipped {
            // The layer of a step that does not repeat is pinned in its packed form.
            if !layer.is_loose() {
                let loosen = || Loose::read(store, &layer)?.save(store);
                layer = cached_layer(self.machine, self.format, &Loosened { layer: layer.blob.digest }, loosen)?;
            }
            unshipped.steps.push(LooseStep { layer, label: site.label.clone(), made_by });
        }
        self.push(layer, &site.label)?;
        // It may have added accounts.
        self.state.user = self.state.user.as_ref().map(|user| self.fit_user(&user.wish())).transpose()?;
        Ok(())
    }

    /// Like `push`, with the layers read at the same time.
    pub fn push_all(&mut self, layers: Vec<(Layer, String)>) -> Result<()> {
        let first = self.image.layers.len();
        for (layer, label) in layers {
            self.image.push(layer, &label);
            self.state.files.push(layer.blob.digest);
        }
        self.interpreter_top = self.image.layers.len();
        self.tree.add_layers(self.machine.store, &self.image.layers[first..], self.machine.workers)
    }

    /// The account that `wish` comes to among the image's present ones.
    pub fn fit_user(&self, wish: &Wish) -> Result<User> {
        accounts::plan(&Accounts::read(self.machine.store, &self.tree)?, &self.tree, wish)
    }
}

/// A key together with the format that its layer is written in.
struct InFormat<'k, K>(Format, &'k K);

impl<K: Key> Serialize for InFormat<'_, K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.0.key(), self.1).serialize(serializer)
    }
}

impl<K: Key> Key for InFormat<'_, K> {
    const KIND: &'static str = K::KIND;
    type Value = K::Value;
}

/// The layer that was made for the same key in this format, else a new one.
pub fn cached_layer(
    machine: &Machine,
    format: Format,
    key: &impl Key<Value = Layer>,
    make: impl FnOnce() -> Result<Layer>,
) -> Result<Layer> {
    let is_usable = |layer: &Layer| machine.reuses_results && layer.is_at_hand(machine.store);
    machine.store.memoize(&InFormat(format, key), is_usable, make)
}
