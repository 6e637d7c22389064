//! Layers of wheels: those of `[pip]`, and those that steps build.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::assembly::Assembly;
use crate::layer::{Entry, Layer, LayerWriter, Tree};
use crate::lockfile::Lock;
use crate::machine::Machine;
use crate::plan::{self, Operation, budget};
use crate::python::{self, Installer, Pin, Plan, Settled};
use crate::store::Digest;
use crate::util::{parallel, text};

/// Installs these of the lock's pins.
pub fn add(assembly: &mut Assembly, lock: &Lock, pins: &[&Pin], is_above_steps: bool) -> Result<()> {
    let is_wanted = |pin: &Pin| pins.iter().any(|wanted| wanted.name == pin.name);
    let mut part = assembly.state.packages.clone().context("the lock has no [pip]")?;
    part.packages.retain(is_wanted);
    part.removed.retain(|_, _| !is_above_steps);
    let settled = python::settle(assembly.machine, &assembly.image, &mut assembly.tree, &part)?;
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
    let (Settled { deleted, layouts, .. }, Assembly { machine, format, image, tree, state, .. }) = (settled, assembly);
    let installer = Installer { machine, format: *format, image, tree, scheme: &plan.python, bytecode: plan.bytecode };
    let mut groups: Vec<_> = groups.iter().enumerate().collect();
    // The largest first, so that no worker is left with one at the end.
    groups.sort_by_key(|(_, pins)| Reverse(pins.iter().map(|pin| pin.size).sum::<u64>()));
    let layers = parallel::map(machine.workers, &groups, |(position, pins)| {
        let layouts: Vec<_> = layouts.iter().filter(|layout| pins.iter().any(|pin| pin.name == layout.name)).collect();
        let names: Vec<_> = pins.iter().map(|pin| format!("{}=={}", pin.name, pin.version)).collect();
        let layer = installer.layer(&layouts, deleted, &text::some_of(&names, 2))?;
        machine.announce(&layer);
        Ok((*position, (layer, plan::wheels_label(pins))))
    })?;
    if !deleted.is_empty() {
        image.push(deletions(machine, tree, deleted)?, plan::REMOVAL);
    }
    let first = image.layers.len();
    BTreeMap::from_iter(layers).values().for_each(|(layer, label)| image.push(*layer, label));
    if !layouts.is_empty() || !deleted.is_empty() {
        let wheels: Vec<_> = layouts.iter().map(|layout| (layout.wheel, &layout.yielded)).collect();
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
