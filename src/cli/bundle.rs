//! `mlimg bundle`

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;

use super::docker_flags::BuildArguments;
use super::{Options, print};
use crate::commands::bundle;
use crate::commands::projects::{self, Locking, Wish};
use crate::machine::Machine;
use crate::oci::image::Platform;

#[derive(clap::Args)]
pub struct Arguments {
    /// A lockfile, or a manifest whose lock is fresh
    lock: PathBuf,
    /// The file to write, for `build --bundle`
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Take the lock's build for this platform
    #[arg(long)]
    platform: Option<Platform>,
    #[command(flatten)]
    values: BuildArguments,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let flags = arguments.values.flags(arguments.platform);
    let locked = projects::find(machine, &arguments.lock, Locking::Never, Wish::AsBefore(&flags))?;
    let size = bundle::write(machine, &locked, &arguments.output)?;
    tracing::info!("Wrote {}, with {} of inputs", arguments.output.display(), HumanBytes(size));
    if options.json {
        print(json!({"bundle": arguments.output.to_string_lossy(), "size": size}));
    }
    Ok(0)
}
