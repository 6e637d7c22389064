//! A step whose result its lock pins. It gives that result, or fails.

use anyhow::{Context, Result, bail};

use super::caches::Lease;
use super::setting::Step;
use super::{preflight, random};
use crate::documents::manifest::Proof;
use crate::execute::assembly::StepResult;
use crate::graph::Recording;
use crate::inputs::record::Secrets;
use crate::oci::layer::{Layer, Loose};
use crate::platform::store::{Blob, Digest, Store, key};
use crate::report::Problem;

key! {
    pub struct ResultOf: "step" => StepResult { format: String, inputs: Digest, secrets: Digest }
}
key! {
    /// For `run` and `verify`, which take no secrets. It is never shared.
    struct ResultWithFiles: "step" => StepResult { files: Digest }
}
key! {
    struct KeptLayer: "kept" => Blob { blob: Blob }
}

impl ResultOf {
    pub fn new(step: &Step, proof: &Proof, secrets: &Secrets) -> Result<Self> {
        Ok(Self { format: step.assembly.format.key(), inputs: proof.inputs, secrets: secrets.digest()? })
    }
}

pub fn result(step: &Step, recording: &Recording, proof: Proof) -> Result<StepResult> {
    let machine = step.assembly.machine;
    if let Some(result) = kept(step, recording)? {
        return Ok(result);
    }
    let is_pinned = |result: &StepResult| {
        result.digest().and_then(|files| Proof::files_of(&proof.inputs, &files)).ok() == Some(proof.files)
    };
    let is_usable = |result: &StepResult| step.takes(result) && (!is_bound(step) || is_pinned(result));
    let secrets = match proof.needs_secrets.then(|| step.real_secrets()) {
        None => step.stand_ins(),
        Some(Ok(real)) => real,
        Some(Err(missing)) => {
            return machine.store.recall(&ResultWithFiles { files: proof.files }).filter(is_usable).ok_or(missing);
        }
    };
    let key = ResultOf::new(step, &proof, &secrets)?;
    let result = match machine.store.look_up(&key, is_usable)? {
        Some(result) => result,
        None => {
            preflight::check(step)?;
            let mut result = replay(step, recording, &secrets)?;
            if !is_pinned(&result) && Lease::empty_all(step)? {
                tracing::info!("With what its caches had, {} gave other files, so it runs without", step.title());
                result = replay(step, recording, &secrets)?;
            }
            step.tell_of_replay(&recording.responses);
            if is_pinned(&result) { machine.store.keep(&key, result)? } else { result }
        }
    };
    if is_bound(step) && !is_pinned(&result) {
        let cause = if proof.needs_secrets { "its secrets, " } else { "" };
        let what = "gave other files than when it was locked, so they depend on";
        bail!(not_as_pinned(step, &format!("{what} {cause}the day, the machine or chance")));
    }
    if proof.needs_secrets && is_pinned(&result) {
        machine.store.remember(&ResultWithFiles { files: proof.files }, &result)?;
    }
    Ok(result)
}

fn replay(step: &Step, recording: &Recording, secrets: &Secrets) -> Result<StepResult> {
    let store = step.assembly.machine.store;
    let mut result = step.replay(&recording.responses, secrets)?;
    if let Some((layer, random)) = result.layer.zip(recording.random) {
        let lost = "the file beside the lock that has what it writes at random is missing";
        let random = Loose::read(store, &random).with_context(|| format!("{}: {lost}", step.title()))?;
        result.layer = Some(random::apply(store, &layer, random)?);
    }
    Ok(result)
}

/// The layer of a step that does not repeat. `None` if the step is to run.
pub fn kept(step: &Step, recording: &Recording) -> Result<Option<StepResult>> {
    let machine = step.assembly.machine;
    match recording.kept.filter(|_| machine.reuses_results) {
        Some(layer) if has_kept(machine.store, &layer) => Ok(Some(StepResult::only(layer))),
        Some(_) if is_bound(step) => {
            bail!(not_as_pinned(step, "does not repeat, and the layer that was locked for it is not at hand"))
        }
        _ => Ok(None),
    }
}

/// Looks in the shared cache too, and offers it there. The lock may be anyone's, so no step's result is set by this.
pub fn has_kept(store: &Store, layer: &Layer) -> bool {
    let find = || store.has(&layer.blob).then_some(layer.blob).context("it is not in the store");
    store.memoize(&KeptLayer { blob: layer.blob }, |blob| *blob == layer.blob && store.has(blob), find).is_ok()
}

/// `--check` compares two builds itself, and names the files.
fn is_bound(step: &Step) -> bool {
    let machine = step.assembly.machine;
    machine.reuses_results && !machine.grants.allows_other_digest
}

fn not_as_pinned(step: &Step, what: &str) -> Problem {
    Problem::failed(format!("{} {what}", step.title())).hint(format!(
        "build from a bundle or with the shared cache; pin what it gives now with `mlimg lock --upgrade {}`; \
         or accept another image with --allow-other-digest",
        step.site.step
    ))
}
