//! `mlimg bundle`

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;

use super::docker_flags::BuildArguments;
use super::{Options, print};
use crate::machine::Machine;
use crate::publish::bundle;
use crate::workflow::dockerfiles::Flags;
use crate::workflow::locks;

#[derive(clap::Args)]
pub struct Arguments {
    /// A lockfile, or a manifest whose lock is fresh
    lock: PathBuf,
    /// The file to write, for `build --bundle`
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    values: BuildArguments,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let (lock, folder) =
        locks::find(machine, &arguments.lock, true, Flags::Locked(&arguments.values.build_arguments()))?;
    let size = bundle::write(machine, &lock, &folder, &arguments.output)?;
    tracing::info!("Wrote {}, with {} of inputs", arguments.output.display(), HumanBytes(size));
    if options.json {
        print(json!({"bundle": arguments.output.to_string_lossy(), "size": size}));
    }
    Ok(0)
}
