//! Which engine the Docker client's settings name.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};

use crate::report::Problem;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn settings_folder() -> Option<PathBuf> {
    variable("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")))
}

fn chosen_in_settings() -> Option<String> {
    let json = std::fs::read(settings_folder()?.join("config.json")).ok()?;
    let settings: serde_json::Value = serde_json::from_slice(&json).ok()?;
    Some(settings["currentContext"].as_str()?.to_owned())
}

/// The address that `docker` itself would use, if a context decides that.
pub fn address() -> Result<Option<String>> {
    let chosen = variable("DOCKER_CONTEXT").or_else(chosen_in_settings);
    let is_in_force = |name: &String| !["", "default"].contains(&name.as_str()) && variable("DOCKER_HOST").is_none();
    let Some(name) = chosen.filter(is_in_force) else { return Ok(None) };
    let asked = Command::new("docker").args(["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).output();
    let cause = match asked {
        Ok(output) if output.status.success() => return Ok(Some(String::from_utf8(output.stdout)?.trim().to_owned())),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("cannot run docker: {error}"),
    };
    // The usual socket may be another engine's.
    let problem = Problem::machine(format!("cannot find the engine of the Docker context `{name}`: {cause}"));
    bail!(problem.hint("choose another with `docker context use`, or set DOCKER_HOST"))
}
