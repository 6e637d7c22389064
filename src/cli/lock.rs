//! `mlimg lock`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::{Options, print};
use crate::image::Platform;
use crate::lockfile::{self, place};
use crate::machine::Machine;
use crate::resolve::Upgrade;
use crate::util::Problem;
use crate::workflow::locks::Project;

#[derive(clap::Args)]
pub struct Arguments {
    /// The manifest, a TOML file
    #[arg(required_unless_present = "upgrade")]
    manifest: Option<PathBuf>,
    /// Where to write the lock [default: NAME.lock, in lockfiles/ or beside the manifest]
    #[arg(short, long, value_name = "LOCK")]
    output: Option<PathBuf>,
    /// Let go of all earlier pins, or of one: a package, a source, `base` or `format`; may be repeated
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "")]
    upgrade: Vec<String>,
    /// Write nothing, and exit 1 if the lock is missing or stale
    #[arg(long, conflicts_with = "upgrade")]
    check: bool,
    /// Lock for this platform, into NAME.ARCH.lock
    #[arg(long)]
    platform: Option<Platform>,
}

impl Arguments {
    fn manifest_and_upgrade(&self) -> Result<(PathBuf, Upgrade)> {
        let mut names = self.upgrade.clone();
        // In `lock --upgrade app.toml`, the flag has taken the manifest for a package's name.
        let taken = || names.last_mut().filter(|name| name.ends_with(".toml")).map(|name| std::mem::take(name).into());
        let manifest = self.manifest.clone().or_else(taken).filter(|path| !place::is_lock(path));
        let manifest = manifest.ok_or_else(|| Problem::usage("`lock` needs a manifest, such as app.toml"))?;
        Ok((manifest, if names.iter().any(String::is_empty) { Upgrade::All } else { Upgrade::Named(names) }))
    }
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let (manifest, upgrade) = arguments.manifest_and_upgrade()?;
    let path = arguments.output.clone().unwrap_or_else(|| place::of_manifest(&manifest, arguments.platform));
    let project = Project::open(&manifest, path)?;
    let lock = match arguments.check {
        true => project.fresh_lock().map_err(|stale| Problem { exit_code: 1, ..stale })?,
        false => project.update(machine, upgrade, arguments.platform)?,
    };
    let (changes, changed) = (lockfile::changes(project.lock.as_ref(), &lock), project.lock != Some(lock));
    if options.json {
        print(json!({"lock": project.path.to_string_lossy(), "changed": changed, "changes": changes}));
    } else {
        changes.iter().for_each(print);
    }
    if !changed {
        tracing::info!("{} is up to date", project.path.display());
    }
    Ok(0)
}
