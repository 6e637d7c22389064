//! For a lock: runs a step again from its responses alone, to prove what it gives.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::differences::Files;
use super::pause;
use super::proven::ResultOf;
use super::setting::Step;
use crate::documents::manifest::Proof;
use crate::execute::assembly::StepResult;
use crate::graph::Recording;
use crate::inputs::record::{Response, Secrets};
use crate::machine::sandbox::Forbidden;
use crate::platform::store::Store;
use crate::text;

/// A run from the pins alone.
pub struct Replay {
    pub result: StepResult,
    /// Those that it had: the real ones, or stand-ins.
    pub secrets: Secrets,
    pub needs_secrets: bool,
}

/// `first` is what the step gave with these `responses` and its `real` secrets. That is what is pinned, as later steps
/// may have been built on it.
pub fn prove(step: &Step, first: &StepResult, responses: &[Response], real: &Secrets) -> Result<Recording> {
    let store = step.assembly.machine.store;
    tracing::info!("Recorded {} responses, and now runs {} again from those", responses.len(), step.title());
    let second = replay(step, responses, real, |second| Ok(differences(store, first, second)?.is_empty()))?;
    let differing = differences(store, first, &second.result)?;
    if !differing.is_empty() {
        warn_of_kept(step, first, &differing);
    }
    let kept = first.layer.filter(|_| first.layer != second.result.layer);
    conclude(step, Recording { kept, ..Recording::of(responses.to_vec()) }, &Replay { result: first.clone(), ..second })
}

/// With stand-ins for its secrets, if what those give `is_as_before`.
pub fn replay(
    step: &Step,
    responses: &[Response],
    real: &Secrets,
    is_as_before: impl Fn(&StepResult) -> Result<bool>,
) -> Result<Replay> {
    pause::before_running_again(step);
    let has_secrets = !step.run.secrets.is_empty();
    if has_secrets {
        let secrets = step.stand_ins();
        match step.replay(responses, &secrets) {
            Ok(result) if is_as_before(&result)? => return Ok(Replay { result, secrets, needs_secrets: false }),
            // A secret that is too short to search for shows by its stand-in.
            Err(error) if Forbidden::is_refusal(&error) => return Err(error),
            _ => {
                tracing::info!("Without its secrets {} does not give the same files, so builds need them", step.title())
            }
        }
    }
    let result = step.replay(responses, real).context("the recording does not replay")?;
    Ok(Replay { result, secrets: real.clone(), needs_secrets: has_secrets })
}

/// Gives `recording` the proof that it leads to the replay's result, and keeps that result.
pub fn conclude(step: &Step, recording: Recording, replay: &Replay) -> Result<Recording> {
    let inputs = Proof::inputs_of(&step.key, &recording.responses)?;
    let files = Proof::files_of(&inputs, &replay.result.digest()?)?;
    let proof = Proof { inputs, files, needs_secrets: replay.needs_secrets };
    step.assembly.machine.store.keep(&ResultOf::new(step, &proof, &replay.secrets)?, replay.result.clone())?;
    Ok(Recording { proof: Some(proof), ..recording })
}

pub fn warn_of_kept(step: &Step, result: &StepResult, differing: &[String]) {
    let needs = if result.layer.is_some() { "a bundle or the shared cache" } else { "the shared cache" };
    tracing::warn!(
        "two runs of {} differ, so another machine can build this lock only with {needs}. Have it fix or delete: {}",
        step.title(),
        text::some_of(differing, 20)
    );
}

/// For a message about two layers that differ.
pub fn named(paths: &BTreeSet<String>) -> Vec<String> {
    if paths.is_empty() {
        return vec!["the extended attributes of its files".into()];
    }
    paths.iter().map(|path| format!("/{path}")).collect()
}

fn differences(store: &Store, first: &StepResult, second: &StepResult) -> Result<Vec<String>> {
    let mut all = Vec::new();
    if first.layer != second.layer {
        all = named(&Files::of(store, first.layer)?.differing_from(&Files::of(store, second.layer)?));
    }
    let wheels =
        |result: &StepResult| BTreeSet::from_iter(result.wheels.iter().map(|pin| (pin.file.clone(), pin.sha256)));
    let files: BTreeSet<_> =
        wheels(first).symmetric_difference(&wheels(second)).map(|(file, _)| file.clone()).collect();
    all.extend(files);
    all.extend((first.outputs.digest() != second.outputs.digest()).then(|| "its outputs".to_owned()));
    Ok(all)
}
