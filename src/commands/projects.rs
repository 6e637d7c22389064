//! From what the user named to a manifest or a Dockerfile with its lock.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

pub use super::dockerfile_flags::Wish;
use super::dockerfiles::{self, Occasion};
use super::locked::{Locked, Update, WholeLock};
use super::{cache, manifests, reach};
use crate::documents::lockfile::{AnyLock, Lock, Stored, place};
use crate::execute::Listeners;
use crate::frontend::dockerfile::Flags;
use crate::frontend::import;
use crate::frontend::resolve::Upgrade;
use crate::machine::Machine;
use crate::platform::files;
use crate::report::{Change, Problem};

pub enum Project {
    Manifest(Box<manifests::Project>),
    Dockerfile(Box<dockerfiles::Project>),
}

/// What a build may do to a lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Locking {
    /// It fails if that is missing or stale.
    Never,
    AsNeeded,
    /// It reads and writes none.
    Without,
}

pub fn is_dockerfile(path: &Path) -> bool {
    place::is_dockerfile(path) || import::has_from(path)
}

impl Project {
    /// `lock` is the path of its lock, if that is not the usual one.
    pub fn open(machine: &Machine, file: &Path, lock: Option<PathBuf>, wish: Wish) -> Result<Self> {
        let platform = wish.flags().platform;
        let path = lock.unwrap_or_else(|| place::of_manifest(file, platform));
        let stored = path.exists().then(|| Stored::read(&path)).transpose()?;
        if is_dockerfile(file) {
            return Ok(Self::Dockerfile(dockerfiles::Project::open(machine, file, path, stored, wish)?.into()));
        }
        refuse_flags(file, wish.flags())?;
        Ok(Self::Manifest(manifests::Project::open(file, path, stored, platform)?.into()))
    }

    /// That of its lock.
    pub fn path(&self) -> &Path {
        match self {
            Self::Manifest(project) => &project.path,
            Self::Dockerfile(project) => &project.path,
        }
    }

    /// Why the lock is stale or missing, if it is.
    pub fn staleness(&self, machine: &Machine) -> Result<Option<Problem>> {
        match self {
            Self::Manifest(project) => Ok(project.fresh_lock().err()),
            Self::Dockerfile(project) => match project.check(machine) {
                Err(error) if Problem::of(&error).is_stale => Ok(Some(Problem::of(&error))),
                checked => checked.map(|()| None),
            },
        }
    }

    /// Locks, and writes the result if it is new.
    pub fn update(&self, machine: &Machine, upgrade: &Upgrade) -> Result<Update> {
        match self {
            Self::Manifest(project) => Ok(project.update(machine, upgrade)?.1),
            Self::Dockerfile(project) => Ok(project.update(machine, upgrade, Occasion::Lock)?.1),
        }
    }

    /// What letting go of all pins would change.
    pub fn upgrades(&self, machine: &Machine) -> Result<Vec<Change>> {
        match self {
            Self::Manifest(project) => project.upgrades(machine),
            Self::Dockerfile(project) => project.upgrades(machine),
        }
    }

    fn as_locked(&self, machine: &Machine) -> Result<Locked> {
        match self {
            Self::Manifest(project) => Ok(project.as_locked(machine)?.into()),
            Self::Dockerfile(project) => project.as_locked(machine),
        }
    }

    fn locked_as_needed(&self, machine: &Machine, listeners: &Listeners) -> Result<Locked> {
        let (locked, update) = match self {
            Self::Manifest(project) if project.fresh_lock().is_ok() => return self.as_locked(machine),
            Self::Manifest(project) => {
                let (lock, update) = project.update(machine, &Upgrade::NOTHING)?;
                (lock.into(), update)
            }
            Self::Dockerfile(project) => project.update(machine, &Upgrade::NOTHING, Occasion::Build(listeners))?,
        };
        update.changes.iter().for_each(|change| tracing::info!("{change}"));
        Ok(locked)
    }
}

fn refuse_flags(file: &Path, flags: &Flags) -> Result<()> {
    if *flags != (Flags { secrets: flags.secrets.clone(), platform: flags.platform, ..Flags::default() }) {
        let file = file.display();
        bail!(Problem::usage(format!(
            "--build-arg, --target, --base, --compression and contexts are for a Dockerfile, which {file} is not"
        )));
    }
    Ok(())
}

/// What it takes to build a lockfile, a manifest or a Dockerfile.
pub fn find(machine: &Machine, named: &Path, locking: Locking, wish: Wish) -> Result<Locked> {
    find_for(&Listeners::default(), machine, named, locking, wish)
}

/// The same for a build, whose `listeners` get the layers that are made while it locks.
pub fn find_for(
    listeners: &Listeners,
    machine: &Machine,
    named: &Path,
    locking: Locking,
    wish: Wish,
) -> Result<Locked> {
    if named.extension().is_some_and(|ending| ["hcl", "yaml", "yml"].iter().any(|known| ending == *known)) {
        let problem = Problem::usage(format!("{} is no manifest, Dockerfile or lock", named.display()));
        bail!(
            problem
                .hint(format!("build a Compose file or a bake file with `mlimg buildx bake -f {}`", named.display()))
        );
    }
    if locking == Locking::Without {
        if place::is_lock(named) || !is_dockerfile(named) {
            let problem = Problem::usage(format!("--no-lock is for a Dockerfile, which {} is not", named.display()));
            bail!(problem.hint("a manifest is built through its lock, which costs no second run"));
        }
        return Ok(dockerfiles::without_lock(machine, named, wish.flags())?.into());
    }
    if place::is_lock(named) {
        let path = place::find(named);
        let Some(manifest) = place::manifest_of(&path).filter(|_| !path.exists()) else {
            return of_lockfile(machine, &path, wish.flags());
        };
        if locking == Locking::AsNeeded {
            tracing::info!("There is no {}, so {} is locked first", path.display(), manifest.display());
        }
        return find_for(listeners, machine, &manifest, locking, wish);
    }
    if let Some(meant) = place::nearest(named).filter(|_| !named.is_file()) {
        let problem = Problem::usage(format!("there is no file {}", named.display()));
        bail!(problem.hint(format!("did you mean `{}`?", meant.display())));
    }
    let project = Project::open(machine, named, None, wish)?;
    if locking == Locking::Never { project.as_locked(machine) } else { project.locked_as_needed(machine, listeners) }
}

fn of_lockfile(machine: &Machine, path: &Path, flags: &Flags) -> Result<Locked> {
    refuse_flags(path, &Flags { arguments: Default::default(), ..flags.clone() })?;
    let folder = files::folder_of(path);
    let stored = AnyLock::read(path)?;
    cache::keep_recordings(machine.store, path, stored.recorded_blobs())?;
    let file = match stored {
        AnyLock::Pins(lock) => folder.join(lock.dockerfile),
        AnyLock::Whole(lock) => match lock.manifest.as_ref().map(|stamp| folder.join(&stamp.path)) {
            Some(manifest) if manifest.exists() => manifest,
            _ => return alone(machine, path, *lock, flags),
        },
    };
    let file = files::relative_to(Path::new("."), &file)?;
    Project::open(machine, &file, Some(path.to_owned()), Wish::AsBefore(flags))?.as_locked(machine)
}

/// A lock whose manifest is not there.
fn alone(machine: &Machine, path: &Path, lock: Lock, flags: &Flags) -> Result<Locked> {
    refuse_flags(path, flags)?;
    let other_platform = flags.platform.filter(|platform| *platform != lock.platform());
    if let Some(fault) = lock.known_fault().or(other_platform.map(|_| format!("is for {}", lock.platform()))) {
        let problem = Problem::usage(format!("{} {fault}", path.display()));
        bail!(problem.hint("run `mlimg lock` on its manifest or Dockerfile"));
    }
    let folder = files::folder_of(path);
    reach::check(machine.store, &lock, &folder, None)?;
    Ok(WholeLock { lock, folder, secret_variables: Default::default() }.into())
}
