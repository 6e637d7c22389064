//! Copying files into an image, and mounting them in a step.
//!
//! What a step takes from any origin first becomes a *pack*: a plain tar, whose hash stands for local files. A pack
//! keeps modes, owners and empty folders, as a Dockerfile's `COPY` does. A `[[copy]]` brings a list of files instead.

mod chmod;
mod chosen;
mod keys;
mod origins;
mod pack;
mod place;
mod select;

pub use chosen::Chosen;
pub use keys::Transfer;
pub use origins::{pack_context, pack_files, pack_image, pack_text};
pub use place::{Destination, Manner, Placed, Times};
pub use select::first_match;
