//! Finds and proves the pins of a Dockerfile's `RUN` steps, in two builds.
//!
//! The first has a network, and shows each step its earlier pins before anything newer (`discovery.rs`). Then the
//! indexes are cut to what was used. The second build has only those, and is the one that is pinned (`proving.rs`).

mod discovery;
mod fleeting;
mod proving;
mod showing;

use std::sync::Arc;

use anyhow::Result;

use super::locked::PinnedDockerfile;
use crate::documents::lockfile::pins::StepPin;
use crate::execute::{Assembly, Builder, Network, Options, Setback, StepReport};
use crate::frontend::dockerfile::{Known, LoweredRun};
use crate::frontend::resolve::Upgrade;
use crate::graph::{NodeId, Pins};
use crate::machine::Machine;
use crate::platform::store::Digest;

pub use fleeting::{carried, tell_of_what_nobody_keeps};

pub struct Recorder<'a> {
    machine: &'a Machine<'a>,
    pinned: &'a PinnedDockerfile,
    known: Known<'a>,
    upgrade: &'a Upgrade,
    /// What was done under the same number is not done again.
    attempt: Digest,
    /// In the order of the Dockerfile. Each list in these files has one item for each.
    runs: Vec<LoweredRun>,
}

/// A build that has run all the steps.
struct Success<'a> {
    reports: Vec<Arc<StepReport>>,
    /// The target, with its layers still loose.
    image: Assembly<'a>,
}

/// A build that has failed.
struct Failure {
    error: anyhow::Error,
    /// With the position of its step.
    setback: Option<(usize, Setback)>,
}

impl<'a> Recorder<'a> {
    pub fn new(
        machine: &'a Machine<'a>,
        pinned: &'a PinnedDockerfile,
        upgrade: &'a Upgrade,
        attempt: Digest,
    ) -> Result<Self> {
        let runs = pinned.lowered_with(&|_, _| Pins::default(), None)?.runs;
        Ok(Self { machine, pinned, known: Known::new(&pinned.steps), upgrade, attempt, runs })
    }

    fn build(&self, pins: &[Pins], network: Network) -> Result<Result<Success<'a>, Failure>> {
        let lowered = self.pinned.lowered_with(&|position, _: &StepPin| pins[position].clone(), None)?;
        let private_values = self.pinned.flags.arguments.values().cloned().collect();
        let options = Options { network, private_values, ..Options::default() };
        let builder = Builder::new(self.machine, &self.pinned.folder, options);
        let image = match builder.build(&lowered.graph, lowered.last_step) {
            Ok(image) => image,
            Err(error) => {
                let position_of = |node: NodeId| lowered.runs.iter().position(|run| run.node == node);
                let setback = builder.setback().and_then(|it| Some((position_of(it.node())?, it.clone())));
                return Ok(Err(Failure { error, setback }));
            }
        };
        let reports = lowered.runs.iter().map(|run| builder.report_of(&lowered.graph, run.node));
        Ok(Ok(Success { reports: reports.collect::<Result<_>>()?, image }))
    }

    /// Whether `--upgrade` names the step or its stage.
    fn is_upgraded(&self, step: &StepPin) -> bool {
        self.upgrade.frees(&step.name) || self.upgrade.frees(&step.stage)
    }

    /// The positions of the runs whose layers are below that of `position`, the nearest first.
    fn below(&self, position: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.runs[position].below, |below| self.runs[*below].below)
    }
}
