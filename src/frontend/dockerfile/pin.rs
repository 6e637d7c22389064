//! Evaluates a Dockerfile with the images and downloads that its lock pins, and hashes what it takes from its context.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::evaluate::{Dockerfile, evaluate};
use super::flags::Flags;
use super::stage::{BaseImage, Evaluated, Source, Step};
use crate::documents::lockfile::pins::{ImagePin, Pins, StepPin};
use crate::format::Format;
use crate::frontend::resolve::Upgrade;
use crate::inputs::transfer::Transfer;
use crate::machine::Machine;
use crate::oci::image::{Image, Location, Platform, names};
use crate::packages::source::{self, Name};
use crate::platform::files;
use crate::report::Problem;

/// What becomes of an image or a download that the lock lacks.
#[derive(Clone, Copy)]
pub enum Asking<'a> {
    /// It is an error.
    Never,
    /// It is pinned now, as are those that the upgrade frees.
    AsNeeded(&'a Upgrade),
}

pub struct Pinner<'a> {
    pub machine: &'a Machine<'a>,
    pub dockerfile: &'a Dockerfile,
    /// The lock's.
    pub folder: &'a Path,
    pub known: &'a Pins,
    pub asking: Asking<'a>,
    pub format: Format,
}

pub struct Pinned {
    pub evaluated: Evaluated,
    /// The images and downloads that it uses. Its steps are not there yet.
    pub pins: Pins,
    /// Whether any of those is not among the known ones.
    pub has_new_pins: bool,
}

/// The image that `location` stands for now. A path in that starts at `folder`.
pub fn locate(machine: &Machine, location: &Location, platform: Platform, folder: &Path) -> Result<BaseImage> {
    let (digest, image) = machine.locate(&location.within(folder), platform, folder)?;
    let built = match location {
        Location::Name(name, _) => names::seen_from(machine.store, name, folder)?.is_some(),
        _ => false,
    };
    Ok(BaseImage { pinned: Some((location.clone(), digest)), built, platform, image })
}

fn lacking(what: &str) -> Problem {
    Problem::stale(format!("the lock is stale: it has no pin for {what}")).hint("run `mlimg lock` with the same flags")
}

/// A path may be spelled in several ways.
fn is_same(name: &str, location: &Location, folder: &Path) -> bool {
    let real = |location: &Location| match location {
        Location::File(form) => Some(form.at(files::real_path(&folder.join(form.path())).ok()?)),
        _ => None,
    };
    name == location.to_string()
        || name.parse().ok().and_then(|named| real(&named)).is_some_and(|it| Some(it) == real(location))
}

impl Pinner<'_> {
    /// The transfers from the context have no hashes yet.
    pub fn pin(&self, flags: &Flags) -> Result<Pinned> {
        let mut pins = Pins::default();
        let mut evaluated = evaluate(self.dockerfile, flags, self.folder, &mut |location, platform| {
            let base = self.image(location, platform)?;
            let pinned = base.pinned.iter().map(|(_, digest)| *digest);
            pins.images.extend(pinned.map(|digest| ImagePin::new(location.to_string(), platform, digest, base.built)));
            Ok(base)
        })?;
        for stage in &mut evaluated.stages {
            for (name, source) in &mut stage.sources {
                let Source::Download(wish) = source else { continue };
                // A stage has those of its parents too.
                let pin = match pins.sources.iter().find(|pin| pin.fulfils(wish)) {
                    Some(pin) => pin.clone(),
                    None => self.download(name, wish).with_context(|| {
                        let taker = stage.steps.iter().find(|step| step.action.names().any(|taken| taken == name));
                        self.dockerfile.place(taker.map_or(stage.line, |step| step.line))
                    })?,
                };
                if !pins.sources.contains(&pin) {
                    pins.sources.push(pin.clone());
                }
                **wish = pin;
            }
        }
        let has_new_pins = pins.images.iter().any(|pin| self.known.image(&pin.name, pin.platform) != Some(pin))
            || pins.sources.iter().any(|pin| !self.known.sources.contains(pin));
        Ok(Pinned { evaluated, pins, has_new_pins })
    }

    fn image(&self, location: &Location, platform: Platform) -> Result<BaseImage> {
        let beside = files::folder_of(&self.dockerfile.path);
        let is_freed = match (self.asking, location.within(&beside)) {
            (Asking::Never, _) => false,
            (Asking::AsNeeded(upgrade), _) if upgrade.frees("base") => true,
            // A local image that has gone may still be in the store.
            (_, Location::File(form)) => form.path().exists(),
            (_, other) => other.is_local(),
        };
        let is_it = |pin: &&ImagePin| pin.platform == platform && is_same(&pin.name, location, &beside);
        match (self.known.images.iter().find(is_it).filter(|_| !is_freed), self.asking) {
            (Some(pin), _) => {
                // A build that finds its image in the store needs none of the base's layers.
                let image = Image::read(self.machine.store, &pin.digest)
                    .or_else(|_| self.machine.fetch(&location.within(&beside), &pin.digest))?;
                Ok(BaseImage { pinned: Some((location.clone(), pin.digest)), built: pin.built, platform, image })
            }
            (None, Asking::AsNeeded(_)) => locate(self.machine, location, platform, &beside),
            // That of another target of a bake file, which has a lock of its own.
            (None, Asking::Never) if matches!(location, Location::Digest(_)) => {
                locate(self.machine, location, platform, &beside)
            }
            (None, Asking::Never) => bail!(lacking(&format!("the image {location} on {platform}"))),
        }
    }

    fn download(&self, name: &Name, wish: &source::Pin) -> Result<source::Pin> {
        let is_freed = matches!(self.asking, Asking::AsNeeded(upgrade) if upgrade.frees(name.as_str()));
        if let Some(known) = self.known.sources.iter().find(|known| known.fulfils(wish) && !is_freed) {
            return Ok(wish.with_findings_of(known));
        }
        if let Asking::Never = self.asking {
            bail!(lacking(&wish.address()));
        }
        let mut pin = wish.clone();
        pin.complete(self.machine, self.folder, self.format)
            .with_context(|| format!("cannot get the source {name}"))?;
        Ok(pin)
    }

    pub fn hash_context(&self, evaluated: &mut Evaluated) -> Result<()> {
        for (line, transfer) in evaluated.local_transfers() {
            let failed = |error| Problem { exit_code: 2, ..Problem::of(&error) };
            transfer.has_locks_of_manifests = self.format.copies_locks_of_manifests;
            transfer.complete(self.folder, self.format).map_err(failed).context(self.dockerfile.place(line))?;
        }
        Ok(())
    }
}

impl Evaluated {
    /// The line of the first `RUN` whose command none of these pins has.
    pub fn line_of_new_command(&self, known: &[StepPin]) -> Option<usize> {
        let commands: BTreeSet<_> = known.iter().map(|pin| pin.run.as_str()).collect();
        let is_new = |step: &&Step| step.blank_pin("").is_some_and(|pin| !commands.contains(pin.run.as_str()));
        self.stages.iter().flat_map(|stage| &stage.steps).filter(is_new).map(|step| step.line).min()
    }

    /// Those that take files from this machine, with their lines. The order depends only on the Dockerfile and its flags.
    pub fn local_transfers(&mut self) -> impl Iterator<Item = (usize, &mut Transfer)> {
        let steps = self.stages.iter_mut().flat_map(|stage| &mut stage.steps);
        let all = steps.flat_map(|step| std::iter::repeat(step.line).zip(step.action.transfers_mut()));
        all.filter(|(_, transfer)| transfer.context.is_some())
    }
}
