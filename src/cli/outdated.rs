//! `mlimg outdated`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::docker_flags::BuildArguments;
use super::grants::GrantArguments;
use super::{Options, lock, print};
use crate::oci::image::Platform;

use crate::commands::projects::{Project, Wish};
use crate::machine::Machine;

#[derive(clap::Args)]
pub struct Arguments {
    /// The manifests, which are TOML files, or Dockerfiles
    #[arg(value_name = "MANIFEST", required = true)]
    manifests: Vec<PathBuf>,
    /// Look at the lock for this platform
    #[arg(long)]
    platform: Option<Platform>,
    #[command(flatten)]
    values: BuildArguments,
    #[command(flatten)]
    pub grants: GrantArguments,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let mut is_any_outdated = false;
    let (results, code) = lock::each(&arguments.manifests, |manifest| {
        let flags = arguments.values.flags(arguments.platform);
        let project = Project::open(machine, manifest, None, Wish::AsBefore(&flags))?;
        let changes = project.upgrades(machine)?;
        let is_stale = project.staleness(machine)?.is_some();
        let lock = project.path().to_string_lossy();
        let outdated = is_stale || !changes.is_empty();
        is_any_outdated |= outdated;
        if !options.json {
            print(format_args!(
                "{lock} is {}",
                if is_stale {
                    "stale"
                } else if outdated {
                    "outdated"
                } else {
                    "up to date"
                }
            ));
            changes.iter().for_each(print);
        }
        Ok(json!({"lock": lock, "outdated": outdated, "stale": is_stale, "changes": changes}))
    });
    if options.json {
        print(results);
    }
    Ok(code.max(is_any_outdated.into()))
}
