//! What a Dockerfile comes to: a flat table of stages, each with its operations.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::documents::lockfile::pins::StepPin;
use crate::documents::manifest::ImageSettings;
use crate::frontend::lower::Action;
use crate::oci::image::{Image, Location, Platform};
use crate::packages::source::{self, Name};
use crate::platform::store::Digest;

#[derive(Clone)]
pub struct Evaluated {
    /// Those that the target needs. Each comes after all that it needs, so the target is last.
    pub stages: Vec<Stage>,
    /// The build arguments and the build contexts that nothing took.
    pub unused_arguments: BTreeSet<String>,
    pub unused_contexts: BTreeSet<String>,
}

#[derive(Clone)]
pub struct Stage {
    /// Unique in the table.
    pub name: String,
    /// The line of its `FROM`.
    pub line: usize,
    /// The image at the bottom.
    pub base: Arc<BaseImage>,
    /// The position of the stage that it is built on, if it is not built on that image itself.
    pub parent: Option<usize>,
    /// Its own, without its parent's.
    pub steps: Vec<Step>,
    /// What it and its parents set, beyond the base's.
    pub settings: ImageSettings,
    /// What its steps and its parents' take files from, by the names that their transfers use.
    pub sources: BTreeMap<Name, Source>,
    /// Whether a value of the base's config has gone into its steps or settings.
    pub has_values_of_base: bool,
}

pub struct BaseImage {
    /// With the digest of its manifest. `None` for `scratch`.
    pub pinned: Option<(Location, Digest)>,
    /// Whether that is the name of an image that was built on this machine.
    pub built: bool,
    pub platform: Platform,
    pub image: Image,
}

#[derive(Clone)]
pub struct Step {
    /// Such as `3-run`. It has no line number, so that a new comment changes no digest.
    pub name: Name,
    pub line: usize,
    pub action: Action,
}

#[derive(Clone, PartialEq)]
pub enum Source {
    /// By its position.
    Stage(usize),
    Download(Box<source::Pin>),
}

impl Evaluated {
    pub fn target(&self) -> &Stage {
        &self.stages[self.stages.len() - 1]
    }

    pub fn warn_of_unused(&self) {
        for name in self.unused_arguments.iter().filter(|name| *name != "BUILDKIT_CONTEXT_KEEP_GIT_DIR") {
            tracing::warn!("the build argument {name} is not used by any ARG of the stages that are built");
        }
        for name in &self.unused_contexts {
            tracing::warn!("the build context {name} is the name of no stage or image that the target needs");
        }
    }

    pub fn mounts_secret(&self, id: &str) -> bool {
        let mut steps = self.stages.iter().flat_map(|stage| &stage.steps);
        steps.any(|step| matches!(&step.action, Action::Run(run) if run.secrets.iter().any(|it| it.as_str() == id)))
    }

    /// Those of its stages, steps and downloads.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.stages.iter().flat_map(|stage| {
            let inner = stage.steps.iter().map(|step| &step.name).chain(stage.sources.keys());
            inner.map(ToString::to_string).chain([stage.name.clone()])
        })
    }

    /// The steps that make a stage's image: its parents' and then its own.
    pub fn all_steps_of<'a>(&'a self, stage: &'a Stage) -> Vec<&'a Step> {
        let chain: Vec<_> = std::iter::successors(Some(stage), |stage| Some(&self.stages[stage.parent?])).collect();
        chain.into_iter().rev().flat_map(|stage| &stage.steps).collect()
    }
}

impl Step {
    /// What the image's history says of its layer.
    pub fn label(&self) -> String {
        format!("step {}", self.name)
    }

    /// For a `RUN`: a pin that says which that is, and has nothing else yet.
    pub fn blank_pin(&self, stage: &str) -> Option<StepPin> {
        match &self.action {
            Action::Run(run) => Some(StepPin::blank(stage, self.name.as_str(), &run.program.to_string())),
            Action::Copy(_) => None,
        }
    }
}

impl BaseImage {
    pub fn scratch(platform: Platform) -> Self {
        Self { pinned: None, built: false, platform, image: Image::empty(platform) }
    }
}
