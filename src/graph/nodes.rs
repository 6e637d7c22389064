//! The nodes of a graph, and the keys of their operations.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use serde::Serialize;

use super::operation::Operation;
use super::site::Site;
use crate::packages::source::Name;
use crate::platform::store::Digest;

/// A node comes after all of its inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(usize);

/// What an input is to its operation.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Role {
    /// The image that it adds to.
    Below,
    /// The image or the files that it calls by this name.
    Named(Name),
    /// The step whose outputs it takes.
    Step,
    /// Layers that its commands see, and that stay out of the image.
    Tools,
    /// Something that it does not read, but that should fail first if it is going to.
    After(usize),
}

pub type Inputs<T> = BTreeMap<Role, T>;

pub struct Node {
    pub operation: Operation,
    pub inputs: Inputs<NodeId>,
    pub site: Site,
    /// Stands for the node and all that leads to it, and is known before anything has run.
    pub identity: Digest,
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
    by_identity: HashMap<Digest, NodeId>,
}

/// The hash of `operation`, with a hash in the place of each input.
///
/// Given the hashes of what the inputs hold, this is the key of the operation's result. So an input that is made anew
/// and comes out the same causes no more work.
pub fn key_of(operation: &Operation, inputs: &Inputs<Digest>) -> Result<Digest> {
    #[derive(Serialize)]
    struct Key<'a> {
        operation: &'a Operation,
        inputs: Vec<(&'a Role, &'a Digest)>,
    }
    Digest::of_value(&Key { operation, inputs: inputs.iter().collect() })
}

impl Graph {
    /// Returns an equal node if there is one, so that the work which stages share is done once.
    pub fn add(&mut self, operation: Operation, inputs: Inputs<NodeId>, site: Site) -> Result<NodeId> {
        let identities = inputs.iter().map(|(role, input)| (role.clone(), self[*input].identity)).collect();
        let identity = site.identity(key_of(&operation, &identities)?)?;
        let next = NodeId(self.nodes.len());
        let id = *self.by_identity.entry(identity).or_insert(next);
        if id == next {
            self.nodes.push(Node { operation, inputs, site, identity });
        }
        Ok(id)
    }

    /// `top`, and the nodes below it down to its base. Their layers are those of its image.
    pub fn stack(&self, top: NodeId) -> BTreeSet<NodeId> {
        std::iter::successors(Some(top), |id| self[*id].inputs.get(&Role::Below).copied()).collect()
    }

    /// `bottom`, and the nodes that add to its image.
    pub fn built_on(&self, bottom: NodeId) -> impl Iterator<Item = &Node> {
        let mut found = BTreeSet::from([bottom]);
        for (position, node) in self.nodes.iter().enumerate().skip(bottom.0) {
            if node.inputs.get(&Role::Below).is_some_and(|below| found.contains(below)) {
                found.insert(NodeId(position));
            }
        }
        found.into_iter().map(|id| &self[id])
    }

    /// The nodes that must be done before `id` can start.
    pub fn needed_by(&self, id: NodeId) -> BTreeSet<NodeId> {
        let mut found = BTreeSet::from([id]);
        for node in self.ids().rev() {
            if found.contains(&node) {
                found.extend(self[node].inputs.values());
            }
        }
        found.remove(&id);
        found
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.nodes.len()).map(NodeId)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}
