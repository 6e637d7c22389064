//! `mlimg buildx`, which takes what `docker buildx` takes.

mod bake;
mod build;
mod common;
mod imagetools;
pub mod plugin;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

use crate::cli::screen::Style;
use crate::cli::{Needs, Options, cache, print, with_machine};
use crate::commands::buildx::install;
use crate::oci::image::Platform;

/// What mlimg is called where buildx has builders.
const BUILDER: &str = "mlimg";

#[derive(Parser)]
#[command(name = "mlimg buildx")]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Has no effect, as mlimg builds on this machine
    #[arg(long, global = true, value_name = "NAME")]
    builder: Option<String>,
    /// The same as --verbose
    #[arg(short = 'D', long, global = true)]
    debug: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Build a Dockerfile; a lock beside it is in force, and none is written
    #[command(alias = "b")]
    Build(Box<build::Arguments>),
    /// Build the targets of bake files or Compose files
    #[command(alias = "f")]
    Bake(Box<bake::Arguments>),
    /// Work on images in registries
    #[command(subcommand)]
    Imagetools(imagetools::Action),
    /// Have `docker build`, `docker buildx` and Compose call mlimg, for this user
    Install,
    /// Put back what was there before `install`
    Uninstall,
    /// The same as `mlimg cache info`
    Du,
    /// The same as `mlimg cache prune --keep-days 0`, which leaves what no build could make again
    Prune {
        /// Has no effect, as nothing is asked
        #[arg(short, long)]
        force: bool,
        /// Has no effect
        #[arg(short, long)]
        all: bool,
        /// Keep what is younger, such as until=48h, in whole days
        #[arg(long, value_name = "until=HOURS", value_parser = days_of_filter)]
        filter: Option<u16>,
    },
    /// Print the version of buildx whose flags this takes
    Version,
    /// Describe this machine as buildx describes a builder
    #[command(alias = "ls")]
    Inspect(Ignored),
    /// For scripts that set up a builder, which mlimg does not need
    #[command(aliases = ["use", "rm", "stop"])]
    Create(Ignored),
}

#[derive(clap::Args)]
struct Ignored {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, hide = true)]
    words: Vec<String>,
}

fn days_of_filter(filter: &str) -> Result<u16> {
    let hours = filter.strip_prefix("until=").and_then(|rest| rest.strip_suffix('h')?.parse::<u16>().ok());
    hours.map(|hours| hours.div_ceil(24)).context("mlimg knows only a filter in hours, such as until=48h")
}

fn on_the_store(action: &cache::Action, options: &Options) -> Result<()> {
    let needs = Needs { ignores_store_limit: true, ..Needs::default() };
    with_machine(options, needs, |machine| cache::execute(machine, action, options)).map(drop)
}

impl Arguments {
    /// `usual` is what mlimg's own flags ask for.
    pub fn style(&self, usual: Style) -> Style {
        let stated = match &self.action {
            Some(Action::Build(arguments)) => arguments.common.progress.style(),
            Some(Action::Bake(arguments)) => arguments.common.progress.style(),
            _ => None,
        };
        if self.debug { Style::Verbose } else { stated.filter(|_| usual == Style::Usual).unwrap_or(usual) }
    }
}

pub fn execute(arguments: &Arguments, options: &Options) -> Result<u8> {
    match &arguments.action {
        None => print(Arguments::command().render_help()),
        Some(Action::Build(arguments)) => build::execute(arguments, options)?,
        Some(Action::Bake(arguments)) => bake::execute(arguments, options)?,
        Some(Action::Imagetools(action)) => imagetools::execute(action, options)?,
        Some(Action::Install) => {
            tracing::info!("Docker now builds with mlimg, through {}", install::install()?.display())
        }
        Some(Action::Uninstall) => {
            install::uninstall()?;
            tracing::info!("Docker builds as it did before");
        }
        Some(Action::Du) => on_the_store(&cache::Action::Info, options)?,
        Some(Action::Prune { filter, .. }) => {
            let keep_days = filter.unwrap_or(0);
            on_the_store(&cache::Action::Prune { keep_days, recordings: false, all: false }, options)?
        }
        Some(Action::Version) => print(format!("mlimg-buildx {} (mlimg {})", plugin::LEVEL, env!("CARGO_PKG_VERSION"))),
        Some(Action::Inspect(_)) => print(format!(
            "Name: {BUILDER}\nDriver: {BUILDER}\n\nNodes:\nName: {BUILDER}0\nEndpoint: local\nStatus: running\nPlatforms: {}",
            Platform::HOST
        )),
        Some(Action::Create(_)) => {
            tracing::info!("mlimg builds on this machine with its own settings, and has no builders to look after");
            // A script may pass this on as --builder.
            print(BUILDER);
        }
    }
    Ok(0)
}
