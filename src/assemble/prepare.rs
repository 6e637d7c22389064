//! Fetches and builds all that later operations need, so that nothing fails after hours that could fail now.

use anyhow::Result;

use super::assembly::Assembly;
use super::built_wheels;
use super::copy::CopiedFiles;
use super::source_builds::SourceBuilder;
use super::transfers::stage_layers;
use crate::accounts::Replacement;
use crate::lockfile::Lock;
use crate::plan::budget;

use crate::source::Place;

pub fn run(assembly: &mut Assembly, lock: &Lock, replacement: Option<&Replacement>) -> Result<()> {
    let replaced = replacement.map(|replacement| assembly.fit_user(&replacement.wish(lock.user.as_ref())));
    assembly.state.user = replaced.transpose()?.or(lock.user.clone());
    budget::wheel_layers(lock, false)?;
    lock.stages.keys().try_for_each(|name| stage_layers(assembly, name).map(drop))?;
    for copy in &lock.copies {
        if copy.late && !lock.steps.is_empty() && !matches!(copy.from, Some(Place::Step(..))) {
            CopiedFiles::gather(assembly, copy)?;
        }
    }
    // A wheel is fetched only if its layer is missing.
    assembly.fetcher.all(lock.pins().filter(|pin| !pin.is_wheel()))?;
    let builder =
        SourceBuilder { assembly, scheme: lock.pip.as_ref().map(|plan| &plan.python), recipes: &lock.recipes };
    let tools = lock.steps.iter().map(|step| Ok((step.name.clone(), builder.tools(step.apt.as_ref(), &step.pip)?)));
    let (tools, mut packages) = (tools.collect::<Result<_>>()?, lock.pip.clone());
    for pin in packages.iter_mut().flat_map(|plan| &mut plan.packages) {
        *pin = builder.wheel(pin)?;
    }
    packages.iter().try_for_each(|built| built_wheels::check(assembly, lock, built))?;
    (assembly.state.tools, assembly.state.packages) = (tools, packages);
    Ok(())
}
