//! `lock`: makes every choice, in stages, each against what the one before it built.

mod conda;
mod debs;
mod docker_rules;
mod interpreter;
mod models;
mod pip;
mod recordings;
mod sources;
mod variables;

use std::path::Path;

use anyhow::{Context, Result};

use crate::documents::lockfile::{self, Lock};
use crate::documents::manifest::{Base, ImageSettings, Manifest, PipInputs};
use crate::documents::order::{Part, budget};
use crate::execute::{self, Assembly, Builder, Network, Options};
use crate::frontend::lower::{self, Lowered};
use crate::machine::Machine;
use crate::machine::gpu::libraries::OwnBuilds;
use crate::oci::image::{Location, Platform, names};
use crate::oci::layer;
use crate::packages::python;
use crate::packages::source::Place;
use crate::platform::files;
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text::plain_name as plain;

use variables::expanded;
#[cfg(test)]
pub use variables::{expand_any, with_base_values};

/// Which earlier pins to let go of.
#[derive(Clone)]
pub enum Upgrade {
    /// Packages, sources, steps, models, `base` or `format`. There may be none.
    Named(Vec<String>),
    All,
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

    pub fn warn_of_unknown_in(&self, lock: &Lock) {
        self.warn_of_unknown(lock.with_stages().into_iter().flat_map(Self::names_in));
    }

    /// `known` are the names of all that could be upgraded.
    pub fn warn_of_unknown(&self, known: impl Iterator<Item = String>) {
        let Self::Named(names) = self else { return };
        let known: Vec<_> = known.chain(["base".into(), "format".into()]).map(|name| plain(&name)).collect();
        for name in names.iter().filter(|name| !known.contains(&plain(name))) {
            tracing::warn!("the lock has no pin named `{name}` to upgrade");
        }
    }

    fn names_in(lock: &Lock) -> Vec<String> {
        let debs =
            lock.base.bootstrap.iter().chain(&lock.apt).flat_map(|plan| &plan.packages).map(|deb| deb.name.as_str());
        let wheels = lock.pip.iter().flat_map(|plan| &plan.packages).map(|pin| pin.name.as_ref());
        let mut known: Vec<_> = debs.chain(wheels).map(plain).collect();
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
            !lock.recipes.is_empty() || lock.steps.iter().any(|step| step.uses_bash(lock.image.rules)),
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
    /// The same until a lock is written, so that a failure costs no earlier step's recording.
    pub attempt: Digest,
}

impl Locker<'_> {
    /// In the newest format, for which the manifest must have been read.
    pub fn lock(&self) -> Result<Lock> {
        let wishes = &self.manifest.sections;
        let platform =
            self.platform.or(wishes.image.platform).or(self.previous.map(Lock::platform)).unwrap_or(Platform::HOST);
        let previous = self.previous.filter(|previous| previous.platform() == platform);
        let mut lock = self.with_base_and_stages(previous, platform)?;
        if let Some(previous) = previous.filter(|previous| self.is_settled(previous, &lock)) {
            let mut same = previous.clone();
            self.stamp(&mut same)?;
            return Ok(same);
        }
        let (sources, inputs) = self.sources(previous, platform)?;
        lock.sources = sources.pins();
        lock.copies = self.copies()?;
        for value in lock.image.labels.values_mut().filter(|_| !wishes.image.is_like_docker()) {
            *value = variables::label(&sources::with_commits(value, &sources)?)?;
        }
        let options = Options {
            network: Network::Recorded { attempt: self.attempt },
            secret_variables: self.manifest.secret_names().collect(),
            ..Options::default()
        };
        let builder = Builder::new(self.machine, self.folder, options);
        let assembly = self.choose_below_python(&builder, &mut lock, previous, &inputs)?;
        lock.user = wishes.user.as_ref().map(|wish| assembly.fit_user(wish)).transpose()?;
        lock.steps = self.steps(&assembly, &lock, previous)?;
        self.choose_python(assembly, &mut lock, previous, inputs)?;
        self.warn_of_little_disk(&lock)?;
        self.record(&builder, &mut lock, previous)?;
        lock.unpin_own_code();
        previous.iter().for_each(|previous| lock.keep_versions_from_git(previous, &sources));
        self.stamp(&mut lock)?;
        Ok(lock)
    }

    fn stamp(&self, lock: &mut Lock) -> Result<()> {
        lock.stamp(self.manifest, files::relative_to(self.folder, &self.manifest.path)?);
        Ok(())
    }

    fn with_base_and_stages(&self, previous: Option<&Lock>, platform: Platform) -> Result<Lock> {
        let wishes = &self.manifest.sections;
        let settings =
            ImageSettings { name: Some(self.manifest.name()), platform: Some(platform), ..wishes.image.clone() };
        let mut lock = Lock::new(self.manifest.format, settings, self.base(previous, platform)?);
        self.stamp(&mut lock)?;
        lock.run = wishes.run.clone();
        lock.verify = wishes.verify.clone();
        for (name, stage) in &self.manifest.stages {
            let earlier =
                previous.and_then(|lock| lock.stages.get(name)).filter(|_| !self.upgrade.frees(name.as_str()));
            let locked = self.stage(stage, earlier, platform).with_context(|| format!("the stage {name}"))?;
            lock.stages.insert(name.clone(), locked);
        }
        Ok(lock)
    }

    /// The graph of what has been chosen so far, before the first part that `stops`.
    fn lowered(&self, lock: &Lock, stops: impl FnMut(&Part) -> bool) -> Result<Lowered> {
        let mut lock = lock.clone();
        lock.pin_local_files(self.folder)?;
        lower::up_to(&lock, stops)
    }

    /// Chooses each part against the image below it, and returns the image that Python packages go into.
    fn choose_below_python<'b>(
        &self,
        builder: &Builder<'b>,
        lock: &mut Lock,
        previous: Option<&Lock>,
        inputs: &PipInputs,
    ) -> Result<Assembly<'b>> {
        let build = |lock: &Lock, stops: fn(&Part) -> bool| {
            // Files with `pin = false` lie higher up, and need not exist yet.
            let mut lower_parts = lock.clone();
            lower_parts.copies.retain(|copy| !copy.late);
            let lowered = self.lowered(&lower_parts, stops)?;
            builder.build(&lowered.graph, lowered.top)
        };
        let is_variables = |part: &Part| matches!(part, Part::Variables);
        let base = build(lock, is_variables)?;
        if lock.base.stage.is_some() {
            lock.base.layers = base.image.layers.len();
        }
        if lock.image.is_like_docker() {
            docker_rules::require_triggers(&lock.image, &base.image)?;
        }
        for copy in &lock.copies {
            if matches!(&copy.from, Some(Place::Source(name, _)) if !lock.stages.contains_key(name)) {
                execute::check_copied(&base, copy)?;
            }
        }

        lock.apt = self.apt(&base, lock, previous.and_then(|previous| previous.apt.as_ref()))?;
        let with_apt = build(lock, is_variables)?;
        let interpreter = self.interpreter(&with_apt, inputs)?;
        lock.copies.extend(interpreter.links.clone());
        let earlier = previous.and_then(|previous| previous.conda.as_ref());
        lock.conda = self.conda(&with_apt, interpreter.version.as_ref(), interpreter.comes_from_conda, earlier)?;
        let mut with_conda = build(lock, is_variables)?;
        if let Some(plan) = &mut lock.conda {
            conda::activate(&with_conda, plan)?;
            with_conda.image.set_variables(plan.env.clone());
        }
        if lock.image.is_like_docker() {
            docker_rules::fill_image(&mut lock.image, &with_conda.image)?;
        } else {
            lock.image.env = expanded(&lock.image.env, &with_conda)?;
        }

        let assembly = build(lock, |part| matches!(part, Part::Prepare))?;
        lock.models = self.models(&assembly, lock)?;
        interpreter.require(&assembly, self.manifest.sections.pip.interpreter())?;
        let own_builds = OwnBuilds::of(&base.tree);
        for layer in &assembly.image.layers[lock.base.layers..] {
            let added = layer::list(self.machine.store, layer)?;
            for warning in own_builds.shadowed_by(added.iter().map(|listed| listed.path.as_str())) {
                tracing::warn!("{warning}");
            }
        }
        Ok(assembly)
    }

    /// With their variables and apt tools. Their Python tools are chosen with the image's packages.
    fn steps(&self, assembly: &Assembly, lock: &Lock, previous: Option<&Lock>) -> Result<Vec<lockfile::Step>> {
        let mut steps = Vec::new();
        for wish in &self.manifest.sections.steps {
            let earlier = previous.and_then(|lock| lock.steps.iter().find(|earlier| earlier.name == wish.name));
            let debs = self.apt_tools(assembly, lock, &wish.apt, earlier.and_then(|step| step.apt.as_ref()))?;
            let mut step = wish.with_tools(debs, Vec::new());
            if lock.image.is_like_docker() {
                docker_rules::fill_step(&mut step, &assembly.image)?;
            } else {
                step.env = expanded(&step.env, assembly)?;
            }
            step.transfers().try_for_each(|transfer| transfer.move_paths(&self.manifest.folder(), self.folder))?;
            steps.push(step);
        }
        Ok(steps)
    }

    fn choose_python(
        &self,
        mut assembly: Assembly,
        lock: &mut Lock,
        previous: Option<&Lock>,
        inputs: PipInputs,
    ) -> Result<()> {
        let wishes = &self.manifest.sections;
        let mut deletes = false;
        let steps_need_python = wishes.steps.iter().any(|step| !step.wheels.is_empty() || !step.pip.is_empty());
        if !inputs.wants_nothing() || !wishes.pip.remove.is_empty() || steps_need_python {
            let pip::Resolved { mut plan, recipes, step_tools } =
                pip::resolve(self, &assembly, lock, previous, inputs)?;
            let settled = python::settle(&assembly.fetcher, &assembly.image, &mut assembly.tree, &plan)?;
            deletes = !settled.deleted.is_empty();
            plan.stray = settled.stray;
            lock.pip = Some(plan);
            lock.recipes = recipes;
            lock.steps.iter_mut().zip(step_tools).for_each(|(step, tools)| step.pip = tools);
        }
        require_shells(lock, &assembly.tree)?;
        budget::wheel_layers(lock, deletes).map(drop)
    }

    fn stage(&self, manifest: &Manifest, previous: Option<&Lock>, platform: Platform) -> Result<Lock> {
        let platform = manifest.sections.image.platform.or(Some(platform));
        Locker { manifest, previous, platform, ..*self }.lock()
    }

    /// Whether nothing has changed, and nothing is to be upgraded.
    fn is_settled(&self, previous: &Lock, new: &Lock) -> bool {
        self.upgrade.is_nothing()
            && previous.format() == new.format()
            && previous.is_fresh_for(self.manifest)
            && previous.manifest.as_ref().map(|stamp| &stamp.path) == new.manifest.as_ref().map(|stamp| &stamp.path)
            && previous.base == new.base
            && previous.stages == new.stages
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
        let keeps = !self.manifest.has_local_base() && !self.upgrade.frees("base");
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
