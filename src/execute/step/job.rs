//! One run of a step's commands: what they see, who runs them, and what is kept.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::setting::Step;
use crate::execute::assembly::{Assembly, StepResult};
use crate::execute::clock::Clock;
use crate::execute::given::Outcome;
use crate::execute::script::{Results, Script};
use crate::execute::transfers;
use crate::format::{CACHES_OF_ANY_USER, EPOCH};
use crate::graph::{Program, Surroundings};
use crate::inputs::record::{self, Access, Mode, Response, Secrets, Tape, stand_in};
use crate::inputs::transfer::Transfer;
use crate::machine::sandbox::{Caches, Capture, Forbidden, Job, Mount};
use crate::packages::accounts::Accounts;
use crate::packages::python::sdist::TOOLS;
use crate::packages::source::{self, Files};
use crate::platform::files;
use crate::platform::store::Digest;
use crate::report::Problem;

/// Where a step finds the folder that lasts from one build to the next.
const CACHE: &str = "/dev/.cache";
/// In the image's surroundings, a step gets only these of a build's fixed variables, and only where it has none of the name.
const REPEATABLE: [&str; 3] = ["PERL_HASH_SEED", "PYTHONHASHSEED", "SOURCE_DATE_EPOCH"];

impl Step<'_, '_> {
    fn is_as_in_a_container(&self) -> bool {
        self.run.surroundings == Surroundings::OfImage
    }

    /// With nothing of this machine in it.
    pub fn job(&self) -> Result<Job> {
        let Assembly { machine, format, image, tree, .. } = self.assembly;
        let run = self.run;
        let is_as_in_a_container = self.is_as_in_a_container();
        let is_stated = |name: &str| run.variables.keys().any(|own| own.as_str() == name);
        let takes = |name: &str| !is_as_in_a_container || REPEATABLE.contains(&name);
        let mut job = self.given.tools().job(image, &run.variables, takes);
        if is_as_in_a_container {
            let of_image = image.environment().into_iter();
            job.environment.extend(of_image.filter(|(name, _)| REPEATABLE.contains(&&**name) && !is_stated(name)));
        }
        if let Some(user) = run.user.clone().or_else(|| is_as_in_a_container.then(|| image.setting("User"))) {
            let user = Accounts::read(machine.store, tree)?.identity(&user);
            let user = user.with_context(|| format!("{} cannot run as its user", self.title()))?;
            if !(is_stated("HOME") || is_as_in_a_container && job.environment.contains_key("HOME")) {
                job.environment.insert("HOME".into(), user.home.clone());
            }
            job.user = Some(user);
        }
        if format.orders_times {
            // With SOURCE_DATE_EPOCH set, uv would compile every package of the environment again.
            job.environment.entry("PYC_INVALIDATION_MODE".into()).or_insert("TIMESTAMP".into());
        }
        for name in &run.secrets {
            let text = stand_in(name.as_str());
            let mut places = run.variables.values().chain(run.mounts.iter().flat_map(|mount| &mount.text));
            if !places.any(|value| value.contains(&text)) {
                job.environment.insert(name.to_string(), text);
            }
        }
        let start = match run.sources.first() {
            Some(name) => format!("/src/{name}"),
            None if is_as_in_a_container => image.setting("WorkingDir"),
            None => String::new(),
        };
        let workdir = Path::new("/").join(start).join(run.workdir.as_deref().unwrap_or_default());
        job.workdir = Some(workdir.display().to_string());
        job.command = match &run.program {
            Program::Script(_) => Vec::new(),
            Program::Line { shell, line } => {
                [shell.clone().unwrap_or_else(|| image.shell()), vec![line.clone()]].concat()
            }
            Program::Words(words) => words.clone(),
        };
        Ok(job)
    }

    pub fn tape<'t>(&'t self, mode: Mode, known: &'t [Response], secrets: &Secrets) -> Tape<'t> {
        Tape::new(self.fetcher(), mode, self.assembly.format, known, secrets.clone())
    }

    /// Runs it with no network, from responses that were recorded for this very step.
    pub fn replay(&self, responses: &[Response], secrets: &Secrets) -> Result<StepResult> {
        self.make_ready()?;
        self.fetcher().ahead(responses).with_context(|| self.title())?;
        self.assembly.machine.store.gather(responses.iter().filter_map(Response::blob))?;
        self.run_from(&self.tape(Mode::Replaying, &self.pins().responses_beside(responses), secrets), secrets)
    }

    /// `tape` answers its requests, if it is a recorded step.
    pub fn run_from(&self, tape: &Tape, secrets: &Secrets) -> Result<StepResult> {
        if !self.run.is_recorded() {
            return self.run_once(secrets, None);
        }
        let result = record::serve(tape, |access| self.run_once(secrets, Some(access)));
        tape.verdict(&result).map_or(result, |refusal| Err(refusal.context(format!("{} failed", self.title()))))
    }

    fn run_once(&self, secrets: &Secrets, access: Option<&Access>) -> Result<StepResult> {
        let Assembly { machine, format, ref image, ref tree, .. } = *self.assembly;
        let slug = format!("{}-{}", self.site.image.replace('/', "-"), self.site.step);
        let empty_cache = machine.store.temporary_folder()?;
        let mut job = self.job_on_this_machine()?;
        if self.run.has_cache {
            let lasting = machine.reuses_results.then(|| machine.store.step_cache(&slug)).transpose()?;
            give_cache(&mut job, lasting.as_deref().unwrap_or(empty_cache.path()));
        }
        let mut capture = self.capture(&job);
        let mut layers = self.given.tools().layers(image);
        for mount in self.mounts(access) {
            // The layer has only the stand-in of a secret, as it is stored and shared.
            layers.push(transfers::mounted(self.assembly, self.given, &mount)?);
            capture.skip.push(tree.resolve(&mount.to)?.into());
            if let Some(value) = mount.text.and_then(|text| secrets.behind(&text)).filter(|_| format.records_unnoticed)
            {
                job.secret_files.push((mount.to.into(), value.to_vec()));
            }
        }
        for value in job.environment.values_mut() {
            *value = secrets.fill(value)?;
        }
        capture.forbidden = secrets.forbidden();
        if let Some(access) = access {
            access.give_to(&mut job, format, tree);
            let mark = access.certificate.mark().into();
            capture.forbidden.push(Forbidden { bytes: mark, what: "the proxy's certificate".into() });
            capture.authority = Some(access.certificate.clone());
        }
        let files_of_proxy = Vec::from_iter(access.iter().flat_map(|access| access.files()));
        let too_large =
            "the Hub's client takes a file above 50 GB only through Xet, which is not recorded; use [model] for it";
        let script = Script {
            title: self.title(),
            stage: self.site.stage.as_deref(),
            slug: format!("{slug}-{}", self.key.short()),
            run: self.run.program.to_string(),
            is_direct: !matches!(self.run.program, Program::Script(_)),
            files: &Vec::from_iter(files_of_proxy.iter().map(|(name, text)| (*name, text.as_str()))),
            wheels: &self.run.wheels,
            outputs: &self.run.outputs,
            capture: self.run.makes_a_layer().then_some(capture),
            is_shown: true,
            secrets: Some(secrets),
            known_causes: &[(&["too large to be downloaded using the regular download method"], too_large.into())],
            hint: "the next build starts from this step".into(),
        };
        self.assembly.clock.map(Clock::wait_until_past).transpose()?;
        let results = script.run(machine, format, &layers, &job)?;
        self.collect(&results, secrets).with_context(|| format!("cannot use what {} made", self.title()))
    }

    fn job_on_this_machine(&self) -> Result<Job> {
        let machine = self.assembly.machine;
        let mut job = self.job()?;
        if let Some(user) = job.user.as_ref().filter(|user| !machine.sandbox.has_ids(user)) {
            let message = format!("{} runs as {}:{}, which this user cannot be", self.title(), user.uid, user.gid);
            let hint = "give this user that many IDs in /etc/subuid and /etc/subgid, or build as root";
            bail!(Problem::machine(message).hint(hint));
        }
        if !self.is_as_in_a_container() {
            job.environment.insert("MLIMG_JOBS".into(), machine.workers.to_string());
        }
        for name in &self.run.sources {
            if let Outcome::Source(sources) = self.given.named(name)? {
                job.overlays.push(sources.get(name)?.1.checkout(machine.store, &format!("src/{name}"))?);
            }
        }
        job.timeout = self.site.timeout;
        Ok(job)
    }

    fn capture(&self, job: &Job) -> Capture {
        let format = self.assembly.format;
        let sources = self.run.sources.iter().map(|name| format!("src/{name}").into());
        let asks_for_hashes = job.command.iter().any(|word| word.contains("checked-hash"));
        let has_own_epoch = job.environment.get("SOURCE_DATE_EPOCH") != Some(&EPOCH.to_string());
        let mut capture = Capture {
            skip: sources.chain([TOOLS[1..].into()]).collect(),
            format,
            leaves_out: self.run.leaves_out,
            evens_out: format.knows_caches || self.is_as_in_a_container() || self.run.is_recorded(),
            time: self.assembly.clock.map(Clock::time),
            dates_bytecode: self.is_as_in_a_container() && !asks_for_hashes && !has_own_epoch,
            ..Capture::default()
        };
        let command = self.run.program.to_string();
        // A command that speaks of it may have set it on purpose.
        if format.records_unnoticed && self.is_as_in_a_container() && !command.contains("machine-id") {
            capture.machine_id = Some(Digest::of(command).hex()[..32].to_owned());
        }
        if format.knows_caches {
            capture.caches = Caches::of(&job.environment);
        } else if capture.evens_out {
            capture.cache_globs = cache_globs(&job.environment);
        }
        capture
    }

    /// The step's own, and those that a container or the proxy would give it.
    fn mounts(&self, access: Option<&Access>) -> Vec<Transfer> {
        let Assembly { format, ref tree, .. } = *self.assembly;
        let file = |to: String, text: String| Transfer { to, text: Some(text), ..Transfer::default() };
        let mut all = Vec::new();
        for name in self.run.sources.iter().filter(|name| self.given.is_image(name)) {
            all.push(Transfer { source: Some(name.clone()), to: format!("/src/{name}"), ..Transfer::default() });
        }
        if (self.is_as_in_a_container() || self.run.is_recorded()) && tree.find("etc").is_some() {
            all.push(file("/etc/hosts".into(), "127.0.0.1 localhost mlimg\n::1 localhost\n".into()));
        }
        if let Some(access) = access {
            all.extend(record::settings_files(format, access, tree).into_iter().map(|(path, text)| file(path, text)));
        }
        all.extend(self.run.mounts.iter().cloned());
        all
    }

    fn collect(&self, results: &Results, secrets: &Secrets) -> Result<StepResult> {
        let machine = self.assembly.machine;
        let wheels = results.wheels(machine)?;
        anyhow::ensure!(wheels.is_empty() == self.run.wheels.is_empty(), "its `wheels` match no .whl file");
        let mut outputs = Files::default();
        if !self.run.outputs.is_empty() {
            if let Some(found) = Forbidden::first_in(&secrets.forbidden(), results.open("outputs.tar")?)? {
                bail!(found.refusal("one of its outputs"));
            }
            outputs = source::unpack(machine.store, results.open("outputs.tar")?, "its outputs")?;
        }
        Ok(StepResult { layer: results.layer, wheels, outputs })
    }
}

fn give_cache(job: &mut Job, cache: &Path) {
    // A source has the same time whatever it holds, so make would take what an earlier build left for up to date.
    let time = Timespec { tv_sec: EPOCH.cast_signed() - 2, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    for entry in walkdir::WalkDir::new(cache).into_iter().flatten() {
        rustix::fs::utimensat(CWD, entry.path(), &times, AtFlags::SYMLINK_NOFOLLOW).ok();
    }
    job.mounts.push(Mount { source: cache.to_owned(), target: CACHE.into(), writable: true });
    for (name, folder) in [("MLIMG_STEP_CACHE", ""), ("CCACHE_DIR", "/ccache"), ("SCCACHE_DIR", "/sccache")] {
        job.environment.insert(name.into(), format!("{CACHE}{folder}"));
    }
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
    let usual = CACHES_OF_ANY_USER.iter().map(ToString::to_string);
    usual.chain(moved.map(|path| glob::Pattern::escape(&path) + "/*")).collect()
}
