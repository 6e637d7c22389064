//! The flags for a Dockerfile, which `init`, `lock` and `build` share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::grants::GrantArguments;
use crate::frontend::dockerfile::Flags;
use crate::oci::image::{Location, Platform};
use crate::report::Problem;

#[derive(clap::Args)]
#[command(next_help_heading = "For a Dockerfile")]
pub struct BuildArguments {
    /// A value for one of its ARGs, or with NAME alone the environment's; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
}

impl BuildArguments {
    pub fn flags(&self, platform: Option<Platform>) -> Flags {
        Flags { arguments: self.build_arguments(), platform, ..Flags::default() }
    }

    fn build_arguments(&self) -> BTreeMap<String, String> {
        let argument = |text: &String| match text.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((text.clone(), std::env::var(text).ok()?)),
        };
        self.build_arg.iter().filter_map(argument).collect()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "For a Dockerfile")]
pub struct DockerArguments {
    #[command(flatten)]
    values: BuildArguments,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// The folder that it copies from [default: the lock's, else .]
    #[arg(long, value_name = "DIR")]
    context: Option<PathBuf>,
    /// An image or a folder in the place of the stage or image NAME; may be repeated
    #[arg(long, value_name = "NAME=docker-image://IMAGE|NAME=DIR")]
    build_context: Vec<String>,
    /// Another base for it; `init` takes this for any file
    #[arg(long, value_name = "IMAGE")]
    base: Option<String>,
    #[command(flatten)]
    pub grants: GrantArguments,
}

/// The one that is meant if only its context is named.
pub fn dockerfile_in(folder: &Path) -> PathBuf {
    let usual = ["Dockerfile", "Containerfile"].map(|name| folder.join(name));
    usual.iter().find(|path| path.exists()).unwrap_or(&usual[0]).clone()
}

impl DockerArguments {
    pub fn flags(&self, platform: Option<Platform>) -> Result<Flags> {
        let mut images = BTreeMap::new();
        let mut folders = BTreeMap::new();
        for flag in &self.build_context {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            match value.strip_prefix("docker-image://") {
                Some(image) => drop(images.insert(name.to_lowercase(), image.parse::<Location>()?.to_string())),
                None if Path::new(value).is_dir() => drop(folders.insert(name.to_lowercase(), value.into())),
                None => bail!(Problem::usage(
                    "--build-context takes NAME=docker-image://IMAGE, or NAME and a folder that exists"
                )),
            }
        }
        Ok(Flags {
            platform,
            images,
            folders,
            context: self.context.clone(),
            target: self.target.clone(),
            base: self.base.clone(),
            arguments: self.values.build_arguments(),
            secrets: self.grants.secret_ids(),
            ..Flags::default()
        })
    }
}
