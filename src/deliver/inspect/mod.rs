//! Looking into images, whoever built them.

mod diff;
mod explain;
mod files;
mod overview;
mod waste;
mod why;
mod writers;

pub use diff::diff;
pub use overview::{Overview, fate};
pub use why::why;
pub use writers::differing_files;
