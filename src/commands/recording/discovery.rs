//! The first build, which has a network. A step is shown its earlier pins, and more only where those fail.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;

use super::showing::{Loosening, Showing};
use super::{Failure, Recorder, Success};
use crate::execute::{Assembly, EarlierResults, Network, Setback, StepReport};
use crate::frontend::dockerfile::LoweredRun;
use crate::graph::Pins;
use crate::inputs::cut::{self, Depth, Kind, Recorded, served};
use crate::oci::layer::list;
use crate::platform::store::Digest;

/// apt starts each of its errors so.
const APT_ERROR: &str = "E: ";

pub struct Discovered {
    pub(super) reports: Vec<Arc<StepReport>>,
    /// The pins that each step ran from.
    pub(super) shown: Vec<Recorded>,
    /// Whether any step got or was shown something else than the lock has for it.
    pub has_changes: bool,
}

impl<'a> Recorder<'a> {
    /// `new_images` are the digests of the bases that the lock does not have yet. It also returns the target's files.
    pub fn discover(
        &self,
        earlier_results: EarlierResults,
        new_images: &BTreeSet<Digest>,
    ) -> Result<(Discovered, Assembly<'a>)> {
        let mut all: Vec<_> = self.runs.iter().map(|run| self.first_showing(run, new_images)).collect();
        for position in 0..all.len() {
            let step = &self.runs[position].blank;
            if self.known.own(step).is_none() && step.run.contains("apt") {
                self.below_with_lists(position)
                    .for_each(|below| all[below].ask_anew_for(|index| index.kind == Kind::Apt));
            }
        }
        loop {
            self.align_apt(&mut all);
            let pins: Vec<_> = self.runs.iter().zip(&all).map(|(run, showing)| self.pins(run, showing)).collect();
            let network = Network::Discovering { attempt: self.attempt, earlier_results };
            let Success { reports, image } = match self.build(&pins, network)? {
                Ok(success) => success,
                Err(failure) => {
                    self.loosen(&mut all, failure)?;
                    continue;
                }
            };
            let discovered = self.conclude(reports, &all);
            if !discovered.has_changes || self.known.steps.is_empty() || !self.hold_back(&mut all, &discovered)? {
                return Ok((discovered, image));
            }
            tracing::info!("Newer versions were on offer, so the build runs again with those that were pinned");
        }
    }

    fn first_showing(&self, run: &LoweredRun, new_images: &BTreeSet<Digest>) -> Showing {
        let step = &run.blank;
        if self.is_upgraded(step) {
            return Showing::afresh();
        }
        let own = self.known.own(step);
        let earlier = own.map_or_else(|| self.of_edited_commands(&step.stage), |pin| pin.recorded.clone());
        let mut showing = Showing::of(earlier, self.upgrade);
        // It would quietly do without a recommended package, or an update for its new base, that a cut list lacks.
        if own.is_none() || run.base.is_some_and(|base| new_images.contains(&base)) {
            showing.ask_anew_for(|index| index.kind.has_lists());
        }
        showing
    }

    /// The pins of a stage's commands that the Dockerfile no longer has. They pass to those that take their places.
    fn of_edited_commands(&self, stage: &str) -> Recorded {
        let mut all = Recorded::default();
        for pin in self.known.steps.iter().filter(|pin| pin.stage == stage) {
            if self.runs.iter().all(|run| run.blank.run != pin.run) {
                all.join(&pin.recorded);
            }
        }
        all
    }

    /// The runs below `position` that may have left apt's lists for it. A wrong guess costs only a run.
    fn below_with_lists(&self, position: usize) -> impl Iterator<Item = usize> {
        let removes_them = |command: &str| command.rfind("/var/lib/apt/lists") > command.rfind("update");
        self.below(position).take_while(move |below| !removes_them(&self.runs[*below].blank.run))
    }

    /// apt passes over a release file that is older than the one it has, as a cut one would be above a new one.
    fn align_apt(&self, all: &mut [Showing]) {
        for position in 0..all.len() {
            if self.below_with_lists(position).any(|below| all[below].is_afresh || all[below].asks_anew_for(Kind::Apt))
            {
                all[position].ask_anew_for(|index| index.kind == Kind::Apt);
            }
        }
    }

    fn pins(&self, run: &LoweredRun, showing: &Showing) -> Pins {
        if showing.is_afresh {
            return Pins::default();
        }
        let as_locked = self.known.pins_for(&run.blank);
        let is_as_locked = self.known.own(&run.blank).is_some_and(|pin| pin.recorded == showing.shown);
        if is_as_locked && self.upgrade.is_nothing() {
            return as_locked;
        }
        let others = Recorded::whole(as_locked.others.to_vec()).without_names(|name| self.upgrade.frees(name));
        self.known.pins_with(&run.blank, served(&showing.shown), others.responses.into())
    }

    /// Fails with the build's own error if there is nothing left to let go of.
    fn loosen(&self, all: &mut [Showing], Failure { error, setback }: Failure) -> Result<()> {
        let Some((position, Setback::Run { has_used_pins, output, .. })) = setback else { return Err(error) };
        let is_of_apt = output.lines().any(|line| line.trim_start().starts_with(APT_ERROR));
        let has_own_lists = self.runs[position].blank.run.contains("update");
        let mut below: Vec<_> =
            if has_own_lists { self.below_with_lists(position).collect() } else { self.below(position).collect() };
        below.retain(|below| is_of_apt && all[*below].has_lists_of(Kind::Apt));
        let ways = [
            (Loosening::Named(&output), Some(Loosening::Named(&output))),
            (Loosening::Indexes(None), Some(Loosening::Indexes(Some(Kind::Apt)))),
            (Loosening::Everything, None),
        ];
        for (own, of_lists) in ways {
            let mut has_changed = has_used_pins && all[position].loosen(own, self.upgrade);
            for (below, loosening) in below.iter().flat_map(|below| Some((below, of_lists?))) {
                has_changed |= all[*below].loosen(loosening, self.upgrade);
            }
            if has_changed {
                let name = &self.runs[position].blank.name;
                match own {
                    Loosening::Everything => {
                        tracing::warn!("the step {name} fails with its earlier responses, so it is recorded anew")
                    }
                    _ => tracing::info!("The step {name} fails with its pinned packages, so it is shown more"),
                }
                return Ok(());
            }
        }
        Err(error)
    }

    fn conclude(&self, reports: Vec<Arc<StepReport>>, all: &[Showing]) -> Discovered {
        let mut has_changes = reports.iter().any(|report| report.has_new_responses);
        let mut shown = Vec::new();
        for ((run, report), showing) in self.runs.iter().zip(&reports).zip(all) {
            has_changes |= self.known.own(&run.blank).is_none_or(|pin| pin.recorded != showing.shown);
            // Its proof may be that of another build.
            let proven =
                report.recording.proof.and_then(|proof| self.known.steps.iter().find(|pin| pin.proof == Some(proof)));
            shown.push(proven.map_or(&showing.shown, |pin| &pin.recorded).clone());
        }
        Discovered { reports, shown, has_changes }
    }

    fn hold_back(&self, all: &mut [Showing], discovered: &Discovered) -> Result<bool> {
        let found = self.cut(discovered, &vec![Depth::LookedAt; all.len()])?;
        let mut has_moved = false;
        for (showing, found) in all.iter_mut().zip(&found) {
            has_moved |= showing.hold_back(found, self.upgrade);
        }
        if has_moved {
            all.iter_mut().zip(&found).for_each(|(showing, found)| showing.settle_on(found));
        }
        Ok(has_moved)
    }

    /// What the lock would have of each step, with so much of its indexes.
    pub(super) fn cut(&self, discovered: &Discovered, depths: &[Depth]) -> Result<Vec<Recorded>> {
        let store = self.machine.store;
        let paths_of = |report: &Arc<StepReport>| {
            let layer = report.result.layer.filter(|_| !report.recording.responses.is_empty());
            let listing = layer.map(|layer| list(store, &layer)).transpose()?.unwrap_or_default();
            Ok(listing.into_iter().map(|listed| listed.path).collect())
        };
        let paths: Vec<Vec<_>> = discovered.reports.iter().map(paths_of).collect::<Result<_>>()?;
        let run = |position: usize| {
            let recording = &discovered.reports[position].recording;
            cut::Run {
                below: self.runs[position].below,
                command: &self.runs[position].blank.run,
                shown: &discovered.shown[position],
                responses: recording.proof.is_none().then_some(&recording.responses),
                paths: &paths[position],
                depth: depths[position],
            }
        };
        cut::cut(store, &Vec::from_iter((0..self.runs.len()).map(run)), &self.pinned.earlier_downloads())
    }
}
