//! Whether a project's own lock fits, and what it holds back.

use anyhow::{Result, bail};

use super::catalog::Catalog;
use crate::frontend::resolve::Upgrade;
use crate::packages::python::project::Followed;
use crate::packages::python::{Inventory, Pin, Requirement};
use crate::platform::parallel;
use crate::platform::store::PARALLEL_TRANSFERS;
use crate::report::Problem;
use crate::text;

pub fn require_environment(project: &Followed, inventory: &Inventory) -> Result<()> {
    let Some(lock) = project.lock.as_ref().filter(|_| !project.environments.is_empty()) else { return Ok(()) };
    for marker in &project.environments {
        let mut probe: Requirement = "any".parse()?;
        probe.restrict(marker)?;
        if probe.applies(&inventory.markers, &[]) {
            return Ok(());
        }
    }
    let machines = text::join(&project.environments, " or ");
    bail!(
        Problem::failed(format!("{} is for machines with {machines}, which the image is not", lock.display()))
            .hint("write it anew for Linux and the image's Python")
    )
}

/// Refuses a lock that lacks something that the project requires, which would float unseen.
pub fn require_complete(catalog: &Catalog, packages: &[Pin]) -> Result<()> {
    let (inputs, project) = (catalog.inputs, &catalog.inputs.project);
    let lines = inputs.requirements.wanted.iter().chain(&inputs.requirements.constraints);
    let own: Vec<_> = lines.filter(|line| line.origin == "the project" && line.requirement.project.is_some()).collect();
    let is_project = |by: &String| by == "the project" || own.iter().any(|line| line.requirement.name.as_ref() == by);
    let is_unlocked = |pin: &&Pin| {
        let is_from_an_index = pin.source.is_none() && pin.path.is_none() && pin.url.is_none();
        is_from_an_index
            && pin.required_by.iter().any(is_project)
            && catalog.describe_locked(&pin.name).is_none()
            && catalog.overrides.iter().all(|line| line.requirement.name != pin.name)
    };
    let unlocked: Vec<_> = packages.iter().filter(is_unlocked).map(|pin| &pin.name).collect();
    match &project.lock {
        Some(lock) if !unlocked.is_empty() => bail!(
            Problem::failed(format!(
                "the project requires {}, which {} lacks",
                text::some_of(&unlocked, 5),
                lock.display()
            ))
            .hint(project.how_to_lock(""))
        ),
        _ => Ok(()),
    }
}

pub fn say_what_is_held_back(catalog: &Catalog, packages: &[Pin], upgrade: &Upgrade) -> Result<()> {
    let freed: Vec<_> = packages.iter().map(|pin| &pin.name).filter(|name| upgrade.frees(name.as_ref())).collect();
    for (name, newest) in freed.iter().zip(parallel::map(PARALLEL_TRANSFERS, &freed, |name| catalog.held_back(name))?) {
        if let Some((held, newest)) = catalog.describe_locked(name).zip(newest) {
            let advice = catalog.inputs.project.how_to_lock(name.as_ref());
            tracing::warn!("{held}, which holds it back from {newest}; {advice}");
        }
    }
    Ok(())
}
