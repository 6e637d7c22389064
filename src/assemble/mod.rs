//! Carries out the plan's operations. Each kind has a file, with its own cache key.

mod assembly;
mod base;
mod built_wheels;
mod clock;
mod conda;
mod copy;
mod debs;
mod finish;
mod last_layer;
mod models;
mod prepare;
mod recording;
mod script;
mod source_builds;
mod step;
mod step_job;
mod step_wheels;
mod tool_layers;
mod transfers;
mod wheels;

use std::path::Path;

use anyhow::Result;

use crate::accounts::Replacement;
use crate::image::Image;
use crate::lockfile::Lock;
use crate::machine::Machine;
use crate::plan::{self, Operation};
use crate::source::Sources;
pub use assembly::Assembly;
pub use base::start;
pub use copy::{CopiedFiles, keep_copied};
pub use models::{all_shards, fetch_weights, missing_weights};
pub use recording::{Recording, record};
pub use source_builds::SourceBuilder;
pub use step::{has_kept, inputs_of};
pub use transfers::keep_pack;

/// `folder` is the lock's.
pub fn image(machine: &Machine, lock: &Lock, folder: &Path, user: Option<&Replacement>) -> Result<Image> {
    let sources = Sources::fetch(machine, &lock.sources, folder, lock.format())?;
    let mut assembly = start(machine, lock, folder, &sources)?;
    fetch_weights(machine, lock)?;
    plan::operations(lock).iter().try_for_each(|operation| perform(&mut assembly, lock, operation, user))?;
    Ok(assembly.image)
}

/// The image of a stage. One that only gives files has no need of its own lock.
fn stage(machine: &Machine, lock: &Lock, folder: &Path, is_base: bool) -> Result<Image> {
    let mut lock = lock.clone();
    lock.pin_local_files(folder)?;
    machine.unannounced(|| {
        if is_base || lock.user.is_some() {
            return image(machine, &lock, folder, None);
        }
        let sources = Sources::fetch(machine, &lock.sources, folder, lock.format())?;
        let mut assembly = start(machine, &lock, folder, &sources)?;
        advance(&mut assembly, &lock, |next| matches!(next, Operation::UserAndLock))?;
        Ok(assembly.image)
    })
}

/// For `lock`, which chooses each part against those below it: goes on up to the first operation that `stops`.
pub fn advance(assembly: &mut Assembly, lock: &Lock, stops: impl Fn(&Operation) -> bool) -> Result<()> {
    for operation in plan::operations(lock).iter().skip(assembly.state.done).take_while(|operation| !stops(operation)) {
        perform(assembly, lock, operation, None)?;
        assembly.state.done += 1;
    }
    Ok(())
}

fn perform(assembly: &mut Assembly, lock: &Lock, operation: &Operation, user: Option<&Replacement>) -> Result<()> {
    let label = &operation.label();
    match operation {
        // An assembly starts with it.
        Operation::Base(_) => Ok(()),
        Operation::Apt(plan) => debs::add(assembly, plan, label),
        Operation::Conda(plan) => conda::add(assembly, lock, plan),
        // Each step has its own then, and a step makes the working folder.
        Operation::Variables if lock.image.is_like_docker() => {
            assembly.state.has_workdir = true;
            Ok(())
        }
        Operation::Variables => {
            assembly.image.set_variables(lock.image.env.iter().map(|(name, value)| (name.to_string(), value.clone())));
            assembly.state.has_workdir =
                lock.image.workdir.iter().any(|path| assembly.tree.find(path.as_str()).is_some());
            Ok(())
        }
        Operation::Copy(copy) => copy::add(assembly, copy, label),
        Operation::Prepare => prepare::run(assembly, lock, user),
        Operation::Wheels { pins, is_above_steps } => wheels::add(assembly, lock, pins, *is_above_steps),
        Operation::Step(step) => step::add(assembly, lock, step, label),
        Operation::StepWheels(step) => step_wheels::add(assembly, lock, step),
        Operation::Model(_, pin) => models::add(assembly, lock, pin, label),
        Operation::UserAndLock => last_layer::add(assembly, lock, label),
        Operation::Finish => finish::run(assembly, lock),
    }
}
