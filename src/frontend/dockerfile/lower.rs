//! From the stages of a Dockerfile to a graph.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::evaluate::Dockerfile;
use super::flags::Flags;
use super::stage::{Evaluated, Source, Stage, Step};
use crate::documents::lockfile::pins::StepPin;
use crate::documents::lockfile::{self, DEFAULT_MAX_LAYERS, Lock};
use crate::documents::manifest::{Codec, ImageName, ImageSettings, Rules};
use crate::format::Format;
use crate::frontend::lower::{finish, keys_of};
use crate::platform::store::Digest;

use crate::graph::operation::{self, Base, Describe, Downloads, Origin, Prepare};
use crate::graph::{Graph, Inputs, NodeId, Operation, Pins, Role, Site};
use crate::oci::image::Location;
use crate::packages::accounts::Replacement;
use crate::platform::files;

pub struct Lowered {
    pub graph: Graph,
    pub top: NodeId,
    /// All steps have run once this is done, and nothing is packed yet.
    pub last_step: NodeId,
    pub runs: Vec<LoweredRun>,
}

pub struct LoweredRun {
    pub node: NodeId,
    /// It says which `RUN` this is, and has nothing else yet.
    pub blank: StepPin,
    /// The position of the nearest run whose layer is below its own.
    pub below: Option<usize>,
    /// The digest of the image at the bottom.
    pub base: Option<Digest>,
}

pub struct Request<'a> {
    pub dockerfile: &'a Dockerfile,
    /// With its downloads pinned and its context hashed.
    pub evaluated: &'a Evaluated,
    pub flags: &'a Flags,
    /// Where the graph's local paths are to start.
    pub folder: &'a Path,
    /// Gives the pins of a `RUN`, by its position among them all and its blank pin.
    pub pins: &'a dyn Fn(usize, &StepPin) -> Pins,
    pub user: Option<&'a Replacement>,
}

pub fn lower(request: &Request) -> Result<Lowered> {
    let mut lowering = Lowering {
        request,
        name: request.dockerfile.image_name(),
        last_runs: Vec::new(),
        graph: Graph::default(),
        tops: Vec::new(),
        runs: Vec::new(),
    };
    for stage in &request.evaluated.stages {
        let top = lowering.stage(stage)?;
        lowering.tops.push(top);
    }
    let top = lowering.ending()?;
    let last_step = lowering.tops[lowering.tops.len() - 1];
    Ok(Lowered { graph: lowering.graph, top, last_step, runs: lowering.runs })
}

struct Lowering<'a> {
    request: &'a Request<'a>,
    name: ImageName,

    graph: Graph,
    /// The last node of each stage so far.
    tops: Vec<NodeId>,
    /// The position of the last run in each stage so far, or below it.
    last_runs: Vec<Option<usize>>,
    runs: Vec<LoweredRun>,
}

impl Lowering<'_> {
    fn site(&self, line: usize) -> Site {
        Site { place: Some(self.request.dockerfile.place(line)), image: self.name.to_string(), ..Site::default() }
    }

    fn stage(&mut self, stage: &Stage) -> Result<NodeId> {
        let mut top = match stage.parent {
            Some(parent) => self.tops[parent],
            None => self.base(stage)?,
        };
        let mut below = stage.parent.and_then(|parent| self.last_runs[parent]);
        for step in &stage.steps {
            top = self.step(stage, step, top)?;
            if let Some(blank) = step.blank_pin(&stage.name) {
                let base = stage.base.pinned.as_ref().map(|(_, digest)| *digest);
                self.runs.push(LoweredRun { node: top, blank, below, base });
                below = Some(self.runs.len() - 1);
            }
        }
        self.last_runs.push(below);
        Ok(top)
    }

    fn base(&mut self, stage: &Stage) -> Result<NodeId> {
        let origin = match &stage.base.pinned {
            None => Origin::Nothing,
            Some((Location::File(form), digest)) => {
                let path = files::folder_of(&self.request.dockerfile.path).join(form.path());
                let location = Location::File(form.at(files::relative_to(self.request.folder, &path)?));
                Origin::Image { location, digest: *digest }
            }
            Some((location, digest)) => Origin::Image { location: location.clone(), digest: *digest },
        };
        let platform = stage.base.platform;
        let base =
            Base { format: Format::NEWEST, platform, origin, most_layers: Some(DEFAULT_MAX_LAYERS), is_loose: true };
        self.graph.add(Operation::Base(base), Inputs::new(), self.site(stage.line))
    }

    fn step(&mut self, stage: &Stage, step: &Step, below: NodeId) -> Result<NodeId> {
        let mut inputs = Inputs::from([(Role::Below, below)]);
        for name in step.action.names() {
            let input = match &stage.sources[name] {
                Source::Stage(position) => self.tops[*position],
                Source::Download(pin) => {
                    let source = operation::Source { format: Format::NEWEST, name: name.clone(), pin: (**pin).clone() };
                    self.graph.add(Operation::Source(source.into()), Inputs::new(), self.site(step.line))?
                }
            };
            inputs.insert(Role::Named(name.clone()), input);
        }
        let site = Site {
            label: step.label(),
            step: step.name.to_string(),
            stage: (self.request.evaluated.stages.len() > 1).then(|| stage.name.clone()),
            pins: step.blank_pin(&stage.name).map(|blank| (self.request.pins)(self.runs.len(), &blank)),
            ..self.site(step.line)
        };
        step.action.clone().add_to(&mut self.graph, inputs, site)
    }

    fn ending(&mut self) -> Result<NodeId> {
        let Request { evaluated, flags, user, .. } = *self.request;
        let description = self.description();
        let mut operations = vec![(Operation::Ship, "")];
        if let Some(user) = user {
            let prepare = Prepare { other_user: Some(user.wish(None)), ..Prepare::default() };
            operations.push((Operation::Prepare(prepare.into()), ""));
        }
        let mut hidden = flags.arguments.clone();
        hidden.retain(|name, _| !evaluated.unused_arguments.contains(name));
        let describe = Describe { lock: description.for_embedding(), downloads: Downloads::AsSeen { hidden } };
        operations.push((Operation::Describe(describe.into()), "user and lock"));
        let mut finish = finish(&description);
        finish.zstd_from = finish.zstd_from.map(|first| if flags.recompresses_base { 0 } else { first });
        operations.push((Operation::Finish(finish.into()), ""));
        let mut top = self.tops[evaluated.stages.len() - 1];
        for (operation, label) in operations {
            let site = Site { label: label.into(), ..Site::default() };
            top = self.graph.add(operation, [(Role::Below, top)].into(), site)?;
        }
        Ok(top)
    }

    /// The target in the terms of a manifest's lock, which is how every image describes itself.
    fn description(&self) -> Lock {
        let evaluated = self.request.evaluated;
        let target = evaluated.target();
        let settings = ImageSettings {
            name: Some(self.name.clone()),
            rules: Some(Rules::Docker),
            platform: Some(target.base.platform),
            compression: self.request.flags.compression.filter(|codec| *codec != Codec::Gzip),
            ..target.settings.clone()
        };
        let base = lockfile::Base {
            image: target.base.pinned.as_ref().map(|(location, _)| location.clone()),
            digest: target.base.pinned.as_ref().map(|(_, digest)| *digest),
            layers: target.base.image.layers.len(),
            scratch: target.base.pinned.is_none(),
            built: target.base.built,
            ..lockfile::Base::default()
        };
        let mut lock = Lock::new(Format::NEWEST, settings, base);
        lock.steps = evaluated.all_steps_of(target).iter().map(|step| keys_of(&step.name, &step.action)).collect();
        lock.sources = BTreeMap::from_iter(target.sources.iter().filter_map(|(name, source)| match source {
            Source::Download(pin) => Some((name.clone(), (**pin).clone())),
            Source::Stage(_) => None,
        }));
        lock
    }
}
