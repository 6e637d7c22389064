//! `mlimg run`

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Options;
use super::gpus::Gpus;
use crate::commands::images;
use crate::deliver::launch::Launch;
use crate::deliver::launch::other_runtimes::{Engine, Start};
use crate::machine::Machine;
use crate::machine::gpu::Selection;
use crate::machine::sandbox::{Job, Mount};

#[derive(clap::Args)]
pub struct Arguments {
    /// A lockfile, a built image's name or digest, a registry reference, or a file form
    /// [default: the image last built from this folder]
    image: Option<String>,
    /// Show a file or folder of the host in the image; may be repeated
    #[arg(short, long = "volume", value_name = "HOST:PATH[:ro]", value_parser = volume)]
    volumes: Vec<Mount>,
    /// Set a variable, or pass on this shell's with a bare NAME; may be repeated
    #[arg(short, long = "env", value_name = "NAME[=VALUE]")]
    environment: Vec<String>,
    #[command(flatten)]
    gpus: Gpus,
    /// Run nothing, and print the same settings for another runtime
    #[arg(long, value_enum, value_name = "RUNTIME")]
    print: Option<Engine>,
    /// Given to the image's entry point, if it has one [default: a shell]
    #[arg(last = true)]
    command: Vec<String>,
}

fn volume(text: &str) -> Result<Mount> {
    let read_only = text.strip_suffix(":ro");
    let paths = read_only.or(text.strip_suffix(":rw")).unwrap_or(text);
    let (source, target) = paths.rsplit_once(':').context("write HOST:PATH")?;
    ensure!(Path::new(target).is_absolute(), "the path in the image must be absolute");
    Ok(Mount { source: fs_err::canonicalize(source)?, target: target.into(), writable: read_only.is_none() })
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let (gpus, named) = (Selection::asked(arguments.gpus.gpu, &arguments.gpus.gpus)?, arguments.image.as_deref());
    let (_, image) = images::find(machine, named)?;
    let mut launch = Launch::of(machine, &image)?;
    launch.job = Job { network: true, mounts: arguments.volumes.clone(), ..launch.job.running(&arguments.command) };
    let Some(engine) = arguments.print else { return launch.run(machine, &image, gpus, &arguments.environment) };
    let start = Start::new(launch, named.and_then(images::name_in_engines), gpus, &arguments.environment);
    if engine == Engine::Kubernetes {
        start.lost_in_a_pod().iter().for_each(|lost| tracing::warn!("{lost}"));
        options.show(start.pod(), serde_saphyr::to_string(&start.pod())?.trim_end());
        return Ok(0);
    }
    let words = start.arguments(engine);
    let is_plain =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=,@".contains(c));
    let quoted = words.iter().map(|word| if is_plain(word) { Ok(word.into()) } else { shlex::try_quote(word) });
    options.show(json!(words), quoted.collect::<Result<Vec<_>, _>>()?.join(" "));
    Ok(0)
}
