//! Layers of wheels: those of `[pip]`, and those that steps build.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::assembly::Assembly;
use crate::documents::order;
use crate::graph::operation::{PlaceOfWheels, Wheels};
use crate::machine::Machine;
use crate::oci::layer::{Entry, Layer, LayerWriter, Tree};
use crate::packages::python::{self, Compiler, Group, Installer, Pin, Plan, Settled};
use crate::platform::store::Digest;
use crate::text;

/// What follows some wheels. Reading their layers into the tree takes time, so it is done only for steps.
#[derive(Clone, Copy, PartialEq)]
pub enum Above {
    Steps,
    NoCommands,
}

pub fn add(assembly: &mut Assembly, wheels: &Wheels) -> Result<()> {
    let is_first = wheels.place != PlaceOfWheels::AboveSteps;
    let mut part = assembly.state.packages.as_deref().context("the lock has no [pip]")?.clone();
    part.packages.retain(|pin| wheels.layers.iter().any(|names| names.contains(&pin.name)));
    part.removed.retain(|_, _| is_first);
    let settled = python::settle(&assembly.fetcher, &assembly.image, &mut assembly.tree, &part)?;
    assembly.state.deletes |= is_first && !settled.deleted.is_empty();
    let layers = if assembly.state.deletes { wheels.layers_after_removal.clone()? } else { wheels.layers.clone() };
    let built = |name: &python::PackageName| part.packages.iter().find(|pin| pin.name == *name);
    let groups: Vec<_> = layers.iter().map(|names| names.iter().filter_map(built).collect()).collect();
    let above = if wheels.place == PlaceOfWheels::BelowSteps { Above::Steps } else { Above::NoCommands };
    install(assembly, &part, &settled, &groups, above)
}

/// Adds a layer for each group.
pub fn install(
    assembly: &mut Assembly,
    plan: &Plan,
    settled: &Settled,
    groups: &[Vec<&Pin>],
    above: Above,
) -> Result<()> {
    let Assembly { machine, format, fetcher, image, interpreter_top, tree, state, listeners, .. } = assembly;
    let Settled { deleted, layouts, .. } = settled;
    let compiles = plan.bytecode && layouts.iter().any(|layout| layout.sources().next().is_some());
    let compiler =
        compiles.then(|| Compiler::new(machine, *format, image, tree, *interpreter_top, &plan.python)).transpose()?;
    let by_name: BTreeMap<_, _> = layouts.iter().map(|layout| (&layout.name, layout)).collect();
    let to_write = groups.iter().map(|pins| Group {
        label: text::some_of(&Vec::from_iter(pins.iter().map(|pin| format!("{}=={}", pin.name, pin.version))), 2),
        wheels: pins.iter().filter_map(|pin| Some((*pin, *by_name.get(&pin.name)?))).collect(),
    });
    let installer = Installer { fetcher, format: *format, tree, scheme: &plan.python, compiler };
    let layers = installer.layers(&Vec::from_iter(to_write), |layer| listeners.announce(layer))?;
    if !deleted.is_empty() {
        image.push(deletions(machine, tree, deleted)?, order::REMOVAL);
    }
    let first = image.layers.len();
    layers.into_iter().zip(groups).for_each(|(layer, pins)| image.push(layer, &order::wheels_label(pins)));
    if !layouts.is_empty() || !deleted.is_empty() {
        let wheels: Vec<_> = layouts.iter().map(|layout| (layout.wheel.digest, &layout.yielded)).collect();
        state.files.push(Digest::of_value(&(wheels, deleted, &plan.python, plan.bytecode))?);
    }
    state.tree_is_behind = true;
    if above == Above::Steps { tree.add_layers(machine.store, &image.layers[first..], machine.workers) } else { Ok(()) }
}

/// A layer of its own, because a file may move from an old package to another new one.
pub fn deletions(machine: &Machine, tree: &Tree, deleted: &[PathBuf]) -> Result<Layer> {
    let mut entries =
        deleted.iter().map(|path| Entry::whiteout(path)).map(|entry| (entry.path.clone(), entry)).collect();
    tree.add_parents(&mut entries, |folder| folder)?;
    let mut writer = LayerWriter::new(machine.store)?;
    entries.values().try_for_each(|entry| writer.append(entry, std::io::empty()))?;
    writer.finish()
}
