//! Gives each step that is recorded or proven its pins, which takes building the image up to the last of them.

use anyhow::Result;

use super::Locker;
use crate::documents::lockfile::{Lock, Step};
use crate::documents::order::Part;
use crate::execute::Builder;
use crate::graph::Recording;

impl Locker<'_> {
    pub(super) fn record(&self, builder: &Builder, lock: &mut Lock, previous: Option<&Lock>) -> Result<()> {
        let Some(last) = lock.steps.iter().rfind(|step| step.is_proven()).map(|step| step.name.clone()) else {
            return Ok(());
        };
        let mut earlier = previous.map(|lock| lock.steps_to_keep(self.machine.store)).unwrap_or_default();
        for step in lock.steps.iter_mut().filter(|step| step.is_proven()) {
            if let Some(known) = take_same(&mut earlier, step).filter(|_| !self.upgrade.frees(step.name.as_str())) {
                step.responses = known.responses;
                step.kept = known.kept.filter(|_| known.proof.is_some());
                step.proof = known.proof;
            }
        }
        let mut is_past_it = false;
        let lowered = self.lowered(lock, |part| {
            let stops = is_past_it;
            is_past_it = matches!(part, Part::Step(step) if step.name == last);
            stops
        })?;
        builder.build(&lowered.graph, lowered.top)?;
        for step in lock.steps.iter_mut().filter(|step| step.is_proven()) {
            let report = builder.report_of(&lowered.graph, lowered.steps[&step.name])?;
            let Recording { responses, kept, proof, .. } = Recording::clone(&report.recording);
            *step = Step { responses, kept, proof, ..step.clone() };
        }
        Ok(())
    }
}

/// By its commands, so that a step can be renamed.
fn take_same(earlier: &mut Vec<Step>, step: &Step) -> Option<Step> {
    let position = earlier.iter().position(|other| other.run == step.run && other.command == step.command)?;
    Some(earlier.remove(position))
}
