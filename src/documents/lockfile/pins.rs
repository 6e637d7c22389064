//! What a Dockerfile's lock has for some of its builds.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::documents::manifest::Proof;
use crate::inputs::cut::{Fact, Recorded};
use crate::inputs::record::Response;
use crate::oci::image::Platform;
use crate::oci::layer::Layer;
use crate::packages::source;
use crate::platform::store::{Blob, Digest};
use crate::report::Change;
use crate::text::{self, is_default};

/// Of two pins for one thing, the earlier counts.
#[derive(Clone, Default, Serialize)]
pub struct Pins {
    pub images: Vec<ImagePin>,
    pub sources: Vec<source::Pin>,
    pub steps: Vec<StepPin>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImagePin {
    /// As the Dockerfile has it.
    pub name: String,
    pub platform: Platform,
    pub digest: Digest,
    /// Whether that is the name of an image that was built on the machine, and of none in a registry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub built: bool,
    /// The IDs of the builds that it is for. Empty in [`Pins`].
    #[serde(rename = "for")]
    pub(super) builds: BTreeSet<String>,
}

/// One run of a `RUN`.
#[derive(Clone, Serialize)]
pub struct StepPin {
    pub stage: String,
    pub name: String,
    /// As it is written, so with no argument's value.
    pub run: String,
    pub recorded: Recorded,
    pub kept: Option<Layer>,
    pub random: Option<Layer>,
    /// `None` if git has merged its downloads from two branches.
    pub proof: Option<Proof>,
}

impl ImagePin {
    pub fn new(name: String, platform: Platform, digest: Digest, built: bool) -> Self {
        Self { name, platform, digest, built, builds: BTreeSet::new() }
    }
}

impl StepPin {
    pub fn blank(stage: &str, name: &str, command: &str) -> Self {
        Self {
            stage: stage.to_owned(),
            name: name.to_owned(),
            run: text::redact(command),
            recorded: Recorded::default(),
            kept: None,
            random: None,
            proof: None,
        }
    }
}

impl Pins {
    pub fn image(&self, name: &str, platform: Platform) -> Option<&ImagePin> {
        self.images.iter().find(|pin| pin.name == name && pin.platform == platform)
    }

    /// The bodies and layers that recording has pinned. They may be had nowhere else.
    pub fn recorded_blobs(&self) -> Vec<Blob> {
        let layers = self.steps.iter().flat_map(|step| step.kept.into_iter().chain(step.random));
        let added = self.sources.iter().filter_map(|pin| Response::of_source(pin)?.blob());
        let bodies = self.steps.iter().flat_map(|step| step.recorded.blobs()).chain(added);
        bodies.chain(layers.map(|layer| layer.blob)).collect()
    }

    pub fn changes_since(&self, old: &Self) -> Vec<Change> {
        Change::between(&old.facts(), &self.facts(), |(_, kind, name)| (kind, name.clone()))
    }

    /// Keyed by the order in which they are listed, the kind and the name.
    fn facts(&self) -> BTreeMap<(u8, &'static str, String), String> {
        let mut facts = BTreeMap::new();
        for pin in self.images.iter().rev() {
            facts.insert((0, "base", pin.name.clone()), pin.digest.to_string());
        }
        for pin in self.sources.iter().rev() {
            facts.insert((1, "source", pin.address()), pin.version());
        }
        let of_steps: BTreeSet<_> = self.steps.iter().flat_map(|step| step.recorded.facts()).collect();
        for Fact { kind, name, version } in of_steps {
            facts.entry((2, kind, name)).and_modify(|others| *others += &format!(", {version}")).or_insert(version);
        }
        facts
    }
}
