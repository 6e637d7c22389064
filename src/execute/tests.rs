//! Whole graphs of copies, which need no sandbox.

use std::path::Path;

use super::{Builder, Options};
use crate::dice::Dice;
use crate::format::Format;
use crate::graph::operation::{Base, Copy, Origin};
use crate::graph::{EmptyLayer, Graph, Inputs, NodeId, Operation, Role, Site};
use crate::inputs::transfer::Transfer;
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::packages::source::Name;
use crate::platform::store::{Digest, Store};

fn copy(graph: &mut Graph, transfer: Transfer, inputs: Inputs<NodeId>) -> NodeId {
    graph.add(Operation::Copy(Copy { transfer, empty_layer: EmptyLayer::Dropped }), inputs, Site::default()).unwrap()
}

fn write(graph: &mut Graph, below: NodeId, path: &str, text: String) -> NodeId {
    let (folder, name) = path.rsplit_once('/').unwrap();
    let transfer =
        Transfer { text: Some(text), from: vec![name.into()], to: format!("{folder}/"), ..Transfer::default() };
    copy(graph, transfer, [(Role::Below, below)].into())
}

fn take_from(graph: &mut Graph, below: NodeId, other: NodeId, to: String) -> NodeId {
    let name: Name = "other".parse().unwrap();
    let transfer = Transfer { source: Some(name.clone()), from: vec!["/data".into()], to, ..Transfer::default() };
    copy(graph, transfer, [(Role::Below, below), (Role::Named(name), other)].into())
}

/// Each node is built on a random earlier one. The last takes files from all.
fn random_graph(dice: &mut Dice) -> (Graph, NodeId) {
    let mut graph = Graph::default();
    let base = Base {
        format: Format::NEWEST,
        platform: Platform::HOST,
        origin: Origin::Nothing,
        most_layers: None,
        is_loose: true,
    };
    let base = graph.add(Operation::Base(base), Inputs::new(), Site::default()).unwrap();
    let mut nodes = vec![write(&mut graph, base, "/data/first", dice.word())];
    for _ in 0..12 {
        let below = dice.one_of(&nodes);
        nodes.push(match dice.below(2) {
            0 => write(&mut graph, below, &format!("/data/file-{}", dice.below(4)), dice.word()),
            _ => take_from(&mut graph, below, dice.one_of(&nodes), dice.one_of(&["/data", "/data/inner"]).into()),
        });
    }
    let mut top = base;
    for (number, node) in nodes.into_iter().enumerate() {
        top = take_from(&mut graph, top, node, format!("/{number}"));
    }
    let top = graph.add(Operation::Ship, [(Role::Below, top)].into(), Site::default()).unwrap();
    (graph, top)
}

fn digest_of(graph: &Graph, top: NodeId, jobs: usize) -> Digest {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let machine = Machine::offline(&store, jobs);
    let built = Builder::new(&machine, Path::new("."), Options::default()).build(graph, top).unwrap();
    assert!(built.tree.find("/12/first").is_some());
    built.image.save(&store).unwrap()
}

#[test]
fn a_random_graph_gives_one_digest_with_any_number_of_jobs() {
    let mut digests = std::collections::BTreeSet::new();
    for seed in 0..12 {
        let (graph, top) = random_graph(&mut Dice::new(seed));
        let alone = digest_of(&graph, top, 1);
        assert_eq!([digest_of(&graph, top, 2), digest_of(&graph, top, 8)], [alone; 2], "seed {seed}");
        digests.insert(alone);
    }
    assert_eq!(digests.len(), 12);
}
