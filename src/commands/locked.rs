//! All that a build needs, from either front end, and the build itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::project_name;
use crate::documents::lockfile::Lock;
use crate::documents::lockfile::dockerfile::DockerfileLock;
use crate::documents::lockfile::pins::StepPin;
use crate::documents::sizes::{self, Line};
use crate::execute::{Builder, Listeners, Network, Options};
use crate::format::Format;
use crate::frontend::dockerfile::{self, Dockerfile, Evaluated, Flags, Known};
use crate::frontend::lower;
use crate::inputs::cut::Recorded;

use crate::graph::{Graph, NodeId, Operation, Pins};
use crate::machine::Machine;
use crate::oci::image::{Image, Platform};
use crate::packages::accounts::Replacement;
use crate::platform::store::{Digest, Key, key};
use crate::report::Change;

key! {
    struct ImageOfLock<'a>: "image" => Digest { lock: Lock, user: Option<&'a Replacement> }
}
key! {
    /// A build with no lock has no pins.
    struct ImageOfGraph<'a>: "image" => Digest {
        format: String,
        top: Digest,
        pins: Option<&'a [StepPin]>,
        since: Option<SystemTime>,
        limits: Option<Digest>,
    }
}
key! {
    /// A step with no lock may have given other files then, so no image from before that is taken as it is.
    struct LatestRerun: "rerun" => SystemTime { format: String }
}

fn latest_rerun() -> LatestRerun {
    LatestRerun { format: Format::NEWEST.key() }
}

pub enum Locked {
    Whole(Box<WholeLock>),
    Dockerfile(Box<PinnedDockerfile>),
}

/// A lock that has all of its image.
pub struct WholeLock {
    pub lock: Lock,
    pub folder: PathBuf,
    /// The variables of the environment that its manifest, on this machine, names as secrets.
    pub secret_variables: BTreeSet<String>,
}

/// A Dockerfile whose images and downloads are pinned, and whose context is hashed.
pub struct PinnedDockerfile {
    pub dockerfile: Dockerfile,
    pub flags: Flags,
    pub evaluated: Evaluated,
    /// Where its local paths start.
    pub folder: PathBuf,
    /// `None` for a build with no lock.
    pub lock: Option<DockerfileLock>,
    /// Those of the lock, as this build's arguments reveal them.
    pub steps: Vec<StepPin>,
}

/// What locking has done to a lock.
#[derive(Default)]
pub struct Update {
    pub changes: Vec<Change>,
    /// Whether it differs from the one that was in the file.
    pub is_new: bool,
    /// What a later build may find only in a bundle or the shared cache.
    pub kept_by_nobody: Vec<String>,
}

impl From<WholeLock> for Locked {
    fn from(lock: WholeLock) -> Self {
        Self::Whole(lock.into())
    }
}

impl From<PinnedDockerfile> for Locked {
    fn from(pinned: PinnedDockerfile) -> Self {
        Self::Dockerfile(pinned.into())
    }
}

impl Locked {
    pub fn name(&self) -> String {
        match self {
            Self::Whole(whole) => whole.lock.name(),
            Self::Dockerfile(pinned) => pinned.dockerfile.image_name().to_string(),
        }
    }

    /// What it is called on this machine, if its own name says nothing.
    pub fn name_of_project(&self) -> Option<String> {
        match self {
            Self::Whole(whole) => project_name::of(&whole.folder).filter(|_| whole.lock.name() == "app"),
            Self::Dockerfile(pinned) => project_name::of_dockerfile(&pinned.dockerfile.path, &pinned.dockerfile.text),
        }
    }

    pub fn platform(&self) -> Platform {
        match self {
            Self::Whole(whole) => whole.lock.platform(),
            Self::Dockerfile(pinned) => pinned.flags.platform(),
        }
    }

    pub fn folder(&self) -> &Path {
        match self {
            Self::Whole(whole) => &whole.folder,
            Self::Dockerfile(pinned) => &pinned.folder,
        }
    }

    /// Returns the digest of the image's manifest.
    pub fn build(&self, machine: &Machine, user: Option<&Replacement>, listeners: &Listeners) -> Result<Digest> {
        match self {
            Self::Whole(whole) => whole.build(machine, user, listeners.for_gzip(whole.lock.image.compression)),
            Self::Dockerfile(pinned) => pinned.build(machine, user, listeners.for_gzip(pinned.flags.compression)),
        }
    }
}

impl WholeLock {
    fn build(&self, machine: &Machine, user: Option<&Replacement>, listeners: Listeners) -> Result<Digest> {
        let mut lock = self.lock.clone();
        lock.pin_local_files(&self.folder)?;
        let options = Options { secret_variables: self.secret_variables.clone(), listeners, ..Options::default() };
        let make = || {
            let lowered = lower::whole(&lock, user)?;
            run(machine, &self.folder, options, &lowered.graph, lowered.top)
        };
        // An earlier release may have made the image without a kept layer, and a secret may be another by now.
        let mut steps = lock.with_stages().into_iter().flat_map(|stage| &stage.steps);
        if steps.any(|step| step.kept.is_some() || step.proof.is_some_and(|proof| proof.needs_secrets)) {
            return make();
        }
        remembered(machine, &ImageOfLock { lock: lock.portable(), user }, make)
    }
}

impl PinnedDockerfile {
    /// With the pins of its lock.
    pub fn lowered(&self, user: Option<&Replacement>) -> Result<dockerfile::Lowered> {
        let known = Known::new(&self.steps);
        self.lowered_with(&|_, step| known.pins_for(step), user)
    }

    pub fn lowered_with(
        &self,
        pins: &dyn Fn(usize, &StepPin) -> Pins,
        user: Option<&Replacement>,
    ) -> Result<dockerfile::Lowered> {
        let Self { dockerfile, flags, evaluated, folder, .. } = self;
        dockerfile::lower(&dockerfile::Request { dockerfile, evaluated, flags, folder, pins, user })
    }

    /// All that its lock has, for any step of any build.
    pub fn earlier_downloads(&self) -> Recorded {
        let mut all = Recorded::default();
        for pin in self.lock.iter().flat_map(|lock| lock.all_pins().steps) {
            all.indexes.extend(pin.recorded.indexes);
            all.packages.extend(pin.recorded.packages);
        }
        all
    }

    /// `None` if the image may depend on a secret, which may be another by now.
    fn key_of(&self, machine: &Machine, lowered: &dockerfile::Lowered) -> Option<ImageOfGraph<'_>> {
        let has_secrets = |operation: &Operation| matches!(operation, Operation::Run(run) if !run.secrets.is_empty());
        let key = ImageOfGraph {
            since: machine.store.recall(&latest_rerun()).filter(|_| self.lock.is_none()),
            limits: self.lock.is_none().then(|| machine.grants.digest_of_limits()),
            format: Format::NEWEST.key(),
            top: lowered.graph[lowered.top].identity,
            pins: self.lock.as_ref().map(|_| self.steps.as_slice()),
        };
        (!lowered.graph.nodes().iter().any(|node| has_secrets(&node.operation))).then_some(key)
    }

    /// Whether these very pins have been enough for this very graph.
    pub fn has_been_built(&self, machine: &Machine, lowered: &dockerfile::Lowered) -> bool {
        self.key_of(machine, lowered).is_some_and(|key| machine.store.recall(&key).is_some())
    }

    pub fn build(&self, machine: &Machine, user: Option<&Replacement>, listeners: Listeners) -> Result<Digest> {
        let lowered = self.lowered(user)?;
        let network = if self.lock.is_some() { Network::Closed } else { Network::Open };
        let options = Options { network, listeners, ..Options::default() };
        let make = || run(machine, &self.folder, options, &lowered.graph, lowered.top);
        if machine.grants.reruns.has_any() {
            machine.store.remember(&latest_rerun(), &SystemTime::now())?;
        }
        let digest = match self.key_of(machine, &lowered) {
            Some(key) => remembered(machine, &key, make)?,
            None => make()?,
        };
        if let Some((_, below_the_lock)) = Image::read(machine.store, &digest)?.layers.split_last() {
            sizes::keep_lines(machine.store, below_the_lock, self.lines())?;
        }
        Ok(digest)
    }

    /// Those that give the image files.
    fn lines(&self) -> Vec<Line> {
        let texts = Vec::from_iter(self.dockerfile.text.lines());
        let steps = self.evaluated.all_steps_of(self.evaluated.target()).into_iter();
        let text_of = |number: usize| texts.get(number.saturating_sub(1)).map_or("", |text| text.trim()).to_owned();
        steps.map(|step| Line { step: step.label(), number: step.line, text: text_of(step.line) }).collect()
    }
}

fn run(machine: &Machine, folder: &Path, options: Options, graph: &Graph, top: NodeId) -> Result<Digest> {
    Builder::new(machine, folder, options).build(graph, top)?.image.save(machine.store)
}

fn remembered(
    machine: &Machine,
    key: &impl Key<Value = Digest>,
    make: impl FnOnce() -> Result<Digest>,
) -> Result<Digest> {
    // Such an image may not be the lock's.
    if !machine.reuses_results || machine.grants.allows_other_digest {
        return make();
    }
    // With a shared cache each result is gone through, so that the cache gets it.
    let goes_through_all = machine.store.shares_results() || machine.grants.reruns.has_any();
    let is_usable = |digest: &Digest| !goes_through_all && Image::find(machine.store, digest).is_some();
    machine.store.memoize(key, is_usable, make)
}
