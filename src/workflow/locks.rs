//! From a manifest or a lockfile to a lock that is fresh.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::format::Format;
use crate::image::Platform;
use crate::lockfile::{self, Lock, place};
use crate::machine::Machine;
use crate::manifest::Manifest;
use crate::resolve::{Locker, Upgrade};
use crate::util::{Change, Problem, files};

/// A manifest, the path of its lock, and what is there now.
pub struct Project {
    manifest: Manifest,
    pub path: PathBuf,
    pub lock: Option<Lock>,
}

impl Project {
    pub fn open(manifest: &Path, path: PathBuf) -> Result<Self> {
        let lock = path.exists().then(|| Lock::read(&path)).transpose()?;
        Ok(Self {
            manifest: Manifest::read(manifest, lock.as_ref().map(Lock::format).unwrap_or_default())?,
            lock,
            path,
        })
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
        Ok(lock)
    }

    /// What letting go of all pins would change.
    pub fn upgrades(&self, machine: &Machine, platform: Option<Platform>) -> Result<Vec<Change>> {
        Ok(lockfile::changes(self.lock.as_ref(), &self.resolve(machine, Upgrade::All, platform)?))
    }

    /// A lock keeps its format until that is upgraded, or it comes to hold what its version cannot.
    fn resolve(&self, machine: &Machine, upgrade: Upgrade, platform: Option<Platform>) -> Result<Lock> {
        let (folder, previous) = (&files::folder_of(&self.path), self.lock.as_ref());
        let lock = |manifest: &Manifest| {
            Locker { machine, manifest, folder, previous, upgrade: upgrade.clone(), platform }.lock()
        };
        let may_stay = self.manifest.format == Format::NEWEST || !upgrade.frees("format");
        match may_stay.then(|| lock(&self.manifest)).transpose()? {
            Some(lock) if lock.fits_its_version()? => Ok(lock),
            _ => lock(&Manifest::read(&self.manifest.path, Format::NEWEST)?),
        }
    }
}

/// The lock for a lockfile or a manifest, and the lock's folder. A manifest is locked first if
/// need be, unless `locked`.
pub fn find(machine: &Machine, named: &Path, locked: bool) -> Result<(Lock, PathBuf)> {
    if place::is_lock(named) {
        let path = place::find(named);
        if let Some(manifest) = place::manifest_of(&path).filter(|_| !path.exists()) {
            if !locked {
                tracing::info!("There is no {}, so {} is locked first", path.display(), manifest.display());
            }
            return find(machine, &manifest, locked);
        }
        let (lock, folder) = (Lock::read(&path)?, files::folder_of(&path));
        let Some(manifest) = lock.manifest.as_ref().map(|stamp| folder.join(&stamp.path)).filter(|path| path.exists())
        else {
            return Ok((lock, folder));
        };
        let manifest = Manifest::read(&files::relative_to(Path::new("."), &manifest)?, lock.format())?;
        return Ok((Project { manifest, path, lock: Some(lock) }.fresh_lock()?, folder));
    }
    if let Some(meant) = place::nearest(named).filter(|_| !named.is_file()) {
        bail!(
            Problem::usage(format!("there is no file {}", named.display()))
                .hint(format!("did you mean `{}`?", meant.display()))
        );
    }
    let project = Project::open(named, place::of_manifest(named, None))?;
    let lock = match project.fresh_lock() {
        Ok(lock) => lock,
        Err(stale) if locked => bail!(stale),
        Err(_) => {
            let lock = project.update(machine, Upgrade::Named(Vec::new()), None)?;
            lockfile::changes(project.lock.as_ref(), &lock).iter().for_each(|change| tracing::info!("{change}"));
            lock
        }
    };
    Ok((lock, files::folder_of(&project.path)))
}
