//! What a node is given: the results of its inputs.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::assembly::Assembly;
use super::tool_layers::ToolLayers;
use crate::graph::{Inputs, Node, Role, key_of};
use crate::packages::source::{Name, Sources};
use crate::platform::store::Digest;

/// The result of a node.
pub enum Outcome<'a> {
    Image(Box<Assembly<'a>>),
    /// It has that one source.
    Source(Sources),
    Tools(Box<ToolLayers>),
}

impl<'a> Outcome<'a> {
    pub fn image(&self) -> Result<&Assembly<'a>> {
        match self {
            Self::Image(assembly) => Ok(assembly),
            _ => bail!("an input is no image"),
        }
    }

    /// A hash of all that another node can see of it.
    pub fn content(&self) -> Result<Digest> {
        match self {
            Self::Image(assembly) => assembly.content(),
            Self::Source(sources) => Digest::of_value(&Vec::from_iter(sources.0.values().map(|(pin, _)| pin.tree))),
            Self::Tools(tools) => Digest::of_value(&tools.key()),
        }
    }
}

pub struct Given<'g, 'a> {
    pub node: &'g Node,
    pub inputs: Inputs<Arc<Outcome<'a>>>,
}

impl<'a> Given<'_, 'a> {
    pub fn get(&self, role: &Role) -> Result<&Outcome<'a>> {
        self.inputs.get(role).map(Arc::as_ref).with_context(|| format!("an operation lacks its input {role:?}"))
    }

    pub fn below(&self) -> Result<&Assembly<'a>> {
        self.get(&Role::Below)?.image()
    }

    pub fn named(&self, name: &Name) -> Result<&Outcome<'a>> {
        self.get(&Role::Named(name.clone()))
    }

    pub fn is_image(&self, name: &Name) -> bool {
        matches!(self.named(name), Ok(Outcome::Image(_)))
    }

    pub fn tools(&self) -> &ToolLayers {
        match self.get(&Role::Tools) {
            Ok(Outcome::Tools(tools)) => tools,
            _ => &ToolLayers { apt: None, pip: None },
        }
    }

    /// That of the node's result.
    pub fn key(&self) -> Result<Digest> {
        let contents = self.inputs.iter().map(|(role, outcome)| Ok((role.clone(), outcome.content()?)));
        key_of(&self.node.operation, &contents.collect::<Result<_>>()?)
    }
}
