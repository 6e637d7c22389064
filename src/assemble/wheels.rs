//! Layers of wheels: those of `[pip]`, and those that steps build.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::assembly::Assembly;
use crate::layer::{Entry, Layer, LayerWriter, Tree};
use crate::lockfile::Lock;
use crate::machine::Machine;
use crate::plan::{self, Operation, budget};
use crate::python::{self, Compiler, Group, Installer, Pin, Plan, Settled};
use crate::store::Digest;
use crate::util::text;

/// Installs these of the lock's pins.
pub fn add(assembly: &mut Assembly, lock: &Lock, pins: &[&Pin], is_above_steps: bool) -> Result<()> {
    let is_wanted = |pin: &Pin| pins.iter().any(|wanted| wanted.name == pin.name);
    let mut part = assembly.state.packages.clone().context("the lock has no [pip]")?;
    part.packages.retain(is_wanted);
    part.removed.retain(|_, _| !is_above_steps);
    let settled = python::settle(&assembly.fetcher, &assembly.image, &mut assembly.tree, &part)?;
    assembly.state.deletes |= !is_above_steps && !settled.deleted.is_empty();
    let mut groups = budget::wheel_layers(lock, assembly.state.deletes)?;
    groups.retain(|group| is_wanted(group[0]));
    // The user's own code may have another version by now.
    let built = |locked: &&Pin| part.packages.iter().find(|pin| pin.name == locked.name);
    let groups: Vec<_> = groups.iter().map(|group| group.iter().filter_map(built).collect()).collect();
    let is_built_on = !is_above_steps && plan::operations(lock).iter().any(Operation::runs_commands);
    install(assembly, &part, &settled, &groups, is_built_on)
}

/// Adds a layer for each group. Reading those into the tree takes time, so it is done only if `is_built_on`.
pub fn install(
    assembly: &mut Assembly,
    plan: &Plan,
    settled: &Settled,
    groups: &[Vec<&Pin>],
    is_built_on: bool,
) -> Result<()> {
    let Assembly { machine, format, fetcher, image, interpreter_top, tree, state, .. } = assembly;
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
    let layers = installer.layers(&Vec::from_iter(to_write), |layer| machine.announce(layer))?;
    if !deleted.is_empty() {
        image.push(deletions(machine, tree, deleted)?, plan::REMOVAL);
    }
    let first = image.layers.len();
    layers.into_iter().zip(groups).for_each(|(layer, pins)| image.push(layer, &plan::wheels_label(pins)));
    if !layouts.is_empty() || !deleted.is_empty() {
        let wheels: Vec<_> = layouts.iter().map(|layout| (layout.wheel.digest, &layout.yielded)).collect();
        state.content.push(Digest::of_value(&(wheels, deleted, &plan.python, plan.bytecode))?);
    }
    if is_built_on { tree.add_layers(machine.store, &image.layers[first..], machine.workers) } else { Ok(()) }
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
