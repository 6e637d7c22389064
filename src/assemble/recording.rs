//! For `lock`: runs a step with the network, and then again without, to see that it repeats.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::assembly::{Assembly, StepResult};
use super::{step, step_job};
use crate::layer::{Layer, list};
use crate::lockfile::{Lock, Step};
use crate::record::{Response, Tape};
use crate::store::Store;
use crate::util::text;

/// What the lock says of a recorded step.
#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub responses: Vec<Response>,
    pub kept: Option<Layer>,
}

impl Recording {
    fn of(responses: Vec<Response>, result: &StepResult) -> Self {
        Self { responses, kept: result.layer.filter(|_| result.varies) }
    }

    pub fn is_stored(&self, store: &Store) -> bool {
        let bodies = self.responses.iter().filter_map(Response::blob);
        bodies.chain(self.kept.map(|layer| layer.blob)).all(|blob| store.has(&blob))
    }
}

/// The responses that the step has already are used where it asks the same.
pub fn record(
    assembly: &Assembly,
    lock: &Lock,
    step: &Step,
    secrets: &BTreeMap<String, Option<String>>,
) -> Result<Recording> {
    let (machine, inputs) = (assembly.machine, step::inputs_of(assembly, lock, step)?);
    if let Ok(result) = step::result(assembly, lock, step, |_| anyhow::bail!("it has not run with these responses")) {
        return Ok(Recording::of(step.responses.clone(), &result));
    }
    step::make_ready(assembly, lock, step)?;
    let mut tape = Tape::recording(machine, &step.responses, secrets.clone());
    let mut first = step_job::run(assembly, lock, step, &inputs, &tape);
    // An index from before may not list what the step now wants.
    if first.is_err() && tape.may_be_outdated() {
        tracing::warn!("the step {} fails with its earlier responses, so it is recorded anew", step.name);
        tape = Tape::recording(machine, &[], secrets.clone());
        first = step_job::run(assembly, lock, step, &inputs, &tape);
    }
    let (first, recorded) = (first?, Step { responses: tape.responses(), ..step.clone() });
    let result = step::result(assembly, lock, &recorded, |key| {
        if !tape.used_network() {
            return Ok(StepResult { varies: step.kept.is_some(), ..first });
        }
        tracing::info!("Recorded {} responses, and now replays them", recorded.responses.len());
        let second = step::replay(assembly, lock, &recorded, key).context("the recording does not replay")?;
        let differing = differences(machine.store, &first, &second)?;
        if !differing.is_empty() {
            let needs = if second.layer.is_some() { " without a bundle or the shared cache" } else { "" };
            tracing::warn!(
                "two runs of the step {} differ, so{needs} another machine will build another digest. \
                 Have it fix or delete: {}",
                step.name,
                text::some_of(&differing, 20)
            );
        }
        Ok(StepResult { varies: !differing.is_empty(), ..second })
    })?;
    Ok(Recording::of(recorded.responses, &result))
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
