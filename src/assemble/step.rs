//! Carries out a `[[step]]`, or finds its result in the store.

use anyhow::{Context, Result, bail};

use super::assembly::{Assembly, StepResult};
use super::{step_job, transfers};
use crate::layer::{Layer, list};
use crate::lockfile::{Lock, Step};
use crate::manifest::{Proof, Variable};
use crate::python::Pin;
use crate::record::{self, Mode, Response, Secrets, Tape};
use crate::store::{Digest, Store};
use crate::util::Problem;

pub fn add(assembly: &mut Assembly, lock: &Lock, step: &Step, label: &str) -> Result<()> {
    let store = assembly.machine.store;
    let result = match &step.copy {
        Some(copy) => only(transfers::layer(assembly, copy, false).with_context(|| format!("the step {}", step.name))?),
        None => as_pinned(assembly, lock, step)?,
    };
    // That offers them to the shared cache. They are not fetched for a result that is there without them.
    if store.shares_results() && step.responses.iter().filter_map(Response::blob).all(|blob| store.has(&blob)) {
        record::share(store, &step.responses)?;
    }
    // Many of a Dockerfile's lines change no file.
    let is_empty = |layer| anyhow::Ok(lock.image.is_like_docker() && list(store, layer)?.is_empty());
    if let Some(layer) = result.layer
        && !is_empty(&layer)?
    {
        assembly.push(layer, label)?;
        // It may have added accounts.
        assembly.state.user = assembly.state.user.as_ref().map(|user| assembly.fit_user(&user.wish())).transpose()?;
    }
    assembly.state.results.insert(step.name.clone(), result);
    Ok(())
}

fn only(layer: Layer) -> StepResult {
    StepResult { layer: Some(layer), ..StepResult::default() }
}

/// The step's result, which must be the lock's if that has one for these inputs.
fn as_pinned(assembly: &Assembly, lock: &Lock, step: &Step) -> Result<StepResult> {
    let machine = assembly.machine;
    let inputs = inputs_of(assembly, lock, step)?;
    let proof = step.proof.filter(|proof| proof.inputs == inputs);
    // `--check` compares two builds itself, and names the files.
    let is_bound = machine.reuses_results && !machine.grants.allows_other_digest;
    // Format 2 has no proofs. Such a lock has been refused if the inputs of a kept layer can change.
    let kept = step.kept.filter(|_| machine.reuses_results && (proof.is_some() || step.proof.is_none()));
    match kept {
        Some(layer) if has_kept(machine.store, &layer) => return Ok(only(layer)),
        Some(_) if is_bound => {
            bail!(not_as_pinned(step, "does not repeat, and the layer that was locked for it is not at hand"))
        }
        _ => {}
    }
    let is_pinned = |result: &StepResult| proof.is_none_or(|proof| result.digest().ok() == Some(proof.files));
    let is_usable = |result: &StepResult| {
        machine.reuses_results && is_stored(machine.store, result) && (!is_bound || is_pinned(result))
    };
    let secrets = match secrets_of(assembly, step, proof) {
        Ok(secrets) => secrets,
        Err(missing) => {
            let stored = proof.and_then(|proof| machine.store.recall("step", &proof.files));
            return stored.filter(is_usable).ok_or(missing);
        }
    };
    let key = key_of(assembly, step, &inputs, &secrets)?;
    let found = machine.store.look_up("step", &key, is_usable)?;
    // A proven one has, just now or in `lock`.
    if found.is_some() && proof.is_none() && !step.is_recorded() {
        tracing::info!("The step {} has run before", step.name);
    }
    let result = match found {
        Some(result) => result,
        None => {
            let result = replay(assembly, lock, step, &key, &secrets)?;
            if is_pinned(&result) { machine.store.keep("step", &key, result)? } else { result }
        }
    };
    if is_bound && !is_pinned(&result) {
        let cause = if proof.is_some_and(|proof| proof.needs_secrets) { "its secrets, " } else { "" };
        let what = format!(
            "gave other files than when it was locked, so they depend on {cause}the day, the machine or chance"
        );
        bail!(not_as_pinned(step, &what));
    }
    if let Some(proof) = proof.filter(|proof| proof.needs_secrets && is_pinned(&result)) {
        // For `run` and `verify`, which take no secrets.
        machine.store.remember("step", &proof.files, &result)?;
    }
    Ok(result)
}

fn not_as_pinned(step: &Step, what: &str) -> Problem {
    Problem::failed(format!("the step {} {what}", step.name)).hint(format!(
        "build from a bundle or with the shared cache; pin what it gives now with `mlimg lock --upgrade {}`; \
 or accept another image with --allow-other-digest",
        step.name
    ))
}

fn is_stored(store: &Store, result: &StepResult) -> bool {
    let mut blobs = result.wheels.iter().map(Pin::blob).chain(result.layer.map(|layer| layer.blob));
    result.outputs.is_stored(store) && blobs.all(|blob| store.has(&blob))
}

/// Stand-ins do only where `proof` says that they give the same files.
fn secrets_of(assembly: &Assembly, step: &Step, proof: Option<Proof>) -> Result<Secrets> {
    let is_enough = !assembly.format.records_unnoticed || proof.is_some_and(|proof| !proof.needs_secrets);
    if is_enough { Ok(stand_ins(step)) } else { real_secrets(assembly, step) }
}

pub fn stand_ins(step: &Step) -> Secrets {
    Secrets::stand_ins(step.secrets.iter().map(Variable::as_str))
}

pub fn real_secrets(assembly: &Assembly, step: &Step) -> Result<Secrets> {
    let mut secrets = Secrets::default();
    for name in step.secrets.iter().map(Variable::as_str) {
        let Some(value) = assembly.machine.grants.secret(name) else {
            let problem = Problem::usage(format!("the step {} needs the secret {name}", step.name));
            bail!(
                problem
                    .hint(format!("pass `--secret id={name},src=FILE`; for a manifest, the variable {name} will do"))
            );
        };
        secrets.add(name, value);
    }
    Ok(secrets)
}

/// Looks in the shared cache too, and offers it there. The lock may be anyone's, so no step's result is set by this.
pub fn has_kept(store: &Store, layer: &Layer) -> bool {
    let find = || store.has(&layer.blob).then_some(layer.blob).context("it is not in the store");
    store.memoize("kept", &layer.blob, |blob| *blob == layer.blob && store.has(blob), find).is_ok()
}

/// All that the step reads, apart from its responses.
pub fn inputs_of(assembly: &Assembly, lock: &Lock, step: &Step) -> Result<Digest> {
    let Assembly { format, state, .. } = assembly;
    let trees = step.sources.iter().map(|name| Ok((name, transfers::source_key(assembly, name)?)));
    let mounts = step.mounts.iter().map(|mount| transfers::key(assembly, mount));
    let files = (
        &state.content,
        state.tools[&step.name].key(),
        trees.collect::<Result<Vec<_>>>()?,
        mounts.collect::<Result<Vec<_>>>()?,
    );
    let said = (&step.run, step.cache, &step.wheels, &step.outputs, step.network, &step.secrets, lock.image.rules);
    // A lock holds this hash, so it must outlast changes to mlimg that leave the format alone.
    let format = if format.records_unnoticed { format.number.to_string() } else { format.key() };
    Digest::of_value(&(format, files, step_job::job(assembly, lock, step)?, said))
}

/// That of the step's result in the store.
pub fn key_of(assembly: &Assembly, step: &Step, inputs: &Digest, secrets: &Secrets) -> Result<Digest> {
    if assembly.format.records_unnoticed {
        Digest::of_value(&(assembly.format.key(), inputs, &step.responses, secrets.digest()?))
    } else {
        Digest::of_value(&(inputs, &step.responses))
    }
}

pub fn replay(assembly: &Assembly, lock: &Lock, step: &Step, key: &Digest, secrets: &Secrets) -> Result<StepResult> {
    make_ready(assembly, lock, step)?;
    record::fetch_ahead(assembly.machine, &step.responses).with_context(|| format!("the step {}", step.name))?;
    let tape = Tape::new(assembly.machine, Mode::Replaying, assembly.format, &step.responses, secrets.clone());
    step_job::run(assembly, lock, step, key, &tape, secrets)
}

/// Does for all the steps from `next` on whatever could otherwise fail between two of them.
pub fn make_ready(assembly: &Assembly, lock: &Lock, next: &Step) -> Result<()> {
    let (machine, left) = (assembly.machine, lock.steps.iter().skip_while(|step| step.name != next.name));
    for step in left.clone().filter(|step| step.copy.is_none()) {
        if step.makes_a_layer() {
            machine.sandbox.require_many_ids(&format!("the step {}", step.name))?;
        }
        step_job::overlays(assembly, step)?;
    }
    assembly.fetcher.all(lock.pins().filter(|pin| pin.late))?;
    machine.sandbox.unpack(&assembly.state.tools[&next.name].layers(&assembly.image))?;
    for step in left {
        machine
            .store
            .require_room(step.disk.and_then(|amount| amount.0).unwrap_or(0), &format!("the step {}", step.name))?;
    }
    Ok(())
}
