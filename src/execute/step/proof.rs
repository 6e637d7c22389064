//! For a lock: runs a step again from its responses alone, to prove what it gives.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::proven::ResultOf;
use super::setting::Step;
use crate::documents::manifest::Proof;
use crate::execute::assembly::StepResult;
use crate::graph::Recording;
use crate::inputs::record::{Response, Secrets};
use crate::machine::sandbox::Forbidden;
use crate::oci::layer::list;
use crate::platform::store::Store;
use crate::text;

/// `first` is what the step gave with these `responses` and its `real` secrets. That is what is pinned, as later steps
/// may have been built on it.
pub fn prove(step: &Step, first: &StepResult, responses: &[Response], real: &Secrets) -> Result<Recording> {
    let store = step.assembly.machine.store;
    let title = step.title();
    tracing::info!("Recorded {} responses, and now runs {title} again from those", responses.len());
    let stand_ins = step.stand_ins();
    let has_secrets = !step.run.secrets.is_empty();
    let without_secrets = match has_secrets.then(|| step.replay(responses, &stand_ins)) {
        Some(Ok(second)) if differences(store, first, &second)?.is_empty() => Some(second),
        // A secret that is too short to search for shows by its stand-in.
        Some(Err(error)) if Forbidden::is_refusal(&error) => return Err(error),
        _ => None,
    };
    let needs_secrets = has_secrets && without_secrets.is_none();
    if needs_secrets {
        tracing::info!("Without its secrets {title} does not give the same files, so builds need them");
    }
    let second = match without_secrets {
        Some(second) => second,
        None => step.replay(responses, real).context("the recording does not replay")?,
    };

    let differing = differences(store, first, &second)?;
    if !differing.is_empty() {
        let needs = if first.layer.is_some() { "a bundle or the shared cache" } else { "the shared cache" };
        tracing::warn!(
            "two runs of {title} differ, so another machine can build this lock only with {needs}. Have it fix or delete: {}",
            text::some_of(&differing, 20)
        );
    }
    store.keep(&ResultOf::new(step, responses, if needs_secrets { real } else { &stand_ins })?, first.clone())?;
    Ok(Recording {
        responses: responses.to_vec(),
        kept: first.layer.filter(|_| first.layer != second.layer),
        proof: Some(Proof { inputs: step.key, files: first.digest()?, needs_secrets }),
    })
}

fn differences(store: &Store, first: &StepResult, second: &StepResult) -> Result<Vec<String>> {
    if first.digest()? == second.digest()? {
        return Ok(Vec::new());
    }
    let files = |result: &StepResult| {
        let mut all = BTreeMap::from([("its outputs".to_owned(), result.outputs.digest().to_string())]);
        all.extend(result.wheels.iter().map(|pin| (pin.file.clone(), pin.sha256.to_string())));
        for listed in result.layer.map(|layer| list(store, &layer)).transpose()?.unwrap_or_default() {
            all.insert(format!("/{}", listed.path), format!("{listed:?}"));
        }
        anyhow::Ok(all)
    };
    let first = files(first)?;
    let second = files(second)?;
    let only_second = second.keys().filter(|path| !first.contains_key(*path));
    let mut paths: Vec<_> =
        first.keys().filter(|path| first.get(*path) != second.get(*path)).chain(only_second).cloned().collect();
    if paths.is_empty() {
        paths.push("the extended attributes of its files".into());
    }
    Ok(paths)
}
