//! The scheduler, with an executor that only keeps count.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use anyhow::{Result, bail};

use crate::dice::Dice;
use crate::graph::{Executor, Graph, Inputs, NodeId, Operation, Role, Scheduler, Site};

fn add(graph: &mut Graph, label: &str, inputs: &[NodeId]) -> NodeId {
    let inputs = inputs.iter().enumerate().map(|(number, input)| (Role::After(number), *input)).collect();
    let site = Site { label: label.into(), place: Some(format!("line {label}")), ..Site::default() };
    graph.add(Operation::Weights(Vec::new()), inputs, site).unwrap()
}

/// `work` gets a node's label, and whether the run has been interrupted.
struct Counter<'a, F> {
    graph: &'a Graph,
    work: F,
    started: Mutex<Vec<String>>,
    running: AtomicUsize,
    most_at_once: AtomicUsize,
    is_interrupted: AtomicBool,
}

impl<'a, F: Fn(&str, &AtomicBool) -> Result<()> + Sync> Counter<'a, F> {
    fn new(graph: &'a Graph, work: F) -> Self {
        let started = Mutex::default();
        Self { graph, work, started, running: 0.into(), most_at_once: 0.into(), is_interrupted: false.into() }
    }

    fn started(&self) -> Vec<String> {
        let mut labels = self.started.lock().unwrap().clone();
        labels.sort();
        labels
    }
}

impl<F: Fn(&str, &AtomicBool) -> Result<()> + Sync> Executor for Counter<'_, F> {
    type Output = NodeId;

    fn perform(&self, id: NodeId, inputs: Inputs<Arc<NodeId>>) -> Result<NodeId> {
        let node = &self.graph[id];
        assert!(inputs.values().map(Arc::as_ref).eq(node.inputs.values()));
        self.started.lock().unwrap().push(node.site.label.clone());
        self.most_at_once.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        let result = (self.work)(&node.site.label, &self.is_interrupted);
        self.running.fetch_sub(1, SeqCst);
        result.map(|()| id)
    }

    fn interrupt(&self) {
        self.is_interrupted.store(true, SeqCst);
    }
}

#[test]
fn each_node_runs_once_after_its_inputs_and_within_the_limit() {
    for seed in 0..20 {
        let mut dice = Dice::new(seed);
        let mut graph = Graph::default();
        let mut nodes = vec![add(&mut graph, "00", &[])];
        for number in 1..30 {
            let inputs: Vec<_> = (0..dice.below(4)).map(|_| dice.one_of(&nodes)).collect();
            nodes.push(add(&mut graph, &format!("{number:02}"), &inputs));
        }
        let target = add(&mut graph, "30", &nodes);
        add(&mut graph, "not needed", &nodes);
        let jobs = 1 + dice.below(4);
        let counter = Counter::new(&graph, |_, _| Ok(()));
        let scheduler = Scheduler::new(jobs);
        scheduler.run(&graph, nodes[20], &counter).unwrap();
        assert_eq!(*scheduler.run(&graph, target, &counter).unwrap(), target);
        assert_eq!(counter.started(), Vec::from_iter((0..=30).map(|number| format!("{number:02}"))));
        assert!(counter.most_at_once.into_inner() <= jobs);
    }
}

#[test]
fn a_failure_stops_the_nodes_beside_it_and_names_its_place() {
    let mut graph = Graph::default();
    let both = ["endless", "failing"].map(|label| add(&mut graph, label, &[]));
    let target = add(&mut graph, "target", &both);
    let side_by_side = Barrier::new(2);
    let counter = Counter::new(&graph, |label, is_interrupted| {
        side_by_side.wait();
        while label == "endless" && !is_interrupted.load(SeqCst) {
            std::thread::yield_now();
        }
        bail!("{label} has ended")
    });
    let error = Scheduler::new(2).run(&graph, target, &counter).unwrap_err();
    assert_eq!(format!("{error:#}"), "line failing: failing has ended");
    assert_eq!(counter.started(), ["endless", "failing"]);
}
