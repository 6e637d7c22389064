//! The manifests that stand for a Dockerfile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::frontend::dockerfile::{self, Dockerfile, Flags, looks_like_a_token};
use crate::frontend::lower::Action;
use crate::machine::Machine;
use crate::platform::files;
use crate::report::Problem;

/// Their texts by their paths, and notes on what they lack. The target's is to be at `manifest`.
pub fn of_dockerfile(
    machine: &Machine,
    path: &Path,
    flags: &Flags,
    manifest: &Path,
) -> Result<(BTreeMap<PathBuf, String>, Vec<String>)> {
    // Only the config of each base is needed.
    let machine = machine.lazy();
    let folder = files::folder_of(manifest);
    let mut locate = |location: &_, platform| dockerfile::locate(&machine, location, platform, &folder);
    let evaluated = dockerfile::evaluate(&Dockerfile::read(path)?, flags, &folder, &mut locate)?;
    evaluated.warn_of_unused();
    let texts = dockerfile::manifests(&evaluated, manifest)?;
    let is_written = |value: &str| texts.values().any(|text| text.contains(value));
    let mut tokens = flags.arguments.iter().filter(|(name, value)| looks_like_a_token(name, value));
    if let Some((name, _)) = tokens.find(|(_, value)| is_written(value)) {
        let message = format!("the build argument {name} looks like a token, and would be in the manifest");
        bail!(Problem::usage(message).hint(format!(
            "leave it out, and give the steps that need it `secrets = [\"{name}\"]`; or, if it is no secret, put it in their `env`"
        )));
    }
    let steps = evaluated.stages.iter().flat_map(|stage| &stage.steps);
    let with_caches = steps.filter(|step| matches!(&step.action, Action::Run(run) if !run.caches.is_empty()));
    let note = |line| {
        format!(
            "the cache mounts of line {line} start empty each time; `cache = true` gives a step a folder that lasts"
        )
    };
    Ok((texts, with_caches.map(|step| note(step.line)).collect()))
}
