//! A Dockerfile's lock. It has only what came from outside, for each command line that was locked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::documents::manifest::Proof;
use crate::format::Format;
use crate::inputs::record::Response;
use crate::oci::image::Platform;
use crate::oci::layer::Layer;
use crate::packages::source;
use crate::platform::store::{Blob, Digest};
use crate::report::Change;
use crate::text;
use crate::text::is_default;

/// The IDs of the builds that a pin is for.
type Builds = BTreeSet<String>;

/// Its URLs have masks in the places of long build arguments.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DockerfileLock {
    version: u32,
    format: Format,
    /// Relative to the lock.
    pub dockerfile: PathBuf,
    /// For the hashes that stand for the values of build arguments.
    pub salt: String,
    /// The one that last changed the lock is last.
    #[serde(default, rename = "build")]
    pub builds: Vec<Build>,
    #[serde(default, rename = "image", skip_serializing_if = "is_default")]
    images: Vec<ImagePin>,
    #[serde(default, rename = "source", skip_serializing_if = "is_default")]
    sources: Vec<SourceEntry>,
    #[serde(default, rename = "step", skip_serializing_if = "is_default")]
    steps: Vec<StepEntry>,
}

/// One command line. Its folders are relative to the lock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Build {
    pub id: String,
    pub context: PathBuf,
    pub platform: Platform,
    pub target: Option<String>,
    pub base: Option<String>,
    /// The IDs of those that are mounted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeSet<String>,
    /// Only their names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub arguments: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub images: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub folders: BTreeMap<String, PathBuf>,
}

/// What a lock has for some builds. Of two pins for one thing, the earlier counts.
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
    /// Empty in [`Pins`].
    #[serde(rename = "for")]
    builds: Builds,
}

/// One run of a `RUN`.
#[derive(Clone, Serialize)]
pub struct StepPin {
    pub stage: String,
    pub name: String,
    /// As it is written, so with no argument's value.
    pub run: String,
    pub responses: Vec<Response>,
    pub kept: Option<Layer>,
    pub proof: Option<Proof>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceEntry {
    #[serde(rename = "for")]
    builds: Builds,
    pin: source::Pin,
}

/// All the runs of a command that got the same responses.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StepEntry {
    stage: String,
    name: String,
    run: String,
    #[serde(rename = "result")]
    results: Vec<StepResult>,
    #[serde(default, rename = "response", skip_serializing_if = "is_default")]
    responses: Vec<Response>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct StepResult {
    #[serde(rename = "for")]
    builds: Builds,
    inputs: Digest,
    files: Digest,
    #[serde(default, skip_serializing_if = "is_default")]
    needs_secrets: bool,
    kept: Option<Layer>,
}

impl ImagePin {
    pub fn new(name: String, platform: Platform, digest: Digest, built: bool) -> Self {
        Self { name, platform, digest, built, builds: Builds::new() }
    }
}

impl StepPin {
    pub fn blank(stage: &str, name: &str, command: &str) -> Self {
        let run = text::redact(command);
        Self { stage: stage.to_owned(), name: name.to_owned(), run, responses: Vec::new(), kept: None, proof: None }
    }
}

impl Build {
    /// Whether it builds the same stages from the same images, whatever its arguments.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_for_same_image = self.platform == other.platform && self.target == other.target;
        is_for_same_image && self.base == other.base && self.images == other.images
    }

    /// How unlikely its pins are to be those that `wanted` needs.
    fn distance(&self, wanted: &Self) -> u8 {
        let differences = [self.id != wanted.id, !self.is_like(wanted), self.platform != wanted.platform];
        differences.into_iter().map(u8::from).sum()
    }
}

impl Pins {
    pub fn image(&self, name: &str, platform: Platform) -> Option<&ImagePin> {
        self.images.iter().find(|pin| pin.name == name && pin.platform == platform)
    }

    /// The bodies and layers that recording has pinned. They may be had nowhere else.
    pub fn recorded_blobs(&self) -> Vec<Blob> {
        let bodies = self.steps.iter().flat_map(|step| &step.responses).filter_map(Response::blob);
        bodies.chain(self.steps.iter().filter_map(|step| Some(step.kept?.blob))).collect()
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
        let has_stages = self.steps.iter().any(|pin| pin.stage != self.steps[0].stage);
        for pin in self.steps.iter().rev() {
            let hash =
                Digest::of_value(&(&pin.run, &pin.responses, pin.kept)).map(|hash| hash.short()).unwrap_or_default();
            let count = pin.responses.len();
            let fact = if count == 0 { hash } else { format!("{hash} ({count} responses)") };
            let name = if has_stages { format!("{}/{}", pin.stage, pin.name) } else { pin.name.clone() };
            facts.insert((2, "step", name), fact);
        }
        facts
    }
}

impl DockerfileLock {
    /// One with no pins.
    pub fn new(dockerfile: PathBuf) -> Result<Self> {
        Ok(Self {
            version: Format::NEWEST.number,
            format: Format::NEWEST,
            dockerfile,
            salt: format!("{:016x}", getrandom::u64()?),
            builds: Vec::new(),
            images: Vec::new(),
            sources: Vec::new(),
            steps: Vec::new(),
        })
    }

    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string_pretty(self)?)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        super::file::write(path, "Dockerfile", &self.to_toml()?)
    }

    /// The one whose pins are the likeliest to fit. Among equals, the latest.
    pub fn nearest(&self, wanted: &Build) -> Option<&Build> {
        self.builds.iter().rev().min_by_key(|build| build.distance(wanted))
    }

    /// Those of every build, with the likeliest first.
    pub fn pins_for(&self, wanted: &Build) -> Pins {
        let mut builds: Vec<_> = self.builds.iter().rev().collect();
        builds.sort_by_key(|build| build.distance(wanted));
        self.pins_of(&builds)
    }

    pub fn all_pins(&self) -> Pins {
        self.pins_of(&Vec::from_iter(&self.builds))
    }

    /// Each pin once, at the place of the first of `builds` that has it.
    pub fn pins_of(&self, builds: &[&Build]) -> Pins {
        fn in_order<'a, T>(builds: &[&Build], all: impl Iterator<Item = (&'a Builds, T)>) -> Vec<T> {
            let rank = |ids: &Builds| builds.iter().position(|build| ids.contains(&build.id));
            let mut ranked: Vec<_> = all.filter_map(|(ids, pin)| Some((rank(ids)?, pin))).collect();
            ranked.sort_by_key(|(rank, _)| *rank);
            ranked.into_iter().map(|(_, pin)| pin).collect()
        }
        let images = self.images.iter().map(|pin| (&pin.builds, ImagePin { builds: Builds::new(), ..pin.clone() }));
        let sources = self.sources.iter().map(|entry| (&entry.builds, entry.pin.clone()));
        let results = self.steps.iter().flat_map(|entry| entry.results.iter().map(move |result| (entry, result)));
        let steps = results.map(|(entry, result)| (&result.builds, entry.pin_for(result)));
        Pins { images: in_order(builds, images), sources: in_order(builds, sources), steps: in_order(builds, steps) }
    }

    /// Gives `build` these pins in the place of its earlier ones. The other builds keep theirs.
    pub fn set(&mut self, build: Build, pins: Pins) {
        let before = self.clone();
        self.builds.retain(|other| other.id != build.id);
        self.keep_only_listed_builds();
        let id = &build.id;
        for pin in pins.images {
            let is_same = |other: &ImagePin| pin == ImagePin { builds: Builds::new(), ..other.clone() };
            entry(&mut self.images, is_same, || pin.clone()).builds.insert(id.clone());
        }
        for pin in pins.sources {
            let new = || SourceEntry { builds: Builds::new(), pin: pin.clone() };
            entry(&mut self.sources, |other| other.pin == pin, new).builds.insert(id.clone());
        }
        pins.steps.into_iter().for_each(|pin| self.add_step(pin, id));
        self.builds.push(build);
        self.sort();
        let reordered = Self { builds: before.builds.clone(), ..self.clone() };
        if reordered == before && self.builds.iter().all(|build| before.builds.contains(build)) {
            *self = before;
        }
    }

    fn add_step(&mut self, pin: StepPin, id: &str) {
        let Some(Proof { inputs, files, needs_secrets }) = pin.proof else { return };
        let StepPin { stage, name, run, responses, kept, .. } = pin;
        // Two commands that are the same and got the same are one entry, wherever they are.
        let is_same = |other: &StepEntry| other.run == run && other.responses == responses;
        let new = || StepEntry {
            stage: stage.clone(),
            name: name.clone(),
            run: run.clone(),
            results: Vec::new(),
            responses: responses.clone(),
        };
        let results = &mut entry(&mut self.steps, is_same, new).results;
        let result = StepResult { builds: Builds::new(), inputs, files, needs_secrets, kept };
        let is_same = |other: &StepResult| result == StepResult { builds: Builds::new(), ..other.clone() };
        entry(results, is_same, || result.clone()).builds.insert(id.to_owned());
    }

    fn keep_only_listed_builds(&mut self) {
        let is_still_used = |ids: &mut Builds| {
            ids.retain(|id| self.builds.iter().any(|build| build.id == *id));
            !ids.is_empty()
        };
        self.images.retain_mut(|pin| is_still_used(&mut pin.builds));
        self.sources.retain_mut(|entry| is_still_used(&mut entry.builds));
        for entry in &mut self.steps {
            entry.results.retain_mut(|result| is_still_used(&mut result.builds));
        }
        self.steps.retain(|entry| !entry.results.is_empty());
    }

    fn sort(&mut self) {
        self.images.sort_by_cached_key(|pin| (pin.name.clone(), pin.platform.to_string(), pin.digest));
        self.sources.sort_by_cached_key(|entry| (entry.pin.address(), entry.pin.tree));
        self.steps.iter_mut().for_each(|entry| entry.results.sort_by_key(|result| (result.inputs, result.files)));
        self.steps.sort_by_cached_key(|entry| {
            let number = entry.name.split('-').next().and_then(|number| number.parse::<usize>().ok());
            (entry.stage.clone(), number, entry.results[0].inputs)
        });
    }
}

impl StepEntry {
    fn pin_for(&self, result: &StepResult) -> StepPin {
        let StepResult { inputs, files, needs_secrets, kept, .. } = *result;
        StepPin {
            stage: self.stage.clone(),
            name: self.name.clone(),
            run: self.run.clone(),
            responses: self.responses.clone(),
            kept,
            proof: Some(Proof { inputs, files, needs_secrets }),
        }
    }
}

fn entry<T>(all: &mut Vec<T>, is_same: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> &mut T {
    let position = all.iter().position(is_same).unwrap_or_else(|| {
        all.push(new());
        all.len() - 1
    });
    &mut all[position]
}
