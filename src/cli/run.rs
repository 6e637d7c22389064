//! `mlimg run`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::Options;
use super::gpus::Gpus;
use crate::commands::{images, made_from};
use crate::deliver::launch::Launch;
use crate::deliver::launch::other_runtimes::{Engine, Start};
use crate::machine::Machine;
use crate::machine::gpu::Selection;
use crate::machine::sandbox::{Job, Mount};
use crate::report::Problem;
use crate::text;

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
    /// Set the variables in this file, which has NAME=VALUE or NAME on each line, as for Docker; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "print")]
    env_file: Vec<PathBuf>,
    /// Start this program in the place of the image's entry point, or with '' none
    #[arg(long, value_name = "PROGRAM", conflicts_with = "print")]
    entrypoint: Option<String>,
    /// Run as this account, or with these IDs
    #[arg(short, long, value_name = "USER[:GROUP]", conflicts_with = "print")]
    user: Option<String>,
    /// Start the image's own command, and no shell
    #[arg(long, conflicts_with_all = ["command", "entrypoint"])]
    start: bool,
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

/// As in Docker, quotes are part of a value.
fn variables_in(path: &Path) -> Result<Vec<String>> {
    let content = text::read(path)?;
    let lines =
        (1..).zip(content.lines().map(str::trim_start)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let variable = |(number, line): (usize, &str)| {
        let name = line.split('=').next().unwrap_or_default();
        if name.is_empty() || name.contains(char::is_whitespace) {
            // The line may have a password.
            bail!(
                Problem::usage(format!("line {number} of {} is not NAME=VALUE", path.display()))
                    .hint("write no `export`, and no space before the =")
            );
        }
        Ok(line.to_owned())
    };
    lines.map(variable).collect()
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let (gpus, named) = (Selection::asked(arguments.gpus.gpu, &arguments.gpus.gpus)?, arguments.image.as_deref());
    let of_files = arguments.env_file.iter().map(|path| variables_in(path)).collect::<Result<Vec<_>>>()?;
    let (digest, mut image) = images::find(machine, named)?;
    if let Some(file) =
        made_from::to_build_again(machine, digest).filter(|_| !named.is_some_and(images::is_lock_or_manifest))
    {
        tracing::warn!("this image is older than its files; `mlimg build {}` makes it anew", file.display());
    }
    arguments.user.iter().for_each(|user| image.set("User", user.as_str()));
    if let Some(program) = &arguments.entrypoint {
        image.set("Entrypoint", Vec::from_iter((!program.is_empty()).then_some(program.as_str())));
        image.set("Cmd", Vec::<String>::new());
    }
    let command = if arguments.start { image.setting("Cmd") } else { arguments.command.clone() };
    if arguments.start && command.is_empty() && image.entry_point().is_empty() {
        bail!(
            Problem::usage("the image has no command of its own")
                .hint("set `cmd` in [image], or CMD in its Dockerfile")
        );
    }
    let mut launch = Launch::of(machine, &image)?;
    launch.job = Job { network: true, mounts: arguments.volumes.clone(), ..launch.job.running(&command) };
    let variables = [of_files.concat(), arguments.environment.clone()].concat();
    let Some(engine) = arguments.print else { return launch.run(machine, &image, gpus, &variables) };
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
