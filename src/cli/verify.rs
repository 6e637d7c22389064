//! `mlimg verify`

use std::num::NonZeroU8;
use std::path::PathBuf;

use anyhow::Result;

use super::Options;
use super::gpus::Gpus;
use crate::commands::verify::{self, Runtime};
use crate::deliver::verify::{Request, render};
use crate::documents::manifest::Timeout;
use crate::machine::Machine;
use crate::machine::gpu::Precision;
use crate::machine::kubernetes::Cluster;
use crate::platform::files;

#[derive(clap::Args)]
pub struct Arguments {
    /// A lockfile, a built image's name or digest, a registry reference, or a file form
    /// [default: the image last built from this folder]
    image: Option<String>,
    #[command(flatten)]
    gpus: Gpus,
    /// Where the checks run
    #[arg(long, value_enum, default_value = "sandbox")]
    runtime: Runtime,
    /// In place of the manifest's: on the GPU with --gpu, else on the CPU
    #[arg(long, value_enum)]
    quantization: Option<Precision>,
    /// In place of the manifest's: how many GPUs share the model
    #[arg(long, value_name = "N")]
    tensor_parallel: Option<NonZeroU8>,
    /// For each check, such as 90 or 20m [default: the manifest's, else 10m]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Timeout>,
    /// Also attach the report to the image in its registry, which IMAGE must name
    #[arg(long, requires = "image")]
    attach: bool,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    cluster: Cluster,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let Arguments { quantization, tensor_parallel, runtime, ref cluster, .. } = *arguments;
    let (named, timeout) = (arguments.image.as_deref(), arguments.timeout.map(|timeout| timeout.0));
    let request = Request {
        gpus: runtime.gpus(arguments.gpus.gpu, &arguments.gpus.gpus)?,
        quantization,
        tensor_parallel,
        timeout,
    };
    let destination =
        named.filter(|_| arguments.attach).map(|image| verify::open_attachment(machine, image)).transpose()?;
    let outcome = verify::run(machine, &request, runtime, named, cluster)?;
    options.show(&outcome.document, &outcome.table);
    if let Some(path) = &arguments.junit {
        files::write(path, render::junit(&outcome.reports)?)?;
    }
    destination.iter().try_for_each(|destination| outcome.attach(machine, destination))?;
    Ok(u8::from(!outcome.is_good()))
}
