//! Which of a lock's pins are those of a `RUN`.

use std::sync::Arc;

use crate::documents::lockfile::pins::StepPin;
use crate::graph::{Pins, Recording};
use crate::inputs::cut::served;
use crate::inputs::record::Response;

pub struct Known<'a> {
    /// The likeliest first.
    pub steps: &'a [StepPin],
    /// One for each of those.
    recordings: Vec<Arc<Recording>>,
    others: Arc<[Response]>,
}

/// What one step may take of others' responses. An index that was cut for one would hide packages from another.
pub fn for_other_steps<'r>(responses: impl Iterator<Item = &'r Response>) -> Arc<[Response]> {
    let is_for_all = |response: &&Response| response.page().is_none() && response.request.has_one_answer_for_all();
    responses.filter(is_for_all).cloned().collect()
}

impl<'a> Known<'a> {
    pub fn new(steps: &'a [StepPin]) -> Self {
        let recording = |pin: &StepPin| {
            let StepPin { kept, random, proof, .. } = *pin;
            Arc::new(Recording { responses: served(&pin.recorded), kept, random, proof })
        };
        let recordings: Vec<_> = steps.iter().map(recording).collect();
        let others = for_other_steps(recordings.iter().flat_map(|recording| &recording.responses));
        Self { steps, recordings, others }
    }

    fn with_command(&self, step: &StepPin) -> impl Iterator<Item = (&'a StepPin, &Arc<Recording>)> {
        self.steps.iter().zip(&self.recordings).filter(|(pin, _)| pin.run == step.run)
    }

    /// A step's own pin is found by its command, as names shift when a line is added.
    fn find(&self, step: &StepPin) -> Option<(&'a StepPin, &Arc<Recording>)> {
        self.with_command(step)
            .min_by_key(|(pin, _)| (pin.stage != step.stage, pin.stage != step.stage || pin.name != step.name))
    }

    pub fn own(&self, step: &StepPin) -> Option<&'a StepPin> {
        self.find(step).map(|(pin, _)| pin)
    }

    pub fn pins_for(&self, step: &StepPin) -> Pins {
        Pins {
            own: self.find(step).map(|(_, recording)| recording.clone()).unwrap_or_default(),
            alike: self.with_command(step).map(|(_, recording)| recording.clone()).collect(),
            others: self.others.clone(),
            ..Pins::default()
        }
    }

    /// For a step that is to have these responses as its own. It keeps a proof that was made with the very same.
    pub fn pins_with(&self, step: &StepPin, responses: Vec<Response>, others: Arc<[Response]>) -> Pins {
        let alike = self.with_command(step).map(|(_, it)| it).filter(|it| it.responses == responses).cloned().collect();
        Pins { own: Recording::of(responses).into(), alike, others, ..Pins::default() }
    }
}
