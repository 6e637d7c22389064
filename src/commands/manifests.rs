//! A manifest and its lock.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::locked::{Update, WholeLock};
use super::{attempts, cache, reach};
use crate::documents::lockfile::{self, AnyLock, Lock, Stored};
use crate::documents::manifest::Manifest;
use crate::format::Format;
use crate::frontend::resolve::{Locker, Upgrade};
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::platform::files;
use crate::report::{Change, Problem};
use crate::text;

pub struct Project {
    manifest: Manifest,
    /// The lock's.
    pub path: PathBuf,
    lock: Option<Lock>,
    has_conflict: bool,
    platform: Option<Platform>,
}

impl Project {
    pub fn open(manifest: &Path, path: PathBuf, stored: Option<Stored>, platform: Option<Platform>) -> Result<Self> {
        let has_conflict = stored.as_ref().is_some_and(|stored| stored.has_conflict);
        let lock = match stored.map(|stored| stored.lock) {
            Some(AnyLock::Whole(lock)) => Some(*lock),
            Some(AnyLock::Pins(_)) => {
                let problem = Problem::usage(format!("{} is the lock of a Dockerfile", path.display()));
                anyhow::bail!(problem.hint("rename the manifest, or name another lock with `mlimg lock --output`"));
            }
            None => None,
        };
        let manifest = Manifest::read(manifest, lock.as_ref().map(Lock::format).unwrap_or_default())?;
        Ok(Self { manifest, path, lock, has_conflict, platform })
    }

    fn folder(&self) -> PathBuf {
        files::folder_of(&self.path)
    }

    /// The lock as its file has it, unless that is missing or stale.
    pub fn fresh_lock(&self) -> Result<&Lock, Problem> {
        let manifest = self.manifest.path.display();
        let state = match &self.lock {
            None => format!("does not exist for {manifest}"),
            Some(_) if self.has_conflict => return Err(lockfile::unmended_conflict(&self.path)),
            Some(lock) if let Some(fault) = lock.known_fault() => {
                format!("{fault}, so it gives a wrong image for {manifest}")
            }
            Some(lock) if self.platform.is_some_and(|platform| platform != lock.platform()) => {
                format!("is for {}", lock.platform())
            }
            Some(lock) if lock.is_fresh_for(&self.manifest) => return Ok(lock),
            Some(lock) => match &lock.what_changed(&self.manifest)[..] {
                [] => format!("is stale: it does not match {manifest}"),
                changed => format!(
                    "is stale: it does not match {manifest}, where this has changed: {}",
                    text::some_of(changed, 8)
                ),
            },
        };
        Err(Problem::stale(format!("{} {state}", self.path.display())).hint(format!("run `mlimg lock {manifest}`")))
    }

    /// Fails unless the lock is fresh.
    pub fn as_locked(&self, machine: &Machine) -> Result<WholeLock> {
        let lock = self.fresh_lock()?;
        cache::keep_recordings(machine.store, &self.path, lock.recorded_blobs())?;
        reach::check(machine.store, lock, &self.folder(), Some(&self.manifest))?;
        Ok(self.whole(lock.clone()))
    }

    fn whole(&self, lock: Lock) -> WholeLock {
        WholeLock { lock, folder: self.folder(), secret_variables: self.manifest.secret_names().collect() }
    }

    /// Locks, and writes the result if it is new.
    pub fn update(&self, machine: &Machine, upgrade: &Upgrade) -> Result<(WholeLock, Update)> {
        let lock = self.resolve(machine, upgrade)?;
        let previous = self.lock.as_ref();
        let update = Update {
            changes: lockfile::changes(previous, &lock),
            is_new: previous != Some(&lock),
            ..Update::default()
        };
        // First, so that no lock on the disk names a response that a power cut could lose.
        cache::keep_recordings(machine.store, &self.path, lock.recorded_blobs())?;
        attempts::end(machine.store, &self.path)?;
        if update.is_new {
            lock.write(&self.path)?;
            tracing::info!("Wrote {}", self.path.display());
        }
        Ok((self.whole(lock), update))
    }

    /// What letting go of all pins would change.
    pub fn upgrades(&self, machine: &Machine) -> Result<Vec<Change>> {
        Ok(lockfile::changes(self.lock.as_ref(), &self.resolve(machine, &Upgrade::All)?))
    }

    /// A lock that changes takes the newest format.
    fn resolve(&self, machine: &Machine, upgrade: &Upgrade) -> Result<Lock> {
        let previous = self.lock.as_ref();
        previous.iter().for_each(|previous| upgrade.warn_of_unknown_in(previous));
        let locker = Locker {
            machine,
            manifest: &self.manifest,
            folder: &self.folder(),
            previous,
            upgrade,
            platform: self.platform,
            attempt: attempts::current(machine.store, &self.path, upgrade)?,
        };
        match self.fresh_lock() {
            Ok(old) if old.format() != Format::NEWEST && locker.leaves_as_it_is(old)? => Ok(old.clone()),
            _ if self.manifest.format == Format::NEWEST => locker.lock(),
            _ => Locker { manifest: &Manifest::read(&self.manifest.path, Format::NEWEST)?, ..locker }.lock(),
        }
    }
}
