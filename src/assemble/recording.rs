//! For `lock`: runs a step with the network, and then again without, to prove what it gives.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::assembly::{Assembly, StepResult};
use super::{step, step_job};
use crate::layer::{Layer, list};
use crate::lockfile::{Lock, Step};
use crate::manifest::Proof;
use crate::record::{self, Mode, Response, Secrets, Tape};
use crate::sandbox::Forbidden;
use crate::store::{Digest, Store};
use crate::util::text;

/// What the lock says of a step that it has run.
#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub responses: Vec<Response>,
    pub kept: Option<Layer>,
    pub proof: Proof,
}

impl Recording {
    pub fn is_stored(&self, store: &Store) -> bool {
        let bodies = self.responses.iter().filter_map(Response::blob);
        bodies.chain(self.kept.map(|layer| layer.blob)).all(|blob| store.has(&blob))
    }
}

/// The pins that the step has already stay if its inputs are the same. Otherwise its responses are used where it asks
/// the same.
pub fn record(assembly: &Assembly, lock: &Lock, step: &Step) -> Result<Recording> {
    let store = assembly.machine.store;
    let inputs = step::inputs_of(assembly, lock, step)?;
    if let Some(proof) = step.proof.filter(|proof| proof.inputs == inputs)
        && step.kept.is_none_or(|layer| step::has_kept(store, &layer))
    {
        return Ok(Recording { responses: step.responses.clone(), kept: step.kept, proof });
    }
    let real = step::real_secrets(assembly, step)?;
    step::make_ready(assembly, lock, step)?;
    let (first, responses) = first_run(assembly, lock, step, &inputs, &real)?;
    let step = &Step { responses, ..step.clone() };

    tracing::info!("Recorded {} responses, and now runs the step again from those", step.responses.len());
    let stand_ins = step::stand_ins(step);
    let replay = |secrets| step::replay(assembly, lock, step, &inputs, secrets);
    let without_secrets = match (!step.secrets.is_empty()).then(|| replay(&stand_ins)) {
        Some(Ok(second)) if differences(store, &first, &second)?.is_empty() => Some(second),
        // A secret that is too short to search for shows by its stand-in.
        Some(Err(error)) if Forbidden::is_refusal(&error) => return Err(error),
        _ => None,
    };
    let needs_secrets = !step.secrets.is_empty() && without_secrets.is_none();
    if needs_secrets {
        tracing::info!("The step {} does not give the same files without its secrets, so builds need them", step.name);
    }
    let second = without_secrets.map_or_else(|| replay(&real).context("the recording does not replay"), Ok)?;

    let differing = differences(store, &first, &second)?;
    if !differing.is_empty() {
        let needs = if second.layer.is_some() { "a bundle or the shared cache" } else { "the shared cache" };
        tracing::warn!(
            "two runs of the step {} differ, so another machine can build this lock only with {needs}. \
             Have it fix or delete: {}",
            step.name,
            text::some_of(&differing, 20)
        );
    }
    let proof = Proof { inputs, files: second.digest()?, needs_secrets };
    let kept = second.layer.filter(|_| !differing.is_empty());
    let key = step::key_of(assembly, step, &inputs, if needs_secrets { &real } else { &stand_ins })?;
    store.keep("step", &key, second)?;
    Ok(Recording { responses: step.responses.clone(), kept, proof })
}

fn first_run(
    assembly: &Assembly,
    lock: &Lock,
    step: &Step,
    inputs: &Digest,
    secrets: &Secrets,
) -> Result<(StepResult, Vec<Response>)> {
    let tape_of = |known| Tape::new(assembly.machine, Mode::Recording, assembly.format, known, secrets.clone());
    let run = |tape: &Tape| {
        step_job::run(assembly, lock, step, inputs, tape, secrets).map(|result| (result, tape.responses()))
    };
    record::share(assembly.machine.store, &step.responses)?;
    let tape = tape_of(&step.responses);
    match run(&tape) {
        // An index from before may not list what the step now wants.
        Err(_) if tape.may_be_outdated() => {
            tracing::warn!("the step {} fails with its earlier responses, so it is recorded anew", step.name);
            run(&tape_of(&[]))
        }
        outcome => outcome,
    }
}

fn differences(store: &Store, first: &StepResult, second: &StepResult) -> Result<Vec<String>> {
    let files = |result: &StepResult| {
        let mut all = BTreeMap::from([("its outputs".to_owned(), result.outputs.digest().to_string())]);
        all.extend(result.wheels.iter().map(|pin| (pin.file.clone(), pin.sha256.to_string())));
        for listed in result.layer.map(|layer| list(store, &layer)).transpose()?.unwrap_or_default() {
            all.insert(format!("/{}", listed.path), format!("{listed:?}"));
        }
        anyhow::Ok(all)
    };
    let (first, second) = (files(first)?, files(second)?);
    let only_second = second.keys().filter(|path| !first.contains_key(*path));
    Ok(first.keys().filter(|path| first.get(*path) != second.get(*path)).chain(only_second).cloned().collect())
}
