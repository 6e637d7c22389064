//! The flags for a Dockerfile, which `init`, `lock` and `build` share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::image::Location;
use crate::util::{Problem, text};
use crate::workflow::dockerfiles::Given;

#[derive(clap::Args)]
#[command(next_help_heading = "For a Dockerfile")]
pub struct DockerArguments {
    /// A value for one of its ARGs, or with NAME alone the environment's; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// The folder that it copies from [default: the lock's, else .]
    #[arg(long, value_name = "DIR")]
    context: Option<PathBuf>,
    /// An image or a folder in the place of the stage or image NAME; may be repeated
    #[arg(long, value_name = "NAME=docker-image://IMAGE|NAME=DIR")]
    build_context: Vec<String>,
    /// A token for `RUN --mount=type=secret`, used only while recording; may be repeated
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]")]
    secret: Vec<String>,
    /// Another base for it; `init` takes this for any file
    #[arg(long, value_name = "IMAGE")]
    base: Option<String>,
}

impl DockerArguments {
    pub fn given(&self) -> Result<Given> {
        let argument = |text: &String| match text.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((text.clone(), std::env::var(text).ok()?)),
        };
        let (mut images, mut folders) = (BTreeMap::new(), BTreeMap::new());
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
        Ok(Given {
            images,
            folders,
            context: self.context.clone(),
            target: self.target.clone(),
            base: self.base.clone(),
            arguments: self.build_arg.iter().filter_map(argument).collect(),
            secrets: self.secret.iter().map(|text| secret(text)).collect::<Result<_>>()?,
        })
    }
}

fn secret(flag: &str) -> Result<(String, String)> {
    let keys = BTreeMap::from_iter(flag.split(',').map(|pair| pair.split_once('=').unwrap_or((pair, ""))));
    let is_known = keys.keys().all(|key| ["id", "src", "source", "env", "type"].contains(key));
    let Some(id) = keys.get("id").filter(|_| is_known) else {
        bail!(Problem::usage("write --secret id=ID,src=FILE or --secret id=ID,env=NAME"));
    };
    let (file, name) = (keys.get("src").or(keys.get("source")), keys.get("env"));
    let value = match (file, name) {
        (Some(file), None) if keys.get("type") != Some(&"env") => text::read(Path::new(file))?,
        _ => {
            let name = name.or(file).unwrap_or(id);
            std::env::var(name).map_err(|_| Problem::usage(format!("the secret {id} needs the variable {name}")))?
        }
    };
    Ok((id.to_string(), value))
}
