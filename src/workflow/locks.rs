//! From a manifest or a lockfile to a lock that is fresh.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::dockerfiles::{Dockerfile, Given};
use crate::format::Format;
use crate::image::Platform;
use crate::import;
use crate::lockfile::{self, Lock, place};
use crate::machine::Machine;
use crate::manifest::Manifest;
use crate::resolve::{Locker, Recorder, Triggers, Upgrade};
use crate::store::{Digest, Store};
use crate::util::{Change, Problem, files};

/// A manifest, the path of its lock, and what is there now.
pub struct Project {
    manifest: Manifest,
    pub path: PathBuf,
    pub lock: Option<Lock>,
    /// What the manifest was made from, if it is no file.
    dockerfile: Option<Dockerfile>,
}

impl Project {
    /// `given` is for a Dockerfile, which otherwise has the flags of its lock.
    pub fn open(manifest: &Path, path: PathBuf, given: Option<&Given>, platform: Option<Platform>) -> Result<Self> {
        let lock = path.exists().then(|| Lock::read(&path)).transpose()?;
        let flags = lock.as_ref().and_then(|lock| lock.manifest.as_ref()?.flags.as_ref());
        let is_dockerfile = place::is_dockerfile(manifest) || import::has_from(manifest);
        let mut dockerfile =
            is_dockerfile.then(|| Dockerfile::new(manifest, given, flags, &files::folder_of(&path), platform));
        let manifest = match &mut dockerfile {
            Some(dockerfile) => dockerfile.manifest()?,
            None => {
                refuse_flags(manifest, given)?;
                Manifest::read(manifest, lock.as_ref().map(Lock::format).unwrap_or_default())?
            }
        };
        Ok(Self { manifest, path, lock, dockerfile })
    }

    pub fn fresh_lock(&self) -> Result<Lock, Problem> {
        self.lock.clone().filter(|lock| lock.is_fresh_for(&self.manifest)).ok_or_else(|| {
            let (lock, manifest) = (self.path.display(), self.manifest.path.display());
            let state = if self.lock.is_some() { "is stale: it does not match" } else { "does not exist for" };
            Problem::usage(format!("{lock} {state} {manifest}")).hint(format!("run `mlimg lock {manifest}`"))
        })
    }

    /// Locks, and writes the result if it is new.
    pub fn update(&self, machine: &Machine, upgrade: Upgrade, platform: Option<Platform>) -> Result<Lock> {
        let lock = self.resolve(machine, upgrade, platform)?;
        if self.lock.as_ref() != Some(&lock) {
            lock.write(&self.path)?;
            tracing::info!("Wrote {}", self.path.display());
        }
        machine.store.remember("attempt", &whole_name(&self.path)?, &new_attempt()?)?;
        note_need(machine.store, &self.path, &lock)?;
        Ok(lock)
    }

    /// What letting go of all pins would change.
    pub fn upgrades(&self, machine: &Machine, platform: Option<Platform>) -> Result<Vec<Change>> {
        Ok(lockfile::changes(self.lock.as_ref(), &self.resolve(machine, Upgrade::All, platform)?))
    }

    /// A lock keeps its format until that is upgraded, or it comes to hold what its version cannot.
    fn resolve(&self, machine: &Machine, upgrade: Upgrade, platform: Option<Platform>) -> Result<Lock> {
        let (folder, previous) = (&files::folder_of(&self.path), self.lock.as_ref());
        previous.iter().for_each(|previous| upgrade.warn_of_unknown(previous));
        let attempt = self.attempt(machine.store, &upgrade)?;
        let lock_with = |manifest: &Manifest, secrets| {
            let recorder = &Recorder { attempt, secrets };
            Locker { machine, manifest, folder, previous, upgrade: upgrade.clone(), platform, recorder }.lock()
        };
        if let Some(mut dockerfile) = self.dockerfile.clone() {
            let mut again = None;
            // Only a base can tell its ONBUILD lines, which the manifest then has to start with.
            loop {
                let secrets = dockerfile.secrets.clone();
                let error = match lock_with(again.as_ref().unwrap_or(&self.manifest), Some(secrets)) {
                    Ok(mut lock) => {
                        let flags = dockerfile.locked_flags(folder)?;
                        lock.manifest.iter_mut().for_each(|stamp| stamp.flags = Some(flags.clone()));
                        return Ok(lock);
                    }
                    Err(error) => error,
                };
                let Some(Triggers { base, lines }) = error.downcast_ref() else { return Err(error) };
                if dockerfile.flags.triggers.insert(base.clone(), lines.clone()).as_ref() == Some(lines) {
                    return Err(error);
                }
                again = Some(dockerfile.manifest()?);
            }
        }
        let lock = |manifest: &Manifest| lock_with(manifest, None);
        let may_stay = self.manifest.format == Format::NEWEST || !upgrade.frees("format");
        match may_stay.then(|| lock(&self.manifest)).transpose()? {
            Some(lock) if lock.fits_its_version()? => Ok(lock),
            _ => lock(&Manifest::read(&self.manifest.path, Format::NEWEST)?),
        }
    }

    /// What was recorded is used again until a lock is written, but not for an upgrade.
    fn attempt(&self, store: &Store, upgrade: &Upgrade) -> Result<Digest> {
        let is_plain = matches!(upgrade, Upgrade::Named(names) if names.is_empty());
        if is_plain { store.memoize("attempt", &whole_name(&self.path)?, |_| true, new_attempt) } else { new_attempt() }
    }
}

/// A `PathBuf` that is not UTF-8 cannot be serialized.
fn whole_name(path: &Path) -> Result<OsString> {
    Ok(std::path::absolute(path)?.into())
}

fn new_attempt() -> Result<Digest> {
    Ok(Digest::of(getrandom::u64()?.to_le_bytes()))
}

/// So that `cache prune` keeps the lock's responses, which may be had nowhere else.
fn note_need(store: &Store, path: &Path, lock: &Lock) -> Result<()> {
    let path = whole_name(path)?;
    if lock.recorded_blobs().is_empty() { Ok(()) } else { store.remember("needed", &path, &path) }
}

fn refuse_flags(file: &Path, given: Option<&Given>) -> Result<()> {
    if given.is_some_and(|given| *given != Given::default()) {
        bail!(Problem::usage(format!(
            "--build-arg, --target, --secret, --base and contexts are for a Dockerfile, which {} is not",
            file.display()
        )));
    }
    Ok(())
}

/// The lock for a lockfile or a manifest, and the lock's folder. A manifest is locked first if
/// need be, unless `locked`.
pub fn find(machine: &Machine, named: &Path, locked: bool, given: Option<&Given>) -> Result<(Lock, PathBuf)> {
    if place::is_lock(named) {
        let path = place::find(named);
        if let Some(manifest) = place::manifest_of(&path).filter(|_| !path.exists()) {
            if !locked {
                tracing::info!("There is no {}, so {} is locked first", path.display(), manifest.display());
            }
            return find(machine, &manifest, locked, given);
        }
        refuse_flags(&path, given)?;
        let (lock, folder) = (Lock::read(&path)?, files::folder_of(&path));
        note_need(machine.store, &path, &lock)?;
        let Some(manifest) = lock.manifest.as_ref().map(|stamp| folder.join(&stamp.path)).filter(|path| path.exists())
        else {
            return Ok((lock, folder));
        };
        let project = Project::open(&files::relative_to(Path::new("."), &manifest)?, path, None, None)?;
        return Ok((project.fresh_lock()?, folder));
    }
    if let Some(meant) = place::nearest(named).filter(|_| !named.is_file()) {
        bail!(
            Problem::usage(format!("there is no file {}", named.display()))
                .hint(format!("did you mean `{}`?", meant.display()))
        );
    }
    let project = Project::open(named, place::of_manifest(named, None), given, None)?;
    let lock = match project.fresh_lock() {
        Ok(lock) => lock,
        Err(stale) if locked => bail!(stale),
        Err(_) => {
            let lock = project.update(machine, Upgrade::Named(Vec::new()), None)?;
            lockfile::changes(project.lock.as_ref(), &lock).iter().for_each(|change| tracing::info!("{change}"));
            lock
        }
    };
    note_need(machine.store, &project.path, &lock)?;
    Ok((lock, files::folder_of(&project.path)))
}
