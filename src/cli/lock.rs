//! `mlimg lock`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::docker_flags::{DockerArguments, dockerfile_in};
use super::{Options, print};
use crate::commands::locked::Update;
use crate::commands::projects::{Project, Wish};
use crate::documents::lockfile::place;
use crate::frontend::resolve::Upgrade;
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::report::Problem;

#[derive(clap::Args)]
pub struct Arguments {
    /// The manifests, which are TOML files, or Dockerfiles, or folders that have one [default: Dockerfile or app.toml, if one has a lock beside it]
    #[arg(value_name = "MANIFEST")]
    manifests: Vec<PathBuf>,
    /// Where to write the lock [default: NAME.lock, in lockfiles/ or beside the manifest]
    #[arg(short, long, value_name = "LOCK")]
    output: Option<PathBuf>,
    /// Let go of all earlier pins, or of one: a package, a source, a step, `base`, `format` or a Dockerfile's `proofs`; may be repeated
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "")]
    upgrade: Vec<String>,
    /// Write nothing, and exit 1 if the lock is missing or stale
    #[arg(long, conflicts_with = "upgrade")]
    check: bool,
    /// Lock for this platform; a manifest's lock is then NAME.ARCH.lock
    #[arg(long)]
    platform: Option<Platform>,
    #[command(flatten)]
    pub docker: DockerArguments,
}

impl Arguments {
    fn manifests_and_upgrade(&self) -> Result<(Vec<PathBuf>, Upgrade)> {
        let (mut names, mut manifests) = (self.upgrade.clone(), self.manifests.clone());
        // In `lock --upgrade app.toml`, the flag has taken the manifest for a package's name.
        if let Some(taken) = names.last_mut().filter(|name| {
            (name.ends_with(".toml") || place::is_dockerfile(name.as_ref()))
                && (manifests.is_empty() || Path::new(name).is_file())
        }) {
            manifests.insert(0, std::mem::take(taken).into());
        }
        if manifests.is_empty() {
            manifests.extend(locked_here());
        }
        if manifests.is_empty() || manifests.iter().any(|path| place::is_lock(path)) {
            bail!(Problem::usage("`lock` needs a Dockerfile or a manifest, such as app.toml"));
        }
        if manifests.len() > 1 && self.output.is_some() {
            bail!(Problem::usage("--output names one lock, so it takes one manifest"));
        }
        Ok((manifests, if names.iter().any(String::is_empty) { Upgrade::All } else { Upgrade::Named(names) }))
    }

    fn lock(&self, machine: &Machine, manifest: &Path, upgrade: &Upgrade, options: &Options) -> Result<Value> {
        let mut flags = self.docker.flags(self.platform)?;
        let mut file = manifest.to_owned();
        if manifest.is_dir() {
            file = dockerfile_in(manifest);
            flags.context = Some(manifest.to_owned());
        }
        let project = Project::open(machine, &file, self.output.clone(), Wish::Given(&flags))?;
        if self.check
            && let Some(stale) = project.staleness(machine)?
        {
            bail!(Problem { exit_code: 1, ..stale });
        }
        let Update { changes, is_new: changed, kept_by_nobody } =
            if self.check { Update::default() } else { project.update(machine, upgrade)? };
        changes.iter().filter(|_| !options.json).for_each(print);
        if !changed {
            tracing::info!("{} is up to date", project.path().display());
        }
        Ok(
            json!({"lock": project.path().to_string_lossy(), "changed": changed, "changes": changes, "kept-by-nobody": kept_by_nobody}),
        )
    }
}

/// So that a hint such as `mlimg lock --upgrade NAME` works as it is printed.
fn locked_here() -> Option<PathBuf> {
    let usual = [("Dockerfile", "Dockerfile.lock"), ("app.toml", "app.lock")];
    let mut locked = usual.into_iter().filter(|(file, lock)| Path::new(file).is_file() && Path::new(lock).is_file());
    locked.next().filter(|_| locked.next().is_none()).map(|(file, _)| file.into())
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let (manifests, upgrade) = arguments.manifests_and_upgrade()?;
    let (result, code) = match &manifests[..] {
        [only] => (arguments.lock(machine, only, &upgrade, options)?, 0),
        _ => each(&manifests, |manifest| arguments.lock(machine, manifest, &upgrade, options)),
    };
    if options.json {
        print(result);
    }
    Ok(code)
}

/// One manifest's failure does not stop the others. Returns a list of the results, and the highest exit code.
pub fn each(manifests: &[PathBuf], mut work: impl FnMut(&Path) -> Result<Value>) -> (Value, u8) {
    let mut code = 0;
    let one = |manifest: &PathBuf| {
        tracing::info!("{}:", manifest.display());
        let mut result = work(manifest).with_context(|| manifest.display().to_string()).unwrap_or_else(|error| {
            code = code.max(Problem::of(&error).exit_code);
            super::report(&error)
        });
        result["manifest"] = manifest.to_string_lossy().into();
        result
    };
    (manifests.iter().map(one).collect(), code)
}
