//! The parts of a lock that go into a bundle, an image, and the next lock.

use super::{Lock, Step};
use crate::format::Format;
use crate::inputs::record::{Response, STAND_IN_START};
use crate::inputs::transfer::Transfer;
use crate::oci::image::Location;
use crate::packages::source::{self, Place};
use crate::platform::store::Store;
use crate::text;

impl Lock {
    /// All that decides the image: without local paths, and without what only serves locking again or finding files.
    pub fn portable(&self) -> Self {
        let mut lock = Self { manifest: None, ..self.clone() };
        lock.base.image.take_if(|location| matches!(location, Location::File(_)));
        let recipes = lock.recipes.iter_mut().map(|recipe| (&mut recipe.apt, &mut recipe.pip));
        let (debs, pins): (Vec<_>, Vec<_>) =
            recipes.chain(lock.steps.iter_mut().map(|step| (&mut step.apt, &mut step.pip))).unzip();
        for plan in debs.into_iter().chain([&mut lock.base.bootstrap, &mut lock.apt]).flatten() {
            plan.inputs = None;
            plan.snapshot = None;
        }
        for pin in pins.into_iter().chain(lock.pip.as_mut().map(|plan| &mut plan.packages)).flatten() {
            pin.path = None;
            pin.allowed = None;
        }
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
    pub fn for_embedding(&self) -> Self {
        let mut lock = self.portable();
        if self.format.describes_image_alone {
            lock.forget_what_is_not_shipped();
        }
        lock
    }

    fn forget_what_is_not_shipped(&mut self) {
        self.stages.clear();
        let rules = self.image.rules;
        for step in &mut self.steps {
            step.run = step.run.as_deref().map(text::redact);
            step.command.iter_mut().flatten().for_each(|word| *word = text::redact(word));
            step.kept = None;
            step.proof = None;
            // Under Docker's rules, the other keys may have the values of build arguments.
            if rules.is_some() {
                *step = step.commands_and_responses();
            }
        }
        self.base.stage.iter_mut().for_each(|base| base.forget_what_is_not_shipped());
    }

    /// Its steps, with those of their responses that a lock of the newest format may have.
    pub fn steps_to_keep(&self, store: &Store) -> Vec<Step> {
        let mut steps = self.steps.clone();
        for step in steps.iter_mut().filter(|_| self.format == Format::SECOND) {
            step.responses.retain(|response| !was_rewritten(store, response));
        }
        steps
    }
}

impl Step {
    fn commands_and_responses(&self) -> Self {
        let shown = |copy: &Transfer| Transfer { to: copy.to.clone(), pack: copy.pack, ..Transfer::default() };
        Self {
            run: self.run.clone(),
            command: self.command.clone(),
            copy: self.copy.as_ref().map(shown),
            network: self.network,
            secrets: self.secrets.clone(),
            responses: self.responses.clone(),
            ..Self::empty(self.name.clone())
        }
    }
}

/// Format 2 put stand-ins into small bodies, for whatever looked like a token.
fn was_rewritten(store: &Store, response: &Response) -> bool {
    let small = response.blob().filter(|blob| blob.size < 1 << 20 && store.has(blob));
    let body = small.and_then(|blob| store.read(&blob.digest).ok()).unwrap_or_default();
    memchr::memmem::find(&body, STAND_IN_START.as_bytes()).is_some()
}
