//! Gives each step that is recorded or proven its pins, which takes building the image up to the last of them.

use anyhow::{Context, Result};

use super::Locker;
use crate::assemble::{self, Recording};
use crate::format::Format;
use crate::lockfile::{Lock, Step};
use crate::plan::Operation;
use crate::record::{Response, STAND_IN_START};
use crate::source::Sources;
use crate::store::{Digest, Store};
use crate::util::Problem;

/// What all the stages of one lock share while they are recorded.
pub struct Recorder {
    /// The same until a lock is written, so that a failure costs no earlier step's recording.
    pub attempt: Digest,
    pub subject: Subject,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Manifest,
    /// Each `RUN` is proven, and the earlier lock has only pins.
    Dockerfile,
    /// The same, where that lock is known to be fresh. Nothing is chosen or run.
    LockedDockerfile,
}

impl Locker<'_> {
    fn proves(&self, step: &Step) -> bool {
        let is_run = self.recorder.subject != Subject::Manifest && step.copy.is_none();
        is_run || step.is_recorded() || !step.secrets.is_empty()
    }

    /// For a Dockerfile that has not changed since `pins` were made.
    pub(super) fn restore(&self, lock: &mut Lock, pins: &Lock) -> Result<()> {
        for step in lock.steps.iter_mut().filter(|step| self.proves(step)) {
            let lost =
                || Problem::usage(format!("the lock lacks the step {}", step.name)).hint("run `mlimg lock --upgrade`");
            let pinned = pins.steps.iter().find(|pinned| pinned.name == step.name).ok_or_else(lost)?;
            step.responses.clone_from(&pinned.responses);
            step.kept = pinned.kept;
            step.proof = pinned.proof;
        }
        Ok(())
    }

    pub(super) fn record(&self, lock: &mut Lock, previous: Option<&Lock>, sources: &Sources) -> Result<()> {
        // All of a Dockerfile, so that an error names its line.
        let Some(last) = lock.steps.iter().rposition(|step| self.proves(step) || !self.manifest.lines.is_empty())
        else {
            return Ok(());
        };
        let store = self.machine.store;
        let mut earlier = Vec::from_iter(previous.iter().flat_map(|lock| &lock.steps).map(Step::without_settings));
        if previous.is_some_and(|lock| lock.format() == Format::SECOND) {
            earlier.iter_mut().for_each(|step| step.responses.retain(|response| !was_rewritten(store, response)));
        }
        let mut assembly = assemble::start(self.machine, lock, self.folder, sources)?;
        for position in 0..=last {
            let name = lock.steps[position].name.clone();
            let is_it = |next: &Operation| matches!(next, Operation::Step(step) if step.name == name);
            assemble::advance(&mut assembly, lock, is_it)?;
            let mut carry_out = || {
                let step = &lock.steps[position];
                if self.proves(step) {
                    let known = take_same(&mut earlier, step).filter(|_| !self.upgrade.frees(name.as_str()));
                    let Step { responses, kept, proof, .. } = known.unwrap_or_else(|| Step::empty(name.clone()));
                    let step = Step { responses, kept, proof, ..step.clone() };
                    let key = (self.recorder.attempt, assemble::inputs_of(&assembly, lock, &step)?);
                    let record = || assemble::record(&assembly, lock, &step);
                    let Recording { responses, kept, proof } =
                        store.memoize("recording", &key, |it: &Recording| it.is_stored(store), record)?;
                    lock.steps[position] = Step { responses, kept, proof: Some(proof), ..step };
                }
                assemble::advance(&mut assembly, lock, |next| !is_it(next))
            };
            match self.manifest.lines.get(&name) {
                Some(line) => carry_out().with_context(|| format!("{}: line {line}", self.manifest.path.display()))?,
                None => carry_out()?,
            }
        }
        Ok(())
    }
}

/// By its commands, as the names of a Dockerfile's steps shift.
fn take_same(earlier: &mut Vec<Step>, step: &Step) -> Option<Step> {
    let Step { run, command, .. } = step.without_settings();
    let position = earlier.iter().position(|other| other.run == run && other.command == command)?;
    Some(earlier.remove(position))
}

/// Format 2 put stand-ins into small bodies, for whatever looked like a token.
fn was_rewritten(store: &Store, response: &Response) -> bool {
    let small = response.blob().filter(|blob| blob.size < 1 << 20 && store.has(blob));
    let body = small.and_then(|blob| store.read(&blob.digest).ok()).unwrap_or_default();
    memchr::memmem::find(&body, STAND_IN_START.as_bytes()).is_some()
}
