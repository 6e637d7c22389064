//! Makes mlimg the plug-in `buildx` of this user's Docker client, and undoes that.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::machine::docker;
use crate::platform::files;
use crate::report::Problem;
use crate::text;

/// The client looks for this name, in the user's folder before the system's.
pub const PLUGIN: &str = "docker-buildx";

struct Places {
    plugin: PathBuf,
    config: PathBuf,
    /// It exists for as long as mlimg is installed, and has what was there before.
    earlier: PathBuf,
}

impl Places {
    fn find() -> Result<Self> {
        let folder = docker::settings_folder().context("set HOME or DOCKER_CONFIG")?;
        Ok(Self {
            plugin: folder.join("cli-plugins").join(PLUGIN),
            config: folder.join("config.json"),
            earlier: folder.join("before-mlimg"),
        })
    }

    fn earlier_alias(&self) -> PathBuf {
        self.earlier.join("alias.json")
    }

    fn read_config(&self) -> Result<Value> {
        let text = if self.config.exists() { text::read(&self.config)? } else { String::new() };
        let config = if text.trim().is_empty() { Some(json!({})) } else { serde_json::from_str(&text).ok() };
        let is_usable =
            |config: &Value| config.is_object() && (config["aliases"].is_object() || config["aliases"].is_null());
        let problem = || {
            Problem::usage(format!("{} is not a Docker configuration", self.config.display())).hint("mend or remove it")
        };
        Ok(config.filter(is_usable).ok_or_else(problem)?)
    }

    /// A client before version 23 hands `docker build` to a plug-in only under this alias. Null takes it out.
    fn set_alias(&self, mut config: Value, alias: Value) -> Result<()> {
        if config["aliases"]["builder"] == alias {
            return Ok(());
        }
        config["aliases"]["builder"] = alias;
        config["aliases"].as_object_mut().into_iter().for_each(|aliases| aliases.retain(|_, value| !value.is_null()));
        config
            .as_object_mut()
            .into_iter()
            .for_each(|keys| keys.retain(|key, value| key != "aliases" || *value != json!({})));
        files::write(&self.config, serde_json::to_string_pretty(&config)? + "\n")
    }

    fn is_mlimg(&self) -> bool {
        self.plugin.read_link().is_ok_and(|program| program.file_name().is_some_and(|name| name == "mlimg"))
            || same_file(&self.plugin, Path::new("/proc/self/exe"))
    }
}

fn same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// Returns the path of the plug-in.
pub fn install() -> Result<PathBuf> {
    let places = Places::find()?;
    let config = places.read_config()?;
    fs_err::create_dir_all(&places.earlier)?;
    if !places.earlier_alias().exists() {
        files::write(&places.earlier_alias(), config["aliases"]["builder"].to_string())?;
    }
    let program = std::env::current_exe()?;
    if places.is_mlimg() {
        fs_err::remove_file(&places.plugin)?;
    } else if places.plugin.symlink_metadata().is_ok() {
        fs_err::rename(&places.plugin, places.earlier.join(PLUGIN))?;
    }
    fs_err::create_dir_all(files::folder_of(&places.plugin))?;
    fs_err::os::unix::fs::symlink(program, &places.plugin)?;
    places.set_alias(config, "buildx".into())?;
    Ok(places.plugin)
}

pub fn uninstall() -> Result<()> {
    let places = Places::find()?;
    if !places.earlier_alias().exists() {
        bail!(Problem::usage(format!("mlimg has not been installed as {}", places.plugin.display())));
    }
    places.set_alias(places.read_config()?, serde_json::from_slice(&fs_err::read(places.earlier_alias())?)?)?;
    if places.is_mlimg() {
        fs_err::remove_file(&places.plugin)?;
    }
    // One that the user has put there meanwhile is newer, and stays.
    let earlier = places.earlier.join(PLUGIN);
    if earlier.symlink_metadata().is_ok() && places.plugin.symlink_metadata().is_err() {
        fs_err::rename(earlier, &places.plugin)?;
    }
    Ok(fs_err::remove_dir_all(&places.earlier)?)
}
