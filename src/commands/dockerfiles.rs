//! A Dockerfile and its lock. The lock is written only if it lacks a command, or something from outside.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::dockerfile_flags::{self, Wish};
use super::locked::{Locked, PinnedDockerfile, Update, WholeLock};
use super::recording::{self, Recorder};
use super::{attempts, cache};
use crate::documents::lockfile::dockerfile::{Build, DockerfileLock};
use crate::documents::lockfile::pins::{Pins, StepPin};
use crate::documents::lockfile::{self, AnyLock, Lock, Masks, Stored};
use crate::execute::{self, EarlierResults, Listeners};
use crate::format::Format;
use crate::frontend::dockerfile::{self, Asking, Dockerfile, Flags, Pinned, Pinner};
use crate::frontend::resolve::Upgrade;
use crate::machine::Machine;
use crate::platform::files;
use crate::platform::store::Digest;
use crate::report::{Change, Problem};

/// For `--upgrade`. It is the name of no pin, so the steps are proven for today's files and nothing moves.
const PROOFS: &str = "proofs";

pub struct Project {
    dockerfile: Dockerfile,
    /// The lock's.
    pub path: PathBuf,
    stored: Option<AnyLock>,
    has_conflict: bool,
    flags: Flags,
}

/// The command that may change a lock.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    /// With those who take the layers that are packed while the lock is proven.
    Build(&'a Listeners),
    /// It also has the lock list the names of the arguments that it is given.
    Lock,
    /// It writes nothing, and so proves nothing.
    Outdated,
}

/// A Dockerfile that has been built as far as it takes to know its pins.
struct Resolved {
    pinned: PinnedDockerfile,
    build: Build,
    /// All that it needs. `None` if the lock is to stay as it is.
    pins: Option<Pins>,
}

/// For `--no-lock`.
pub fn without_lock(machine: &Machine, dockerfile: &Path, flags: &Flags) -> Result<PinnedDockerfile> {
    let path = crate::documents::lockfile::place::of_dockerfile(dockerfile, None);
    let project = Project {
        dockerfile: Dockerfile::read(dockerfile)?,
        path,
        stored: None,
        has_conflict: false,
        flags: flags.clone(),
    };
    let pinned = project.pin(machine, flags, &Pins::default(), Asking::AsNeeded(&Upgrade::NOTHING), Format::NEWEST)?;
    Ok(project.with(pinned, flags, None, Vec::new()))
}

impl Project {
    pub fn open(
        machine: &Machine,
        dockerfile: &Path,
        path: PathBuf,
        stored: Option<Stored>,
        wish: Wish,
    ) -> Result<Self> {
        let has_conflict = stored.as_ref().is_some_and(|stored| stored.has_conflict);
        let stored = stored.map(|stored| stored.lock);
        if let Some(AnyLock::Pins(lock)) = &stored {
            lock.beside.put_into(machine.store)?;
        }
        let dockerfile = Dockerfile::read(dockerfile)?;
        let flags = match &stored {
            Some(stored) => dockerfile_flags::complete(machine.store, &dockerfile, wish, &path, stored)?,
            None => wish.flags().clone(),
        };
        Ok(Self { dockerfile, path, stored, has_conflict, flags })
    }

    fn folder(&self) -> PathBuf {
        files::folder_of(&self.path)
    }

    fn stale(&self, state: &str) -> Problem {
        let hint = format!("run `mlimg lock {}`", self.dockerfile.path.display());
        Problem::stale(format!("{} {state} {}", self.path.display(), self.dockerfile.path.display())).hint(hint)
    }

    /// With the lock as it is. Only the build can tell whether that has all the responses.
    pub fn as_locked(&self, machine: &Machine) -> Result<Locked> {
        let lock = match &self.stored {
            None => bail!(self.stale("does not exist for")),
            Some(_) if self.has_conflict => bail!(lockfile::unmended_conflict(&self.path)),
            Some(AnyLock::Pins(lock)) if lock.lacks_its_folder() => {
                let folder = lockfile::folder_beside(&self.path);
                let problem = Problem::stale(format!("{} is missing, and has the lock's proofs", folder.display()));
                bail!(problem.hint("commit that folder with the lock, or make it anew with `mlimg lock`"))
            }
            Some(AnyLock::Whole(lock)) => return self.released(machine, lock, Asking::Never),
            Some(AnyLock::Pins(lock)) => lock.as_ref(),
        };
        cache::keep_recordings(machine.store, &self.path, lock.all_pins().recorded_blobs())?;
        let known = self.known(lock)?;
        let pinned = self.pin(machine, &self.flags, &known, Asking::Never, Format::NEWEST)?;
        if let Some(line) = pinned.evaluated.line_of_new_command(&known.steps) {
            bail!(self.stale(&format!("is stale: it has not proven the command on line {line} of")));
        }
        let build = self.build_of(&pinned, &self.flags, lock)?;
        dockerfile_flags::remember(machine.store, &self.path, build, &self.flags)?;
        Ok(self.with(pinned, &self.flags, Some(lock.clone()), known.steps).into())
    }

    /// Fails as a locked build would.
    pub fn check(&self, machine: &Machine) -> Result<()> {
        match self.as_locked(machine)? {
            Locked::Dockerfile(pinned) => pinned.build(machine, None, Listeners::default()).map(drop),
            Locked::Whole(_) => Ok(()),
        }
    }

    /// Locks, and writes the result if it is new. A lock of version 2 stays for as long as nothing in it changes.
    pub fn update(&self, machine: &Machine, upgrade: &Upgrade, occasion: Occasion) -> Result<(Locked, Update)> {
        if let Some(AnyLock::Whole(lock)) = self.stored.as_ref().filter(|_| upgrade.is_nothing() && !self.has_conflict)
        {
            match self.released(machine, lock, Asking::AsNeeded(upgrade)) {
                Err(error) if Problem::of(&error).is_stale => {}
                fresh => return Ok((fresh?, Update::default())),
            }
        }
        let (mut lock, before) = self.lock_and_pins(machine)?;
        let Resolved { mut pinned, build, pins } = self.resolve(machine, &lock, &before, upgrade, occasion)?;
        let mut update = Update::default();
        if let Some(pins) = pins {
            let carried = recording::carried(machine, &pinned, &pins)?;
            let hidden = self.masks(&lock).hide(pins)?;
            update.kept_by_nobody = recording::tell_of_what_nobody_keeps(&pinned, &hidden, &carried);
            update.changes = hidden.changes_since(&self.earlier_pins(&lock, &build, &before)?);
            update.is_new = self.write(machine, &mut lock, build.clone(), hidden, carried)?;
            pinned.steps = self.known(&lock)?.steps;
        } else {
            cache::keep_recordings(machine.store, &self.path, lock.all_pins().recorded_blobs())?;
        }
        dockerfile_flags::remember(machine.store, &self.path, build, &self.flags)?;
        pinned.lock = Some(lock);
        Ok((pinned.into(), update))
    }

    /// What letting go of all pins would change.
    pub fn upgrades(&self, machine: &Machine) -> Result<Vec<Change>> {
        let (lock, before) = self.lock_and_pins(machine)?;
        let Resolved { build, pins, .. } = self.resolve(machine, &lock, &before, &Upgrade::All, Occasion::Outdated)?;
        Ok(self.masks(&lock).hide(pins.unwrap_or_default())?.changes_since(&self.earlier_pins(&lock, &build, &before)?))
    }

    /// A lock of version 2, if the Dockerfile still means what that has.
    fn released(&self, machine: &Machine, lock: &Lock, asking: Asking) -> Result<Locked> {
        if let Some(fault) = lock.known_fault() {
            bail!(self.stale(&format!("{fault}, so it gives a wrong image for")));
        }
        if self.flags.compression.is_some() {
            bail!(self.stale("is from a release that has no --compression, so it is stale for"));
        }
        let known = self.pins_of_released(machine, lock)?;
        let pinned = self.pin(machine, &self.flags, &known, asking, lock.format())?;
        if let Some(difference) = dockerfile::difference(lock, &pinned.evaluated) {
            bail!(self.stale(&format!("is stale: it does not match {difference}, in")));
        }
        pinned.evaluated.warn_of_unused();
        cache::keep_recordings(machine.store, &self.path, lock.recorded_blobs())?;
        Ok(WholeLock { lock: lock.clone(), folder: self.folder(), secret_variables: Default::default() }.into())
    }

    fn pins_of_released(&self, machine: &Machine, lock: &Lock) -> Result<Pins> {
        let way_to_lock = files::relative_to(&files::folder_of(&self.dockerfile.path), &self.folder())?;
        Ok(dockerfile::pins_of_released(lock, machine.store, &way_to_lock))
    }

    /// The lock that is to be changed, and the pins to start from.
    fn lock_and_pins(&self, machine: &Machine) -> Result<(DockerfileLock, Pins)> {
        let new = || DockerfileLock::new(files::relative_to(&self.folder(), &self.dockerfile.path)?);
        Ok(match &self.stored {
            None => (new()?, Pins::default()),
            Some(AnyLock::Whole(lock)) => (new()?, self.pins_of_released(machine, lock)?),
            Some(AnyLock::Pins(lock)) => (lock.as_ref().clone(), self.known(lock)?),
        })
    }

    /// What the lock had for the same build, to say what has changed.
    fn earlier_pins(&self, lock: &DockerfileLock, build: &Build, known: &Pins) -> Result<Pins> {
        match lock.nearest(build) {
            Some(nearest) => Ok(lock.pins_of(&Vec::from_iter(nearest.is_like(build).then_some(nearest)))),
            None => self.masks(lock).hide(known.clone()),
        }
    }

    fn masks(&self, lock: &DockerfileLock) -> Masks {
        Masks::new(&self.flags.arguments, Some(&lock.salt))
    }

    fn known(&self, lock: &DockerfileLock) -> Result<Pins> {
        self.masks(lock).reveal(lock.pins_for(&self.flags.as_build(
            &self.dockerfile.text,
            &self.folder(),
            &lock.salt,
        )?))
    }

    fn pin(&self, machine: &Machine, flags: &Flags, known: &Pins, asking: Asking, format: Format) -> Result<Pinned> {
        let pinner = Pinner { machine, dockerfile: &self.dockerfile, folder: &self.folder(), known, asking, format };
        let mut pinned = pinner.pin(flags)?;
        pinner.hash_context(&mut pinned.evaluated)?;
        Ok(pinned)
    }

    fn with(
        &self,
        pinned: Pinned,
        flags: &Flags,
        lock: Option<DockerfileLock>,
        steps: Vec<StepPin>,
    ) -> PinnedDockerfile {
        pinned.evaluated.warn_of_unused();
        let dockerfile = self.dockerfile.clone();
        PinnedDockerfile {
            dockerfile,
            flags: flags.clone(),
            evaluated: pinned.evaluated,
            folder: self.folder(),
            lock,
            steps,
        }
    }

    /// Without the flags that nothing took.
    fn build_of(&self, pinned: &Pinned, flags: &Flags, lock: &DockerfileLock) -> Result<Build> {
        let evaluated = &pinned.evaluated;
        let mut build = flags.as_build(&self.dockerfile.text, &self.folder(), &lock.salt)?;
        build.arguments.retain(|name| !evaluated.unused_arguments.contains(name));
        build.images.retain(|name, _| !evaluated.unused_contexts.contains(name));
        build.folders.retain(|name, _| !evaluated.unused_contexts.contains(name));
        build.secrets.retain(|id| evaluated.mounts_secret(id));
        Ok(build)
    }

    fn resolve(
        &self,
        machine: &Machine,
        lock: &DockerfileLock,
        known: &Pins,
        upgrade: &Upgrade,
        occasion: Occasion,
    ) -> Result<Resolved> {
        let mut flags = self.flags.clone();
        let mut known = known.clone();
        if let Upgrade::All = upgrade {
            known = Pins::default();
            // This is how a secret that the lock names is dropped.
            flags.secrets.retain(|id| machine.grants.secrets.contains_key(id));
        }
        let found = self.pin(machine, &flags, &known, Asking::AsNeeded(upgrade), Format::NEWEST)?;
        let packages = known.steps.iter().flat_map(|pin| pin.recorded.names()).map(str::to_owned);
        upgrade.warn_of_unknown(found.evaluated.names().chain(packages).chain([PROOFS.to_owned()]));
        let build = self.build_of(&found, &flags, lock)?;
        let covers_it = |other: &Build| {
            let has_same_names = matches!(occasion, Occasion::Build(_)) || other.arguments == build.arguments;
            other.is_like(&build) && other.secrets.is_superset(&build.secrets) && has_same_names
        };
        let has_moved = lock.dockerfile != files::relative_to(&self.folder(), &self.dockerfile.path)?;
        let has_new_command = found.evaluated.line_of_new_command(&known.steps).is_some();
        let is_afresh = lock.builds.is_empty() || !upgrade.is_nothing();
        let is_merged = self.has_conflict
            || self.earlier_pins(lock, &build, &Pins::default())?.steps.iter().any(|pin| pin.proof.is_none());
        let must_write = is_afresh
            || is_merged
            || found.has_new_pins
            || has_new_command
            || has_moved
            || !lock.builds.iter().any(covers_it);

        let mut pins = found.pins.clone();
        let digests = pins.images.iter().map(|pin| pin.digest);
        let new_images = digests.filter(|digest| known.images.iter().all(|pin| pin.digest != *digest)).collect();
        let pinned = self.with(found, &flags, Some(lock.clone()), known.steps);
        if !must_write && pinned.has_been_built(machine, &pinned.lowered(None)?) {
            return Ok(Resolved { pinned, build, pins: None });
        }
        let recorder =
            Recorder::new(machine, &pinned, upgrade, attempts::current(machine.store, &self.path, upgrade)?)?;
        let earlier_results = if is_afresh { EarlierResults::Ignored } else { EarlierResults::Taken };
        let (discovered, image) = recorder.discover(earlier_results, &new_images)?;
        if !must_write && !discovered.has_changes {
            recorder.tell_of_missing_proofs(&discovered);
            return Ok(Resolved { pinned, build, pins: None });
        }
        pins.steps = match occasion {
            Occasion::Outdated => recorder.unproven(&discovered)?,
            Occasion::Lock => recorder.prove(&discovered)?,
            Occasion::Build(listeners) => {
                execute::pack_during(image, &listeners.for_gzip(flags.compression), || recorder.prove(&discovered))?
            }
        };
        Ok(Resolved { pinned, build, pins: Some(pins) })
    }

    /// Returns whether the file has changed.
    fn write(
        &self,
        machine: &Machine,
        lock: &mut DockerfileLock,
        build: Build,
        pins: Pins,
        carried: BTreeMap<Digest, Vec<u8>>,
    ) -> Result<bool> {
        // Another process may have locked another target meanwhile.
        let turn = std::fs::File::open(&self.dockerfile.path)?;
        // Some network file systems have no locks.
        turn.lock().ok();
        let on_disk = match AnyLock::read(&self.path) {
            Ok(AnyLock::Pins(theirs)) if theirs.salt == lock.salt => Some(*theirs),
            _ => None,
        };
        if let Some(on_disk) = &on_disk {
            lock.clone_from(on_disk);
        }
        lock.dockerfile = files::relative_to(&self.folder(), &self.dockerfile.path)?;
        lock.set(build, pins, carried);
        // First, so that no lock on the disk names a response that a power cut could lose.
        cache::keep_recordings(machine.store, &self.path, lock.all_pins().recorded_blobs())?;
        attempts::end(machine.store, &self.path)?;
        let is_new = on_disk.as_ref() != Some(lock);
        if is_new {
            lock.write(&self.path)?;
            tracing::info!("Wrote {}", self.path.display());
        }
        Ok(is_new)
    }
}
