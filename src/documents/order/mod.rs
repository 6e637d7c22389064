//! The parts of a lock's image, from the bottom up. This is the one place that knows their order. It does no I/O.

pub mod budget;
#[cfg(test)]
mod tests;

use crate::documents::lockfile::{Lock, Step};
use crate::documents::manifest::Copy;
use crate::packages::python::Pin;
use crate::packages::source::{Name, Place};
use crate::packages::{apt, conda, model};
use crate::text;

/// The label of the layer that deletes the packages which wheels replace.
pub const REMOVAL: &str = "remove replaced Python packages";

#[derive(Debug)]
pub enum Part<'a> {
    Base(usize),
    Apt(&'a apt::Plan),
    Conda(&'a conda::Plan),
    /// Sets the image's variables, which everything above sees.
    Variables,
    Copy(&'a Copy),
    /// Does all that can fail before the first step. What comes earlier is what `lock` resolves against.
    Prepare,
    /// One resolution is installed in two parts if steps lie between them.
    Wheels {
        pins: Vec<&'a Pin>,
        is_above_steps: bool,
    },
    Step(&'a Step),
    StepWheels(&'a Step),
    Model(&'a Name, &'a model::Pin),
    UserAndLock,
    /// Compresses with zstd if that is asked for, and writes the run-time settings.
    Finish,
}

pub fn parts(lock: &Lock) -> Vec<Part<'_>> {
    let copies = |is_here: &dyn Fn(&Copy) -> bool| -> Vec<_> {
        lock.copies.iter().filter(|copy| is_here(copy)).map(Part::Copy).collect()
    };
    let pins = lock.pip.iter().flat_map(|plan| &plan.packages);
    let (above, below): (Vec<_>, _) = pins.partition(|pin| pin.late && !lock.steps.is_empty());

    let mut all = vec![Part::Base(lock.base.layers)];
    all.extend(lock.apt.iter().filter(|plan| !plan.changes_nothing()).map(Part::Apt));
    all.extend(lock.conda.iter().map(Part::Conda));
    all.push(Part::Variables);
    all.extend(copies(&Copy::is_early));
    all.push(Part::Prepare);
    all.extend(lock.pip.is_some().then_some(Part::Wheels { pins: below, is_above_steps: false }));
    for step in &lock.steps {
        all.push(Part::Step(step));
        all.extend((!step.wheels.is_empty()).then_some(Part::StepWheels(step)));
        all.extend(copies(&|copy| {
            !copy.late && matches!(&copy.from, Some(Place::Step(name, _)) if *name == step.name)
        }));
    }
    all.extend((!above.is_empty()).then_some(Part::Wheels { pins: above, is_above_steps: true }));
    // Above the steps, so that a new commit reruns none.
    all.extend(lock.models.iter().map(|(name, pin)| Part::Model(name, pin)));
    all.extend(copies(&|copy| copy.late));
    all.extend([Part::UserAndLock, Part::Finish]);
    all
}

impl Part<'_> {
    /// What the image's history says of its layer, if it always has the same one.
    pub fn label(&self) -> String {
        match self {
            Self::Apt(_) => "apt packages".into(),
            Self::Copy(copy) => format!("copy {}", copy.to),
            Self::Step(step) => format!("step {}", step.name),
            Self::Model(name, _) => format!("model {name}"),
            Self::UserAndLock => "user and lock".into(),
            _ => String::new(),
        }
    }

    /// How many layers the budget keeps for it, beside those that it shares out for packages and shards.
    fn reserved_layers(&self) -> usize {
        match self {
            Self::Base(layers) => *layers,
            Self::Apt(_) | Self::Copy(_) | Self::Model(..) | Self::UserAndLock => 1,
            Self::Variables | Self::Prepare | Self::Finish => 0,
            Self::Conda(plan) => usize::from(!plan.removed.is_empty()) + usize::from(plan.runs_commands()),
            Self::Wheels { pins, is_above_steps } => {
                usize::from(*is_above_steps && pins.iter().any(|pin| pin.replaces.is_some()))
            }
            Self::Step(step) => usize::from(step.makes_a_layer()),
            // One for the wheels, and one for what they may replace.
            Self::StepWheels(_) => 2,
        }
    }

    /// The locked wheels that it installs.
    pub fn pins(&self) -> &[&Pin] {
        if let Self::Wheels { pins, .. } = self { pins } else { &[] }
    }

    /// Whether it runs the user's commands, which see the layers below and may change any file.
    pub fn runs_commands(&self) -> bool {
        matches!(self, Self::Step(_))
    }
}

/// The label of a layer of wheels.
pub fn wheels_label(pins: &[&Pin]) -> String {
    format!("pip {}", text::join(pins.iter().map(|pin| format!("{}=={}", pin.name, pin.version)), " "))
}

/// The position of the part whose locked wheels a layer with this label holds.
pub fn installer_of(parts: &[Part], label: &str) -> Option<usize> {
    let (first, _) = label.strip_prefix("pip ")?.split_once("==")?;
    parts.iter().position(|part| part.pins().iter().any(|pin| pin.name.as_ref() == first))
}
