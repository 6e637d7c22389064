//! The operation that runs the user's commands.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::documents::manifest::{Network, Variable};
use crate::inputs::transfer::Transfer;
use crate::machine::sandbox::LeftOut;
use crate::packages::source::Name;

/// Where a step with `has_cache` finds that folder.
pub const STEP_CACHE: &str = "/dev/.cache";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Run {
    pub program: Program,
    pub surroundings: Surroundings,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Beside those of the image below.
    pub variables: BTreeMap<Variable, String>,
    pub secrets: BTreeSet<Variable>,
    pub network: Option<Network>,
    /// The inputs that it sees in /src.
    pub sources: Vec<Name>,
    pub mounts: Vec<Transfer>,
    /// Whether it has a folder that lasts from one build to the next.
    pub has_cache: bool,
    /// Those of its `mounts` that last.
    pub caches: Vec<CacheMount>,
    /// Globs for what it makes. With any, it adds no layer.
    pub wheels: Vec<String>,
    pub outputs: Vec<String>,
    pub leaves_out: LeftOut,
    pub empty_layer: EmptyLayer,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CacheMount {
    /// Steps with the same one share the folder.
    pub id: String,
    pub to: String,
    /// Whether the step waits while another has the folder.
    pub is_locked: bool,
    /// Whether it always has the files of the mount that it hides.
    #[serde(skip_serializing_if = "crate::text::is_default")]
    pub is_seeded: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Program {
    /// For bash, which stops at the first failure.
    Script(String),
    /// For this shell, or else the image's.
    Line {
        shell: Option<Vec<String>>,
        line: String,
    },
    Words(Vec<String>),
}

/// What a command starts with where the operation says nothing.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum Surroundings {
    /// It is root, in `/`, and a build's fixed variables win over the image's.
    Fixed,
    /// It has the image's user, folder and variables, and an /etc/hosts, as in a container.
    OfImage,
}

/// What becomes of a layer with no files.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum EmptyLayer {
    Kept,
    Dropped,
}

impl Run {
    pub fn makes_a_layer(&self) -> bool {
        self.wheels.is_empty() && self.outputs.is_empty()
    }

    pub fn is_recorded(&self) -> bool {
        self.network.is_some()
    }
}

impl Program {
    /// The text that a shell gets, if one does.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Script(text) | Self::Line { line: text, .. } => Some(text),
            Self::Words(_) => None,
        }
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Script(text) | Self::Line { line: text, .. } => formatter.write_str(text),
            Self::Words(words) => formatter.write_str(&words.join(" ")),
        }
    }
}
