//! From a manifest or a lockfile to a lock that is fresh.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::dockerfiles::{Dockerfile, Flags, Given};
use super::{cache, reach};
use crate::format::Format;
use crate::image::Platform;
use crate::import;
use crate::lockfile::{self, Lock, place};
use crate::machine::Machine;
use crate::manifest::Manifest;
use crate::resolve::{BaseFacts, Locker, Recorder, Subject, Upgrade};
use crate::store::{Digest, Store};
use crate::util::{Change, Problem, files, held};

/// A manifest, the path of its lock, and what is there now.
pub struct Project {
    manifest: Manifest,
    pub path: PathBuf,
    /// As its file has it. For a Dockerfile that is only the pins, with the values of arguments put back in their URLs.
    lock: Option<Lock>,
    /// What the manifest was made from, if it is no file.
    dockerfile: Option<Dockerfile>,
}

/// A lock that has been made or found fresh.
pub struct Updated {
    lock: Lock,
    pub changes: Vec<Change>,
    /// Whether it differs from the one in the file.
    pub is_new: bool,
}

impl Project {
    /// `flags` are for a Dockerfile.
    pub fn open(
        machine: &Machine,
        manifest: &Path,
        path: PathBuf,
        flags: Flags,
        platform: Option<Platform>,
    ) -> Result<Self> {
        let mut lock = path.exists().then(|| Lock::read(&path)).transpose()?;
        if !place::is_dockerfile(manifest) && !import::has_from(manifest) {
            refuse_flags(manifest, flags)?;
            let manifest = Manifest::read(manifest, lock.as_ref().map(Lock::format).unwrap_or_default())?;
            held(&machine.grants.variables).extend(manifest.secret_names());
            return Ok(Self { manifest, path, lock, dockerfile: None });
        }
        let stamp = lock.as_ref().and_then(|lock| lock.manifest.as_ref());
        let mut dockerfile =
            Dockerfile::of_lock(machine.store, manifest, flags, stamp, &files::folder_of(&path), platform)?;
        let manifest = dockerfile.manifest()?;
        dockerfile.remember_arguments(machine.store, &manifest.fingerprint)?;
        if let Some(lock) = lock.as_mut().filter(|lock| lock.has_pins_alone()) {
            dockerfile.masks(lock).reveal(lock)?;
        }
        Ok(Self { manifest, path, lock, dockerfile: Some(dockerfile) })
    }

    fn folder(&self) -> PathBuf {
        files::folder_of(&self.path)
    }

    /// The lock as its file has it, unless that is missing or stale.
    pub fn fresh_lock(&self) -> Result<&Lock, Problem> {
        let state = match &self.lock {
            Some(lock) if let Some(fault) = lock.known_fault() => format!("{fault}, so it gives a wrong image for"),
            Some(lock) if lock.is_fresh_for(&self.manifest) => return Ok(lock),
            Some(_) => "is stale: it does not match".to_owned(),
            None => "does not exist for".to_owned(),
        };
        let manifest = self.manifest.path.display();
        Err(Problem::usage(format!("{} {state} {manifest}", self.path.display()))
            .hint(format!("run `mlimg lock {manifest}`")))
    }

    /// The same, with all that a build needs.
    fn whole_lock(&self, machine: &Machine) -> Result<Lock> {
        let lock = self.fresh_lock()?;
        let Some(dockerfile) = self.dockerfile.as_ref().filter(|_| lock.has_pins_alone()) else {
            reach::check(machine.store, lock, &self.folder(), Some(&self.manifest))?;
            return Ok(lock.clone());
        };
        let recorder = Recorder { attempt: new_attempt()?, subject: Subject::LockedDockerfile };
        self.resolve_dockerfile(machine, dockerfile.clone(), &Upgrade::NOTHING, None, &recorder)
    }

    /// Locks, and writes the result if it is new.
    pub fn update(&self, machine: &Machine, upgrade: &Upgrade, platform: Option<Platform>) -> Result<Updated> {
        let updated = self.resolve(machine, upgrade, platform)?;
        // First, so that no lock on the disk names a response that a power cut could lose.
        cache::keep_recordings(machine.store, &self.path, &updated.lock)?;
        if updated.is_new {
            let mut stored = self.as_stored(&updated.lock);
            if let Some(dockerfile) = &self.dockerfile {
                dockerfile.masks(&stored).hide(&mut stored)?;
                stored
                    .manifest
                    .iter()
                    .try_for_each(|stamp| dockerfile.remember_arguments(machine.store, &stamp.fingerprint))?;
            }
            stored.write(&self.path)?;
            tracing::info!("Wrote {}", self.path.display());
        }
        machine.store.remember("attempt", &whole_name(&self.path)?, &new_attempt()?)?;
        Ok(updated)
    }

    /// What letting go of all pins would change.
    pub fn upgrades(&self, machine: &Machine, platform: Option<Platform>) -> Result<Vec<Change>> {
        Ok(self.resolve(machine, &Upgrade::All, platform)?.changes)
    }

    fn as_stored(&self, lock: &Lock) -> Lock {
        if lock.has_pins_alone() { lock.pins_alone() } else { lock.clone() }
    }

    /// A lock that changes takes the newest format.
    fn resolve(&self, machine: &Machine, upgrade: &Upgrade, platform: Option<Platform>) -> Result<Updated> {
        let previous = self.lock.as_ref();
        previous.iter().for_each(|previous| upgrade.warn_of_unknown(previous));
        let subject = if self.dockerfile.is_some() { Subject::Dockerfile } else { Subject::Manifest };
        let recorder = &Recorder { attempt: self.attempt(machine.store, upgrade)?, subject };
        let folder = &self.folder();
        let locker = Locker { machine, manifest: &self.manifest, folder, previous, upgrade, platform, recorder };
        let lock = match (self.fresh_lock(), &self.dockerfile) {
            (Ok(old), _) if old.format() != Format::NEWEST && locker.leaves_as_it_is(old)? => old.clone(),
            (_, Some(dockerfile)) => {
                self.resolve_dockerfile(machine, dockerfile.clone(), upgrade, platform, recorder)?
            }
            _ if self.manifest.format == Format::NEWEST => locker.lock()?,
            _ => Locker { manifest: &Manifest::read(&self.manifest.path, Format::NEWEST)?, ..locker }.lock()?,
        };
        let stored = self.as_stored(&lock);
        Ok(Updated { changes: lockfile::changes(previous, &stored), is_new: previous != Some(&stored), lock })
    }

    fn resolve_dockerfile(
        &self,
        machine: &Machine,
        mut dockerfile: Dockerfile,
        upgrade: &Upgrade,
        platform: Option<Platform>,
        recorder: &Recorder,
    ) -> Result<Lock> {
        let folder = &self.folder();
        let mut again = None;
        let is_given = |id: &String| machine.grants.secrets.contains_key(id);
        // This is how a secret that the lock names is dropped.
        if matches!(upgrade, Upgrade::All) && !dockerfile.flags.secrets.iter().all(is_given) {
            dockerfile.flags.secrets.retain(is_given);
            again = Some(dockerfile.manifest()?);
        }
        // Only a base can tell its ONBUILD lines and its variables, on which the manifest depends.
        loop {
            let manifest = again.as_ref().unwrap_or(&self.manifest);
            let previous = self.lock.as_ref();
            let error = match (Locker { machine, manifest, folder, previous, upgrade, platform, recorder }).lock() {
                Ok(mut lock) => return dockerfile.stamp(&mut lock, folder).map(|()| lock),
                Err(error) => error,
            };
            let Some(BaseFacts { base, triggers, shadowing }) = error.downcast_ref() else { return Err(error) };
            let before = dockerfile.flags.clone();
            dockerfile.flags.triggers.insert(base.clone(), triggers.clone());
            dockerfile.flags.triggers.retain(|_, lines| !lines.is_empty());
            if !shadowing.is_empty() {
                dockerfile.flags.shadowed.entry(base.clone()).or_default().extend(shadowing.clone());
            }
            if dockerfile.flags == before {
                return Err(error);
            }
            again = Some(dockerfile.manifest()?);
        }
    }

    /// What was recorded is used again until a lock is written, but not for an upgrade.
    fn attempt(&self, store: &Store, upgrade: &Upgrade) -> Result<Digest> {
        if upgrade.is_nothing() {
            store.memoize("attempt", &whole_name(&self.path)?, |_| true, new_attempt)
        } else {
            new_attempt()
        }
    }
}

/// A `PathBuf` that is not UTF-8 cannot be serialized.
fn whole_name(path: &Path) -> Result<OsString> {
    Ok(std::path::absolute(path)?.into())
}

fn new_attempt() -> Result<Digest> {
    Ok(Digest::of(getrandom::u64()?.to_le_bytes()))
}

fn refuse_flags(file: &Path, flags: Flags) -> Result<()> {
    let has_any = match flags {
        Flags::Given(given) => *given != Given { secrets: given.secrets.clone(), ..Given::default() },
        Flags::Locked(arguments) => !arguments.is_empty(),
    };
    if has_any {
        bail!(Problem::usage(format!(
            "--build-arg, --target, --base and contexts are for a Dockerfile, which {} is not",
            file.display()
        )));
    }
    Ok(())
}

/// The lock for a lockfile or a manifest, and the lock's folder. A manifest is locked first if
/// need be, unless `locked`.
pub fn find(machine: &Machine, named: &Path, locked: bool, flags: Flags) -> Result<(Lock, PathBuf)> {
    if place::is_lock(named) {
        let path = place::find(named);
        let Some(manifest) = place::manifest_of(&path).filter(|_| !path.exists()) else {
            return Ok((of_lockfile(machine, &path, flags)?, files::folder_of(&path)));
        };
        if !locked {
            tracing::info!("There is no {}, so {} is locked first", path.display(), manifest.display());
        }
        return find(machine, &manifest, locked, flags);
    }
    if let Some(meant) = place::nearest(named).filter(|_| !named.is_file()) {
        bail!(
            Problem::usage(format!("there is no file {}", named.display()))
                .hint(format!("did you mean `{}`?", meant.display()))
        );
    }
    let project = Project::open(machine, named, place::of_manifest(named, None), flags, None)?;
    if locked || project.fresh_lock().is_ok() {
        cache::keep_recordings(machine.store, &project.path, project.fresh_lock()?)?;
        return Ok((project.whole_lock(machine)?, project.folder()));
    }
    let updated = project.update(machine, &Upgrade::NOTHING, None)?;
    updated.changes.iter().for_each(|change| tracing::info!("{change}"));
    Ok((updated.lock, project.folder()))
}

fn of_lockfile(machine: &Machine, path: &Path, flags: Flags) -> Result<Lock> {
    let arguments = match flags {
        Flags::Given(given) => {
            refuse_flags(path, Flags::Given(&Given { arguments: Default::default(), ..given.clone() }))?;
            &given.arguments
        }
        Flags::Locked(arguments) => arguments,
    };
    let lock = Lock::read(path)?;
    let folder = files::folder_of(path);
    cache::keep_recordings(machine.store, path, &lock)?;
    let manifest = lock.manifest.as_ref().map(|stamp| folder.join(&stamp.path));
    if let Some(manifest) = manifest.filter(|manifest| manifest.exists() || lock.has_pins_alone()) {
        let manifest = files::relative_to(Path::new("."), &manifest)?;
        let project = Project::open(machine, &manifest, path.to_owned(), Flags::Locked(arguments), None)?;
        return project.whole_lock(machine);
    }
    refuse_flags(path, Flags::Locked(arguments))?;
    if let Some(fault) = lock.known_fault() {
        bail!(
            Problem::usage(format!("{} {fault}", path.display()))
                .hint("run `mlimg lock` on its manifest or Dockerfile")
        );
    }
    reach::check(machine.store, &lock, &folder, None)?;
    Ok(lock)
}
