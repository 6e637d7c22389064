//! `lock`: makes every choice, in stages, each against what the one before it built.

mod conda;
mod debs;
mod interpreter;
mod like_docker;
mod models;
mod pip;
mod recordings;
mod sources;
mod variables;

use std::path::Path;

use anyhow::{Context, Result};

use crate::assemble::{self, CopiedFiles};
use crate::gpu::libraries::OwnBuilds;
use crate::image::{Location, Platform, names};
use crate::lockfile::{self, Lock, ManifestStamp};
use crate::machine::Machine;
use crate::manifest::{Base, ImageSettings, Manifest};
use crate::plan::{Operation, budget};
use crate::source::Place;
use crate::util::{Problem, files};
use crate::{layer, python};
pub use like_docker::BaseFacts;
pub use recordings::{Recorder, Subject};
#[cfg(test)]
pub use variables::expand_any;
use variables::expanded;

/// Which earlier pins to let go of.
#[derive(Clone)]
pub enum Upgrade {
    /// Packages, sources, steps, models, `base` or `format`. There may be none.
    Named(Vec<String>),
    All,
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace(['_', '.'], "-")
}

impl Upgrade {
    pub const NOTHING: Self = Self::Named(Vec::new());

    pub fn is_nothing(&self) -> bool {
        matches!(self, Self::Named(names) if names.is_empty())
    }
    pub fn frees(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.iter().any(|named| plain(named) == plain(name)),
        }
    }

    pub fn warn_of_unknown(&self, lock: &Lock) {
        let Self::Named(names) = self else { return };
        let known: Vec<_> = lock.with_stages().into_iter().flat_map(Self::names_in).collect();
        for name in names.iter().filter(|name| !known.contains(&plain(name))) {
            tracing::warn!("the lock has no pin named `{name}` to upgrade");
        }
    }

    fn names_in(lock: &Lock) -> Vec<String> {
        let debs =
            lock.base.bootstrap.iter().chain(&lock.apt).flat_map(|plan| &plan.packages).map(|deb| deb.name.as_str());
        let wheels = lock.pip.iter().flat_map(|plan| &plan.packages).map(|pin| pin.name.as_ref());
        let mut known: Vec<_> = debs.chain(wheels).chain(["base", "format"]).map(plain).collect();
        known.extend(lock.conda.iter().flat_map(|plan| &plan.packages).map(|pin| plain(&pin.name)));
        known.extend(
            lock.sources
                .keys()
                .chain(lock.stages.keys())
                .chain(lock.models.keys())
                .chain(lock.steps.iter().map(|step| &step.name))
                .map(|name| plain(name.as_str())),
        );
        for (_, debs, pins) in lock.tools() {
            known.extend(debs.iter().flat_map(|plan| &plan.packages).map(|deb| plain(&deb.name)));
            known.extend(pins.iter().map(|pin| pin.name.to_string()));
        }
        known
    }
}

/// Not every base has one.
fn require_shells(lock: &Lock, tree: &layer::Tree) -> Result<()> {
    let needs = [
        (
            "/bin/bash",
            "steps and source builds",
            !lock.recipes.is_empty() || lock.steps.iter().any(|step| lock.uses_bash(step)),
        ),
        ("/bin/sh", "`commands` in [verify]", !lock.verify.commands.is_empty() && lock.steps.is_empty()),
    ];
    let has_apt_tools = lock.tools().any(|(_, debs, _)| debs.is_some());
    if let Some((shell, work, _)) =
        needs.iter().find(|(shell, _, is_needed)| *is_needed && !has_apt_tools && tree.find(shell).is_none())
    {
        let problem = Problem::failed(format!("the image has no {shell}, which {work} need"));
        anyhow::bail!(problem.hint("do without those, or use a base that has it"));
    }
    Ok(())
}

pub struct Locker<'a> {
    pub machine: &'a Machine<'a>,
    pub manifest: &'a Manifest,
    /// The folder that the lock will be in.
    pub folder: &'a Path,
    pub previous: Option<&'a Lock>,
    pub upgrade: &'a Upgrade,
    pub platform: Option<Platform>,
    pub recorder: &'a Recorder,
}

impl Locker<'_> {
    /// In the newest format, for which the manifest must have been read.
    pub fn lock(&self) -> Result<Lock> {
        let (machine, wishes) = (self.machine, &self.manifest.sections);
        let platform =
            self.platform.or(wishes.image.platform).or(self.previous.map(Lock::platform)).unwrap_or(Platform::HOST);
        let previous = self.previous.filter(|previous| previous.platform() == platform);
        let settings =
            ImageSettings { name: Some(self.manifest.name()), platform: Some(platform), ..wishes.image.clone() };

        let mut lock = Lock::new(self.manifest.format, settings, self.base(previous, platform)?);
        let stamp = ManifestStamp {
            path: files::relative_to(self.folder, &self.manifest.path)?,
            fingerprint: self.manifest.fingerprint,
            flags: None,
        };
        (lock.manifest, lock.run, lock.verify) = (Some(stamp), wishes.run.clone(), wishes.verify.clone());
        for (name, stage) in &self.manifest.stages {
            let earlier =
                previous.and_then(|lock| lock.stages.get(name)).filter(|_| !self.upgrade.frees(name.as_str()));
            lock.stages.insert(
                name.clone(),
                self.stage(stage, earlier, platform).with_context(|| format!("the stage {name}"))?,
            );
        }
        let settled = previous.filter(|previous| self.is_settled(previous, &lock));
        if let Some(previous) = settled.filter(|_| self.recorder.subject == Subject::Manifest) {
            let mut same = previous.clone();
            same.manifest = lock.manifest;
            return Ok(same);
        }
        let (sources, inputs) = self.sources(previous, platform)?;
        (lock.sources, lock.copies) = (sources.pins(), self.copies()?);
        let is_like_docker = lock.image.is_like_docker();
        for value in lock.image.labels.values_mut().filter(|_| !is_like_docker) {
            *value = variables::label(&sources::with_commits(value, &sources)?)?;
        }
        let mut assembly = assemble::start(machine, &lock, self.folder, &sources)?;
        if lock.base.stage.is_some() {
            lock.base.layers = assembly.image.layers.len();
        }
        if is_like_docker {
            like_docker::require_assumptions(self.manifest, &assembly.image)?;
        }
        for copy in lock
            .copies
            .iter()
            .filter(|copy| matches!(&copy.from, Some(Place::Source(name, _)) if !lock.stages.contains_key(name)))
        {
            CopiedFiles::gather(&assembly, copy)?;
        }

        lock.apt = self.apt(&assembly, &lock, previous.and_then(|previous| previous.apt.as_ref()))?;
        let own_builds = OwnBuilds::of(&assembly.tree);
        assemble::advance(&mut assembly, &lock, |next| matches!(next, Operation::Variables))?;
        let interpreter = self.interpreter(&assembly, &inputs)?;
        lock.copies.extend(interpreter.links.clone());
        let earlier = previous.and_then(|previous| previous.conda.as_ref());
        lock.conda = self.conda(&assembly, interpreter.version.as_ref(), interpreter.comes_from_conda, earlier)?;
        assemble::advance(&mut assembly, &lock, |next| matches!(next, Operation::Variables))?;
        lock.conda.iter_mut().try_for_each(|plan| conda::activate(&mut assembly, plan))?;
        if is_like_docker {
            like_docker::fill_image(&mut lock.image, &assembly.image)?;
        } else {
            lock.image.env = expanded(&lock.image.env, &assembly)?;
        }
        assemble::advance(&mut assembly, &lock, |next| matches!(next, Operation::Prepare))?;
        lock.models = self.models(&assembly, &lock)?;
        interpreter.require(&assembly, wishes.pip.interpreter())?;
        for layer in &assembly.image.layers[lock.base.layers..] {
            let added = layer::list(machine.store, layer)?;
            own_builds
                .shadowed_by(added.iter().map(|listed| listed.path.as_str()))
                .iter()
                .for_each(|warning| tracing::warn!("{warning}"));
        }
        lock.user = wishes.user.as_ref().map(|wish| assembly.fit_user(wish)).transpose()?;
        for step in &wishes.steps {
            let earlier = previous.and_then(|lock| lock.steps.iter().find(|earlier| earlier.name == step.name));
            let debs = self.apt_tools(&assembly, &lock, &step.apt, earlier.and_then(|step| step.apt.as_ref()))?;
            let mut step = step.with_tools(debs, Vec::new());
            if is_like_docker {
                like_docker::fill_step(&mut step, &assembly.image)?;
            } else {
                step.env = expanded(&step.env, &assembly)?;
            }
            step.transfers().try_for_each(|transfer| transfer.move_paths(&self.manifest.folder(), self.folder))?;
            lock.steps.push(step);
        }
        let mut deletes = false;
        let steps_need_python = wishes.steps.iter().any(|step| !step.wheels.is_empty() || !step.pip.is_empty());
        if !inputs.wants_nothing() || !wishes.pip.remove.is_empty() || steps_need_python {
            let pip::Resolved { mut plan, recipes, step_tools } =
                pip::resolve(self, &assembly, &lock, previous, inputs)?;
            let settled = python::settle(&assembly.fetcher, &assembly.image, &mut assembly.tree, &plan)?;
            (deletes, plan.stray) = (!settled.deleted.is_empty(), settled.stray);
            (lock.pip, lock.recipes) = (Some(plan), recipes);
            lock.steps.iter_mut().zip(step_tools).for_each(|(step, tools)| step.pip = tools);
        }
        require_shells(&lock, &assembly.tree)?;
        budget::wheel_layers(&lock, deletes)?;
        self.warn_of_little_disk(&lock)?;
        drop(assembly);
        match settled {
            Some(pins) => self.restore(&mut lock, pins)?,
            None if self.recorder.subject == Subject::LockedDockerfile => {
                anyhow::bail!(
                    Problem::usage("the lock does not have the Dockerfile's pins").hint("run `mlimg lock` again")
                )
            }
            None => self.record(&mut lock, previous, &sources)?,
        }
        lock.unpin_own_code();
        previous.iter().for_each(|previous| lock.keep_versions_from_git(previous, &sources));
        Ok(lock)
    }

    fn stage(&self, manifest: &Manifest, previous: Option<&Lock>, platform: Platform) -> Result<Lock> {
        let platform = manifest.sections.image.platform.or(Some(platform));
        Locker { manifest, previous, platform, ..*self }.lock()
    }

    /// Whether nothing has changed, and nothing is to be upgraded.
    fn is_settled(&self, previous: &Lock, new: &Lock) -> bool {
        let as_stored =
            |lock: &Lock| if self.recorder.subject == Subject::Manifest { lock.clone() } else { lock.pins_alone() };
        self.upgrade.is_nothing()
            && previous.format() == new.format()
            && previous.is_fresh_for(self.manifest)
            && previous.manifest.as_ref().map(|stamp| &stamp.path) == new.manifest.as_ref().map(|stamp| &stamp.path)
            && previous.base == new.base
            && previous.stages == as_stored(new).stages
    }

    /// For a fresh lock of an older format, which keeps that for as long as nothing in it changes.
    pub fn leaves_as_it_is(&self, old: &Lock) -> Result<bool> {
        let path = files::relative_to(self.folder, &self.manifest.path)?;
        if !self.upgrade.is_nothing()
            || self.platform.is_some_and(|platform| platform != old.platform())
            || old.manifest.as_ref().is_none_or(|stamp| stamp.path != path)
            || (self.manifest.has_local_base() && self.base(Some(old), old.platform())?.digest != old.base.digest)
        {
            return Ok(false);
        }
        let stages = self.manifest.stages.values().zip(old.stages.values());
        for (manifest, old) in stages.chain(self.manifest.base.as_deref().zip(old.base.stage.as_deref())) {
            if !(Locker { manifest, platform: None, ..*self }).leaves_as_it_is(old)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn base(&self, previous: Option<&Lock>, platform: Platform) -> Result<lockfile::Base> {
        let previous = previous.map(|previous| &previous.base);
        let (found_at, recorded) = match &self.manifest.sections.base {
            Base::Bootstrap { suite, mirror, keyring } => {
                let suite = suite.as_ref().map(ToString::to_string);
                return self.bootstrap(suite, mirror.as_ref(), keyring.as_ref(), previous, platform);
            }
            Base::Scratch | Base::Unstated => return Ok(lockfile::Base { scratch: true, ..lockfile::Base::default() }),
            Base::Manifest(_) => {
                let (manifest, earlier) = (
                    self.manifest.base.as_ref().context("the base was not read")?,
                    previous.cloned().unwrap_or_default(),
                );
                let stage = self.stage(manifest, earlier.stage.as_deref(), platform).context("the base's manifest")?;
                // The count of layers is made anew unless the whole lock stays.
                return Ok(lockfile::Base {
                    stage: Some(stage.into()),
                    layers: earlier.layers,
                    ..lockfile::Base::default()
                });
            }
            Base::Image(Location::File(form)) => {
                let path = self.manifest.folder().join(form.path());
                (
                    Location::File(form.at(path.clone())),
                    Location::File(form.at(files::relative_to(self.folder, &path)?)),
                )
            }
            Base::Image(location) => (location.clone(), location.clone()),
        };
        // A local file holds only its latest image, so there is no earlier pin to keep.
        let is_frozen = self.recorder.subject == Subject::LockedDockerfile;
        let keeps = is_frozen || (!self.manifest.has_local_base() && !self.upgrade.frees("base"));
        if let Some(previous) = previous.filter(|previous| keeps && previous.image.as_ref() == Some(&recorded)) {
            return Ok(previous.clone());
        }
        let (digest, image) = self.machine.locate(&found_at, platform, &self.manifest.folder())?;
        let built = match &found_at {
            Location::Name(name, _) => names::seen_from(self.machine.store, name, &self.manifest.folder())?.is_some(),
            _ => false,
        };
        Ok(lockfile::Base {
            built,
            image: Some(recorded),
            digest: Some(digest),
            layers: image.layers.len(),
            ..lockfile::Base::default()
        })
    }
}
