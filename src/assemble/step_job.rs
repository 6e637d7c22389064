//! One run of a step's commands: what they see, who runs them, and what is kept.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::assembly::{Assembly, StepResult};
use super::clock::Clock;
use super::script::Script;
use super::transfers;
use crate::accounts::Accounts;
use crate::format::{CACHES_OF_ANY_USER, EPOCH};
use crate::lockfile::{Lock, Step};
use crate::manifest::base_values::shell_of;
use crate::python::sdist::TOOLS;
use crate::record::{self, Access, Mode, Secrets, Tape, stand_in};
use crate::sandbox::{Caches, Capture, Forbidden, Job, Mount};
use crate::source::{self, Files};
use crate::store::Digest;
use crate::transfer::Transfer;
use crate::util::{Problem, files};

/// Where a step finds the folder that lasts from one build to the next.
const CACHE: &str = "/dev/.cache";
/// Under Docker's rules, a step gets only these of a build's fixed variables, and only where it has none of the name.
const REPEATABLE: [&str; 3] = ["PERL_HASH_SEED", "PYTHONHASHSEED", "SOURCE_DATE_EPOCH"];

/// With nothing of this machine in it, so that it can be part of a key.
pub fn job(assembly: &Assembly, lock: &Lock, step: &Step) -> Result<Job> {
    let (image, is_like_docker) = (&assembly.image, lock.image.is_like_docker());
    let mut job =
        assembly.state.tools[&step.name].job(image, &step.env, |name| !is_like_docker || REPEATABLE.contains(&name));
    let stated = |name: &str| step.env.keys().any(|own| own.as_str() == name);
    if is_like_docker {
        job.environment
            .extend(image.environment().into_iter().filter(|(name, _)| REPEATABLE.contains(&&**name) && !stated(name)));
    }
    if let Some(user) = step.user.clone().or_else(|| is_like_docker.then(|| image.setting("User"))) {
        let user = Accounts::read(assembly.machine.store, &assembly.tree)?.identity(&user);
        let user = user.with_context(|| format!("the step {} cannot run as its user", step.name))?;
        if !(stated("HOME") || is_like_docker && job.environment.contains_key("HOME")) {
            job.environment.insert("HOME".into(), user.home.clone());
        }
        job.user = Some(user);
    }
    if assembly.format.orders_times {
        // With SOURCE_DATE_EPOCH set, uv would compile every package of the environment again.
        job.environment.entry("PYC_INVALIDATION_MODE".into()).or_insert("TIMESTAMP".into());
    }
    for name in &step.secrets {
        let text = stand_in(name.as_str());
        if !step.env.values().chain(step.mounts.iter().flat_map(|mount| &mount.text)).any(|value| value.contains(&text))
        {
            job.environment.insert(name.to_string(), text);
        }
    }
    let start = match step.sources.first() {
        Some(name) => format!("/src/{name}"),
        None if is_like_docker => image.setting("WorkingDir"),
        None => String::new(),
    };
    job.workdir =
        Some(Path::new("/").join(start).join(step.workdir.as_deref().unwrap_or_default()).display().to_string());
    let shell = || step.shell.clone().unwrap_or_else(|| shell_of(image)).into_iter().chain(step.run.clone()).collect();
    job.command = if lock.uses_bash(step) { Vec::new() } else { step.command.clone().unwrap_or_else(shell) };
    Ok(job)
}

/// The checkouts of those of its sources that are no images.
pub fn overlays(assembly: &Assembly, step: &Step) -> Result<Vec<PathBuf>> {
    let checkout = |name| assembly.sources.get(name)?.1.checkout(assembly.machine.store, &format!("src/{name}"));
    step.sources.iter().filter(|name| !assembly.stages.contains_key(name)).map(checkout).collect()
}

/// The step's own, and those that a container or the proxy would give it.
fn mounts(assembly: &Assembly, lock: &Lock, step: &Step, mode: Mode) -> Vec<Transfer> {
    let file = |to: String, text: String| Transfer { to, text: Some(text), ..Transfer::default() };
    let stages = step.sources.iter().filter(|name| assembly.stages.contains_key(name));
    let mut all = Vec::from_iter(stages.map(|name| Transfer {
        source: Some(name.clone()),
        to: format!("/src/{name}"),
        ..Transfer::default()
    }));
    if (lock.image.is_like_docker() || step.is_recorded()) && assembly.tree.find("etc").is_some() {
        all.push(file("/etc/hosts".into(), "127.0.0.1 localhost mlimg\n::1 localhost\n".into()));
    }
    if step.is_recorded() {
        let settings = record::settings_files(assembly.format, mode, &assembly.tree);
        all.extend(settings.into_iter().map(|(path, text)| file(path, text)));
    }
    all.extend(step.mounts.iter().cloned());
    all
}

/// Format 2's globs for the package caches of a job with these variables.
fn cache_globs(variables: &BTreeMap<String, String>) -> Vec<String> {
    let moved = [
        ("UV_CACHE_DIR", "."),
        ("PIP_CACHE_DIR", "."),
        ("POETRY_CACHE_DIR", "artifacts"),
        ("POETRY_CACHE_DIR", "cache"),
        ("XDG_CACHE_HOME", "pip"),
        ("XDG_CACHE_HOME", "uv"),
    ];
    let moved =
        moved.into_iter().filter_map(|(name, inner)| Some(files::plain(&Path::new(variables.get(name)?).join(inner))));
    // A folder that is named for something else, such as /tmp, may hold more than the cache.
    let moved = moved.map(|path| path.display().to_string()).filter(|path| path.contains("cache"));
    CACHES_OF_ANY_USER
        .iter()
        .map(ToString::to_string)
        .chain(moved.map(|path| glob::Pattern::escape(&path) + "/*"))
        .collect()
}

/// `tape` answers its requests, if it is a recorded step.
pub fn run(
    assembly: &Assembly,
    lock: &Lock,
    step: &Step,
    key: &Digest,
    tape: &Tape,
    secrets: &Secrets,
) -> Result<StepResult> {
    let run = Run { key, mode: tape.mode, secrets, access: None };
    if !step.is_recorded() {
        return run_with(assembly, lock, step, run);
    }
    let result = record::serve(tape, |access| run_with(assembly, lock, step, Run { access: Some(access), ..run }));
    tape.verdict(&result).map_or(result, |refusal| Err(refusal.context(format!("the step {} failed", step.name))))
}

/// What differs between two runs of one step.
#[derive(Clone, Copy)]
struct Run<'a> {
    key: &'a Digest,
    mode: Mode,
    secrets: &'a Secrets,
    access: Option<&'a Access>,
}

fn run_with(assembly: &Assembly, lock: &Lock, step: &Step, run: Run) -> Result<StepResult> {
    let Run { key, mode, secrets, access } = run;
    let Assembly { machine, format, ref image, ref tree, .. } = *assembly;
    let (store, is_like_docker) = (machine.store, lock.image.is_like_docker());
    let mut job = job(assembly, lock, step)?;
    if let Some(user) = job.user.as_ref().filter(|user| !machine.sandbox.has_ids(user)) {
        let problem = Problem::machine(format!(
            "the step {} runs as {}:{}, which this user cannot be",
            step.name, user.uid, user.gid
        ));
        bail!(problem.hint("give this user that many IDs in /etc/subuid and /etc/subgid, or build as root"));
    }
    job.environment.extend((!is_like_docker).then(|| ("MLIMG_JOBS".into(), machine.workers.to_string())));
    (job.overlays, job.timeout) = (overlays(assembly, step)?, step.timeout.map(|timeout| timeout.0));
    let (slug, unused_cache) = (format!("{}-{}", lock.name().replace('/', "-"), step.name), store.temporary_folder()?);
    if step.cache {
        let source = if machine.reuses_results { store.step_cache(&slug)? } else { unused_cache.path().to_owned() };
        backdate(&source);
        job.mounts.push(Mount { source, target: CACHE.into(), writable: true });
        for (name, folder) in [("MLIMG_STEP_CACHE", ""), ("CCACHE_DIR", "/ccache"), ("SCCACHE_DIR", "/sccache")] {
            job.environment.insert(name.into(), format!("{CACHE}{folder}"));
        }
    }
    let skip = step.sources.iter().map(|name| format!("src/{name}").into()).chain([TOOLS[1..].into()]).collect();
    let mut capture =
        Capture { skip, format, is_like_docker, evens_out: is_like_docker || step.is_recorded(), ..Capture::default() };
    if format.knows_caches {
        capture.evens_out = true;
        capture.caches = Caches::of(&job.environment);
    } else if capture.evens_out {
        capture.cache_globs = cache_globs(&job.environment);
    }
    capture.time = assembly.clock.map(Clock::time);
    let asks_for_hashes = job.command.iter().any(|word| word.contains("checked-hash"));
    let has_own_epoch = job.environment.get("SOURCE_DATE_EPOCH") != Some(&EPOCH.to_string());
    capture.dates_bytecode = is_like_docker && !asks_for_hashes && !has_own_epoch;
    let mut layers = assembly.state.tools[&step.name].layers(image);
    for mount in mounts(assembly, lock, step, mode) {
        // The layer has only the stand-in of a secret, as it is stored and shared.
        layers.push(transfers::layer(assembly, &mount, true)?);
        capture.skip.push(tree.resolve(&mount.to)?.into());
        if let Some(value) = mount.text.and_then(|text| secrets.behind(&text)).filter(|_| format.records_unnoticed) {
            job.secret_files.push((mount.to.into(), value.to_vec()));
        }
    }
    for value in job.environment.values_mut() {
        *value = secrets.fill(value)?;
    }
    let forbidden = secrets.forbidden();
    capture.forbidden.clone_from(&forbidden);
    if let Some(access) = access {
        access.give_to(&mut job, format, tree);
        capture
            .forbidden
            .push(Forbidden { bytes: access.certificate.mark().into(), what: "the proxy's certificate".into() });
        capture.authority = Some(access.certificate.clone());
    }
    let files_of_proxy = Vec::from_iter(access.iter().flat_map(|access| access.files()));
    let too_large =
        "the Hub's client takes a file above 50 GB only through Xet, which is not recorded; use [model] for it";
    let script = Script {
        title: format!("the step {}", step.name),
        slug: format!("{slug}-{}", key.short()),
        run: step.run.clone().unwrap_or_else(|| job.command.join(" ")),
        is_direct: !lock.uses_bash(step),
        files: &Vec::from_iter(files_of_proxy.iter().map(|(name, text)| (*name, text.as_str()))),
        wheels: &step.wheels,
        outputs: &step.outputs,
        capture: step.makes_a_layer().then_some(capture),
        is_shown: true,
        secrets: Some(secrets),
        known_causes: &[(&["too large to be downloaded using the regular download method"], too_large.into())],
        hint: "the next build starts from this step".into(),
    };
    assembly.clock.map(Clock::wait_until_past).transpose()?;
    let results = script.run(machine, format, &layers, &job)?;
    let collect = || {
        let wheels = results.wheels(machine)?;
        anyhow::ensure!(wheels.is_empty() == step.wheels.is_empty(), "its `wheels` match no .whl file");
        let outputs = match step.outputs.is_empty() {
            true => Files::default(),
            false if let Some(found) = Forbidden::first_in(&forbidden, results.open("outputs.tar")?)? => {
                bail!(found.refusal("one of its outputs"))
            }
            false => source::unpack(store, results.open("outputs.tar")?, "its outputs")?,
        };
        Ok(StepResult { layer: results.layer, wheels, outputs })
    };
    collect().with_context(|| format!("cannot use what the step {} made", step.name))
}

/// A source has the same time whatever it holds, so make would take what an earlier build left for up to date.
fn backdate(cache: &Path) {
    let time = Timespec { tv_sec: EPOCH.cast_signed() - 2, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    for entry in walkdir::WalkDir::new(cache).into_iter().flatten() {
        rustix::fs::utimensat(CWD, entry.path(), &times, AtFlags::SYMLINK_NOFOLLOW).ok();
    }
}
