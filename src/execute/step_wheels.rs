//! Installs the wheels of a step, if they fit the image, which `lock` could not know.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::assembly::Assembly;
use super::{built_wheels, wheels};

use crate::graph::operation::StepWheels;

use crate::packages::python::{self, Inventory, Metadata, Pin, Plan};
use crate::report::Problem;
use crate::text;

pub fn add(assembly: &mut Assembly, step: &StepWheels, name: &str) -> Result<()> {
    let built = assembly.state.steps.last().context("no step has run")?.result.wheels.clone();
    let locked = assembly.state.packages.as_ref().context("the lock has wheels to build but no [pip]")?;
    let own = plan(assembly, locked, step, name, &built)?;
    let settled = python::settle(&assembly.fetcher, &assembly.image, &mut assembly.tree, &own)?;
    wheels::install(assembly, &own, &settled, &[built.iter().collect()], wheels::Above::Steps)
}

/// The plan that installs `wheels` onto the image. `locked` is the lock's, with wheels for all its pins.
fn plan(assembly: &Assembly, locked: &Plan, step: &StepWheels, name: &str, wheels: &[Pin]) -> Result<Plan> {
    let files = || text::join(wheels.iter().map(|pin| &pin.file), ", ");
    if let Some(lost) = step
        .provided
        .iter()
        .find(|stated| !wheels.iter().any(|pin| (&pin.name, &pin.version) == (&stated.name, &stated.version)))
    {
        bail!(
            Problem::failed(format!("the step {name} is to provide {lost}, but built {}", files()))
                .hint("correct its `provides`, which does not rerun it")
        );
    }
    for (position, wheel) in wheels.iter().enumerate() {
        if wheels[..position].iter().any(|other| other.name == wheel.name) {
            bail!(
                Problem::failed(format!("the step {name} built {} twice: {}", wheel.name, files()))
                    .hint("narrow its `wheels`")
            );
        }
        if locked.packages.iter().any(|pin| pin.name == wheel.name) || locked.kept.contains_key(&wheel.name) {
            bail!(
                Problem::failed(format!(
                    "the step {name} built {}, but the lock takes {} from elsewhere",
                    wheel.file, wheel.name
                ))
                .hint(format!("add `provides = [\"{}=={}\"]` to the step", wheel.name, wheel.version))
            );
        }
    }

    let inventory = Inventory::of(assembly.machine, &assembly.image, &locked.python.executable)?;
    let (visible, unknown) = (inventory.visible(), Metadata::default());
    let read = |pin: &Pin| built_wheels::describe(assembly, pin);
    let coming = locked.packages.iter().filter(|pin| pin.late).chain(wheels).map(read).collect::<Result<Vec<_>>>()?;
    let mut finished: BTreeMap<_, _> =
        visible.iter().map(|(name, found)| (name.clone(), (found.version(), &found.metadata))).collect();
    let later = step.still_to_come.iter();
    finished.extend(later.map(|stated| (stated.name.clone(), (stated.version.clone(), &unknown))));
    finished.extend(coming.iter().map(|(name, version, metadata)| (name.clone(), (version.clone(), metadata))));
    let mut unmet = built_wheels::unmet(locked, &finished, &inventory)?;
    finished.retain(|name, _| wheels.iter().all(|pin| pin.name != *name));
    let without = python::unmet(&finished, &inventory.markers);
    unmet.retain(|unmet| {
        // They may ask for an extra of another package.
        let is_new = assembly.format.checks_built_wheels && without.iter().all(|other| other.key() != unmet.key());
        is_new || wheels.iter().any(|pin| pin.name == unmet.package || pin.name == unmet.requirement.name)
    });
    if !unmet.is_empty() {
        let wanted = text::join(unmet.iter().map(|unmet| format!("\"{}\"", unmet.requirement.bare())), ", ");
        let problem = Problem::failed(format!(
            "the image does not fit the wheels of the step {name}:\n{}",
            text::tail(&text::join(&unmet, "\n"), 100)
        ));
        bail!(problem.hint(format!(
            "add `late = [{wanted}]` to [pip], which reruns no step; or waive a requirement with `override`"
        )));
    }
    let placed = |pin: &Pin| Pin { replaces: visible.get(&pin.name).map(|found| found.version()), ..pin.clone() };
    Ok(Plan { packages: wheels.iter().map(placed).collect(), removed: BTreeMap::new(), ..locked.clone() })
}
