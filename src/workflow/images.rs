//! From what the user named to an image in the store.

use std::path::Path;

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;

use super::locks;
use crate::image::{Image, Location, Platform, names};
use crate::installed;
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
        Some(text) => match text.parse().map_err(|error| Problem::usage(format!("{error}")))? {
            Location::Name(name, _) if let Some(digest) = of_this_folder(machine, &name)? => Location::Digest(digest),
            other => other,
        },
        None => Location::Digest(names::latest(machine.store)?.ok_or_else(|| {
            Problem::usage("no image has been built from this folder").hint("name one, or run `mlimg build` first")
        })?),
    };
    machine.locate(&location, Platform::HOST, Path::new("."))
}

/// Fails if a manifest here has this name and no image yet, since any other image of that name is not what is meant.
fn of_this_folder(machine: &Machine, name: &str) -> Result<Option<Digest>> {
    let has_the_name = |digest: &Digest| {
        let lock = Image::read(machine.store, digest).and_then(|image| installed::lock_on_top(machine, &image));
        lock.ok().flatten().is_some_and(|embedded| embedded.lock.name() == name)
    };
    let mut found = names::in_folder(machine.store, name, Path::new("."))?;
    if found.is_none() {
        found = names::last_of_first_release(machine.store)?
            .and_then(|last| Some(last).filter(has_the_name).or_else(|| machine.store.recall("name", &name)));
    }
    match place::manifest_of(Path::new(&format!("{name}.lock"))) {
        Some(manifest) if found.is_none() => {
            let problem = Problem::usage(format!("no image named {name} has been built from {}", manifest.display()));
            bail!(problem.hint(format!("run `mlimg build {}`", manifest.display())))
        }
        _ => Ok(found),
    }
}
