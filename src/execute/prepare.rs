//! Fetches and builds all that later operations need, so that nothing fails after hours that could fail now.

use std::sync::Arc;

use anyhow::Result;

use super::assembly::Assembly;
use super::built_wheels;
use super::copy::check_copied;
use super::source_builds::SourceBuilder;
use crate::graph::operation::Prepare;

pub fn run(assembly: &mut Assembly, prepare: &Prepare) -> Result<()> {
    let other_user = prepare.other_user.as_ref().map(|wish| assembly.fit_user(wish)).transpose()?;
    assembly.state.user = other_user.or(prepare.user.clone());
    prepare.later_copies.iter().try_for_each(|copy| check_copied(assembly, copy))?;
    let Some(locked) = &prepare.packages else { return Ok(()) };
    // A wheel is fetched only if its layer is missing.
    assembly.fetcher.all(locked.packages.iter().filter(|pin| !pin.is_wheel()))?;
    let builder = SourceBuilder { assembly, scheme: Some(&locked.python), recipes: &prepare.recipes };
    let mut built = locked.clone();
    for pin in &mut built.packages {
        *pin = builder.wheel(pin)?;
    }
    built_wheels::check(assembly, prepare, &built)?;
    assembly.state.packages = Some(Arc::new(built));
    Ok(())
}
