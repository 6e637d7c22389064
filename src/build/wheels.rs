//! Layers of wheels: those of `[pip]`, and those that steps build.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use crate::image::Image;
use crate::layer::{Entry, Layer, LayerWriter, Tree};
use crate::machine::Machine;
use crate::python::{self, Installer, Pin, Plan, Settled};
use crate::stage::Stage;
use crate::store::Digest;
use crate::util::{parallel, text};

/// Wheels for which room has been made in an image.
pub struct Batch {
    plan: Plan,
    settled: Settled,
    below: Image,
}

impl Batch {
    /// Takes out of `stage` what the wheels of `plan` replace.
    pub fn make_room(machine: &Machine, stage: &mut Stage, plan: Plan) -> Result<Self> {
        let settled = python::settle(machine, &stage.image, &mut stage.tree, &plan)?;
        let below = stage.image.clone();
        if !settled.deleted.is_empty() {
            stage.image.push(deletions(machine, &stage.tree, &settled.deleted)?, "remove replaced Python packages");
        }
        Ok(Self { plan, settled, below })
    }

    /// Of what it does to the image's files, however those are shared among layers; `None` if nothing.
    pub fn digest(&self) -> Result<Option<Digest>> {
        let wheels: Vec<_> = self.settled.layouts.iter().map(|layout| (layout.wheel, &layout.yielded)).collect();
        let does_something = !wheels.is_empty() || !self.settled.deleted.is_empty();
        does_something
            .then(|| Digest::of_value(&(wheels, &self.settled.deleted, &self.plan.python, self.plan.bytecode)))
            .transpose()
    }

    /// Adds a layer for each group. Reading those into the tree takes time, so it is done only if `is_built_on`.
    pub fn install(&self, machine: &Machine, stage: &mut Stage, groups: &[Vec<&Pin>], is_built_on: bool) -> Result<()> {
        let Settled { deleted, layouts, .. } = &self.settled;
        let mut groups: Vec<_> = groups.iter().enumerate().collect();
        // The largest first, so that no worker is left with one at the end.
        groups.sort_by_key(|(_, pins)| Reverse(pins.iter().map(|pin| pin.size).sum::<u64>()));
        let installer = Installer {
            machine,
            image: &self.below,
            tree: &stage.tree,
            scheme: &self.plan.python,
            bytecode: self.plan.bytecode,
        };
        let layers = parallel::map(machine.workers, &groups, |(position, pins)| {
            let layouts: Vec<_> =
                layouts.iter().filter(|layout| pins.iter().any(|pin| pin.name == layout.name)).collect();
            let names: Vec<_> = pins.iter().map(|pin| format!("{}=={}", pin.name, pin.version)).collect();
            let layer = installer.layer(&layouts, deleted, &text::some_of(&names, 2))?;
            machine.announce(&layer);
            Ok((*position, (layer, names)))
        })?;
        let first = stage.image.layers.len();
        for (layer, names) in BTreeMap::from_iter(layers).into_values() {
            stage.image.push(layer, &format!("pip {}", names.join(" ")));
        }
        if is_built_on {
            stage.tree.add_layers(machine.store, &stage.image.layers[first..], machine.workers)?;
        }
        Ok(())
    }
}

/// A layer of its own, because a file may move from an old package to another new one.
fn deletions(machine: &Machine, tree: &Tree, deleted: &[PathBuf]) -> Result<Layer> {
    let mut entries =
        deleted.iter().map(|path| Entry::whiteout(path)).map(|entry| (entry.path.clone(), entry)).collect();
    tree.add_parents(&mut entries, |folder| folder)?;
    let mut writer = LayerWriter::new(machine.store)?;
    entries.values().try_for_each(|entry| writer.append(entry, std::io::empty()))?;
    writer.finish()
}
