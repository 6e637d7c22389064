//! Carries out a `[[step]]`, or finds its result in the store.

use anyhow::{Context, Result};

use super::assembly::{Assembly, StepResult};
use super::{step_job, transfers};
use crate::layer::{Layer, list};
use crate::lockfile::{Lock, Step};
use crate::python::Pin;
use crate::record::{self, Response, Tape};
use crate::store::{Digest, Store};

pub fn add(assembly: &mut Assembly, lock: &Lock, step: &Step, label: &str) -> Result<()> {
    let (machine, store) = (assembly.machine, assembly.machine.store);
    let only = |layer| StepResult { layer: Some(layer), ..StepResult::default() };
    let result = match (&step.copy, step.kept) {
        (Some(copy), _) => {
            only(transfers::layer(assembly, copy, false).with_context(|| format!("the step {}", step.name))?)
        }
        (_, Some(layer)) if machine.reuses_results && has_kept(store, &layer) => only(layer),
        _ => result(assembly, lock, step, |key| replay(assembly, lock, step, key))?,
    };
    if machine.reuses_results && step.kept.is_some_and(|kept| result.layer != Some(kept)) {
        tracing::warn!(
            "the step {} does not repeat, and the layer that was locked for it is not at hand, so this image has \
             another digest. Build from a bundle or with the shared cache to get the locked one",
            step.name
        );
    }
    // That offers them to the shared cache. They are not fetched for a result that is there without them.
    if store.shares_results() && step.responses.iter().filter_map(Response::blob).all(|blob| store.has(&blob)) {
        record::fetch_all(machine, &step.responses)?;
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
    Digest::of_value(&(format.key(), files, step_job::job(assembly, lock, step)?, said))
}

/// The one that the store has for the step's inputs and responses, else a new one from `make`, which gets the key.
pub fn result(
    assembly: &Assembly,
    lock: &Lock,
    step: &Step,
    make: impl FnOnce(&Digest) -> Result<StepResult>,
) -> Result<StepResult> {
    let (machine, store) = (assembly.machine, assembly.machine.store);
    let key = Digest::of_value(&(inputs_of(assembly, lock, step)?, &step.responses))?;
    let is_usable = |result: &StepResult| {
        let wheels = result.wheels.iter().map(Pin::blob);
        let mut blobs = wheels.chain(result.layer.map(|layer| layer.blob));
        let is_usable = machine.reuses_results && result.outputs.is_stored(store) && blobs.all(|blob| store.has(&blob));
        // A recorded one has, just now or in `lock`.
        if is_usable && !step.is_recorded() {
            tracing::info!("The step {} has run before", step.name);
        }
        is_usable
    };
    store.memoize("step", &key, is_usable, || make(&key))
}

pub fn replay(assembly: &Assembly, lock: &Lock, step: &Step, key: &Digest) -> Result<StepResult> {
    make_ready(assembly, lock, step)?;
    if !step.responses.is_empty() {
        record::fetch_all(assembly.machine, &step.responses).with_context(|| format!("the step {}", step.name))?;
    }
    step_job::run(assembly, lock, step, key, &Tape::replaying(assembly.machine, &step.responses))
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
