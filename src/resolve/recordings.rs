//! Gives each recorded step its responses, which takes building the image up to the last of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::Locker;
use crate::assemble::{self, Recording};
use crate::lockfile::{Lock, Step};
use crate::plan::Operation;

use crate::source::Sources;
use crate::store::Digest;
use crate::util::Problem;

/// What all the stages of one lock share while they are recorded.
pub struct Recorder {
    /// The same until a lock is written, so that a failure costs no earlier step's recording.
    pub attempt: Digest,
    /// By name. With none, they are the environment's.
    pub secrets: Option<BTreeMap<String, String>>,
}

impl Recorder {
    fn secrets_of(&self, step: &Step) -> Result<BTreeMap<String, Option<String>>> {
        let value =
            |name: &str| self.secrets.as_ref().map_or(std::env::var(name).ok(), |given| given.get(name).cloned());
        let all = BTreeMap::from_iter(step.secrets.iter().map(|name| (name.to_string(), value(name.as_str()))));
        for (name, value) in &all {
            if value
                .as_ref()
                .is_some_and(|value| value.trim().contains(char::is_whitespace) || value.contains(['{', '"']))
            {
                let problem = Problem::usage(format!("the secret {name} is more than one token, password or URL"));
                bail!(problem.hint(
                    "a step sees only a stand-in for it, so give the token alone, and let the step write the file"
                ));
            }
        }
        Ok(all)
    }
}

impl Locker<'_> {
    pub(super) fn record(&self, lock: &mut Lock, previous: Option<&Lock>, sources: &Sources) -> Result<()> {
        // All of a Dockerfile, so that an error names its line.
        let Some(last) = lock.steps.iter().rposition(|step| step.is_recorded() || !self.manifest.lines.is_empty())
        else {
            return Ok(());
        };
        let (store, mut earlier) = (self.machine.store, Vec::from_iter(previous.iter().flat_map(|lock| &lock.steps)));
        let mut assembly = assemble::start(self.machine, lock, self.folder, sources)?;
        for position in 0..=last {
            let name = lock.steps[position].name.clone();
            assemble::advance(&mut assembly, lock, |next| matches!(next, Operation::Step(step) if step.name == name))?;
            let mut carry_out = || {
                let step = &lock.steps[position];
                if step.is_recorded() {
                    // By its commands, as the names of a Dockerfile's steps shift.
                    let same =
                        earlier.iter().position(|other| (&other.run, &other.command) == (&step.run, &step.command));
                    let known = same.map(|same| earlier.remove(same)).filter(|_| !self.upgrade.frees(name.as_str()));
                    let key = (self.recorder.attempt, assemble::inputs_of(&assembly, lock, step)?);
                    let record = || {
                        let (responses, kept) = known.map(|it| (it.responses.clone(), it.kept)).unwrap_or_default();
                        let step = Step { responses, kept, ..step.clone() };
                        assemble::record(&assembly, lock, &step, &self.recorder.secrets_of(&step)?)
                    };
                    let Recording { responses, kept } =
                        store.memoize("recording", &key, |it: &Recording| it.is_stored(store), record)?;
                    (lock.steps[position].responses, lock.steps[position].kept) = (responses, kept);
                }
                assemble::advance(
                    &mut assembly,
                    lock,
                    |next| !matches!(next, Operation::Step(step) if step.name == name),
                )
            };
            match self.manifest.lines.get(&name) {
                Some(line) => carry_out().with_context(|| format!("{}: line {line}", self.manifest.path.display()))?,
                None => carry_out()?,
            }
        }
        Ok(())
    }
}
