//! Python packages: what an image has, what indexes offer, and how wheels become layers.

mod bytecode;
mod clashes;
pub mod configured;
mod fetch;
pub mod index;
mod install;
mod inventory;
mod layout;
mod members;
mod metadata;
mod outline;
mod pin;
pub mod project;
mod remote_zip;
mod repack;
mod requirement;
pub mod requirements_file;
mod scripts;
pub mod sdist;
mod settle;
mod tags;
pub mod uv;
mod wheel;

pub use bytecode::Compiler;
pub use fetch::Fetcher;
pub use install::{Group, Installer};
pub use inventory::{Distribution, Inventory, Scheme, Unmet, python_job, unmet};
pub use layout::Layout;
pub use members::{members_of, rows_of_record};
pub use metadata::{Metadata, fields};
pub use outline::{Outline, metadata_of};
pub use pep440_rs::Version;
pub use pep508_rs::{ExtraName, PackageName};
pub use pin::{Pin, Plan};
pub use repack::repack;
pub use requirement::{Link, Project, Requirement};
pub use scripts::launcher;
#[cfg(test)]
pub use scripts::launchers;
pub use settle::{Settled, settle};
pub use tags::FileName;
pub use wheel::Wheel;
