//! The parts of a lock that go into a bundle, an image, and the file beside a Dockerfile.

use anyhow::Result;

use super::arguments::Masks;
use super::{Lock, Step};
use crate::image::Location;
use crate::manifest::ImageSettings;
use crate::source::{self, Place};
use crate::transfer::Transfer;
use crate::util::text;

impl Lock {
    /// All that decides the image: without local paths, and without what only serves locking again or finding files.
    pub fn portable(&self) -> Self {
        let mut lock = Self { manifest: None, ..self.clone() };
        lock.base.image.take_if(|location| matches!(location, Location::File(_)));
        let recipes = lock.recipes.iter_mut().map(|recipe| (&mut recipe.apt, &mut recipe.pip));
        let (debs, pins): (Vec<_>, Vec<_>) =
            recipes.chain(lock.steps.iter_mut().map(|step| (&mut step.apt, &mut step.pip))).unzip();
        for plan in debs.into_iter().chain([&mut lock.base.bootstrap, &mut lock.apt]).flatten() {
            (plan.inputs, plan.snapshot) = (None, None);
        }
        pins.into_iter()
            .chain(lock.pip.as_mut().map(|plan| &mut plan.packages))
            .flatten()
            .for_each(|pin| pin.path = None);
        lock.sources.values_mut().for_each(source::Pin::forget_local_paths);
        for copy in &mut lock.copies {
            copy.from.take_if(|place| matches!(place, Place::Local(_)));
        }
        for transfer in lock.steps.iter_mut().flat_map(Step::transfers) {
            *transfer = transfer.without_local_paths();
        }
        lock.stages_mut().for_each(|stage| *stage = stage.portable());
        lock
    }

    /// What the image says of itself.
    pub fn for_embedding(&self) -> Result<Self> {
        let mut lock = self.portable();
        if self.format.describes_image_alone {
            lock.forget_what_is_not_shipped();
            Masks::new(&self.arguments, None).hide(&mut lock)?;
        }
        Ok(lock)
    }

    fn forget_what_is_not_shipped(&mut self) {
        self.arguments.clear();
        self.stages.clear();
        let is_like_docker = self.image.is_like_docker();
        for step in &mut self.steps {
            let shown = |copy: &Transfer| Transfer { to: copy.to.clone(), pack: copy.pack, ..Transfer::default() };
            let bare = Step { copy: step.copy.as_ref().map(shown), ..step.without_settings() };
            if is_like_docker {
                *step = bare;
            } else {
                step.run = bare.run;
                step.command = bare.command;
            }
            step.kept = None;
            step.proof = None;
        }
        self.base.stage.iter_mut().for_each(|base| base.forget_what_is_not_shipped());
    }

    /// What came from outside. The Dockerfile and its arguments tell the rest again.
    pub fn pins_alone(&self) -> Self {
        let mut lock = self.clone();
        let ImageSettings { name, rules, platform, .. } = lock.image;
        lock.image = ImageSettings { name, rules, platform, ..ImageSettings::default() };
        lock.arguments.clear();
        lock.steps = self.steps.iter().filter(|step| step.proof.is_some()).map(Step::without_settings).collect();
        lock.stages_mut().for_each(|stage| *stage = stage.pins_alone());
        lock
    }
}

impl Step {
    /// Its commands as they are written, with no login or token, and its pins. No build argument is in these.
    pub fn without_settings(&self) -> Self {
        let words = |words: &Vec<String>| words.iter().map(|word| text::redact(word)).collect();
        Self {
            run: self.run.as_deref().map(text::redact),
            command: self.command.as_ref().map(words),
            network: self.network,
            secrets: self.secrets.clone(),
            kept: self.kept,
            proof: self.proof,
            responses: self.responses.clone(),
            ..Self::empty(self.name.clone())
        }
    }
}
