//! The kinds of operation. Each has all that decides its result, apart from its inputs.

use std::collections::BTreeMap;

use serde::Serialize;

use super::run::{EmptyLayer, Run};
use crate::documents::lockfile::{Lock, Recipe};
use crate::documents::manifest::{self, ImageSettings, Provided};
use crate::format::Format;
use crate::inputs::transfer::Transfer;
use crate::oci::image::{Location, Platform};
use crate::packages::accounts::{User, Wish};
use crate::packages::python::{self, PackageName, Scheme};
use crate::packages::source::{self, Name};
use crate::packages::{apt, conda, model};
use crate::platform::store::Digest;
use crate::report::Problem;

#[derive(Debug, Clone, Serialize)]
pub enum Operation {
    Source(Box<Source>),
    Base(Base),
    /// Downloads the weights before any step, which could take hours.
    Weights(Vec<Model>),
    Apt(apt::Plan),
    Conda(Conda),
    Variables(Variables),
    Tools(Box<Tools>),
    Prepare(Box<Prepare>),
    Wheels(Wheels),
    /// A `[[copy]]`, which leaves the image's folders as they are.
    Place(manifest::Copy),
    Copy(Copy),
    Run(Run),
    StepWheels(StepWheels),
    Model(Model),
    /// Makes the image's layers from the loose ones of its steps.
    Ship,
    Describe(Box<Describe>),
    Finish(Box<Finish>),
}

/// Gives the files of a repository, a download or a folder.
#[derive(Debug, Clone, Serialize)]
pub struct Source {
    pub format: Format,
    pub name: Name,
    pub pin: source::Pin,
}

/// Starts an image.
#[derive(Debug, Clone, Serialize)]
pub struct Base {
    pub format: Format,
    pub platform: Platform,
    pub origin: Origin,
    /// For an image whose layers cannot be counted before it is built.
    pub most_layers: Option<usize>,
    /// Whether the layers of its steps stay loose until an [`Operation::Ship`].
    pub is_loose: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Origin {
    Nothing,
    Image {
        location: Location,
        digest: Digest,
    },
    Bootstrap(apt::Plan),
    /// The finished image that is the input below.
    Below,
}

#[derive(Debug, Clone, Serialize)]
pub struct Conda {
    pub plan: conda::Plan,
    /// The packages of each layer.
    pub layers: Vec<Vec<conda::Pin>>,
}

/// Sets what all that is above sees.
#[derive(Debug, Clone, Serialize)]
pub struct Variables {
    pub variables: BTreeMap<String, String>,
    /// It is made at the end, for the user, unless the image has it by now.
    pub workdir: Option<String>,
}

/// Installs the tools of a step, into layers that stay out of the image.
#[derive(Debug, Clone, Serialize)]
pub struct Tools {
    pub debs: Option<apt::Plan>,
    pub wheels: Vec<python::Pin>,
    pub scheme: Option<Scheme>,
    pub recipes: Vec<Recipe>,
}

/// Does all that can fail before the first step: fits the user, and builds the wheels that come as source.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Prepare {
    pub user: Option<User>,
    /// From `--user`.
    pub other_user: Option<Wish>,
    pub packages: Option<python::Plan>,
    pub recipes: Vec<Recipe>,
    /// What the steps will build.
    pub provided: Vec<Provided>,
    /// Those whose files must be there.
    pub later_copies: Vec<manifest::Copy>,
}

/// Installs some of the packages that were prepared.
#[derive(Debug, Clone, Serialize)]
pub struct Wheels {
    /// The packages of each layer.
    pub layers: Vec<Vec<PackageName>>,
    /// The same if the first wheels take a layer to delete files of the base, which only those files can tell.
    pub layers_after_removal: Result<Vec<Vec<PackageName>>, Problem>,
    pub place: PlaceOfWheels,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum PlaceOfWheels {
    /// The image has no steps.
    Alone,
    BelowSteps,
    AboveSteps,
}

/// Lays files over the image's, with their modes and owners.
#[derive(Debug, Clone, Serialize)]
pub struct Copy {
    pub transfer: Transfer,
    pub empty_layer: EmptyLayer,
}

/// Installs the wheels that the step below has built.
#[derive(Debug, Clone, Serialize)]
pub struct StepWheels {
    pub provided: Vec<Provided>,
    /// By that step and those after it.
    pub still_to_come: Vec<Provided>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Model {
    pub pin: model::Pin,
    /// The large files of each layer.
    pub shards: Vec<Vec<model::File>>,
    pub variables: BTreeMap<String, String>,
}

/// Adds the last layer: the user, the working folder, and what the image says of itself.
#[derive(Debug, Clone, Serialize)]
pub struct Describe {
    pub lock: Lock,
    pub downloads: Downloads,
}

/// Which responses the steps have in that description.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Downloads {
    AsStated,
    /// Those that the steps turn out to get. These values are masked in their URLs.
    AsSeen {
        hidden: BTreeMap<String, String>,
    },
}

/// Writes the run-time settings.
#[derive(Debug, Clone, Serialize)]
pub struct Finish {
    pub settings: ImageSettings,
    /// Those that no earlier operation has set.
    pub variables: Option<BTreeMap<String, String>>,
    pub annotations: BTreeMap<String, String>,
    /// The position of the first layer that is compressed with zstd, if any is.
    pub zstd_from: Option<usize>,
}
