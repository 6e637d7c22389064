//! Files that a step copies or mounts, by the rules of a Dockerfile's `COPY`. Unlike a `[[copy]]`, this keeps modes,
//! owners and empty folders.
//!
//! The chosen files of any origin first become a *pack*: a plain tar, whose hash pins local ones.

mod chmod;
mod keys;
mod origins;
mod pack;
mod place;
mod select;

pub use keys::Transfer;
pub use origins::{pack_context, pack_files, pack_image, pack_text};
pub use place::Destination;
pub use select::first_match;
