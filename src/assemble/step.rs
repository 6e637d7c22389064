//! Runs a `[[step]]`, or finds its result in the store.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::assembly::{Assembly, StepResult};
use super::script::Script;
use crate::lockfile::{Lock, Step};
use crate::python::sdist::TOOLS;
use crate::sandbox::{Capture, Mount};
use crate::source::{self, Files};
use crate::store::{Blob, Digest};

/// Where a step finds the folder that lasts from one build to the next.
const CACHE: &str = "/dev/.cache";

pub fn add(assembly: &mut Assembly, lock: &Lock, step: &Step, label: &str) -> Result<()> {
    let (Assembly { machine, format, sources, image, state, .. }, store) = (&*assembly, assembly.machine.store);
    let trees = step.sources.iter().map(|name| Ok((name, sources.get(name)?.0.tree))).collect::<Result<Vec<_>>>()?;
    let (tools, said) = (&state.tools[&step.name], (&step.run, &step.workdir, step.cache, &step.wheels, &step.outputs));
    let key = Digest::of_value(&(format.key(), &state.content, tools.key(), tools.job(image, &step.env), trees, said))?;
    let is_usable = |result: &StepResult| {
        let wheels = result.wheels.iter().map(|pin| Blob { digest: pin.sha256, size: pin.size });
        let mut blobs = wheels.chain(result.layer.map(|layer| layer.blob));
        let is_usable = machine.reuses_results && result.outputs.is_stored(store) && blobs.all(|blob| store.has(&blob));
        if is_usable {
            tracing::info!("The step {} has run before", step.name);
        }
        is_usable
    };
    let result = store.memoize("step", &key, is_usable, || {
        make_ready(assembly, lock, step)?;
        run(assembly, lock, step, &key)
    })?;
    if let Some(layer) = result.layer {
        assembly.push(layer, label)?;
        // It may have added accounts.
        assembly.state.user = assembly.state.user.as_ref().map(|user| assembly.fit_user(&user.wish())).transpose()?;
    }
    assembly.state.results.insert(step.name.clone(), result);
    Ok(())
}

/// Does for all the steps from `next` on whatever could otherwise fail between two of them.
fn make_ready(assembly: &Assembly, lock: &Lock, next: &Step) -> Result<()> {
    let (machine, left) = (assembly.machine, lock.steps.iter().skip_while(|step| step.name != next.name));
    for step in left.clone() {
        if step.makes_a_layer() {
            machine.sandbox.require_many_ids(&format!("the step {}", step.name))?;
        }
        overlays(assembly, step)?;
    }
    machine.sandbox.unpack(&assembly.state.tools[&next.name].layers(&assembly.image))?;
    for step in left {
        machine
            .store
            .require_room(step.disk.and_then(|amount| amount.0).unwrap_or(0), &format!("the step {}", step.name))?;
    }
    Ok(())
}

fn overlays(assembly: &Assembly, step: &Step) -> Result<Vec<PathBuf>> {
    let checkout = |name| assembly.sources.get(name)?.1.checkout(assembly.machine.store, &format!("src/{name}"));
    step.sources.iter().map(checkout).collect()
}

fn run(assembly: &Assembly, lock: &Lock, step: &Step, key: &Digest) -> Result<StepResult> {
    let Assembly { machine, format, ref image, .. } = *assembly;
    let (store, tools) = (machine.store, &assembly.state.tools[&step.name]);
    let mut job = tools.job(image, &step.env).with_variables([("MLIMG_JOBS".into(), machine.workers.to_string())]);
    let start = PathBuf::from(step.sources.first().map_or("/".to_owned(), |name| format!("/src/{name}")));
    job.workdir = Some(start.join(step.workdir.as_deref().unwrap_or_default()).to_string_lossy().into_owned());
    (job.overlays, job.timeout) = (overlays(assembly, step)?, step.timeout.map(|timeout| timeout.0));
    let (slug, unused_cache) = (format!("{}-{}", lock.name().replace('/', "-"), step.name), store.temporary_folder()?);
    if step.cache {
        let source = if machine.reuses_results { store.step_cache(&slug)? } else { unused_cache.path().to_owned() };
        job.mounts.push(Mount { source, target: CACHE.into(), writable: true });
        for (name, folder) in [("MLIMG_STEP_CACHE", ""), ("CCACHE_DIR", "/ccache"), ("SCCACHE_DIR", "/sccache")] {
            job.environment.insert(name.into(), format!("{CACHE}{folder}"));
        }
    }
    let skip = step.sources.iter().map(|name| format!("src/{name}").into()).chain([TOOLS[1..].into()]).collect();
    let script = Script {
        title: format!("the step {}", step.name),
        slug: format!("{slug}-{}", key.short()),
        run: step.run.clone(),
        wheels: &step.wheels,
        outputs: &step.outputs,
        capture: step.makes_a_layer().then_some(Capture { everything: false, skip, format }),
        is_shown: true,
        hint: "the next build starts from this step".into(),
        ..Script::default()
    };
    let results = script.run(machine, format, &tools.layers(image), &job)?;
    let collect = || {
        let wheels = results.wheels(machine)?;
        anyhow::ensure!(wheels.is_empty() == step.wheels.is_empty(), "its `wheels` match no .whl file");
        let outputs = match step.outputs.is_empty() {
            true => Files::default(),
            false => source::unpack(store, results.open("outputs.tar")?, "its outputs")?,
        };
        Ok(StepResult { layer: results.layer, wheels, outputs })
    };
    collect().with_context(|| format!("cannot use what the step {} made", step.name))
}
