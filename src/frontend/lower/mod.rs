//! From a manifest's lock to a graph. It does no I/O.

mod parts;
mod steps;

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::documents::lockfile::{Lock, Step};
use crate::documents::order::{self, Part, budget};
use crate::graph::operation::{Base, Describe, Downloads, Origin, Prepare, Source, Tools};
use crate::graph::{Graph, Inputs, NodeId, Operation, Role, Site};
use crate::oci::image::Location;
use crate::packages::accounts::Replacement;
use crate::packages::source::{Name, Place};
use crate::report::Problem;
pub use parts::{finish, models};
pub use steps::{Action, keys_of};

pub struct Lowered {
    pub graph: Graph,
    pub top: NodeId,
    /// The lock's own steps that are in it.
    pub steps: BTreeMap<Name, NodeId>,
}

/// The lock must have the hashes of all its local files.
pub fn whole(lock: &Lock, user: Option<&Replacement>) -> Result<Lowered> {
    lowered(lock, Purpose::Image(user), &mut |_| false)
}

/// For `lock`, which chooses each part against those below it: all before the first part that `stops`.
pub fn up_to(lock: &Lock, mut stops: impl FnMut(&Part) -> bool) -> Result<Lowered> {
    lowered(lock, Purpose::Locking, &mut stops)
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    Image(Option<&'a Replacement>),
    Locking,
    /// Another image is built on it, or takes files from it. It has the name that that one gives it.
    Stage(&'a str),
}

fn lowered(lock: &Lock, purpose: Purpose, stops: &mut dyn FnMut(&Part) -> bool) -> Result<Lowered> {
    let mut graph = Graph::default();
    let mut lowering = Lowering::new(&mut graph, lock, purpose);
    let top = lowering.image(stops)?;
    let steps = lowering.steps;
    Ok(Lowered { graph, top, steps })
}

struct Lowering<'a> {
    graph: &'a mut Graph,
    lock: &'a Lock,
    purpose: Purpose<'a>,
    /// Its sources and stages, once something has needed them.
    named: BTreeMap<Name, NodeId>,
    tools: BTreeMap<Name, NodeId>,
    steps: BTreeMap<Name, NodeId>,
}

impl<'a> Lowering<'a> {
    fn new(graph: &'a mut Graph, lock: &'a Lock, purpose: Purpose<'a>) -> Self {
        Self { graph, lock, purpose, named: BTreeMap::new(), tools: BTreeMap::new(), steps: BTreeMap::new() }
    }

    fn image(&mut self, stops: &mut dyn FnMut(&Part) -> bool) -> Result<NodeId> {
        let mut top = self.base()?;
        if !self.lock.models.is_empty() && !matches!(self.purpose, Purpose::Locking) {
            let weights = Operation::Weights(models(self.lock));
            top = self.graph.add(weights, [(Role::Below, top)].into(), self.site(String::new()))?;
        }
        for part in order::parts(self.lock).iter().skip(1).take_while(|part| !stops(part)) {
            top = self.add(part, top)?;
        }
        Ok(top)
    }

    fn site(&self, label: String) -> Site {
        let stage = if let Purpose::Stage(name) = self.purpose { Some(name.to_owned()) } else { None };
        let place = stage.as_ref().map(|name| format!("cannot build the stage {name}"));
        Site { label, place, stage, image: self.lock.name(), ..Site::default() }
    }

    fn base(&mut self) -> Result<NodeId> {
        let lock = self.lock;
        let mut inputs = self.inputs_named(lock.sources.keys())?;
        let mut label = String::new();
        let origin = if let Some(plan) = &lock.base.bootstrap {
            label = format!("bootstrap {}", lock.base.suite.as_deref().unwrap_or_default());
            Origin::Bootstrap(plan.clone())
        } else if let Some(stage) = &lock.base.stage {
            inputs.insert(Role::Below, Lowering::new(self.graph, stage, Purpose::Stage("base")).image(&mut |_| false)?);
            Origin::Below
        } else if let Some(digest) = lock.base.digest {
            Origin::Image { location: lock.base.image.clone().unwrap_or(Location::Digest(digest)), digest }
        } else {
            anyhow::ensure!(lock.base.scratch, Problem::usage("the lock has no base"));
            Origin::Nothing
        };
        let base =
            Base { format: lock.format(), platform: lock.platform(), origin, most_layers: None, is_loose: false };
        self.graph.add(Operation::Base(base), inputs, self.site(label))
    }

    fn inputs_named<'n>(&mut self, names: impl Iterator<Item = &'n Name>) -> Result<Inputs<NodeId>> {
        names.map(|name| Ok((Role::Named(name.clone()), self.node_named(name)?))).collect()
    }

    fn node_named(&mut self, name: &Name) -> Result<NodeId> {
        if let Some(node) = self.named.get(name) {
            return Ok(*node);
        }
        let node = if let Some(stage) = self.lock.stages.get(name) {
            // One that only gives files has no need of its own lock, but its user's files are in the same layer.
            let mut stops = |part: &Part| matches!(part, Part::UserAndLock) && stage.user.is_none();
            Lowering::new(self.graph, stage, Purpose::Stage(name.as_str())).image(&mut stops)?
        } else {
            let pin =
                self.lock.sources.get(name).ok_or_else(|| Problem::usage(format!("there is no [source.{name}]")))?;
            let source = Source { format: self.lock.format(), name: name.clone(), pin: pin.clone() };
            self.graph.add(Operation::Source(source.into()), Inputs::new(), self.site(String::new()))?
        };
        self.named.insert(name.clone(), node);
        Ok(node)
    }

    fn add(&mut self, part: &Part, below: NodeId) -> Result<NodeId> {
        let lock = self.lock;
        let mut inputs = Inputs::from([(Role::Below, below)]);
        let mut site = self.site(part.label());
        let operation = match part {
            Part::Base(_) => return Ok(below),
            // Each step has its own variables then, and a step makes the working folder.
            Part::Variables if lock.image.is_like_docker() => return Ok(below),
            Part::Variables => Operation::Variables(parts::variables(lock)),
            Part::Apt(plan) => Operation::Apt((*plan).clone()),
            Part::Conda(plan) => Operation::Conda(parts::conda(lock, plan)),
            Part::Copy(copy) => {
                match &copy.from {
                    Some(Place::Source(name, _)) => inputs.extend(self.inputs_named([name].into_iter())?),
                    Some(Place::Step(name, _)) => {
                        let step = self.steps.get(name).with_context(|| format!("the step {name} has not run"))?;
                        inputs.insert(Role::Step, *step);
                    }
                    Some(Place::Local(_)) | None => {}
                }
                Operation::Place((*copy).clone())
            }
            Part::Prepare => {
                self.add_tools(below)?;
                inputs.extend(self.tools.values().enumerate().map(|(number, tools)| (Role::After(number), *tools)));
                Operation::Prepare(self.prepare()?.into())
            }
            Part::Wheels { pins, is_above_steps } => Operation::Wheels(parts::wheels(lock, pins, *is_above_steps)?),
            Part::Step(step) => return self.add_step(step, inputs, site),
            Part::StepWheels(step) => {
                site.step = step.name.to_string();
                Operation::StepWheels(parts::step_wheels(lock, step))
            }
            Part::Model(_, pin) => Operation::Model(parts::model(lock, pin)),
            Part::UserAndLock => {
                Operation::Describe(Describe { lock: lock.for_embedding(), downloads: Downloads::AsStated }.into())
            }
            Part::Finish => Operation::Finish(finish(lock).into()),
        };
        self.graph.add(operation, inputs, site)
    }

    /// They are installed on the image below its Python packages, so they outlast a change of those.
    fn add_tools(&mut self, below: NodeId) -> Result<()> {
        let lock = self.lock;
        for step in lock.steps.iter().filter(|step| step.apt.is_some() || !step.pip.is_empty()) {
            let scheme = lock.pip.as_ref().map(|plan| plan.python.clone());
            let tools =
                Tools { debs: step.apt.clone(), wheels: step.pip.clone(), scheme, recipes: lock.recipes.clone() };
            let site = self.site(String::new());
            let node = self.graph.add(Operation::Tools(tools.into()), [(Role::Below, below)].into(), site)?;
            self.tools.insert(step.name.clone(), node);
        }
        Ok(())
    }

    fn prepare(&self) -> Result<Prepare> {
        let lock = self.lock;
        budget::wheel_layers(lock, false)?;
        let is_at_hand = |from: &Option<Place>| match from {
            Some(Place::Source(name, _)) => !lock.stages.contains_key(name),
            Some(Place::Step(..)) => false,
            Some(Place::Local(_)) | None => true,
        };
        let later_copies =
            lock.copies.iter().filter(|copy| copy.late && !lock.steps.is_empty() && is_at_hand(&copy.from));
        let other_user = if let Purpose::Image(user) = self.purpose { user } else { None };
        Ok(Prepare {
            user: lock.user.clone(),
            other_user: other_user.map(|user| user.wish(lock.user.as_ref())),
            packages: lock.pip.clone(),
            recipes: lock.recipes.clone(),
            provided: lock.steps.iter().flat_map(|step| step.provides.clone()).collect(),
            later_copies: later_copies.cloned().collect(),
        })
    }

    fn add_step(&mut self, step: &Step, mut inputs: Inputs<NodeId>, site: Site) -> Result<NodeId> {
        let action = steps::action_of(step, self.lock.image.rules)?;
        inputs.extend(self.inputs_named(action.names())?);
        inputs.extend(self.tools.get(&step.name).map(|tools| (Role::Tools, *tools)));
        let mut pins = steps::pins_of(step);
        // A stage has been locked by itself, so what it recorded now would be in no lock.
        pins.iter_mut().for_each(|pins| pins.is_final = matches!(self.purpose, Purpose::Stage(_)));
        let site = Site {
            step: step.name.to_string(),
            timeout: step.timeout.map(|timeout| timeout.0),
            disk: step.disk.and_then(|amount| amount.0).unwrap_or(0),
            pins,
            ..site
        };
        let node = action.add_to(self.graph, inputs, site)?;
        self.steps.insert(step.name.clone(), node);
        Ok(node)
    }
}
