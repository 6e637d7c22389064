//! From what the user named to an image in the store.

use std::path::Path;

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;

use super::locks;
use crate::image::{Image, Location, Platform};
use crate::lockfile::place;
use crate::machine::Machine;
use crate::store::Digest;
use crate::util::Problem;

pub fn reference(text: &str) -> Result<Reference> {
    match text.parse()? {
        // A bare name would mean Docker Hub's official images.
        Location::Name(name, reference) if name.contains('/') => Ok(reference),
        _ => bail!("write HOST/REPOSITORY[:TAG]"),
    }
}

/// Makes `digest` the image that its name, and this folder, stand for.
pub fn remember(machine: &Machine, name: &str, digest: &Digest) -> Result<()> {
    machine.name(name, digest)?;
    machine.store.remember("last", &folder_key()?, digest)
}

fn folder_key() -> Result<String> {
    Ok(std::env::current_dir()?.to_string_lossy().into_owned())
}

pub fn is_lock_or_manifest(named: &str) -> bool {
    place::is_lock(Path::new(named)) || named.ends_with(".toml")
}

/// What Docker would call the image, if that can be told from how it was named.
pub fn name_in_engines(named: &str) -> Option<&str> {
    let is_name = !is_lock_or_manifest(named) && matches!(named.parse(), Ok(Location::Name(..) | Location::Daemon(_)));
    is_name.then(|| named.trim_start_matches("docker-daemon:"))
}

pub fn find(machine: &Machine, named: Option<&str>) -> Result<(Digest, Image)> {
    let location = match named {
        Some(file) if is_lock_or_manifest(file) => {
            let (lock, folder) = locks::find(machine, Path::new(file), true)?;
            Location::Digest(crate::build::build(machine, &lock, &folder, None)?)
        }
        Some(text) => text.parse().map_err(|error| Problem::usage(format!("{error}")))?,
        None => Location::Digest(machine.store.recall("last", &folder_key()?).ok_or_else(|| {
            Problem::usage("no image has been built from this folder").hint("name one, or run `mlimg build` first")
        })?),
    };
    machine.locate(&location, Platform::HOST)
}
