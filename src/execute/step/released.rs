//! A step of format 1 or 2, whose lock has no proof, and which gets only stand-ins for its secrets.

use anyhow::Result;

use super::proven;
use super::setting::Step;
use crate::execute::assembly::StepResult;
use crate::execute::given::Outcome;
use crate::graph::{Recording, Surroundings};
use crate::inputs::record::Response;
use crate::inputs::transfer::Transfer;
use crate::packages::source::Name;
use crate::platform::store::{Digest, Key, key};

key! {
    struct ReleasedResult<'a>: "step" => StepResult { inputs: Digest, responses: &'a [Response] }
}

pub fn result(step: &Step, recording: &Recording) -> Result<StepResult> {
    let machine = step.assembly.machine;
    // Such a lock has been refused if the inputs of a kept layer can change.
    if let Some(result) = proven::kept(step, recording)? {
        return Ok(result);
    }
    let key = ReleasedResult { inputs: inputs_of(step)?, responses: &recording.responses }.hashed()?;
    if let Some(result) = machine.store.look_up(&key, |result| step.takes(result))? {
        if !step.run.is_recorded() {
            tracing::info!("The step {} has run before", step.site.step);
        }
        return Ok(result);
    }
    let result = step.replay(&recording.responses, &step.stand_ins())?;
    step.tell_of_replay(&recording.responses);
    machine.store.keep(&key, result)
}

/// The hash under which release 2 stored the result, which may have taken hours. Its layout is frozen.
fn inputs_of(step: &Step) -> Result<Digest> {
    let run = step.run;
    let mount = |mount: &Transfer| {
        let source = mount.source.as_ref().map(|name| files_of(step, name)).transpose()?;
        Digest::of_value(&(Transfer { source: None, ..mount.clone() }, source))
    };
    let trees = run.sources.iter().map(|name| Ok((name, files_of(step, name)?))).collect::<Result<Vec<_>>>()?;
    let mounts = run.mounts.iter().map(mount).collect::<Result<Vec<_>>>()?;
    let files = (&step.assembly.state.files, step.given.tools().key(), trees, mounts);
    let rules = (run.surroundings == Surroundings::OfImage).then_some("docker");
    let said = (run.program.text(), run.has_cache, &run.wheels, &run.outputs, run.network, &run.secrets, rules);
    Digest::of_value(&(step.assembly.format.key(), files, step.job()?, said))
}

fn files_of(step: &Step, name: &Name) -> Result<Option<Digest>> {
    match step.given.named(name)? {
        Outcome::Source(sources) => Ok(sources.get(name)?.0.tree),
        other => {
            Digest::of_value(&Vec::from_iter(other.image()?.image.layers.iter().map(|layer| layer.blob))).map(Some)
        }
    }
}
