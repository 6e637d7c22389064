//! From what the user named to an image in the store.

use std::path::Path;

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;

use super::projects::{self, Locking, Wish};
use crate::documents::installed;
use crate::documents::lockfile::place;
use crate::execute::Listeners;
use crate::frontend::dockerfile::Flags;
use crate::machine::Machine;
use crate::oci::image::{Image, Location, Platform, names};
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;

pub fn reference(text: &str) -> Result<Reference> {
    match text.parse()? {
        // A bare name would mean Docker Hub's official images.
        Location::Name(name, reference) if name.contains('/') => Ok(reference),
        _ => bail!("write HOST/REPOSITORY[:TAG]"),
    }
}

pub fn is_lock_or_manifest(named: &str) -> bool {
    place::is_lock(Path::new(named))
        || named.ends_with(".toml")
        || (place::is_dockerfile(named.as_ref()) && Path::new(named).is_file())
}

/// What Docker would call the image, if that can be told from how it was named.
pub fn name_in_engines(named: &str) -> Option<&str> {
    let is_name = !is_lock_or_manifest(named) && matches!(named.parse(), Ok(Location::Name(..) | Location::Daemon(_)));
    is_name.then(|| named.trim_start_matches("docker-daemon:"))
}

pub fn find(machine: &Machine, named: Option<&str>) -> Result<(Digest, Image)> {
    let location = match named {
        Some(file) if is_lock_or_manifest(file) => {
            let locked = projects::find(machine, Path::new(file), Locking::Never, Wish::AsBefore(&Flags::default()))?;
            Location::Digest(locked.build(machine, None, &Listeners::default())?)
        }
        Some(text) if let Some(problem) = taken_for_a_file(machine, text) => bail!(problem),
        Some(text) => match text.parse().map_err(|error| Problem::usage(format!("{error}")))? {
            Location::Name(name, _) if let Some(digest) = of_this_folder(machine, &name)? => Location::Digest(digest),
            other => other,
        },
        None => Location::Digest(names::latest(machine.store)?.ok_or_else(|| {
            Problem::usage("no image has been built from this folder").hint("name one, or run `mlimg build` first")
        })?),
    };
    machine.locate(&location, Platform::HOST, Path::new(".")).map_err(|error| {
        let Some(name) = named.filter(|name| !name.contains(['/', ':'])) else { return error };
        let built = names::all(machine.store);
        let meant = text::closest(name, built.iter().map(|named| named.name.as_str())).filter(|meant| *meant != name);
        match meant {
            Some(meant) => Problem::of(&error).hint(format!("did you mean the built image `{meant}`?")).into(),
            None if built.iter().any(|named| named.name == name) => error,
            None => Problem::of(&error)
                .hint("no built image has that name, so Docker Hub was asked; `mlimg images` lists them")
                .into(),
        }
    })
}

/// For a name that looks like a file's, which is never looked for in a registry.
fn taken_for_a_file(machine: &Machine, named: &str) -> Option<Problem> {
    let (path, is_bare) = (Path::new(named), !named.contains(['/', ':']));
    let ending = path.extension().and_then(|ending| ending.to_str()).filter(|_| !named.contains(':'));
    let is_archive = ending.is_some_and(|ending| ["tar", "tgz", "gz", "zst", "xz"].contains(&ending));
    let looks_so = path.is_file() || is_archive || named.starts_with(['.', '/', '~']) || (is_bare && ending.is_some());
    let is_layout = path.join("oci-layout").exists();
    if !(looks_so || is_layout)
        || names::seen_from(machine.store, named, Path::new(".")).is_ok_and(|built| built.is_some())
    {
        return None;
    }
    let meant = match place::nearest(path) {
        _ if is_layout => format!("oci:{named}"),
        _ if is_archive => format!("oci-archive:{named}"),
        Some(file) => file.display().to_string(),
        None => "NAME.lock`, `oci:DIR` or `oci-archive:FILE".into(),
    };
    Some(
        Problem::usage(format!("`{named}` looks like a file, and is no image's name")).hint(format!("write `{meant}`")),
    )
}

/// Fails if a manifest here has this name and no image yet, since any other image of that name is not what is meant.
fn of_this_folder(machine: &Machine, name: &str) -> Result<Option<Digest>> {
    let has_the_name = |digest: &Digest| {
        let lock = Image::read(machine.store, digest).and_then(|image| installed::lock_on_top(machine, &image));
        lock.ok().flatten().is_some_and(|embedded| embedded.lock.name() == name)
    };
    let mut found = names::in_folder(machine.store, name, Path::new("."))?;
    if found.is_none() {
        found = names::last_of_first_release(machine.store)?.and_then(|last| {
            Some(last).filter(has_the_name).or_else(|| machine.store.recall(&names::NamedByFirstRelease { name }))
        });
    }
    match place::manifest_of(Path::new(&format!("{name}.lock"))) {
        Some(manifest) if found.is_none() => {
            let problem = Problem::usage(format!("no image named {name} has been built from {}", manifest.display()));
            bail!(problem.hint(format!("run `mlimg build {}`", manifest.display())))
        }
        _ if found.is_none() => names::of_project(machine.store, name, Path::new(".")),
        _ => Ok(found),
    }
}
