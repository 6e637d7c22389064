//! `mlimg init`

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;

use super::{Options, print};
use crate::format::Format;
use crate::import::Request;

use crate::manifest::Manifest;
use crate::util::{Problem, files};

#[derive(clap::Args)]
pub struct Arguments {
    /// The manifest to write
    #[arg(default_value = "app.toml")]
    manifest: PathBuf,
    /// A requirements file, a pyproject.toml, a pylock.toml, an environment.yml, a pixi.lock or a Dockerfile
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// A base that has Python [default: the Dockerfile's, else this machine's release from packages]
    #[arg(long, value_name = "IMAGE")]
    base: Option<String>,
    /// A value for one of the Dockerfile's ARGs; may be repeated
    #[arg(long, value_name = "NAME=VALUE", requires = "from", value_parser = pair)]
    build_arg: Vec<(String, String)>,
    /// The Dockerfile's stage [default: the last]
    #[arg(long, value_name = "STAGE", requires = "from")]
    target: Option<String>,
    /// The folder that the Dockerfile copies from
    #[arg(long, value_name = "DIR", default_value = ".")]
    context: PathBuf,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

pub fn execute(arguments: &Arguments, options: &Options) -> Result<u8> {
    let (path, shown) = (&arguments.manifest, arguments.manifest.display());
    if path.extension().is_none_or(|extension| extension != "toml") {
        bail!(
            Problem::usage(format!("a manifest's name ends in .toml, and {shown} does not"))
                .hint("the file to read goes after --from")
        );
    }
    if path.symlink_metadata().is_ok() {
        bail!(
            Problem::usage(format!("{shown} exists already"))
                .hint("remove it, or name another, as in `mlimg init other.toml`")
        );
    }
    let request = Request {
        from: arguments.from.as_deref(),
        folder: files::folder_of(path),
        base: arguments.base.as_deref(),
        context: &arguments.context,
        target: arguments.target.as_deref(),
        arguments: arguments.build_arg.iter().cloned().collect(),
    };
    let draft = request.draft()?;
    files::write(path, draft.to_toml()?)?;
    draft.notes.iter().for_each(|note| tracing::warn!("{note}"));
    match Manifest::read(path, Format::NEWEST) {
        Ok(_) => tracing::info!("Wrote {shown}. Next: mlimg build {shown} --verify"),
        Err(error) => tracing::warn!("{shown} needs an edit before it locks: {error:#}"),
    }
    if options.json {
        print(json!({"manifest": shown.to_string(), "notes": draft.notes}));
    }
    Ok(0)
}
