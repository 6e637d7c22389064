//! For a lock with cut indexes: runs a step from those, and pins that run if it gives the files of the first.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::differences::Files;
use super::pause;
use super::proof::{self, Replay};
use super::proven;
use super::random;
use super::setting::{Setback, Step};
use crate::execute::assembly::{StepReport, StepResult};
use crate::graph::{FirstRun, Pins, Recording};
use crate::inputs::cut::carry;
use crate::inputs::record::{Response, Secrets};
use crate::machine::sandbox::Forbidden;
use crate::oci::layer::{Layer, Loose, Streams};
use crate::platform::store::{Digest, key};
use crate::text;

/// Here apt has its lists, which are cut now.
const LISTS: &str = "var/lib/apt/lists";

key! {
    struct ProvenCut<'a>: "recording" => Recording {
        attempt: Digest,
        step: Digest,
        responses: &'a [Response],
        first: &'a FirstRun,
        secrets: Digest,
    }
}

pub fn prove(step: &Step, pins: &Pins, attempt: Digest) -> Result<StepReport> {
    let first = pins.first_run.as_ref().context("a step has no first run")?;
    let real = step.real_secrets()?;
    let responses = &pins.own.responses;
    let key = ProvenCut { attempt, step: step.key, responses, first, secrets: real.digest()? };
    let make = || {
        compare(step, responses, first, &real).inspect_err(|error| {
            if !Forbidden::is_refusal(error) {
                step.note(Setback::Cut { node: step.setting.id, cause: format!("{error:#}") });
            }
        })
    };
    let recording = step.assembly.machine.store.memoize(&key, |_| true, make)?;
    let result = proven::result(step, &recording, recording.proof.context("a step has no proof")?)?;
    Ok(step.report(result, recording.into()))
}

/// Without apt's lists, and without the folders that are in a layer only for those.
fn beside_lists(mut paths: BTreeSet<String>) -> BTreeSet<String> {
    paths.retain(|path| {
        !format!("{path}/").starts_with(&format!("{LISTS}/")) && !LISTS.starts_with(&format!("{path}/"))
    });
    paths
}

fn compare(step: &Step, responses: &[Response], first: &FirstRun, real: &Secrets) -> Result<Recording> {
    let store = step.assembly.machine.store;
    tracing::info!("Checking that {} gives the same files from the lock alone", step.title());
    let original = Files::of(store, first.layer)?;
    let is_as_before =
        |result: &StepResult| Ok(beside_lists(Files::of(store, result.layer)?.differing_from(&original)).is_empty());
    let second = proof::replay(step, responses, real, is_as_before)?;
    let recording = Recording::of(responses.to_vec());
    let replayed = Files::of(store, second.result.layer)?;
    let changed = beside_lists(replayed.differing_from(&original));
    let had_same_inputs = !first.is_cut && first.key == step.key;
    if first.layer == second.result.layer || (changed.is_empty() && !had_same_inputs) {
        return proof::conclude(step, recording, &second);
    }
    let first_layer = first.layer.context("a step has no layer")?;
    let second_layer = second.result.layer.context("a step has no layer")?;
    if had_same_inputs {
        let chance = Chance { source: first_layer, runs: vec![&original, &replayed], paths: changed };
        return chance.settle(step, recording, second);
    }

    // Only another run tells what differs by chance from what differs because an index was cut.
    pause::before_running_again(step);
    let third = step.replay(responses, &second.secrets).context("the recording does not replay")?;
    let again = Files::of(store, third.layer)?;
    let by_chance = replayed.differing_from(&again);
    let varying = random::folders_with_varying_names(&[&replayed, &again], &by_chance);
    let has_chance_name = |path: &String| {
        let only = BTreeSet::from([path.clone()]);
        !random::folders_with_varying_names(&[&original, &replayed], &only).is_disjoint(&varying)
    };
    let by_cut: BTreeSet<_> = changed.difference(&by_chance).filter(|path| !has_chance_name(path)).cloned().collect();
    if by_cut.is_empty() {
        // Later steps were first run on these bytes, and may have copied them.
        let paths = &changed | &by_chance;
        return Chance { source: first_layer, runs: vec![&original, &replayed, &again], paths }
            .settle(step, recording, second);
    }
    // The alternative is to pin every page that such a file was written from.
    if by_cut.iter().all(|path| carry::is_lock_of_a_tool(path)) {
        let paths = &changed | &by_chance;
        let chance = Chance { source: first_layer, runs: vec![&original, &replayed, &again], paths };
        if !first.can_keep_more || chance.for_carrying(step, &chance.files(step)?)?.is_some() {
            return chance.settle(step, recording, second);
        }
    }
    if first.can_keep_more {
        bail!("it gives other files: {}", text::some_of(&proof::named(&by_cut), 5));
    }
    if third.layer == second.result.layer {
        return proof::conclude(step, recording, &second);
    }
    Chance { source: second_layer, runs: vec![&replayed, &again], paths: by_chance }.settle(step, recording, second)
}

/// The files in which runs from the same inputs differ.
struct Chance<'a> {
    /// The layer whose versions of them are to be pinned.
    source: Layer,
    /// Starts with the files of that.
    runs: Vec<&'a Files>,
    paths: BTreeSet<String>,
}

impl Chance<'_> {
    fn files(&self, step: &Step) -> Result<Loose> {
        random::collect(step.assembly.machine.store, &self.source, &self.runs, &self.paths)
    }

    /// `None` if they cannot go beside the lock.
    fn for_carrying(&self, step: &Step, files: &Loose) -> Result<Option<Layer>> {
        if self.paths.is_empty() || !step.run.secrets.is_empty() {
            return Ok(None);
        }
        let has_a_lock = self.paths.iter().any(|path| carry::is_lock_of_a_tool(path));
        let largest = if has_a_lock { carry::LARGEST_WITH_A_LOCK } else { carry::LARGEST };
        random::for_carrying(step.assembly.machine.store, files, largest, &step.setting.options.private_values)
    }

    fn settle(&self, step: &Step, mut recording: Recording, mut replay: Replay) -> Result<Recording> {
        let machine = step.assembly.machine;
        let store = machine.store;
        let replayed = replay.result.layer.context("a step has no layer")?;
        let files = self.files(step)?;
        recording.random = self.for_carrying(step, &files)?;
        let has_other_lists = self.runs[0]
            .differing_from(&Files::of(store, Some(replayed))?)
            .iter()
            .any(|path| !self.paths.contains(path));
        let is_mixed = recording.random.is_some() || has_other_lists;
        let layer = if is_mixed { random::apply(store, &replayed, files)? } else { self.source };
        let names = proof::named(&self.paths);
        if recording.random.is_some() {
            let names = text::some_of(&names, 20);
            tracing::info!("Two runs of {} differ, so the lock carries what one of them wrote: {names}", step.title());
            replay.result = StepResult::only(layer);
        } else {
            // It must travel as one blob.
            recording.kept = Some(Loose::read(store, &layer)?.compress(store, &Streams::default(), machine.workers)?);
            replay.result = StepResult { layer: recording.kept, ..StepResult::default() };
            proof::warn_of_kept(step, &replay.result, &names);
        }
        proof::conclude(step, recording, &replay)
    }
}
