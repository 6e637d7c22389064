//! Runs the nodes that a target needs, each as soon as its inputs are there.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};

use super::nodes::{Graph, Inputs, Node, NodeId};
use crate::platform::held;
use crate::platform::store::Digest;

/// As much as the main thread has. Walking a deep folder takes more than a new thread's.
const STACK: usize = 8 << 20;
const BETWEEN_INTERRUPTS: Duration = Duration::from_millis(100);

pub trait Executor: Sync {
    type Output: Send + Sync;

    fn perform(&self, id: NodeId, inputs: Inputs<Arc<Self::Output>>) -> Result<Self::Output>;

    /// Asks all that is being performed to fail soon. It is called again and again until that has ended.
    fn interrupt(&self);
}

/// It keeps its results, so a later graph that starts with the same nodes goes on from those.
pub struct Scheduler<T> {
    jobs: usize,
    results: Mutex<HashMap<Digest, Arc<T>>>,
}

/// The nodes that are still to run.
#[derive(Default)]
struct Agenda {
    ready: BTreeSet<NodeId>,
    /// Each with the inputs that it waits for.
    waiting: BTreeMap<NodeId, BTreeSet<NodeId>>,
    /// The nodes that wait for each.
    dependents: BTreeMap<NodeId, Vec<NodeId>>,
}

impl Agenda {
    fn new(graph: &Graph, target: NodeId, is_done: impl Fn(&Node) -> bool) -> Self {
        let mut agenda = Self::default();
        let mut needed = BTreeSet::from_iter((!is_done(&graph[target])).then_some(target));
        // Inputs come before their nodes, so going backwards meets each node once.
        while let Some(id) = needed.pop_last() {
            let missing: BTreeSet<_> = graph[id].inputs.values().copied().filter(|id| !is_done(&graph[*id])).collect();
            for input in &missing {
                agenda.dependents.entry(*input).or_default().push(id);
                needed.insert(*input);
            }
            if missing.is_empty() {
                agenda.ready.insert(id);
            }
            agenda.waiting.insert(id, missing);
        }
        agenda
    }

    fn tick_off(&mut self, done: NodeId) {
        for dependent in self.dependents.remove(&done).unwrap_or_default() {
            let missing = self.waiting.entry(dependent).or_default();
            missing.remove(&done);
            if missing.is_empty() {
                self.ready.insert(dependent);
            }
        }
    }
}

type Report<T> = (NodeId, std::thread::Result<Result<T>>);

impl<T: Send + Sync> Scheduler<T> {
    pub fn new(jobs: usize) -> Self {
        Self { jobs: jobs.max(1), results: Mutex::default() }
    }

    pub fn result_of(&self, node: &Node) -> Option<Arc<T>> {
        held(&self.results).get(&node.identity).cloned()
    }

    /// The first failure stops the other nodes, and is the one that is returned.
    pub fn run(&self, graph: &Graph, target: NodeId, executor: &impl Executor<Output = T>) -> Result<Arc<T>> {
        let mut agenda = Agenda::new(graph, target, |node| self.result_of(node).is_some());
        let (reporter, reports) = mpsc::channel::<Report<T>>();
        std::thread::scope(|scope| {
            let mut running = 0;
            loop {
                while running < self.jobs
                    && let Some(id) = agenda.ready.pop_first()
                {
                    let inputs = self.inputs_of(graph, id)?;
                    let reporter = reporter.clone();
                    std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, move || {
                        let result = catch_unwind(AssertUnwindSafe(|| executor.perform(id, inputs)));
                        reporter.send((id, result)).ok();
                    })?;
                    running += 1;
                }
                if running == 0 {
                    return self.result_of(&graph[target]).context("the target has no result");
                }
                let (id, result) = reports.recv()?;
                running -= 1;
                if !matches!(result, Ok(Ok(_))) {
                    stop(running, &reports, executor);
                }
                let output = match (result.unwrap_or_else(|panic| resume_unwind(panic)), &graph[id].site.place) {
                    (result, Some(place)) => result.context(place.clone())?,
                    (result, None) => result?,
                };
                held(&self.results).insert(graph[id].identity, Arc::new(output));
                agenda.tick_off(id);
            }
        })
    }

    fn inputs_of(&self, graph: &Graph, id: NodeId) -> Result<Inputs<Arc<T>>> {
        let result = |input: &NodeId| self.result_of(&graph[*input]).context("an input has no result");
        graph[id].inputs.iter().map(|(role, input)| Ok((role.clone(), result(input)?))).collect()
    }
}

fn stop<T>(mut running: usize, reports: &Receiver<Report<T>>, executor: &impl Executor) {
    while running > 0 {
        executor.interrupt();
        if reports.recv_timeout(BETWEEN_INTERRUPTS).is_ok() {
            running -= 1;
        }
    }
}
