//! The command line. This is the only code that prints, apart from the sandbox's own process.

mod build;
mod buildx;
mod bundle;
mod cache;
mod diff;
mod docker_flags;
mod gpus;
mod grants;
mod images;
mod init;
mod inspect;
mod lock;
mod on_cluster;
mod outdated;
mod page;
mod push;
#[cfg(test)]
mod reference;
mod run;
mod screen;
mod verify;

use std::fmt::Display;
use std::io::Write;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use clap::{Args, CommandFactory, Parser, Subcommand};
use serde_json::json;

use crate::commands;
use crate::deliver::verify::render;
use crate::machine::Machine;
use crate::machine::grants::Grants;
use crate::platform::http::Http;
use crate::platform::settings::{self, Settings};
use crate::platform::store::Store;
use crate::report::Problem;
use crate::text;
use buildx::plugin::{self, Call};
use screen::Style;

/// Locked, reproducible container images for machine learning, with no daemon.
#[derive(Parser)]
#[command(name = "mlimg", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first manifest: empty, or from requirements, a Python project, a conda environment or a Dockerfile
    Init(init::Arguments),
    /// Pin everything that a manifest or a Dockerfile asks for
    Lock(lock::Arguments),
    /// Show what `lock --upgrade` would change, and write nothing; exit 1 if anything would
    Outdated(outdated::Arguments),
    /// Build an image from a lockfile, a manifest or a Dockerfile, and print its digest
    Build(Box<build::Arguments>),
    /// Take the place of `docker buildx`, with its commands and flags
    Buildx(buildx::Arguments),
    /// What a Job of `--on kubernetes` runs
    #[command(hide = true)]
    Job,
    /// Check an image against its lock; with --gpu, quantize and build an engine on the GPU
    Verify(verify::Arguments),
    /// Run a command, or a shell, in an image
    Run(run::Arguments),
    /// Publish images, with their SBOMs and provenance, and print the digest
    Push(push::Arguments),
    /// Show an image's layers, packages, sizes and waste
    Inspect(inspect::Arguments),
    /// List the built images
    Images,
    /// Compare two images' packages, config and files; exit 1 if they differ
    Diff(diff::Arguments),
    /// Write all that a lock needs into one file, to build with no network
    Bundle(bundle::Arguments),
    /// Show what this machine can do
    Doctor,
    /// Look after the store
    #[command(subcommand)]
    Cache(cache::Action),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manifest's JSON Schema, for editors
    Schema,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct Options {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Show no progress
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Also show requests, and the output of dpkg and other tools
    #[arg(long, global = true, conflicts_with = "quiet")]
    verbose: bool,
    /// How many stages and layers to work on at once, and a step's $MLIMG_JOBS [default: the number of CPUs]
    #[arg(short, long, global = true, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

impl Options {
    fn style(&self) -> Style {
        match self {
            Self { quiet: true, .. } => Style::Quiet,
            Self { verbose: true, .. } => Style::Verbose,
            _ => Style::Usual,
        }
    }

    fn show(&self, json: impl Display, text: impl Display) {
        if self.json { print(json) } else { print(text) }
    }
}

/// `None` if Docker's client has only asked what this program is.
fn parse() -> Result<Option<Cli>, clap::Error> {
    match plugin::call()? {
        Call::Arguments(words) => Cli::try_parse_from(words).map(Some),
        Call::Metadata(metadata) => {
            print(metadata);
            Ok(None)
        }
    }
}

/// Whether `mlimg build` was given what `docker build` takes.
fn has_dockers_flags() -> bool {
    let words = || std::env::args_os().skip(1);
    let of_buildx = ["mlimg".into(), "buildx".into()].into_iter().chain(words());
    words().next().is_some_and(|command| command == "build") && Cli::try_parse_from(of_buildx).is_ok()
}

pub fn main() -> ExitCode {
    let cli = match parse() {
        Ok(Some(cli)) => cli,
        Ok(None) => return ExitCode::SUCCESS,
        // It quotes what was typed, which may be a password.
        Err(error) if error.use_stderr() => {
            screen::say(error.to_string().trim_end());
            if has_dockers_flags() {
                screen::say("hint: `mlimg buildx build` takes these flags as Docker does");
            }
            if std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json") {
                let text = error.to_string();
                let first_line = text.lines().next().unwrap_or_default();
                print(as_json(&Problem::usage(first_line.trim_start_matches("error: "))));
            }
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    screen::install(match &cli.command {
        Command::Buildx(arguments) => arguments.style(cli.options.style()),
        _ => cli.options.style(),
    });
    let delivered = |code| UNWRITTEN.get().map_or(Ok(code), |error| Err(anyhow!("cannot write the result: {error}")));
    ExitCode::from(execute(&cli).and_then(delivered).unwrap_or_else(|error| {
        let described = report(&error);
        if cli.options.json {
            print(described);
        }
        if let Command::Buildx(_) = cli.command {
            // docker/build-push-action shows only the last line as the cause.
            screen::say(&format!("ERROR: {}", Problem::of(&error).message.lines().next().unwrap_or_default()));
        }
        Problem::of(&error).exit_code
    }))
}

/// Shows an error, and returns it for `--json`.
fn report(error: &anyhow::Error) -> serde_json::Value {
    let mut problem = Problem::of(error);
    // It may come from a step or a helper, as text.
    if problem.message.contains("No space left on device") {
        problem =
            problem.hint("free some with `mlimg cache prune`, or set MLIMG_CACHE_DIR to a folder on a larger disk");
    }
    screen::say(&format!("error: {}", text::redact(&problem.message)));
    if let Some(hint) = &problem.hint {
        screen::say(&format!("hint: {}", hint.replace('\n', "\n    ")));
    }
    as_json(&problem)
}

fn as_json(problem: &Problem) -> serde_json::Value {
    json!({"error": text::redact(&problem.message), "hint": problem.hint, "exit-code": problem.exit_code})
}

/// What a command's machine is to be like.
#[derive(Default)]
struct Needs {
    grants: Grants,
    is_offline: bool,
    /// Looking after the store is no use of what it holds.
    ignores_store_limit: bool,
}

/// `work` starts anew if it finds damage in the store.
fn with_machine<T>(options: &Options, needs: Needs, work: impl Fn(&Machine) -> Result<T>) -> Result<T> {
    let settings = Settings::load()?;
    settings.uv.iter().for_each(|program| crate::packages::python::uv::choose(program));
    let mut store = Store::open(&settings::store_folder()?)?;
    store.set_limit(settings.store_limit.filter(|_| !needs.ignores_store_limit).map(|size| size.0));
    let workers = options.jobs.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    let grants = Arc::new(needs.grants);
    let machine =
        |offline| Machine::new(&store, settings.clone(), Http::new(&settings, offline), workers, grants.clone());
    let result = store.retry_if_damaged(workers, || {
        let machine = &machine(needs.is_offline);
        if let Err(error) = machine.sandbox.sweep() {
            tracing::debug!("cannot remove what an earlier run left: {error:#}");
        }
        work(machine)
    });
    if store.may_be_untidy()
        && let Err(error) = commands::cache::tidy(&machine(true))
    {
        tracing::warn!("cannot tidy the store: {error:#}");
    }
    result
}

fn execute(cli: &Cli) -> Result<u8> {
    if let Command::Buildx(arguments) = &cli.command {
        return buildx::execute(arguments, &cli.options);
    }
    if let Command::Job = cli.command {
        let result = with_machine(&cli.options, Needs::default(), commands::on_cluster::in_pod::build);
        commands::on_cluster::in_pod::leave_for_the_caller(&result)?;
        return result.map(|_| 0);
    }
    // Once, as a secret may come from a pipe.
    let grants = match &cli.command {
        Command::Build(arguments) => arguments.grants()?,
        Command::Lock(arguments) => arguments.docker.grants.grants()?,
        Command::Outdated(arguments) => arguments.grants.grants()?,
        _ => Grants::default(),
    };
    let needs = Needs {
        grants,
        is_offline: matches!(&cli.command, Command::Build(arguments) if arguments.is_offline()),
        ignores_store_limit: matches!(cli.command, Command::Cache(_)),
    };
    with_machine(&cli.options, needs, |machine| match &cli.command {
        Command::Buildx(_) | Command::Job => unreachable!("these make their machines themselves"),
        Command::Init(arguments) => init::execute(machine, arguments, &cli.options),
        Command::Inspect(arguments) => inspect::execute(machine, arguments, &cli.options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "mlimg", &mut script);
            print(String::from_utf8_lossy(&script).trim_end());
            Ok(0)
        }
        Command::Schema => {
            print(crate::documents::manifest::SCHEMA.trim_end());
            Ok(0)
        }
        Command::Lock(arguments) => lock::execute(machine, arguments, &cli.options),
        Command::Outdated(arguments) => outdated::execute(machine, arguments, &cli.options),
        Command::Build(arguments) => build::execute(machine, arguments, &cli.options),
        Command::Verify(arguments) => verify::execute(machine, arguments, &cli.options),
        Command::Run(arguments) => run::execute(machine, arguments, &cli.options),
        Command::Push(arguments) => push::execute(machine, arguments, &cli.options),
        Command::Diff(arguments) => diff::execute(machine, arguments, &cli.options),
        Command::Bundle(arguments) => bundle::execute(machine, arguments, &cli.options),
        Command::Images => images::execute(machine, &cli.options),
        Command::Doctor => {
            let (checks, ok) = commands::doctor::examine(machine);
            cli.options.show(json!({"ok": ok, "checks": checks}), render::rows(&checks));
            Ok(if ok { 0 } else { 3 })
        }
        Command::Cache(action) => cache::execute(machine, action, &cli.options),
    })
}

/// The first failure to write to standard output, which fails the command when that ends.
static UNWRITTEN: OnceLock<std::io::Error> = OnceLock::new();

/// Writes a result. A reader that has gone, such as `head`, is no error.
fn print(result: impl Display) {
    if let Err(error) = writeln!(std::io::stdout(), "{result}")
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        UNWRITTEN.get_or_init(|| error);
    }
}
