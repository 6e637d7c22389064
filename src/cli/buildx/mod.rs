//! `mlimg buildx`, which takes what `docker buildx` takes.

mod bake;
mod build;
mod common;
mod imagetools;
pub mod plugin;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::cli::screen::Style;
use crate::cli::{Options, print};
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
        Some(Action::Uninstall) => install::uninstall()?,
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
