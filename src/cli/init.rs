//! `mlimg init`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;

use super::docker_flags::DockerArguments;
use super::{Options, print};
use crate::commands::{init, projects};
use crate::documents::manifest::Manifest;
use crate::format::Format;
use crate::frontend::import;
use crate::machine::Machine;
use crate::platform::files;
use crate::report::Problem;

#[derive(clap::Args)]
pub struct Arguments {
    /// The manifest to write
    #[arg(default_value = "app.toml")]
    manifest: PathBuf,
    /// A requirements file, a pyproject.toml, a pylock.toml, an environment.yml, a pixi.lock or a Dockerfile
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    #[command(flatten)]
    docker: DockerArguments,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let path = &arguments.manifest;
    let shown = path.display();
    let given = arguments.docker.flags(None)?;
    if path.extension().is_none_or(|extension| extension != "toml") {
        bail!(
            Problem::usage(format!("a manifest's name ends in .toml, and {shown} does not"))
                .hint("the file to read goes after --from")
        );
    }
    let (texts, notes): (BTreeMap<_, _>, _) = match arguments.from.as_deref() {
        Some(from) if projects::is_dockerfile(from) => init::of_dockerfile(machine, from, &given, path)?,
        None if given.target.is_some() || !given.arguments.is_empty() => {
            bail!(Problem::usage("--build-arg and --target need --from"))
        }
        from => {
            let draft = import::draft(from, &files::folder_of(path), given.base.as_deref())?;
            ([(path.clone(), draft.to_toml()?)].into(), draft.notes)
        }
    };
    if let Some(taken) = texts.keys().find(|path| path.symlink_metadata().is_ok()) {
        bail!(
            Problem::usage(format!("{} exists already", taken.display()))
                .hint("remove it, or name another, as in `mlimg init other.toml`")
        );
    }
    texts.iter().try_for_each(|(path, text)| files::write(path, text))?;
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    match Manifest::read(path, Format::NEWEST) {
        Ok(_) => tracing::info!("Wrote {shown}. Next: mlimg build {shown} --verify"),
        Err(error) => tracing::warn!("{shown} needs an edit before it locks: {error:#}"),
    }
    if options.json {
        let notes = Vec::from_iter(notes.iter().map(|note| json!({"line": null, "text": note})));
        print(json!({"manifest": shown.to_string(), "notes": notes}));
    }
    Ok(0)
}
