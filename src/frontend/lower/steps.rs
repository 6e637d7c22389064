//! Between the keys of a `[[step]]`, as files have them, and the two things that a step can do.

use anyhow::{Result, bail};

use crate::documents::lockfile::Step;
use crate::documents::manifest::Rules;
use crate::graph::operation::Copy;
use crate::graph::{EmptyLayer, Graph, Inputs, NodeId, Operation, Pins, Program, Recording, Run, Site, Surroundings};
use crate::inputs::transfer::Transfer;
use crate::machine::sandbox::LeftOut;
use crate::packages::source::Name;
use crate::report::Problem;

/// Its transfers still have their paths on this machine.
#[derive(Clone)]
pub enum Action {
    Run(Run),
    Copy(Copy),
}

impl Action {
    pub fn transfers(&self) -> &[Transfer] {
        match self {
            Self::Run(run) => &run.mounts,
            Self::Copy(copy) => std::slice::from_ref(&copy.transfer),
        }
    }

    pub fn transfers_mut(&mut self) -> &mut [Transfer] {
        match self {
            Self::Run(run) => &mut run.mounts,
            Self::Copy(copy) => std::slice::from_mut(&mut copy.transfer),
        }
    }

    /// The sources and stages that it reads.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let sources = if let Self::Run(run) = self { run.sources.as_slice() } else { &[] };
        sources.iter().chain(self.transfers().iter().flat_map(|transfer| &transfer.source))
    }

    /// Its paths move to the site, so that its key is the same wherever the project is.
    pub fn add_to(mut self, graph: &mut Graph, inputs: Inputs<NodeId>, mut site: Site) -> Result<NodeId> {
        for transfer in self.transfers_mut().iter_mut().filter(|transfer| transfer.context.is_some()) {
            site.local_files.push(std::mem::replace(transfer, transfer.without_local_paths()));
        }
        let operation = match self {
            Self::Run(run) => Operation::Run(run),
            Self::Copy(copy) => Operation::Copy(copy),
        };
        graph.add(operation, inputs, site)
    }
}

pub fn action_of(step: &Step, rules: Option<Rules>) -> Result<Action> {
    let (surroundings, leaves_out, empty_layer) = match rules {
        None => (Surroundings::Fixed, LeftOut::Scratch, EmptyLayer::Kept),
        Some(Rules::Docker) => (Surroundings::OfImage, LeftOut::Traces, EmptyLayer::Dropped),
    };
    let program = match (&step.copy, &step.command, &step.run) {
        (Some(transfer), ..) => return Ok(Action::Copy(Copy { transfer: transfer.clone(), empty_layer })),
        (_, Some(words), _) => Program::Words(words.clone()),
        (_, _, Some(text)) if step.uses_bash(rules) => Program::Script(text.clone()),
        (_, _, Some(line)) => Program::Line { shell: step.shell.clone(), line: line.clone() },
        _ => bail!(Problem::usage(format!("the step {} has none of `run`, `command` and `copy`", step.name))),
    };
    Ok(Action::Run(Run {
        program,
        surroundings,
        user: step.user.clone(),
        workdir: step.workdir.clone(),
        variables: step.env.clone(),
        secrets: step.secrets.clone(),
        network: step.network,
        sources: step.sources.clone(),
        mounts: step.mounts.clone(),
        has_cache: step.cache,
        caches: Vec::new(),
        wheels: step.wheels.clone(),
        outputs: step.outputs.clone(),
        leaves_out,
        empty_layer,
    }))
}

/// The way back, for writing an action down.
pub fn keys_of(name: &Name, action: &Action) -> Step {
    let empty = Step::empty(name.clone());
    let run = match action {
        Action::Copy(copy) => return Step { copy: Some(copy.transfer.clone()), ..empty },
        Action::Run(run) => run.clone(),
    };
    let with_program = match run.program {
        Program::Script(text) => Step { run: Some(text), ..empty },
        Program::Line { shell, line } => Step { run: Some(line), shell, ..empty },
        Program::Words(words) => Step { command: Some(words), ..empty },
    };
    Step {
        user: run.user,
        workdir: run.workdir,
        env: run.variables,
        secrets: run.secrets,
        network: run.network,
        sources: run.sources,
        mounts: run.mounts,
        cache: run.has_cache,
        wheels: run.wheels,
        outputs: run.outputs,
        ..with_program
    }
}

pub fn pins_of(step: &Step) -> Option<Pins> {
    let own = Recording { responses: step.responses.clone(), kept: step.kept, random: None, proof: step.proof };
    step.is_proven().then(|| Pins { own: own.into(), ..Pins::default() })
}
