//! A Dockerfile's lock. It has only what came from outside, for each command line that was locked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::beside::{Beside, Proven};
use super::pins::{ImagePin, Pins, StepPin};
use super::step_entry::StepEntry;
use crate::format::Format;
use crate::inputs::record::Response;
use crate::oci::image::Platform;
use crate::packages::source;
use crate::platform::store::Digest;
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
    /// They write themselves.
    #[serde(default, rename = "step", skip_serializing)]
    steps: Vec<StepEntry>,
    #[serde(skip)]
    pub beside: Beside,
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceEntry {
    #[serde(rename = "for")]
    builds: Builds,
    pin: source::Pin,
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
            beside: Beside::default(),
        })
    }

    pub fn to_toml(&self) -> Result<String> {
        let steps: String = self.steps.iter().map(StepEntry::to_toml).collect::<Result<_>>()?;
        Ok(toml::to_string_pretty(self)? + &steps)
    }

    /// Whenever this is stopped, the lock on the disk has all of its files beside it.
    pub fn write(&self, path: &Path) -> Result<()> {
        self.beside.add_files(path)?;
        super::file::write(path, "Dockerfile", &self.to_toml()?)?;
        self.beside.remove_other_files(path)
    }

    /// Whether it has steps and none of their proofs, as when only the lock itself was committed.
    pub fn lacks_its_folder(&self) -> bool {
        !self.steps.is_empty() && self.beside.proofs.is_empty()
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
        let steps = builds.iter().flat_map(|build| self.steps_of(&build.id));
        let mut seen = BTreeSet::new();
        let steps = steps.filter(|(entry, pin)| seen.insert((entry.clone(), pin.proof.map(|proof| proof.inputs))));
        Pins {
            images: in_order(builds, images),
            sources: in_order(builds, sources),
            steps: steps.map(|(_, pin)| pin).collect(),
        }
    }

    /// Each with the ID of its entry.
    fn steps_of(&self, build: &str) -> Vec<(String, StepPin)> {
        let mut all = Vec::new();
        for entry in self.steps.iter().filter(|entry| entry.builds.contains(build)) {
            let StepEntry { stage, name, run, recorded, .. } = entry.clone();
            let unproven = StepPin { stage, name, run, recorded, kept: None, random: None, proof: None };
            let id = entry.id();
            let start = format!("{build}-{id}-");
            let proofs = self.beside.proofs.range(start.clone()..).take_while(|(name, _)| name.starts_with(&start));
            let with = |proven: &Proven| StepPin {
                kept: proven.kept,
                random: proven.random,
                proof: Some(proven.proof()),
                ..unproven.clone()
            };
            let mut pins: Vec<_> = proofs.map(|(_, proven)| with(proven)).collect();
            if pins.is_empty() {
                pins.push(unproven);
            }
            all.extend(pins.into_iter().map(|pin| (id.clone(), pin)));
        }
        all
    }

    /// Gives `build` these pins in the place of its earlier ones. The other builds keep theirs.
    pub fn set(&mut self, build: Build, pins: Pins, carried: BTreeMap<Digest, Vec<u8>>) {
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
        self.beside.carried.extend(carried);
        self.keep_only_named_files();
        self.sort();
        let reordered = Self { builds: before.builds.clone(), ..self.clone() };
        if reordered == before && self.builds.iter().all(|build| before.builds.contains(build)) {
            *self = before;
        }
    }

    fn add_step(&mut self, pin: StepPin, build: &str) {
        let StepPin { stage, name, run, mut recorded, kept, random, proof } = pin;
        // A mask may have changed the order.
        recorded.put_in_order();
        let new = StepEntry { builds: Builds::new(), stage, name, run, recorded };
        // Two commands that are the same and got the same are one entry, wherever they are.
        let is_same = |other: &StepEntry| other.run == new.run && other.recorded == new.recorded;
        entry(&mut self.steps, is_same, || new.clone()).builds.insert(build.to_owned());
        if let Some(proof) = proof {
            let name = format!("{build}-{}-{}", new.id(), &proof.inputs.hex()[..8]);
            self.beside.proofs.insert(name, Proven::new(proof, kept, random));
        }
    }

    /// Adds what the other side of a merge has. Of two versions of a package, a step's client then picks one.
    pub(super) fn join(&mut self, theirs: Self) {
        // With two salts, the same build has two IDs.
        let is_same_lock = self.salt == theirs.salt;
        let our_builds: Builds = self.builds.iter().map(|build| build.id.clone()).collect();
        for mut step in theirs.steps {
            if !is_same_lock {
                step.builds.clone_from(&our_builds);
            }
            let is_same = |own: &&mut StepEntry| {
                own.run == step.run && own.stage == step.stage && !own.builds.is_disjoint(&step.builds)
            };
            match self.steps.iter_mut().filter(is_same).min_by_key(|own| own.name != step.name) {
                Some(own) => own.recorded.join(&step.recorded),
                None => self.steps.push(step),
            }
        }
        for mut image in theirs.images {
            image.builds.extend(our_builds.iter().filter(|_| !is_same_lock).cloned());
            self.images.push(image);
        }
        for mut source in theirs.sources {
            source.builds.extend(our_builds.iter().filter(|_| !is_same_lock).cloned());
            self.sources.push(source);
        }
        self.builds.extend(theirs.builds.into_iter().filter(|build| is_same_lock && !our_builds.contains(&build.id)));
        // Ours come first, and so count where both have a pin.
        let mut seen = BTreeSet::new();
        self.images.retain(|pin| seen.insert((pin.name.clone(), pin.platform.to_string(), pin.builds.clone())));
        self.sources.retain(|entry| seen.insert((entry.pin.address(), entry.pin.version(), entry.builds.clone())));
    }

    fn keep_only_listed_builds(&mut self) {
        let is_listed = |id: &str| self.builds.iter().any(|build| build.id == id);
        let is_still_used = |ids: &mut Builds| {
            ids.retain(|id| is_listed(id));
            !ids.is_empty()
        };
        self.images.retain_mut(|pin| is_still_used(&mut pin.builds));
        self.sources.retain_mut(|entry| is_still_used(&mut entry.builds));
        self.steps.retain_mut(|entry| is_still_used(&mut entry.builds));
        self.beside.proofs.retain(|name, _| name.split('-').next().is_some_and(is_listed));
    }

    fn keep_only_named_files(&mut self) {
        let responses = self.steps.iter().flat_map(|entry| &entry.recorded.responses);
        let bodies = responses.flat_map(|Response { sha256, request, .. }| [*sha256, request.body]).flatten();
        let added = self.sources.iter().filter_map(|entry| entry.pin.sha256);
        let random = self.beside.proofs.values().filter_map(|proven| Some(proven.random?.blob.digest));
        let named: BTreeSet<_> = bodies.chain(random).chain(added).collect();
        self.beside.carried.retain(|digest, _| named.contains(digest));
    }

    fn sort(&mut self) {
        self.images.sort_by_cached_key(|pin| (pin.name.clone(), pin.platform.to_string(), pin.digest));
        self.sources.sort_by_cached_key(|entry| (entry.pin.address(), entry.pin.tree));
        self.steps.sort_by_cached_key(|entry| {
            let number = entry.name.split('-').next().and_then(|number| number.parse::<usize>().ok());
            (entry.stage.clone(), number, entry.builds.clone(), entry.id())
        });
    }
}

fn entry<T>(all: &mut Vec<T>, is_same: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> &mut T {
    let position = all.iter().position(is_same).unwrap_or_else(|| {
        all.push(new());
        all.len() - 1
    });
    &mut all[position]
}
