//! What a step's commands see, who runs them, and which of their files are kept.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::setting::Step;
use crate::execute::assembly::Assembly;
use crate::execute::clock::Clock;
use crate::execute::given::Outcome;
use crate::format::{CACHES_OF_ANY_USER, EPOCH};
use crate::graph::{Program, STEP_CACHE, Surroundings};
use crate::inputs::record::stand_in;
use crate::machine::sandbox::{Caches, Capture, Job, Resource};
use crate::packages::accounts::Accounts;
use crate::packages::python::sdist::TOOLS;
use crate::platform::files;
use crate::platform::store::Digest;
use crate::report::Problem;

/// In the image's surroundings, a step gets only these of a build's fixed variables, and only where it has none of the name.
const REPEATABLE: [&str; 3] = ["PERL_HASH_SEED", "PYTHONHASHSEED", "SOURCE_DATE_EPOCH"];

/// As in Docker, if this machine allows so many.
const OPEN_FILES: u64 = 1 << 20;

impl Step<'_, '_> {
    pub fn is_as_in_a_container(&self) -> bool {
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

    pub fn job_on_this_machine(&self) -> Result<Job> {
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
        if self.run.has_cache {
            for (name, folder) in [("MLIMG_STEP_CACHE", ""), ("CCACHE_DIR", "/ccache"), ("SCCACHE_DIR", "/sccache")] {
                job.environment.insert(name.into(), format!("{STEP_CACHE}{folder}"));
            }
        }
        if self.is_as_in_a_container() {
            job.limits.insert(Resource::Nofile, Some(OPEN_FILES));
        }
        for (resource, (soft, hard)) in &machine.grants.limits {
            job.limits.insert(*resource, *hard);
            job.soft_limits.insert(*resource, *soft);
        }
        job.shared_memory = machine.grants.shared_memory;
        job.timeout = self.site.timeout;
        Ok(job)
    }

    pub fn capture(&self, job: &Job) -> Capture {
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
