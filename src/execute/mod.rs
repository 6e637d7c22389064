//! Carries out a graph's operations. Each kind has a file.

mod assembly;
mod base;
mod built_wheels;
mod clock;
mod conda;
mod copy;
mod debs;
mod finish;
mod given;
mod head_start;
mod last_layer;
mod models;
mod options;
mod prepare;
mod script;
mod ship;
mod source;
mod source_builds;
mod step;
mod step_wheels;
#[cfg(test)]
mod tests;
mod tool_layers;
mod transfers;
mod unshipped;
mod wheels;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use crate::graph::{Executor, Graph, Inputs, Node, NodeId, Operation, Scheduler};
use crate::machine::Machine;

pub use assembly::{Assembly, Listeners, StepReport};
pub use copy::{check_copied, keep_copied};
use given::{Given, Outcome};
pub use models::{all_shards, fetch_weights, missing_weights};
pub use options::{EarlierResults, Network, Options};
pub use ship::pack_during;
pub use source_builds::SourceBuilder;
pub use step::{Setback, has_kept, tell_of_missing_proof};
pub use transfers::keep_pack;

/// Builds the nodes of graphs. What one run has made, the next does not make again.
pub struct Builder<'a> {
    machine: &'a Machine<'a>,
    /// Where the graphs' local paths start.
    folder: &'a Path,
    options: Options,
    scheduler: Scheduler<Outcome<'a>>,
    steps: step::Shared,
}

impl<'a> Builder<'a> {
    pub fn new(machine: &'a Machine<'a>, folder: &'a Path, options: Options) -> Self {
        // A shell needs the terminal for itself.
        let jobs = if machine.grants.debug_shell { 1 } else { machine.workers };
        Self { machine, folder, options, scheduler: Scheduler::new(jobs), steps: step::Shared::default() }
    }

    pub fn build(&self, graph: &Graph, target: NodeId) -> Result<Assembly<'a>> {
        let run = Run { builder: self, graph, shipped: graph.stack(target), is_stopping: false.into() };
        Ok(self.scheduler.run(graph, target, &run)?.image()?.clone())
    }

    /// After a failure, how other pins might mend it.
    pub fn setback(&self) -> Option<&Setback> {
        self.steps.setback.get()
    }

    /// What became of a step that has been built.
    pub fn report_of(&self, graph: &Graph, step: NodeId) -> Result<Arc<StepReport>> {
        let outcome = self.scheduler.result_of(&graph[step]).context("a step has not run")?;
        outcome.image()?.state.steps.last().cloned().context("a node is no step")
    }
}

/// One run of the scheduler.
struct Run<'r, 'a> {
    builder: &'r Builder<'a>,
    graph: &'r Graph,
    /// The nodes whose layers are the target's. Any other's must not be published.
    shipped: BTreeSet<NodeId>,
    is_stopping: AtomicBool,
}

impl<'a> Executor for Run<'_, 'a> {
    type Output = Outcome<'a>;

    fn perform(&self, id: NodeId, inputs: Inputs<Arc<Outcome<'a>>>) -> Result<Outcome<'a>> {
        let Builder { machine, folder, options, .. } = self.builder;
        let given = Given { node: &self.graph[id], inputs };
        let listeners = if self.shipped.contains(&id) { options.listeners.clone() } else { Listeners::default() };
        Ok(match &given.node.operation {
            Operation::Source(wish) => Outcome::Source(source::fetch(machine, folder, wish)?),
            Operation::Base(base) => Outcome::Image(base::start(machine, folder, listeners, base, &given)?.into()),
            Operation::Tools(tools) => Outcome::Tools(source_builds::tools(given.below()?, tools)?.into()),
            _ => {
                let mut assembly = Assembly { listeners, ..given.below()?.clone() };
                if let Some(unshipped) = &mut assembly.unshipped {
                    let stages = given.inputs.values().filter_map(|input| input.image().ok()?.unshipped.as_ref());
                    stages.for_each(|stage| unshipped.wheels.join(&stage.wheels));
                }
                self.add_to(&mut assembly, id, &given)?;
                Outcome::Image(assembly.into())
            }
        })
    }

    fn interrupt(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.builder.machine.sandbox.interrupt();
    }
}

impl step::Progress for Run<'_, '_> {
    fn is_done(&self, node: &Node) -> bool {
        self.builder.scheduler.result_of(node).is_some()
    }

    fn report_of(&self, step: NodeId) -> Result<Arc<StepReport>> {
        self.builder.report_of(self.graph, step)
    }

    fn run_again(&self, id: NodeId) -> Result<()> {
        let node = &self.graph[id];
        let Operation::Run(run) = &node.operation else { anyhow::bail!("a node is no step") };
        let result_of = |input: &NodeId| self.builder.scheduler.result_of(&self.graph[*input]);
        let inputs = node.inputs.iter().map(|(role, input)| Some((role.clone(), result_of(input)?)));
        let given = Given { node, inputs: inputs.collect::<Option<_>>().context("a step's input has not run")? };
        step::fill_caches(&given, run, self.setting(id))
    }
}

impl<'a> Run<'_, 'a> {
    fn setting(&self, id: NodeId) -> step::Setting<'_> {
        let Builder { options, steps, .. } = self.builder;
        step::Setting { options, shared: steps, progress: self, is_stopping: &self.is_stopping, graph: self.graph, id }
    }
    fn add_to(&self, assembly: &mut Assembly<'a>, id: NodeId, given: &Given<'_, 'a>) -> Result<()> {
        let label = &given.node.site.label;
        match &given.node.operation {
            Operation::Source(_) | Operation::Base(_) | Operation::Tools(_) => anyhow::bail!("it adds to no image"),
            Operation::Weights(models) => fetch_weights(assembly.machine, models, &assembly.listeners),
            Operation::Apt(plan) => debs::add(assembly, plan, label),
            Operation::Conda(conda) => conda::add(assembly, conda),
            Operation::Variables(variables) => {
                assembly.image.set_variables(variables.variables.clone());
                assembly.state.new_workdir =
                    variables.workdir.clone().filter(|path| assembly.tree.find(path).is_none());
                Ok(())
            }
            Operation::Prepare(prepare) => prepare::run(assembly, prepare),
            Operation::Wheels(wheels) => wheels::add(assembly, wheels),
            Operation::Place(copy) => copy::add(assembly, given, copy),
            Operation::Copy(copy) => transfers::add(assembly, given, copy),
            Operation::Run(run) => step::add(assembly, given, run, self.setting(id)),
            Operation::Ship => ship::run(assembly, &self.builder.steps.copies),
            Operation::StepWheels(wheels) => step_wheels::add(assembly, wheels, &given.node.site.step),
            Operation::Model(model) => models::add(assembly, model, label),
            Operation::Describe(description) => last_layer::add(assembly, description, label),
            Operation::Finish(finish) => finish::run(assembly, finish),
        }
    }
}
