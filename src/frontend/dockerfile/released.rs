//! A Dockerfile's lock of version 2, which has every step. It builds by itself, as a manifest's does, for as long as the
//! Dockerfile still means those steps.

use std::collections::BTreeMap;
use std::path::Path;

use super::stage::{Evaluated, Source, Stage};
use crate::inputs::cut::Recorded;

use crate::documents::lockfile::pins::{ImagePin, Pins, StepPin};
use crate::documents::lockfile::{Lock, Step};
use crate::documents::manifest::{ImageSettings, Variable};
use crate::frontend::lower::keys_of;
use crate::inputs::transfer::Transfer;
use crate::packages::source::Name;
use crate::platform::store::Store;

/// What it pins, for a newer lock to keep. `folder` is the lock's, seen from the Dockerfile.
pub fn pins_of_released(lock: &Lock, store: &Store, folder: &Path) -> Pins {
    let mut pins = Pins::default();
    for stage in lock.with_stages() {
        if let Some((location, digest)) = stage.base.image.as_ref().zip(stage.base.digest) {
            pins.images.push(ImagePin::new(
                location.within(folder).to_string(),
                stage.platform(),
                digest,
                stage.base.built,
            ));
        }
        pins.sources.extend(stage.sources.values().cloned());
        for step in stage.steps_to_keep(store) {
            let command = step.run.or(step.command.map(|words| words.join(" "))).unwrap_or_default();
            pins.steps.push(StepPin {
                recorded: Recorded::whole(step.responses),
                ..StepPin::blank("", step.name.as_str(), &command)
            });
        }
    }
    pins
}

/// The first thing that the Dockerfile now has otherwise than the lock.
pub fn difference(lock: &Lock, evaluated: &Evaluated) -> Option<String> {
    let target = evaluated.target();
    let ImageSettings { name, rules, platform, .. } = lock.image.clone();
    let settings = ImageSettings { name, rules, platform, ..target.settings.clone() };
    (settings != lock.image).then(|| "the image's settings".to_owned()).or_else(|| of_stage(lock, target, evaluated))
}

fn of_stage(lock: &Lock, stage: &Stage, evaluated: &Evaluated) -> Option<String> {
    // No Dockerfile gives any of these, and some would read files of this machine.
    let has_more = lock.apt.is_some() || lock.conda.is_some() || lock.pip.is_some() || lock.user.is_some();
    let has_more = has_more || !lock.copies.is_empty() || !lock.models.is_empty() || lock.base.stage.is_some();
    let same_base = lock.base.digest == stage.base.pinned.as_ref().map(|(_, digest)| *digest);
    if has_more || !same_base || lock.platform() != stage.base.platform {
        return Some(format!("the image on line {}", stage.line));
    }
    let steps = evaluated.all_steps_of(stage);
    let of_base = stage.base.image.environment();
    for (position, step) in steps.iter().enumerate() {
        let changed = || Some(format!("line {}, or a file or a value that it takes", step.line));
        let mut now = keys_of(&step.name, &step.action);
        let Some(mut then) = lock.steps.get(position).cloned() else { return changed() };
        let names_then: Vec<_> = then.transfers().filter_map(|transfer| transfer.source.clone()).collect();
        let names_now: Vec<_> = now.transfers().filter_map(|transfer| transfer.source.clone()).collect();
        if comparable(now, &of_base) != comparable(then, &of_base) {
            return changed();
        }
        for (then, now) in names_then.iter().zip(&names_now) {
            match (&stage.sources[now], lock.stages.get(then), lock.sources.get(then)) {
                (Source::Download(pin), _, Some(pinned)) if **pin == *pinned => {}
                (Source::Stage(other), Some(inner), _) => {
                    if let Some(found) = of_stage(inner, &evaluated.stages[*other], evaluated) {
                        return Some(found);
                    }
                }
                _ => return changed(),
            }
        }
    }
    let is_taken = |name: &Name| lock.steps.iter().any(|step| step.takes(name));
    let is_whole = lock.steps.len() == steps.len() && lock.sources.keys().all(is_taken);
    (!is_whole).then(|| format!("the end of the stage {}", stage.name))
}

/// Without its pins, and without what two spellings of the same step differ in.
fn comparable(mut step: Step, of_base: &BTreeMap<String, String>) -> Step {
    step.responses.clear();
    step.kept = None;
    step.env.retain(|name: &Variable, value| of_base.get(name.as_str()) != Some(value));
    for transfer in step.transfers() {
        let source = transfer.source.as_ref().and_then(|_| "any".parse().ok());
        let owner = transfer.owner.clone().filter(|owner| !owner.is_empty());
        *transfer = Transfer { source, owner, ..transfer.without_local_paths() };
    }
    step
}
