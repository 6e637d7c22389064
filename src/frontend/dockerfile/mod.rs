//! The front end for Dockerfiles.
//!
//! `evaluate` turns the text into a flat table of stages, each read with its base's config. `pin` does that with the
//! images and downloads of a lock, and `lower` makes a graph of the result. `print` writes it as manifests instead.

mod copy;
mod evaluate;
mod flags;
mod known;
mod lower;
mod pin;
mod print;
mod released;
mod run;
mod scope;
mod settings;
mod stage;
mod syntax;
#[cfg(test)]
mod tests;
mod tokens;
mod words;

pub use copy::repository_at;
pub use evaluate::{Dockerfile, evaluate};
pub use flags::Flags;
pub use known::{Known, for_other_steps};
pub use lower::{Lowered, LoweredRun, Request, lower};
pub use pin::{Asking, Pinned, Pinner, locate};
pub use print::manifests;
pub use released::{difference, pins_of_released};
pub use stage::{Evaluated, Source};
pub use tokens::looks_like_a_token;

#[cfg(test)]
pub use stage::BaseImage;
