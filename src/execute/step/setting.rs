//! A step with all that it is run in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};

use crate::documents::manifest::Variable;
use crate::execute::assembly::{Assembly, StepReport, StepResult};
use crate::execute::given::Given;
use crate::execute::head_start::InstalledCopies;
use crate::execute::options::{Network, Options};
use crate::graph::{Graph, Node, NodeId, Operation, Pins, Recording, Run, Site};
use crate::inputs::record::{Fetcher, Response, Secrets};
use crate::platform::store::Digest;
use crate::report::Problem;

/// A step's failure, as far as its pins may be the cause.
#[derive(Clone)]
pub enum Setback {
    /// It failed on its first run. `output` is the end of its log.
    Run { node: NodeId, has_used_pins: bool, output: String },
    /// From its cut indexes it failed, or gave other files than on its first run.
    Cut { node: NodeId, cause: String },
}

impl Setback {
    pub fn node(&self) -> NodeId {
        let (Self::Run { node, .. } | Self::Cut { node, .. }) = self;
        *node
    }
}

/// What the steps of one builder have in common.
#[derive(Default)]
pub struct Shared {
    pub setback: OnceLock<Setback>,
    /// Whether the downloads of all the steps could be had.
    pub preflight: OnceLock<Result<(), Problem>>,
    pub copies: InstalledCopies,
}

/// What has become of the other nodes.
pub trait Progress: Sync {
    fn is_done(&self, node: &Node) -> bool;
    fn report_of(&self, step: NodeId) -> Result<Arc<StepReport>>;
    /// For a step that is done, only so that it fills its caches.
    fn run_again(&self, step: NodeId) -> Result<()>;
}

/// The build that a step is part of.
#[derive(Clone, Copy)]
pub struct Setting<'s> {
    pub options: &'s Options,
    pub shared: &'s Shared,
    pub progress: &'s dyn Progress,
    /// Whether another node has failed.
    pub is_stopping: &'s AtomicBool,
    pub graph: &'s Graph,
    pub id: NodeId,
}

pub struct Step<'s, 'a> {
    /// The image below it.
    pub assembly: &'s Assembly<'a>,
    pub given: &'s Given<'s, 'a>,
    pub run: &'s Run,
    pub site: &'s Site,
    pub setting: Setting<'s>,
    /// Of all that it reads, apart from its responses and secrets.
    pub key: Digest,
    /// Whether its result is known already.
    pub only_fills_caches: bool,
    /// Whether it is to run though that may be known.
    pub is_rerun: bool,
}

impl Step<'_, '_> {
    /// As a message names it.
    pub fn title(&self) -> String {
        title_of(self.site)
    }

    /// Names its log and its cache.
    pub fn slug(&self) -> String {
        format!("{}-{}", self.site.image.replace('/', "-"), self.site.step)
    }

    pub fn report(&self, result: StepResult, recording: Arc<Recording>) -> StepReport {
        StepReport { step: self.site.step.clone(), key: self.key, result, recording, has_new_responses: false }
    }

    /// Whether that may be taken in the place of running it.
    pub fn takes(&self, result: &StepResult) -> bool {
        !self.is_rerun && result.is_usable(self.assembly.machine)
    }

    /// Whether this run leaves loose files, and its builder goes on to pack them.
    pub fn precedes_packing(&self) -> bool {
        self.assembly.unshipped.is_some() && matches!(self.setting.options.network, Network::Open | Network::Closed)
    }

    pub fn pins(&self) -> Pins {
        self.site.pins.clone().unwrap_or_default()
    }

    pub fn fetcher(&self) -> Fetcher<'_> {
        Fetcher { machine: self.assembly.machine, layers: &self.assembly.image.layers }
    }

    /// Whether another node's failure is ending the build.
    pub fn is_stopping(&self) -> bool {
        self.setting.is_stopping.load(Ordering::Relaxed)
    }

    pub fn note(&self, setback: Setback) {
        if !self.is_stopping() {
            self.setting.shared.setback.get_or_init(|| setback);
        }
    }

    pub fn stand_ins(&self) -> Secrets {
        Secrets::stand_ins(self.run.secrets.iter().map(Variable::as_str))
    }

    pub fn real_secrets(&self) -> Result<Secrets> {
        let mut secrets = Secrets::default();
        for name in self.run.secrets.iter().map(Variable::as_str) {
            let Some(value) = self.assembly.machine.grants.secret(name, &self.setting.options.secret_variables) else {
                let hint = format!("pass `--secret id={name},src=FILE`; for a manifest, the variable {name} will do");
                bail!(Problem::usage(format!("{} needs the secret {name}", self.title())).hint(hint));
            };
            secrets.add(name, value);
        }
        Ok(secrets)
    }

    /// Does for this step and those above it whatever could otherwise fail between two of them.
    pub fn make_ready(&self) -> Result<()> {
        let Assembly { machine, sources, fetcher, image, state, .. } = self.assembly;
        let coming = self.setting.graph.built_on(self.setting.id).filter_map(|node| match &node.operation {
            Operation::Run(run) => Some((run, &node.site)),
            _ => None,
        });
        let coming: Vec<_> = coming.collect();
        for (run, site) in &coming {
            if run.makes_a_layer() {
                machine.sandbox.require_many_ids(&title_of(site))?;
            }
            for (name, (_, files)) in sources.0.iter().filter(|(name, _)| run.sources.contains(name)) {
                files.checkout(machine.store, &format!("src/{name}"))?;
            }
        }
        // A wheel that was built from source is in the store by now.
        let late = state.packages.iter().flat_map(|plan| &plan.packages).filter(|pin| pin.late);
        fetcher.all(late.filter(|pin| machine.store.find(&pin.sha256).is_none()))?;
        machine.sandbox.unpack(&self.given.tools().layers(image))?;
        coming.iter().try_for_each(|(_, site)| machine.store.require_room(site.disk, &title_of(site)))
    }

    /// For a step that has just been given responses from its lock.
    pub fn tell_of_replay<'r>(&self, responses: impl IntoIterator<Item = &'r Response>) {
        // A page that was made from the lock is no download.
        let count = responses.into_iter().filter(|response| response.page().is_none()).count();
        if count > 0 {
            let name = &self.site.step;
            tracing::info!(
                "Replayed {count} of the lock's downloads for {}; `mlimg lock --upgrade {name}` asks their servers again",
                self.title()
            );
        }
    }
}

pub fn title_of(site: &Site) -> String {
    match &site.stage {
        Some(stage) => format!("the step {} of {stage}", site.step),
        None => format!("the step {}", site.step),
    }
}
