//! What `docker buildx` is told to build: by its flags, or by the files of `bake`.
//!
//! Both give a [`Target`], which is still text. [`Plan`] is what mlimg makes of that, or refuses.

mod compose;
mod definition;
mod entry;
mod hcl;
mod interpolation;
mod output;
mod overrides;
mod plan;
mod target;
#[cfg(test)]
mod tests;

pub use definition::{BakeFile, Definition, USUAL_FILES};
pub use entry::{attestation_of_flag, boolean};
pub use output::{Annotations, Destination, Output};
pub use overrides::Override;
pub use plan::{Context, DockerfileAt, NamedContext, Plan};
pub use target::Target;
