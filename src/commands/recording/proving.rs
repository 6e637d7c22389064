//! The second build, which has only what the lock will have. A step that gives other files keeps more of its indexes.

use anyhow::Result;

use super::discovery::Discovered;
use super::{Failure, Recorder, Success};
use crate::documents::lockfile::pins::StepPin;
use crate::execute::{Network, Setback, tell_of_missing_proof};
use crate::frontend::dockerfile::for_other_steps;
use crate::graph::{FirstRun, Pins, Recording};
use crate::inputs::cut::{Depth, Recorded, served};
use crate::inputs::record::Response;
use crate::oci::layer::list;

impl Recorder<'_> {
    /// The pins that the steps would get, without their proofs.
    pub fn unproven(&self, discovered: &Discovered) -> Result<Vec<StepPin>> {
        let found = self.cut(discovered, &vec![Depth::Taken; self.runs.len()])?;
        Ok(self.runs.iter().zip(found).map(|(run, recorded)| StepPin { recorded, ..run.blank.clone() }).collect())
    }

    /// For a build that leaves the lock as it is.
    pub fn tell_of_missing_proofs(&self, discovered: &Discovered) {
        for (run, report) in self.runs.iter().zip(&discovered.reports) {
            if report.recording.proof.is_none() {
                let title = format!("the step {}", run.blank.name);
                tell_of_missing_proof(&title, &self.known.pins_for(&run.blank));
            }
        }
    }

    pub fn prove(&self, discovered: &Discovered) -> Result<Vec<StepPin>> {
        let mut depths = vec![Depth::Taken; self.runs.len()];
        let mut found = self.cut(discovered, &depths)?;
        let leaves_lists = |position: usize| {
            let layer = discovered.reports[position].result.layer.filter(|_| found[position].has_indexes());
            let listing = layer.map(|layer| list(self.machine.store, &layer)).transpose()?.unwrap_or_default();
            Ok(listing.iter().any(|it| it.path.starts_with("var/lib/apt/lists/") && it.path.contains("Packages")))
        };
        let leaves_lists: Vec<_> = (0..self.runs.len()).map(leaves_lists).collect::<Result<_>>()?;
        loop {
            let can_keep_more = |position: usize| {
                let has_run = discovered.reports[position].recording.proof.is_none();
                has_run
                    && depths[position] < Depth::Whole
                    && is_cut(&discovered.reports[position].recording, &found[position])
            };
            // apt may have its lists from a step below.
            let suspects = |position: usize| {
                let with_lists = self.below(position).filter(|below| leaves_lists[*below]);
                Vec::from_iter([position].into_iter().chain(with_lists).filter(|it| can_keep_more(*it)))
            };
            let responses: Vec<_> = found.iter().map(served).collect();
            let others = for_other_steps(responses.iter().flatten());
            let pins = |(position, responses): (usize, &Vec<Response>)| {
                let report = &discovered.reports[position];
                let first_run = FirstRun {
                    key: report.key,
                    layer: report.result.layer,
                    is_cut: is_cut(&report.recording, &found[position]),
                    can_keep_more: !suspects(position).is_empty(),
                };
                let pins = self.known.pins_with(&self.runs[position].blank, responses.clone(), others.clone());
                Pins { first_run: Some(first_run), ..self.unless_upgraded(position, pins) }
            };
            let pins: Vec<_> = responses.iter().enumerate().map(pins).collect();
            let Failure { error, setback } = match self.build(&pins, Network::Proving { attempt: self.attempt })? {
                Ok(Success { reports, .. }) => {
                    let pin = |((run, recorded), recording): ((&super::LoweredRun, _), &Recording)| {
                        let Recording { kept, random, proof, .. } = *recording;
                        StepPin { recorded, kept, random, proof, ..run.blank.clone() }
                    };
                    return Ok(self
                        .runs
                        .iter()
                        .zip(found)
                        .zip(reports.iter().map(|it| &*it.recording))
                        .map(pin)
                        .collect());
                }
                Err(failure) => failure,
            };
            let Some((position, Setback::Cut { cause, .. })) = setback else { return Err(error) };
            let suspects = suspects(position);
            found = self.keep_more(discovered, &mut depths, &suspects, &found)?.ok_or(error)?;
            let (name, cause) = (&self.runs[position].blank.name, cause.lines().next().unwrap_or_default());
            tracing::info!("The step {name} needs more of its indexes than was kept: {cause}");
        }
    }

    /// A step that `--upgrade` names gets a new proof, even for the same downloads.
    fn unless_upgraded(&self, position: usize, pins: Pins) -> Pins {
        if self.is_upgraded(&self.runs[position].blank) { Pins { alike: Vec::new(), ..pins } } else { pins }
    }

    /// Deepens the first of `suspects` for which that makes a difference. `None` if there is none to try.
    fn keep_more(
        &self,
        discovered: &Discovered,
        depths: &mut [Depth],
        suspects: &[usize],
        before: &[Recorded],
    ) -> Result<Option<Vec<Recorded>>> {
        for &position in suspects {
            while depths[position] < Depth::Whole {
                depths[position] = if depths[position] == Depth::Taken { Depth::LookedAt } else { Depth::Whole };
                let found = self.cut(discovered, depths)?;
                if found != before {
                    return Ok(Some(found));
                }
            }
        }
        // The same pins once more, now that the step knows that nothing else can be kept.
        Ok((!suspects.is_empty()).then(|| before.to_vec()))
    }
}

/// Whether `recorded` answers otherwise than a step was answered on its `first` run.
fn is_cut(first: &Recording, recorded: &Recorded) -> bool {
    recorded.has_indexes() || recorded.responses.iter().any(|response| !first.responses.contains(response))
}
